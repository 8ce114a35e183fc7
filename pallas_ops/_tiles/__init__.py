"""Cuts a step into tiles of one width, and describes it to the recurrence engine."""
