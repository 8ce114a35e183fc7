"""Elementwise arithmetic outside the core."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from pallas_ops._compat import compat_math

from .arrays import as_unsigned, cast, elementwise, horner, is_complex
from .decomposition import Decomposition, operand_type


def integer_pow(x: Array, *, y: int) -> Array:
    if y == 0:
        return lax.full_like(x, 1)
    power = x
    for digit in f"{abs(y):b}"[1:]:
        power = lax.mul(power, power)
        if digit == "1":
            power = lax.mul(power, x)
    return 1 / power if y < 0 else power


def _has_integer_exponent(eqn: JaxprEqn) -> bool:
    return jnp.issubdtype(operand_type(eqn, 1).dtype, jnp.integer)


def log2(x: Array) -> Array:
    natural = lax.log(x)
    if is_complex(x):  # part by part, since 0 * inf would spoil the logarithm of zero
        return lax.complex(natural.real * math.log2(math.e), natural.imag * math.log2(math.e))
    return natural * math.log2(math.e)


def _halves(x: Array) -> tuple[Array, Array]:
    """Splits `x` into two numbers that sum to it, and are short enough to multiply exactly."""
    dropped = (jnp.finfo(x.dtype).nmant + 2) // 2
    rounded = (as_unsigned(x) + (1 << dropped - 1)) >> dropped << dropped
    high = lax.bitcast_convert_type(rounded, x.dtype)
    return high, x - high


def _sum_and_error(x: Array, y: Array) -> tuple[Array, Array]:
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def fma(x: Array, y: Array, addend: Array) -> Array:
    """x * y + addend, with no rounding of the product.

    Every partial product is exact, so a compiler that contracts one into a sum changes nothing.
    """
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    total, first = _sum_and_error(addend, x_high * y_high)
    total, second = _sum_and_error(total, x_high * y_low + x_low * y_high)
    total, third = _sum_and_error(total, x_low * y_low)
    total += first + second + third
    plain = x * y + addend  # right for infinities, and for the sign of a zero
    return lax.select(lax.is_finite(total) & (total != plain), total, plain)


RULES = {
    "fma": Decomposition(elementwise(fma)),
    "fmuladd": Decomposition(elementwise(lambda x, y, addend: x * y + addend)),
    "integer_pow": Decomposition(elementwise(integer_pow)),
    "log2": Decomposition(elementwise(log2)),
    "one_minus_square": Decomposition(elementwise(lambda x: (1 + x) * (1 - x))),
    "polynomial": Decomposition(elementwise(lambda x, *terms, unroll=None: horner(x, terms))),
    "pow": Decomposition(lambda x, y: lax.pow(x, cast(y, x.dtype)), _has_integer_exponent),
    "square": Decomposition(lambda x: lax.mul(x, x)),
    **{
        name: Decomposition(elementwise(function))
        for name, function in compat_math.NEWER_FUNCTIONS.items()
    },
}
