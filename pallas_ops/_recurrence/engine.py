"""Runs a loop, forward and backward, on either backend."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._core import transforms
from .._core.backends import Backend, Choice
from . import plan
from .loop import Arrays, Loop, Results, scan
from .step import Step, compile_forward, compile_training


def _run_mosaic(*args: Any) -> Results:
    from . import mosaic

    return mosaic.run(*args)


def _run_triton(*args: Any) -> Results:
    from . import triton

    return triton.run(*args)


BACKENDS = (
    Backend[Loop]("mosaic", _run_mosaic, plan.why_not_mosaic, exportable=True),
    Backend[Loop]("triton", _run_triton, plan.why_not_triton, plan.why_triton_is_slow),
)


def run(choice: Choice, loop: Loop, arrays: Arrays, reverse: bool = False) -> Results:
    """Equals `loop.scan`, with every transform."""
    operands, tree = jax.tree.flatten(arrays)
    carries, outputs = len(arrays.carries), len(compile_forward(loop.cell, loop.signature).outputs)
    training = compile_training(loop.cell, loop.signature)
    residuals = training.forward.output_streams[outputs:]

    def forward(step: Step, *operands: Array) -> list[Array]:
        return jax.tree.leaves(_launch(choice, loop, step, tree.unflatten(operands), reverse))

    def backward(pullback):
        operands, saved, cotangents, _ = pullback
        d_results = Results(cotangents[:carries], cotangents[carries:])
        return jax.tree.leaves(
            _backward(choice, loop, tree.unflatten(operands), saved[carries:], d_results, reverse)
        )

    def reference(*operands: Array) -> list[Array]:
        return jax.tree.leaves(scan(loop, tree.unflatten(operands), reverse))

    def placeholders(*operands: Array) -> list[Array]:
        like = tree.unflatten(operands).inputs[0][..., : loop.hidden]
        return [jnp.zeros_like(like, stream.dtype) for stream in residuals]

    by_row, by_step = carries + len(arrays.constants), len(arrays.inputs) + len(arrays.flags)
    kernels = transforms.Kernels(
        reference,
        functools.partial(forward, compile_forward(loop.cell, loop.signature)),
        backward,
        operand_batch=(None, *[0] * by_row, *[1] * by_step),
        result_batch=(*[0] * carries, *[1] * outputs),
        residuals=transforms.Residuals(
            functools.partial(forward, training.forward), placeholders, (1,) * len(residuals)
        ),
    )
    results = transforms.apply(choice, kernels, *operands)
    return Results(results[:carries], results[carries:])


def _launch(choice: Choice, loop: Loop, step: Step, arrays: Arrays, reverse: bool) -> Results:
    groups = max(each.shape[0] for each in jax.tree.leaves(arrays))
    batch = arrays.carries[0].shape[1]
    if groups == 1 or arrays.weights.shape[0] > 1 or batch % plan.MOSAIC_ROWS == 0:
        return choice.backend.run(loop, step, arrays, groups, reverse)

    # Groups that share their weights can share tiles, where each alone would leave one part empty.
    def merge(arrays: Sequence[Array], axis: int) -> list[Array]:
        whole = [jnp.broadcast_to(each, (groups, *each.shape[1:])) for each in arrays]
        moved = [jnp.moveaxis(each, 0, axis) for each in whole]
        return [jax.lax.collapse(each, axis, axis + 2)[None] for each in moved]

    def split(array: Array, axis: int) -> Array:
        shape = (*array.shape[1 : axis + 1], groups, batch, array.shape[-1])
        return jnp.moveaxis(array.reshape(shape), axis, 0)

    rows = merge(arrays.carries, 0), merge(arrays.constants, 0)
    merged = Arrays(arrays.weights, *rows, merge(arrays.inputs, 1), merge(arrays.flags, 1))
    carries, outputs = choice.backend.run(loop, step, merged, 1, reverse)
    return Results([split(each, 0) for each in carries], [split(each, 1) for each in outputs])


def _backward(
    choice: Choice,
    loop: Loop,
    arrays: Arrays,
    stored: Sequence[Array],
    d_results: Results,
    reverse: bool,
) -> Arrays:
    """The same loop reversed around the cell's derivative, then the weights' gradient as a GEMM."""
    training = compile_training(loop.cell, loop.signature)
    products, operands = loop.signature.products, loop.signature.operands
    zeros = functools.partial(jnp.zeros, (1, *arrays.carries[0].shape[1:]))
    start = [
        *[zeros(loop.signature.operand_dtype)] * products,
        *(each.astype(jnp.float32) for each in d_results.carries),
        *[zeros(jnp.float32)] * len(arrays.constants),
    ]
    inputs = [
        *(arrays.inputs[i] for i in training.inputs_read),
        *(stored[i] for i in training.outputs_read),
        *d_results.outputs,
    ]
    reversed_arrays = Arrays(arrays.weights.mT, start, arrays.constants, inputs, arrays.flags)
    ends, streams = _launch(choice, loop, training.backward, reversed_arrays, not reverse)

    matmul = functools.partial(
        jnp.matmul, precision=loop.precision, preferred_element_type=jnp.float32
    )
    # The first step's products have no earlier step to take their cotangents through the weights.
    returned = matmul(jnp.concatenate(ends[:products], axis=-1), arrays.weights)
    d_carries = list(ends[products : products + len(arrays.carries)])
    for i, part in enumerate(jnp.split(returned, operands, axis=-1)):
        d_carries[i] += part

    d_products = jax.lax.collapse(streams[training.product_cotangent], 1, 3)
    d_weights = []
    for first, (index, is_after) in zip(arrays.carries, training.histories, strict=False):
        history = _one_step_earlier(stored[index], first, reverse) if is_after else stored[index]
        d_weights.append(matmul(d_products.mT, jax.lax.collapse(history, 1, 3)))
    return Arrays(
        jnp.concatenate(d_weights, axis=-1),
        d_carries,
        ends[products + len(arrays.carries) :],
        [streams[i] for i in training.input_cotangents],
        flags=(),
    )


def _one_step_earlier(states: Array, first: Array, reverse: bool) -> Array:
    groups = max(states.shape[0], first.shape[0])
    states = jnp.broadcast_to(states, (groups, *states.shape[1:]))
    first = jnp.broadcast_to(first[:, None], (groups, 1, *first.shape[1:]))
    return jnp.concatenate([states[:, 1:], first] if reverse else [first, states[:, :-1]], axis=1)
