"""How a tile's work is shared out.

Tensor cores take features as the M of their instruction and rows as its N, so a tile needs only 8
rows. Their layout gives a warp 8 lanes, each of four threads that hold two of those rows apiece.
"""

from typing import NamedTuple

import numpy as np

from .._core.device import WARP

LANES_IN_WARP, BAND_ROWS = 8, 8


class Arrangement(NamedTuple):
    blocks: int  # in the cluster
    warps: int  # in a block
    bands: int = 1  # of 8 rows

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
    def rows(self) -> int:
        return self.bands * BAND_ROWS

    @property
    def block_of_lane(self) -> np.ndarray:
        return np.arange(self.lanes) // self.block_lanes
