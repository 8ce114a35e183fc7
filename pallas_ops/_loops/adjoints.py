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
from .._core.device import REGISTERS_PER_THREAD, Device
from .._rows.ir import Program, nested
from .._scalars.wishes import MOST_SCALARS
from .._teams.cells import BLOCK_CELLS
from . import windows

type Site = tuple[tuple[str, int], ...]  # files and lines, innermost first

_GROWTH = 6  # at most, of a step's code in the backward pass
_EXCHANGES = 3  # copies of a gradient that may be in shared memory at once


class Pass(NamedTuple):
    site: Site | None  # the call that made the loop
    is_backward: bool
    marks: frozenset[Hashable]  # the operations of its step, with their shapes


class Pact:
    """What a forward pass did, when it was last lowered."""

    is_fused: bool | None = None


def passes_in(equations: Iterable[Any]) -> Iterator[Pass]:
    """The outermost loops that save checkpoints."""
    for eqn in equations:
        if eqn.primitive.name == "while" and is_a_pass(eqn.params["body_jaxpr"]):
            inside = list(purity.nested([eqn]))
            is_backward = any("transpose" in str(each.source_info.name_stack) for each in inside)
            marks = frozenset(
                (each.primitive.name, *(getattr(it.aval, "shape", ()) for it in each.outvars[:1]))
                for each in inside
            )
            yield Pass(_own_site(eqn.params["body_jaxpr"]), is_backward, marks)
        else:
            for body in core.jaxprs_in_params(eqn.params):
                yield from passes_in(body.eqns)


def is_a_pass(body: Any) -> bool:
    """Whether the body of a `while_loop` saves checkpoints itself, and not only in loops in it."""
    return _own_site(body) is not None


@functools.partial(compat_trace.cached_by_jaxpr, trace_context_in_key=False)
def _own_site(body: Any) -> Site | None:
    """A backward step also saves for loops that it holds, such as a Runge-Kutta step's stages."""
    carried = {aval.shape for aval in body.out_avals}

    def depth(save: tuple[Site, Any]) -> tuple[bool, int]:
        site, shape = save
        return shape not in carried, sum("/equinox/internal/_loop/" in file for file, _ in site)

    return min(_saves(body), key=depth, default=[None])[0]


def _saves(jaxpr: Any) -> Iterator[tuple[Site, Any]]:
    """The site and the buffer's shape of each checkpoint that is saved outside of inner loops."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in windows.OVERWRITES and (site := _site(eqn)):
            yield site, eqn.outvars[0].aval.shape
        elif eqn.primitive.name not in ("while", "scan"):
            for body in core.jaxprs_in_params(eqn.params):
                yield from _saves(body)


def _site(eqn: Any) -> Site | None:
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
    site, is_backward, marks = found[0]
    forwards = _forward_passes(site)
    if not is_backward:
        return forwards.setdefault(marks, Pact()), False
    # Every diffrax solve has the same site. A backward step repeats its own forward one's work.
    own = max(forwards, key=lambda it: len(it & marks) - len(it - marks), default=None)
    return Pact() if own is None else forwards[own], True


@functools.partial(compat_trace.cached_by_jaxpr, trace_context_in_key=False)
def _passes_of(step: Any) -> list[Pass]:
    return list(passes_in(step.eqns))


@functools.lru_cache(maxsize=1024)
def _forward_passes(site: Site | None) -> dict[frozenset[Hashable], Pact]:
    return {}


def backward_may_fit(forward: Program, scalars: int, device: Device) -> bool:
    """Whether a row has room for a gradient of everything that the forward kernel reads."""
    tables = {node.args[0] for node in nested(forward.nodes) if node.op == "take"}
    ports = (*forward.consts, *forward.carries)
    held = [it.node for it in ports if it.node.home is None and it.node not in tables]
    lanes = min(max((size for node in held for size in node.shape), default=1), 256)
    words = sum(node.size * math.ceil(node.dtype.itemsize / 4) for node in held)
    # Lanes exchange the weights' gradients, through more shared memory if a row has it alone.
    cells = device.card.shared_bytes // 4 // _EXCHANGES
    cells = cells if math.prod(forward.rows) <= device.cores else min(cells, BLOCK_CELLS)
    has_room = words <= cells and words / lanes < 0.8 * REGISTERS_PER_THREAD
    return has_room and _GROWTH * scalars <= MOST_SCALARS
