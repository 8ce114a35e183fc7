"""Translates a thread program for Triton or Mosaic GPU, and launches it."""
