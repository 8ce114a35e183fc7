"""A row program, unrolled and ordered for one arrangement of blocks and warps.

This adds one operation to the scalar program.

    store      writes adjacent values to port `detail[0]` under a mask, addressed as a load is
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pallas_ops._compiler.kernel_ir.arrays import Storage, Tables
from pallas_ops._compiler.kernel_ir.scalarise import Store
from pallas_ops._compiler.kernel_ir.scalars import BEFORE, STEP
from pallas_ops._compiler.row_ir.ir import Program
from pallas_ops._compiler.row_ir.maps import INT32
from pallas_ops._runtime.device import Device

from .arrangement import Arrangement
from .ring import WIDEST_ACCESS, Neighbours, Ring
from .scalarise import TileScalariser
from .schedule import Compute, Schedule


class TileStep:
    def __init__(
        self,
        program: Program,
        arrangement: Arrangement,
        stored: Sequence[Storage],
        device: Device,
    ) -> None:
        self.program, self._stored = program, stored
        strides = [storage.strides for storage in stored]
        scalariser = TileScalariser(program, arrangement, strides, device)
        unrolled = self.unrolled = scalariser.run()
        self.scalars, self._by_lane = unrolled.scalars, scalariser.lanes.by_lane
        self.values, loop = self.scalars.values, unrolled.loop
        self.stores = self._merged(unrolled.stores)
        self.last_stores = self._merged(unrolled.last_stores)
        self.live = unrolled.live() | {*self.stores}
        self.runs = self._runs([it for it in loop.body if it in self.live and self._is_fetched(it)])
        runs = list(dict.fromkeys(self.runs.values()))
        self.ring = Ring(runs, stored, arrangement, self._by_lane, scalariser.lanes.per_lane)
        self.live |= self.scalars.ancestors(place for place, _ in self.ring.offsets_of.values())

        def schedule(
            body: Sequence[int],
            roots: Sequence[int],
            nexts: Mapping[int, int],
            is_main: bool = False,
        ) -> Schedule:
            live = [number for number in body if number in self.live]
            return Schedule(self.scalars, live, roots, arrangement, nexts, is_main)

        before = [each for each in self.scalars.blocks[BEFORE] if each in self.live]
        self.before = schedule(before, before, {})
        nexts = dict(zip(loop.carries, loop.nexts, strict=True))
        self.main = schedule([*loop.body, *self.stores], [*loop.nexts, *self.stores], nexts, True)
        self.inner: dict[int, Schedule] = {}
        for number in sorted(self.live):
            if (value := self.values[number]).op in ("loop", "branch"):
                carries, body, after, *_ = value.detail
                self.live.update(carries)
                nexts = dict(zip(carries, after if value.op == "loop" else carries, strict=True))
                self.inner[number] = schedule(body, after, nexts)
        computed = (each for each in self.main.actions if isinstance(each, Compute))
        # Whether the ring is read for a turn's own step, for the next, or for both.
        self.steps_read = sorted({it.is_ahead for it in computed if it.scalar in self.runs})
        live = [self.values[number] for number in sorted(self.live)]
        tables = [value.detail for value in live if value.op == "table"]
        self.tables = Tables([*tables, *(part.table for part in self.ring.parts.values())])
        self.weights = list(dict.fromkeys(it.detail.weights for it in live if it.op == "multiply"))

    @property
    def schedules(self) -> list[Schedule]:
        return [self.before, self.main, *self.inner.values()]

    def _is_fetched(self, number: int) -> bool:
        """Whether a scalar loads an x at an address known beforehand, so it can be prefetched."""
        value = self.values[number]
        is_stream = value.op == "load" and self._stored[value.detail[0]].is_stream
        return is_stream and value.args[0] in self._by_lane

    def _runs(self, loads: Sequence[int]) -> dict[int, Neighbours]:
        groups: dict[tuple[int, int], dict[int, int]] = {}
        for number in loads:
            (port, offset), (lane_offset,) = self.values[number].detail, self.values[number].args
            groups.setdefault((port, lane_offset), {})[offset] = number
        return {
            number: Neighbours(port, offset, lane_offset, len(numbers))
            for (port, lane_offset), by_offset in groups.items()
            for offset, numbers in self._neighbours(port, lane_offset, by_offset)
            for number in numbers
        }

    def _merged(self, stores: Sequence[Store]) -> list[int]:
        groups: dict[tuple[int, int, int], dict[int, int]] = {}
        for result, offset, lane_offset, value, mask in stores:
            port = len(self.program.inputs) + result
            groups.setdefault((port, lane_offset, mask), {})[offset] = value
        return [
            self.scalars.add("store", (lane_offset, mask, *values), INT32, (port, offset), STEP)
            for (port, lane_offset, mask), by_offset in groups.items()
            for offset, values in self._neighbours(port, lane_offset, by_offset)
        ]

    def _neighbours(
        self, port: int, lane_offset: int, by_offset: Mapping[int, int]
    ) -> Iterator[tuple[int, list[int]]]:
        """Groups adjacent offsets into runs that one aligned vector access can move."""
        storage = self._stored[port]
        alignment = math.gcd(int(np.gcd.reduce(self._by_lane[lane_offset])), storage.row_alignment)
        widest = min(WIDEST_ACCESS // storage.itemsize, 4) if storage.itemsize in (2, 4) else 1
        end = 0
        for offset in sorted(by_offset):
            if offset >= end:
                count = math.gcd(widest, alignment, offset)
                while not all(offset + i in by_offset for i in range(count)):
                    count //= 2
                end = offset + count
                yield offset, [by_offset[offset + i] for i in range(count)]
