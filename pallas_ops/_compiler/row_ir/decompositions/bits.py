"""Primitives that work on the bits of their operands."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from pallas_ops._compat import compat_math

from .arrays import as_unsigned, broadcast_together, cast, positions, repeated, where, width
from .decomposition import Decomposition, operand_type, result_type


def bitcast_between_widths(x: Array, *, new_dtype: DTypeLike) -> Array:
    """Bitcasts to another width. The narrower side has one more axis, lowest bits first."""
    old, new = width(x.dtype), width(new_dtype)
    bits, unsigned = as_unsigned(x), np.dtype(f"uint{new}")
    if old > new:
        bits = repeated(bits, -1, old // new)
        bits = cast(bits >> positions(bits, -1, bits.dtype) * new, unsigned)
    else:
        bits = cast(bits, unsigned) << positions(bits, -1, unsigned) * old
        bits = lax.reduce_or(bits, [bits.ndim - 1])
    return lax.bitcast_convert_type(bits, new_dtype)


def _changes_width(eqn: JaxprEqn) -> bool:
    old, new = (jax.dtypes.itemsize_bits(x.dtype) for x in (operand_type(eqn), result_type(eqn)))
    return old != new and min(old, new) >= 8


def mulhi(x: Array, y: Array) -> Array:
    """The upper half of a product, from half words, since a type twice as wide may not exist."""
    x, y = broadcast_together(x, y)
    half = width(x.dtype) // 2
    mask = (1 << half) - 1
    (x_high, x_low), (y_high, y_low) = [
        (bits >> half, bits & mask) for bits in (as_unsigned(x), as_unsigned(y))
    ]
    first = x_high * y_low + (x_low * y_low >> half)
    second = x_low * y_high + (first & mask)
    high = lax.bitcast_convert_type(x_high * y_high + (first >> half) + (second >> half), x.dtype)
    if jnp.issubdtype(x.dtype, jnp.signedinteger):
        # Read as unsigned, a negative factor is too large by 2 ** width.
        return high - where(x < 0, y, 0) - where(y < 0, x, 0)
    return high


def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Rounds to nearest even, and flushes what the narrower exponent makes subnormal."""
    info = jnp.finfo(x.dtype)
    if mantissa_bits >= info.nmant and exponent_bits >= info.nexp:
        return x
    bits = as_unsigned(x)
    constant = bits.dtype.type
    if (dropped := info.nmant - mantissa_bits) > 0:
        is_odd = (bits >> dropped) & 1
        bits = (bits + is_odd + constant((1 << dropped - 1) - 1)) >> dropped << dropped
    if exponent_bits < info.nexp:
        bias, reach = (1 << info.nexp - 1) - 1, (1 << exponent_bits - 1) - 1
        infinity = constant((1 << info.nexp) - 1 << info.nmant)
        sign = bits & constant(1 << info.bits - 1)
        exponent = (bits & infinity) >> info.nmant
        bits = lax.select(exponent > bias + reach, sign | infinity, bits)
        bits = lax.select(exponent <= bias - reach, sign, bits)
    return lax.select(lax.ne(x, x), x, lax.bitcast_convert_type(bits, x.dtype))


@functools.partial(jax.jit, static_argnums=0)  # Each shape is then traced only once.
def _hash(rounds: Callable[..., Sequence[Array]], *words: Array) -> Sequence[Array]:
    return rounds(*broadcast_together(*words))


RULES = {
    "bitcast_convert_type": Decomposition(bitcast_between_widths, _changes_width),
    "mulhi": Decomposition(mulhi),
    "reduce_precision": Decomposition(reduce_precision),
    **{
        name: Decomposition(functools.partial(_hash, rounds))
        for name, rounds in compat_math.HASHES.items()
    },
}
