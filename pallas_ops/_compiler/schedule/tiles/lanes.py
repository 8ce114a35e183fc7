"""Exchanges elements among a tile's lanes, within a warp, a block or the tile.

This adds two operations to the scalar program.

    publish    fills a `Buffer`
    read       the word of a buffer at `detail` plus its first argument, in bytes
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.kernel_ir.lanes import (
    EVERY_LANE,
    LEAST_DEALT,
    NOWHERE,
    Codes,
    Lanes,
    Team,
    distinct,
    filled,
    in_lanes,
    lanes_of,
    owners_of,
    uniform,
)
from pallas_ops._compiler.kernel_ir.scalars import STEP, Scalars
from pallas_ops._compiler.row_ir.maps import INT32, identity
from pallas_ops._runtime.sizes import round_up

from .arrangement import BAND_ROWS, LANES_IN_WARP, Arrangement
from .buffers import EVERYBODY, NOBODY, WORDS, Buffer, Format, Write
from .places import dealt, gathered, occurrences

MOST_UNIFORM = 16  # elements that every lane may keep, once it has them all
_ALIGNMENT = 256  # bytes, after which the layout of a buffer repeats


class TooManyBuffersError(Exception):
    """A step's exchanges need far more shared memory than a block has."""


class Delivery(NamedTuple):
    scalars: tuple[int, ...]  # for neighbouring positions
    positions: np.ndarray  # by lane, the first scalar's position in the buffer
    blocks: np.ndarray  # by lane, the destination block, or NOBODY or EVERYBODY


