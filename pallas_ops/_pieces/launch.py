"""Runs a loop as pieces of time, by speculation: each starts from a guess, which is then checked.

After a pass, each piece starts from its predecessor's end. Once no start changes by a bit, the
results are those of the steps in sequence. The launches are fixed, so the host never waits: those
that are no longer needed take no steps. The last goes on in sequence from the first unmet start.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core import compat
from .._core.sizes import ceil_div
from .._rows.ir import Port, Program, Shape
from .._rows.maps import FLOATS, MAPS, identity
from .._teams import launch as teams
from .._threads.target import Target
from . import affine, state
from .plan import Plan


class _Progress(NamedTuple):
    """What the last pass that took any steps left."""

    ends: list[Array]  # for each carry, by piece
    ys: list[Array]
    standing: Array  # how many of its pieces started where the loop in sequence would
    turns: Array  # that those pieces took


def run(
    target: Target, program: Program, plan: Plan, length: int, reverse: bool, *arrays: Array
) -> list[Array]:
    with compat.with_dtypes_of([affine.WIDE]) if plan.maps else contextlib.nullcontext():
        series = _Series(target, program, plan, length, reverse, arrays)
        return series.finished(series.composed() if plan.maps else series.guessed())


class _Series:
    def __init__(
        self,
        target: Target,
        program: Program,
        plan: Plan,
        length: int,
        reverse: bool,
        arrays: Sequence[Array],
    ) -> None:
        self.target, self.program, self.plan = target, program, plan
        self.length, self.reverse = length, reverse
        first, last = len(program.consts), len(program.consts) + len(program.carries)
        self.consts, self.xs = list(arrays[:first]), list(arrays[last:])
        pairs = zip(program.carries, arrays[first:last], strict=True)
        self.init = [_for_every_row(port, program.rows, array) for port, array in pairs]
        self.totals, self.state = state.totals_of(program), state.state_of(program)
        pieces = state.with_pieces(program, plan.count)
        self.kernel = teams.InWindows(target, pieces, plan, length, reverse)
        turns = ceil_div(plan.steps, self.kernel.turn_steps)
        self.turns = min(turns, ceil_div(self.kernel.turns, 2))  # of a piece

    def guessed(self) -> _Progress:
        """Every piece's first guess is the loop's own start."""
        ends, ys = self._pass(self._starts({it: self.init[it] for it in self.state}), self.turns)
        progress, before = _Progress(ends, ys, jnp.int32(1), jnp.int32(self.turns)), 1
        for joined in self.plan.passes[1:]:
            if joined * self.turns < self.kernel.turns:
                progress, before = self._again(progress, before, joined), joined
        return progress

    def _again(self, last: _Progress, before: int, joined: int) -> _Progress:
        turns, ratio = joined * self.turns, joined // before
        count = ceil_div(self.kernel.turns, turns)

        def handed_on(init: Array, ends: Array) -> Array:
            starts = jnp.concatenate([init[None], ends[ratio - 1 :: ratio][: count - 1]])
            return jnp.pad(starts, [(0, self.plan.count - count), *[(0, 0)] * init.ndim])

        starts = self._starts({it: handed_on(self.init[it], last.ends[it]) for it in self.state})
        # A launch that takes no steps returns its starts, and so keeps what the last one found.
        is_done = last.turns == self.kernel.turns
        given = [jnp.where(is_done, *pair) for pair in zip(last.ends, starts, strict=True)]
        ends, ys = self._pass(given, jnp.where(is_done, 0, turns), last.ys)
        is_met = jnp.ones(count - 1, bool)
        for number in self.state:
            is_same = _bits(ends[number][: count - 1]) == _bits(given[number][1:count])
            is_met &= is_same.reshape(count - 1, -1).all(1)
        standing = jnp.where(is_met, count, jnp.arange(1, count, dtype=jnp.int32)).min()
        found = standing, jnp.minimum(standing * turns, self.kernel.turns)
        return _Progress(ends, ys, *map(jnp.where, [is_done] * 2, last[2:], found))

    def composed(self) -> _Progress:
        assert self.plan.maps and self.plan.chain
        steps = self.turns * self.kernel.turn_steps
        maps = teams.InWindows(self.target, *self.plan.maps, self.length, self.reverse, steps)
        has_inputs, units = affine.maps_operands(self.plan.maps.program)
        window = jnp.int32(0), jnp.int32(steps // maps.turn_steps)
        (columns,) = maps.launch([*self.consts, has_inputs, units, *self.xs], *window, [])

        count, init = ceil_div(self.kernel.turns, self.turns), [self.init[it] for it in self.state]
        operands = *affine.chain_starts(init), columns.reshape(*columns.shape[:-2], -1)
        *starts, largest, error = teams.run(
            self.target, *self.plan.chain, self.plan.count, False, frozenset(), *operands
        )[3:]
        ends, ys = self._pass(self._starts(dict(zip(self.state, starts, strict=True))), self.turns)
        first, last = (
            jnp.concatenate(each, -1)[:count] for each in (starts, [ends[it] for it in self.state])
        )
        standing = affine.Chain(columns, largest, error).pieces_that_stand(first, last, steps)
        return _Progress(ends, ys, standing, jnp.minimum(standing * self.turns, self.kernel.turns))

    def finished(self, progress: _Progress) -> list[Array]:
        """Piece 0 takes whatever steps are left."""
        starts = []
        for number, (init, ends) in enumerate(zip(self.init, progress.ends, strict=True)):
            if number in self.totals:
                start = _total(self.totals[number], init, ends, progress.standing)
            else:
                start = lax.dynamic_index_in_dim(ends, progress.standing - 1, keepdims=False)
            starts.append(jnp.broadcast_to(start, ends.shape))
        turns = self.kernel.turns - progress.turns
        last, ys = self._pass(starts, turns, progress.ys, progress.turns)
        rows, pairs = self.program.rows, zip(self.program.carries, last, strict=True)
        return [*(_as_port(port, rows, each[0]) for port, each in pairs), *ys]

    def _starts(self, given: dict[int, Array]) -> list[Array]:
        """Every piece has totals of its own, which start from nothing."""
        empty = {it: identity(name, self.init[it].dtype).item() for it, name in self.totals.items()}
        return [
            jnp.broadcast_to(
                jnp.asarray((given | empty)[number], init.dtype), (self.plan.count, *init.shape)
            )
            for number, init in enumerate(self.init)
        ]

    def _pass(
        self, starts: list[Array], turns: Any, ys: list[Array] | None = None, first: Any = 0
    ) -> tuple[list[Array], list[Array]]:
        if ys is None:
            ys = [lax.empty((self.length, *it.shape), it.node.dtype) for it in self.program.ys]
        inputs = [*self.consts, *starts, *self.xs]
        results = self.kernel.launch(inputs, jnp.int32(first), jnp.int32(turns), ys)
        return results[: len(starts)], results[len(starts) :]


def _total(combiner: str, init: Array, totals: Array, count: Array) -> Array:
    """Combines the first pieces' totals. Floats add up in float64, so that no order overflows."""
    is_counted = lax.broadcasted_iota(jnp.int32, totals.shape, 0) < count
    terms = jnp.where(is_counted, totals, identity(combiner, init.dtype))
    terms = jnp.concatenate([init[None], terms])
    if combiner != "add":
        return lax.reduce(terms, identity(combiner, init.dtype), MAPS[combiner].meaning, [0])
    with jax.enable_x64(True):
        return terms.sum(0, affine.WIDE if init.dtype in FLOATS else init.dtype).astype(init.dtype)


def _bits(array: Array) -> Array:
    """A NaN must meet itself, and 0 must not meet -0."""
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return lax.bitcast_convert_type(array, f"uint{8 * array.itemsize}") if is_float else array


def _order(port: Port) -> np.ndarray:
    """The port's factors, with the parallel ones first and in order."""
    return np.argsort([math.inf if axis is None else axis for axis in port.axes], stable=True)


def _for_every_row(port: Port, rows: Shape, array: Array) -> Array:
    held = [size if axis in port.axes else 1 for axis, size in enumerate(rows)]
    array = array.transpose(_order(port)).reshape(*held, port.node.size)
    return jnp.broadcast_to(array, (*rows, port.node.size))


def _as_port(port: Port, rows: Shape, array: Array) -> Array:
    array = array[tuple(slice(None) if axis in port.axes else 0 for axis in range(len(rows)))]
    order = _order(port)
    return array.reshape([port.shape[each] for each in order]).transpose(np.argsort(order))
