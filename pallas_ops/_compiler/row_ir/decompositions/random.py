"""Threefry keys as their two words, bit for bit as in `jax.random`.

Each result is a function of its own key and its own index, so no axis is flattened or mixed.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p

from pallas_ops._compat import compat_math

from .arrays import broadcast_to, broadcast_together, cast, where, width

type Words = Sequence[Array]


def _hash(key: Words, high: Array, low: Array) -> Words:
    """Hashes a counter, which has the key's shape followed by any further axes."""
    return threefry2x32_p.bind(*(broadcast_to(word, low.shape) for word in key), high, low)


def _indices(key: Words, shape: Sequence[int]) -> Array:
    """For each key, the row-major index of every element of `shape`."""
    batch = key[0].shape
    whole = (*batch, *shape)
    iotas = [lax.broadcasted_iota(np.uint32, whole, axis) for axis in range(len(batch), len(whole))]
    index = iotas[0] if iotas else lax.full(whole, 0, np.uint32)
    for size, iota in zip(shape[1:], iotas[1:], strict=True):
        index = index * np.uint32(size) + iota
    return index


def _hash_indices(key: Words, shape: Sequence[int]) -> Words:
    index = _indices(key, shape)
    return _hash(key, lax.full_like(index, 0), index)


def _stream_word(key: Words, index: Array, length: int) -> Array:
    """One of `length` words, laid out as when `jax_threefry_partitionable` is off.

    The counters from 0 to `length` are cut in halves, which are hashed in pairs. A zero pads them.
    """
    half = np.uint32((length + 1) // 2)
    is_first = index < half
    low = lax.select(is_first, index, index - half)
    partner = low + half
    if length % 2:
        partner = where(partner == np.uint32(length), 0, partner)
    return lax.select(is_first, *_hash(key, low, partner))


def _split(key: Words, shape: Sequence[int], partitionable: bool) -> Words:
    if partitionable:
        return _hash_indices(key, shape)
    first, length = _indices(key, shape) * 2, 2 * math.prod(shape)
    return [_stream_word(key, index, length) for index in (first, first + 1)]


def _subkeys(key: Words, count: int, partitionable: bool) -> list[Words]:
    words = [jnp.unstack(word, axis=-1) for word in _split(key, (count,), partitionable)]
    return list(zip(*words, strict=True))


def _join_words(high: Array, low: Array) -> Array:
    return cast(high, np.uint64) << 32 | cast(low, np.uint64)


def _stream_bits(key: Words, bit_width: int, shape: Sequence[int]) -> Array:
    """Random bits for when `jax_threefry_partitionable` is off."""
    index, size = _indices(key, shape), math.prod(shape)
    if bit_width == 64:
        return _join_words(*_hash(key, index, index + np.uint32(size)))
    if bit_width == 32:
        return _stream_word(key, index, size)
    in_word = np.uint32(32 // bit_width)
    word = _stream_word(key, lax.div(index, in_word), math.ceil(size / in_word))
    return cast(word >> lax.rem(index, in_word) * bit_width, np.dtype(f"uint{bit_width}"))


def _two_words(key: Words, shape: Sequence[int], partitionable: bool) -> Words:
    if partitionable:
        return _hash_indices(key, shape)
    return [_stream_bits(subkey, 32, shape) for subkey in _subkeys(key, 2, partitionable)]


def random_bits(eqn: JaxprEqn, key: Words) -> list[Words]:
    bit_width, shape = eqn.params["bit_width"], eqn.params["shape"]
    streams = eqn.params.get("num_streams", 1)  # JAX 0.12 can draw several arrays at once
    partitionable = compat_math.is_threefry_partitionable(eqn)
    if streams == 1 and not partitionable:
        return [[_stream_bits(key, bit_width, shape)]]
    needed = streams * (2 if bit_width == 64 else 1)
    keys = [key] if needed <= 2 else _subkeys(key, needed // 2, partitionable)
    words = [word for subkey in keys for word in _two_words(subkey, shape, partitionable)]
    if bit_width == 64:
        return [[_join_words(*pair)] for pair in zip(words[::2], words[1::2], strict=True)]
    if streams == 1:
        words = [words[0] ^ words[1]]
    return [[cast(word, np.dtype(f"uint{bit_width}"))] for word in words]


def raw_bits(eqn: JaxprEqn, key: Words) -> list[Words]:
    words = _two_words(key, eqn.params["shape"], compat_math.is_threefry_partitionable(eqn))
    return [[word] for word in words]


def random_split(eqn: JaxprEqn, key: Words) -> list[Words]:
    return [_split(key, eqn.params["shape"], compat_math.is_threefry_partitionable(eqn))]


def random_fold_in(eqn: JaxprEqn, key: Words, data: Sequence[Array]) -> list[Words]:
    *key, low = broadcast_together(*key, cast(data[0], np.uint32))
    return [_hash(key, lax.full_like(low, 0), low)]


def random_seed(eqn: JaxprEqn, seeds: Sequence[Array]) -> list[Words]:
    (seed,) = seeds
    high = seed >> 32 if width(seed.dtype) == 64 else lax.full_like(seed, 0)
    return [[cast(high, np.uint32), cast(seed, np.uint32)]]


def has_short_counters(eqn: JaxprEqn) -> bool:
    """Whether one word can count everything that is drawn from a key."""
    return 2 * math.prod(eqn.params["shape"]) < 2**32 - 1


DRAWS: dict[str, Callable[..., list[Words]]] = {
    "random_bits": random_bits,
    "random_split": random_split,
    "raw_bits": raw_bits,
}

RULES: dict[str, Callable[..., list[Words]]] = {
    **DRAWS,
    "random_clone": lambda eqn, key: [key],
    "random_fold_in": random_fold_in,
    "random_seed": random_seed,
    "random_unwrap": lambda eqn, key: [[jnp.stack(key, -1)]],
    "random_wrap": lambda eqn, data: [jnp.unstack(data[0], axis=-1)],
}
