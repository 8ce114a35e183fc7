"""Traces one call of `scan`, chooses its backend, and binds it as a primitive."""
