"""Exchanges elements among a team's lanes, by warp shuffles or through shared memory.

This adds two operations to the scalar program.

    publish    writes a word to the row's shared cells, as its `Publication` says
    read       reads cell `detail` plus its first argument. The others are the writes that it awaits
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from pallas_ops._compiler.kernel_ir.lanes import (
    EVERY_LANE,
    LEAST_DEALT,
    NOWHERE,
    Codes,
    Lanes,
    Team,
    distinct,
    in_lanes,
    lanes_of,
    owners_of,
    uniform,
    word_count,
)
from pallas_ops._compiler.kernel_ir.scalars import Scalars
from pallas_ops._compiler.row_ir.ir import Shape
from pallas_ops._compiler.row_ir.maps import INT32, identity
from pallas_ops._runtime.device import WARP

from .cells import Cells, TooManyCellsError

_MOST_SHUFFLES = 4  # of one scalar. Shared memory serves more readers with fewer instructions


def dealt_axis(codes: Codes, stripe: int) -> int | None:
    """The axis along which most of an array's elements are already dealt to lanes, or None."""
    if max(codes.shape, default=0) < LEAST_DEALT:
        return None
    lanes = lanes_of(codes)
    held = np.sort(codes[lanes < EVERY_LANE])
    if 2 * (np.count_nonzero(held[1:] != held[:-1]) + bool(len(held))) <= codes.size:
        return None
    if codes.size in codes.shape:
        return codes.shape.index(codes.size)
    changes = [
        np.count_nonzero(np.diff(lanes, axis=axis)) / codes.size for axis in range(codes.ndim)
    ]
    return max(
        range(codes.ndim), key=lambda axis: (changes[axis] > 0.4 / stripe, codes.shape[axis], axis)
    )


class TeamLanes(Lanes):
    def __init__(
        self,
        scalars: Scalars,
        team: Team,
        load: Callable[[int, np.ndarray], int],
        most_cells: int,
        ring: int,
    ) -> None:
        super().__init__(scalars, team, load)
        self.cells = Cells(scalars, self.count, max(WARP // self.count, 1), most_cells, ring)
        self._published: dict[int, list[int]] = {}
        self._shuffles = Counter[int]()
        self._positions: dict[tuple[Shape, int | None], np.ndarray] = {}

    def in_branch(self) -> contextlib.AbstractContextManager[None]:
        return self.cells.lending()

    def after_branch(self, branch: int) -> None:
        self.cells.free_after(branch)

    def positions(self, shape: Shape, axis: int | None) -> np.ndarray:
        """The layout of an array that is dealt along `axis`, or replicated if that is None."""
        if (shape, axis) not in self._positions:
            self._positions[shape, axis] = self._dealt(shape, axis)
        return self._positions[shape, axis]

    def _dealt(self, shape: Shape, axis: int | None) -> np.ndarray:
        flat = np.arange(math.prod(shape))
        if axis is None:
            return flat[:, None]
        rows = np.moveaxis(flat.reshape(shape), axis, -1).reshape(-1, shape[axis])
        dealt = self.team.deal(shape[axis])
        return np.where(dealt == NOWHERE, NOWHERE, rows[:, dealt]).reshape(-1, self.count)

    def _exchange(self, codes: Codes, wanted: np.ndarray) -> int:
        s, owners, lanes = self.scalars, owners_of(codes), lanes_of(codes)
        scalars = distinct(owners)
        if len(scalars) == 1:
            if len(codes) > 1 and (lanes == np.arange(len(codes)))[wanted].all():
                return scalars[0]
            self._shuffles[scalars[0]] += 1
            if self.count <= WARP and self._shuffles[scalars[0]] <= _MOST_SHUFFLES:
                source = self.per_lane(lanes)
                return self.by_words(
                    scalars[0], lambda word: s.add("shuffle", (word, source), INT32)
                )
        writes = self._publish(scalars)
        cells = np.array([self.cells.cell_of(writes[each][0]) for each in owners.tolist()]) + lanes
        awaited, first = [write for each in scalars for write in writes[each]], int(cells.min())
        return self._read(self.per_lane(cells - first), first, awaited, s.dtype(scalars[0]))

    def _publish(self, scalars: Sequence[int]) -> dict[int, list[int]]:
        """Publishes the scalars until all are in shared memory, since one may evict another."""
        for _ in range(3):
            for each in scalars:
                if not self.cells.holds(self._published.get(each, ())):
                    self._published[each] = self.cells.publish(self.words(each))
            if all(self.cells.holds(self._published[each]) for each in scalars):
                return self._published
        raise TooManyCellsError

    def _read(self, address: int, first: int, awaited: Sequence[int], dtype: np.dtype) -> int:
        planes = range(first, first + word_count(dtype) * self.count, self.count)
        return self.from_words([self.cells.read(address, each, awaited) for each in planes], dtype)

    def lookup(self, table: Codes) -> Callable[[int], int]:
        """Puts a table in shared memory. Returns a function from an index to its element."""
        s, scalars = self.scalars, self.fetch(table, Team(self.count).deal(table.size))
        awaited = self.cells.publish([word for each in scalars for word in self.words(each)])
        first, dtype = self.cells.cell_of(awaited[0]), s.dtype(scalars[0])

        def element(index: int) -> int:
            if word_count(dtype) > 1:
                index = s.map("add", index, s.map("and", index, s.constant(-self.count)))
            return self._read(index, first, awaited, dtype)

        return element

    def reduce(self, combiner: str, codes: Codes, dtype: np.dtype) -> Codes:
        """Reduces (results, terms, n), dealt along n, to (results, warps) by butterfly shuffles."""
        s, width = self.scalars, min(self.count, WARP)
        positions = self.positions(codes.shape[1:], 1)
        padding = int(uniform(s.constant(identity(combiner, dtype), dtype)))
        parts = [self.combine(combiner, self.fetch(each, positions, padding)) for each in codes]
        # Many results use a reduce-scatter, in which each shuffle serves two. A few all-reduce.
        is_dealt = len(parts) >= LEAST_DEALT
        for bit in (1 << i for i in range(width.bit_length() - 1)):
            pairs = [parts[i : i + 2] for i in range(0, len(parts), 2)] if is_dealt else zip(parts)
            parts = [self.halved(combiner, pair[0], pair[-1], bit) for pair in pairs]
        if not is_dealt and self.count <= WARP:
            return uniform(parts)[:, None]
        scalar, lane = np.divmod(np.arange(len(codes)), width if is_dealt else 1)
        return in_lanes(np.array(parts)[scalar], lane)[:, None] + np.arange(0, self.count, WARP)