class TileLanes(Lanes):
    def __init__(
        self,
        arrangement: Arrangement,
        most_bytes: int,
        scalars: Scalars,
        team: Team,
        load: Callable[[int, np.ndarray], int],
    ) -> None:
        super().__init__(scalars, team, load)
        self.arrangement, self.numbers = arrangement, np.arange(self.count)
        self.blocks = arrangement.block_of_lane
        self._alike_in_warp: set[int] = set()
        self._published: dict[tuple, int] = {}
        self._free_bytes, self._is_remote = most_bytes, False

    def as_held(self, codes: Codes) -> np.ndarray:
        """The layout for an array in which the fewest of its elements change lanes."""
        codes = codes.ravel()
        lanes, owners = lanes_of(codes), owners_of(codes)
        is_held, parts = lanes < EVERY_LANE, []
        if len(held := np.flatnonzero(is_held)):
            keys = np.stack([occurrences(codes[held]), owners[held]])
            parts.append((held, gathered(keys, lanes[held], self.count)))
        if len(others := np.flatnonzero(~is_held)):
            parts.append((others, dealt(len(others), self.arrangement)))
        return np.concatenate([np.where(at < 0, NOWHERE, which[at]) for which, at in parts])

    def split(self, offsets: np.ndarray) -> tuple[int, int]:
        """Splits byte offsets into an aligned constant and a per-lane scalar."""
        first = int(offsets.min()) // _ALIGNMENT * _ALIGNMENT
        return first, self.per_lane(offsets - first)

    def publish(self, deliveries: Sequence[Delivery], size: int) -> int:
        """Fills a buffer of `size` positions. A position that gets no delivery holds 0."""
        key = (
            size,
            *((it.scalars, it.positions.tobytes(), it.blocks.tobytes()) for it in deliveries),
        )
        if key not in self._published:
            first = deliveries[0].scalars
            form = Format(self.scalars.dtype(first[0]), len(first))
            is_mailed = self.arrangement.is_spread and any(map(self._leaves, deliveries))
            buffer = (self._mailed if is_mailed else self._direct)(deliveries, size, form)
            args = [each for write in buffer.writes for each in write.scalars]
            self._published[key] = self.scalars.add("publish", args, INT32, buffer)
            if self.scalars.depths[self._published[key]] == STEP:
                self._reserve(buffer.size * (1 if is_mailed else 2), buffer.is_remote)
        return self._published[key]

    def _reserve(self, size: int, is_remote: bool) -> None:
        """Counts a buffer's bytes. Once any buffer is remote, no two can share their memory."""
        self._free_bytes -= size
        self._is_remote |= is_remote
        if self._is_remote and self._free_bytes < 0:
            raise TooManyBuffersError

    def _leaves(self, delivery: Delivery) -> bool:
        """Whether any part of a delivery goes to another block."""
        is_away = (delivery.blocks != NOBODY) & (delivery.blocks != self.blocks)
        return self.arrangement.blocks > 1 and bool(is_away.any())

    def _direct(self, deliveries: Sequence[Delivery], size: int, form: Format) -> Buffer:
        writes, sent = [], np.zeros((self.count, self.arrangement.blocks), int)
        is_folded = form.is_by_rows and self.arrangement.period < BAND_ROWS
        is_folded = is_folded and any(EVERYBODY in each.blocks for each in deliveries)
        for delivery in [*deliveries, *self._zeros(deliveries, size, form)]:
            if is_sent := self._leaves(delivery):
                delivery, size = self._for_every_lane(delivery, size)
                is_for_all = EVERYBODY in delivery.blocks
                sent += (
                    (is_folded | ~self._own_block()) if is_for_all else self._receivers(delivery)
                )
            writes.append(self._write(delivery, form, is_sent))
        width = form.position_bytes
        traffic = sent.reshape(-1, LANES_IN_WARP, self.arrangement.blocks).sum(1) * form.run * width
        traffic = traffic * self.arrangement.period // BAND_ROWS if is_folded else traffic
        return Buffer(form, round_up(size * width, _ALIGNMENT), tuple(writes), traffic, is_folded)

    def _mailed(self, deliveries: Sequence[Delivery], size: int, form: Format) -> Buffer:
        """Builds a buffer in the mailbox, which starts as zeros. Each block copies all its part."""
        size, writes = round_up(size * form.position_bytes, _ALIGNMENT), []
        is_for_all = any(EVERYBODY in each.blocks for each in deliveries)
        for scalars, positions, blocks in deliveries:
            is_used = blocks != NOBODY
            assert ((blocks[is_used] == EVERYBODY) == is_for_all).all()
            offsets = form.offsets(positions) + size * np.maximum(blocks, 0)
            offset, lane_offset = self.split(filled(offsets, is_used))
            writes.append(Write(offset, scalars, lane_offset, self.per_lane(is_used), False, None))
        # A block also writes as much as it reads, unless all read the same.
        warps, blocks_in_tile = self.count // LANES_IN_WARP, self.arrangement.blocks
        traffic = np.full((warps, blocks_in_tile), size * (2 - is_for_all) / warps)
        copies = 1 if is_for_all else blocks_in_tile
        return Buffer(form, size, tuple(writes), traffic, copies=copies)

    def _own_block(self) -> np.ndarray:
        return self.blocks[:, None] == np.arange(self.arrangement.blocks)

    def _receivers(self, delivery: Delivery) -> np.ndarray:
        """Whether each lane delivers to each block, as a (lanes, blocks) mask."""
        blocks = delivery.blocks[:, None]
        return (blocks == EVERYBODY) | (blocks == np.arange(self.arrangement.blocks))

    def _for_every_lane(self, delivery: Delivery, size: int) -> tuple[Delivery, int]:
        """Makes idle lanes write past the buffer's end. Returns the delivery and the new size."""
        scalars, positions, blocks = delivery
        is_idle = blocks == NOBODY
        to = np.full(self.count, EVERYBODY) if EVERYBODY in blocks else self.blocks
        positions, blocks = positions.copy(), np.where(is_idle, to, blocks)
        positions[is_idle] = size + len(scalars) * occurrences(blocks[is_idle])
        return Delivery(scalars, positions, blocks), max(size, positions.max() + len(scalars))

    def _write(self, delivery: Delivery, form: Format, is_sent: bool) -> Write:
        scalars, positions, blocks = delivery
        offset, lane_offset = self.split(form.offsets(filled(positions, blocks != NOBODY)))
        is_directed = is_sent and EVERYBODY not in blocks
        mask = self.per_lane((blocks != NOBODY) & (not is_directed))
        block = self.per_lane(blocks) if is_directed else None
        return Write(offset, scalars, lane_offset, mask, is_sent, block)

    def _zeros(self, deliveries: Sequence[Delivery], size: int, form: Format) -> list[Delivery]:
        is_empty = np.ones((self.arrangement.blocks, size // form.run), bool)
        for delivery in deliveries:
            lanes, blocks = np.nonzero(self._receivers(delivery))
            is_empty[blocks, delivery.positions[lanes] // form.run] = False
        blocks, positions = np.nonzero(is_empty)
        if not len(blocks):
            return []
        turns, lanes = np.divmod(occurrences(blocks), self.arrangement.block_lanes)
        at = gathered(turns[None], blocks * self.arrangement.block_lanes + lanes, self.count)
        zeros = (self.scalars.constant(0, form.dtype),) * form.run
        return [
            Delivery(zeros, form.run * positions[row], np.where(row < 0, NOBODY, self.blocks))
            for row in at
        ]

    def read(self, buffer: int, positions: np.ndarray) -> int:
        offsets = WORDS.offsets(positions)
        first = int(offsets.min())
        return self.scalars.add("read", (self.per_lane(offsets - first), buffer), INT32, first)

    def _exchange(self, codes: Codes, wanted: np.ndarray) -> int:
        owners, sources = owners_of(codes), []
        for owner in distinct(owners):
            readers = wanted & (owners == owner)
            sources.append(
                (readers, self._from_lanes(owner, filled(lanes_of(codes), readers), readers))
            )
        return self.merged(sources)

    def _from_lanes(self, scalar: int, sources: np.ndarray, readers: np.ndarray) -> int:
        s, own = self.scalars, self.numbers
        if len(sources) == 1:
            sources, readers = np.repeat(sources, self.count), np.repeat(readers, self.count)
        is_alike, warps = scalar in self._alike_in_warp, own // LANES_IN_WARP
        is_in_warp = (sources // LANES_IN_WARP == warps)[readers].all()
        if (sources == own)[readers].all() or (is_alike and is_in_warp):
            return scalar
        if is_in_warp:
            source = self.per_lane(sources % LANES_IN_WARP)
            return self.by_words(scalar, lambda word: s.add("shuffle", (word, source), INT32))
        if is_alike and self.arrangement.is_spread:
            blocks = [np.where(own % LANES_IN_WARP, NOBODY, EVERYBODY)]
            positions, sources = warps, sources // LANES_IN_WARP
        elif is_alike:  # each lane serves one block, or two
            turns = range(0, self.arrangement.blocks, LANES_IN_WARP)
            served = (own % LANES_IN_WARP + first for first in turns)
            blocks = [np.where(to < self.arrangement.blocks, to, NOBODY) for to in served]
            positions, sources = warps, sources // LANES_IN_WARP
        elif (self.blocks[sources] == self.blocks)[readers].all():
            blocks, size = [self.blocks], self.arrangement.block_lanes
            positions, sources = own % size, sources % size
        else:
            blocks, positions = [np.full(self.count, EVERYBODY)], own

        def moved(word: int) -> int:
            deliveries = [Delivery((word,), positions, to) for to in blocks]
            return self.read(self.publish(deliveries, int(positions.max()) + 1), sources)

        return self.by_words(scalar, moved)

    def lookup(self, table: Codes) -> Callable[[int], int]:
        s, positions = self.scalars, self.as_held(table)
        scalars = self.fetch(table, positions)
        blocks = np.where(positions < 0, NOBODY, EVERYBODY)
        buffers = [
            self.publish(list(map(Delivery, zip(words), positions, blocks)), table.size)
            for words in zip(*map(self.words, scalars), strict=True)
        ]

        def element(index: int) -> int:
            offset = s.map("mul", index, s.constant(WORDS.position_bytes))
            words = [s.add("read", (offset, buffer), INT32, 0) for buffer in buffers]
            return self.from_words(words, s.dtype(scalars[0]))

        return element

    def reduce(self, combiner: str, terms: Codes, dtype: np.dtype) -> Codes:
        """Reduces (results, terms) to (results, fewer terms), as far as warp shuffles can.

        If the results are few, it finishes with an all-reduce, which leaves one term in every lane.
        """
        padding = int(uniform(self.scalars.constant(identity(combiner, dtype), dtype)))
        positions, groups = self.as_held(terms), dict[bytes, tuple[np.ndarray, list[int]]]()
        for scalar, at in zip(self.fetch(terms, positions, padding), positions, strict=True):
            results = np.where(at < 0, NOWHERE, at // terms.shape[1])
            if len(distinct(results[at >= 0])) == 1:
                results[:] = results.max()
            groups.setdefault(results.tobytes(), (results, []))[1].append(scalar)
        partials = [
            self._within_warps(combiner, self.combine(combiner, scalars), results)
            for results, scalars in groups.values()
        ]
        results, codes = map(np.concatenate, zip(*partials, strict=True))
        turns = occurrences(results)
        fewer = np.full((len(terms), turns.max() + 1), padding)
        fewer[results, turns] = codes
        is_each_everywhere = all((each == each[0]).all() for each, _ in groups.values())
        if len(terms) < LEAST_DEALT or (is_each_everywhere and len(terms) <= MOST_UNIFORM):
            return uniform([self._in_every_lane(combiner, row, padding) for row in fewer])[:, None]
        return fewer

    def _within_warps(
        self, combiner: str, scalar: int, results: np.ndarray
    ) -> tuple[np.ndarray, Codes]:
        """Combines the terms of neighbouring lanes by butterfly shuffles.

        `results` says which result each lane's term belongs to. Returns the same for the terms that
        remain, and their codes.
        """
        joined = 0
        for bit in 1, 2, 4:
            partners = results[self.numbers ^ bit]
            if ((results == partners) | (results < 0) | (partners < 0)).all():
                scalar = self.with_partner(combiner, scalar, scalar, bit)
                results, joined = np.maximum(results, partners), joined | bit
        if joined == LANES_IN_WARP - 1:
            self._alike_in_warp.add(scalar)
        lanes = np.flatnonzero((results >= 0) & (self.numbers & joined == 0))
        return results[lanes], in_lanes(np.array(scalar), lanes)

    def _in_every_lane(self, combiner: str, terms: Codes, padding: int) -> int:
        """All-reduces the terms. Every warp uses the same order, so all of them round alike."""
        terms = terms[terms != padding]
        if len(terms) <= LANES_IN_WARP:
            return self.combine(combiner, self.fetch(terms, np.arange(len(terms))[:, None]))
        positions = np.tile(Team(LANES_IN_WARP).deal(len(terms)), self.count // LANES_IN_WARP)
        total = self.combine(combiner, self.fetch(terms, positions, padding))
        for bit in 1, 2, 4:
            total = self.with_partner(combiner, total, total, bit)
        return total
