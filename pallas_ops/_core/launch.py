"""A kernel launch under any number of `vmap`s, on one device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from . import compat, tuning
from .backends import Choice

type Function = Callable[..., Sequence[Array]]
type BatchAxes = tuple[int | None, ...]


class Vmap(NamedTuple):
    operands: tuple[bool, ...]  # which ones it maps
    summed: tuple[bool, ...]  # which results are wanted only as their sum over it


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
    backward: bool = False  # the kernel also takes which results it may sum over the groups
    vmaps: tuple[Vmap, ...] = ()  # outermost first

    def vmapped(self, vmap: Vmap) -> "Launch":
        return replace(self, vmaps=(vmap, *self.vmaps))

    def operand_vmaps(self, operand: int) -> list[int]:
        """The vmaps that the operand's leading axes belong to."""
        return [level for level, vmap in enumerate(self.vmaps) if vmap.operands[operand]]

    def result_vmaps(self, result: int) -> list[int]:
        return [level for level, vmap in enumerate(self.vmaps) if not vmap.summed[result]]

    def run(self, operands: Sequence[Array], first_row: Array | None) -> list[Array]:
        """Merges the vmaps into the one group axis that kernels know, so it is one launch."""
        vmaps = [self.operand_vmaps(i) for i in range(len(operands))]
        sizes = [1] * len(self.vmaps)
        for operand, levels in zip(operands, vmaps, strict=True):
            for level, size in zip(levels, operand.shape, strict=False):
                sizes[level] = size

        def others(levels: list[int]) -> list[int]:
            return [level for level in range(len(sizes)) if level not in levels]

        def grouped(operand: Array, levels: list[int]) -> Array:
            if not levels:
                return operand[None]
            shape = operand.shape[len(levels) :]
            operand = jnp.expand_dims(operand, others(levels))
            return jnp.broadcast_to(operand, (*sizes, *shape)).reshape(math.prod(sizes), *shape)

        def ungrouped(result: Array, levels: list[int]) -> Array:
            if not levels:
                return result.sum(0) if len(result) > 1 else result[0]
            result = result.reshape(*sizes, *result.shape[1:])
            return result.sum(others(levels)) if others(levels) else result

        kept = [self.result_vmaps(i) for i in range(len(self.result_batch))]
        summable = [not levels for levels in kept]
        extra = [*[first_row] * self.positioned, *[summable] * self.backward]
        tactic = self.choice.backward_tactic if self.backward else self.choice.tactic
        with compat.kernel_tracing(), tuning.using(tactic):
            results = self.kernel(*map(grouped, operands, vmaps), *extra)
            return [ungrouped(*each) for each in zip(results, kept, strict=True)]
