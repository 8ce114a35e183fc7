"""Writes the thread program of a tile. A thread computes each scalar for every one of its rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pallas_ops._compiler.kernel_ir import arrays, ptx
from pallas_ops._compiler.kernel_ir.arrays import Storage
from pallas_ops._compiler.kernel_ir.barriers import Barriers
from pallas_ops._compiler.kernel_ir.instructions import Scope
from pallas_ops._compiler.kernel_ir.scalars import Scalar
from pallas_ops._compiler.kernel_ir.writing import ThreadWriter

from .mail import Mail
from .multiplier import Multiplier
from .plan import TilePlan
from .ring import Neighbours
from .scalarise import Multiplication
from .schedule import Compute, Expect, Preload, Schedule, Wait
from .streams import Extras, Streams
from .sync import Sync
from .weights import FRAGMENT_BYTES

type _Rows = list[Sequence[int]]  # by scalar, its value for each of a thread's rows
type _Packed = Sequence[Sequence[Sequence[int]]]  # by access and by row, its words or its value


@dataclass
class _Turn:
    """The thread program's values for one turn of a loop."""

    outer: "_Turn | None"
    schedule: Schedule
    turn: int
    time: int
    stage: int | None = None  # where in the ring its inputs are, if they are there
    known: dict[int, Sequence[int]] = field(default_factory=dict)
    results: dict[int, Sequence[Sequence[int]]] = field(default_factory=dict)
    loaded: dict[Neighbours, Sequence[Sequence[int]]] = field(default_factory=dict)  # words, by row
    late: _Packed = ()  # the previous step's values, for the late stores

    def value(self, scalar: int) -> Sequence[int]:
        return (
            self.known[scalar]
            if scalar in self.known or not self.outer
            else self.outer.value(scalar)
        )

    def turn_of(self, buffer: int) -> int:
        is_own = any(buffer in exchange.buffers for exchange in self.schedule.exchanges)
        return self.turn if is_own or not self.outer else self.outer.turn_of(buffer)


class _State(NamedTuple):
    """What one step hands to the next."""

    values: list[Sequence[int]]  # of the carries, and what is kept of the next step's head
    late: _Packed
    half: int  # used by its first exchange. Recomputing it would delay the first read
    stage: int


