"""Complex arithmetic and elementary functions on real and imaginary parts of one shape.

The inverse functions and tanh follow Kahan, "Branch Cuts for Complex Elementary Functions" (1987).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from .arrays import copysign, where


class Complex(NamedTuple):
    re: Array
    im: Array


def _real(value: float, like: Complex) -> Complex:
    return Complex(lax.full_like(like.re, value), lax.full_like(like.re, 0))


def _select(condition: Array, z: Complex, w: Complex) -> Complex:
    return Complex(lax.select(condition, z.re, w.re), lax.select(condition, z.im, w.im))


def _is_zero(z: Complex) -> Array:
    return (z.re == 0) & (z.im == 0)


def _times_i(z: Complex) -> Complex:
    return Complex(-z.im, z.re)


def _over_i(z: Complex) -> Complex:
    return Complex(z.im, -z.re)


def _rotated(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """Turns an odd circular function into its hyperbolic twin, or back."""
    return lambda z: _over_i(function(_times_i(z)))


def _times_unless_zero(factor: Array, x: Array) -> Array:
    """A product that stays zero when the factor has overflowed."""
    return lax.select(x == 0, x, factor * x)


def mul(z: Complex, w: Complex) -> Complex:
    re = lax.sub(lax.mul(z.re, w.re), lax.mul(z.im, w.im))
    return Complex(re, lax.add(lax.mul(z.re, w.im), lax.mul(z.im, w.re)))


def div(z: Complex, w: Complex) -> Complex:
    """Divides by Smith's method, which squares neither part of the divisor."""
    is_wide = abs(w.re) >= abs(w.im)
    # Dividing both numbers by i makes the real part of the divisor its larger one.
    z, w = _select(is_wide, z, _over_i(z)), _select(is_wide, w, _over_i(w))
    # Equal parts may be two zeros or two infinities.
    ratio = lax.select(abs(w.re) == abs(w.im), lax.sign(w.re) * lax.sign(w.im), w.im / w.re)
    scale = w.re + w.im * ratio
    return Complex((z.re + z.im * ratio) / scale, (z.im - z.re * ratio) / scale)


def _larger_and_smaller(z: Complex) -> tuple[Array, Array, Array]:
    """The sizes of the parts, and the square of their ratio. An infinite part outweighs a NaN."""
    re, im = abs(z.re), abs(z.im)
    is_wide = (re >= im) | (re == np.inf) | ((re != re) & (im != np.inf))
    larger, smaller = lax.select(is_wide, re, im), lax.select(is_wide, im, re)
    ratio = where(smaller < larger, smaller / larger, 1)
    return larger, smaller, ratio * ratio


def modulus(z: Complex) -> Array:
    larger, _, ratio_squared = _larger_and_smaller(z)
    return larger * lax.sqrt(1 + ratio_squared)


def sign(z: Complex) -> Complex:
    size = modulus(z)
    size = where(size == 0, 1, size)
    return Complex(z.re / size, z.im / size)


def _exceeds(z: Complex, w: Complex) -> Array:
    return lax.select(z.re == w.re, z.im > w.im, z.re > w.re)


def maximum(z: Complex, w: Complex) -> Complex:
    return _select(_exceeds(z, w), z, w)


def minimum(z: Complex, w: Complex) -> Complex:
    return _select(_exceeds(w, z), z, w)


def exp(z: Complex) -> Complex:
    # The magnitude is applied in two factors, since exp(re) may overflow where the result does not.
    is_large = z.re > 64
    first = lax.exp(lax.select(is_large, z.re * 0.5, z.re))
    second = where(is_large, first, 1)
    im = where(z.im == 0, z.im, first * lax.sin(z.im) * second)
    return Complex(first * lax.cos(z.im) * second, im)


def exp2(z: Complex) -> Complex:
    return exp(Complex(z.re * math.log(2), z.im * math.log(2)))


def expm1(z: Complex) -> Complex:
    half_sine = lax.sin(z.im * 0.5)
    re = lax.expm1(z.re) * lax.cos(z.im) - 2 * half_sine * half_sine
    return Complex(re, _times_unless_zero(lax.exp(z.re), lax.sin(z.im)))


def log(z: Complex) -> Complex:
    larger, smaller, ratio_squared = _larger_and_smaller(z)
    is_near_one = (larger > 0.5) & (larger < 2)
    excess = lax.select(is_near_one, (larger - 1) * (larger + 1) + smaller * smaller, ratio_squared)
    re = where(is_near_one, 0, lax.log(larger)) + 0.5 * lax.log1p(excess)
    return Complex(re, lax.atan2(z.im, z.re))


