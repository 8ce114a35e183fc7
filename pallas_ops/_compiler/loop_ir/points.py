"""The operations by which the points of a grid read each other, once each point is a row.

A *field* is a value with a leading axis for the grid's points, in row-major order. Everything else
in such a loop works on each point by itself.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from .ops import Pseudo

COMBINERS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
    "reduce_xor": "xor",
}


class Grid(NamedTuple):
    shape: tuple[int, ...]
    fields: frozenset[Var]  # at any depth of the loop
    has_strips: bool = False  # If so, each point is a block's strip of the data, and has no state.


def _coordinate(*, shape: tuple[int, ...], axis: int) -> list[Array]:
    return [lax.broadcasted_iota(np.int32, shape, axis).reshape(math.prod(shape))]


def _neighbour(field: Array, *, shape: tuple[int, ...], shifts: tuple[int, ...]) -> list[Array]:
    whole = field.reshape(*shape, *field.shape[1:])
    return [jnp.roll(whole, [-it for it in shifts], range(len(shape))).reshape(field.shape)]


def _total(field: Array, *, reduction: str) -> list[Array]:
    return [getattr(lax, reduction)(field, [0])]


def placed(values: Any, slots: Any, size: int) -> Array:
    places = jnp.where(slots < 0, size, slots)
    return jnp.zeros(size, values.dtype).at[places].set(values, mode="drop")


# Each point's index along one axis of the grid.
COORDINATE = Pseudo("coordinate", _coordinate)
# The value of the point that lies `shifts` further on. Every axis wraps around.
NEIGHBOUR = Pseudo("neighbour", _neighbour)
# A reduction over all points, whose result is no field.
TOTAL = Pseudo("total", _total)
# All of a field, as a value that any point may read.
GATHERED = Pseudo("gathered", lambda field: [field])
# A flat y, to which each element goes at its slot unless that is negative. No two slots are equal.
PLACED = Pseudo("placed", lambda values, slots, size: [placed(values, slots, size)])
