"""Spreads a grid over blocks that all run at once, for steps in which points read far or add up.

The blocks exchange through a mailbox in global memory, and wait on a counter as a spread tile's do.
A wait that gives up marks the counter, and XLA then runs the loop again.
"""

import functools
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_ops._compiler.kernel_ir import arrays, ptx
from pallas_ops._compiler.kernel_ir.barriers import Barriers
from pallas_ops._compiler.kernel_ir.code import Code, Kernel
from pallas_ops._compiler.kernel_ir.instructions import Scope
from pallas_ops._compiler.kernel_ir.lanes import Team
from pallas_ops._compiler.kernel_ir.scalarise import Store
from pallas_ops._compiler.kernel_ir.scalars import ScalarLoop
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.kernel_ir.wishes import MOST_SCALARS
from pallas_ops._compiler.row_ir.evaluate import redone
from pallas_ops._compiler.row_ir.ir import Node, Program, Reach, nested
from pallas_ops._compiler.row_ir.maps import BOOL, INT32, INT64, identity
from pallas_ops._compiler.schedule.teams.launch import steps_ahead
from pallas_ops._compiler.schedule.teams.ordering import peak_registers
from pallas_ops._compiler.schedule.teams.plan import LONE_WARP
from pallas_ops._compiler.schedule.teams.writer import Pace
from pallas_ops._runtime import tuning
from pallas_ops._runtime.device import CYCLE_SECONDS, SCHEDULERS, WARP, Device, register_limit
from pallas_ops._runtime.sizes import ceil_div

from .costs import point_costs, waits
from .jam import Jam, by_point
from .plan import Arranged, GridPlan, GridStep, batch_of, registers_needed
from .scalarise import DoubleBuffer
from .writer import BufferLayout, GridWriter, Point

_COUNTER_BYTES = 256
_THREADS, _LANES, _POINTS = (128, 256, 512, 1024), (1, 2, 4, 8, 16, 32, 64, 128), (1, 2, 4, 8, 16)
_STRIP_LANES = 128, 256
_MOST_TOTALS = 256  # elements in a step, each of which takes ten shuffles


