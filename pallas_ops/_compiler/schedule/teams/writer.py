"""Writes a team's thread program, as a software pipeline.

The loop is unrolled to take several steps in a turn, while the next turn's inputs load.
"""

import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from pallas_ops._compiler.kernel_ir import arrays, ptx
from pallas_ops._compiler.kernel_ir.arrays import TIME, Storage
from pallas_ops._compiler.kernel_ir.barriers import READ, WRITE, Barriers
from pallas_ops._compiler.kernel_ir.code import Kernel
from pallas_ops._compiler.kernel_ir.instructions import Scope
from pallas_ops._compiler.kernel_ir.scalarise import Store
from pallas_ops._compiler.kernel_ir.scalars import BEFORE, Scalar, ScalarBranch, ScalarLoop
from pallas_ops._compiler.kernel_ir.writing import ThreadWriter
from pallas_ops._compiler.row_ir.ir import Program
from pallas_ops._compiler.row_ir.maps import BOOL, FLOAT32, INT32, INT64
from pallas_ops._runtime.device import WARP
from pallas_ops._runtime.sizes import ceil_div

from .plan import TeamPlan
from .windows import OPERANDS, Window, shuffled_piece, slots_of

_SHARED = frozenset({"publish", "read", "fetch", "claim"})  # accesses to memory that lanes share


class Pace(NamedTuple):
    length: int
    reverse: bool
    threads: int  # in a block
    ahead: int  # steps whose inputs load while as many others run; 0 if registers are too few
    piece_blocks: int = (
        0  # blocks that pieces of time are dealt out to, if rows take windows of steps
    )


class Turns(NamedTuple):
    """The turns that a launch takes, and then the single steps, as values of its thread program."""

    first: int
    end: int
    first_single: int
    singles_end: int


class TeamStep:
    """A row program's step, unrolled into scalars for a plan."""

    def __init__(
        self, program: Program, plan: TeamPlan, stored: Sequence[Storage], has_windows: bool = False
    ) -> None:
        self.program, self.lanes, self.stored = program, plan.lanes, stored
        scalariser, self.unrolled = plan.unrolled(program, stored)
        self.gaps = scalariser.gaps
        self.cells = range(-scalariser.lanes.cells.below, scalariser.lanes.cells.above)
        self.values, depths = self.unrolled.scalars.values, self.unrolled.scalars.depths
        self.live = self.unrolled.live()
        # The loads of xs that can be prefetched, since no step computes their addresses.
        self.fetched = [
            number
            for number in self.unrolled.loop.body
            if number in self.live and (value := self.values[number]).op == "load"
            if stored[value.detail[0]].is_stream and depths[value.args[0]] == BEFORE
        ]
        live = (self.values[number] for number in sorted(self.live))
        self.tables = arrays.Tables(value.detail for value in live if value.op == "table")
        extras = [*[None] * bool(self.tables), *OPERANDS * has_windows]
        self.pointers = arrays.pointer_numbers(program, extras, updates_ys=has_windows)
        # Without votes or global arrays, a thread past the last row mirrors that row, and may vote.
        self.has_votes = bool(program.global_arrays) or any(it.op == "vote" for it in self.values)

    def inside(self, body: Sequence[int], kinds: Container[str] = ("loop", "branch")) -> list[int]:
        """The live scalars of a body, and of the nested bodies of these kinds."""
        own = [number for number in body if number in self.live]
        holders = (self.values[number] for number in own if self.values[number].op in kinds)
        return own + [it for holder in holders for it in self.inside(holder.detail.body, kinds)]


def write(step: TeamStep, pace: Pace) -> Kernel:
    writer = Writer(step, pace)
    writer.run()
    blocks = ceil_div(math.prod(writer.sizes.values()) * step.lanes, pace.threads)
    shared_bytes = writer.row_bytes * pace.threads // step.lanes
    updated = len(step.program.ys if pace.piece_blocks else step.program.updated)
    return Kernel(writer.code, blocks, 1, pace.threads, shared_bytes, updated=updated)


