"""The indexed writes of all steps as one scatter."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import sums
from .ops import Op, shape_of

_COMBINING = {
    "scatter-add": lax.scatter_add,
    "scatter-sub": lax.scatter_sub,
    "scatter-min": lax.scatter_min,
    "scatter-max": lax.scatter_max,
}
WRITES = frozenset({"dynamic_update_slice", "scatter", *_COMBINING})


def span(write: Op) -> int:
    """The number of places that a write's indices choose among."""
    shape = shape_of(write.invars[0])
    if write.name == "dynamic_update_slice":
        sizes = zip(shape, shape_of(write.invars[1]), strict=True)
        return math.prod(size - window + 1 for size, window in sizes)
    if write.name == "scatter" and write.params["update_jaxpr"] is not None:
        return 0  # it applies a function, so it reads what it overwrites
    return math.prod(
        shape[axis] for axis in write.params["dimension_numbers"].scatter_dims_to_operand_dims
    )


def write_all(write: Op, buffer: Array, streams: Sequence[Array]) -> Array:
    """`streams` are the write's other operands, in the order of the steps."""
    indices, updates, numbers, mode = _as_scatter(write, streams)
    if write.name in _COMBINING:
        return _COMBINING[write.name](buffer, indices, updates, numbers, mode=mode)
    if not updates.size:
        return buffer
    # XLA leaves the order of colliding writes open, so first find the last write to each place.
    order = jnp.arange(updates.size).reshape(updates.shape)
    nowhere = jnp.full_like(buffer, -1, order.dtype)
    latest = lax.scatter_max(nowhere, indices, order, numbers, mode=mode)
    return jnp.where(latest < 0, buffer, updates.ravel()[jnp.maximum(latest, 0)])


def add_all(write: Op, total: Array, streams: Sequence[Array]) -> Array:
    """Adds what each step wrote, as for a table's gradient, to the same bits at every run."""
    indices, updates, numbers, mode = _as_scatter(write, streams)
    # One write a step, among as many places as steps, is taken for a counter's, which meets none.
    is_lone = math.prod(indices.shape[:-1]) == len(indices) <= span(write)
    is_exact = is_lone or not jnp.issubdtype(total.dtype, jnp.floating) or not updates.size
    scatter_add = lax.scatter_add if is_exact else sums.scatter_add
    return scatter_add(total, indices, updates.astype(total.dtype), numbers, mode=mode)


def _as_scatter(
    write: Op, streams: Sequence[Array]
) -> tuple[Array, Array, lax.ScatterDimensionNumbers, lax.GatherScatterMode]:
    if write.name == "dynamic_update_slice":
        updates, *starts = streams
        axes = tuple(range(len(starts)))
        numbers = lax.ScatterDimensionNumbers(axes, (), axes)
        indices = jnp.stack(starts, -1) if starts else np.zeros((len(updates), 0), np.int32)
        mode = lax.GatherScatterMode.CLIP
    else:
        (indices, updates), numbers = streams, write.params["dimension_numbers"]
        mode = write.params["mode"]
    numbers = numbers._replace(
        update_window_dims=tuple(axis + 1 for axis in numbers.update_window_dims),
        scatter_indices_batching_dims=tuple(
            axis + 1 for axis in numbers.scatter_indices_batching_dims
        ),
    )
    return jnp.asarray(indices), updates, numbers, mode
