"""Extends a team's writer to several points for each team, and to exchanges among teams."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pallas_ops._compiler.kernel_ir import arrays, ptx
from pallas_ops._compiler.kernel_ir.barriers import READ, Barriers
from pallas_ops._compiler.kernel_ir.instructions import Scope
from pallas_ops._compiler.kernel_ir.scalars import ScalarLoop
from pallas_ops._compiler.row_ir.maps import BOOL, INT32
from pallas_ops._compiler.schedule.teams.writer import Pace, Writer
from pallas_ops._runtime.sizes import round_up

from .plan import GridStep, batch_of
from .scalarise import DoubleBuffer


class Point(NamedTuple):
    """One of a team's points. Its index is `first + past`, so that points can share an address."""

    first: int
    past: int  # a number, where the others are values of the thread program
    is_own: int  # whether this team writes its results
    coordinates: Sequence[int]


class BufferLayout:
    """Lays buffers out in the two halves of a double buffer."""

    def __init__(self, buffers: Sequence[DoubleBuffer], start: int) -> None:
        ends = list(
            itertools.accumulate((round_up(4 * it.words, 128) for it in buffers), initial=0)
        )
        self.starts = {buffer: start + end for buffer, end in zip(buffers, ends, strict=False)}
        self.half, self.end = ends[-1], start + 2 * ends[-1]


class GridWriter(Writer):
    step: GridStep

    def __init__(self, step: GridStep, pace: Pace, grids_apart: int) -> None:
        """Each grid of the batch has `grids_apart` clusters."""
        super().__init__(step, pace)
        code = self.code
        grid, self.share = (
            code.op(it, code.special("cluster"), by=grids_apart) for it in ("div", "rem")
        )
        self.indices = arrays.unravelled(code, grid, batch_of(step.unjammed))
        self.thread, self.points = code.special("thread"), list[Point]()
        self.is_first = code.op("eq", self.thread, by=0)
        self.speaks = self.is_first  # whether it writes what all points share
        posts = (self.values[it] for it in sorted(step.live) if self.values[it].op == "post")
        self.buffers = list(dict.fromkeys(post.detail for post in posts))
        teams = self.row_bytes * pace.threads // step.lanes
        self.shared = BufferLayout(
            [it for it in self.buffers if not it.is_mailed], round_up(teams, 128)
        )
        self.in_block = Barriers(code, Scope.BLOCK)

    def _word(self, buffer: DoubleBuffer, half: int, index: int) -> tuple[int, int, Barriers]:
        """The address of a word of a buffer, an offset to add, and the barriers that guard it."""
        code = self.code
        start = code.map("add", code.special("shared"), code.op("mul", index, by=4))
        address = code.map("add", start, code.op("mul", half, by=self.shared.half))
        return address, self.shared.starts[buffer], self.in_block

    def _find_row(self) -> None:
        self.exists, self.piece_axis = self.code.constant(True, BOOL), None

    def _address(self, port: int, lane_offset: int) -> int:
        storage, point = self.step.stored[port], self.step.origins[port].point
        assert self.step.unjammed.points
        if point is None or (axis := self.step.unjammed.points.axis) not in storage.port.axes:
            return super()._address(port, lane_offset)
        first, past, *_ = self.points[point]
        address = self._address_in(self.indices | {axis: first}, port, lane_offset)
        stride = storage.stride(storage.port.axes.index(axis)) * storage.itemsize
        return self.code.op("add", address, by=past * stride)

    def _writes(self, port: int) -> int:
        storage, point = self.step.stored[port], self.step.origins[port].point
        if self.step.program.results[port - len(self.step.program.inputs)].node.op == "placed":
            assert point is not None
            return self.points[point].is_own
        is_own = self.speaks if point is None else self.points[point].is_own
        return storage.is_written_by(self.code, is_own, self.indices)

    def _loop(self, loop: ScalarLoop, init: list[int]) -> list[int]:
        self.in_block.finish_writes()
        return super()._loop(loop, init)

    def _place(self, name: Hashable, point: int = 0, axis: int = 0) -> int:
        first, past, is_own, coordinates = self.points[point]
        match name:
            case "thread":
                return self.thread
            case "rank":
                return self.code.special("rank")
            case "index":
                return self.code.op("add", first, by=past)
            case "exists":
                return is_own
        return coordinates[axis]

    def _value(self, number: int) -> int:
        code, value = self.code, self.values[number]
        if value.op == "place":
            return self._place(*value.detail[:3])
        if value.op not in ("post", "collect"):
            return super()._value(number)
        half, index, *others = (self.known[each] for each in value.args)
        address, offset, barriers = self._word(value.detail, half, index)
        if value.op == "collect":
            barriers.before({value.detail}, READ)
            return ptx.load_value(code, address, offset, INT32)
        barriers.filling(value.detail)
        ptx.store(code, address, offset, others[1:], others[0])
        return code.constant(0)
