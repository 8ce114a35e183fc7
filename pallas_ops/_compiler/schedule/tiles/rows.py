"""Assigns rows to tiles, and lays out their arrays. The rows of a tile share their weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pallas_ops._compiler.kernel_ir.arrays import TIME, Storage, storages
from pallas_ops._compiler.row_ir.ir import Port, Program
from pallas_ops._runtime.sizes import ceil_div

from .ring import WIDEST_ACCESS


class Tiling(NamedTuple):
    """The sizes of the parallel axes, by their numbers."""

    models: dict[int, int]  # axes along which some weights differ, such as heads or an ensemble
    batch: dict[int, int]

    @classmethod
    def of(cls, program: Program) -> "Tiling":
        weights = {product.args[1] for product in program.products}
        own = {axis for port in program.consts if port.node in weights for axis in port.axes}
        axes = list(enumerate(program.rows))
        return cls(
            *({axis: size for axis, size in axes if (axis in own) == it} for it in (True, False))
        )

    @property
    def rows(self) -> int:
        """The number of rows that share one model's weights."""
        return math.prod(self.batch.values())

    def tiles(self, height: int, shards: int = 1) -> int:
        return math.prod(self.models.values()) * ceil_div(ceil_div(self.rows, shards), height)


def stored_arrays(program: Program, length: int) -> list[Storage]:
    models = Tiling.of(program).models

    def order(port: Port) -> Sequence[int]:
        """Puts a local axis last, for coalescing. Leading axes of `models` go before time."""
        factors = list(range(len(port.factors)))
        if port.axes and port.axes[-1] is not None:
            factors.sort(key=lambda factor: port.axes[factor] is None)
        leading = next((i for i, each in enumerate(factors) if port.axes[each] not in models), 0)
        return [*factors[:leading], TIME, *factors[leading:]]

    stored = storages(program, length, order)
    for number in range(len(program.inputs) - len(program.xs), len(program.inputs)):
        storage = stored[number]
        # A copy to shared memory takes whole words, and is quickest with 16 bytes.
        if (size := storage.row_alignment * storage.itemsize) % 4:
            padding = -size % (WIDEST_ACCESS if size > WIDEST_ACCESS else 4) // storage.itemsize
            stored[number] = replace(storage, padding=padding)
    return stored
