"""Factorisations and solves whose code stays short where `linalg.py`'s would compile slowly."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .arrays import at, broadcast_to, cast, pad, positions, repeated, sliced, where
from .matrices import (
    COLUMNS,
    ROWS,
    STACK,
    Elimination,
    Index,
    conjugate,
    greatest,
    pivot_size,
    scale,
    sweep,
    total,
    with_element,
)

_BLOCK_ROWS = 4  # lanes never share out so short an axis


def cholesky(matrix: Array) -> tuple[Array, Array]:
    """Returns the Cholesky factor, and whether the matrix is positive definite."""

    def step(index: Index, definite: Array, columns: Array) -> tuple[Array, Elimination]:
        column, count = at(columns, STACK, 0), columns.shape[STACK]
        # One element for each column of the stack, from the diagonal down.
        lower = lax.dynamic_slice_in_dim(
            pad(column, -1, 0, count), index, count, -1, allow_negative_indices=False
        )
        pivot = at(lower, -1, 0).real
        root = lax.sqrt(pivot)
        below = where(positions(column, -1) > index, scale(column, 1 / root), 0)
        finished = with_element(below, index, cast(root, below.dtype))
        multiples = conjugate(scale(sliced(lower, -1, 1), 1 / root))
        return definite & (pivot > 0), Elimination(finished, multiples, below)

    definite, columns = sweep(step, matrix.shape[-1], lax.full(matrix.shape[:-2], True), matrix.mT)
    return columns.mT, definite


def _counting(batch: tuple[int, ...], size: int) -> Array:
    return lax.broadcasted_iota(np.int32, (*batch, size), len(batch))


def _swapped(places: Array, index: Index, pivot: Array) -> Array:
    """Updates each row's position for a swap of the rows at `index` and `pivot`."""
    pivot = broadcast_to(pivot, places.shape)
    arrived = lax.select(places == pivot, lax.full_like(places, index), places)
    return lax.select(places == index, pivot, arrived)


def _inverse(permutation: Array) -> Array:
    table = repeated(permutation, COLUMNS, permutation.shape[-1])
    return total(where(table == positions(table, COLUMNS), positions(table, ROWS), 0), ROWS)


def lu(matrix: Array) -> list[Array]:
    """LU with implicit pivoting: rows stay in their lanes, and `places` has LAPACK's order."""
    batch, (height, length) = matrix.shape[:-2], matrix.shape[-2:]

    def step(index: Index, state: list[Array], columns: Array) -> tuple[list[Array], Elimination]:
        (places, swaps), column, rest = state, at(columns, STACK, 0), sliced(columns, STACK, 1)
        sizes = where(places >= index, pivot_size(column), -1)
        is_largest = (sizes == broadcast_to(greatest(sizes), sizes.shape)) | (sizes != sizes)
        swap = lax.reduce_min(where(is_largest, places, height - 1), [len(batch)])
        places = _swapped(places, index, swap)
        is_pivot, is_below = places == index, places > index
        pivot = total(where(is_pivot, column, 0))
        pivot_row = total(where(repeated(is_pivot, STACK, rest.shape[STACK]), rest, 0))
        # Under a zero pivot the column is all zeros, and stays so.
        below = where(is_below, scale(column, 1 / where(pivot == 0, 1, pivot)), 0)
        finished = lax.select(is_below, below, column)
        return [places, with_element(swaps, index, swap)], Elimination(finished, pivot_row, below)

    count = min(height, length)
    start = [_counting(batch, height), _counting(batch, count)]
    (places, swaps), columns = sweep(step, count, start, matrix.mT)
    permutation = _inverse(places)
    order = repeated(permutation, STACK, 1)
    ordered = jnp.take_along_axis(columns, order, -1, "clip", wrap_negative_indices=False)
    return [ordered.mT, swaps, permutation]


def lu_pivots_to_permutation(pivots: Array, size: int) -> Array:
    places = _counting(pivots.shape[:-1], size)
    for index, pivot in enumerate(jnp.unstack(pivots, axis=-1)):
        places = _swapped(places, index, pivot)
    return _inverse(places)


def _solve_block(corner: Array, block: Array, unit_diagonal: bool) -> list[Array]:
    solved: list[Array] = []
    for index, row in enumerate(jnp.unstack(block, axis=ROWS)):
        factors = at(corner, ROWS, index)
        for column, earlier in enumerate(solved):
            row -= scale(earlier, at(factors, -1, column))
        solved.append(row if unit_diagonal else scale(row, 1 / at(factors, -1, index)))
    return solved


def substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    """Solves a @ x = b, with b in blocks of rows, so that lanes share out its columns."""
    if not lower:
        flipped = substitute(jnp.flip(a, (ROWS, COLUMNS)), jnp.flip(b, ROWS), True, unit_diagonal)
        return jnp.flip(flipped, ROWS)

    size, solved, negated = a.shape[-1], list[Array](), list[Array]()
    for start in range(0, size, _BLOCK_ROWS):
        stop = min(start + _BLOCK_ROWS, size)
        block, equations = sliced(b, ROWS, start, stop), sliced(a, ROWS, start, stop)
        for index, row in enumerate(negated):
            factors = broadcast_to(sliced(equations, COLUMNS, index, index + 1), block.shape)
            # A sum is dealt out as its first term is, and b may have come dealt out by rows.
            block = lax.add(lax.mul(factors, sliced(row, ROWS, 0, stop - start)), block)
        solved += _solve_block(sliced(equations, COLUMNS, start, stop), block, unit_diagonal)
        negated += [repeated(-row, ROWS, _BLOCK_ROWS) for row in solved[start:]]
    return jnp.stack(solved, ROWS)
