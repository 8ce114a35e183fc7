"""What a front end tells the engine, and the loop's definition in pure JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..reference._rnn import scan_from


class Values[T](NamedTuple):
    """What a cell reads at one step. In a cell, each is one element of a (B, H) array."""

    carries: Sequence[T]
    constants: Sequence[T]
    inputs: Sequence[T]  # one for each H columns of each input
    flags: Sequence[T]


# (which weights, one operand for each H of their columns) -> a float32 for each H of their rows.
# A cell multiplies by each of the weights at most once.
type Multiply = Callable[[int, Sequence[Array]], Sequence[Array]]
# Elementwise but for its products. Returns the next carries and the step's outputs.
type Cell = Callable[[Values[Array], Multiply], Sequence[Sequence[Array]]]


class Arrays(NamedTuple):
    """A loop's operands. In a kernel, each has a leading group axis as well."""

    weights: Sequence[Array]  # (results * H, operands * H)
    carries: Sequence[Array]  # (B, H)
    constants: Sequence[Array]  # (B, H)
    inputs: Sequence[Array]  # (T, B, n * H)
    flags: Sequence[Array]  # (T, B), boolean
    reverse: Array  # a boolean, and not static, so that both directions can share a launch
    # (B,). A promise that past its length a row's carries stay and its outputs are 0.
    lengths: Array | None = None


BATCH_AXES = None, 0, 0, 1, 1, None, 0  # of the fields of Arrays


class Results[T](NamedTuple):
    carries: Sequence[T]
    outputs: Sequence[T]  # (T, B, n * H)


class Stream(NamedTuple):
    """The type of an input or output: `slices` arrays of (T, B, H), side by side."""

    dtype: np.dtype
    slices: int


class Matrix(NamedTuple):
    """The type of some weights, in blocks of (H, H)."""

    dtype: np.dtype
    results: int
    operands: int

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.dtype, self.operands, self.results)


@dataclass(frozen=True)
class Signature:
    """The types that one step reads."""

    matrices: tuple[Matrix, ...]
    carries: tuple[np.dtype, ...]
    constants: tuple[np.dtype, ...]
    inputs: tuple[Stream, ...]
    flags: int
    # If set, what the backward pass needs is saved in this dtype, except for the carries.
    saved_dtype: np.dtype | None = None

    @property
    def dtypes(self) -> Values[np.dtype]:
        return Values(
            list(self.carries),
            list(self.constants),
            [stream.dtype for stream in self.inputs for _ in range(stream.slices)],
            [np.dtype(bool)] * self.flags,
        )


@dataclass(frozen=True)
class Loop:
    """Everything that decides which kernels can run a recurrence, and how fast."""

    cell: Cell
    signature: Signature
    length: int
    batch: int
    hidden: int
    precision: lax.Precision
    groups: int = 1  # loops side by side in one launch, as under vmap
    shapes: str = ""  # the caller's own, where H is only the width of a slice of them

    @property
    def size(self) -> str:
        """As a reason should name it."""
        return self.shapes or f"H={self.hidden}"

    @property
    def true_float32(self) -> bool:
        wide = any(matrix.dtype == jnp.float32 for matrix in self.signature.matrices)
        return wide and self.precision == lax.Precision.HIGHEST


def scan(loop: Loop, arrays: Arrays) -> Results[Array]:
    def slices(array: Array) -> list[Array]:
        return jnp.split(array, array.shape[-1] // loop.hidden, axis=-1)

    def multiply(index: int, operands: Sequence[Array]) -> list[Array]:
        weights = arrays.weights[index]
        state = jnp.concatenate([like_rows(each).astype(weights.dtype) for each in operands], -1)
        return slices(
            jnp.dot(state, weights.T, precision=loop.precision, preferred_element_type=jnp.float32)
        )

    def like_rows(value: Array) -> Array:
        return jnp.broadcast_arrays(value, arrays.carries[0])[0]

    def step(carries: list[Array], now: tuple[Sequence[Array], Sequence[Array]]) -> tuple:
        inputs = [piece for each in now[0] for piece in slices(each)]
        flags = [like_rows(each[:, None]) for each in now[1]]
        results = loop.cell(Values(carries, arrays.constants, inputs, flags), multiply)
        return tuple(list(map(like_rows, each)) for each in results)

    def in_order[Tree](streams: Tree) -> Tree:
        return jax.tree.map(lambda each: jnp.where(arrays.reverse, each[::-1], each), streams)

    inputs = in_order((arrays.inputs, arrays.flags))
    outputs: list[Array]
    carries, outputs = scan_from(step, list(arrays.carries), inputs, length=loop.length)
    return Results(carries, in_order(outputs))
