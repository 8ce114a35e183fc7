"""Writes a thread's accesses to its rows' arrays, directly or through the ring."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax import Array

from pallas_ops._compiler.kernel_ir import arrays, ptx
from pallas_ops._compiler.kernel_ir.arrays import Storage
from pallas_ops._compiler.kernel_ir.code import Code
from pallas_ops._compiler.row_ir.maps import BOOL, INT32, INT64
from pallas_ops._runtime.device import WARP
from pallas_ops._runtime.sizes import ceil_div, round_up

from .arrangement import BAND_ROWS
from .plan import TilePlan
from .ring import Neighbours, Part
from .rows import Tiling


class Extras(NamedTuple):
    """What a kernel takes after the program's inputs."""

    weights: list[Array]
    tables: list[Array]  # This list and those below hold at most one array.
    active_ranges: list[Array]
    mailboxes: list[Array]


class Copy(NamedTuple):
    part: Part
    to: int  # in the first stage
    source: int  # at time 0
    mask: int | None


class _Row(NamedTuple):
    indices: dict[int, int]
    exists: int
    past: int  # rows beyond those indices, so that the second of a pair shares the first's address


class Streams:
    def __init__(
        self, code: Code, plan: TilePlan, stored: Sequence[Storage], pointers: Mapping[Any, int]
    ) -> None:
        self.code, self.plan, self.stored, self.pointers = code, plan, stored, pointers
        self.tiling = Tiling.of(plan.step.program)
        self._last_axis = max(self.tiling.batch, default=None)
        tiles = ceil_div(self.tiling.rows, plan.arrangement.rows)
        model, tile = (code.op(name, code.special("cluster"), by=tiles) for name in ("div", "rem"))
        self.model = arrays.unravelled(code, model, self.tiling.models)
        pair = code.op("mul", code.op("and", code.special("thread"), by=3), by=2)
        self._pair, self._is_first_twin = pair, code.constant(True, BOOL)
        if (period := plan.arrangement.period) < BAND_ROWS:
            self._pair = code.op("rem", pair, by=period)
            self._is_first_twin = code.op("lt", pair, by=period)
        self._top = code.op("mul", tile, by=plan.arrangement.rows)
        first = code.map("add", self._top, self._pair)
        tops = range(0, plan.arrangement.rows, BAND_ROWS)
        self.rows = [self._row(code.op("add", first, by=top), i) for top in tops for i in (0, 1)]

    def _row(self, pair: int, second: int) -> _Row:
        """Locates one row of a pair. Rows past the end repeat the last, so loads need no mask."""
        code, batch, count = self.code, self.tiling.batch, self.tiling.rows
        is_paired = self._last_axis is not None and batch[self._last_axis] % 2 == 0
        number = pair if is_paired else code.op("add", pair, by=second)
        indices = arrays.unravelled(code, code.op("min", number, by=count - 1 - is_paired), batch)
        is_whole = count % self.plan.arrangement.rows == 0
        exists = code.constant(True, BOOL) if is_whole else code.op("lt", number, by=count)
        exists = code.both(exists, self._is_first_twin)
        return _Row(self.model | indices, exists, second * is_paired)

    def _address_of(self, port: int, offset: int, lane_offset: int, row: _Row) -> tuple[int, int]:
        """Returns an element's address at time 0, and a constant offset in bytes to add."""
        code, storage = self.code, self.stored[port]
        if row.past and self._last_axis in storage.port.axes:
            offset += storage.stride(storage.port.axes.index(self._last_axis))
        address = storage.row_address(code, self.pointers[port], row.indices)
        return ptx.advanced(code, address, lane_offset, storage.itemsize), offset * storage.itemsize

    def load(self, run: Neighbours, lane_offsets: Sequence[int], time: int) -> list[list[int]]:
        """Loads a run's words for each row. Rows with the same address share one load."""
        code, storage = self.code, self.stored[run.port]
        rows = zip(lane_offsets, self.rows, strict=True)
        places = [self._address_of(run.port, run.offset, *each) for each in rows]
        size, word = run.size * storage.itemsize, INT64 if storage.itemsize == 8 else INT32
        found = {
            (address, past): ptx.load(code, storage.at_time(code, address, time), past, size, word)
            for address, past in dict.fromkeys(places)
        }
        return [found[place] for place in places]

    def store(
        self,
        port: int,
        offset: int,
        lane_offsets: Sequence[int],
        masks: Sequence[int],
        rows: Sequence[Sequence[int]],
        time: int,
    ) -> None:
        code, storage = self.code, self.stored[port]
        for row, lane_offset, mask, values in zip(
            self.rows, lane_offsets, masks, rows, strict=True
        ):
            if not row.past or self._last_axis in storage.port.axes:
                address, past = self._address_of(port, offset, lane_offset, row)
                is_own = code.both(storage.is_written_by(code, row.exists, row.indices), mask)
                ptx.store(code, storage.at_time(code, address, time), past, values, is_own)

    def copies(self, tables: int, rank: int) -> list[Copy]:
        """The copies that this thread makes to fill a stage of the ring."""
        code, arrangement, found = self.code, self.plan.arrangement, []
        taken = 0  # threads, so that short parts go to different warps
        for part in self.plan.step.ring.parts.values():
            width = part.units.shape[1]
            count = width * arrangement.rows
            thread = code.op("add", code.special("thread"), by=-taken % arrangement.threads)
            thread = code.op("rem", thread, by=arrangement.threads)
            taken += round_up(count, WARP)
            for first in range(0, count, arrangement.threads):
                number = code.op("add", thread, by=first)
                mask = (
                    code.op("lt", number, by=count) if first + arrangement.threads > count else None
                )
                row, unit = (code.op(name, number, by=width) for name in ("div", "rem"))
                index = code.map("add", code.op("mul", rank, by=width), unit)
                which = self.plan.step.tables.entry(code, tables, part.table, index)
                source = ptx.advanced(code, self._row_address(part.port, row), which, part.unit)
                to = code.map("add", self._in_ring(part, row), code.op("mul", unit, by=part.unit))
                found.append(Copy(part, to, source, mask))
        return found

    def _row_address(self, port: int, row: int) -> int:
        number = self.code.op("min", self.code.map("add", self._top, row), by=self.tiling.rows - 1)
        indices = self.model | arrays.unravelled(self.code, number, self.tiling.batch)
        return self.stored[port].row_address(self.code, self.pointers[port], indices)

    def _in_ring(self, part: Part, row: int) -> int:
        code, start = self.code, self.plan.memory.ring + part.start * self.plan.arrangement.rows
        return code.map(
            "add",
            code.op("add", code.special("shared"), by=start),
            code.op("mul", row, by=part.pitch),
        )

    def start(self, copies: Sequence[Copy], stage: int, time: int) -> None:
        """Starts to copy a step's inputs to the stage at byte offset `stage` in the ring."""
        for part, to, source, mask in copies:
            source = self.stored[part.port].at_time(self.code, source, time)
            ptx.start_copy(
                self.code, self.code.map("add", to, stage), 0, source, 0, part.unit, mask
            )
        ptx.end_copies(self.code)

    def read(self, run: Neighbours, lane_offset: int, stage: int) -> list[list[int]]:
        """Like `load`, but reads from a stage of the ring."""
        code, ring, storage = self.code, self.plan.step.ring, self.stored[run.port]
        part, offset = ring.parts[run.port], ring.offsets_of[run][1]
        own = code.map("add", code.op("mul", self._pair, by=part.pitch), lane_offset)
        address = code.map("add", code.map("add", code.special("shared"), own), stage)
        offset += self.plan.memory.ring + part.start * self.plan.arrangement.rows
        size, word = run.size * storage.itemsize, INT64 if storage.itemsize == 8 else INT32
        rows = (top + i for top in range(0, self.plan.arrangement.rows, BAND_ROWS) for i in (0, 1))
        return [ptx.load(code, address, offset + row * part.pitch, size, word) for row in rows]
