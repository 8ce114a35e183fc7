"""Writes and launches a thread program as a Pallas Mosaic GPU kernel."""
