"""A drop-in `lax.scan` that describes its step to the recurrence engine."""
