"""The recurrence as a Mosaic GPU kernel for Hopper.

A block owns 8 rows of the batch for the whole sequence. Its warpgroups share out the features and
keep their rows of the weights in registers, as far as those go. A step is one product, the cell,
and one barrier, past which every warp reads the new state from shared memory. Inputs and outputs
move by TMA, a chunk of steps at a time, in the layout that the caller has them in.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .._core.sizes import ceil_div, round_up
from . import mosaic_tiles as tiles
from . import ptx
from .loop import Arrays, Loop, Results, Stream, Values
from .plan import MOSAIC_ROWS as ROWS
from .plan import MOSAIC_TILE as TILE
from .plan import MosaicPlan, plan_mosaic
from .step import Step


def run(loop: Loop, step: Step, arrays: Arrays, groups: int, reverse: bool) -> Results:
    signature, hidden = step.signature, loop.hidden
    _, length, batch, _ = arrays.inputs[0].shape
    plan = plan_mosaic(step, hidden)
    assert plan is not None
    plan = replace(plan, chunk=min(plan.chunk, length))
    rows, width = round_up(batch, ROWS), plan.tiles * TILE

    def stream_size(stream: Stream) -> tuple[int, int]:
        """TMA clips ragged tiles by itself, so most streams need no padded copy."""
        wide = tiles.is_wide(stream.dtype)
        multiple = TILE if stream.slices > 1 else 32 if wide else 8
        return (rows if wide and batch > ROWS else batch), round_up(hidden, multiple)

    def pad_state(array: Array) -> Array:
        return _resize(array, 1, rows, width)

    weights = arrays.weights.reshape(-1, signature.products, hidden, signature.operands * hidden)
    padded = Arrays(
        _resize(weights, signature.operands, width, width),
        [pad_state(each) for each in arrays.carries],
        [pad_state(each) for each in arrays.constants],
        [
            _resize(each, stream.slices, *stream_size(stream))
            for each, stream in zip(arrays.inputs, signature.inputs, strict=True)
        ],
        [_resize(each.astype(jnp.int32), 1, length, rows) for each in arrays.flags],
    )
    result_types = Results(
        [jax.ShapeDtypeStruct((groups, rows, width), dtype) for dtype in signature.carries],
        [
            jax.ShapeDtypeStruct((groups, length, size[0], stream.slices * size[1]), stream.dtype)
            for stream in step.output_streams
            for size in [stream_size(stream)]
        ],
    )
    operands, operand_tree = jax.tree.flatten(padded)
    flat_types, result_tree = jax.tree.flatten(result_types)

    def recurrence(*refs: Any, **scratch: Any) -> None:
        given = operand_tree.unflatten(refs[: len(operands)])
        results = result_tree.unflatten(refs[len(operands) :])
        _Block(step, plan, hidden, reverse, given, results, **scratch).run()

    carries, outputs = result_tree.unflatten(
        plgpu.kernel(
            recurrence,
            out_type=flat_types,
            scratch_types=_scratch(step, plan),
            grid=(groups * rows // ROWS,),
            grid_names=("block",),
            num_threads=plan.warpgroups,
            thread_name="warpgroup",
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                unsafe_no_auto_barriers=True,
                reduction_scratch_bytes=0,
            ),
        )(*operands)
    )
    return Results(
        [_resize(each, 1, batch, hidden) for each in carries],
        [
            _resize(each, stream.slices, batch, hidden)
            for each, stream in zip(outputs, step.output_streams, strict=True)
        ],
    )


def _resize(array: Array, slices: int, rows: int, columns: int) -> Array:
    """Pads with zeros, or cuts, to (..., rows, slices * columns), slice by slice."""
    array = array.reshape(*array.shape[:-1], slices, -1)
    target = (*array.shape[:-3], rows, slices, columns)
    changes = [(0, new - old, 0) for old, new in zip(array.shape, target, strict=True)]
    return lax.collapse(lax.pad(array, jnp.zeros((), array.dtype), changes), -2)


def _scratch(step: Step, plan: MosaicPlan) -> dict[str, Any]:
    signature = step.signature

    def buffers(streams: Sequence[Stream], slots: int) -> list[Any]:
        return [
            tiles.shared_buffer(
                (slots, each.slices, plan.tiles, plan.chunk, ROWS, TILE), each.dtype
            )
            for each in streams
        ]

    share = plan.tiles // plan.warpgroups
    copies = share * sum(each.slices for each in signature.inputs) + signature.flags
    # A copy moves a multiple of 128 bytes, which is four steps of flags.
    flags = plgpu.SMEM((plan.stages, plan.warpgroups, round_up(plan.chunk, 4), ROWS), jnp.int32)
    weights = tiles.shared_buffer(
        (plan.tiles, signature.products, TILE, plan.span), signature.operand_dtype
    )
    return {
        "state": tiles.shared_buffer((2, ROWS, plan.spans * plan.span), signature.operand_dtype),
        "shared_weights": [weights] * (plan.spans - plan.register_spans),
        "inputs": buffers(signature.inputs, plan.stages),
        "outputs": buffers(step.output_streams, 2),
        "flags": [flags] * signature.flags,
        "arrived": plgpu.Barrier(num_arrivals=copies, num_barriers=plan.stages * plan.warpgroups),
    }


@dataclass
class _Block:
    """One warpgroup's view of the kernel."""

    step: Step
    plan: MosaicPlan
    hidden: int
    reverse: bool
    given: Any  # Arrays of references
    results: Any  # Results of references
    state: Any  # two slots, read and written in turn, so that one barrier a step is enough
    shared_weights: list[Any]
    inputs: list[Any]
    outputs: list[Any]
    flags: list[Any]
    arrived: Any

    def __post_init__(self) -> None:
        block = lax.axis_index("block")
        per_group = jnp.int32(self.given.carries[0].shape[1] // ROWS)
        self.group = lax.div(block, per_group)
        self.rows = pl.ds(lax.rem(block, per_group) * ROWS, ROWS)
        self.warpgroup = lax.axis_index("warpgroup")
        share = self.plan.tiles // self.plan.warpgroups
        self.own = [self.warpgroup * share + i for i in range(share)]
        self.length = self.given.inputs[0].shape[1]
        self.chunks = ceil_div(self.length, self.plan.chunk)

    def run(self) -> None:
        for turn in range(min(self.plan.stages, self.chunks)):
            self._fetch(jnp.int32(turn))
        self.weights = [self._load_weights(tile) for tile in self.own]
        self.constants = self._load_rows(self.given.constants)
        carries = self._load_rows(self.given.carries)
        self._publish(carries, (self.length - 1) % 2 if self.reverse else 0)
        ptx.sync_block(self.plan.warpgroups)
        carries = lax.fori_loop(jnp.int32(0), jnp.int32(self.chunks), self._run_chunk, carries)
        for tile, values in zip(self.own, carries, strict=True):
            for ref, value in zip(self.results.carries, values, strict=True):
                tiles.store_global(ref.at[self.group, self.rows, _features(tile)], value)
        plgpu.wait_smem_to_gmem(0)

    def _run_chunk(self, turn: Array, carries: list[list[Array]]) -> list[list[Array]]:
        start, slot = self._start(turn), turn & 1
        stage = lax.rem(turn, jnp.int32(self.plan.stages))
        count = jnp.minimum(self.plan.chunk, self.length - start)

        def run_step(index: Array, carries: list[list[Array]]) -> list[list[Array]]:
            index = count - 1 - index if self.reverse else index
            parity = (start + index) & 1
            flags = [tiles.load_flags(ref.at[stage, self.warpgroup, index]) for ref in self.flags]
            products = self._products(parity)
            results = []
            for i, tile in enumerate(self.own):
                inputs = [
                    tiles.load_shared(ref.at[stage, part, tile, index])
                    for ref, part in _parts(self.inputs)
                ]
                values = Values(products[i], carries[i], self.constants[i], inputs, flags)
                results.append(tiles.evaluate(self.step, values))
            carries = [new for new, _ in results]
            self._publish(carries, 1 - parity)
            for tile, (_, outputs) in zip(self.own, results, strict=True):
                for (ref, part), value in zip(
                    _parts(self.outputs), jax.tree.leaves(outputs), strict=True
                ):
                    tiles.store_shared(ref.at[slot, part, tile, index], value)
            ptx.sync_block(self.plan.warpgroups)
            return carries

        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        plgpu.barrier_wait(self._barrier(stage))
        carries = lax.fori_loop(jnp.int32(0), count, run_step, carries)
        plgpu.commit_smem()
        pl.when(turn + self.plan.stages < self.chunks)(lambda: self._fetch(turn + self.plan.stages))
        copies = self._copies(self.results.outputs, self.outputs, slot, start)
        for i, (memory, buffer) in enumerate(copies, 1):
            plgpu.copy_smem_to_gmem(buffer, memory, commit_group=i == len(copies))
        return carries

    def _products(self, parity: Array) -> list[list[Array]]:
        span = self.plan.span
        state = [
            tiles.load_state(self.state.at[parity, :, pl.ds(i * span, span)])
            for i in range(self.plan.spans)
        ]
        products = []
        for tile, gates in zip(self.own, self.weights, strict=True):
            products.append([])
            for gate, held in enumerate(gates):
                rest = [tiles.load_weights(ref.at[tile, gate]) for ref in self.shared_weights]
                pairs = list(zip(held + rest, state, strict=True))
                products[-1].append(tiles.multiply(pairs, self.plan.chains))
        return products

    def _publish(self, carries: list[list[Array]], parity: Array | int) -> None:
        for tile, values in zip(self.own, carries, strict=True):
            for i, value in enumerate(values[: self.step.signature.operands]):
                if self.hidden % TILE:
                    # Padding can turn NaN, as 0 * inf, and zero weights would pass that on.
                    feature = plgpu.broadcasted_iota(jnp.int32, tiles.SHAPE, 0, layout=tiles.LAYOUT)
                    value = lax.select(
                        feature + tile * TILE < self.hidden, value, tiles.filled(0, value.dtype)
                    )
                columns = _features(i * self.plan.tiles + tile)
                tiles.store_shared(self.state.at[parity, :, columns], tiles.as_state(value))

    def _load_weights(self, tile: Array) -> list[list[Array]]:
        """Returns the spans that stay in registers, by gate, and puts the rest in shared memory."""
        ref, plan = self.given.weights, self.plan
        gates = []
        for gate in range(self.step.signature.products):
            spans = []
            for i in range(plan.spans):
                columns = pl.ds(i * plan.span, plan.span)
                value = tiles.load_weights(
                    ref.at[self._group_of(ref), gate, _features(tile), columns]
                )
                if tiles.is_wide(ref.dtype):
                    value = ptx.round_to_tf32(value, plgpu.Layout.MMA_LHS(ref.dtype))
                if i < plan.register_spans:
                    spans.append(value)
                else:
                    self.shared_weights[i - plan.register_spans][tile, gate] = value
            gates.append(spans)
        return gates

    def _load_rows(self, refs: Sequence[Any]) -> list[list[Array]]:
        return [
            [
                tiles.load_global(ref.at[self._group_of(ref), self.rows, _features(tile)])
                for ref in refs
            ]
            for tile in self.own
        ]

    def _fetch(self, turn: Array) -> None:
        start, stage = self._start(turn), lax.rem(turn, jnp.int32(self.plan.stages))
        barrier = self._barrier(stage)
        for memory, buffer in self._copies(self.given.inputs, self.inputs, stage, start):
            plgpu.copy_gmem_to_smem(memory, buffer, barrier)
        for ref, buffer in zip(self.given.flags, self.flags, strict=True):
            memory = ref.at[self._group_of(ref), pl.ds(start, buffer.shape[2]), self.rows]
            plgpu.copy_gmem_to_smem(memory, buffer.at[stage, self.warpgroup], barrier)

    def _copies(
        self, refs: Sequence[Any], buffers: Sequence[Any], slot: Array, start: Array
    ) -> list[tuple[Any, Any]]:
        """This warpgroup's tiles of one chunk, each in global and in shared memory."""
        steps = pl.ds(start, self.plan.chunk)
        return [
            (
                ref.at[
                    self._group_of(ref), steps, self.rows, _features(part * self.plan.tiles + tile)
                ],
                buffer.at[slot, part, tile],
            )
            for ref, buffer in zip(refs, buffers, strict=True)
            for part in range(buffer.shape[1])
            for tile in self.own
        ]

    def _start(self, turn: Array) -> Array:
        return (self.chunks - 1 - turn if self.reverse else turn) * self.plan.chunk

    def _barrier(self, stage: Array) -> Any:
        return self.arrived.at[stage * self.plan.warpgroups + self.warpgroup]

    def _group_of(self, ref: Any) -> Array | int:
        return self.group if ref.shape[0] > 1 else 0


def _features(tile: Array) -> pl.Slice:
    return pl.ds(tile * TILE, TILE)


def _parts(buffers: Sequence[Any]) -> list[tuple[Any, int]]:
    return [(buffer, part) for buffer in buffers for part in range(buffer.shape[1])]
