"""The arguments of a GEMM backend."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_ops._runtime import device as devices
from pallas_ops._runtime.sizes import ceil_div, round_up
from pallas_ops.reference._gemm import Epilogue

# gelu(x) = x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x**2)), in its tanh form.
GELU_LINEAR = 2 * (2 / jnp.pi) ** 0.5
GELU_CUBIC = 0.044715 * GELU_LINEAR


class GemmOperand(NamedTuple):
    """A stack of matrices, or one that all groups share."""

    stored: Array  # (groups or 1, rows, columns)
    transposed: bool = False  # the product takes the transpose of what is stored

    @property
    def sides(self) -> tuple[int, int]:
        _, rows, columns = self.stored.shape
        return (columns, rows) if self.transposed else (rows, columns)

    def padded(self, rows: int, columns: int) -> "GemmOperand":
        """Pads the stored matrices with zeros, to multiples of these sizes."""
        sizes = zip(self.stored.shape, (1, rows, columns), strict=True)
        widths = [(0, round_up(size, multiple) - size) for size, multiple in sizes]
        return self._replace(stored=jnp.pad(self.stored, widths))


@dataclass(frozen=True)
class Gemm:
    a: GemmOperand
    b: GemmOperand
    bias: Array | None  # (groups or 1, N)
    epilogue: Epilogue
    pdl: bool = False

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        arrays = jax.tree.leaves([self.a.stored, self.b.stored, self.bias])
        shape = max(each.shape[0] for each in arrays), self.a.sides[0], self.b.sides[1]
        return jax.ShapeDtypeStruct(shape, self.epilogue.dtype)

    @property
    def waves(self) -> float:
        """The number of 128 x 256 output tiles per multiprocessor."""
        groups, m, n = self.result.shape
        return groups * ceil_div(m, 128) * ceil_div(n, 256) / devices.target().cores
