"""Whole programs that people run, written through the public API of the libraries that they use.

`WORKLOADS[name].build(small)` gives `(run, args)`. `run(fuse, *args)` returns a pytree of arrays,
where `fuse` is `po.fuse` or the identity. `args` holds only floats, and `small` gives sizes for a
CPU. A workload imports its library only when it is built, so that the others run without it.
"""

from . import (  # noqa: F401
    bayesian,
    control,
    decoders,
    differential,
    draws,
    filters,
    grids,
    optimisation,
    reinforcement,
    sequences,
    series,
    simulators,
)
from .registry import WORKLOADS

__all__ = ["WORKLOADS"]
