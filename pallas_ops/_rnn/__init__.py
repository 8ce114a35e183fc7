"""Recurrent layers, which describe their cells to the recurrence engine."""
