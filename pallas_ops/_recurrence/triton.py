"""Launches the recurrence as a jax-triton kernel, on any GPU from Ampere on."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import compat
from .._core.sizes import ceil_div
from .loop import Arrays, Loop, Results
from .plan import TRITON_ROWS, plan_triton
from .step import Step
from .triton_source import kernel_for


def run(loop: Loop, step: Step, arrays: Arrays, groups: int, reverse: bool) -> Results:
    signature, hidden, plan = step.signature, loop.hidden, plan_triton(loop, step)
    _, length, batch, _ = arrays.inputs[0].shape
    programs = groups * ceil_div(batch, TRITON_ROWS)

    tf32 = signature.operand_dtype == jnp.float32 and not loop.true_float32
    weights = lax.reduce_precision(arrays.weights, 8, 10) if tf32 else arrays.weights
    arrays = arrays._replace(weights=weights.mT)
    scratch = 1 if plan.resident else programs * 2 * signature.operands * TRITON_ROWS * plan.width
    result_types = Results(
        [jax.ShapeDtypeStruct((groups, batch, hidden), dtype) for dtype in signature.carries],
        [
            jax.ShapeDtypeStruct((groups, length, batch, stream.slices * hidden), stream.dtype)
            for stream in step.output_streams
        ],
    )
    results, _ = compat.triton_call(
        *jax.tree.leaves(arrays),
        kernel=kernel_for(step),
        out_type=(result_types, jax.ShapeDtypeStruct((scratch,), signature.operand_dtype)),
        grid=programs,
        num_warps=plan.warps,
        num_stages=plan.stages,
        SHARED=tuple(_shared_bits(jax.tree.leaves(kind)) for kind in arrays),
        INPUT_SLICES=tuple(stream.slices for stream in signature.inputs),
        OUTPUT_SLICES=(0, *itertools.accumulate(map(len, step.outputs))),
        PRODUCTS=signature.products,
        OPERANDS=signature.operands,
        LENGTH=length,
        BATCH=batch,
        HIDDEN=hidden,
        REVERSE=reverse,
        TF32=tf32,
        ROWS=TRITON_ROWS,
        WIDTH=plan.width,
        DEPTH=plan.depth,
        RESIDENT=plan.resident,
        STAGES=plan.stages,
    )
    return results


def _shared_bits(arrays: Sequence[Array]) -> int:
    return sum(1 << i for i, array in enumerate(arrays) if array.shape[0] == 1)
