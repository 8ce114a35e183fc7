"""The strategies that give each row a thread, a warp or a block."""
