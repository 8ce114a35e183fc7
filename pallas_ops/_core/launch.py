"""A kernel launch under any number of `vmap`s, on one device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array

from . import compat
from .backends import Choice

type Function = Callable[..., Sequence[Array]]
type BatchAxes = tuple[int | None, ...]


@dataclass(frozen=True)
class Launch:
    """A kernel, and where each array keeps the axes along which its work is independent.

    Those are one leading axis for each `vmap` that maps the array, and its batch axis. An operand
    with no batch axis is needed whole, and a result with none is a sum over the batch.
    """

    choice: Choice
    kernel: Function
    operand_batch: BatchAxes
    result_batch: BatchAxes
    positioned: bool = False  # the kernel also takes its first row's index in the whole batch
    mapped: tuple[tuple[bool, ...], ...] = ()  # by vmap, outermost first, then by operand

    def vmapped(self, mapped: Sequence[bool]) -> "Launch":
        return replace(self, mapped=(tuple(mapped), *self.mapped))

    def operand_vmaps(self, operand: int) -> list[int]:
        """The vmaps that the operand's leading axes belong to."""
        return [level for level, mapped in enumerate(self.mapped) if mapped[operand]]

    def run(self, operands: Sequence[Array], first_row: Array | None) -> list[Array]:
        """Merges the vmaps into the one group axis that kernels know, so it is one launch."""
        vmaps = [self.operand_vmaps(i) for i in range(len(operands))]
        sizes = [1] * len(self.mapped)
        for operand, levels in zip(operands, vmaps, strict=True):
            for level, size in zip(levels, operand.shape, strict=False):
                sizes[level] = size

        def grouped(operand: Array, levels: list[int]) -> Array:
            if not levels:
                return operand[None]
            shape = operand.shape[len(levels) :]
            operand = jnp.expand_dims(operand, [i for i in range(len(sizes)) if i not in levels])
            return jnp.broadcast_to(operand, (*sizes, *shape)).reshape(math.prod(sizes), *shape)

        with compat.kernel_tracing():
            results = self.kernel(*map(grouped, operands, vmaps), *[first_row] * self.positioned)
            return [result.reshape(*sizes, *result.shape[1:]) for result in results]
