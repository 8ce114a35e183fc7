"""Allocates a row's cells of shared memory, through which its lanes exchange words.

Short-lived words share a circular buffer, here called the ring, and are published again if they are
needed after being overwritten. A word that must outlive a step, or an inner loop's step, gets
permanent cells with negative numbers.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pallas_ops._compiler.kernel_ir.scalars import STEP, Scalars
from pallas_ops._compiler.row_ir.maps import INT32

BLOCK_CELLS = 12 * 1024  # 48 KB for a row or the rows of a warp, if blocks share multiprocessors
_RING_CELLS = 10 * 1024
_PADDING = 32  # cells, which keep the rows of one warp in different banks


class TooManyCellsError(Exception):
    """An exchange needs more shared memory than a block has."""


class Publication(NamedTuple):
    """The detail of a `publish`."""

    cell: int
    after: int  # the last read of what the cell held before, or -1


class Cells:
    def __init__(self, scalars: Scalars, lanes: int, rows_in_block: int, most: int) -> None:
        self.scalars, self.lanes = scalars, lanes
        self.below = self.above = 0  # how many are used on each side of 0
        self._most, self._ring = most // rows_in_block, _RING_CELLS // rows_in_block
        self._next = 0
        self._lent: set[int] = set()
        self._ring_depth = STEP  # the depth of the block of code that owns the ring
        self._writes: dict[int, int] = {}  # by cell, the publication that it holds
        self._reads: dict[int, int] = {}  # by cell, its last read

    def publish(self, words: Sequence[int]) -> list[int]:
        """Writes words to consecutive cells, one for each word and lane. Returns the writes."""
        s, size = self.scalars, len(words) * self.lanes
        is_brief = {len(s.blocks) - 1, *(s.depths[word] for word in words)} == {self._ring_depth}
        if is_brief and size <= self._ring:
            first = self._next if self._next + size <= self._ring else 0
            self._next = first + size
            self.above = max(self.above, self._next)
        else:
            self.below += size
            first = -self.below
        if self.below + self.above > self._most - _PADDING:
            raise TooManyCellsError
        cells = range(first, first + size, self.lanes)
        for cell, word in zip(cells, words, strict=True):
            place = Publication(cell, self._reads.get(cell, -1))
            self._writes[cell] = s.add("publish", (word,), INT32, place)
        return [self._writes[cell] for cell in cells]

    def cell_of(self, write: int) -> int:
        return self.scalars.values[write].detail.cell

    def holds(self, writes: Sequence[int]) -> bool:
        return bool(writes) and all(self._writes[self.cell_of(each)] == each for each in writes)

    def read(self, address: int, first: int, writes: Sequence[int]) -> int:
        """Reads cell `first + address`, which one of the publications in `writes` filled."""
        number = self.scalars.add("read", (address, *writes), INT32, first)
        # A read that is hoisted out of a branch ends before the branch's opening barrier.
        for cell in map(self.cell_of, writes):
            is_hoisted = self.scalars.depths[number] < self._ring_depth > STEP
            self._reads[cell] = max(self._reads.get(cell, -1), -1 if is_hoisted else number)
        return number

    @contextlib.contextmanager
    def in_branch(self) -> Iterator[None]:
        """Lends the ring to a branch, which starts and ends with a barrier."""
        depth, reads, writes = self._ring_depth, self._reads, dict(self._writes)
        if len(self.scalars.blocks) - 1 > depth + 1:  # In an inner loop, nothing uses the ring.
            yield
            return
        self._ring_depth, self._reads = depth + 1, {}
        yield
        self._lent = {*self._reads, *(cell for cell, _ in self._writes.items() - writes.items())}
        self._ring_depth, self._reads = depth, reads

    def free_after(self, branch: int) -> None:
        """Keeps later words out of the cells that the last branch used, until it has ended."""
        self._reads.update(dict.fromkeys(self._lent, branch))
        self._lent = set()
