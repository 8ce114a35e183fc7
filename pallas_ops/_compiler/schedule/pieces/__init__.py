"""Runs one long series in parallel, as pieces of time whose ends must meet."""
