"""Cumulative reductions, and reductions by any function."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from .arrays import broadcast_to, cast, pad, positions, sliced, widen
from .decomposition import Decomposition

# A short axis lies in one thread, where n - 1 operations in a chain beat n log n in parallel.
MAX_SEQUENTIAL = 16

type Combine = Callable[[Array, Array], Array]


def _accumulate_in_order(combine: Combine, x: Array, axis: int, reverse: bool) -> Array:
    direction = -1 if reverse else 1
    totals = list(itertools.accumulate(jnp.unstack(x, axis=axis)[::direction], combine))
    return jnp.stack(totals[::direction], axis)


def _accumulate_by_doubling(combine: Combine, x: Array, axis: int, reverse: bool) -> Array:
    size = x.shape[axis]
    places = positions(x, axis)
    for level in range((size - 1).bit_length()):
        distance = 1 << level
        if reverse:
            earlier = pad(sliced(x, axis, distance), axis, 0, distance)
        else:
            earlier = pad(sliced(x, axis, 0, size - distance), axis, distance, 0)
        has_earlier = places < size - distance if reverse else places >= distance
        x = lax.select(has_earlier, combine(earlier, x), x)
    return x


def cumulative(combine: Combine, x: Array, *, axis: int, reverse: bool) -> Array:
    is_short = x.shape[axis] <= MAX_SEQUENTIAL
    accumulate = _accumulate_in_order if is_short else _accumulate_by_doubling
    return cast(accumulate(combine, widen(x), axis, reverse), x.dtype)


def combine_arrays(
    jaxpr: ClosedJaxpr, left: Sequence[Array], right: Sequence[Array]
) -> Sequence[Array]:
    """Applies a reduction's function, which takes scalars, to every element."""
    function = jaxpr_as_fun(jaxpr)
    for _ in left[0].shape:
        function = jax.vmap(function)
    return function(*left, *right)


def _combine_neighbours(jaxpr: ClosedJaxpr, arrays: Sequence[Array], axis: int) -> Sequence[Array]:
    """Halves an axis by combining adjacent pairs, so the function need not be commutative."""
    size = arrays[0].shape[axis]
    evens = [sliced(x, axis, 0, size - 1, 2) for x in arrays]
    halved = combine_arrays(jaxpr, evens, [sliced(x, axis, 1, size, 2) for x in arrays])
    if size % 2 == 0:
        return halved
    return [
        lax.concatenate([half, sliced(x, axis, size - 1)], axis)
        for half, x in zip(halved, arrays, strict=True)
    ]


def reduce(
    *operands: Array, jaxpr: ClosedJaxpr, dimensions: Sequence[int], **_: Any
) -> Sequence[Array]:
    count = len(operands) // 2
    arrays: Sequence[Array] = operands[:count]
    shape = [size for axis, size in enumerate(arrays[0].shape) if axis not in dimensions]
    initial = [broadcast_to(value, shape) for value in operands[count:]]
    if 0 in arrays[0].shape:
        return initial
    for axis in sorted(dimensions, reverse=True):
        while arrays[0].shape[axis] > 1:
            arrays = _combine_neighbours(jaxpr, arrays, axis)
    return combine_arrays(jaxpr, initial, [lax.squeeze(x, dimensions) for x in arrays])


RULES = {
    "cumlogsumexp": Decomposition(functools.partial(cumulative, jnp.logaddexp)),
    "cummax": Decomposition(functools.partial(cumulative, lax.max)),
    "cummin": Decomposition(functools.partial(cumulative, lax.min)),
    "cumprod": Decomposition(functools.partial(cumulative, lax.mul)),
    "cumsum": Decomposition(functools.partial(cumulative, lax.add)),
    "reduce": Decomposition(reduce),
}
