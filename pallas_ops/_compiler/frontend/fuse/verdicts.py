"""Decides whether a loop that `fuse` found goes to the loop compiler, or is left as it is."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from pallas_ops._compiler.frontend.scan import backends
from pallas_ops._compiler.frontend.scan.call import ScanCall, has_large_products
from pallas_ops._compiler.lowering.choice import HOLDS_A_LOOP
from pallas_ops._compiler.passes import adjoints, motion
from pallas_ops._runtime import device as devices
from pallas_ops._runtime.backends import log_choice, refusal

from .found import Found
from .surroundings import Surroundings

_SUBSTEPS, _SHORT_LOOP = 16, 64  # steps
_FEW_COORDINATES = 3


def obstacles(found: Found, around: Surroundings, bound: Callable[[], ScanCall]) -> list[str]:
    """The reasons, if any, to leave the loop to XLA.

    A named backend raises instead, for an innermost loop. `bound` gives the loop as it would be
    bound, so that lowering can reuse its compilation.
    """
    reasons = next(filter(None, _objections(found, around, bound)), [])
    if reasons:
        log_choice("fuse", "reference", "; ".join(reasons))
    return reasons


def _objections(
    found: Found, around: Surroundings, bound: Callable[[], ScanCall]
) -> Iterator[list[str]]:
    """Yields each check's reasons, cheapest first. The cost model is last, here or at lowering."""
    is_auto = around.backend == "auto"
    if around.backend == "reference":
        yield ["named by the caller"]
    has_recurrence = any(_is_a_recurrence(inner, found) for inner in found.inner_loops)
    if has_recurrence or found.holds_settled_loops:
        yield [HOLDS_A_LOOP]
    if reason := found.why_not_arrays:
        if not (is_auto or found.inner_loops):
            raise refusal("fuse", around.backend, reason)
        yield [reason]
    if found.steps == 0 or not any(each.size for each in found.body.out_avals):
        yield ["it computes nothing"]
    if is_auto and found.is_unrolled and found.steps != 1:
        yield ["it is unrolled whole, so it is no longer a loop. Leave out `unroll`"]
    if is_auto and adjoints.is_bounded(found.equations):
        yield ["it is a bounded while_loop of Equinox's. In diffrax, use the default adjoint"]
    if is_auto and (reason := backends.why_too_long(len(found.equations))):
        yield [reason]

    call = found.call(around)
    if backends.is_decided_late(call, around.backend):
        yield list(motion.impurities(call.jaxpr))
    elif is_auto or found.inner_loops:
        # Decide now, while its inner loops can still get derivatives of their own.
        reporting = backends.without_reports(call, around.backend)
        call = reporting.silent if reporting else call if call.offer else bound()
        yield backends.why_not_whole(call, around.backend, devices.target())


def _is_a_recurrence(inner: Found, outer: Found) -> bool:
    """Whether `inner` has streams too long for a row to hold, or weights for tensor cores.

    That describes a loop over time inside one over updates or layers, and not one over substeps
    or over the minibatches of an epoch.
    """
    if not inner.has_streams:
        return False
    steps, around = inner.params["length"], outer.steps or 0
    if not (isinstance(steps, int) and isinstance(around, int)):
        return True
    has_weights = has_large_products(filter(_is_deep, inner.equations)) and not inner.trains
    return steps > (min(_SUBSTEPS, around // 4) if has_weights else _SHORT_LOOP)


def _is_deep(eqn: Any) -> bool:
    """Whether an equation is a product that sums over more than a few coordinates."""
    summed = eqn.params["dimension_numbers"][0][0] if eqn.primitive.name == "dot_general" else ()
    return math.prod(eqn.invars[0].aval.shape[axis] for axis in summed) > _FEW_COORDINATES
