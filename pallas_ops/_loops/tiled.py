"""Runs a loop on tensor-core tiles, which have derivatives of their own."""

from typing import Any

import jax
from jax import Array

from .._core import compat
from .._core import device as devices
from .._core.backends import Choice
from .._recurrence import engine
from .._tiles import fused
from .._tiles.body import Traced
from . import chunks
from .loop import Loop, Results, Run, results_of
from .ops import Values


def traced_step(loop: Loop) -> tuple[Traced, list[Any]]:
    """And the values of the consts that come before the loop's own."""
    jaxpr = jax.make_jaxpr(loop.step)(*(each.aval for each in loop.inputs))
    inputs, count = compat.without_consts(jaxpr).invars, len(jaxpr.consts) + len(loop.consts)
    fields = jaxpr.eqns, inputs[:count], inputs[count:], jaxpr.outvars, jaxpr.debug_info
    return Traced(id(jaxpr.eqns), len(loop.carries), *fields), list(jaxpr.consts)


def run(
    choice: Choice, traced: Traced, loop: Loop, steps: int, unroll: int, *operands: list[Array]
) -> list[Array]:
    """Takes consts, carries and xs, and returns carries and ys, all in the order of `traced`.

    It runs in chunks of `steps`.
    """
    consts, init, xs = operands

    def advance(length: int, init: list[Array], xs: list[Array]) -> list[Array]:
        fusion = fused.fuse(traced, length)
        assert not isinstance(fusion, str)
        return fused.run(fusion, loop.reverse, unroll, choice, consts, init, xs)

    return chunks.run(steps, loop.length, loop.reverse, advance, init, xs)


def fusion_of(loop: Loop) -> fused.Fusion | str:
    return fused.fuse(traced_step(loop)[0], loop.length)


def held_bytes(fusion: fused.Fusion | str) -> int:
    return 0 if isinstance(fusion, str) else fusion.loop.length * fusion.bytes_per_step


def on_mosaic(operator: str, loop: Loop, streamed: int) -> Run | None:
    (traced, consts), mosaic = traced_step(loop), engine.BACKENDS[0]
    fusion = fused.fuse(traced, loop.length)
    if isinstance(fusion, str) or mosaic.unsupported(fusion.loop, devices.target()):
        return None

    def on_tiles(loop: Loop, values: Values) -> Results:
        parts = [[values[var] for var in part] for part in loop.parts]
        choice = Choice(operator, mosaic, named=False)
        steps = chunks.chunk_length(loop.length, held_bytes(fusion), streamed)
        arrays = run(choice, traced, loop, steps, 1, [*consts, *parts[0]], *parts[1:])
        return results_of(loop, arrays)

    return on_tiles
