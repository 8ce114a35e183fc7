"""Instruction scheduling: orders a tile's step to hide the latency of its exchanges.

Buffers that can be filled at the same point share one exchange. Only what an exchange needs comes
before it, and other work runs while its values travel. Where it can, the loop is
software-pipelined: a turn ends with the next step's head, the work that starts its first exchange.

Buffers are double-buffered, and two rules make it safe to reuse one two turns later. First, all
reads of an exchange precede the block's barrier in the next exchange, and the reads of a turn's
last exchange precede the next write. Second, in each turn every block hears from every other, if
only by a token: a message with no data.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.kernel_ir.scalars import ScalarBranch, ScalarLoop, Scalars

from .arrangement import Arrangement

_SOON = 12  # A store within this many scalars of an exchange would only delay it.


class Compute(NamedTuple):
    scalar: int
    is_ahead: bool = False  # for the next step


_compute = functools.cache(Compute)  # A cache hit is several times quicker than a new tuple.


@dataclass(frozen=True, eq=False)
class Exchange:
    buffers: Sequence[int]
    traffic: np.ndarray  # as in `Buffer`
    has_token: bool = False

    @property
    def is_remote(self) -> bool:
        return bool(self.traffic.any())


class Expect(NamedTuple):
    """Tells the block how much other blocks are sending."""

    exchange: Exchange


class Wait(NamedTuple):
    exchange: Exchange


class Prefetch(NamedTuple):
    """Starts to copy a later step's inputs, awaits the next step's, and makes the late stores."""


class Preload(NamedTuple):
    """Starts to read a product's vectors, so that other work can run until they come."""

    product: int


type Action = Compute | Expect | Wait | Prefetch | Preload


