"""Estimates the memory that a fused loop holds for each of its steps."""

from collections.abc import Sequence

from .._core.sizes import round_up
from .._recurrence.graph import CUSTOM_CALLS
from .._recurrence.loop import Loop
from .._recurrence.mosaic_plan import LEAST_ROWS, TILE
from .body import Body, Kind, Operation, Value
from .elementwise import NAMES
from .terms import stored_dtype

# XLA computes these where they are read, and stores nothing.
_FUSED_BY_XLA = (NAMES - CUSTOM_CALLS) | {
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "slice",
    "split",
}


def size_of(value: Value) -> int:
    return value.aval.size * value.dtype.itemsize


def bytes_per_step(
    body: Body, loop: Loop, streams: Sequence[tuple[Value, int]], outside: Sequence[Operation]
) -> int:
    """`streams` enter or leave the kernel, each in so many tiles. `outside` runs for all steps."""
    held = {value for value, _ in streams}
    for operation in outside:
        if operation.name not in _FUSED_BY_XLA and not _is_outer_product(operation):
            held.update(operation.inputs, operation.outputs)
    held -= {*body.xs, *body.ys}
    total = sum(size_of(each) for each in held if each.kind != Kind.FIXED)
    for value, tiles in streams:
        padded = tiles * _tile_elements(loop) * stored_dtype(value.dtype).itemsize
        total += padded if padded != size_of(value) else 0
    return total + 4 * loop.signature.flags * round_up(loop.batch, LEAST_ROWS)


def _is_outer_product(operation: Operation) -> bool:
    if operation.name != "dot_general":
        return False
    summed = operation.params["dimension_numbers"][0][0]
    return all(operation.inputs[0].shape[axis] == 1 for axis in summed)


def _tile_elements(loop: Loop) -> int:
    if not (loop.signature.matrices or loop.signature.flags):
        return round_up(loop.batch * loop.hidden, TILE)
    rows = round_up(loop.batch, LEAST_ROWS) if loop.batch > LEAST_ROWS else loop.batch
    return rows * round_up(loop.hidden, TILE)
