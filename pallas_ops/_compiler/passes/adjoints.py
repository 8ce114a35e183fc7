"""Makes the forward and backward passes of a checkpointed `while_loop` round alike.

Equinox's adjoint recomputes each step from a checkpoint, and so takes its decisions again. An
adaptive solver accepts a step by an estimate of its error, which is mostly rounding. If the second
pass rejected a step that the first accepted, the gradient would leave that step out.

So their kernels use arithmetic that no plan changes, and XLA runs both passes or neither.
"""

import functools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from jax.extend import core

from pallas_ops._compat import compat_trace
from pallas_ops._compiler.kernel_ir.wishes import MOST_SCALARS
from pallas_ops._compiler.row_ir.ir import Program, nested
from pallas_ops._compiler.schedule.teams.cells import BLOCK_CELLS
from pallas_ops._runtime import purity
from pallas_ops._runtime.device import REGISTERS_PER_THREAD, Device

_GROWTH = 6  # the most by which a step's code grows in the backward pass
_EXCHANGES = 3  # copies of a gradient that may be in shared memory at once
_FORWARD, _BACKWARD = "checkpointed-fwd", "checkpointed-bwd"  # Equinox's names for the two passes
_MOST_REMEMBERED = 256  # forward passes


class Sweep(NamedTuple):
    is_backward: bool
    marks: frozenset[Hashable]  # the operations of its step, with their shapes


class Pact:
    """Records whether a forward pass last became a kernel, so that its backward pass can match."""

    is_fused: bool | None = None


_forward_passes = OrderedDict[frozenset[Hashable], Pact]()


def scope_of(name_stack: Any) -> str | None:
    """Equinox's name for the pass that a `while_loop` with this name stack is, or None."""
    last = str(name_stack).rstrip(")")
    return next((scope for scope in (_FORWARD, _BACKWARD) if last.endswith(scope)), None)


def passes_in(equations: Iterable[Any]) -> Iterator[Sweep]:
    """The outermost loops that are passes of an adjoint."""
    for eqn in equations:
        is_named = eqn.primitive.name == "while" and eqn.source_info
        if scope := is_named and scope_of(eqn.source_info.name_stack):
            marks = frozenset(
                (each.primitive.name, *(getattr(it.aval, "shape", ()) for it in each.outvars[:1]))
                for each in purity.nested([eqn])
            )
            yield Sweep(scope == _BACKWARD, marks)
        else:
            for body in core.jaxprs_in_params(eqn.params):
                yield from passes_in(body.eqns)


def is_bounded(equations: Iterable[Any]) -> bool:
    """Whether the equations hold Equinox's bounded loop, which is nested, checkpointed scans.

    JAX's own rules recompute its steps, where no `Pact` can see them.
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
    """Returns the pact of the pass in `step`, and whether that is the backward pass.

    A step that holds both passes, or neither, needs no pact.
    """
    found = _passes_of(step)
    if len({each.is_backward for each in found}) != 1:
        return None, False
    is_backward, marks = found[0]
    if is_backward:  # It repeats its own forward pass's work, so take the most similar one.
        latest_first = reversed(_forward_passes)
        own = max(latest_first, key=lambda it: len(it & marks) - len(it - marks), default=None)
        return Pact() if own is None else _forward_passes[own], True
    _forward_passes[marks] = pact = _forward_passes.pop(marks, None) or Pact()
    if len(_forward_passes) > _MOST_REMEMBERED:
        _forward_passes.popitem(last=False)
    return pact, False


@functools.partial(compat_trace.cached_by_jaxpr, trace_context_in_key=False)
def _passes_of(step: Any) -> list[Sweep]:
    return list(passes_in(step.eqns))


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
