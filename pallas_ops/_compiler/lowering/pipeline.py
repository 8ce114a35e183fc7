"""Compiles a loop: runs the passes in order, and keeps the program around the kernels."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from pallas_ops._compat import compat, compat_trace
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.loop_ir.loop import Loop, Pass, Results, arrays_of, chain, operand_types
from pallas_ops._compiler.loop_ir.ops import Values, bytes_of
from pallas_ops._compiler.passes import carries, chunks, fusion, inner, products, votes
from pallas_ops._compiler.passes.decompose import decompose
from pallas_ops._compiler.passes.partition import partition
from pallas_ops._compiler.row_ir.build import Rows
from pallas_ops._runtime import sharding
from pallas_ops._runtime.purity import nested

from . import fitting, kernel, series, strategy

# These passes preserve derivatives, and make them cheaper. They run before the loop is cut into
# chunks, so they must use little memory.
BEFORE_DERIVATIVES: Sequence[Pass] = (
    carries.unchanged,
    carries.short_counters,
    carries.outputs_in_carries,
    products.in_parts,
    products.joined,
)


def passes(target: Target) -> list[Pass]:
    """The passes in order. Each hands on simpler loops, and the last one's loops become kernels."""
    return [
        carries.unchanged,
        carries.unread,
        carries.counters,
        carries.buffers,
        products.in_parts,
        products.joined,
        products.looked_up,
        decompose,
        products.narrowed,
        inner.hoist_products,
        carries.unchanged,
        carries.running_sums,
        votes.with_shared_turns,
        functools.partial(series.apart, target),
        functools.partial(fitting.fitted, target),
        functools.partial(partition, functools.partial(strategy.choose, target)),
    ]


@dataclass(frozen=True)
class Compiled:
    jaxpr: Any  # from the loop's inputs to its outputs
    kernels: Sequence[Rows]
    held: int  # peak bytes of temporaries, not counting the loop's inputs and outputs
    chunks: int
    target: Target


@contextlib.contextmanager
def for_passes(step: Any) -> Iterator[None]:
    """Sets the JAX configuration under which the passes trace, whatever the caller's now is."""
    with compat.kernel_tracing(), sharding.without_explicit_axes(), with_dtypes_of(step):
        yield


def with_dtypes_of(step: Any) -> contextlib.AbstractContextManager:
    return compat.with_dtypes_of(_dtypes(step))


@functools.partial(compat_trace.cached_by_jaxpr, trace_context_in_key=False)
def _dtypes(step: Any) -> set[Any]:
    variables = [*step.invars, *(var for eqn in nested(step.eqns) for var in eqn.outvars)]
    return {getattr(var.aval, "dtype", None) for var in variables}


def compile_loop(loop: Loop, target: Target, spare: int) -> Compiled:
    """Compiles the loop, in chunks of time if its temporaries would exceed `spare` bytes."""
    first = chunks.chunk_length(loop.length, 0, spare)
    compiled = _compile(loop, target, first)
    if compiled.held <= spare:
        return compiled
    copied = first * sum(map(bytes_of, [*loop.xs, *loop.ys]))  # A chunk may copy its xs and ys.
    return _compile(loop, target, chunks.chunk_length(first, compiled.held + copied, spare))


def _compile(loop: Loop, target: Target, steps: int) -> Compiled:
    kernels: list[Rows] = []

    def run_chunk(chunk: Loop, given: Values) -> Results:
        # A kernel reads a slice in place only if its address is aligned, as an equal chunk's is.
        # Unequal chunks start anywhere, and an unchunked loop's xs may be the caller's own slices.
        is_aligned = loop.length % steps == 0 and steps < loop.length
        slices = {id(given[each]) for each in chunk.xs if is_aligned}

        def launch(inner: Loop, values: Values) -> Results:
            rows = strategy.rows_of(inner, target)
            kernels.extend([rows] * (chunk.length == steps))
            sliced = {each for each in inner.xs if id(values[each]) in slices}
            return rows.run(functools.partial(kernel.bind, target, sliced), values)

        return chain(passes(target), launch)(chunk, given)

    def function(*operands: Any) -> list[Any]:
        values = dict(zip(loop.inputs, operands, strict=True))
        return arrays_of(loop, chunks.in_chunks(steps, loop, values, run_chunk))

    jaxpr = jax.make_jaxpr(function)(*operand_types(loop))
    held = fusion.peak_of(jaxpr, kernel.copied_bytes)
    return Compiled(jaxpr, kernels, held, math.ceil(loop.length / steps), target)