@dataclass(frozen=True, eq=False)
class SpreadPlan(GridPlan):
    blocks: int  # for each grid

    @property
    def strategy(self) -> str:
        return "spread grid"

    def unrolled(self, length: int) -> GridStep:
        jam = _Jam(Arranged(self, length).program, self.count)
        return GridStep(self, jam, length, self.blocks, register_limit(self.threads), False)

    def run(self, target: Target, length: int, reverse: bool, *operands: Array) -> list[Array]:
        arranged, step = Arranged(self, length), self.unrolled(length)
        ahead = min(steps_ahead(step, step.plan, length), 1)
        writer = _Writer(step, Pace(length, reverse, self.threads, ahead), self)
        writer.run()
        grids, size = math.prod(batch_of(self.program).values()), writer.shared_bytes
        kernel = Kernel(writer.code, grids, self.blocks, self.threads, size, True, updated=1)
        if self.program.points and self.program.points.are_strips:  # Each has a multiprocessor.
            kernel = replace(kernel, registers=register_limit(self.threads))
        extras = [*step.tables.arrays(), jnp.zeros((grids, writer.mail.end // 4), jnp.int32)]
        inputs = arranged.operands(operands)
        *results, mailbox = arrays.launch(target.emit, kernel, step.arrays, inputs, extras)
        has_failed = (mailbox[:, 1] >= ptx.GIVEN_UP >> 32).any()
        return redone(
            self.program, length, reverse, has_failed, operands, arranged.results(results)
        )


def plans(program: Program, length: int, target: Target) -> Iterator[SpreadPlan]:
    assert program.points
    nodes, device = list(nested(program.nodes)), target.device
    totals = sum(node.size for node in nodes if node.op == "total")
    flags = (node.detail.carries[0] for node in nodes if node.op == "loop" and node.detail.is_open)
    # Every block must take the same turns.
    if totals > _MOST_TOTALS or not by_point(program).isdisjoint(flags):
        return
    points, grids = math.prod(program.points.shape), math.prod(batch_of(program).values())
    if program.points.are_strips:
        yield from _for_strips(program, device) if grids * points <= device.cores else ()
        return
    longest = max((size for node in nodes if node.op == "map" for size in node.shape), default=1)
    cycles, meetings = tuning.lookup(__package__, "spread"), waits(program.nodes)
    for lanes in (each for each in _LANES if each == 1 or 2 * each <= longest):
        costs = point_costs(program, Team(lanes), device)
        # The nodes of an inner loop run at each of its turns.
        turns = meetings / max(_waits_in_a_turn(program.nodes), 1)
        neighbours = sum(node.size for node in nodes if node.op == "neighbour")
        for threads, count in itertools.product(_THREADS, _POINTS):
            blocks = ceil_div(points * lanes, threads * count)
            spilled = max(
                registers_needed(costs, count) + count * neighbours - register_limit(threads), 0
            )
            is_long = count * costs.scalars > MOST_SCALARS
            if grids * blocks > device.cores or is_long or spilled > register_limit(threads):
                continue
            accesses = (
                count * (turns * (costs.looked_up + neighbours) + costs.streams) + turns * spilled
            )
            issued = count * costs.issued + turns * totals * cycles["total_instructions"]
            busy = threads // WARP * (issued / SCHEDULERS + cycles["access"] * accesses)
            meeting = cycles["meeting"] + cycles["block"] * blocks
            own = max(busy, costs.latency) + min(busy, costs.latency) / 2
            # A long step has many loads, which its few warps cannot hide.
            latency = own * (1 + costs.scalars / cycles["long_step"]) + meetings * meeting
            figures = latency, CYCLE_SECONDS * latency, CYCLE_SECONDS * cycles["verdict"]
            yield SpreadPlan(program, costs, threads, count, *figures, blocks)


def _for_strips(program: Program, device: Device) -> Iterator[SpreadPlan]:
    """Yields the plans in which each point's team is a whole block."""
    assert program.points
    cycles, (blocks,) = tuning.lookup(__package__, "spread"), program.points.shape
    meetings = waits(program.nodes)
    turns = meetings / max(_waits_in_a_turn(program.nodes), 1)
    terms = sum(node.size for node in nested(program.nodes) if node.op == "gathered")
    for lanes in _STRIP_LANES:
        costs = point_costs(program, Team(lanes), device)
        peak = peak_registers(program, lanes) if program.matmuls else 0
        if costs.scalars <= MOST_SCALARS and peak <= 2 * register_limit(lanes):
            loads = cycles["strip_access"] * costs.looked_up + cycles["strip_term"] * terms / lanes
            issued = costs.issued + turns * loads
            latency = issued * max(lanes / WARP / SCHEDULERS, LONE_WARP) + costs.latency
            latency += meetings * (cycles["meeting"] + cycles["block"] * blocks)
            figures = latency, CYCLE_SECONDS * latency, CYCLE_SECONDS * cycles["verdict"]
            yield SpreadPlan(program, costs, lanes, 1, *figures, blocks)


def _waits_in_a_turn(nodes: Sequence[Node]) -> int:
    """How often a body would wait if each of its inner loops took one turn."""
    inner = (node.detail for node in nodes if node.op == "loop")
    return waits(nodes) + sum(
        _waits_in_a_turn(it.nodes) - it.length * waits(it.nodes) for it in inner
    )


class _Jam(Jam):
    def __init__(self, program: Program, count: int) -> None:
        super().__init__(program, count)
        self._sent: dict[tuple[Node, Node], Node] = {}  # by value and half
        self._started: dict[Node, Node] = {}  # by exchange

    def _half(self) -> Node:
        return self.builder.across("half", (), INT32, ())

    def _send(self, exchange: Node, half: Node) -> None:
        b, (value,) = self.builder, exchange.args
        copies = [self.copy(value, point) for point in range(self.count)]
        if exchange.op == "total":
            neutral = b.constant(identity(exchange.detail, value.dtype), value.dtype)
            flags = (self.place("exists", point, dtype=BOOL) for point in range(self.count))
            terms = [b.map("select", *pair, neutral) for pair in zip(flags, copies, strict=True)]
            own = functools.reduce(functools.partial(b.map, exchange.detail), terms)
            self._started[exchange] = b.across("offer", [half, own], INT32, (), exchange.detail)
            return
        if (value, half) not in self._sent:
            shape = math.prod(self.shape), value.size
            self._sent[value, half] = b.across("gathered", [half, *copies], value.dtype, shape)
        self._started[exchange] = self._sent[value, half]

    def _receive(self, exchange: Node, point: int | None) -> Node:
        b, started = self.builder, self._started[exchange]
        if exchange.op == "total":
            return b.across("total", [started], exchange.dtype, exchange.shape)
        if exchange.op == "gathered":
            return b.reshape(started, exchange.shape)
        index = b.constant(0, INT32)
        for axis, (size, shift) in enumerate(zip(self.shape, exchange.detail, strict=True)):
            own = self.place("coordinate", point or 0, axis)
            own = b.map("rem", b.map("add", own, shift % size), size) if shift else own
            index = b.map("add", b.map("mul", index, size), own)
        elements = np.arange(exchange.size).reshape(exchange.shape)
        reach = Reach(elements, np.arange(0, started.size, exchange.size))
        return b.take(started, b.map("mul", index, exchange.size), reach)


class _Meetings(Barriers):
    """Barriers for all blocks of a grid. Each thread keeps count of them in shared memory."""

    def __init__(self, code: Code, box: int, own: int, plan: SpreadPlan) -> None:
        """`box` is the address of the mailbox, and `own` that of the thread's count."""
        super().__init__(code, Scope.BLOCK)
        self._box, self._own, self._plan = box, own, plan
        ptx.store(code, own, 0, [code.constant(0, INT64)], None)

    def place(self, is_needed: bool = True) -> None:
        code, thread, plan = self.code, self.code.special("thread"), self._plan
        if is_needed:
            count = code.op("add", ptx.load_value(code, self._own, 0, INT64), by=plan.blocks)
            ptx.store(code, self._own, 0, [count], None)
            super().place()
            # The increment waits for the writes to land, so the warp that polls does not make it.
            ptx.count_in(code, self._box, 0, code.op("eq", thread, by=plan.threads - WARP))
            patience = tuning.lookup(__package__, "spread")["patience"]
            ptx.await_count(code, self._box, 0, count, patience, code.op("eq", thread, by=0))
            super().place()


class _Writer(GridWriter):
    def __init__(self, step: GridStep, pace: Pace, plan: SpreadPlan) -> None:
        super().__init__(step, pace, 1)
        assert plan.program.points
        code, grid, rank = self.code, plan.program.points.shape, self.code.special("rank")
        teams, points = plan.threads // step.lanes, math.prod(grid)
        team = code.op("div", self.thread, by=step.lanes)
        first = code.map("add", code.op("mul", rank, by=plan.count * teams), team)
        is_whole = points == plan.blocks * plan.count * teams
        for past in range(0, plan.count * teams, teams):
            index = code.op("add", first, by=past)
            is_own = self.exists if is_whole else code.op("lt", index, by=points)
            # Teams past the end repeat the last point, so that no load needs a mask.
            index = index if is_whole else code.op("min", index, by=points - 1)
            coordinates = arrays.unravelled(code, index, dict(enumerate(grid)))
            place = (first, past) if is_whole else (index, 0)
            self.points.append(Point(*place, is_own, [coordinates[it] for it in range(len(grid))]))
        self.speaks = code.both(code.op("eq", team, by=0), code.op("eq", rank, by=0))

        self.mail = BufferLayout([it for it in self.buffers if it.is_mailed], _COUNTER_BYTES)
        pointer = code.pointer(step.pointers["mailbox"])
        self.box = ptx.advanced(code, pointer, code.special("cluster"), self.mail.end)
        # Each thread has a count of meetings, and then a word for each body's half.
        halves = [number for number in sorted(step.live) if self.values[number].op == "half"]
        own = code.op("add", code.special("shared"), by=self.shared.end)
        counts, self._words = (
            code.map("add", own, code.op("mul", self.thread, by=n)) for n in (8, 4)
        )
        self._halves = {it: 4 * plan.threads * (2 + i) for i, it in enumerate(halves)}
        self.shared_bytes = self.shared.end + 4 * plan.threads * (2 + len(halves))
        for offset in self._halves.values():
            ptx.store(code, self._words, offset, [code.constant(0)], None)
        self.meetings = _Meetings(code, self.box, counts, plan)

    def _word(self, buffer: DoubleBuffer, half: int, index: int) -> tuple[int, int, Barriers]:
        if not buffer.is_mailed:
            return super()._word(buffer, half, index)
        start = ptx.advanced(self.code, self.box, half, self.mail.half)
        return ptx.advanced(self.code, start, index, 4), self.mail.starts[buffer], self.meetings

    def _value(self, number: int) -> int:
        code = self.code
        if self.values[number].op == "loop":
            self.meetings.finish_writes()
        if number not in self._halves:
            return super()._value(number)
        half = code.op("xor", ptx.load_value(code, self._words, self._halves[number], INT32), by=1)
        ptx.store(code, self._words, self._halves[number], [half], None)
        return half

    def _vote(self, flags: Sequence[int]) -> int:
        return ptx.vote(self.code, flags[0], Scope.BLOCK)

    def _body(
        self,
        loop: ScalarLoop,
        carries: Sequence[int],
        stores: Sequence[Store] = (),
        skipped: Container[int] = (),
    ) -> list[int]:
        """Ends a `while_loop` once a wait has given up, since its data may then be nonsense."""
        if not loop.is_open:
            return super()._body(loop, carries, stores, skipped)
        mark = ptx.peek(self.code, self.box, 4, self.is_first)
        flag, *others = super()._body(loop, carries, stores, skipped)
        is_sound = self.code.both(self.is_first, self.code.op("lt", mark, by=ptx.GIVEN_UP >> 32))
        return [self.code.both(flag, is_sound), *others]
