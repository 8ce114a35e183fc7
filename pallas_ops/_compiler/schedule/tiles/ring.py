"""The ring buffer in shared memory that holds the next few steps' inputs, one in each stage.

A block's threads copy its part of each row cooperatively, in whole cache lines. If each loaded only
its own elements, the short accesses would occupy the memory pipeline for a quarter of a step.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.kernel_ir.arrays import Storage

from .arrangement import Arrangement

WIDEST_ACCESS = 16  # bytes


class Neighbours(NamedTuple):
    """Neighbouring elements that a lane loads at once."""

    port: int
    offset: int
    lane_offset: int  # a scalar
    size: int  # in elements


class Part(NamedTuple):
    """What a block needs of one row of an x."""

    port: int
    unit: int  # bytes in each copy
    units: np.ndarray  # by block, which of the row's units it copies
    pitch: int  # bytes from one row to the next. An odd multiple of 16 keeps them in other banks
    start: int  # in a stage, for each row of the tile

    @property
    def table(self) -> tuple[int, ...]:
        return tuple(self.units.ravel().tolist())


class Ring:
    def __init__(
        self,
        runs: Sequence[Neighbours],
        stored: Sequence[Storage],
        arrangement: Arrangement,
        by_lane: dict[int, np.ndarray],
        per_lane: Callable[[np.ndarray], int],
    ) -> None:
        self.parts: dict[int, Part] = {}
        # Each run's offset in a row's part, as a scalar for each lane and a constant.
        self.offsets_of: dict[Neighbours, tuple[int, int]] = {}
        self.row_bytes = 0
        for port in dict.fromkeys(run.port for run in runs):
            storage, own = stored[port], [run for run in runs if run.port == port]
            unit = math.gcd(WIDEST_ACCESS, storage.row_alignment * storage.itemsize)
            elements = [
                np.broadcast_to(by_lane[it.lane_offset] + it.offset, arrangement.lanes)
                for it in own
            ]
            offsets = (
                np.stack(elements).reshape(len(own), arrangement.blocks, -1) * storage.itemsize
            )
            needed = [np.unique(each // unit) for each in offsets.swapaxes(0, 1)]
            count = max(map(len, needed))
            units = np.stack([np.pad(each, (0, count - len(each)), "edge") for each in needed])
            pitch = -(-count * unit // WIDEST_ACCESS) * WIDEST_ACCESS | WIDEST_ACCESS
            self.parts[port] = Part(port, unit, units, pitch, self.row_bytes)
            self.row_bytes += pitch
            for run, by_block in zip(own, offsets, strict=True):
                found = [
                    np.searchsorted(*pair) for pair in zip(needed, by_block // unit, strict=True)
                ]
                own_offsets = (np.stack(found) * unit + by_block % unit).ravel()
                self.offsets_of[run] = (
                    per_lane(own_offsets - own_offsets.min()),
                    int(own_offsets.min()),
                )
