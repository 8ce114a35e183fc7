"""A step's products in the Mosaic kernel: where the weights live, and how operands get around."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from . import fragments, sync
from . import mosaic_tiles as tiles
from .loop import Matrix
from .mosaic_plan import TILE, Duty, Plan, span_of


def scratch(matrices: Sequence[Matrix], plan: Plan) -> dict[str, Any]:
    layout = plan.layout

    def spilled(matrix: Matrix, duty: Duty, copies: int) -> list[Any]:
        shape = copies, duty.panels - duty.held, TILE, span_of(matrix)
        return [plgpu.SMEM(shape, matrix.dtype)] if shape[1] else []

    return {
        "operands": [_operands_type(each, plan) for each in matrices],
        "spilled": [
            [spilled(matrix, own, layout.warpgroups), spilled(matrix, helped, 1)]
            for matrix, own, helped in zip(matrices, plan.duties, plan.helper_duties, strict=True)
        ],
        "partials": [
            plgpu.SMEM((2, layout.share, each.results, TILE, layout.rows), jnp.float32)
            for each in matrices
            if layout.helper
        ],
        "barriers": [sync.barriers_type(2 * len(matrices))] * bool(matrices and layout.blocks > 1),
    }


def _operands_type(matrix: Matrix, plan: Plan) -> Any:
    shape = 2, matrix.operands * plan.layout.tiles, plan.layout.rows, TILE
    return fragments.shared_buffer(shape, matrix.dtype)


@dataclass
class Products:
    """One warpgroup's part in them. `turn` counts the steps taken so far."""

    matrices: Sequence[Matrix]
    plan: Plan
    hidden: int
    weights: Sequence[Any]  # (results, padded H, operands * padded H), in global memory
    first_tile: Array
    warpgroup: Array | int
    is_helper: bool
    mover: fragments.Mover
    operands: list[Any]
    spilled: list[Any]
    partials: list[Any]
    barriers: list[Any]

    def __post_init__(self) -> None:
        self.layout = self.plan.layout
        self.duties = self.plan.helper_duties if self.is_helper else self.plan.duties
        self.senders = [sync.Sender(each, self.layout.blocks) for each in self.barriers]
        self.held = [self._load_panels(index) for index in range(len(self.matrices))]

    def send(self, index: int, turn: Array, operands: Sequence[Sequence[Array]]) -> None:
        """Shares this warpgroup's tiles of the operands, given by tile and then by operand."""
        layout, matrix, slot = self.layout, self.matrices[index], turn & 1
        for i, values in enumerate(operands):
            tile = self.first_tile + i
            for operand, value in enumerate(values):
                if self.hidden < layout.tiles * TILE:
                    value = tiles.without_padding(value, self.hidden - tile * TILE)
                target = self.operands[index].at[slot, operand * layout.tiles + tile]
                self.mover.store_tile(target, tiles.as_read(value))
        if not self.barriers:
            self._sync_block()
            return
        size = layout.rows * TILE * matrix.dtype.itemsize
        offsets = [
            ((slot * matrix.operands + operand) * layout.tiles + self.first_tile) * size
            for operand in range(matrix.operands)
        ]
        buffer, (sender,) = fragments.shared_operand(self.operands[index]), self.senders
        sender.send(buffer, offsets, size * layout.share, 2 * index + slot)

    def finish(self, index: int, turn: Array) -> list[list[Array]]:
        """The products, by tile and then by result."""
        totals = self._multiply(index, turn)
        if not self.layout.helper:
            return totals
        self._sync_block()
        return [
            [
                total
                + plgpu.load(
                    self.partials[index].at[turn & 1, i, j], layout=tiles.LAYOUT, optimized=False
                )
                for j, total in enumerate(results)
            ]
            for i, results in enumerate(totals)
        ]

    def help(self, turn: Array) -> None:
        """The whole of a helper's step."""
        for index in range(len(self.matrices)):
            if not self.barriers:
                self._sync_block()
            for i, results in enumerate(self._multiply(index, turn)):
                for j, total in enumerate(results):
                    self.partials[index][turn & 1, i, j] = total
            self._sync_block()

    def _multiply(self, index: int, turn: Array) -> list[list[Array]]:
        matrix, slot = self.matrices[index], turn & 1
        for barriers in self.barriers:
            sync.receive(barriers, 2 * index + slot, turn >> 1)
        chains = max(self.plan.chains // (self.layout.share * matrix.results), 1)
        sums = [
            [tiles.Sum(chains) for _ in range(matrix.results)] for _ in range(self.layout.share)
        ]
        reloaded = (self.mover.reload_panel(self._spilled(index), i) for i in itertools.count())
        panels = itertools.chain(self.held[index], reloaded)
        for span in self.duties[index].spans:
            state = self.mover.load_span(self.operands[index].at[slot], span)
            for total in itertools.chain(*sums):
                total.add(next(panels), state)
        return [[total.total() for total in results] for results in sums]

    def _load_panels(self, index: int) -> list[Array]:
        """Returns those that stay in registers, in the order of their use. It spills the rest."""
        matrix, duty, held = self.matrices[index], self.duties[index], []
        tops = [(self.first_tile + i) * TILE for i in range(self.layout.share)]
        order = itertools.product(duty.spans, tops, range(matrix.results))
        for i, (span, top, result) in enumerate(order):
            panel = self.mover.load_panel(self.weights[index], result, top, span)
            panel = tiles.as_read(panel, plgpu.Layout.MMA_LHS(matrix.dtype))
            if i < duty.held:
                held.append(panel)
            else:
                self.mover.spill_panel(panel, self._spilled(index), i - duty.held)
        return held

    def _spilled(self, index: int) -> Any:
        (buffer,) = self.spilled[index][self.is_helper]
        return buffer.at[self.warpgroup]

    def _sync_block(self) -> None:
        sync.sync_block(self.layout.warpgroups + self.layout.helper)
