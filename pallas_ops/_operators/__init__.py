"""The operators other than `scan` and `fuse`, with a folder for each."""
