"""A product's weights, packed as fragments: what one warp needs for one matrix instruction."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_ops._compiler.row_ir.ir import Node, Port
from pallas_ops._compiler.row_ir.maps import FLOAT32
from pallas_ops._runtime.device import WARP

from .arrangement import LANES_IN_WARP

THREAD_BYTES = 16  # of a fragment
FRAGMENT_BYTES = WARP * THREAD_BYTES


@dataclass(frozen=True, eq=False)
class Weights:
    """Which elements of a const each warp multiplies in each distinct task. -1 is padding."""

    const: Node
    axes: tuple[int, ...]  # as in `Product`
    dtype: np.dtype
    rows: np.ndarray  # where each of a task's 16 rows starts, in (heads, m, k)
    columns: np.ndarray
    is_remainder: bool  # whether these are the bits that rounding to TF32 drops

    @property
    def tasks(self) -> int:
        return len(self.rows)

    @property
    def depth(self) -> int:
        """The number of matrix instructions in each task."""
        return self.columns.shape[-1] * self.dtype.itemsize // 32

    @property
    def fragments(self) -> int:
        """The number of fragments for each warp. They are ordered by depth, then by task."""
        return self.tasks * self.depth


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def packed(weights: Weights, port: Port, models: Sequence[int], array: Array) -> Array:
    """Packs weights by model, warp, fragment and thread. `models` are the `Tiling`'s axes."""
    own = [port.axes.index(axis) for axis in models if axis in port.axes]
    array = jnp.moveaxis(array, own, range(len(own))).reshape(-1, *weights.const.shape)
    flat = lax.collapse(array.transpose(0, *(axis + 1 for axis in weights.axes)), 1)
    # A thread's four words come from two rows 8 apart, and then from 16 bytes further along both.
    tasks, warps, word = weights.tasks, weights.rows.shape[1], 4 // weights.dtype.itemsize
    rows = weights.rows.reshape(tasks, warps, 2, LANES_IN_WARP).transpose(1, 0, 3, 2)
    rows = _compact(rows[:, None, :, :, None, None, :, None])
    columns = weights.columns.reshape(tasks, warps, weights.depth, 2, 4, word)
    columns = _compact(columns.transpose(1, 2, 0, 4, 3, 5)[:, :, :, None, :, :, None])
    shape = warps, weights.depth, tasks, LANES_IN_WARP, 4, 2, 2, word
    elements = jnp.broadcast_to(jnp.maximum(rows, 0) + jnp.maximum(columns, 0), shape)
    found = flat.at[:, elements].get(mode="promise_in_bounds", wrap_negative_indices=False)
    found = jnp.where(jnp.minimum(rows, columns) < 0, 0, found.astype(weights.dtype))
    if weights.is_remainder:
        found = jnp.nan_to_num(found - _as_tf32(found), posinf=0, neginf=0)
    return (_as_tf32(found) if found.dtype == FLOAT32 else found).reshape(-1, math.prod(shape))


def _as_tf32(array: Array) -> Array:
    """Rounds to TF32. Tensor cores would truncate, and that bias adds up over a long sequence."""
    return lax.reduce_precision(array, 8, 10)


def _compact(table: np.ndarray) -> np.ndarray:
    """Shrinks a table to size 1 along each axis over which it does not vary."""
    for axis in range(table.ndim):
        if (table == (first := table.take([0], axis))).all():
            table = first
    return table.astype(np.int32)
