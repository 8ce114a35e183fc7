"""What the factorisations share: products of vectors, and a sweep over a matrix's columns.

A sweep holds a matrix as a stack of its columns. Lanes share the last axis, so taking a column off
the stack moves no element to another lane. Slicing off finished rows would, so they are masked.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .arrays import at, broadcast_to, is_complex, positions, repeated, sliced, where

MAX_SIZE = 32
ROWS, COLUMNS = -2, -1
STACK = -2  # the axis along which vectors are stacked
_MOST_UNROLLED_STEPS = 8

type Index = int | Array  # an array in a loop, and a number where that is unrolled


def outer(column: Array, row: Array) -> Array:
    return lax.mul(repeated(column, COLUMNS, row.shape[-1]), repeated(row, ROWS, column.shape[-1]))


def scale(vector: Array, factor: Array) -> Array:
    """Multiplies by one number for each vector. A real factor costs half of a complex one."""
    factor = broadcast_to(factor, vector.shape)
    if is_complex(vector) and not is_complex(factor):
        return lax.complex(lax.real(vector) * factor, lax.imag(vector) * factor)
    return lax.mul(vector, factor)


def conjugate(x: Array) -> Array:
    return lax.conj(x) if is_complex(x) else x


def pivot_size(x: Array) -> Array:
    # LAPACK ranks complex numbers by this sum, and not by their modulus.
    return abs(x.real) + abs(x.imag) if is_complex(x) else abs(x)


def total(x: Array, axis: int = -1) -> Array:
    return lax.reduce_sum(x, [axis % x.ndim])


def greatest(x: Array) -> Array:
    return lax.reduce_max(x, [x.ndim - 1])


def element(vector: Array, index: Index) -> Array:
    if isinstance(index, int):
        return at(vector, -1, index)
    if is_complex(vector):
        return lax.complex(element(vector.real, index), element(vector.imag, index))
    # A sum would lose the sign of a zero, which decides the sign of a reflection.
    return greatest(where(positions(vector, -1) == index, vector, -np.inf))


def with_element(vector: Array, index: Index, value: Array) -> Array:
    return lax.select(positions(vector, -1) == index, broadcast_to(value, vector.shape), vector)


def is_unrolled(count: int) -> bool:
    return count <= _MOST_UNROLLED_STEPS


def rotated(rest: Array, last: Array) -> Array:
    """Rotates a stack. Registers cannot be indexed, so a loop always works on the front vector."""
    return lax.concatenate([rest, repeated(last, STACK, 1)], rest.ndim - 2)


class Elimination(NamedTuple):
    """A step's finished column, and its change to the others: each loses a multiple of `vector`."""

    column: Array
    multiples: Array
    vector: Array


def sweep[State](
    step: Callable[[Index, State, Array], tuple[State, Elimination]],
    count: int,
    state: State,
    columns: Array,
) -> tuple[State, Array]:
    """Finishes `count` columns in turn. Each step gets a stack that starts with its own column."""
    width = columns.shape[STACK]
    if is_unrolled(count):
        finished = []
        for index in range(count):
            state, (column, multiples, vector) = step(index, state, columns)
            columns = sliced(columns, STACK, 1) - outer(multiples, vector)
            finished.append(repeated(column, STACK, 1))
        return state, lax.concatenate([*finished, columns], columns.ndim - 2)

    def turn(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, (column, multiples, vector) = step(index, *carry)
        multiples = where(positions(multiples, -1) < width - 1 - index, multiples, 0)
        return state, rotated(sliced(carry[1], STACK, 1) - outer(multiples, vector), column)

    state, columns = repeat(turn, range(count), (state, columns))
    return state, columns if count == width else jnp.roll(columns, count, STACK)


def repeat[State](turn: Callable[[Array, State], State], indices: range, state: State) -> State:
    """A loop with a 32-bit index, which may count down."""

    def counted(carry: tuple[Array, State], _: None) -> tuple[tuple[Array, State], None]:
        return (carry[0] + indices.step, turn(*carry)), None

    return lax.scan(counted, (lax.full((), indices.start, np.int32), state), length=len(indices))[
        0
    ][1]
