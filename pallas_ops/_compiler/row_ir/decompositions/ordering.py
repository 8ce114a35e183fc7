"""Comparisons in total order, argmax, sorts and top_k."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from .arrays import as_signed, cast, is_complex, is_float, pad, positions, repeated, sliced, where
from .decomposition import Decomposition, operand_type

MAX_SORTED = 16_384
_MOST_UNROLLED = 32  # A sort of more elements than this is a loop.
_MOST_TOP_K_READS = 1024  # Picking results one at a time reads the whole axis for each.
FEW_TO_PICK = 4  # picking this many, one at a time, costs about as much as a sort


def _flip_negatives(bits: Array) -> Array:
    """Turns sign and magnitude into two's complement, or back."""
    return lax.select(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _total_order(x: Array) -> Array:
    """Integers that order as -NaN < -inf < -0 < 0 < inf < NaN."""
    if is_float(x):
        return _flip_negatives(as_signed(x))
    return cast(x, np.int32) if x.dtype == bool else x


def _compare_in_total_order(compare: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    return compare(_total_order(x), _total_order(y))


def _index_of_extreme(
    largest: bool, x: Array, *, axes: Sequence[int], index_dtype: DTypeLike
) -> Array:
    """The index of the first NaN, or else of the first largest or smallest element."""
    (axis,) = axes
    size = x.shape[axis]
    if x.dtype == bool:
        found = x if largest else ~x
        first = lax.reduce_min(where(found, positions(x, axis), size), axes)
        return cast(where(first == size, 0, first), index_dtype)
    extreme = (lax.reduce_max if largest else lax.reduce_min)(x, axes)
    found = lax.eq(x, repeated(extreme, axis, size))
    if is_float(x):
        found |= lax.ne(x, x)  # the extreme is then NaN, which equals nothing
    return cast(lax.reduce_min(where(found, positions(x, axis), size - 1), axes), index_dtype)


def _sort_keys(x: Array) -> list[Array]:
    """Integers that order as `lax.sort` does: the zeros are equal, and every NaN comes last."""
    if is_complex(x):
        return _sort_keys(lax.real(x)) + _sort_keys(lax.imag(x))
    key = _total_order(x)
    if is_float(x):
        key = where(lax.ne(x, x), jnp.iinfo(key.dtype).max, where(x == 0, 0, key))
    return [key]


def _precedes(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Whether one list of keys is lexicographically before another."""
    before = lax.lt(left[-1], right[-1])
    for x, y in zip(left[-2::-1], right[-2::-1], strict=True):
        before = lax.select(lax.eq(x, y), before, lax.lt(x, y))
    return before


def _merge_exchange_passes(size: int) -> Iterator[tuple[int, int, int]]:
    """Batcher's sorting network for any size (Knuth, volume 3, algorithm 5.2.2 M).

    A pass (distance, bit, wanted) orders the pairs (i, i + distance) that have i & bit == wanted.
    """
    powers = [1 << level for level in reversed(range(max(size - 1, 0).bit_length()))]
    for bit in powers:
        yield bit, bit, 0
        yield from ((power - bit, bit, bit) for power in powers if power > bit)


def _sorting_order(keys: list[Array], axis: int) -> Array:
    """The permutation of a stable sort, by a bitonic network whose passes are a loop."""
    size = keys[0].shape[axis]
    levels = (size - 1).bit_length()
    # The padding sorts last, since among equal keys its positions are the greatest.
    keys = [pad(x, axis, 0, 2**levels - size, fill=jnp.iinfo(x.dtype).max) for x in keys]
    own = lax.iota(np.int32, 2**levels)

    def exchange(state: Any, _: None) -> tuple[Any, None]:
        keys, run, distance = state
        partners = [jnp.take(x, own ^ distance, axis, mode="clip") for x in keys]
        wants_least = ((own & distance) == 0) == ((own & run) == 0)
        wants_least = lax.broadcast_in_dim(wants_least, keys[0].shape, [axis])
        swaps = _precedes(partners, keys) == wants_least
        keys = [lax.select(swaps, *pair) for pair in zip(partners, keys, strict=True)]
        is_merged = distance == 1
        return (keys, where(is_merged, 2 * run, run), where(is_merged, run, distance >> 1)), None

    start: Any = [*keys, positions(keys[0], axis)], jnp.int32(2), jnp.int32(1)
    (keys, *_), _ = lax.scan(exchange, start, length=levels * (levels + 1) // 2)
    return sliced(keys[-1], axis, 0, size)


def sort(*operands: Array, dimension: int, is_stable: bool, num_keys: int) -> Sequence[Array]:
    axis, size = dimension, operands[0].shape[dimension]
    keys = [key for x in operands[:num_keys] for key in _sort_keys(x)]
    if size > _MOST_UNROLLED:
        order = _sorting_order(keys, axis)
        return [jnp.take_along_axis(x, order, axis, mode="clip") for x in operands]
    if len(operands) > num_keys or any(is_float(x) or is_complex(x) for x in operands):
        keys.append(positions(keys[0], axis))  # ties can be told apart, so keep their order
    arrays = [*keys, *operands]
    for distance, bit, wanted in _merge_exchange_passes(size):
        lows = [sliced(x, axis, 0, size - distance) for x in arrays]
        highs = [sliced(x, axis, distance) for x in arrays]
        paired = (positions(lows[0], axis) & bit) == wanted
        swap = where(paired, _precedes(highs[: len(keys)], lows[: len(keys)]), False)
        takes_high, takes_low = pad(swap, axis, 0, distance), pad(swap, axis, distance, 0)
        arrays = [
            lax.select(
                takes_high,
                pad(high, axis, 0, distance),
                lax.select(takes_low, pad(low, axis, distance, 0), x),
            )
            for x, low, high in zip(arrays, lows, highs, strict=True)
        ]
    return arrays[len(keys) :]


def _pick_largest(keys: Array, count: int, axis: int) -> tuple[Array, Array]:
    size = keys.shape[axis]
    places = positions(keys, axis)
    values, indices = [], []
    for _ in range(count):
        values.append(lax.reduce_max(keys, [axis]))
        found = lax.eq(keys, repeated(values[-1], axis, size))
        indices.append(lax.reduce_min(where(found, places, size), [axis]))
        # An element that was taken must also lose ties with the smallest integer.
        taken = lax.eq(places, repeated(indices[-1], axis, size))
        keys, places = where(taken, jnp.iinfo(keys.dtype).min, keys), where(taken, size, places)
    return jnp.stack(values, axis), jnp.stack(indices, axis)


def top_k(x: Array, *, k: int, axis: int, **_: Any) -> Sequence[Array]:
    keys = _total_order(x)
    if 0 < k <= FEW_TO_PICK or (k and _MOST_UNROLLED < x.shape[axis] <= _MOST_TOP_K_READS // k):
        keys, indices = _pick_largest(keys, k, axis)
    elif k:
        inverted, indices = lax.sort((~keys, positions(x, axis)), axis, num_keys=2)
        keys, indices = ~sliced(inverted, axis, 0, k), sliced(indices, axis, 0, k)
    else:
        return sliced(x, axis, 0, 0), sliced(positions(x, axis), axis, 0, 0)
    if is_float(x):
        return lax.bitcast_convert_type(_flip_negatives(keys), x.dtype), indices
    return cast(keys, x.dtype), indices


def _length(eqn: JaxprEqn) -> int:
    return operand_type(eqn).shape[eqn.params.get("dimension", eqn.params.get("axis"))]


def _why_too_large(eqn: JaxprEqn) -> str | None:
    return f"orders more than {MAX_SORTED:,} elements" if _length(eqn) > MAX_SORTED else None


def _is_long(eqn: JaxprEqn) -> bool:
    is_picked = "k" in eqn.params and eqn.params["k"] * _length(eqn) <= _MOST_TOP_K_READS
    return _length(eqn) > _MOST_UNROLLED and not is_picked


RULES = {
    "argmax": Decomposition(functools.partial(_index_of_extreme, True)),
    "argmin": Decomposition(functools.partial(_index_of_extreme, False)),
    "eq_to": Decomposition(functools.partial(_compare_in_total_order, lax.eq)),
    "le_to": Decomposition(functools.partial(_compare_in_total_order, lax.le)),
    "lt_to": Decomposition(functools.partial(_compare_in_total_order, lax.lt)),
    "sort": Decomposition(sort, why_too_large=_why_too_large, is_better_in_xla=_is_long),
    "top_k": Decomposition(top_k, why_too_large=_why_too_large, is_better_in_xla=_is_long),
}
