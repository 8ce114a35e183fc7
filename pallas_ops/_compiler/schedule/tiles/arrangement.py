"""A tile's arrangement: the blocks, warps and bands among which its work is divided.

Tensor cores take features as the M of their instruction and rows as its N, so a tile needs only 8
rows. Their layout gives a warp 8 lanes, each of four threads that hold two of those rows apiece.
"""

from typing import NamedTuple

import numpy as np

from pallas_ops._runtime.device import REGISTERS_PER_CORE, REGISTERS_PER_THREAD, WARP, Device

LANES_IN_WARP, BAND_ROWS = 8, 8
# A cluster of over two blocks stays within one group of multiprocessors. These are an H100's large
# groups. Its other multiprocessors are not counted on, since their grouping varies between chips.
_GROUPS, _H100_CORES = (18, 18, 16, 16, 16, 16, 16), 132


class Arrangement(NamedTuple):
    blocks: int  # in the tile
    warps: int  # in a block
    bands: int = 1  # of 8 rows
    is_spread: bool = False  # whether the blocks exchange through global memory, with no cluster
    period: int = BAND_ROWS  # A small batch repeats with this period to fill a band.

    @property
    def lanes(self) -> int:
        return self.blocks * self.block_lanes

    @property
    def block_lanes(self) -> int:
        return self.warps * LANES_IN_WARP

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def registers(self) -> int:
        """The most registers that each thread can have."""
        return min(REGISTERS_PER_THREAD, REGISTERS_PER_CORE // self.threads)

    @property
    def rows(self) -> int:
        return self.bands * BAND_ROWS

    @property
    def twins(self) -> int:
        """How many threads of a lane hold the same rows."""
        return BAND_ROWS // max(self.period, 2)

    @property
    def block_of_lane(self) -> np.ndarray:
        return np.arange(self.lanes) // self.block_lanes

    def tiles_at_once(self, device: Device) -> int:
        """How many such tiles the GPU runs at a time, with one block on each multiprocessor."""
        if self.is_spread or self.blocks <= 2:
            return device.cores // self.blocks
        return sum(group // self.blocks for group in _GROUPS) * device.cores // _H100_CORES
