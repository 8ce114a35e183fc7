"""Benchmarks. Run `python -m perf` from the repository's root."""
