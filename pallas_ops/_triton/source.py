"""Writes a scalar program as a Triton kernel, in which every tensor has one element a thread."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .._core.compat import PLAIN_KERNEL
from .._rows.ir import Program
from .._rows.lanes import WARP
from .._rows.maps import BOOL
from .._rows.scalarise import Store, Threads
from .._rows.scalars import BEFORE, ScalarLoop
from .barriers import Barriers
from .expressions import assembly, expression


@dataclass(frozen=True)
class Schedule:
    length: int
    reverse: bool
    lanes: int
    threads: int  # in a block
    ahead: int  # steps whose inputs load while as many others run; 0 if registers are too few


class Source:
    def __init__(
        self, program: Program, threads: Threads, strides: Sequence[Sequence[int]]
    ) -> None:
        self.program, self.threads, self.strides = program, threads, strides
        self.ports = [*program.inputs, *program.results]
        self.values, self.depths = threads.scalars.values, threads.scalars.depths
        stored = [each for store in (*threads.stores, *threads.last_stores) for each in store[2:]]
        loop = threads.loop
        self.live = threads.scalars.needed([*loop.carries, *loop.nexts, *threads.init, *stored])
        first_stream = len(program.consts) + len(program.carries)
        self.streams = [*range(first_stream, len(program.inputs))]
        self.outputs = [*range(len(self.ports) - len(program.ys), len(self.ports))]
        loads = (each for each in loop.body if each in self.live and self.values[each].op == "load")
        # The loads whose addresses are known beforehand.
        self.fetched = [
            each
            for each in loads
            if self.values[each].detail[0] in self.streams
            and self.depths[self.values[each].args[0]] == BEFORE
        ]
        self.tables = [
            self.values[each].detail
            for each in sorted(self.live)
            if self.values[each].op == "table"
        ]

    def write(self, schedule: Schedule) -> str:
        return "\n".join(_Writer(self, schedule).lines()) + "\n"


class _Writer:
    """Scalar n is `v{n}`, and a thread's place in port n is `p{n}`."""

    def __init__(self, source: Source, schedule: Schedule) -> None:
        self.source, self.schedule, self.values = source, schedule, source.values
        self.barriers = Barriers()
        # By the scalar that they follow: their word, or the last read of their cell.
        self.publications: dict[int, list[int]] = {}
        for number in sorted(source.live):
            if (value := self.values[number]).op == "publish":
                self.publications.setdefault(max(*value.args, value.detail.after), []).append(
                    number
                )

    def lines(self) -> Iterator[str]:
        source, threads = self.source, self.source.threads
        before = [*self._places(), *self._block(threads.scalars.blocks[BEFORE])]
        before += self._barrier(self.barriers.has_writes())
        fetched = source.fetched if self.schedule.ahead else []
        ends = self._stores(threads.stores)
        step = [*self._at_time(), *self._body(threads.loop, ends, skipped=set(fetched))]
        fetch = [*self._at_time(), *(self._assignment(each) for each in fetched)]
        given = _names_set(before)
        reads = _names_read(fetch), _names_read([*step, _names(threads.loop.nexts)])
        fixed = [[name for name in given if name in read] for read in reads]
        carries, inputs = (
            [f"v{each}" for each in threads.loop.carries],
            [f"v{each}" for each in fetched],
        )

        if fetched:
            yield from _function("fetch", ["n", *fixed[0]], [*fetch, f"return {_tuple(inputs)}"])
        step.append(f"return {_names(threads.loop.nexts)}")
        yield from _function("step", ["n", *fixed[1], *carries, *inputs], step)
        kernel = [
            *before,
            f"{_tuple(carries)} = {_names(threads.init)}",
            *self._steps(fixed[0], fixed[1], carries, len(fetched)),
            *self._stores(threads.last_stores),
        ]
        pointers = [f"P{i}" for i in range(len(source.ports))]
        if source.tables:
            pointers.insert(len(source.program.inputs), "TABLES")
        yield from _function(PLAIN_KERNEL, pointers, kernel)

    def _places(self) -> Iterator[str]:
        source, lanes, threads = self.source, self.schedule.lanes, self.schedule.threads
        rows = source.program.rows
        yield f"thread = tl.arange(0, {threads})"
        yield f"lane = thread % {lanes}"
        yield f"row = tl.program_id(0) * {threads // lanes} + thread // {lanes}"
        yield f"exists = row < {math.prod(rows)}"
        # Threads past the end repeat the last row, so that no load needs a mask.
        yield f"row = tl.minimum(row, {math.prod(rows) - 1})"
        for axis, size in enumerate(rows):
            yield f"i{axis} = row // {math.prod(rows[axis + 1 :])} % {size}"
        for number, (port, strides) in enumerate(zip(source.ports, source.strides, strict=True)):
            pairs = zip(port.axes, strides, strict=True)
            offsets = [f"i{axis} * {stride}" for axis, stride in pairs if axis is not None]
            yield f"p{number} = P{number} + ({' + '.join(offsets) or 'row * 0'})"
            if number >= len(source.program.inputs):  # rows that hold the same value store it once
                firsts = [f"(i{axis} == 0)" for axis in range(len(rows)) if axis not in port.axes]
                yield f"stores{number} = {' & '.join(['exists', *firsts])}"
        if cells := len(source.threads.cells):
            cells += (lanes - cells) % WARP  # rows of one warp start in different banks
            space = f".shared .align 16 .b32 cells[{cells * threads // lanes}];"
            yield f"cells = {assembly(f'{{ {space} mov.u32 $0, cells; }}', 'thread')}"
            yield f"cells = cells + thread // {lanes} * {4 * cells}"
            yield "own_cell = cells + lane * 4"
        if 1 < lanes <= WARP:
            yield f"first_lane = thread % {WARP} - lane"

    def _steps(
        self, for_fetch: list[str], for_step: list[str], carries: list[str], inputs: int
    ) -> Iterator[str]:
        """Several steps at a time, while the inputs of the next ones load."""
        length, count = self.schedule.length, max(self.schedule.ahead, 1)

        def names(kind: str, turn: int) -> list[str]:
            return [f"{kind}{turn}_{i}" for i in range(inputs)]

        def fetch(kind: str, start: str, count: int) -> Iterator[str]:
            for turn in range(count if inputs else 0):
                args = [f"{start} + {turn}", *for_fetch]
                yield f"{_tuple(names(kind, turn))} = fetch({', '.join(args)})"

        def run(kind: str, count: int) -> Iterator[str]:
            for turn in range(count):
                args = [f"n + {turn}", *for_step, *carries, *names(kind, turn)]
                yield f"{_tuple(carries)} = step({', '.join(args)})"

        def loop(start: int, stop: int, stride: int, body: Iterable[str]) -> Iterator[str]:
            yield f"for index in tl.range({start}, {stop}, {stride}):"
            yield from _indented(["n = tl.cast(index, tl.int64)", *body])

        whole = length - length % count
        now, later = (
            [each for turn in range(count) for each in names(kind, turn)] for kind in "ab"
        )
        yield from fetch("a", "tl.full((), 0, tl.int64)", count)
        body = [
            f"coming = tl.minimum(n + {count}, {length - count})",
            *fetch("b", "coming", count),
            *run("a", count),
            *(f"{a} = {b}" for a, b in zip(now, later, strict=True)),
        ]
        yield from loop(0, whole, count, body)
        if whole < length:
            yield from loop(whole, length, 1, [*fetch("c", "n", 1), *run("c", 1)])

    def _at_time(self) -> Iterator[str]:
        yield f"t = {self.schedule.length - 1} - n" if self.schedule.reverse else "t = n"

    def _address(self, port: int, offset: int, lane_offset: int) -> str:
        terms = [f"p{port}"]
        if self.source.threads.scalars.known(lane_offset) != 0:
            terms.append(f"v{lane_offset}")
        if port in self.source.streams or port in self.source.outputs:
            terms.append(f"t * {math.prod(self.source.ports[port].shape)}")
        return " + ".join([*terms, *[str(offset)] * bool(offset)])

    def _stores(self, stores: Sequence[Store]) -> Iterator[str]:
        for result, offset, lane_offset, value, mask in stores:
            port = len(self.source.program.inputs) + result
            lanes = "" if self.source.threads.scalars.known(mask) else f" & v{mask}"
            address = self._address(port, offset, lane_offset)
            yield f"tl.store({address}, v{value}, stores{port}{lanes})"

    def _body(self, loop: ScalarLoop, ends: Iterable[str], skipped: set[int]) -> Iterator[str]:
        start = self.barriers.mark()
        yield from self._block(loop.body, skipped)
        yield from ends
        yield from self._barrier(self.barriers.may_not_repeat(start))

    def _block(self, numbers: Sequence[int], skipped: Iterable[int] = ()) -> Iterator[str]:
        for number in numbers:
            value, is_live = self.values[number], number in self.source.live
            if is_live and value.op == "loop":
                yield from self._barrier(self.barriers.has_writes())
                yield from self._inner_loop(number)
            elif is_live and value.op not in ("carried", "publish") and number not in skipped:
                if value.op == "read":
                    cells = {self.values[each].detail.cell for each in value.args[1:]}
                    yield from self._barrier(self.barriers.must_wait(cells, is_write=False))
                    self.barriers.note(cells, is_write=False)
                yield self._assignment(number)
            for write in map(self.values.__getitem__, self.publications.get(number, ())):
                cell = write.detail.cell
                yield from self._barrier(self.barriers.must_wait({cell}, is_write=True))
                self.barriers.note({cell}, is_write=True)
                yield assembly(
                    f"st.shared.b32 [$1 + {self._bytes_to(cell)}], $2;",
                    "own_cell",
                    f"v{write.args[0]}",
                )

    def _bytes_to(self, cell: int) -> int:
        return 4 * (cell - self.source.threads.cells.start)

    def _barrier(self, is_needed: bool) -> Iterator[str]:
        if is_needed:
            self.barriers.add()
            is_warp = self.schedule.lanes <= WARP
            yield assembly("bar.warp.sync -1;" if is_warp else "bar.sync 0;", "thread")

    def _inner_loop(self, number: int) -> Iterator[str]:
        loop, init = self.values[number].detail, self.values[number].args
        yield f"{_names(loop.carries)} = {_names(init)}"
        yield f"for _{number} in range({loop.length}):"
        yield from _indented(self._body(loop, (), set()))
        yield f"    {_names(loop.carries)} = {_names(loop.nexts)}"

    def _assignment(self, number: int) -> str:
        value = self.values[number]
        args = [f"v{each}" for each in value.args]
        match value.op:
            case "load":
                text = f"tl.load({self._address(*value.detail, *value.args)})"
                text += " != 0" * (value.dtype == BOOL)
            case "table":
                start = self.source.tables.index(value.detail) * self.schedule.lanes
                text = f"tl.load(TABLES + {start} + lane)"
            case "read":
                text = assembly(
                    f"ld.shared.b32 $0, [$1 + {self._bytes_to(value.detail)}];",
                    f"cells + {args[0]} * 4",
                )
            case "butterfly":
                text = assembly(f"shfl.sync.bfly.b32 $0, $1, {value.detail}, 31, -1;", *args)
            case "shuffle":
                text = assembly(
                    "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", args[0], f"first_lane + {args[1]}"
                )
            case "result":
                text = f"v{self.values[value.args[0]].detail.carries[value.detail]}"
            case _:
                text = expression(value, args, self.schedule.threads)
        return f"v{number} = {text}"


def _function(name: str, parameters: Sequence[str], body: Iterable[str]) -> list[str]:
    return ["@triton.jit", f"def {name}({', '.join(parameters)}):", *_indented(body)]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {each}" for each in lines]


def _tuple(names: Iterable[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names)})"


def _names(numbers: Iterable[int]) -> str:
    return _tuple(f"v{each}" for each in numbers)


def _names_set(lines: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(match[1] for each in lines if (match := re.match(r"(\w+) = ", each))))


def _names_read(lines: Iterable[str]) -> set[str]:
    return set(re.findall(r"\w+", " ".join(lines)))
