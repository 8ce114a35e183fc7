"""A Kronecker product applied to vectors, one factor at a time."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from . import _checks as checks
from ._precision import Precision, as_asked, product


def kron_matmul(factors: Sequence[ArrayLike], x: ArrayLike) -> Array:
    """The definition of `pallas_ops.kron_matmul`."""
    matrices, x = check(factors, x)
    return multiply(matrices, x, as_asked(None, jnp.result_type(*matrices, x)))


def check(factors: Any, x: Any) -> tuple[list[Array], Array]:
    if not isinstance(factors, Sequence):
        raise TypeError(f"factors must be a list of matrices, got {type(factors).__name__}")
    if not factors:
        raise ValueError("factors must hold at least one matrix, got none")
    named = {f"factors[{i}]": factor for i, factor in enumerate(factors)}
    *factors, x = checks.as_promotable_arrays(named | {"x": x})
    for name, factor in zip(named, factors, strict=True):
        if factor.ndim != 2:
            raise ValueError(f"{name} must be a matrix, got shape {factor.shape}")
    size = math.prod(factor.shape[1] for factor in factors)
    if x.ndim not in (1, 2) or x.shape[0] != size:
        raise ValueError(
            f"x must have shape (n,) or (n, columns), where n = {size} is the product of the "
            f"factors' column counts, got {x.shape}"
        )
    return factors, x


def growth(rows: int, columns: int) -> Fraction | float:
    """Returns how much a factor enlarges its input.

    With factors in rising order of growth, no intermediate is larger than both `x` and the result.
    """
    return Fraction(rows, columns) if columns else math.inf


@functools.partial(jax.jit, static_argnums=2)
def multiply(factors: list[Array], x: Array, precision: Precision) -> Array:
    dtype, columns = jnp.result_type(*factors, x), x.shape[1:]
    grid = x.astype(dtype).reshape(*(factor.shape[1] for factor in factors), *columns)
    for axis in sorted(range(len(factors)), key=lambda axis: growth(*factors[axis].shape)):
        contract = functools.partial(jnp.tensordot, axes=(1, axis))
        grid = jnp.moveaxis(
            product(contract, factors[axis].astype(dtype), grid, precision), 0, axis
        )
    return grid.reshape(math.prod(factor.shape[0] for factor in factors), *columns)
