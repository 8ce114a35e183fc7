"""Splits a scatter to a long table into single-window writes, which a kernel makes in place."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_ops._compiler.loop_ir import windows
from pallas_ops._compiler.loop_ir.global_arrays import MANY_CHOICES_IF_READ_BACK

from .decomposition import Decomposition

_MOST_SELECTS = 2**16  # Below this, a kernel can compare every index with every position.
_WRITES = (
    lax.scatter_p,
    lax.scatter_add_p,
    lax.scatter_sub_p,
    lax.scatter_mul_p,
    lax.scatter_min_p,
    lax.scatter_max_p,
)


def _applies(eqn: Any) -> bool:
    choices, count = windows.choices(eqn), windows.count(eqn)
    is_crowded = count > 1 and count * choices > _MOST_SELECTS
    return choices > MANY_CHOICES_IF_READ_BACK and (
        is_crowded or eqn.primitive is lax.scatter_mul_p
    )


def _in_turn(primitive: Any, table: Array, indices: Array, updates: Array, **params: Any) -> Array:
    """Writes the windows in order, so that colliding ones need no atomic operation."""
    numbers = params["dimension_numbers"]
    across = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    listed = [i for i in range(indices.ndim - 1) if i not in numbers.scatter_indices_batching_dims]
    count = math.prod(indices.shape[i] for i in listed)

    def one_by_one(array: Array, axes: list[int]) -> Array:
        single = [1 if axis in axes else size for axis, size in enumerate(array.shape)]
        return jnp.moveaxis(array, axes, range(len(axes))).reshape(count, *single)

    def write(table: Array, window: tuple[Array, Array]) -> tuple[Array, None]:
        if primitive is not lax.scatter_mul_p:
            return primitive.bind(table, *window, **params), None
        product = windows.gathered(numbers, table, *window) * window[1]
        return lax.scatter(table, window[0], product, numbers, mode=params["mode"]), None

    each = one_by_one(indices, listed), one_by_one(updates, [across[i] for i in listed])
    if count == 1:
        return write(table, (each[0][0], each[1][0]))[0]
    return lax.scan(write, table, each)[0]


RULES = {
    each.name: Decomposition(
        functools.partial(_in_turn, each), _applies, is_better_in_xla=lambda eqn: True
    )
    for each in _WRITES
}
