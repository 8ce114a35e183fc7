"""Takes loops from users: those given to `scan`, and those that `fuse` finds."""
