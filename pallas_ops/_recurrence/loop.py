"""What a front end tells the engine, and the loop's definition in pure JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..reference._rnn import scan_from


class Values[T](NamedTuple):
    """What a cell reads at one step. In a cell, each is one element of a (B, H) array."""

    products: Sequence[T]  # float32: one for each H rows of the weights
    carries: Sequence[T]
    constants: Sequence[T]
    inputs: Sequence[T]  # one for each H columns of each input
    flags: Sequence[T]


# An elementwise function that returns the next carries and the step's outputs.
type Cell = Callable[[Values[Array]], tuple[Sequence[Array], Sequence[Array]]]


class Arrays(NamedTuple):
    """A loop's operands. In a kernel, each has a leading group axis as well."""

    weights: Array  # (products * H, operands * H), for the first `operands` carries
    carries: Sequence[Array]  # (B, H)
    constants: Sequence[Array]  # (B, H)
    inputs: Sequence[Array]  # (T, B, n * H)
    flags: Sequence[Array]  # (T, B), boolean

    @property
    def hidden(self) -> int:
        return self.carries[0].shape[-1]


class Results(NamedTuple):
    carries: Sequence[Array]
    outputs: Sequence[Array]  # (T, B, n * H)


class Stream(NamedTuple):
    """The type of an input or output: `slices` arrays of (T, B, H), side by side."""

    dtype: np.dtype
    slices: int


@dataclass(frozen=True)
class Signature:
    """The types that one step reads."""

    products: int
    operands: int
    carries: tuple[np.dtype, ...]
    constants: tuple[np.dtype, ...]
    inputs: tuple[Stream, ...]
    flags: int

    @property
    def operand_dtype(self) -> np.dtype:
        """The dtype of the weights, and of the carries that they multiply."""
        return self.carries[0]

    @property
    def dtypes(self) -> Values[np.dtype]:
        return Values(
            [np.dtype("float32")] * self.products,
            list(self.carries),
            list(self.constants),
            [stream.dtype for stream in self.inputs for _ in range(stream.slices)],
            [np.dtype(bool)] * self.flags,
        )


@dataclass(frozen=True)
class Loop:
    """Everything that decides which kernels can run a recurrence."""

    cell: Cell
    signature: Signature
    hidden: int
    precision: lax.Precision

    @property
    def true_float32(self) -> bool:
        wide = self.signature.operand_dtype == jnp.float32
        return wide and self.precision == lax.Precision.HIGHEST


def describe(cell: Cell, arrays: Arrays, precision: lax.Precision) -> Loop:
    hidden = arrays.hidden
    signature = Signature(
        products=arrays.weights.shape[0] // hidden,
        operands=arrays.weights.shape[1] // hidden,
        carries=tuple(each.dtype for each in arrays.carries),
        constants=tuple(each.dtype for each in arrays.constants),
        inputs=tuple(Stream(each.dtype, each.shape[-1] // hidden) for each in arrays.inputs),
        flags=len(arrays.flags),
    )
    return Loop(cell, signature, hidden, precision)


def scan(loop: Loop, arrays: Arrays, reverse: bool) -> Results:
    def slices(array: Array) -> list[Array]:
        return jnp.split(array, array.shape[-1] // loop.hidden, axis=-1)

    def step(carries: list[Array], now: tuple[Sequence[Array], Sequence[Array]]) -> tuple:
        state = jnp.concatenate(carries[: loop.signature.operands], axis=-1)
        products = jnp.dot(
            state, arrays.weights.T, precision=loop.precision, preferred_element_type=jnp.float32
        )
        inputs = [piece for each in now[0] for piece in slices(each)]
        flags = [each[:, None] for each in now[1]]
        values = Values(slices(products), carries, arrays.constants, inputs, flags)
        return tuple(map(list, loop.cell(values)))

    return Results(*scan_from(step, list(arrays.carries), (arrays.inputs, arrays.flags), reverse))
