"""Rewrites a loop as simpler loops and the work around them."""
