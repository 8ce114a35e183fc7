"""The two ways in which compiling can fail: by a known limitation, or by a bug."""

import contextlib
import math
import os
import reprlib
import traceback
import warnings
from collections.abc import Iterable, Iterator

import jax

PACKAGE = os.path.dirname(os.path.dirname(__file__))
_reported: set[tuple[type, str]] = set()  # bugs already reported, by location and by message
abridged = reprlib.Repr(maxstring=600).repr  # A compiler's error may quote its whole source.


class UnsupportedError(NotImplementedError):
    """The backend that was named cannot run this call. It says why, and which backends can."""

    __module__ = "pallas_ops"


class Reason(str):
    """A message for users, tagged with its cause so that duplicates can be merged."""

    cause: str
    weight: float  # A higher weight is more important.

    def __new__(cls, text: str, cause: str = "", weight: float = math.inf) -> "Reason":
        reason = super().__new__(cls, text)
        reason.cause, reason.weight = cause or text, weight
        return reason


def distinct(reasons: Iterable[str]) -> list[str]:
    """Keeps the heaviest reason of each cause, sorted heaviest first. Ties keep their order."""
    known = (each if isinstance(each, Reason) else Reason(each) for each in reasons)
    kept: dict[str, str] = {}
    for reason in sorted(known, key=lambda each: -each.weight):
        kept.setdefault(reason.cause, reason)
    return list(kept.values())


class ObstacleError(Exception):
    """A limitation keeps a loop out of a kernel. The arguments are reasons for users to read."""

    def __init__(self, *reasons: str) -> None:
        super().__init__(*distinct(reasons))

    def __str__(self) -> str:
        return "; ".join(self.args)


class CompilerBugError(UnsupportedError):
    """A bug in this package keeps the backend that was named from running a call."""


class CompilerBugWarning(RuntimeWarning):
    """A bug in this package made "auto" run a call without a kernel."""


# These exceptions are not bugs. A `Warning` is raised when a filter turns it into an error.
DELIBERATE = (ObstacleError, UnsupportedError, Warning)


@contextlib.contextmanager
def bugs_as_obstacles(is_named: bool) -> Iterator[None]:
    """Reports any accidental exception as a bug, and raises an `ObstacleError` in its place.

    The code inside must not call the user's code, whose errors would be taken for bugs.
    """
    try:
        yield
    except DELIBERATE:
        raise
    except Exception as error:
        raise ObstacleError(report_bug(error, is_named)) from error


def report_bug(error: Exception, is_named: bool) -> str:
    """Warns once of a bug and returns a reason to fall back, or raises if a backend was named."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = [each for each in frames if each.filename.startswith(PACKAGE + os.sep)][-1]
    place = f"{os.path.relpath(frame.filename, PACKAGE)}:{frame.lineno}"
    reason = f"pallas_ops has a bug at {place}: {type(error).__name__}: {abridged(str(error))}"
    request = (
        f"Please report it, with this message, your JAX version ({jax.__version__}), the function "
        "that you called and the shapes of its arguments."
    )
    if is_named:
        raise CompilerBugError(f"{reason}. {request} backend='reference' avoids it.") from error
    marks = {(type(error), place), (type(error), str(error))}
    if _reported.isdisjoint(marks):
        outcome = "The call runs as plain JAX, with the same results."
        warnings.warn(f"{reason}. {outcome} {request}", CompilerBugWarning, stacklevel=1)
        _reported.update(marks)
    return reason
