"""Channel dropout. Its mask is a stored format: no release may change a bit of it.

Draw number `sample * channels + channel` is a field of Philox-4x32-10's output, which is read from
the low bits of its first word upwards. The counter is the number of the call, low word first, then
the key's third and fourth words if it has them. Philox's key is the key's first two words.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from . import _checks as checks

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
PHILOX_INCREMENTS = 0x9E3779B9, 0xBB67AE85


def feature_dropout(
    x: ArrayLike,
    p: float = 0.5,
    train: bool = True,
    *,
    key: Array | None = None,
    channel_axis: int = 1,
    batch_axis: int | None = 0,
) -> Array:
    """The definition of `pallas_ops.feature_dropout`."""
    x = checks.as_float_array("x", x)
    return drop(*check("x", x, p, train, key, channel_axis, batch_axis), x)


def feature_dropout_(
    ref: jax.Ref,
    p: float = 0.5,
    train: bool = True,
    *,
    key: Array | None = None,
    channel_axis: int = 1,
    batch_axis: int | None = 0,
) -> None:
    """The definition of `pallas_ops.feature_dropout_`."""
    x = read(ref)
    ref[...] = drop(*check("ref", x, p, train, key, channel_axis, batch_axis), x)


@dataclass(frozen=True)
class Dropout:
    """A valid call's static arguments."""

    p: float  # 0 when not training
    channel_axis: int
    batch_axis: int | None

    @property
    def is_random(self) -> bool:
        return 0 < self.p < 1

    @property
    def bits(self) -> int:
        """The number of random bits in one draw."""
        return 4 if (16 * self.p).is_integer() else 16

    @property
    def threshold(self) -> int:
        """The least draw that keeps its channel."""
        return round(self.p * 2**self.bits)

    @property
    def scale(self) -> float:
        return 1 / (1 - self.p)


def read(ref: jax.Ref) -> Array:
    checks.check_ref("ref", ref)
    return checks.as_float_array("ref", ref[...])


def check(
    name: str, x: Array, p: Any, train: Any, key: Any, channel_axis: Any, batch_axis: Any
) -> tuple[Dropout, Array | None]:
    """Returns the checked static arguments, and the key if the call draws from it."""
    p = checks.as_rate("p", p) * checks.as_flag("train", train)
    if x.ndim < (1 if batch_axis is None else 2):
        wanted = "a channel axis" if batch_axis is None else "two axes, or one with batch_axis=None"
        raise ValueError(f"{name} must have at least {wanted}, got shape {x.shape}")

    def as_axis(label: str, axis: Any) -> int:
        axis = checks.as_integer(label, axis)
        if not -x.ndim <= axis < x.ndim:
            raise ValueError(
                f"{label} must be from {-x.ndim} to {x.ndim - 1} for shape {x.shape}, got {axis}"
            )
        if isinstance(size := x.shape[axis], int) and size >= 2**32:
            raise ValueError(f"{label} must name an axis shorter than 2**32, got one of {size}")
        return axis % x.ndim

    dropout = Dropout(
        p,
        as_axis("channel_axis", channel_axis),
        None if batch_axis is None else as_axis("batch_axis", batch_axis),
    )
    if dropout.channel_axis == dropout.batch_axis:
        raise ValueError(
            f"channel_axis and batch_axis must differ, got {channel_axis} and {batch_axis} for "
            f"shape {x.shape}; an unbatched input takes batch_axis=None"
        )
    return dropout, checks.as_key(key, f"p={p} with train=True") if dropout.is_random else None


def drop(dropout: Dropout, key: Array | None, x: Array) -> Array:
    if key is None:
        return jnp.zeros_like(x) if dropout.p == 1 else x
    return apply_mask(dropout, x, jax.random.key_data(key))


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.checkpoint, static_argnums=0)  # so that only the key is saved
def apply_mask(dropout: Dropout, x: Array, words: Array) -> Array:
    axes = dropout.batch_axis, dropout.channel_axis
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    sample, channel = (
        jnp.zeros(shape, jnp.uint32)
        if axis is None
        else lax.broadcasted_iota(jnp.uint32, shape, axis)
        for axis in axes
    )
    channels = jnp.full(shape, x.shape[dropout.channel_axis], jnp.uint32)
    keep = _draw(words, sample, channel, channels, dropout.bits) >= dropout.threshold
    # Without the barrier, XLA may run the generator again for each element of a channel.
    keep = keep if shape == list(x.shape) else lax.optimization_barrier(keep)
    wide = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
    return jnp.where(keep, (x.astype(wide) * dropout.scale).astype(x.dtype), 0)


def _draw(words: Array, sample: Array, channel: Array, channels: Array, bits: int) -> Array:
    low = sample * channels + channel
    high = _high_word(sample, channels) + (low < channel).astype(jnp.uint32)
    per_call, per_word = 128 // bits, 32 // bits
    shift = per_call.bit_length() - 1
    key = [words[i] if i < len(words) else jnp.uint32(0) for i in range(4)]
    block = philox([low >> shift | high << (32 - shift), high >> shift, *key[2:]], key[:2])
    word = lax.select_n((low % per_call // per_word).astype(jnp.int32), *block)
    return word >> (low % per_word * bits) & (2**bits - 1)


def philox(counter: list[Array], key: list[Array]) -> list[Array]:
    """Philox-4x32-10 (Salmon et al., 2011)."""
    a, b, c, d = jnp.broadcast_arrays(*counter)
    first, second = (jnp.full_like(a, each) for each in PHILOX_MULTIPLIERS)
    for _ in range(PHILOX_ROUNDS):
        a, b, c, d = (
            _high_word(c, second) ^ b ^ key[0],
            c * second,
            _high_word(a, first) ^ d ^ key[1],
            a * first,
        )
        key = [each + np.uint32(step) for each, step in zip(key, PHILOX_INCREMENTS, strict=True)]
    return [a, b, c, d]


def _high_word(a: Array, b: Array) -> Array:
    """Returns the high 32 bits of `a * b`. XLA fails on `lax.mulhi` in a sharded program."""
    a_low, a_high, b_low, b_high = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)
