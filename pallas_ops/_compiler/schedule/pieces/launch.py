"""Runs a loop as pieces of time, by speculation: each starts from a guess, which is then checked.

After a pass, each piece starts from its predecessor's end. Once no start changes by a bit, the
results are those of the steps in sequence. The launches are fixed, so the host never waits: those
that are no longer needed take no steps. The last runs sequentially from the first wrong start.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_ops._compat import compat
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.row_ir.ir import Port, Program, Shape
from pallas_ops._compiler.row_ir.maps import FLOATS, MAPS, identity
from pallas_ops._compiler.schedule.teams import launch as teams
from pallas_ops._runtime.sizes import ceil_div

from . import affine, state
from .plan import PiecesPlan


class _Progress(NamedTuple):
    """The outcome of the latest pass that took any steps."""

    ends: list[Array]  # for each carry, by piece
    ys: list[Array]
    standing: Array  # how many leading pieces started where the sequential loop would
    turns: Array  # the turns that those pieces took


def run(
    target: Target, program: Program, plan: PiecesPlan, length: int, reverse: bool, *arrays: Array
) -> list[Array]:
    with compat.with_dtypes_of([affine.WIDE]) if plan.maps else contextlib.nullcontext():
        series = _Series(target, program, plan, length, reverse, arrays)
        return series.finished(series.speculated())


class _Series:
    def __init__(
        self,
        target: Target,
        program: Program,
        plan: PiecesPlan,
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

    def speculated(self) -> _Progress:
        if self.plan.maps:
            return self._composed()
        return self._repeated() if self.plan.repeats else self._guessed()

    def unstarted(self) -> _Progress:
        starts = self._starts({it: self.init[it] for it in self.state})
        ys = [lax.empty((self.length, *it.shape), it.node.dtype) for it in self.program.ys]
        return _Progress(starts, ys, jnp.int32(1), jnp.int32(0))

    def _guessed(self) -> _Progress:
        """Speculates by fixed-point iteration. Every piece first guesses the initial state."""
        progress, before = self.unstarted(), 1
        ends, ys = self._pass(progress.ends, progress.ys, self.turns)
        progress = _Progress(ends, ys, jnp.int32(1), jnp.int32(self.turns))
        for joined in self.plan.passes[1:]:
            ratio, turns = joined // before, joined * self.turns
            if turns < self.kernel.turns:
                handed = {it: progress.ends[it][ratio - 1 :: ratio] for it in self.state}
                starts = {it: jnp.concatenate([self.init[it][None], handed[it]]) for it in handed}
                progress, before = self._checked(progress, starts, turns), joined
        return progress

    def _repeated(self) -> _Progress:
        """Speculates by cycle detection. A state that reads no xs ends up repeating.

        The period then gives every start. Rounding often keeps a Kalman filter's covariance in such
        a cycle, and not at a fixed point.
        """
        progress = unstarted = self.unstarted()
        ages = jnp.arange(ceil_div(self.kernel.turns, self.turns), dtype=jnp.int32) * self.turns
        for joined in self.plan.passes:
            most = min(joined * self.turns, self.plan.count - 1, self.kernel.turns)
            turns = jnp.where(progress.turns == self.kernel.turns, 0, most)
            # Piece p meets the end of the loop after `most - p` turns.
            ends, ys = self._pass(unstarted.ends, progress.ys, turns, self.kernel.turns - most, 1)
            states = {it: ends[it][: most + 1] for it in self.state}
            is_same = _are_same((each[:1], each[1:]) for each in states.values())
            period = jnp.where(is_same, jnp.arange(1, most + 1, dtype=jnp.int32), most).min()
            places = jnp.where(ages <= most, most - ages, (most - ages) % period)
            starts = {it: each[places] for it, each in states.items()}
            progress = self._checked(progress._replace(ys=ys), starts, self.turns)
        return progress

    def _checked(self, last: _Progress, guesses: dict[int, Array], turns: int) -> _Progress:
        """Runs a pass from these starts and checks them, unless the last pass was right."""
        count = ceil_div(self.kernel.turns, turns)
        starts = self._starts({it: _padded(guesses[it][:count], self.plan.count) for it in guesses})
        # A launch that takes no steps returns its starts, and so keeps what the last one found.
        is_done = last.turns == self.kernel.turns
        given = [jnp.where(is_done, *pair) for pair in zip(last.ends, starts, strict=True)]
        ends, ys = self._pass(given, last.ys, jnp.where(is_done, 0, turns))
        is_met = _are_same((ends[it][: count - 1], given[it][1:count]) for it in self.state)
        standing = jnp.where(is_met, count, jnp.arange(1, count, dtype=jnp.int32)).min()
        found = standing, jnp.minimum(standing * turns, self.kernel.turns)
        return _Progress(ends, ys, *map(jnp.where, [is_done] * 2, last[2:], found))

    def _composed(self) -> _Progress:
        assert self.plan.maps and self.plan.chain
        steps = self.turns * self.kernel.turn_steps
        maps = teams.InWindows(self.target, *self.plan.maps, self.length, self.reverse, steps)
        inputs = [*self.consts, *affine.maps_operands(self.plan.maps.program), *self.xs]
        window = [jnp.int32(0), *[jnp.int32(steps // maps.turn_steps)] * 2]
        columns, *marks = maps.launch(inputs, window, [])
        is_sum = affine.sums_among(*marks) if marks else jnp.bool(False)

        count, init = ceil_div(self.kernel.turns, self.turns), [self.init[it] for it in self.state]
        operands = *affine.chain_starts(init), columns.reshape(*columns.shape[:-2], -1)
        *starts, largest, error = teams.run(
            self.target, *self.plan.chain, self.plan.count, False, frozenset(), *operands
        )[3:]
        given = self._starts(dict(zip(self.state, starts, strict=True)))
        ends, ys = self._pass(given, self.unstarted().ys, self.turns)
        first, last = (
            jnp.concatenate(each, -1)[:count] for each in (starts, [ends[it] for it in self.state])
        )
        chain = affine.Chain(columns, largest, error)
        standing = chain.pieces_that_stand(first, last, steps, is_sum)
        return _Progress(ends, ys, standing, jnp.minimum(standing * self.turns, self.kernel.turns))

    def finished(self, progress: _Progress) -> list[Array]:
        """Has piece 0 take any steps that are left, and returns the loop's results."""
        starts = []
        for number, (init, ends) in enumerate(zip(self.init, progress.ends, strict=True)):
            if number in self.totals:
                start = _total(self.totals[number], init, ends, progress.standing)
            else:
                start = lax.dynamic_index_in_dim(ends, progress.standing - 1, keepdims=False)
            starts.append(jnp.broadcast_to(start, ends.shape))
        turns = self.kernel.turns - progress.turns
        last, ys = self._pass(starts, progress.ys, turns, progress.turns)
        rows, pairs = self.program.rows, zip(self.program.carries, last, strict=True)
        return [*(_as_port(port, rows, each[0]) for port, each in pairs), *ys]

    def _starts(self, given: dict[int, Array]) -> list[Array]:
        """Every piece's initial carries: the given state, and totals at their identity."""
        empty = {it: identity(name, self.init[it].dtype).item() for it, name in self.totals.items()}
        return [
            jnp.broadcast_to(
                jnp.asarray((given | empty)[number], init.dtype), (self.plan.count, *init.shape)
            )
            for number, init in enumerate(self.init)
        ]

    def _pass(
        self, starts: list[Array], ys: list[Array], turns: Any, first: Any = 0, stride: Any = None
    ) -> tuple[list[Array], list[Array]]:
        window = first, turns if stride is None else stride, turns
        inputs = [*self.consts, *starts, *self.xs]
        results = self.kernel.launch(inputs, list(map(jnp.int32, window)), ys)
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


def _padded(starts: Array, count: int) -> Array:
    return jnp.pad(starts, [(0, count - len(starts)), *[(0, 0)] * (starts.ndim - 1)])


def _are_same(pairs: Iterable[tuple[Array, Array]]) -> Array:
    """For each piece, whether both arrays of every pair have the same bits."""
    same = (_bits(left) == _bits(right) for left, right in pairs)
    return functools.reduce(jnp.logical_and, (it.reshape(len(it), -1).all(1) for it in same))


def _bits(array: Array) -> Array:
    """An array's bits, so that a NaN equals itself and 0 differs from -0."""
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
