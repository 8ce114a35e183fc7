"""Analyses indexed writes, and merges the writes of all steps into one scatter."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import sums
from .loop import wide_dtype
from .ops import Op, shape_of

_COMBINING = {"scatter-min": lax.scatter_min, "scatter-max": lax.scatter_max}
OVERWRITES = frozenset({"dynamic_update_slice", "scatter"})
WRITES = frozenset({"scatter-add", "scatter-sub", *OVERWRITES, *_COMBINING})
_DROP = lax.GatherScatterMode.FILL_OR_DROP


def choices(write: Op) -> int:
    """The number of positions that a write's indices choose among."""
    shape = shape_of(write.invars[0])
    if write.primitive.name == "dynamic_update_slice":
        sizes = zip(shape, shape_of(write.invars[1]), strict=True)
        return math.prod(size - window + 1 for size, window in sizes)
    if write.primitive.name == "scatter" and write.params["update_jaxpr"] is not None:
        return 0  # It applies a function, so it reads what it overwrites.
    return math.prod(
        shape[axis] for axis in write.params["dimension_numbers"].scatter_dims_to_operand_dims
    )


def updates_position(write: Op) -> int:
    return 1 if write.primitive.name == "dynamic_update_slice" else 2


def count(write: Op) -> int:
    """The number of windows that a write has in each batch of the array."""
    if write.primitive.name == "dynamic_update_slice":
        return 1
    batching = write.params["dimension_numbers"].scatter_indices_batching_dims
    sizes = enumerate(shape_of(write.invars[1])[:-1])
    return math.prod(size for axis, size in sizes if axis not in batching)


def is_single(write: Op) -> bool:
    """Whether the write has one window in each batch of the array, so that no updates collide."""
    return count(write) == 1 and choices(write) > 0


def overwritten(write: Op, array: Array, *others: Array) -> Array:
    """Reads the windows that a write of these operands would change."""
    if write.name == "dynamic_update_slice":
        return lax.dynamic_slice(array, others[1:], others[0].shape, allow_negative_indices=False)
    return gathered(write.params["dimension_numbers"], array, *others)


def gathered(
    numbers: Any, array: Array, indices: Array, updates: Array, mode: Any = "clip", fill: Any = None
) -> Array:
    """Reads the windows of a scatter that has these dimension numbers and operands."""
    closed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = (updates.shape[axis] for axis in numbers.update_window_dims)
    window = [1 if axis in closed else next(sizes) for axis in range(array.ndim)]
    numbers = lax.GatherDimensionNumbers(*numbers)
    return lax.gather(array, indices, numbers, window, mode=mode, fill_value=fill)


def write_all(write: Op, buffer: Array, streams: Sequence[Array]) -> Array:
    """Applies all steps' writes to `buffer`. `streams` are the other operands, in step order."""
    if write.name in ("scatter-add", "scatter-sub"):
        indices, updates = streams
        return add_all(
            write, buffer, [indices, updates if write.name == "scatter-add" else -updates]
        )
    indices, updates, numbers, mode = _as_scatter(write, streams)
    if write.name in _COMBINING:
        return _COMBINING[write.name](buffer, indices, updates, numbers, mode=mode)
    if not (updates.size and buffer.size):
        return buffer
    if not indices.shape[-1]:
        indices, updates = indices[-1:], updates[-1:]  # Every step writes to the same place.
    else:
        indices, updates, numbers = _by_place(buffer.shape, indices, updates, numbers, mode)
        indices = jnp.where(_is_last(buffer.shape, indices, numbers)[..., None], indices, -1)
    return lax.scatter(buffer, indices, updates, numbers, unique_indices=True, mode=_DROP)


def _by_place(
    shape: Sequence[int], indices: Array, updates: Array, numbers: Any, mode: Any
) -> tuple[Array, Array, lax.ScatterDimensionNumbers]:
    """Rewrites a scatter so that its windows coincide or are disjoint, with index -1 if dropped."""
    indexed, windowed = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    closed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    along = dict(zip((it for it in range(len(shape)) if it not in closed), windowed, strict=True))
    sizes = [updates.shape[along[axis]] if axis in along else 1 for axis in indexed]
    last = np.array([shape[axis] for axis in indexed]) - sizes
    dtype = np.dtype("int64" if indices.dtype.itemsize == 8 else "int32")
    starts = jnp.clip(
        indices, 0, np.minimum(last, jnp.iinfo(indices.dtype).max).astype(indices.dtype)
    )
    is_kept = (starts == indices).all(-1, keepdims=True) | (mode == lax.GatherScatterMode.CLIP)

    # A window that can slide along an axis becomes one window for each position that it covers.
    sliding = [axis for axis, end in zip(indexed, last, strict=True) if axis in along and end]
    extents = [updates.shape[along[axis]] for axis in sliding]
    offsets = np.zeros((*extents, len(indexed)), dtype)
    offsets[..., [indexed.index(axis) for axis in sliding]] = np.moveaxis(
        np.indices(extents), 0, -1
    )
    new = tuple(range(indices.ndim - 1, indices.ndim - 1 + len(sliding)))
    places = jnp.expand_dims(starts.astype(dtype), new) + offsets
    whole = [own for axis, own in along.items() if axis not in sliding]
    across = [axis for axis in range(updates.ndim) if axis not in windowed]
    numbers = numbers._replace(
        update_window_dims=tuple(range(updates.ndim - len(whole), updates.ndim)),
        inserted_window_dims=tuple(sorted([*numbers.inserted_window_dims, *sliding])),
    )
    updates = updates.transpose(*across, *map(along.get, sliding), *whole)
    return jnp.where(jnp.expand_dims(is_kept, new), places, -1), updates, numbers


def _is_last(shape: Sequence[int], places: Array, numbers: Any) -> Array:
    """Flags the windows that no later one overwrites, since XLA does not order colliding writes."""
    indexed, batching = numbers.scatter_dims_to_operand_dims, numbers.operand_batching_dims
    addressed = (*numbers.inserted_window_dims, *batching)
    table = [size if axis in addressed else 1 for axis, size in enumerate(shape)]
    closed = tuple(axis for axis in range(len(shape)) if axis not in batching)
    dimensions = (), closed, indexed, batching, numbers.scatter_indices_batching_dims
    order = jnp.arange(math.prod(places.shape[:-1])).reshape(places.shape[:-1])
    latest = lax.scatter_max(
        jnp.full(table, -1, order.dtype),
        places,
        order,
        lax.ScatterDimensionNumbers(*dimensions),
        mode=_DROP,
    )
    found = lax.gather(
        latest,
        places,
        lax.GatherDimensionNumbers(*dimensions),
        [1] * len(shape),
        mode=_DROP,
        fill_value=-1,
    )
    return found == order


def add_all(write: Op, total: Array, streams: Sequence[Array]) -> Array:
    """Adds all steps' updates to `total` deterministically, as for a lookup table's gradient."""
    indices, updates, numbers, mode = _as_scatter(write, streams)
    # With one write a step, and at least as many positions as steps, the index is assumed to be a
    # counter, so that no writes collide.
    is_lone = math.prod(indices.shape[:-1]) == len(indices) <= choices(write)
    if is_lone or not jnp.issubdtype(total.dtype, jnp.floating) or not updates.size:
        return lax.scatter_add(total, indices, updates.astype(total.dtype), numbers, mode=mode)
    wide, updates = (each.astype(wide_dtype(total.dtype)) for each in (total, updates))
    return sums.scatter_add(wide, indices, updates, numbers, mode=mode).astype(total.dtype)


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
