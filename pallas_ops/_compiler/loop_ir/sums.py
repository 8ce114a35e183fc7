"""Sums of floats whose results do not depend on the order in which the GPU takes the terms."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .loop import wide_dtype

_SPARE_BITS = 8  # kept below the last place of the largest term


def scaled(terms: Array, share: float) -> Array:
    """Multiplies by `share` in float32 or wider, where small terms survive. 1 changes nothing."""
    return terms if share == 1 else terms.astype(wide_dtype(terms.dtype)) * share


def over_time(terms: Array, share: float) -> Array:
    """Sums a share of each step's term in float64, so that no order overflows or cancels."""
    with jax.enable_x64(True):
        total = (terms.astype(jnp.float64) * share).sum(0)
        return total.astype(jnp.promote_types(terms.dtype, "float32"))


def added(start: Array, part: Array, share: float) -> Array:
    """Returns `start + part / share`, even where that quotient alone would overflow."""
    if share == 1:
        return start + part
    whole = part / share
    return jnp.where(jnp.isinf(whole), (start * share + part) / share, start + whole)


def scatter_add(total: Array, indices: Array, updates: Array, numbers: Any, mode: Any) -> Array:
    """A deterministic scatter-add, by fixed-point accumulation.

    Each term is scaled by the largest that goes to the same element, and is then added as integers,
    a few bits at a time.
    """

    def combined(scatter: Any, terms: Array) -> Array:
        return scatter(jnp.zeros_like(total, terms.dtype), indices, terms, numbers, mode=mode)

    add = functools.partial(combined, lax.scatter_add)
    largest = combined(lax.scatter_max, jnp.where(jnp.isnan(updates), jnp.inf, abs(updates)))
    (units,) = jax.linear_transpose(add, updates)(largest)  # The transpose is a gather.
    rest, exponents = jnp.ldexp(updates, -jnp.frexp(units)[1]), jnp.frexp(largest)[1]
    bits = max(30 - math.prod(indices.shape[:-1]).bit_length(), 1)  # so that no sum overflows
    digits = []
    for _ in range(math.ceil((jnp.finfo(total.dtype).nmant + _SPARE_BITS) / bits)):
        whole = jnp.round(rest * 2.0**bits)
        rest = rest * 2.0**bits - whole
        digits.append(add(whole.astype(jnp.int32)).astype(total.dtype))
    exact = functools.reduce(lambda low, high: high + low / 2.0**bits, digits[::-1]) / 2.0**bits
    # Infinities and NaNs add up alike in any order.
    half = jnp.where(jnp.isfinite(largest), jnp.ldexp(exact, exponents - 1), add(updates))
    return added(total, half, 0.5)
