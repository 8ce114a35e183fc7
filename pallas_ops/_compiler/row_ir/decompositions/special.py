"""Special functions, each from a series of fixed length for its precision."""

import functools
import itertools
import math

import numpy as np
from jax import Array, lax

from pallas_ops._compat import compat_math

from .arrays import copysign, elementwise, horner, where
from .decomposition import Decomposition

# The Bernoulli numbers B2, B4, B6 and so on.
BERNOULLI = (
    *(1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510),
    *(43867 / 798, -174611 / 330, 854513 / 138, -236364091 / 2730),
)
# The positive root of digamma, as a float64 and what that leaves over.
DIGAMMA_ROOT = (1.4616321449683622, 9.549995429965697e-17)
DIGAMMA_SLOPE_AT_ROOT = 0.9676722454476212


def _is_double(x: Array) -> bool:
    return x.dtype == np.float64


def _is_integer(x: Array) -> Array:
    return x == lax.floor(x)


def _is_even(x: Array) -> Array:
    return _is_integer(x * 0.5)


def _digamma_of_positive(x: Array) -> Array:
    """Digamma for x > 0. It subtracts the series at the root termwise, to avoid cancellation."""
    shift, terms = (10, 8) if _is_double(x) else (5, 4)
    root = float(x.dtype.type(DIGAMMA_ROOT[0]))
    at_rounded_root = (root - DIGAMMA_ROOT[0] - DIGAMMA_ROOT[1]) * DIGAMMA_SLOPE_AT_ROOT
    offset = x - root
    # digamma(y) is near log(y) - P(1 / y). Divide P(u) - P(u0) by u - u0, for u0 at the root.
    u0 = 1 / (root + shift)
    series = [0.5]
    for k, number in enumerate(BERNOULLI[:terms], 1):
        series += [number / (2 * k), 0.0]
    quotient = list(itertools.accumulate(series[-2::-1], lambda total, term: total * u0 + term))
    shifted = x + shift
    total = offset / shifted * horner(1 / shifted, [term * u0 for term in reversed(quotient)])
    for k in reversed(range(shift)):  # digamma(y) = digamma(y + 1) - 1 / y
        total += offset / (x + k) * (1 / (root + k))
    return where(x == np.inf, x, total + lax.log1p(offset * u0) + at_rounded_root)


def digamma(x: Array) -> Array:
    is_reflected = x < 0
    value = _digamma_of_positive(where(is_reflected, 1 - x, x))
    fraction = x - lax.round(x)  # exact, where pi * x would lose the distance to a pole
    cotangent = lax.sin(math.pi * (0.5 - abs(fraction))) / lax.sin(math.pi * fraction)
    value = where(is_reflected, value - math.pi * cotangent, value)
    return where(x == 0, -np.inf, where(is_reflected & _is_integer(x), np.nan, value))


def digamma_with_signed_pole(x: Array) -> Array:
    return where(x == 0, -1 / x, digamma(x))


def zeta(x: Array, q: Array) -> Array:
    """Hurwitz's zeta function: the first terms of its sum, and Euler-Maclaurin for the rest."""
    summed, corrections = 10, 12 if _is_double(x) else 6
    total = functools.reduce(lax.add, [lax.pow(q + k, -x) for k in reversed(range(summed))])
    start = q + summed
    inverse_square = 1 / (start * start)
    series = lax.full_like(x, 0)
    for k in range(corrections, 0, -1):
        series += BERNOULLI[k - 1] / math.factorial(2 * k)
        if k > 1:
            series *= (x + (2 * k - 2)) * (x + (2 * k - 3)) * inverse_square
    # The leading term has its own power, as the next one down underflows sooner.
    power = lax.pow(start, 1 - x)
    rest = power * (1 / (x - 1) + (0.5 + series * x / start) / start)
    total += where(power == 0, 0, rest)
    at_pole = where(_is_even(x), np.inf, lax.full_like(x, np.nan))
    total = where((q <= 0) & _is_integer(q), at_pole, total)
    total = where((x < 1) | ((q <= 0) & ~_is_integer(x)), np.nan, total)
    return where(x == 1, np.inf, total)


def polygamma(order: Array, x: Array) -> Array:
    size = lax.exp(lax.lgamma(order + 1)) * zeta(order + 1, x)
    value = where(order == 0, digamma(x), where(_is_even(order), -size, size))
    return where((order < 0) | ~_is_integer(order), np.nan, value)


def scaled_bessel(order: int, x: Array) -> Array:
    """exp(-|x|) times the modified Bessel function of order 0 or 1."""
    # The asymptotic series is good to about exp(-2 x), which sets where it can take over.
    boundary, near_terms, far_terms = (19, 35, 30) if _is_double(x) else (9, 17, 11)
    size = abs(x)
    near_series = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(near_terms)]
    near = horner(size * size * 0.25, near_series) * lax.exp(-size)
    far_series = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, far_terms):
        far_series.append(far_series[-1] * ((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    far = horner(1 / size, far_series) * lax.rsqrt(size)
    if order:
        near, far = near * (x * 0.5), copysign(far, x)
    return where(size < boundary, near, far)


RULES = {
    "bessel_i0e": Decomposition(elementwise(functools.partial(scaled_bessel, 0))),
    "bessel_i1e": Decomposition(elementwise(functools.partial(scaled_bessel, 1))),
    "digamma": Decomposition(
        elementwise(digamma_with_signed_pole if compat_math.DIGAMMA_HAS_SIGNED_POLE else digamma)
    ),
    "erf_inv": Decomposition(elementwise(compat_math.erf_inv)),
    "polygamma": Decomposition(elementwise(polygamma)),
    "zeta": Decomposition(elementwise(zeta)),
}
