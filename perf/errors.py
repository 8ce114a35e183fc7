"""Tells of an exception in one line."""

import sys


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def warn(what: str, error: Exception) -> None:
    """Says that the run goes on without `what`."""
    print(f"without {what}: {summary(error)}", file=sys.stderr, flush=True)
