"""Compiles a loop: runs the passes in order, and keeps the program around the kernels."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from .._core import compat, sharding
from .._rows.build import Rows
from .._threads.target import Target
from . import carries, chunks, kernel, products, strategy
from .decompose import decompose
from .loop import Loop, ObstacleError, Pass, Results, arrays_of, chain, operand_types
from .ops import ALIASES, Op, Values, bytes_of, inline, like
from .split import split
from .stage import stage

# These preserve derivatives, and make them cheaper.
BEFORE_DERIVATIVES: Sequence[Pass] = (
    carries.unchanged,
    carries.counters,
    carries.buffers,
    products.in_parts,
    products.joined,
)

# XLA writes these to memory, and what they read. All else fuses with its neighbours.
_MATERIALISING = ("dot", "conv_", "gather", "scatter", "sort", "cum", "scan", "while", "pallas_ops")


def passes(target: Target, keeps_carries: bool = False) -> list[Pass]:
    """In order. Each hands on simpler loops, and the last leaves those that become kernels."""
    removing = not keeps_carries
    return [
        carries.unchanged,
        *[carries.counters, carries.buffers] * removing,
        products.in_parts,
        products.joined,
        products.looked_up,
        decompose,
        products.narrowed,
        carries.unchanged,
        *[carries.running_sums] * removing,
        functools.partial(split, functools.partial(strategy.check_whole, target)),
        functools.partial(stage, functools.partial(strategy.choose, target)),
    ]


@dataclass(frozen=True)
class Compiled:
    jaxpr: Any  # from the loop's inputs to its outputs
    kernels: Sequence[Rows]
    held: int  # bytes, beside the loop's own xs and ys
    chunks: int


def compile_loop(loop: Loop, target: Target, streamed: int, needs_kernel: bool) -> Compiled:
    """`streamed` is the bytes of xs and ys, in proportion to which the loop may hold others."""
    try:
        compiled = _compile(loop, target, passes(target), loop.length)
        chosen = passes(target, keeps_carries=needs_kernel and not compiled.kernels)
        if needs_kernel and not compiled.kernels:
            compiled = _compile(loop, target, chosen, loop.length)
        if streamed and loop.is_backward and any(rows.loop.products for rows in compiled.kernels):
            streamed += loop.length * sum(map(bytes_of, loop.carries))  # as XLA's loop saves
        steps = chunks.chunk_length(loop.length, compiled.held, streamed)
        return compiled if steps == loop.length else _compile(loop, target, chosen, steps)
    except ObstacleError:
        raise
    except Exception as error:  # the step is valid, and `lax.scan` can still run it
        raise ObstacleError(f"the step cannot be compiled: {error!r}") from error


def _compile(loop: Loop, target: Target, chosen: Sequence[Pass], steps: int) -> Compiled:
    kernels: list[Rows] = []

    def run_chunk(chunk: Loop, given: Values) -> Results:
        # A lone chunk, and the steps left over, may be slices of the caller's own slices.
        is_one_of_several = chunk.length == steps <= loop.length // 2
        slices = {id(given[each]) for each in chunk.xs if is_one_of_several}

        def launch(inner: Loop, values: Values) -> Results:
            kernels.append(rows := strategy.rows_of(inner, target))
            sliced = {each for each in inner.xs if id(values[each]) in slices}
            return rows.run(functools.partial(kernel.bind, target, sliced), values)

        return chain(chosen, launch)(chunk, given)

    def function(*operands: Any) -> list[Any]:
        values = dict(zip(loop.inputs, operands, strict=True))
        return arrays_of(loop, chunks.in_chunks(steps, loop, values, run_chunk))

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
        if op.name in ALIASES:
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
