"""Writes and launches a thread program as a Triton kernel."""
