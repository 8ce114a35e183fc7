"""Runs a loop, forward and backward, on either backend."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core import device as devices
from .._core import transforms
from .._core.backends import Backend, Choice, lazy_run, log_choice
from .._core.sizes import ceil_div
from . import limits, xla
from .graph import is_float
from .loop import BATCH_AXES, Arrays, Loop, Results, scan
from .mosaic_plan import LEAST_ROWS, TILE
from .step import Saved, Step, compile_forward, compile_training

BACKENDS = (
    Backend[Loop](
        "mosaic",
        lazy_run(__package__, "mosaic"),
        limits.why_not_mosaic,
        limits.why_mosaic_is_slow,
        exportable=True,
        decides_late=True,
    ),
    Backend[Loop](
        "triton", lazy_run(__package__, "triton"), limits.why_not_triton, limits.why_triton_is_slow
    ),
)


def run(choice: Choice, loop: Loop, arrays: Arrays) -> Results[Array]:
    """Equals `loop.scan`, with every transform. Constants need only broadcast to (B, H)."""
    # Broadcasting would give them the batch's shape, but `where` gives them its sharding too.
    rows = jnp.zeros_like(arrays.carries[0], bool)
    for each in arrays.inputs[:1]:
        rows |= jnp.zeros_like(each[0, :, :1], bool)
    carries, constants = jax.tree.map(
        lambda each: jnp.where(rows, 0, lax.broadcast_to_rank(each, 2)),
        (arrays.carries, arrays.constants),
    )
    arrays = arrays._replace(carries=carries, constants=constants)

    operands, tree = jax.tree.flatten(arrays)
    plain, count = compile_forward(loop.cell, loop.signature), len(carries)

    def forward(step: Step, *operands: Array) -> list[Array]:
        return jax.tree.leaves(_launch(choice, loop, step, jax.tree.unflatten(tree, operands)))

    def backward(pullback: transforms.Pullback) -> list[Array]:
        given, stored = jax.tree.unflatten(tree, pullback.operands), pullback.saved[count:]
        return _backward(choice, loop, given, stored, pullback.cotangents, pullback.used)

    def residuals() -> transforms.Residuals:
        saving = compile_training(loop.cell, loop.signature).forward

        def reference(*operands: Array) -> Sequence[Array]:
            given = _for_step(saving, jax.tree.unflatten(tree, operands))
            return xla.evaluate(loop, saving, given).outputs[len(plain.outputs) :]

        batch = (1,) * (len(saving.outputs) - len(plain.outputs))
        return transforms.Residuals(functools.partial(forward, saving), reference, batch)

    axes = zip(arrays, BATCH_AXES, strict=True)
    kernels = transforms.Kernels(
        lambda *operands: jax.tree.leaves(scan(loop, jax.tree.unflatten(tree, operands))),
        functools.partial(forward, plain),
        backward,
        operand_batch=tuple(axis for part, axis in axes for _ in jax.tree.leaves(part)),
        result_batch=(*[0] * count, *[1] * len(plain.outputs)),
        residuals=residuals,
        why_no_backward=functools.partial(limits.why_no_backward, choice.backend.name, loop),
    )
    results = transforms.apply(choice, kernels, *operands)
    return Results(results[:count], results[count:])


def _for_step(step: Step, arrays: Arrays) -> Arrays:
    return arrays._replace(weights=[arrays.weights[i] for i in step.weights])


def cheapest(
    choice: Choice, loop: Loop, step: Step | None = None
) -> tuple[Backend[Loop] | None, list[str]]:
    """The backend for `loop` at a launch's true sizes, or None and why XLA's loop is better."""
    step = step or compile_forward(loop.cell, loop.signature)
    device, passed_over = devices.target(), []
    for backend in BACKENDS:
        # Another kernel than the chosen one might not be allowed in this program, as in an export.
        if backend.decides_late or backend == choice.backend:
            reason = (
                backend.unsupported(loop, device)
                or limits.why_step_does_not_fit(backend.name, loop, step, device)
                or backend.too_slow(loop, device)
            )
            if not reason:
                return backend, []
            passed_over.append(f"not {backend.label}: {reason}")
    return None, passed_over


def _launch(choice: Choice, loop: Loop, step: Step, arrays: Arrays) -> Results[Array]:
    groups = max(len(each) for each in jax.tree.leaves(arrays))
    _, batch, hidden = arrays.carries[0].shape
    arrays, sized = _for_step(step, arrays), replace(loop, batch=batch, groups=groups)
    run = choice.backend.run
    if choice.provisional:
        backend, reasons = cheapest(choice, sized, step)
        run = backend.run if backend else xla.run
        if sized != loop:
            sizes = f"after vmap and sharding, with {groups} x {batch} rows on a device"
            label = backend.label if backend else "reference"
            log_choice(choice.operator, label, f"{sizes}: {'; '.join(reasons) or 'the fastest'}")
    by_row = arrays.weights or arrays.flags or arrays.lengths is not None
    if by_row or (hidden % (TILE // 2) == 0 and batch >= LEAST_ROWS):
        return run(sized, step, arrays, groups)

    # Elements that never meet can be laid out in whole tiles.
    rows = ceil_div(batch * hidden, TILE)

    def relaid(array: Array, old: tuple[int, int], new: tuple[int, int]) -> Array:
        lead = array.shape[:-2]
        flat = lax.collapse(array.reshape(*lead, old[0], -1, old[1]).swapaxes(-3, -2), -2)
        change = [*[(0, 0, 0)] * (flat.ndim - 1), (0, new[0] * new[1] - flat.shape[-1], 0)]
        flat = lax.pad(flat, jnp.zeros((), flat.dtype), change)
        return lax.collapse(flat.reshape(*lead, -1, *new).swapaxes(-3, -2), -2)

    tiled = jax.tree.map(lambda each: relaid(each, (batch, hidden), (rows, TILE)), arrays[1:4])
    arrays = arrays._replace(carries=tiled[0], constants=tiled[1], inputs=tiled[2])
    results = run(replace(sized, batch=rows, hidden=TILE), step, arrays, groups)
    return jax.tree.map(lambda each: relaid(each, (rows, TILE), (batch, hidden)), results)


def _backward(
    choice: Choice,
    loop: Loop,
    arrays: Arrays,
    stored: Sequence[Array],
    cotangents: Sequence[Array],
    used: Sequence[bool],
) -> list[Array]:
    """The same loop reversed around the cell's derivative, then the weights' gradients as GEMMs."""
    training, signature = compile_training(loop.cell, loop.signature, used), loop.signature
    groups = max(len(each) for each in (*jax.tree.leaves(arrays), *cotangents))
    carries, constants = (
        sum(map(is_float, each)) for each in (signature.carries, signature.constants)
    )

    @functools.cache
    def history(saved: Saved) -> Array:
        if saved.carry is None:
            return stored[saved.output]
        return _one_step_earlier(stored[saved.output], arrays.carries[saved.carry], arrays.reverse)

    zeros = jnp.zeros((1, *arrays.carries[0].shape[1:]), jnp.float32)
    remaining = iter(cotangents)
    start = [next(remaining).astype(jnp.float32) if each else zeros for each in used[:carries]]
    inputs = [
        *(arrays.inputs[i] for i in training.inputs_read),
        *map(history, training.saved_read),
        *remaining,
    ]
    back = arrays._replace(
        weights=[each.mT for each in arrays.weights],
        carries=[*start, *[zeros] * constants],
        inputs=inputs,
        reverse=~arrays.reverse,
    )
    ends, streams = _launch(choice, loop, training.backward, back)

    d_weights: list[Any] = [jnp.zeros_like(each) for each in arrays.weights]
    matmul = functools.partial(
        jnp.matmul, precision=loop.precision, preferred_element_type=jnp.float32
    )
    for i, (operands, cotangent) in zip(training.backward.weights, training.products, strict=True):
        d_products = lax.collapse(streams[cotangent], 1, 3).mT
        blocks = [matmul(d_products, lax.collapse(history(each), 1, 3)) for each in operands]
        d_weights[i] = jnp.concatenate(blocks, axis=-1)
    gradients = *d_weights, *ends, *(streams[i] for i in training.input_cotangents)
    return [jnp.broadcast_to(each, (groups, *each.shape[1:])) for each in gradients]


def _one_step_earlier(states: Array, first: Array, reverse: Array) -> Array:
    states, first = jnp.broadcast_arrays(states, first[:, None])
    forward = jnp.concatenate([first[:, :1], states[:, :-1]], axis=1)
    backward = jnp.concatenate([states[:, 1:], first[:, :1]], axis=1)
    return jnp.where(reverse[:, None, None, None], backward, forward)
