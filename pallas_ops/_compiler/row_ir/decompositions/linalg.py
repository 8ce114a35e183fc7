"""Factorisations and solves of small matrices, unrolled a row or a column at a time.

Past `MAX_UNROLLED`, `larger.py` takes over.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from . import larger
from .arrays import (
    at,
    broadcast_to,
    cast,
    is_complex,
    pad,
    positions,
    repeated,
    sliced,
    where,
    widen,
)
from .decomposition import Decomposition, operand_type
from .matrices import COLUMNS, MAX_SIZE, ROWS, conjugate, outer, pivot_size, scale

MAX_UNROLLED = 16
# Fewer right-hand sides make little code. More are likely a batch, with one for each row.
_MANY_SIDES = range(9, 2 * MAX_SIZE + 1)


def _choose(x: Array, axis: int, index: Array) -> Array:
    """Selects an element or a row of `x` by a computed index, one for each matrix."""
    cases = jnp.unstack(x, axis=axis)
    return lax.select_n(broadcast_to(index, cases[0].shape), *cases)


def _cholesky(matrix: Array) -> tuple[Array, Array]:
    size, columns = matrix.shape[-1], []
    definite = lax.full(matrix.shape[:-2], True)
    for done in range(size):
        column = at(matrix, COLUMNS, 0)
        pivot = at(column, -1, 0).real
        definite &= pivot > 0
        root = lax.sqrt(pivot)
        finished = repeated(cast(root, matrix.dtype), -1, 1)
        if done + 1 < size:
            below = scale(sliced(column, -1, 1), 1 / root)
            matrix = sliced(sliced(matrix, ROWS, 1), COLUMNS, 1) - outer(below, conjugate(below))
            finished = lax.concatenate([finished, below], below.ndim - 1)
        columns.append(pad(finished, -1, done, 0))
    return jnp.stack(columns, COLUMNS), definite


def cholesky(matrix: Array) -> Array:
    """Factorises from the lower triangle. The result is all NaN unless it is positive definite."""
    factorise = _cholesky if matrix.shape[-1] <= MAX_UNROLLED else larger.cholesky
    factor, definite = factorise(widen(matrix))
    factor = cast(factor, matrix.dtype)
    failure = lax.full_like(factor, complex(np.nan, np.nan) if is_complex(factor) else np.nan)
    return lax.select(broadcast_to(definite, factor.shape), factor, failure)


def _eliminate(rows: Array, pivot_row: Array, step: int) -> Array:
    """Clears one column of the rows below a pivot, and keeps the multipliers in its place."""
    pivot = at(pivot_row, -1, step)
    # Under a zero pivot the column is all zeros, and stays so.
    multipliers = scale(at(rows, COLUMNS, step), 1 / where(pivot == 0, 1, pivot))
    pieces = [sliced(rows, COLUMNS, 0, step)] if step else []
    pieces.append(repeated(multipliers, COLUMNS, 1))
    if step + 1 < rows.shape[COLUMNS]:
        update = outer(multipliers, sliced(pivot_row, -1, step + 1))
        pieces.append(sliced(rows, COLUMNS, step + 1) - update)
    return lax.concatenate(pieces, rows.ndim - 1)


def lu(matrix: Array) -> list[Array]:
    height, length = matrix.shape[-2:]
    rows = widen(matrix)
    if max(height, length) > MAX_UNROLLED:
        factors, swaps, permutation = larger.lu(rows)
        return [cast(factors, matrix.dtype), swaps, permutation]
    finished, pivots = [], []
    for step in range(min(height, length)):
        if step + 1 == height:
            pivots.append(lax.full(matrix.shape[:-2], step, np.int32))
            break
        offset = lax.argmax(pivot_size(at(rows, COLUMNS, step)), rows.ndim - 2, np.int32)
        pivot_row = _choose(rows, ROWS, offset)
        first, rest = at(rows, ROWS, 0), sliced(rows, ROWS, 1)
        vacated = positions(rest, ROWS) + 1 == broadcast_to(offset, rest.shape)
        rest = lax.select(vacated, repeated(first, ROWS, rest.shape[ROWS]), rest)
        rows = _eliminate(rest, pivot_row, step)
        finished.append(repeated(pivot_row, ROWS, 1))
        pivots.append(offset + step)
    factors = cast(lax.concatenate([*finished, rows], rows.ndim - 2), matrix.dtype)
    swaps = jnp.stack(pivots, -1)
    return [factors, swaps, lu_pivots_to_permutation(swaps, permutation_size=height)]


def lu_pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    if permutation_size > MAX_UNROLLED:
        return larger.lu_pivots_to_permutation(pivots, permutation_size)
    shape = (*pivots.shape[:-1], permutation_size)
    permutation = places = lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
    for step, pivot in enumerate(jnp.unstack(pivots, axis=-1)):
        leaving = broadcast_to(at(permutation, -1, step), shape)
        arriving = broadcast_to(_choose(permutation, -1, pivot), shape)
        permutation = lax.select(places == broadcast_to(pivot, shape), leaving, permutation)
        permutation = lax.select(places == step, arriving, permutation)
    return permutation


def _substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    """Solves a @ x = b by substitution, eliminating each row of x from the other equations."""
    size = a.shape[-1]
    solved = []
    for index in range(size) if lower else reversed(range(size)):
        column = at(a, COLUMNS, index)
        row = at(b, ROWS, 0 if lower else index)
        if not unit_diagonal:
            row = scale(row, 1 / at(column, -1, index))
        solved.append(row)
        if lower and index + 1 < size:
            b = sliced(b, ROWS, 1) - outer(sliced(column, -1, index + 1), row)
        elif not lower and index:
            b = sliced(b, ROWS, 0, index) - outer(sliced(column, -1, 0, index), row)
    return jnp.stack(solved if lower else solved[::-1], ROWS)


def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    a = widen(conjugate(a) if conjugate_a else a)
    # x @ a = b is a.T @ x.T = b.T, and two transposes cancel.
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    sides = widen(b if left_side else b.mT)
    is_long = a.shape[-1] > MAX_UNROLLED and sides.shape[-1] in _MANY_SIDES
    x = (larger.substitute if is_long else _substitute)(a, sides, lower, unit_diagonal)
    return cast(x if left_side else x.mT, b.dtype)


def _side(eqn: JaxprEqn) -> int:
    return max(operand_type(eqn).shape[-2:])


def _rule(
    expand: Callable[..., Any],
    size: Callable[[JaxprEqn], int] = _side,
    applies: Callable[[JaxprEqn], bool] = lambda eqn: True,
) -> Decomposition:
    def why_too_large(eqn: JaxprEqn) -> str | None:
        return f"is larger than {MAX_SIZE} x {MAX_SIZE}" if size(eqn) > MAX_SIZE else None

    return Decomposition(expand, applies, why_too_large, lambda eqn: size(eqn) > MAX_UNROLLED)


RULES = {
    "cholesky": _rule(cholesky),
    "lu": _rule(lu, applies=lambda eqn: 0 not in operand_type(eqn).shape[-2:]),
    "lu_pivots_to_permutation": _rule(
        lu_pivots_to_permutation, lambda eqn: eqn.params["permutation_size"]
    ),
    "triangular_solve": _rule(triangular_solve),
}
