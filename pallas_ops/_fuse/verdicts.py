"""Whether a loop that was found is for the loop compiler, or is better left as it is."""

import math
from collections.abc import Iterator

from .._core import device as devices
from .._core.backends import log_choice, refusal
from .._core.purity import nested
from .._loops import backends
from .._loops.call import analyse
from .._loops.loop import Kind
from .._loops.ops import bytes_of
from .._loops.passes import Compiled
from .._rows.axes import Axes
from .found import LOOPS, Found
from .place import Place

_MOST_EQUATIONS = 4000  # a longer step would take seconds only to be refused
_SHORT_LOOP, _LARGE_VALUE = 16, 2**20  # steps, and bytes
_HOLDS_A_LOOP = "it holds a loop that runs better by itself"


def obstacles(found: Found, place: Place) -> list[str]:
    """Why it is left to XLA, if it is. Raises for an innermost loop on a named backend."""
    reasons = next(filter(None, _objections(found, place)), [])
    if reasons:
        log_choice("fuse", "reference", "; ".join(reasons))
    return reasons


def _objections(found: Found, place: Place) -> Iterator[list[str]]:
    """The cheapest checks come first."""
    is_auto = place.backend == "auto"
    if place.backend == "reference":
        yield ["named by the caller"]
    has_recurrence = any(_is_a_recurrence(inner, found) for inner in found.inner_loops)
    if has_recurrence or found.holds_settled_loops:
        yield [_HOLDS_A_LOOP]
    if reason := found.why_not_arrays:
        if not (is_auto or found.inner_loops):
            raise refusal("fuse", place.backend, reason)
        yield [reason]
    if found.steps == 0 or not any(each.size for each in found.body.out_avals):
        yield ["it computes nothing"]
    if is_auto and found.is_unrolled and found.steps != 1:
        yield ["it is unrolled whole"]
    if is_auto and len(found.equations) > _MOST_EQUATIONS:
        yield [f"a step of {len(found.equations)} operations would take too long to compile"]
    if not (is_auto or found.inner_loops):
        return

    scan = analyse(found.call(place))
    compiled = backends.compiled(scan, place.backend, devices.target())
    if not isinstance(compiled, Compiled):
        yield compiled
    elif found.inner_loops and not _keeps_its_loops_fast(compiled):
        yield [_HOLDS_A_LOOP]
    elif is_auto and not compiled.kernels:
        moving = (var for var, kind in scan.loop.kinds.items() if kind != Kind.FIXED)
        if max(map(bytes_of, moving), default=0) > _LARGE_VALUE:
            yield ["no step waits for another, and each already fills the GPU"]


def _is_a_recurrence(inner: Found, outer: Found) -> bool:
    """As one over time is inside a loop over updates or layers, and one over substeps is not."""
    if not inner.has_streams:
        return False
    steps, around = inner.params["length"], outer.steps
    if not (isinstance(steps, int) and isinstance(around, int)):
        return True
    return steps > min(_SHORT_LOOP, around // 4)


def _keeps_its_loops_fast(compiled: Compiled) -> bool:
    """Whether they are all inside its kernels, and about as parallel as they would be alone."""
    left = [eqn for eqn in nested(compiled.jaxpr.eqns) if eqn.primitive.name in LOOPS]
    if len(left) > (compiled.chunks > 1):
        return False
    for rows in compiled.kernels:
        for op in (each for each in rows.loop.ops if each.name == "inner_loop"):
            origin, inner = op.origin or op, op.params["loop"]
            if origin.name in LOOPS and not Found(origin.primitive, origin.params).is_unrolled:
                spare = 1 if inner.xs or inner.ys else devices.WARP
                if math.prod(Axes(inner).rows) > spare * math.prod(rows.program.rows):
                    return False
    return True
