"""The body of the recurrence's Mosaic kernel.

A block, or a cluster of them, owns a few rows of the batch for the whole sequence. Its warpgroups
share out the features. Inputs and outputs move by TMA, a chunk of steps at a time, in the layout
that the caller has them in.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .._core.mosaic import divide
from .._core.sizes import ceil_div, round_up
from . import fragments, mosaic_products, sync
from . import mosaic_tiles as tiles
from .graph import ancestors
from .loop import Loop, Stream
from .mosaic_plan import TILE, Plan
from .step import Step

type Carries = list[list[Array]]  # by tile, then by carry


def scratch(step: Step, plan: Plan) -> dict[str, Any]:
    signature, layout = step.signature, plan.layout

    def buffers(streams: Sequence[Stream], slots: int) -> list[Any]:
        shape = layout.block_tiles, plan.chunk, layout.rows, TILE
        return [
            fragments.shared_buffer((slots, each.slices, *shape), each.dtype) for each in streams
        ]

    copies = layout.share * sum(each.slices for each in signature.inputs) + signature.flags
    # A copy moves a multiple of 128 bytes, which is four steps of flags.
    flags = plan.stages, layout.warpgroups, round_up(plan.chunk, 4), layout.rows
    barriers = plan.stages * layout.warpgroups
    return {
        "for_products": mosaic_products.scratch(signature.matrices, plan),
        "inputs": buffers(signature.inputs, plan.stages),
        "outputs": buffers(step.output_streams, 2),
        "flags": [plgpu.SMEM(flags, jnp.int32)] * signature.flags,
        "arrived": [plgpu.Barrier(num_arrivals=copies, num_barriers=barriers)] if copies else [],
    }


@dataclass
class Kernel:
    """One warpgroup's view of it."""

    loop: Loop
    step: Step
    plan: Plan
    given: Any  # Arrays of refs, with the longest length in each block's rows for `lengths`
    results: Any  # Results of refs
    for_products: dict[str, Any]
    inputs: list[Any]
    outputs: list[Any]
    flags: list[Any]
    arrived: list[Any]

    def run(self) -> None:
        layout = self.layout = self.plan.layout
        self.mover = fragments.Mover(layout.rows)
        unit, self.warpgroup = lax.axis_index("unit"), lax.axis_index("warpgroup")
        if self.for_products["barriers"]:
            self.block = lax.axis_index("block")
        else:
            unit, self.block = divide(unit, layout.blocks)
        self.group, self.row_tile = divide(unit, ceil_div(self.loop.batch, layout.rows))
        self.rows = pl.ds(self.row_tile * layout.rows, layout.rows)
        self.reverse = self._mine(self.given.reverse)[0] != 0
        self.all_chunks = ceil_div(self.loop.length, self.plan.chunk)
        self.chunks = jnp.int32(self.all_chunks)
        if self.given.lengths is not None:
            longest = self._mine(self.given.lengths)[self.row_tile]
            self.chunks = divide(longest + (self.plan.chunk - 1), self.plan.chunk)[0]

        for barriers in self.for_products["barriers"]:
            sync.open_cluster(barriers, layout.warpgroups)
        if layout.helper:
            lax.cond(self.warpgroup == 0, self._sweep, self._help)
        else:
            self._sweep()
        if self.for_products["barriers"]:
            sync.close_cluster()

    def _products(self, warpgroup: Array | int, is_helper: bool) -> mosaic_products.Products:
        return mosaic_products.Products(
            self.step.signature.matrices,
            self.plan,
            self.loop.hidden,
            [self._mine(ref) for ref in self.given.weights],
            self.block * self.layout.block_tiles + warpgroup * self.layout.share,
            warpgroup,
            is_helper,
            self.mover,
            **self.for_products,
        )

    def _help(self) -> None:
        steps = jnp.minimum(self.chunks * self.plan.chunk, self.loop.length)
        pl.loop(jnp.int32(0), steps)(self._products(0, is_helper=True).help)

    def _sweep(self) -> None:
        self.own = [self.warpgroup * self.layout.share + i for i in range(self.layout.share)]
        pl.loop(jnp.int32(0), jnp.int32(self.plan.stages))(self._fetch)
        self.products = self._products(self.warpgroup, is_helper=False)
        self.constants = self._load_rows(self.given.constants)
        start = jnp.int32(0), self._load_rows(self.given.carries)
        _, carries = lax.fori_loop(jnp.int32(0), self.chunks, self._run_chunk, start)
        for tile, values in zip(self.own, carries, strict=True):
            for ref, value in zip(self.results.carries, values, strict=True):
                tiles.store_global(ref.at[self.group, self.rows, self._features(tile)], value)
        plgpu.wait_smem_to_gmem(0)
        if self.given.lengths is not None and self.outputs:
            pl.when(self.chunks < self.all_chunks)(self._zero_the_rest)

    def _run_chunk(self, chunk: Array, state: tuple[Array, Carries]) -> tuple[Array, Carries]:
        start, slot, stage = self._start(chunk), chunk & 1, divide(chunk, self.plan.stages)[1]
        count = jnp.minimum(self.plan.chunk, self.loop.length - start)

        def run_step(index: Array, state: tuple[Array, Carries]) -> tuple[Array, Carries]:
            index = lax.select(self.reverse, count - 1 - index, index)
            return state[0] + 1, self._run_step(*state, stage, slot, index)

        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        for barriers in self.arrived:
            plgpu.barrier_wait(barriers.at[stage * self.layout.warpgroups + self.warpgroup])
        state = lax.fori_loop(jnp.int32(0), count, run_step, state)
        plgpu.commit_smem()
        self._fetch(chunk + self.plan.stages)
        self._flush(slot, start)
        return state

    def _run_step(
        self, turn: Array, carries: Carries, stage: Array, slot: Array, index: Array
    ) -> Carries:
        nodes = self.step.nodes
        known: list[dict[int, Any]] = [{} for _ in self.own]
        unwritten = list(zip(_parts(self.outputs), jax.tree.leaves(self.step.outputs), strict=True))

        def argument(i: int, position: int) -> Array:
            held = [*carries[i], *self.constants[i]]
            if position < len(held):
                return held[position]
            position -= len(held)
            if position < len(parts := _parts(self.inputs)):
                ref, part = parts[position]
                return self.mover.load_tile(ref.at[stage, part, self.own[i], index])
            return tiles.load_flags(
                self.flags[position - len(parts)].at[stage, self.warpgroup, index]
            )

        def evaluate(wanted: set[int]) -> None:
            for number in sorted(wanted - known[0].keys()):
                node = nodes[number]
                for i, values in enumerate(known):
                    values[number] = (
                        argument(i, node.value)
                        if node.op == "argument"
                        else tiles.compute(
                            node, [values[each] for each in node.args], self.layout.rows
                        )
                    )

        def write_outputs() -> None:
            for (ref, part), number in [each for each in unwritten if each[1] in known[0]]:
                for tile, values in zip(self.own, known, strict=True):
                    self.mover.store_tile(ref.at[slot, part, tile, index], values[number])
            unwritten[:] = [each for each in unwritten if each[1] not in known[0]]

        products = [number for number, node in enumerate(nodes) if node.op == "product"]
        needed = ancestors(
            nodes, [*self.step.carries, *jax.tree.leaves(self.step.outputs), *products]
        )
        for matrix, number in enumerate(products):
            operands = nodes[number].args
            evaluate(ancestors(nodes, operands))
            self.products.send(
                matrix, turn, [[values[each] for each in operands] for values in known]
            )
            # While the operands travel, do all that waits for no product.
            waiting = set(products[matrix:])
            waiting.update(i for i, node in enumerate(nodes) if waiting.intersection(node.args))
            evaluate(needed - waiting)
            write_outputs()
            for values, results in zip(known, self.products.finish(matrix, turn), strict=True):
                values[number] = results
        evaluate(needed)
        write_outputs()
        return [[values[each] for each in self.step.carries] for values in known]

    def _zero_the_rest(self) -> None:
        @pl.loop(jnp.int32(0), jnp.int32(self.plan.chunk))
        def _(index: Array) -> None:
            for ref, part in _parts(self.outputs):
                for tile in self.own:
                    zeros = tiles.filled(0, ref.dtype, self.layout.rows)
                    self.mover.store_tile(ref.at[0, part, tile, index], zeros)

        plgpu.commit_smem()
        pl.loop(self.chunks, jnp.int32(self.all_chunks))(
            lambda i: self._flush(0, i * self.plan.chunk)
        )
        plgpu.wait_smem_to_gmem(0)

    def _load_rows(self, refs: Sequence[Any]) -> Carries:
        return [
            [tiles.load_global(self._mine(ref).at[self.rows, self._features(tile)]) for ref in refs]
            for tile in self.own
        ]

    def _fetch(self, chunk: Array) -> None:
        if not self.arrived:
            return

        @pl.when(chunk < self.chunks)
        def _() -> None:
            start, stage = self._start(chunk), divide(chunk, self.plan.stages)[1]
            barrier = self.arrived[0].at[stage * self.layout.warpgroups + self.warpgroup]
            for memory, buffer in self._copies(self.given.inputs, self.inputs, stage, start):
                plgpu.copy_gmem_to_smem(memory, buffer, barrier)
            for ref, buffer in zip(self.given.flags, self.flags, strict=True):
                memory = self._mine(ref).at[pl.ds(start, buffer.shape[2]), self.rows]
                plgpu.copy_gmem_to_smem(memory, buffer.at[stage, self.warpgroup], barrier)

    def _flush(self, slot: Array | int, start: Array) -> None:
        copies = self._copies(self.results.outputs, self.outputs, slot, start)
        for i, (memory, buffer) in enumerate(copies, 1):
            plgpu.copy_smem_to_gmem(buffer, memory, commit_group=i == len(copies))

    def _copies(
        self, refs: Sequence[Any], buffers: Sequence[Any], slot: Array | int, start: Array
    ) -> list[tuple[Any, Any]]:
        """This warpgroup's tiles of one chunk, each in global and in shared memory."""
        steps = pl.ds(start, self.plan.chunk)
        rows: dict[int, Any] = {4: [self.rows], 5: [self.row_tile, slice(None)]}  # by rank
        return [
            (
                self._mine(ref).at[
                    steps, *rows[ref.ndim], self._features(part * self.layout.tiles + tile)
                ],
                buffer.at[slot, part, tile],
            )
            for ref, buffer in zip(refs, buffers, strict=True)
            for part in range(buffer.shape[1])
            for tile in self.own
        ]

    def _start(self, chunk: Array) -> Array:
        return lax.select(self.reverse, self.chunks - 1 - chunk, chunk) * self.plan.chunk

    def _features(self, tile: Array) -> pl.Slice:
        return pl.ds((self.block * self.layout.block_tiles + tile) * TILE, TILE)

    def _mine(self, ref: Any) -> Any:
        return ref.at[self.group if ref.shape[0] > 1 else 0]


def _parts(buffers: Sequence[Any]) -> list[tuple[Any, int]]:
    return [(buffer, part) for buffer in buffers for part in range(buffer.shape[1])]
