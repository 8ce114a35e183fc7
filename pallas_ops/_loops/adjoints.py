"""Makes the two passes of a checkpointed `while_loop` round alike.

Equinox's adjoint computes each step again from a checkpoint, and takes its decisions again too. An
adaptive solver accepts a step by an estimate of its error, which is mostly rounding. If the second
pass rejected a step that the first accepted, the gradient would leave that step out.

So their kernels use arithmetic that no plan changes, and XLA runs both passes or neither.
"""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from jax.extend import core

from .._core import compat_trace, purity
from .._core.device import REGISTERS_PER_THREAD
from .._rows.ir import Program, nested
from .._scalars.wishes import MOST_SCALARS
from . import windows

_GROWTH = 6  # at most, of a step's code in the backward pass


class Pass(NamedTuple):
    site: Hashable  # the call that made the loop
    is_backward: bool


class Pact:
    """What the latest forward pass from one call site did."""

    is_fused: bool | None = None


def passes_in(equations: Iterable[Any]) -> Iterator[Pass]:
    """The outermost loops that save checkpoints."""
    for eqn in equations:
        if eqn.primitive.name == "while" and is_a_pass(eqn.params["body_jaxpr"]):
            names = (str(each.source_info.name_stack) for each in purity.nested([eqn]))
            yield Pass(
                _first_site(eqn.params["body_jaxpr"]), any("transpose" in it for it in names)
            )
        else:
            for body in core.jaxprs_in_params(eqn.params):
                yield from passes_in(body.eqns)


def is_a_pass(body: Any) -> bool:
    """Whether the body of a `while_loop` saves checkpoints itself, and not only in loops in it."""
    return _first_site(body) is not None


@functools.partial(compat_trace.cached_by_jaxpr, trace_context_in_key=False)
def _first_site(jaxpr: Any) -> Hashable:
    def sites(eqn: Any) -> Iterable[Hashable]:
        if eqn.primitive.name in windows.OVERWRITES:
            return [_site(eqn)]
        is_loop = eqn.primitive.name in ("while", "scan")
        return map(_first_site, () if is_loop else core.jaxprs_in_params(eqn.params))

    return next((site for eqn in jaxpr.eqns for site in sites(eqn) if site), None)


def _site(eqn: Any) -> Hashable:
    """The caller's lines, if Equinox's checkpointed loop bound this equation itself."""
    lines = compat_trace.lines_calling(eqn.source_info)
    count = next((i for i, (file, _) in enumerate(lines) if "/equinox/" not in file), 0)
    is_own = any(file.endswith("/_loop/checkpointed.py") for file, _ in lines[:count])
    return tuple(lines[count:]) if is_own and "/common.py" not in lines[0][0] else None


def is_bounded(equations: Iterable[Any]) -> bool:
    """Whether they hold Equinox's other differentiable loop, which is nested, checkpointed scans.

    Its steps are computed again by JAX's own rules, in places that no pact can see.
    """
    lines = (
        compat_trace.lines_calling(it.source_info)
        for it in equations
        if it.primitive.name == "cond"
    )
    return any(
        file.endswith("/equinox/internal/_loop/bounded.py") for it in lines for file, _ in it[:1]
    )


def pact_of(step: Any) -> tuple[Pact | None, bool]:
    """Also returns whether the step holds the backward pass. One that holds both needs no pact."""
    found = _passes_of(step)
    if len({each.is_backward for each in found}) != 1:
        return None, False
    return _pact(found[0].site), found[0].is_backward


@functools.partial(compat_trace.cached_by_jaxpr, trace_context_in_key=False)
def _passes_of(step: Any) -> list[Pass]:
    return list(passes_in(step.eqns))


@functools.lru_cache(maxsize=1024)
def _pact(site: Hashable) -> Pact:
    return Pact()


def backward_may_fit(forward: Program, scalars: int) -> bool:
    """Whether a row has room for a gradient of everything that the forward kernel reads."""
    tables = {node.args[0] for node in nested(forward.nodes) if node.op == "take"}
    ports = (*forward.consts, *forward.carries)
    held = [it.node for it in ports if it.node.home is None and it.node not in tables]
    lanes = min(max((size for node in held for size in node.shape), default=1), 256)
    words = sum(node.size * math.ceil(node.dtype.itemsize / 4) for node in held)
    return words / lanes < 0.8 * REGISTERS_PER_THREAD and _GROWTH * scalars <= MOST_SCALARS
