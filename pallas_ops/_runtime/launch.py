"""Launches a kernel once on one device, under any number of `vmap`s."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_ops._compat import compat

from . import tuning
from .backends import Choice

type Function = Callable[..., Sequence[Array]]
type BatchAxes = tuple[int | None, ...]


class Vmap(NamedTuple):
    operands: tuple[bool, ...]  # which operands are mapped
    summed: tuple[bool, ...]  # which results are summed over the mapped axis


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
    folds: bool = False  # a vmap over batched arrays alone may be merged into the batch axis
    backward: bool = False
    residuals: int = 0  # how many of the last results are only for the backward kernel
    vmaps: tuple[Vmap, ...] = ()  # outermost first

    def vmapped(self, vmap: Vmap) -> "Launch":
        return replace(self, vmaps=(vmap, *self.vmaps))

    def operand_vmaps(self, operand: int) -> list[int]:
        """Returns the indices of the vmaps that the operand's leading axes belong to."""
        return [level for level, vmap in enumerate(self.vmaps) if vmap.operands[operand]]

    def result_vmaps(self, result: int) -> list[int]:
        return [level for level, vmap in enumerate(self.vmaps) if not vmap.summed[result]]

    def run(self, operands: Sequence[Array], first_row: Array | None) -> list[Array]:
        """Launches once. Each vmap is merged into the batch axis or the leading group axis."""
        sizes = [1] * len(self.vmaps)
        for i, operand in enumerate(operands):
            for level, size in zip(self.operand_vmaps(i), operand.shape, strict=False):
                sizes[level] = size
        merger = _Merger(sizes, [i for i, vmap in enumerate(self.vmaps) if self._can_fold(vmap)])
        tactic = self.choice.backward_tactic if self.backward else self.choice.tactic
        with compat.kernel_tracing(), tuning.using(tactic):
            merged = [
                merger.merge(operand, self.operand_vmaps(i), self.operand_batch[i])
                for i, operand in enumerate(operands)
            ]
            return [
                merger.separate(result, self.result_vmaps(i), self.result_batch[i])
                for i, result in enumerate(self.kernel(*merged, *[first_row] * self.positioned))
            ]

    def _can_fold(self, vmap: Vmap) -> bool:
        operands = zip(vmap.operands, self.operand_batch, strict=True)
        results = zip(vmap.summed, self.result_batch, strict=True)
        return (
            self.folds
            and all(axis is not None or not mapped for mapped, axis in operands)
            and all(axis is not None or summed for summed, axis in results)
        )


class _Merger:
    """Reshapes between a leading axis for each vmap, and a kernel's group and batch axes."""

    def __init__(self, sizes: list[int], folded: list[int]) -> None:
        self.sizes, self.folded = sizes, folded
        self.grouped = [level for level in range(len(sizes)) if level not in folded]

    def merge(self, array: Array, levels: list[int], batch_axis: int | None) -> Array:
        shape = list(array.shape[len(levels) :])
        grouped = self.grouped if set(levels) & set(self.grouped) else []
        folded = [] if batch_axis is None else self.folded
        present = sorted(grouped + folded)
        array = jnp.expand_dims(
            array, [i for i, level in enumerate(present) if level not in levels]
        )
        array = jnp.broadcast_to(array, (*self._sizes(present), *shape))
        if batch_axis is not None:
            beside_batch = [len(grouped) + batch_axis + i for i in range(len(folded))]
            array = jnp.moveaxis(array, [present.index(level) for level in folded], beside_batch)
            shape[batch_axis] *= math.prod(self._sizes(folded))
        return array.reshape(math.prod(self._sizes(grouped)), *shape)

    def separate(self, array: Array, levels: list[int], batch_axis: int | None) -> Array:
        """Undoes `merge` on a result, and sums over the vmaps that are not in `levels`."""
        shape, present = list(array.shape[1:]), self.grouped
        if batch_axis is not None:
            shape[batch_axis : batch_axis + 1] = *self._sizes(self.folded), -1
        array = array.reshape(*self._sizes(self.grouped), *shape)
        if batch_axis is not None:
            beside_batch = [len(self.grouped) + batch_axis + i for i in range(len(self.folded))]
            array = jnp.moveaxis(array, beside_batch, self.folded)
            present = list(range(len(self.sizes)))
        summed = [i for i, level in enumerate(present) if level not in levels]
        return array.sum(summed) if summed else array

    def _sizes(self, levels: list[int]) -> list[int]:
        return [self.sizes[level] for level in levels]
