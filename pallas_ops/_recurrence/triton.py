"""Launches the recurrence as a jax-triton kernel, on any GPU from Ampere on."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import compat
from .._core.sizes import ceil_div
from .loop import Arrays, Loop, Results
from .step import Step
from .triton_loop import Sizes
from .triton_plan import plan_triton
from .triton_source import kernel_for


def run(loop: Loop, step: Step, arrays: Arrays, groups: int) -> Results[Array]:
    signature, plan = step.signature, plan_triton(loop, step)
    length, batch, hidden = loop.length, loop.batch, loop.hidden
    programs = groups * ceil_div(batch, plan.rows) * ceil_div(hidden, plan.width)

    def as_read(weights: Array) -> Array:
        tf32 = weights.dtype == jnp.float32 and not loop.true_float32
        return (lax.reduce_precision(weights, 8, 10) if tf32 else weights).mT

    arrays = arrays._replace(
        weights=list(map(as_read, arrays.weights)), reverse=arrays.reverse.astype(jnp.int32)
    )
    slots = 0 if plan.resident else programs * 2 * plan.rows * plan.width
    scratch = [
        jax.ShapeDtypeStruct((max(slots * each.operands, 1),), each.dtype)
        for each in signature.matrices
    ]
    result_types = Results[jax.ShapeDtypeStruct](
        [jax.ShapeDtypeStruct((groups, batch, hidden), dtype) for dtype in signature.carries],
        [
            jax.ShapeDtypeStruct((groups, length, batch, stream.slices * hidden), stream.dtype)
            for stream in step.output_streams
        ],
    )
    results, _ = compat.triton_call(
        *jax.tree.leaves(arrays),
        kernel=kernel_for(step, arrays.lengths is not None),
        out_type=(result_types, scratch),
        grid=programs,
        num_warps=plan.warps,
        num_stages=plan.stages,
        SHARED=tuple(_shared_bits(jax.tree.leaves(kind)) for kind in arrays),
        INPUT_SLICES=(0, *(stream.slices for stream in signature.inputs)),
        OUTPUT_SLICES=(0, *itertools.accumulate(map(len, step.outputs))),
        MATRICES=(0, *(count for each in signature.matrices for count in each[1:])),
        SIZES=Sizes(
            length,
            batch,
            hidden,
            plan.rows,
            plan.width,
            plan.depth,
            plan.resident,
            plan.stages,
            loop.true_float32,
        ),
    )
    return results


def _shared_bits(arrays: Sequence[Array]) -> int:
    return sum(1 << i for i, array in enumerate(arrays) if array.shape[0] == 1)
