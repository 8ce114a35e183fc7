"""The buffers of shared memory through which a tile's lanes exchange values.

A buffer has a position for each element, and holds the 8 rows of a band. Most buffers keep a
position's rows together. But `ldmatrix` cannot transpose 32-bit words, so a product's float32
vectors are stored "by rows", with 16 bytes of one row side by side. That format also lets a lane
write several elements at once.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.row_ir.maps import FLOAT32, INT32

from .arrangement import BAND_ROWS

NOBODY, EVERYBODY = -1, -2  # special values for the block that a lane writes to
OTHER_ROW = 192  # in a buffer by rows, the bits in which a thread's two addresses differ


class Format(NamedTuple):
    dtype: np.dtype
    run: int = 1  # neighbouring positions that a lane writes at once

    @property
    def is_by_rows(self) -> bool:
        return self.dtype == FLOAT32 or self.run > 1

    @property
    def position_bytes(self) -> int:
        return BAND_ROWS * self.dtype.itemsize

    @property
    def thread_bytes(self) -> int:
        """The stride in bytes between the four threads of a lane."""
        return 16 if self.is_by_rows else 2 * self.dtype.itemsize

    def offsets(self, positions: np.ndarray) -> np.ndarray:
        """The byte offsets of positions in a lane's first row, free of bank conflicts."""
        if not self.is_by_rows:
            return positions * self.position_bytes
        lines, within = np.divmod(positions * self.dtype.itemsize, 16)
        return lines // 2 * 256 + lines % 2 * 64 + within


WORDS = Format(INT32)  # the format of words that are read one at a time


class Write(NamedTuple):
    """One store to a buffer. Its values, `lane_offset`, `mask` and `block` are scalars."""

    offset: int
    values: tuple[int, ...]
    lane_offset: int
    mask: int  # whether the lane stores it: in its own block, or in the mailbox if it has one
    is_sent: bool  # whether it goes to another block. All lanes send, as a mask would cost a branch
    block: int | None  # the block that it is sent to, or None for all others

    @property
    def scalars(self) -> list[int]:
        return [
            *self.values,
            self.lane_offset,
            self.mask,
            *([] if self.block is None else [self.block]),
        ]


@dataclass(frozen=True, eq=False)
class Buffer:
    """The detail of a `publish`."""

    format: Format
    size: int  # bytes for each band
    writes: tuple[Write, ...]
    traffic: np.ndarray  # the bytes of a band that each warp of the tile sends to each block
    # If set, only the distinct rows are sent, and twin threads send them to different blocks.
    is_folded: bool = False
    copies: int = 1  # in a mailbox: one for all blocks, or one for each

    @property
    def is_remote(self) -> bool:
        return bool(self.traffic.any())
