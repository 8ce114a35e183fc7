"""QR by Householder reflections, with LAPACK's conventions.

A reflection is `I - tau * v @ v.conj().T`, where `v` is 0 above the diagonal and 1 on it. Its part
below the diagonal is stored there, and R is stored on and above it.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn

from .arrays import (
    as_signed,
    at,
    broadcast_to,
    cast,
    copysign,
    is_complex,
    pad,
    positions,
    repeated,
    sliced,
    where,
    widen,
)
from .decomposition import Decomposition, operand_type
from .matrices import (
    COLUMNS,
    MAX_SIZE,
    ROWS,
    STACK,
    Elimination,
    Index,
    conjugate,
    element,
    greatest,
    is_unrolled,
    outer,
    repeat,
    rotated,
    scale,
    sweep,
    total,
    with_element,
)

MAX_ELEMENTS = 32 * 1024  # in float32, half of a block's registers


def _larger_part(x: Array) -> Array:
    return lax.max(abs(x.real), abs(x.imag)) if is_complex(x) else abs(x)


def _squared(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if is_complex(x) else x * x


def _unit_for(size: Array) -> Array:
    """A power of two near `size`. Division by it is exact, and keeps squares within range."""
    info = jnp.finfo(size.dtype)
    bounded = lax.clamp(info.tiny, size, 1 / info.tiny)
    return lax.bitcast_convert_type(as_signed(bounded) & -(1 << info.nmant), size.dtype)


def _reflection(column: Array, index: Index) -> tuple[Array, Array, Array]:
    """LAPACK's `larfg`. Returns the column as it is stored, `v` and `tau`."""
    is_below = positions(column, -1) > index
    diagonal, below = element(column, index), where(is_below, column, 0)
    largest_below = greatest(_larger_part(below))
    unit = _unit_for(lax.max(largest_below, _larger_part(diagonal)))
    alpha, below = scale(diagonal, 1 / unit), scale(below, 1 / unit)
    beta = -copysign(lax.sqrt(_squared(alpha) + total(_squared(below))), alpha.real)
    # The diagonal must come out real, so a complex one is reflected even with zeros below it.
    is_done = largest_below == 0
    if is_complex(column):
        is_done &= diagonal.imag == 0
    gap = alpha - cast(beta, alpha.dtype)
    tau = where(is_done, 0, scale(gap, -1 / beta))
    below = scale(below, where(is_done, 0, 1 / gap))
    diagonal = lax.select(is_done, diagonal, cast(beta * unit, column.dtype))
    stored = with_element(lax.select(is_below, below, column), index, diagonal)
    return stored, _vector(below, index), tau


def _vector(stored: Array, index: Index) -> Array:
    rows = positions(stored, -1)
    return lax.select(rows > index, stored, cast(rows == index, stored.dtype))


def _multiples(stack: Array, vector: Array, tau: Array) -> Array:
    """The multiple of `vector` that a reflection subtracts from each vector of the stack."""
    projections = total(stack * repeated(conjugate(vector), STACK, stack.shape[STACK]))
    # With a tau of 0 nothing changes, not even beside an infinity.
    return where(broadcast_to(tau == 0, projections.shape), 0, scale(projections, tau))


def _reflect(stack: Array, vector: Array, tau: Array) -> Array:
    return stack - outer(_multiples(stack, vector, tau), vector)


def _reflect_by_stored(stack: Array, column: Array, taus: Array, index: Index) -> Array:
    return _reflect(stack, _vector(column, index), element(taus, index))


