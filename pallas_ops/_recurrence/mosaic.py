"""Launches the recurrence as a Mosaic GPU kernel, on Hopper."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from .._core.mosaic import COMPILER_PARAMS
from .._core.sizes import round_up
from . import mosaic_tiles as tiles
from .loop import Arrays, Loop, Results, Stream
from .mosaic_kernel import Kernel, scratch
from .mosaic_plan import LEAST_ROWS, TILE, plan_mosaic
from .step import Step


def run(loop: Loop, step: Step, arrays: Arrays, groups: int) -> Results[Array]:
    signature, length, batch, hidden = step.signature, loop.length, loop.batch, loop.hidden
    fitted = plan_mosaic(step, hidden, batch, groups)
    assert fitted is not None
    plan, layout = replace(fitted, chunk=min(fitted.chunk, length)), fitted.layout
    rows, width = round_up(batch, layout.rows), layout.tiles * TILE

    def stream_size(stream: Stream) -> tuple[int, int]:
        """TMA clips ragged tiles by itself, so most streams need no padded copy."""
        wide = tiles.is_wide(stream.dtype)
        columns = width if stream.slices > 1 else round_up(hidden, 32 if wide else 8)
        return (round_up(batch, LEAST_ROWS) if wide and batch > LEAST_ROWS else batch), columns

    def stream_shape(stream: Stream, count: int) -> tuple[int, ...]:
        """A copy has five axes. Float32 needs four, so a block's rows then join its group."""
        height, columns = stream_size(stream)
        is_cut = tiles.is_wide(stream.dtype) and count > 1 and batch > LEAST_ROWS
        sides = (height // LEAST_ROWS, LEAST_ROWS) if is_cut else (height,)
        return count, length, *sides, stream.slices * columns

    lengths = arrays.lengths
    if lengths is not None:
        lengths = jnp.pad(lengths, [(0, 0), (0, rows - batch)])
        lengths = lengths.reshape(len(lengths), -1, layout.rows).max(-1)
    padded = Arrays(
        [
            _resize(
                each.reshape(len(each), matrix.results, hidden, -1), matrix.operands, width, width
            )
            for each, matrix in zip(arrays.weights, signature.matrices, strict=True)
        ],
        [_resize(each, 1, rows, width) for each in arrays.carries],
        [_resize(each, 1, rows, width) for each in arrays.constants],
        [
            _resize(each, stream.slices, *stream_size(stream)).reshape(
                stream_shape(stream, len(each))
            )
            for each, stream in zip(arrays.inputs, signature.inputs, strict=True)
        ],
        [_resize(each.astype(jnp.int32), 1, length, rows) for each in arrays.flags],
        arrays.reverse.astype(jnp.int32)[:, None],
        lengths,
    )
    # Mosaic stores from registers only in whole sectors, which a tile of 16-bit values lacks.
    last_dtypes = [each if tiles.is_wide(each) else jnp.float32 for each in signature.carries]
    result_types = Results[jax.ShapeDtypeStruct](
        [jax.ShapeDtypeStruct((groups, rows, width), dtype) for dtype in last_dtypes],
        [
            jax.ShapeDtypeStruct(stream_shape(each, groups), each.dtype)
            for each in step.output_streams
        ],
    )
    operands, operand_tree = jax.tree.flatten(padded)
    flat_types, result_tree = jax.tree.flatten(result_types)
    count = len(operands)

    def recurrence(*refs: Any, **buffers: Any) -> None:
        given = jax.tree.unflatten(operand_tree, refs[:count])
        results = jax.tree.unflatten(result_tree, refs[count:])
        Kernel(loop, step, plan, given, results, **buffers).run()

    units = groups * rows // layout.rows
    placement: dict[str, Any] = {"grid": (units * layout.blocks,)}
    if signature.matrices and layout.blocks > 1:
        placement = {"grid": (units,), "cluster": (layout.blocks,), "cluster_names": ("block",)}
    carries, outputs = jax.tree.unflatten(
        result_tree,
        plgpu.kernel(
            recurrence,
            out_type=flat_types,
            scratch_types=scratch(step, plan),
            grid_names=("unit",),
            num_threads=layout.warpgroups + layout.helper,
            thread_name="warpgroup",
            compiler_params=COMPILER_PARAMS,
            **placement,
        )(*operands),
    )
    return Results(
        [
            _resize(each, 1, batch, hidden).astype(dtype)
            for each, dtype in zip(carries, signature.carries, strict=True)
        ],
        [
            _resize(lax.collapse(each, 2, -1), stream.slices, batch, hidden)
            for each, stream in zip(outputs, step.output_streams, strict=True)
        ],
    )


def _resize(array: Array, slices: int, rows: int, columns: int) -> Array:
    """Pads with zeros, or cuts, to (..., rows, slices * columns), slice by slice."""
    array = array.reshape(*array.shape[:-1], slices, -1)
    target = (*array.shape[:-3], rows, slices, columns)
    changes = [(0, new - old, 0) for old, new in zip(array.shape, target, strict=True)]
    return lax.collapse(lax.pad(array, jnp.zeros((), array.dtype), changes), -2)
