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
RING_CELLS = 10 * 1024
_PADDING = 32  # cells, which keep the rows of one warp in different banks


class TooManyCellsError(Exception):
    """An exchange needs more shared memory than a block has."""


class Room(NamedTuple):
    """The cells that a block may use, or each of its warps if rows are narrower."""

    most: int
    is_crowded: bool  # If so, its ring is halved.


class Publication(NamedTuple):
    """The detail of a `publish`. It writes to `cell + offset`, plus its lane or second argument."""

    cell: int
    after: int  # a scalar that it must follow, such as the last read of what the cells held, or -1
    offset: int = 0
    size: int = 1  # It stays below `cell + size`, if it has a second argument.

    def cells(self, lanes: int) -> range:
        """The first of each `lanes` cells that it may write to, by which hazards are tracked."""
        return range(self.cell, self.cell + self.size, lanes)


class Cells:
    def __init__(
        self, scalars: Scalars, lanes: int, rows_in_block: int, most: int, ring: int
    ) -> None:
        self.scalars, self.lanes = scalars, lanes
        self.below = self.above = 0  # how many are used on each side of 0
        self._most = most // rows_in_block
        self._ring = ring // rows_in_block
        self._next = 0
        self._lent: set[int] = set()
        self._ring_depth = STEP  # the depth of the block of code that owns the ring
        self.owner = object()  # stands for that block
        self._writes: dict[int, int] = {}  # by cell, the publication that it holds
        self._reads: dict[int, int] = {}  # by cell, its last read

    def publish(self, words: Sequence[int]) -> list[int]:
        """Writes words to consecutive cells, one for each word and lane. Returns the writes."""
        cells = self._allocate(words, len(words) * self.lanes)
        for cell, word in zip(cells, words, strict=True):
            place = Publication(cell, self._reads.get(cell, -1))
            self._writes[cell] = self.scalars.add("publish", (word,), INT32, place)
        return [self._writes[cell] for cell in cells]

    def scatter(
        self, words: Sequence[int], places: Sequence[tuple[int, int]], size: int
    ) -> list[int]:
        """Writes words among `size` new cells, each at a constant plus a scalar."""
        s, writes = self.scalars, []
        depth = max(s.depths[word] for word in words)
        first = next(word for word in words if s.depths[word] == depth)
        cells = self._allocate([first], size)
        read = max(self._reads.get(cell, -1) for cell in cells)
        for word, (offset, own) in zip(words, places, strict=True):
            # Even a constant is written anew each time, since its cell is used for others.
            after = max(read, first, *(it for it in (word, own) if s.depths[it] == depth))
            place = Publication(cells[0], after, offset, size)
            writes.append(s.add("publish", (word, own), INT32, place, depth))
        self._writes.update(dict.fromkeys(cells, writes[0]))
        return writes

    def _allocate(self, words: Sequence[int], size: int) -> range:
        s = self.scalars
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
        return range(first, first + size, self.lanes)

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

    def read_matrices(self, address: int, first: int, writes: Sequence[int]) -> int:
        """Reads what `scatter` wrote. No two reads are merged, since that would hold registers."""
        s = self.scalars
        detail, depth = (first, len(s.values)), len(s.blocks) - 1
        number = s.add("matrices", (address, *writes), INT32, detail, depth)
        self._reads.update(dict.fromkeys(s.values[writes[0]].detail.cells(self.lanes), number))
        return number

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Lends the ring to a branch or an inner loop."""
        depth, reads, writes, owner = self._ring_depth, self._reads, dict(self._writes), self.owner
        if len(self.scalars.blocks) - 1 > depth + 1:  # The loop around it has no use of the ring.
            yield
            return
        self._ring_depth, self._reads, self.owner = depth + 1, {}, object()
        yield
        self._lent = {*self._reads, *(cell for cell, _ in self._writes.items() - writes.items())}
        self._ring_depth, self._reads, self.owner = depth, reads, owner

    def free_after(self, borrower: int) -> None:
        """Keeps later words out of the cells that the last borrower used, until it has ended."""
        self._reads.update(dict.fromkeys(self._lent, borrower))
        self._lent = set()
