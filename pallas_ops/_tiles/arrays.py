"""Moves between a step's own arrays and the engine's (B, H) tiles."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from .layout import FEATURES, Layout, Role, Shape


def cut(layout: Layout, roles: Sequence[Role], array: Array, is_constant: bool) -> Array:
    """(..., the step's axes) to (..., B, tiles, H). H is 1 where features do not vary.

    So is B for a constant that all rows share: the engine broadcasts that, sharded as the batch is.
    """
    lead = array.ndim - len(roles)
    if FEATURES in roles:
        axis = lead + roles.index(FEATURES)
        array = array.reshape(*array.shape[:axis], -1, layout.hidden, *array.shape[axis + 1 :])
        array = jnp.moveaxis(array, axis + 1, -1)
    else:
        array = array[..., None]
    order = layout.row_order
    rows = [role for role in order if role in roles]
    array = jnp.moveaxis(
        array, [lead + roles.index(role) for role in rows], range(lead, lead + len(rows))
    )
    array = jnp.expand_dims(array, [lead + i for i, role in enumerate(order) if role not in rows])
    times, rest = array.shape[:lead], array.shape[lead + len(layout.batch) :]
    if is_constant and not rows:
        return array.reshape(1, -1, rest[-1])
    if len(rows) < len(layout.batch):
        array = jnp.broadcast_to(array, (*times, *(layout.batch[role] for role in order), *rest))
    return array.reshape(*times, math.prod(layout.batch), -1, rest[-1])


def join(layout: Layout, roles: Sequence[Role], shape: Shape, tiles: Sequence[Array]) -> Array:
    """Tiles of (..., B, H) to (..., *shape)."""
    times = tiles[0].shape[:-2]
    lead, counts = len(times), layout.counts(roles, shape)
    own = [axis for axis, role in enumerate(roles) if role is None or role < 0]
    order = layout.row_order
    batch = [layout.batch[role] for role in order]
    array = jnp.stack(tiles, -2).reshape(*times, *batch, *(counts[i] for i in own), -1)
    rows = [role for role in order if role in roles]
    array = array[*[slice(None)] * lead, *(slice(None) if role in rows else 0 for role in order)]
    array = jnp.moveaxis(
        array, range(lead, lead + len(rows)), [lead + roles.index(role) for role in rows]
    )
    if FEATURES in roles:
        axis = lead + roles.index(FEATURES)
        array = lax.collapse(jnp.moveaxis(array, -1, axis + 1), axis, axis + 2)
    else:
        array = array[..., 0]
    return array if array.shape[lead:] == shape else jnp.broadcast_to(array, (*times, *shape))
