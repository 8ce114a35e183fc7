"""The strategy that gives a tile of rows to a block or a cluster, for its tensor cores."""
