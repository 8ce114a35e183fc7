"""`fuse` and `explain`: finding the loops in other people's code."""
