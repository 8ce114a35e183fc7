"""A step's products in the Mosaic kernel: where the weights live, and how operands get around."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from . import mosaic_tiles as tiles
from . import ptx, sync
from .loop import Matrix
from .mosaic_plan import TILE, Duty, Plan, span_of


def scratch(matrices: Sequence[Matrix], plan: Plan) -> dict[str, Any]:
    layout = plan.layout

    def spilled(matrix: Matrix, duty: Duty, copies: int) -> list[Any]:
        shape = copies, duty.panels - duty.held, TILE, span_of(matrix)
        return [tiles.shared_buffer(shape, matrix.dtype)] if shape[1] else []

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
    return tiles.shared_buffer(shape, matrix.dtype)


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
    operands: list[Any]
    spilled: list[Any]
    partials: list[Any]
    barriers: list[Any]

    def __post_init__(self) -> None:
        self.layout = self.plan.layout
        self.duties = self.plan.helper_duties if self.is_helper else self.plan.duties
        self.panels = [self._load_panels(index) for index in range(len(self.matrices))]
        if any(each.held < each.panels for each in self.duties):
            plgpu.commit_smem()  # a thread may read what another of its warp wrote

    def send(self, index: int, turn: Array, operands: Sequence[Sequence[Array]]) -> None:
        """Shares this warpgroup's tiles of the operands, given by tile and then by operand."""
        layout, matrix, slot = self.layout, self.matrices[index], turn & 1
        for i, values in enumerate(operands):
            tile = self.first_tile + i
            for operand, value in enumerate(values):
                if self.hidden < layout.tiles * TILE:
                    value = tiles.without_padding(value, self.hidden - tile * TILE)
                target = self.operands[index].at[slot, operand * layout.tiles + tile]
                tiles.store_shared(target, tiles.as_state(value))
        if not self.barriers:
            self._sync_block()
            return
        size = layout.rows * TILE * matrix.dtype.itemsize
        offsets = [
            ((slot * matrix.operands + operand) * layout.tiles + self.first_tile) * size
            for operand in range(matrix.operands)
        ]
        kind = plgpu.RefType(_operands_type(matrix, self.plan).transforms)
        buffer, (barriers,) = (self.operands[index], kind), self.barriers
        sync.send(buffer, offsets, size * layout.share, barriers, 2 * index + slot, layout.blocks)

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
        matrix, slot, span = self.matrices[index], turn & 1, span_of(self.matrices[index])
        for barriers in self.barriers:
            sync.receive(barriers, 2 * index + slot, turn >> 1)
        chains = max(self.plan.chains // (self.layout.share * matrix.results), 1)
        sums = [
            [tiles.Sum(chains) for _ in range(matrix.results)] for _ in range(self.layout.share)
        ]
        panels = iter(self.panels[index])
        for number in self.duties[index].spans:
            tile, left = divmod(number * span, TILE)
            state = tiles.load_state(self.operands[index].at[slot, tile, :, pl.ds(left, span)])
            for results in sums:
                for total in results:
                    panel = next(panels)
                    total.add(
                        panel if isinstance(panel, Array) else tiles.load_weights(panel), state
                    )
        return [[total.total() for total in results] for results in sums]

    def _load_panels(self, index: int) -> list[Any]:
        """In the order of their use: each in registers, or as a ref to shared memory."""
        matrix, duty, panels = self.matrices[index], self.duties[index], list[Any]()
        for number in duty.spans:
            columns = pl.ds(number * span_of(matrix), span_of(matrix))
            for i in range(self.layout.share):
                features = pl.ds((self.first_tile + i) * TILE, TILE)
                for result in range(matrix.results):
                    panel = tiles.load_weights(self.weights[index].at[result, features, columns])
                    if tiles.is_wide(matrix.dtype):
                        panel = ptx.round_to_tf32(panel, plgpu.Layout.MMA_LHS(matrix.dtype))
                    if len(panels) >= duty.held:
                        (buffer,) = self.spilled[index][self.is_helper]
                        ref = buffer.at[self.warpgroup, len(panels) - duty.held]
                        ref[...], panel = panel, ref
                    panels.append(panel)
        return panels

    def _sync_block(self) -> None:
        sync.sync_block(self.layout.warpgroups + self.layout.helper)