class Writer(ThreadWriter):
    lane_threads = 4

    def __init__(
        self,
        plan: TilePlan,
        stored: Sequence[Storage],
        length: int,
        reverse: bool,
        is_passed: Sequence[bool],
        extras: Extras,
    ) -> None:
        """`is_passed` says which of the program's inputs the kernel takes."""
        super().__init__(plan.step.tables)
        code, program = self.code, plan.step.program
        self.plan, self.step, self.length, self.reverse = plan, plan.step, length, reverse
        named = [(name, i) for name, part in extras._asdict().items() for i in range(len(part))]
        unread = {number for number, flag in enumerate(is_passed) if not flag}
        numbers = arrays.pointer_numbers(program, named, unread)
        pointers = {port: code.pointer(number) for port, number in numbers.items()}
        weights, self.tables, ranges, mailboxes = (
            [pointers[it] for it in named if it[0] == name] for name in extras._fields
        )
        self.streams = Streams(code, plan, stored, pointers)
        self.sync = (
            Mail(code, plan, mailboxes[0], plan.patience(length)) if mailboxes else Sync(code, plan)
        )
        self.multiplier = Multiplier(code, plan, self.sync, self._own_weights(weights))
        self.count, self.zero = len(self.streams.rows), code.constant(0)
        lane = code.op("div", code.special("thread"), by=self.lane_threads)
        self.lane = code.map(
            "add", code.op("mul", self.sync.rank, by=plan.arrangement.block_lanes), lane
        )
        self.first_thread = self.sync.pair
        # These guard the global arrays, which all blocks of the tile share.
        self.in_tile = Barriers(code, Scope.CLUSTER if plan.arrangement.blocks > 1 else Scope.BLOCK)
        self.first, self.end, self.skips = self.zero, code.constant(length), bool(ranges)
        if ranges:
            own = ptx.advanced(code, ranges[0], code.special("cluster"), 8)
            self.first, self.end = ptx.load(code, own, 0, 8)
        self.before = _Turn(None, self.step.before, self.zero, self.zero)
        # Each open loop's turns since the kernel began. Their parity selects its buffers' halves.
        self.counters = {it: self.zero for it in self.step.inner if self._is_open(it)}

    def _is_open(self, loop: int) -> bool:
        """Whether an inner body runs as often as the data say: a `while_loop`'s or a branch's."""
        return self.step.values[loop].op == "branch" or self.step.values[loop].detail.is_open

    def _own_weights(self, pointers: Sequence[int]) -> list[int]:
        ports = {port.node: port for port in self.step.program.consts}
        (blocks, warps, *_), models, found = self.plan.arrangement, self.streams.tiling.models, []
        for weights, address in zip(self.step.weights, pointers, strict=True):
            size = blocks * warps * weights.fragments * FRAGMENT_BYTES
            for axis in reversed([it for it in models if it in ports[weights.const].axes]):
                address = ptx.advanced(self.code, address, self.streams.model[axis], size)
                size *= models[axis]
            found.append(address)
        return found

    def run(self) -> None:
        code, main, loop = self.code, self.step.main, self.step.unrolled.loop
        self._fill_ring()
        self._follow(self.before)
        if self.plan.memory.stages:
            self._await_inputs()
            self.sync.barriers.finish_writes()
        start = _Turn(
            self.before, main, self.zero, self._time(self.zero), self._stage(self.zero, 0)
        )
        init = map(self.before.value, self.step.unrolled.init)
        start.known.update(zip(loop.carries, init, strict=True))
        for scalar in main.head:
            self._compute(start, scalar)
        self.in_tile.finish_accesses()
        values = list(map(start.value, [*loop.carries, *main.kept]))
        steps = code.map("sub", self.end, self.first)
        state = _State(values, self._packed(main.late_stores), self.zero, self.zero)
        state = self._counted(self.zero, steps, state, self._step)

        if main.head and main.exchanges[0].is_remote:  # Drain the last turn's look-ahead exchange.
            self.sync.expect(main.exchanges[0], steps)
            self.sync.wait(main.exchanges[0], steps)
        end = self._resumed(steps, self.zero, state)
        self._store_late(end)
        for store in self.step.last_stores:
            self._compute(end, store)
        if self.skips:
            code.loop(self.zero, code.map("sub", code.constant(self.length), steps), [], self._skip)
        if self.plan.memory.stages:
            ptx.await_copies(code, 0)
        self.sync.close()

    @property
    def _distance(self) -> int:
        """The prefetch distance: steps from a turn's own to the one whose inputs it copies."""
        return self.plan.memory.stages + self.step.steps_read[0] - 2

    def _fill_ring(self) -> None:
        if self.plan.memory.stages:
            self.copies = self.streams.copies(self.tables[0], self.sync.rank)
            for number in range(self._distance):
                self._start_copies(self.zero, self.zero, number)

    def _start_copies(self, number: int, stage: int, later: int) -> None:
        to = self._stage(stage, later)
        assert to is not None
        self.streams.start(self.copies, to, self._time(self.code.op("add", number, by=later)))

    def _await_inputs(self) -> None:
        """Awaits the next turn's inputs. A barrier must follow, as other threads copied them."""
        ptx.await_copies(self.code, self._distance - 1 - self.step.steps_read[-1])
        self.sync.barriers.filling(self.step.ring)

    def _stage(self, stage: int, later: int) -> int | None:
        code, stages, size = self.code, self.plan.memory.stages, self.plan.memory.stage_bytes
        if not (stages and later):
            return stage if stages else None
        stage = code.op("add", stage, by=later * size)
        return code.map(
            "select",
            code.op("lt", stage, by=stages * size),
            stage,
            code.op("sub", stage, by=stages * size),
        )

    def _resumed(self, number: int, time: int, state: _State) -> _Turn:
        main = self.step.main
        frame = _Turn(self.before, main, number, time, self._stage(state.stage, 0), late=state.late)
        frame.known.update(
            zip([*self.step.unrolled.loop.carries, *main.kept], state.values, strict=True)
        )
        if main.head:
            self.sync.known_halves[main.exchanges[0], number] = state.half
        return frame

    def _step(self, number: int, state: _State) -> _State:
        main, following = self.step.main, self.code.op("add", number, by=1)
        now = self._resumed(number, self._time(number, is_inside=True), state)
        ahead = _Turn(
            self.before, main, following, self._time(following), self._stage(state.stage, 1)
        )
        self._follow(now, ahead)
        if now.stage is not None and not main.exchanges:
            self.sync.barriers.finish_writes()
        values = [*map(now.value, self.step.unrolled.loop.nexts), *map(ahead.value, main.kept)]
        half = self.sync.half(main.exchanges[0], following) if main.head else self.zero
        return _State(
            values,
            self._packed(main.late_stores, now),
            half,
            self.zero if ahead.stage is None else ahead.stage,
        )

    def _time(self, number: int, is_inside: bool = False) -> int:
        """The time index of the step with this number, clamped to the loop unless `is_inside`."""
        code = self.code
        if self.reverse:
            time = code.map("sub", code.op("sub", self.end, by=1), number)
            return time if is_inside else code.op("max", time, by=0)
        time = code.map("add", self.first, number)
        return time if is_inside else code.op("min", time, by=self.length - 1)

    def _skip(self, number: int) -> list[int]:
        """Writes zeros for a step at which no row of the tile is active."""
        code = self.code
        later = code.map("add", number, code.map("sub", self.end, self.first))
        time = code.map("select", code.map("lt", number, self.first), number, later)
        self._store(self.step.stores, self._packed(self.step.stores), time)
        return []

    def _follow(self, now: _Turn, ahead: _Turn | None = None) -> None:
        nexts = dict(
            zip(self.step.unrolled.loop.carries, self.step.unrolled.loop.nexts, strict=True)
        )
        for action in now.schedule.actions:
            if isinstance(action, Compute) and action.is_ahead:
                assert ahead
                for arg in nexts.keys() & self.step.values[action.scalar].args:
                    ahead.known[arg] = now.value(nexts[arg])
                self._compute(ahead, action.scalar)
            elif isinstance(action, Compute):
                self._compute(now, action.scalar)
            elif isinstance(action, Expect):
                self.sync.expect(action.exchange, now.turn)
            elif isinstance(action, Wait):
                self.sync.wait(action.exchange, now.turn)
            elif isinstance(action, Preload):
                self.multiplier.preload(*self._product(now, action.product))
            elif ahead:
                if now.stage is not None:
                    self._start_copies(now.turn, now.stage, self._distance)
                    self._await_inputs()
                self._store_late(now)
        self.in_tile.finish_accesses()

    def _store_late(self, frame: _Turn) -> None:
        """Makes the previous step's late stores. The first turn's zeros are overwritten next."""
        time = self._time(self.code.op("max", self.code.op("sub", frame.turn, by=1), by=0))
        self._store(self.step.main.late_stores, frame.late, time)

    def _store(self, stores: Sequence[int], packed: _Packed, time: int) -> None:
        for number, values in zip(stores, packed, strict=True):
            store = self.step.values[number]
            places, masks = map(self.before.value, store.args[:2])
            port, offset = store.detail
            self.streams.store(port, offset, places, masks, values, time)

    def _packed(self, stores: Sequence[int], frame: _Turn | None = None) -> _Packed:
        """The values of these stores, packed into words. With no `frame` they are zeros."""

        def value(scalar: int) -> Sequence[int]:
            zero = self.code.constant(0, self.step.scalars.dtype(scalar))
            return frame.value(scalar) if frame else [zero] * self.count

        found = (zip(*map(value, self.step.values[it].args[2:]), strict=True) for it in stores)
        return [
            [ptx.to_words(self.code, row) if len(row) > 1 else list(row) for row in rows]
            for rows in found
        ]

    def _product(self, frame: _Turn, scalar: int) -> tuple[Multiplication, int, int, list[int]]:
        (buffer, *starts), product = self.step.values[scalar].args, self.step.values[scalar].detail
        return product, buffer, frame.turn_of(buffer), [frame.value(each)[0] for each in starts]

    def _compute(self, frame: _Turn, scalar: int) -> None:
        value = self.step.values[scalar]
        if value.op in ("fetch", "claim"):
            self._before_access(self.in_tile, value)
        elif value.op in ("loop", "branch"):
            self.in_tile.finish_accesses()
        match value.op:
            case "fetch" | "put":
                frame.known[scalar] = self._access(frame, value)
            case "publish":
                self.sync.publish(scalar, frame.turn, frame.value)
            case "store":
                self._store([scalar], self._packed([scalar], frame), frame.time)
            case "multiply":
                frame.results[scalar] = self.multiplier.multiply(*self._product(frame, scalar))
            case "branch":
                frame.results[scalar] = self._branch(frame, scalar)
            case "loop":
                write = self._open_loop if self._is_open(scalar) else self._inner_loop
                frame.results[scalar] = write(frame, scalar)
            case "result":
                frame.known[scalar] = frame.results[value.args[0]][value.detail]
            case "read":
                own, buffer = value.args
                frame.known[scalar] = self.sync.read(
                    buffer, frame.turn_of(buffer), value.detail, frame.value(own)
                )
            case "load":
                frame.known[scalar] = self._load(frame, scalar)
            case _:
                rows = [
                    tuple(frame.value(arg)[row] for arg in value.args) for row in range(self.count)
                ]
                found = {args: self._arithmetic(value, *args) for args in dict.fromkeys(rows)}
                frame.known[scalar] = [found[args] for args in rows]

    def _load(self, frame: _Turn, scalar: int) -> Sequence[int]:
        value = self.step.values[scalar]
        port, offset = value.detail
        run = self.step.runs.get(scalar) or Neighbours(port, offset, value.args[0], 1)
        if run not in frame.loaded and frame.stage is not None and scalar in self.step.runs:
            (lane_offset, *_) = frame.value(self.step.ring.offsets_of[run][0])
            frame.loaded[run] = self.streams.read(run, lane_offset, frame.stage)
        elif run not in frame.loaded:
            frame.loaded[run] = self.streams.load(run, frame.value(run.lane_offset), frame.time)
        rows = (
            ptx.from_words(self.code, words, value.dtype, run.size) for words in frame.loaded[run]
        )
        return [values[offset - run.offset] for values in rows]

    def _table_pointer(self) -> int:
        return self.tables[0]

    def _access(self, frame: _Turn, value: Scalar) -> Sequence[int]:
        """Writes a `fetch` or a `put`."""
        (port, offset), (_, places, *others) = value.detail, map(frame.value, value.args)
        if value.op == "put":
            self.streams.store(port, offset, places, others[1], list(zip(others[0])), self.zero)
            return [self.zero] * self.count
        rows = self.streams.load(Neighbours(port, offset, value.args[1], 1), places, self.zero)
        return [ptx.from_word(self.code, word, value.dtype) for (word,) in rows]

    def _inner_turn(self, outer: _Turn, loop: int, total: int, values: _Rows) -> _Rows:
        carries, _, nexts, *_ = self.step.values[loop].detail
        inner = _Turn(outer, self.step.inner[loop], total, outer.time)
        inner.known.update(zip(carries, values, strict=True))
        with self.sync.barriers.skippable():
            self._follow(inner)
        return list(map(inner.value, nexts))

    def _inner_loop(self, frame: _Turn, scalar: int) -> _Rows:
        code, value = self.code, self.step.values[scalar]

        def turn(number: int, values: _Rows) -> _Rows:
            total = code.map("add", code.op("mul", frame.turn, by=value.detail.length), number)
            return self._inner_turn(frame, scalar, total, values)

        stop = code.constant(value.detail.length)
        return self._counted(self.zero, stop, list(map(frame.value, value.args)), turn)

    def _vote(self, flags: Sequence[int]) -> int:
        """Whether any row of the tile has its flag set.

        Each warp holds all rows, and computes their flags by the same instructions from the same
        words. So a vote within a warp gives one answer in the whole cluster.
        """
        code = self.code
        own = map(code.both, flags, (row.exists for row in self.streams.rows))
        flag = functools.reduce(functools.partial(code.map, "or"), own)
        return ptx.vote(code, flag, Scope.WARP, agreed=Scope.CLUSTER)

    def _counted_turn(self, frame: _Turn, scalar: int, values: _Rows) -> _Rows:
        total = self.counters[scalar]
        self.counters[scalar] = self.code.op("add", total, by=1)
        return self._inner_turn(frame, scalar, total, values)

    def _open_loop(self, frame: _Turn, scalar: int) -> _Rows:
        init = list(map(frame.value, self.step.values[scalar].args))
        return self._while_any(init, functools.partial(self._counted_turn, frame, scalar))

    def _branch(self, frame: _Turn, scalar: int) -> _Rows:
        flags, *operands = map(frame.value, self.step.values[scalar].args)
        return self._if_any(flags, operands, functools.partial(self._counted_turn, frame, scalar))
