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

# Abramowitz and Stegun, Handbook of Mathematical Functions, 4.4.49 and 7.1.26.
_ATAN = (1, -0.3333314528, 0.1999355085, -0.1420889944, 0.1065626393, -0.07528964)
_ATAN_TAIL = (0.0429096138, -0.0161657367, 0.0028662257)
_ERFC_SCALE = 0.3275911
_ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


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


def _erfc(x: Array) -> Array:
    t = 1 / (1 + _ERFC_SCALE * abs(x))
    tail = t * _polynomial(t, _ERFC) * jnp.exp(-x * x)
    return jnp.where(x < 0, 2 - tail, tail)


def _erf(x: Array) -> Array:
    terms = [2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(6)]
    return _near_zero(x, 0.5, x * _polynomial(-x * x, terms), 1 - _erfc(x))


def _atan(x: Array) -> Array:
    small = jnp.where(abs(x) > 1, 1 / x, x)
    angle = small * _polynomial(small * small, _ATAN + _ATAN_TAIL)
    return jnp.where(abs(x) > 1, _sign(x) * (math.pi / 2) - angle, angle)


def _sign(x: Array) -> Array:
    return jnp.where(x > 0, 1, jnp.where(x < 0, -1, x))


def _floor(x: Array) -> Array:
    whole = jnp.where(abs(x) < 2**23, x.astype(jnp.int32).astype(x.dtype), x)
    return jnp.where(whole > x, whole - 1, whole)


def _is_odd(whole: Array) -> Array:
    return _floor(whole / 2) * 2 != whole


def _round(x: Array, rounding_method: lax.RoundingMethod) -> Array:
    below = _floor(x)
    to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    up = (x - below > 0.5) | (x - below == 0.5) & (_is_odd(below) if to_even else x > 0)
    return jnp.where(up, below + 1, below)


def _pow(x: Array, y: Array) -> Array:
    y = y.astype(x.dtype)
    size = jnp.where((y == 0) | (abs(x) == 1), 1, jnp.exp(y * jnp.log(abs(x))))
    negative = jnp.where(_floor(y) == y, jnp.where(_is_odd(y), -size, size), jnp.nan)
    return jnp.where(x < 0, negative, size)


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
    "cosh": lambda x: (jnp.exp(x) + jnp.exp(-x)) / 2,
    "erf": _erf,
    "erfc": _erfc,
    "exp2": lambda x: jnp.exp(x * math.log(2)),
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
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "square": lambda x: x * x,
    "tanh": _tanh,
}
