"""The table of workloads, which each subject's module adds to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..corpus.registry import Problem

type Build = Callable[[bool], Problem]


@dataclass(frozen=True)
class Workload:
    build: Build
    needs: tuple[str, ...]  # the packages that it imports, by their names on PyPI
    has_gradients: bool  # False where reverse mode does not apply, or nobody takes it
    is_loose: bool  # it is chaotic or takes hard decisions, so only statistics can be compared


WORKLOADS: dict[str, Workload] = {}


def workload(
    needs: Sequence[str] = (), has_gradients: bool = True, is_loose: bool = False
) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        WORKLOADS[build.__name__] = Workload(build, tuple(needs), has_gradients, is_loose)
        return build

    return register


def fused(f: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the `run` of a workload that is one call of `f`."""
    return lambda fuse, *args: fuse(f)(*args)
