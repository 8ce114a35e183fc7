"""Loop rerolling: turns the repeated calls in a long step, such as substeps, into an inner scan.

A Python `for` leaves one copy of its body for each turn, and a kernel takes as long to compile as
its code is. The scan is marked as unrolled, so a loop that is left to XLA runs as it was written.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from pallas_ops._compat import compat, compat_trace
from pallas_ops._compiler.loop_ir.ops import (
    CHECKPOINTS,
    CUSTOM_CALLS,
    PLAIN_CALLS,
    Op,
    Pseudo,
    evaluate,
    flattened,
    free_variables,
    like,
    plain_type,
)
from pallas_ops._compiler.lowering.content import Itself, parameters, structure
from pallas_ops._runtime import sharding
from pallas_ops._runtime.purity import nested

# A shorter step compiles soon enough, and its gradient is faster with nothing stacked.
LONG_STEP = 10_000  # equations
# Shares of a long step: what one scan must save, and its body, which must outweigh its xs.
_LEAST_SAVED, _LEAST_BODY = 1 / 20, 1 / 200
_PERIODS, _MOST_SCANS = 6, 4  # the periods that are tried for each scan


class _Run(NamedTuple):
    """Operations that repeat with a period."""

    start: int
    period: int
    turns: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.turns


@compat_trace.cached_by_jaxpr
def rerolled(jaxpr: Any) -> Any:
    """Returns a step's jaxpr with its repeats as scans, or as it is if it is short or has none."""
    is_plain = not jaxpr.effects and sharding.mesh_of(jaxpr.in_avals).empty
    if not is_plain or _size(jaxpr.eqns) <= LONG_STEP:
        return jaxpr
    everything, inputs, results = flattened(jaxpr, PLAIN_CALLS - CHECKPOINTS)
    constants, ops, results = _with_shared_constants(everything, results)
    count = len(ops)
    for _ in range(_MOST_SCANS):
        rolled = (_rolled(ops, run, results) for run in _runs(ops))
        if not (shorter := next(filter(None, rolled), None)):
            break
        ops = shorter
    if len(ops) == count:
        return jaxpr

    def step(*args: Any) -> list[Any]:
        found = evaluate([*constants, *ops], results, dict(zip(inputs, args, strict=True)))
        return list(map(compat_trace.with_weak_type_of, jaxpr.out_avals, found))

    return jax.make_jaxpr(step)(*jaxpr.in_avals)


def _size(equations: Sequence[Any]) -> int:
    return sum(1 for _ in nested(equations))


def _with_shared_constants(
    ops: Sequence[Op], results: Sequence[Var]
) -> tuple[list[Op], list[Op], list[Var]]:
    """Takes out the constants, and merges equal ones. Returns them, the rest and its results."""
    constants, first, others = dict[Hashable, Op](), dict[Var, Var](), []
    for op in ops:
        if op.name == "constant":
            key = op.outvars[0].aval, structure(op.params["value"])
            first[op.outvars[0]] = constants.setdefault(key, op).outvars[0]
        else:
            others.append(replace(op, invars=[first.get(each, each) for each in op.invars]))
    return list(constants.values()), others, [first.get(each, each) for each in results]


def _kind(op: Op) -> Hashable:
    """What two operations share if they do the same. A user's custom rule equals only itself."""
    calls = (it for it in nested([op]) if it.primitive.name in CUSTOM_CALLS)
    rules = tuple(
        Itself(it.params) for it in calls if not compat.is_jax_own(it.params["call_jaxpr"])
    )
    return op.primitive, parameters(op), rules, op.ctx, tuple(map(plain_type, op.invars))


def _runs(ops: Sequence[Op]) -> list[_Run]:
    """The runs that are worth a scan, longest first.

    An operation that is rare occurs once in each turn, so the gaps between such give the period.
    """
    numbers: dict[Hashable, int] = {}
    kinds = np.array([numbers.setdefault(_kind(op), len(numbers)) for op in ops])
    places, gaps = defaultdict[int, list[int]](list), defaultdict[int, float](float)
    for place, kind in enumerate(kinds.tolist()):
        places[kind].append(place)
    for own in places.values():
        for first, second in itertools.pairwise(own):
            gaps[second - first] += (second - first) / len(own)
    runs = [it for period, _ in Counter(gaps).most_common(_PERIODS) for it in _with(kinds, period)]
    saved = {run: _size(ops[run.start + run.period : run.end]) for run in runs}
    least = {run: max(_LEAST_SAVED, _LEAST_BODY * (run.turns - 1)) * LONG_STEP for run in runs}
    worthwhile = (run for run in runs if saved[run] >= least[run])
    return sorted(worthwhile, key=saved.__getitem__, reverse=True)