def log1p(z: Complex) -> Complex:
    plain = log(Complex(1 + z.re, z.im))
    is_small = (abs(z.re) < 0.5) & (abs(z.im) < 2)
    careful = 0.5 * lax.log1p(z.re * (2 + z.re) + z.im * z.im)
    return Complex(lax.select(is_small, careful, plain.re), plain.im)


def sqrt(z: Complex) -> Complex:
    half = Complex(z.re * 0.5, z.im * 0.5)  # first, so that the sum cannot overflow
    larger = lax.sqrt(abs(half.re) + modulus(half))
    smaller = where(larger == 0, 0, abs(half.im) / larger)
    smaller = where(abs(z.im) == np.inf, np.inf, smaller)
    re, im = _select(z.re >= 0, Complex(larger, smaller), Complex(smaller, larger))
    return Complex(re, copysign(im, z.im))


def rsqrt(z: Complex) -> Complex:
    return div(_real(1, z), sqrt(z))


def power(z: Complex, w: Complex) -> Complex:
    value = _select(_is_zero(z) & (w.re > 0), _real(0, z), exp(mul(w, log(z))))
    return _select(_is_zero(w), _real(1, z), value)


def logistic(z: Complex) -> Complex:
    # Use exp(z) / (1 + exp(z)) in the left half-plane, where exp(-z) would overflow.
    is_left = z.re < 0
    small = exp(_select(is_left, z, Complex(-z.re, -z.im)))
    return div(_select(is_left, small, _real(1, z)), Complex(1 + small.re, small.im))


def sinh(z: Complex) -> Complex:
    im = _times_unless_zero(lax.cosh(z.re), lax.sin(z.im))
    return Complex(lax.sinh(z.re) * lax.cos(z.im), im)


def cosh(z: Complex) -> Complex:
    im = _times_unless_zero(lax.sinh(z.re), lax.sin(z.im))
    return Complex(lax.cosh(z.re) * lax.cos(z.im), im)


def tanh(z: Complex) -> Complex:
    tangent, sine = lax.tan(z.im), lax.sinh(z.re)
    secant_squared = 1 + tangent * tangent
    scale = 1 + secant_squared * sine * sine
    near = Complex(secant_squared * lax.sqrt(1 + sine * sine) * sine / scale, tangent / scale)
    far = Complex(lax.sign(z.re), 4 * tangent / secant_squared * lax.exp(-2 * abs(z.re)))
    return _select(abs(z.re) > (20 if z.re.dtype == np.float64 else 10), far, near)


def _roots_about_one(z: Complex) -> tuple[Complex, Complex]:
    return sqrt(Complex(1 - z.re, -z.im)), sqrt(Complex(1 + z.re, z.im))


def asin(z: Complex) -> Complex:
    below, above = _roots_about_one(z)
    re = lax.atan2(z.re, below.re * above.re - below.im * above.im)
    return Complex(re, lax.asinh(below.re * above.im - below.im * above.re))


def acos(z: Complex) -> Complex:
    below, above = _roots_about_one(z)
    im = lax.asinh(below.im * above.re - below.re * above.im)
    return Complex(2 * lax.atan2(below.re, above.re), im)


def acosh(z: Complex) -> Complex:
    angle = acos(z)
    return Complex(abs(angle.im), copysign(angle.re, z.im))


def atanh(z: Complex) -> Complex:
    size = abs(z.re)
    distance = modulus(Complex(1 - size, z.im))
    excess = 4 * (size / distance) / distance
    # Next to a pole the excess overflows, while its logarithm is small.
    beside_pole = 0.5 * (math.log(2) - lax.log(distance))
    re = lax.select(excess == np.inf, beside_pole, 0.25 * lax.log1p(excess))
    im = 0.5 * (lax.atan2(z.im, 1 + z.re) + lax.atan2(z.im, 1 - z.re))
    return Complex(copysign(re, z.re), im)


def atan2(y: Complex, x: Complex) -> Complex:
    xx, yy = mul(x, x), mul(y, y)
    radius = sqrt(Complex(xx.re + yy.re, xx.im + yy.im))
    return _over_i(log(div(Complex(x.re - y.im, x.im + y.re), radius)))


FUNCTIONS: dict[str, Callable[..., Complex]] = {
    "acos": acos,
    "acosh": acosh,
    "asin": asin,
    "asinh": _rotated(asin),
    "atan": _rotated(atanh),
    "atan2": atan2,
    "atanh": atanh,
    "cos": lambda z: cosh(_times_i(z)),
    "cosh": cosh,
    "div": div,
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "logistic": logistic,
    "max": maximum,
    "min": minimum,
    "mul": mul,
    "pow": power,
    "rsqrt": rsqrt,
    "sign": sign,
    "sin": _rotated(sinh),
    "sinh": sinh,
    "sqrt": sqrt,
    "tan": _rotated(tanh),
    "tanh": tanh,
}
