"""Runs a grid whose points are rows over many blocks, as teams that also read each other."""