def _with(kinds: np.ndarray, period: int) -> Iterator[_Run]:
    """Yields the longest run of this period, whole and then without its first turn."""
    breaks = np.flatnonzero(np.r_[True, kinds[:-period] != kinds[period:], True])
    longest = int(np.diff(breaks).argmax())
    start, length = int(breaks[longest]), int(breaks[longest + 1] - breaks[longest] - 1)
    yield _Run(start, period, length // period + 1)
    yield _Run(start + period, period, length // period)


def _rolled(ops: Sequence[Op], run: _Run, results: Sequence[Var]) -> list[Op] | None:
    """The operations with a scan in place of the run, or None if its turns' dataflow differs."""
    turns = list(itertools.batched(ops[run.start : run.end], run.period))
    made = [[var for op in turn for var in op.outvars] for turn in turns]
    origins = {var: (turn, i) for turn, own in enumerate(made) for i, var in enumerate(own)}
    names: dict[tuple[Var, ...], Var] = {}  # by what an operand is in each turn
    carries, starts, xs, body = dict[Var, Var](), list[Var](), dict[Var, Sequence[Var]](), []
    for copies in zip(*turns, strict=True):
        columns = list(zip(*(op.invars for op in copies), strict=True))
        for column in (each for each in columns if each not in names):
            first, *later = map(origins.get, column)
            lag, place = int(not first), later[0] and later[0][1]
            if not (first or any(later)):
                names[column] = column[0] if len(set(column)) == 1 else like(column[0])
                xs |= {} if names[column] is column[0] else {names[column]: column}
            elif place is None or any(it != (i - lag, place) for i, it in enumerate(later, 1)):
                return None
            elif first:
                if first != (0, place):
                    return None
                names[column] = column[0]
            else:
                names[column] = like(column[0])
                carries[names[column]] = made[0][place]
                starts.append(column[0])
        body.append(replace(copies[0], invars=[names[each] for each in columns]))

    read = [origins[it] for it in free_variables(ops[run.end :], results) if it in origins]
    stacked = sorted({place for turn, place in read if turn < run.turns - 1})
    last = sorted({place for _, place in read}.difference(stacked))
    step = _Step(
        body, carries, list(xs), *([made[0][it] for it in each] for each in (last, stacked))
    )
    operands = [*step.consts, *starts, *(var for column in xs.values() for var in column)]
    outvars = [*(made[-1][it] for it in last), *(own[it] for it in stacked for own in made)]
    scan = Op(Pseudo("repeats", functools.partial(step.run, run.turns)), operands, outvars)
    return [*ops[: run.start], scan, *ops[run.end :]]


class _Step(NamedTuple):
    ops: Sequence[Op]
    carries: dict[Var, Var]
    xs: Sequence[Var]
    last: Sequence[Var]  # values that are wanted from the last turn
    ys: Sequence[Var]  # and from every turn

    @property
    def consts(self) -> list[Var]:
        return [
            it for it in free_variables(self.ops) if it not in self.carries and it not in self.xs
        ]

    def run(self, turns: int, *operands: Any) -> list[Any]:
        given = iter(operands)
        consts = {var: next(given) for var in self.consts}
        init = [next(given) for _ in self.carries]
        xs = [jnp.stack(column) for column in itertools.batched(given, turns)]
        nexts = list(self.carries.values())
        kept = [var for var in self.last if var not in nexts]

        def turn(state: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            known = consts | dict(zip([*self.xs, *self.carries], [*xs, *state], strict=False))
            found = evaluate(self.ops, [*nexts, *kept, *self.ys], known)
            return found[: len(state)], found[len(state) :]

        blanks = [jnp.zeros_like(plain_type(var)) for var in kept]
        state, ys = lax.scan(turn, [*init, *blanks], xs, turns, unroll=True)
        last = dict(zip([*nexts, *kept], state, strict=True))
        return [*map(last.__getitem__, self.last), *(it for y in ys for it in jnp.unstack(y))]