class Writer(ThreadWriter):
    def __init__(self, step: TeamStep, pace: Pace) -> None:
        super().__init__(step.tables)
        self.step, self.pace, self.values = step, pace, step.values
        self.scope = Scope.WARP if step.lanes <= WARP else Scope.BLOCK  # holds a whole row
        self.barriers = Barriers(self.code, self.scope)
        self.known: dict[int, int] = {}  # the code's value for each scalar
        self.results: dict[int, list[int]] = {}  # of each loop and branch
        # The time of a turn's first step, and how many steps later the current one is.
        self.time, self.later = self.code.constant(0), self.code.constant(0, INT64)
        # Publications, by the scalar that they follow: their word, or their cell's last read.
        self.publications: dict[int, list[int]] = {}
        for number in sorted(step.live):
            if (value := self.values[number]).op == "publish":
                after = max(value.args[0], value.detail.after)
                after = value.detail.after if value.args[1:] else after
                self.publications.setdefault(after, []).append(number)
        self._find_lane()
        self._find_row()

    def _find_lane(self) -> None:
        code, lanes, cells = self.code, self.step.lanes, len(self.step.cells)
        thread = code.special("thread")
        self.lane, self.team = code.op("rem", thread, by=lanes), code.op("div", thread, by=lanes)
        self.first_thread = code.map("sub", code.op("rem", thread, by=WARP), self.lane)
        # The rows of one warp start in different banks.
        self.row_bytes = 4 * (cells + (lanes - cells) % WARP) if cells else 0

    def _find_row(self) -> None:
        code, rows, lanes = self.code, self.step.program.rows, self.step.lanes
        first = code.op("mul", code.special("cluster"), by=self.pace.threads // lanes)
        row = code.map("add", first, self.team)
        self.sizes, piece_blocks = dict(enumerate(rows)), self.pace.piece_blocks
        self.piece_axis = len(rows) - 1 if piece_blocks else None
        if piece_blocks:
            slots = slots_of(rows, piece_blocks, self.pace.threads // lanes)
            self.sizes = {len(rows) - 1: slots, **dict(enumerate(rows[:-1]))}
        count = math.prod(self.sizes.values())
        self.exists = code.op("lt", row, by=count)
        # Threads past the end repeat the last row, so that no load needs a mask.
        self.indices = arrays.unravelled(code, code.op("min", row, by=count - 1), self.sizes)
        if piece_blocks:
            piece = shuffled_piece(code, self.indices[len(rows) - 1], slots, piece_blocks)
            self.exists = code.both(self.exists, code.op("lt", piece, by=rows[-1]))
            self.indices[len(rows) - 1] = code.op("min", piece, by=rows[-1] - 1)

    def run(self) -> None:
        code, unrolled, (length, _, _, ahead, piece_blocks) = (
            self.code,
            self.step.unrolled,
            self.pace,
        )
        shared = code.special("shared")
        self.cells = code.map("add", shared, code.op("mul", self.team, by=self.row_bytes))
        self._block(unrolled.scalars.blocks[BEFORE])
        self.barriers.finish_writes()
        fetched, count = self.step.fetched if ahead else [], max(ahead, 1)
        init, exists = [self.known[each] for each in unrolled.init], self.exists

        def fetch(first: int, later: int) -> list[int]:
            self._set_time(first, later)
            return list(map(self._load_word, fetched))

        def advance(first: int, later: int, *values: int) -> list[int]:
            self._set_time(first, later)
            for scalar, word in zip(fetched, values[len(init) :], strict=False):
                self.known[scalar] = ptx.from_word(code, word, self.values[scalar].dtype)
            self.exists = values[-1] if piece_blocks else exists
            return self._body(unrolled.loop, values[: len(init)], unrolled.stores, set(fetched))

        fetching = code.body([INT32, INT64], fetch)
        dtypes = [*map(code.dtype, [*init, *fetching.results]), *[BOOL] * bool(piece_blocks)]
        stepping = code.body([INT32, INT64, *dtypes], advance)
        self.exists = exists
        window = self._window(length // count) if piece_blocks else None

        def inputs(first: int, count: int) -> list[int]:
            laters = [code.constant(i, INT64) for i in range(count if fetched else 0)]
            return [word for later in laters for word in code.call(fetching, first, later)]

        def steps(
            first: int, count: int, start: Sequence[int], words: Sequence[int], *flags: int
        ) -> list[int]:
            """In a window, two flags say whether the steps count, and whether they store ys."""
            carries = list(start)
            for i in range(count):
                own = [*words[i * len(fetched) : (i + 1) * len(fetched)], *flags[1:]]
                carries = code.call(stepping, first, code.constant(i, INT64), *carries, *own)
            pairs = zip(carries, start, strict=True)
            return [code.map("select", flags[0], *pair) for pair in pairs] if flags else carries

        def first_step(turn: int) -> list[int]:
            """The number of a turn's first step, followed by its window's flags."""
            turn, *flags = window.locate(turn) if window else [turn]
            return [code.op("mul", turn, by=count), *flags]

        def several(turn: int, *values: int) -> list[int]:
            first, *flags = first_step(turn)
            # Copying the inputs aside lets the next loads reuse their registers. Otherwise ptxas
            # loads into others and copies from those in mid-turn, which stalls on memory.
            words = [ptx.copied(code, each) for each in values[len(init) :]]
            coming = inputs(
                code.op("min", code.op("add", first, by=count), by=length - count), count
            )
            return [*steps(first, count, values[: len(init)], words, *flags), *coming]

        def odd_step(number: int, *values: int) -> list[int]:
            flags = [window.is_last] * 2 if window else []
            return steps(number, 1, values, inputs(number, 1), *flags)

        start, turns, whole, end = self._turns(count)
        first_turn = (
            start if code.known(start) == 0 else code.op("min", start, by=length // count - 1)
        )
        first_inputs = inputs(first_step(first_turn)[0], count)
        last = code.loop(start, window.turns if window else turns, [*init, *first_inputs], several)
        last = last[: len(init)]
        if length % count:
            end = window.in_the_last_block(end, whole) if window else end
            last = code.loop(whole, end, last, odd_step)
        self.known.update(zip(unrolled.loop.carries, last, strict=True))
        self._stores(unrolled.last_stores)

    def _turns(self, count: int) -> Turns:
        length = self.pace.length
        return Turns(
            *map(self.code.constant, (0, length // count, length - length % count, length))
        )

    def _window(self, all_turns: int) -> Window:
        pointers = (self.code.pointer(self.step.pointers[each]) for each in OPERANDS)
        operands = [ptx.load_value(self.code, each, 0, INT32) for each in pointers]
        piece = self.indices[len(self.step.program.rows) - 1]
        return Window(self.code, self.exists, piece, all_turns, operands)

    def _set_time(self, first: int, later: int) -> None:
        last = self.code.constant(self.pace.length - 1)
        self.time = self.code.map("sub", last, first) if self.pace.reverse else first
        self.later = later

    def _address(self, port: int, lane_offset: int) -> int:
        return self._address_in(self.indices, port, lane_offset)

    def _address_in(self, indices: Mapping[int, int], port: int, lane_offset: int) -> int:
        code, storage = self.code, self.step.stored[port]
        row = storage.row_address(code, code.pointer(self.step.pointers[port]), indices)
        own = ptx.advanced(code, row, self.known[lane_offset], storage.itemsize)
        if not storage.is_stream:
            return own
        # The addresses of a turn's steps differ by a constant, which becomes an immediate offset.
        stride = storage.stride(TIME) * storage.itemsize * (-1 if self.pace.reverse else 1)
        past = code.op("mul", self.later, by=stride)
        return code.map("add", storage.at_time(code, own, self.time), past)

    def _load_word(self, number: int) -> int:
        value = self.values[number]
        port, offset = value.detail
        address = self._address(port, *value.args)
        return ptx.load_word(self.code, address, offset * value.dtype.itemsize, value.dtype)

    def _writes(self, port: int) -> int:
        """Whether this row stores a result. Pieces of time each store their own steps."""
        storage = self.step.stored[port]
        apart = self.piece_axis if storage.is_stream else None
        indices = {axis: index for axis, index in self.indices.items() if axis != apart}
        return storage.is_written_by(self.code, self.exists, indices)

    def _stores(self, stores: Sequence[Store]) -> None:
        shared: dict[int, list[tuple[int, int, int]]] = {}  # by mask, stores that few rows make
        for result, offset, lane_offset, value, mask in stores:
            port = len(self.step.program.inputs) + result
            storage, address = self.step.stored[port], self._address(port, lane_offset)
            is_writer = self._writes(port)
            is_own = self.code.both(is_writer, self.known[mask])
            offset *= storage.itemsize
            if is_writer == self.exists:
                ptx.store(self.code, address, offset, [self.known[value]], is_own)
            else:
                shared.setdefault(is_own, []).append((address, offset, self.known[value]))
        for mask, each in shared.items():
            ptx.store_together(self.code, each, mask)

    def _body(
        self,
        loop: ScalarLoop,
        carries: Sequence[int],
        stores: Sequence[Store] = (),
        skipped: Container[int] = (),
    ) -> list[int]:
        self.known.update(zip(loop.carries, carries, strict=True))
        with self.barriers.repeating():
            self._block(loop.body, skipped)
            self._stores(stores)
        return [self.known[each] for each in loop.nexts]

    def _block(self, numbers: Sequence[int], skipped: Container[int] = ()) -> None:
        for number in numbers:
            is_given = self.values[number].op in ("carried", "publish") or number in skipped
            if number in self.step.live and not is_given:
                self.known[number] = self._value(number)
            for write in map(self.values.__getitem__, self.publications.get(number, ())):
                place, (word, *own) = write.detail, (self.known[each] for each in write.args)
                self.barriers.before(set(place.cells(self.step.lanes)), WRITE)
                address = self._cell(own[0] if own else self.lane, place.cell + place.offset)
                ptx.store(self.code, *address, [word], None)

    def _cell(self, index: int, first: int) -> tuple[int, int]:
        address = self.code.map("add", self.cells, self.code.op("mul", index, by=4))
        return address, 4 * (first - self.step.cells.start)

    def _loop(self, loop: ScalarLoop, init: list[int]) -> list[int]:
        self.barriers.finish_writes()
        start, stop = self.code.constant(0), self.code.constant(loop.length)
        return self._counted(start, stop, init, lambda _, values: self._body(loop, values))

    def _open_loop(self, loop: ScalarLoop, init: list[int]) -> list[int]:
        exchanges = self.step.cells or (self.step.program.global_arrays and self.step.lanes > 1)
        self.barriers.place(bool(exchanges))  # With no turns, the body's barriers would never run.
        return self._while_any(init, functools.partial(self._body, loop))

    def _branch(self, branch: ScalarBranch, flag: int, *operands: int) -> list[int]:
        """Writes a branch. It may be skipped, so barriers of its own enclose its accesses."""

        def taken(values: list[int]) -> list[int]:
            self.known.update(zip(branch.carries, values, strict=True))
            used = (self.values[it].op for it in self.step.inside(branch.body))
            # A block's vote is a barrier already, and a warp's is not.
            self.barriers.place(1 < self.step.lanes <= WARP and not _SHARED.isdisjoint(used))
            self._block(branch.body)
            self.barriers.finish_accesses()
            return [self.known[each] for each in branch.nexts]

        with self.barriers.skippable():
            return self._if_any(flag, list(operands), taken)

    def _vote(self, flags: Sequence[int]) -> int:
        flag = self.code.both(flags[0], self.exists) if self.step.has_votes else flags[0]
        return ptx.vote(self.code, flag, self.scope)

    def _table_pointer(self) -> int:
        return self.code.pointer(self.step.pointers[None])

    def _access(self, value: Scalar) -> int:
        """Writes a `fetch` or a `put`."""
        code, (port, offset) = self.code, value.detail
        address, offset = (
            self._address(port, value.args[1]),
            offset * self.step.stored[port].itemsize,
        )
        if value.op == "fetch":
            return ptx.load_if(code, address, offset, value.dtype, self.exists)
        stored, mask = (self.known[each] for each in value.args[2:])
        ptx.store(code, address, offset, [stored], code.both(self.exists, mask))
        return code.constant(0)

    def _value(self, number: int) -> int:
        code, value = self.code, self.values[number]
        args = [self.known.get(each, each) for each in value.args]  # a publication has no value
        if value.op in ("fetch", "claim") and self.step.lanes > 1:
            self._before_access(self.barriers, value)
        match value.op:
            case "load":
                return ptx.from_word(code, self._load_word(number), value.dtype)
            case "read":
                cells = {self.values[each].detail.cell for each in value.args[1:]}
                self.barriers.before(cells, READ)
                return ptx.load_value(code, *self._cell(args[0], value.detail), INT32)
            case "matrices":
                cells = set(self.values[value.args[1]].detail.cells(self.step.lanes))
                self.barriers.before(cells, READ)
                address = self._cell(args[0], value.detail[0])
                self.results[number] = ptx.load_matrices(code, *address, is_transposed=False)
                return number
            case "mma":
                self.results[number] = ptx.multiply_add(
                    code, FLOAT32, args[:4], args[4:6], args[6:]
                )
                return number
            case "fetch" | "put":
                return self._access(value)
            case "vote":
                return self._vote(args)
            case "loop":
                write = self._open_loop if value.detail.is_open else self._loop
                self.results[number] = write(value.detail, args)
                return number
            case "branch":
                self.results[number] = self._branch(value.detail, *args)
                return number
            case "result":
                return self.results[value.args[0]][value.detail]
        return self._arithmetic(value, *args)
