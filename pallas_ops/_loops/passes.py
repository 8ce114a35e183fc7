"""Compiles a loop: runs the passes in order, and keeps the program around the kernels."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from .._core import compat, sharding
from .._core.device import Device
from .._rows.build import Rows
from . import carries, chunks, kernel
from .decompose import decompose
from .loop import Loop, ObstacleError, Pass, arrays_of, chain, operand_types
from .ops import Op, bytes_of, inline, like
from .split import split
from .stage import inside_of, stage

# XLA writes these to memory, and what they read. All else fuses with its neighbours.
_ALIASES = frozenset({"reshape", "squeeze"})
_MATERIALISING = ("dot", "conv_", "gather", "scatter", "sort", "cum", "scan", "while", "pallas_ops")


def passes(device: Device, keeps_carries: bool = False) -> list[Pass]:
    """In order. Each hands on simpler loops, and the last leaves those that become kernels."""
    removing = not keeps_carries
    return [
        carries.unchanged,
        *[carries.counters, carries.buffers] * removing,
        decompose,
        carries.unchanged,
        *[carries.running_sums] * removing,
        functools.partial(split, functools.partial(_check, device)),
        stage,
    ]


def _check(device: Device, loop: Loop) -> None:
    if loop.carries:
        kernel.rows_of(inside_of(loop), device)


@dataclass(frozen=True)
class Compiled:
    jaxpr: Any  # from the loop's inputs to its outputs
    kernels: Sequence[Rows]
    held: int  # bytes, beside the loop's own xs and ys
    chunks: int


def compile_loop(loop: Loop, device: Device, streamed: int, needs_kernel: bool) -> Compiled:
    """`streamed` is the bytes of xs and ys, in proportion to which the loop may hold others."""
    try:
        compiled = _compile(loop, device, passes(device), loop.length)
        chosen = passes(device, keeps_carries=needs_kernel and not compiled.kernels)
        if needs_kernel and not compiled.kernels:
            compiled = _compile(loop, device, chosen, loop.length)
        steps = chunks.chunk_length(loop.length, compiled.held, streamed)
        return compiled if steps == loop.length else _compile(loop, device, chosen, steps)
    except ObstacleError:
        raise
    except Exception as error:  # the step is valid, and `lax.scan` can still run it
        raise ObstacleError(f"the step cannot be compiled: {error!r}") from error


def _compile(loop: Loop, device: Device, chosen: Sequence[Pass], steps: int) -> Compiled:
    kernels: list[Rows] = []

    def launch(loop: Loop, values: Any) -> Any:
        kernels.append(kernel.rows_of(loop, device))
        return kernels[-1].run(kernel.bind, values)

    def function(*operands: Any) -> list[Any]:
        run = chain([functools.partial(chunks.in_chunks, steps), *chosen], launch)
        return arrays_of(loop, run(loop, dict(zip(loop.inputs, operands, strict=True))))

    with compat.kernel_tracing(), sharding.without_explicit_axes():
        jaxpr = jax.make_jaxpr(function)(*operand_types(loop))
    count = math.ceil(loop.length / steps)
    body = (
        next(each.params["jaxpr"] for each in jaxpr.eqns if each.primitive.name == "scan")
        if count > 1
        else jaxpr
    )
    is_cut = loop.length % steps != 0
    return Compiled(jaxpr, kernels[: len(kernels) >> is_cut], sum(_held(body)), count)


def _held(jaxpr: Any) -> Iterator[int]:
    ops: list[Op] = []
    inputs = [like(each) for each in jaxpr.invars]
    ends = {*inputs, *inline(ops, jaxpr, inputs)}
    storage: dict[Any, Any] = {}
    for op in ops:
        if op.name in _ALIASES:
            storage[op.outvars[0]] = storage.get(op.invars[0], op.invars[0])
    stored = {
        storage.get(each, each)
        for op in ops
        if op.name.startswith(_MATERIALISING)
        for each in (*op.invars, *op.outvars)
    }
    for op in ops:  # a reduction reads its operand as that is computed, but others may read it too
        if op.name.startswith(("reduce", "arg")):
            stored.add(op.outvars[0])
    return map(bytes_of, stored - {storage.get(each, each) for each in ends})
