"""Primitives that the kernels lack or run slowly, in terms of those that they have.

These apply after differentiation, so none needs a derivative. Each takes and returns float32.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive

# The hardware's own approximations: within 2 ulp, and 0 in place of a subnormal.
fast_exp2_p, fast_reciprocal_p = Primitive("fast_exp2"), Primitive("fast_reciprocal")
fast_exp2_p.def_abstract_eval(lambda x: x)
fast_reciprocal_p.def_abstract_eval(lambda x: x)

# Abramowitz and Stegun, Handbook of Mathematical Functions, 4.4.49.
_ATAN = (1, -0.3333314528, 0.1999355085, -0.1420889944, 0.1065626393, -0.07528964)
_ATAN_TAIL = (0.0429096138, -0.0161657367, 0.0028662257)
# A least-squares fit of erfc(x) exp(x^2) / t in t = 2 / (2 + x), relative, for x in [0.5, 10.5].
_ERFC = (
    0.282126589,
    0.281433744,
    0.25228578,
    0.153998455,
    0.127204281,
    -0.0192871575,
    -0.142673744,
    0.0650765033,
)
_EXACT_POWER_BITS = 4  # 3^16 is the first power of an odd number that float32 cannot hold


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    return functools.reduce(lambda total, each: total * x + each, reversed(coefficients))


def _near_zero(x: Array, radius: float, series: Array, elsewhere: Array) -> Array:
    """A series keeps the relative precision that cancellation takes from the general form."""
    return jnp.where(abs(x) < radius, series, elsewhere)


def _logistic(x: Array, slope: float = 1) -> Array:
    return fast_reciprocal_p.bind(1 + fast_exp2_p.bind(x * (-slope * math.log2(math.e))))


def _tanh(x: Array) -> Array:
    series = x * _polynomial(x * x, (1, -1 / 3, 2 / 15))
    return _near_zero(x, 0.125, series, 2 * _logistic(x, 2) - 1)


def _expm1(x: Array) -> Array:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 7)])
    return _near_zero(x, 0.25, series, jnp.exp(x) - 1)


def _log1p(x: Array) -> Array:
    series = x * _polynomial(-x, [1 / n for n in range(1, 8)])
    return _near_zero(x, 0.125, series, jnp.log(1 + x))


def _half_exp(x: Array) -> Array:
    """exp(|x|) / 2, which is finite a little beyond exp(|x|)."""
    root = jnp.exp(abs(x) * 0.5)
    return (0.5 * root) * root


def _cosh(x: Array) -> Array:
    return _half_exp(x) + 0.25 / _half_exp(x)


def _sinh(x: Array) -> Array:
    series = x * _polynomial(x * x, [1 / math.factorial(n) for n in range(1, 12, 2)])
    return _near_zero(x, 1, series, _with_sign_of(x, _half_exp(x) - 0.25 / _half_exp(x)))


def _erf_series(x: Array) -> Array:
    terms = [2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(6)]
    return x * _polynomial(-x * x, terms)


def _erfc_tail(x: Array) -> Array:
    """erfc(|x|), away from 0."""
    t = 2 / (2 + abs(x))
    return t * _polynomial(t, _ERFC) * jnp.exp(-x * x)


def _erfc(x: Array) -> Array:
    tail = _erfc_tail(x)
    return _near_zero(x, 0.5, 1 - _erf_series(x), jnp.where(x < 0, 2 - tail, tail))


def _erf(x: Array) -> Array:
    return _near_zero(x, 0.5, _erf_series(x), _with_sign_of(x, 1 - _erfc_tail(x)))


def _with_sign_of(x: Array, size: Array) -> Array:
    """Takes -0 for positive."""
    return jnp.where(x < 0, -size, size)


def _atan(x: Array) -> Array:
    small = jnp.where(abs(x) > 1, 1 / x, x)
    angle = small * _polynomial(small * small, _ATAN + _ATAN_TAIL)
    return jnp.where(abs(x) > 1, _sign(x) * (math.pi / 2) - angle, angle)


def _sign(x: Array) -> Array:
    return jnp.where(x > 0, 1, jnp.where(x < 0, -1, x))


def _floor(x: Array) -> Array:
    whole = jnp.where(abs(x) < 2**23, x.astype(jnp.int32).astype(x.dtype), x)
    return jnp.where(whole > x, whole - 1, jnp.where(x == 0, x, whole))


def _is_odd(whole: Array) -> Array:
    return _floor(whole / 2) * 2 != whole


def _round(x: Array, rounding_method: lax.RoundingMethod) -> Array:
    below = _floor(abs(x))
    rest = abs(x) - below  # exact, as it would not be below 0
    to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    up = (rest > 0.5) | (rest == 0.5) & _is_odd(below) if to_even else rest >= 0.5
    return jnp.where(x == 0, x, _with_sign_of(x, jnp.where(up, below + 1, below)))


def _positive_pow(x: Array, y: Array) -> Array:
    """The whole part of the logarithm is kept apart, since its rounding would grow with it."""
    log2 = jnp.log(x) * math.log2(math.e)
    exponent = jnp.clip(_floor(log2 + 0.5), -126, 126)
    fraction = jnp.log(x * fast_exp2_p.bind(-exponent)) * math.log2(math.e)
    coarse = _floor(y * 1024) * (1 / 1024)  # short enough that its product is exact
    scale = jnp.clip(_floor(y * log2), -126, 126)
    rest = (coarse * exponent - scale) + ((y - coarse) * exponent + y * fraction)
    in_range = fast_exp2_p.bind(rest) * fast_exp2_p.bind(scale)
    return jnp.where(abs(y * log2) < 150, in_range, fast_exp2_p.bind(y * log2))


def _small_pow(x: Array, y: Array) -> Array:
    """By squaring, so that a result which float32 can hold is exact."""
    bits, result = abs(y).astype(jnp.int32), jnp.ones_like(x)
    for bit in range(_EXACT_POWER_BITS):
        result, x = jnp.where(bits & (1 << bit) != 0, result * x, result), x * x
    return jnp.where(y < 0, 1 / result, result)


def _pow(x: Array, y: Array) -> Array:
    is_odd = _is_odd(y) if y.dtype == x.dtype else y & 1 != 0
    y = y.astype(x.dtype)
    is_whole = _floor(y) == y
    size = jnp.where(y == 0.5, jnp.sqrt(abs(x)), _positive_pow(abs(x), y))
    size = jnp.where(is_whole & (abs(y) < 2**_EXACT_POWER_BITS), _small_pow(abs(x), y), size)
    size = jnp.where(abs(x) == 1, 1, size)
    is_negative = (x < 0) | (1 / x < 0)  # as -0 is
    signed = jnp.where(is_negative & is_whole & is_odd, -size, size)
    return jnp.where((x < 0) & (x > -jnp.inf) & ~is_whole, jnp.nan, signed)


def _integer_pow(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    return _integer_pow(x * x, y // 2) * x if y % 2 else _integer_pow(x * x, y // 2)


# The primitive's parameters come by name, less those that only ask for accuracy.
REWRITES: dict[str, Callable[..., Array]] = {
    "add_any": lambda x, y: x + y,
    "atan": _atan,
    "ceil": lambda x: -_floor(-x),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "cosh": _cosh,
    "erf": _erf,
    "erfc": _erfc,
    "exp2": fast_exp2_p.bind,
    "expm1": _expm1,
    "floor": _floor,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "log1p": _log1p,
    "logistic": _logistic,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "pow": _pow,
    "round": _round,
    "sign": _sign,
    "sinh": _sinh,
    "square": lambda x: x * x,
    "tanh": _tanh,
}
