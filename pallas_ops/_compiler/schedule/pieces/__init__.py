"""Runs one long series in parallel over time, as pieces whose ends and starts must agree."""