class Schedule:
    """The ordered actions of a loop's body, or of the code before the loop."""

    def __init__(
        self,
        scalars: Scalars,
        body: Sequence[int],
        roots: Iterable[int],
        arrangement: Arrangement,
        nexts: Mapping[int, int],
        may_look_ahead: bool = False,
    ) -> None:
        """`nexts` has the next value of each carry."""
        self._values, self._nexts = scalars.values, nexts
        self._inputs = {each: inputs_of(scalars, each) for each in body if each not in nexts}
        has_updates = any(value.op == "claim" for value in scalars.values)
        updates = self._order_accesses(scalars) if has_updates else set()
        self._dependencies: dict[Compute, list[Compute]] = {}
        self._waits: dict[Compute, int] = {}  # how many exchanges must have ended
        self._is_looped: dict[Compute, bool] = {}
        self._done: set[Compute] = set()
        self.actions: list[Action] = []
        self._rank(map(_compute, self._inputs))
        self.exchanges = self._exchanges(arrangement)

        first = self._needed(map(Compute, self.exchanges[0].buffers)) if self.exchanges else []
        has_loop = any(self._values[each.scalar].op in ("loop", "branch") for each in first)
        # After the last step, the head of one more is computed, so it may write nothing.
        may_look_ahead &= not has_loop and updates.isdisjoint(each.scalar for each in first)
        # The head is computed by the previous turn, or for the first step by the prologue.
        self.head = [each.scalar for each in first] if may_look_ahead else []
        self._done.update(map(Compute, self.head))
        self._rank(Compute(each, True) for each in self.head)
        wanted = [Compute(each) for each in roots if each in self._inputs]
        read = {arg for each in self._needed(wanted) for arg in self._inputs[each.scalar]}
        read.update(each.scalar for each in wanted)
        # The head's values that the rest of its step reads, and that the loop must therefore carry.
        self.kept = [it for it in self.head if it in read and self._values[it].op != "publish"]
        # Stores that the next turn makes, since no time is spare at the end of this one.
        self.late_stores: list[int] = []
        self._order(wanted)

    def dependencies(self, item: Compute) -> list[Compute]:
        return self._dependencies[item]

    def _order_accesses(self, scalars: Scalars) -> set[int]:
        """Makes each update of a global array follow all earlier accesses. Returns the updates."""
        earlier, updates = list[int](), set[int]()
        for number, inputs in self._inputs.items():
            kinds = _kinds_in(scalars, number)
            if "claim" in kinds:
                self._inputs[number], earlier = [*inputs, *earlier], []
                updates.add(number)
            earlier += [number] * bool(kinds & {"fetch", "claim", "put"})
        return updates

    def _rank(self, items: Iterable[Compute]) -> None:
        for item in items:
            inputs = self._inputs[item.scalar]
            given = list(map(self._in_next_step if item.is_ahead else _compute, inputs))
            waits, is_looped = 0, False
            for each in given:
                is_published = self._values[each.scalar].op == "publish"
                if each.scalar in self._inputs:
                    waits = max(waits, self._waits[each] + is_published)
                if is_published or each.scalar in self._nexts or self._is_looped.get(each):
                    is_looped = True
            self._dependencies[item] = given
            self._waits[item], self._is_looped[item] = waits, is_looped

    def _in_next_step(self, scalar: int) -> Compute:
        return Compute(self._nexts[scalar]) if scalar in self._nexts else Compute(scalar, True)

    def _is(self, item: Compute, op: str) -> bool:
        return self._values[item.scalar].op == op

    def _exchanges(self, arrangement: Arrangement) -> list[Exchange]:
        levels: dict[int, list[int]] = {}
        published = [item for item in self._waits if self._is(item, "publish")]
        for item in sorted(published, key=self._waits.__getitem__):
            levels.setdefault(self._waits[item], []).append(item.scalar)
        found = [
            Exchange(buffers, np.sum([self._values[each].detail.traffic for each in buffers], 0))
            for buffers in levels.values()
        ]
        remote = [it for it in found if it.is_remote and not arrangement.is_spread]
        # With a second barrier in the turn, one warp speaks for its block.
        speakers = arrangement.warps if len(found) > 1 else 1
        own = np.eye(arrangement.blocks, dtype=bool).repeat(arrangement.warps // speakers, 0)
        heard = (it.traffic.reshape(-1, speakers, arrangement.blocks).any(1) for it in remote)
        if remote and not any((each | own).all() for each in heard):
            found[found.index(remote[0])] = Exchange(remote[0].buffers, remote[0].traffic, True)
        return found

    def _needed(self, items: Iterable[Compute]) -> list[Compute]:
        """The items and their dependencies that are not yet done, in topological order."""
        found, pending = set(), list(items)
        while pending:
            item = pending.pop()
            if item not in found and item not in self._done and item.scalar in self._inputs:
                found.add(item)
                pending += self._dependencies[item]
        return sorted(found, key=operator.attrgetter("is_ahead", "scalar"))

    def _run(self, items: Iterable[Compute], stores: Mapping[int, list[Compute]] = {}) -> None:
        """Schedules the items. A store follows the scalar that it reads, unless near the end."""
        order = self._needed(items)
        for position, item in enumerate(order):
            self._done.add(item)
            self.actions.append(item)
            for store in stores.get(item.scalar, ()):
                if position < len(order) - _SOON and self._needed([store]) == [store]:
                    self._run([store])

    def _order(self, wanted: Sequence[Compute]) -> None:
        goals = [list(map(Compute, exchange.buffers)) for exchange in self.exchanges]
        buffers = {each for exchange in self.exchanges for each in exchange.buffers}
        reads = [Compute(it) for it, args in self._inputs.items() if not buffers.isdisjoint(args)]
        ahead = [Compute(each, True) for each in self.head if self._values[each].op == "publish"]
        goals.append([*reads, *ahead])
        stores = [item for item in wanted if self._is(item, "store")]
        storing, early = (defaultdict[int, list[Compute]](list) for _ in range(2))
        for store in stores:
            for arg in self._inputs[store.scalar]:
                storing[arg].append(store)
        # Work that depends on no carry is not moved early, where it would only take registers.
        for item in filter(self._is_looped.get, self._needed([*wanted, *ahead])):
            early[self._waits[item]].append(item)
        if not self.head:
            self.actions.append(Prefetch())
            self._run(goals[0])
        for level, exchange in enumerate(self.exchanges):
            is_last = exchange is self.exchanges[-1]
            coming = self._needed([*goals[level + 1], *wanted] if is_last else goals[level + 1])
            spare = [each for each in coming if self._waits[each] <= level] + early[level]
            spare = [each for each in spare if not self._is(each, "publish")]
            prefetch = [Prefetch()] * bool(self.head and not level)
            if exchange.is_remote:
                self.actions += [Expect(exchange), *prefetch]
                self._run(spare)
                self.actions.append(Wait(exchange))
            else:
                self._run(each for each in reads if self._waits[each] <= level)
                self.actions.append(Wait(exchange))
                products = (each for each in coming if self._is(each, "multiply"))
                self.actions += [Preload(each.scalar) for each in itertools.islice(products, 1)]
                self._run(each for each in spare if self._is(each, "load"))
                self.actions += prefetch
                self._run(spare)
            is_hidden = self.exchanges[(level + 1) % len(self.exchanges)].is_remote
            self._run(goals[level + 1], {} if is_hidden else storing)
        if self.head and not self.exchanges[0].is_remote:
            self.late_stores = [each.scalar for each in stores if each not in self._done]
            self._run(arg for each in self.late_stores for arg in self.dependencies(Compute(each)))
            self._done.update(map(Compute, self.late_stores))
        self._run(wanted)


def _kinds_in(scalars: Scalars, number: int) -> set[str]:
    """A scalar's operation, and those in its body at any depth."""
    value = scalars.values[number]
    body = value.detail.body if value.op in ("loop", "branch") else ()
    return {value.op}.union(*(_kinds_in(scalars, each) for each in body))


def inputs_of(scalars: Scalars, number: int) -> Sequence[int]:
    """A scalar's arguments, and for a loop also the outer values that its body reads."""
    value = scalars.values[number]
    if not isinstance(loop := value.detail, ScalarLoop | ScalarBranch):
        return value.args
    read = [*value.args, *loop.nexts, *(arg for it in loop.body for arg in inputs_of(scalars, it))]
    return sorted(set(read) - set(loop.body))
