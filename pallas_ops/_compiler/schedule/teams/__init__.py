"""The strategies that give each row a team: a thread, a warp or a block."""