def _reflect_by_all(stack: Array, stored: Array, taus: Array, reverse: bool) -> Array:
    count = taus.shape[-1]
    indices = range(count)[:: -1 if reverse else 1]
    if is_unrolled(count):
        for index in indices:
            stack = _reflect_by_stored(stack, at(stored, STACK, index), taus, index)
        return stack

    def turn(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        stack, column, rest = state[0], at(state[1], STACK, 0), sliced(state[1], STACK, 1)
        return _reflect_by_stored(stack, column, taus, index), rotated(rest, column)

    stored = sliced(stored, STACK, 0, count)
    return repeat(turn, indices, (stack, jnp.flip(stored, STACK) if reverse else stored))[0]


def _no_taus(columns: Array) -> Array:
    return lax.full((*columns.shape[:-2], min(columns.shape[-2:])), 0, columns.dtype)


def geqrf(matrix: Array) -> list[Array]:
    def step(index: Index, taus: Array, columns: Array) -> tuple[Array, Elimination]:
        stored, vector, tau = _reflection(at(columns, STACK, 0), index)
        multiples = _multiples(sliced(columns, STACK, 1), vector, conjugate(tau))
        return with_element(taus, index, tau), Elimination(stored, multiples, vector)

    columns, count = widen(matrix).mT, min(matrix.shape[-2:])
    taus, stored = sweep(step, count, _no_taus(columns), sliced(columns, STACK, 0, count))
    if count < columns.shape[STACK]:
        # Lanes may share out a wide matrix's columns, which each step would then shift.
        rest = _reflect_by_all(
            sliced(columns, STACK, count), stored, conjugate(taus), reverse=False
        )
        stored = lax.concatenate([stored, rest], rest.ndim - 2)
    return [cast(stored.mT, matrix.dtype), cast(taus, matrix.dtype)]


def _norms(columns: Array, index: Index) -> Array:
    """The columns' norms from row `index` down. LAPACK updates its own, so near ties may differ."""
    columns = where(positions(columns, -1) >= index, columns, 0)
    units = _unit_for(greatest(_larger_part(columns)))
    return lax.sqrt(total(_squared(scale(columns, 1 / units)))) * units


def _picked(mask: Array, x: Array) -> Array:
    """The one column, or the one number, that a mask over the columns marks."""
    return total(where(broadcast_to(mask, x.shape), x, 0), mask.ndim - 1)


def _placed(mask: Array, value: Array, x: Array) -> Array:
    values = repeated(value, mask.ndim - 1, mask.shape[-1])
    return lax.select(broadcast_to(mask, x.shape), values, x)


def geqp3(matrix: Array, leading: Array, **_: Any) -> list[Array]:
    """QR with column pivoting: any that `leading` marks, then the longest. Columns count from 1."""

    def turn(index: Array, state: list[Array]) -> list[Array]:
        columns, order, taus, is_leading = state
        places = positions(order, -1)
        norms = where(is_leading, math.inf, _norms(columns, index))
        pivot = lax.argmax(where(places >= index, norms, -1), order.ndim - 1, np.int32)
        is_next, is_pivot = places == index, places == broadcast_to(pivot, places.shape)
        stored, vector, tau = _reflection(_picked(is_pivot, columns), index)
        columns = _placed(is_pivot, _picked(is_next, columns), columns)
        is_later = broadcast_to(places > index, columns.shape)
        columns = lax.select(is_later, _reflect(columns, vector, conjugate(tau)), columns)
        moved = _placed(is_pivot, _picked(is_next, order), order)
        return [
            _placed(is_next, stored, columns),
            _placed(is_next, _picked(is_pivot, order), moved),
            with_element(taus, index, tau),
            is_leading & ~is_pivot,
        ]

    columns, order = widen(matrix).mT, positions(leading, -1, leading.dtype) + 1
    start = [columns, order, _no_taus(columns), leading != 0]
    stored, order, taus = repeat(turn, range(min(matrix.shape[-2:])), start)[:3]
    return [cast(stored.mT, matrix.dtype), order, cast(taus, matrix.dtype)]


def _first_columns_of_q(matrix: Array, taus: Array, count: int) -> Array:
    stored, taus = widen(matrix).mT, widen(taus)

    def identity(start: int, stop: int) -> Array:
        shape = (*stored.shape[:-2], stop - start, stored.shape[-1])
        columns, rows = (lax.broadcasted_iota(np.int32, shape, len(shape) - i) for i in (2, 1))
        return cast(columns + start == rows, stored.dtype)

    if not is_unrolled(taus.shape[-1]):
        return cast(
            _reflect_by_all(identity(0, count), stored, taus, reverse=True).mT, matrix.dtype
        )
    # A column of the identity is left alone by every reflection after its own.
    q = identity(taus.shape[-1], count)
    for index in reversed(range(taus.shape[-1])):
        q = lax.concatenate([identity(index, index + 1), q], q.ndim - 2)
        q = _reflect_by_stored(q, at(stored, STACK, index), taus, index)
    return cast(q.mT, matrix.dtype)


def householder_product(matrix: Array, taus: Array) -> Array:
    return _first_columns_of_q(matrix, taus, matrix.shape[COLUMNS])


def ormqr(matrix: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> Array:
    stored, taus = widen(matrix).mT, widen(conjugate(taus) if transpose else taus)
    if left:
        return cast(_reflect_by_all(widen(c).mT, stored, taus, not transpose).mT, c.dtype)
    # c @ H is the transpose of H.T @ c.T, and H.T reflects along the conjugate of v.
    return cast(_reflect_by_all(widen(c), conjugate(stored), taus, transpose), c.dtype)


def qr(matrix: Array, *, pivoting: bool, full_matrices: bool, **_: Any) -> list[Array]:
    *batch, height, length = matrix.shape
    if pivoting:
        stored, order, taus = geqp3(widen(matrix), lax.full((*batch, length), 0, np.int32))
    else:
        stored, taus = geqrf(widen(matrix))
    size = min(height, length)
    count = height if full_matrices else size
    r = sliced(stored, ROWS, 0, size)
    r = pad(where(positions(r, ROWS) <= positions(r, COLUMNS), r, 0), ROWS, 0, count - size)
    factors = [cast(each, matrix.dtype) for each in (_first_columns_of_q(stored, taus, count), r)]
    return [*factors, order - 1] if pivoting else factors


def _why_too_large(height: int, length: int) -> str | None:
    if min(height, length) > MAX_SIZE:
        return f"is larger than {MAX_SIZE} on its shorter side"
    return f"is larger than {MAX_ELEMENTS:,} elements" if height * length > MAX_ELEMENTS else None


def _factorisation(expand: Callable[..., Any]) -> Decomposition:
    return Decomposition(
        expand,
        lambda eqn: 0 not in operand_type(eqn).shape[-2:],
        lambda eqn: _why_too_large(*operand_type(eqn).shape[-2:]),
        is_better_in_xla=lambda eqn: True,
    )


def _why_reflections_too_large(eqn: JaxprEqn) -> str | None:
    """Limits the reflections only. The columns that they multiply may be a batch's rows."""
    return _why_too_large(operand_type(eqn).shape[ROWS], operand_type(eqn, 1).shape[-1])


def _product(expand: Callable[..., Any]) -> Decomposition:
    return Decomposition(
        expand, why_too_large=_why_reflections_too_large, is_better_in_xla=lambda eqn: True
    )


RULES = {
    "geqp3": _factorisation(geqp3),
    "geqrf": _factorisation(geqrf),
    "householder_product": _product(householder_product),
    "ormqr": _product(ormqr),
    "qr": _factorisation(qr),
}
