"""Writes and launches a row program as a Triton kernel."""
