"""Writes a tile's exchanges. `schedule.py` says why no buffer is overwritten too soon.

Blocks exchange through a cluster's distributed shared memory. The GPU schedules a cluster whole, so
no block can wait on one that is not running.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from pallas_ops._compiler.kernel_ir import ptx
from pallas_ops._compiler.kernel_ir.barriers import READ, Barriers
from pallas_ops._compiler.kernel_ir.code import Code
from pallas_ops._compiler.kernel_ir.instructions import Scope
from pallas_ops._runtime.device import WARP

from .buffers import OTHER_ROW, WORDS, Buffer, Format, Write
from .memory import BARRIER_BYTES, TOKEN_BYTES
from .plan import TilePlan
from .schedule import Exchange


class Sync:
    """Writes sends, waits and reads. `turn` counts a loop's turns since the kernel began."""

    def __init__(self, code: Code, plan: TilePlan) -> None:
        self.code, self.memory, self.values = code, plan.memory, plan.step.values
        self.arrangement, self.shared = plan.arrangement, code.special("shared")
        self.thread, self.barriers = code.special("thread"), Barriers(code, Scope.BLOCK)
        self.rank = code.special("rank") if self.arrangement.blocks > 1 else code.constant(0)
        self.is_first, self.pair = (
            code.op("eq", self.thread, by=0),
            code.op("and", self.thread, by=3),
        )
        self.exchanges = {
            buffer: exchange for exchange in self.memory.regions for buffer in exchange.buffers
        }
        self._schedules = {it: each for each in plan.step.schedules for it in each.exchanges}
        starts = [it.barriers for it in self.memory.regions.values() if it.barriers is not None]
        self.known_halves: dict[tuple[Exchange, int], int] = {}
        self.is_cluster = bool(starts)
        if self.is_cluster:
            both = [
                code.op("add", self.shared, by=it + i) for it in starts for i in (0, BARRIER_BYTES)
            ]
            ptx.open_barriers(code, both, self.is_first)

    def close(self) -> None:
        """Ends with a cluster barrier, since a block's memory must outlive sends to it."""
        if self.is_cluster:
            ptx.barrier(self.code, Scope.CLUSTER)

    def half(self, exchange: Exchange, turn: int) -> int:
        """The offset of the half of its region that an exchange uses in this turn."""
        if (exchange, turn) in self.known_halves:
            return self.known_halves[exchange, turn]
        schedule, code = self._schedules[exchange], self.code
        if self.memory.takes_turns(schedule):
            turn = turn if len(schedule.exchanges) % 2 else code.constant(0)
            turn = code.op("add", turn, by=schedule.exchanges.index(exchange))
        return code.op("mul", code.op("and", turn, by=1), by=self.memory.regions[exchange].half)

    def address(self, buffer: int, turn: int, own: int, base: int | None = None) -> tuple[int, int]:
        """Returns the address of a thread's `own` offset in a buffer, and a constant to add."""
        code, exchange = self.code, self.exchanges[buffer]
        address = code.map("add", self.shared if base is None else base, own)
        start = self.memory.regions[exchange].start + self.memory.offsets[buffer]
        return code.map("add", address, self.half(exchange, turn)), start

    def _barrier(self, exchange: Exchange, turn: int, base: int) -> int:
        code, start = self.code, self.memory.regions[exchange].barriers
        assert start is not None
        parity = code.op("mul", code.op("and", turn, by=1), by=BARRIER_BYTES)
        return code.map("add", base, code.op("add", parity, by=start))

    def publish(self, number: int, turn: int, known: Callable[[int], Sequence[int]]) -> None:
        """Fills a buffer. Sends to other blocks go first, since they take longest."""
        code, buffer, blocks = self.code, self.values[number].detail, self.arrangement.blocks
        self.barriers.filling(self.exchanges[number])
        writes = [each for each in buffer.writes if not (buffer.is_folded and each.is_sent)]
        pieces = [(write, self._pieces(buffer, write, known, self.pair)) for write in writes]
        if buffer.is_folded:
            self._send_folded(number, turn, known)
        for distance in range(1, blocks if buffer.is_remote else 1):
            peer = code.op("rem", code.op("add", self.rank, by=distance), by=blocks)
            for write, parts in pieces:
                if write.is_sent and (write.block is None or distance == 1):
                    to = peer if write.block is None else known(write.block)[0]
                    self._send(number, turn, parts, to)
        for write, parts in pieces:
            for own, offset, words in parts:
                address, start = self.address(number, turn, own)
                ptx.store(code, address, start + offset, words, known(write.mask)[0])

    def _send_folded(self, number: int, turn: int, known: Callable[[int], Sequence[int]]) -> None:
        """Sends the distinct rows to every block, this one last. Each twin serves another block."""
        code, buffer, blocks = self.code, self.values[number].detail, self.arrangement.blocks
        twins = self.arrangement.twins
        twin, pair = (code.op(name, self.pair, by=4 // twins) for name in ("div", "rem"))
        for first in range(0, blocks, twins):
            peer = code.op(
                "rem", code.op("add", code.map("add", self.rank, twin), by=first + 1), by=blocks
            )
            mask = code.op("lt", twin, by=blocks - first) if first + twins > blocks else None
            for write in (each for each in buffer.writes if each.is_sent):
                parts = self._pieces(buffer, write, known, pair)[: self.arrangement.period]
                self._send(number, turn, parts, peer, mask)

    def _send(
        self, number: int, turn: int, parts: Sequence[tuple], block: int, mask: int | None = None
    ) -> None:
        code, base = self.code, ptx.in_block(self.code, self.shared, block)
        for own, offset, words in parts:
            address, start = self.address(number, turn, own, base)
            barrier = self._barrier(self.exchanges[number], turn, base)
            ptx.send(code, address, start + offset, words, barrier, mask)

    def _pieces(
        self, buffer: Buffer, write: Write, known: Callable[[int], Sequence[int]], pair: int
    ) -> list[tuple[int, int, list[int]]]:
        """Splits a write into stores, each as (per-thread offset, common offset, words)."""
        code, rows = self.code, list(zip(*map(known, write.values), strict=True))
        own, pieces = self._own_offset(known(write.lane_offset)[0], buffer.format, pair), []
        for band, (first, second) in enumerate(itertools.batched(rows, 2)):
            offset = write.offset + band * buffer.size * buffer.copies
            if buffer.format.is_by_rows:
                pieces.append((own, offset, ptx.to_words(code, first)))
                pieces.append(
                    (code.op("xor", own, by=OTHER_ROW), offset, ptx.to_words(code, second))
                )
            else:
                pieces.append((own, offset, ptx.to_words(code, [*first, *second])))
        return pieces

    def _own_offset(self, lane_offset: int, form: Format, pair: int) -> int:
        return self.code.map("add", lane_offset, self.code.op("mul", pair, by=form.thread_bytes))

    def read(self, number: int, turn: int, offset: int, lane_offsets: Sequence[int]) -> list[int]:
        """Reads a word for each row. The words of a thread's two rows are adjacent."""
        words, size = [], self.values[number].detail.size
        for band in range(self.arrangement.bands):
            pair = lane_offsets[2 * band : 2 * band + 2]
            for i, own in enumerate(distinct := dict.fromkeys(pair)):
                address, start = self.address(number, turn, self._own_offset(own, WORDS, self.pair))
                past = start + offset + band * size + 4 * i
                words += ptx.load(self.code, address, past, 8 // len(distinct))
        return words

    def read_span(self, number: int, turn: int, own: int, offset: int) -> list[list[int]]:
        """Reads 512 bytes of vectors for each band, as operands of two matrix instructions."""
        code, buffer = self.code, self.values[number].detail
        thread = code.op("and", self.thread, by=WARP - 1)
        if not buffer.format.is_by_rows:
            line = code.op("mul", thread, by=16)
        else:  # thread 8 * i + r points to line i of row r
            line, rows = code.constant(0), self.arrangement.period - 1 if buffer.is_folded else 7
            for mask, factor in (rows & 1, OTHER_ROW), (rows & 6, 8), (8, 8), (16, 16):
                line = code.map(
                    "xor", line, code.op("mul", code.op("and", thread, by=mask), by=factor)
                )
        address, start = self.address(number, turn, code.map("add", line, own))
        return [
            ptx.load_matrices(
                code, address, start + offset + band * buffer.size, not buffer.format.is_by_rows
            )
            for band in range(self.arrangement.bands)
        ]

    def expect(self, exchange: Exchange, turn: int) -> None:
        code, (blocks, warps, bands, *_) = self.code, self.arrangement
        sizes = bands * exchange.traffic.sum(0) + exchange.has_token * TOKEN_BYTES * warps * (
            blocks - 1
        )
        size = code.constant(sizes[0])
        for block in np.flatnonzero(sizes != sizes[0]).tolist():
            size = code.map(
                "select", code.op("eq", self.rank, by=block), code.constant(sizes[block]), size
            )
        ptx.expect(code, self._barrier(exchange, turn, self.shared), size, self.is_first)
        if exchange.has_token:
            self._send_tokens(exchange, turn)

    def _send_tokens(self, exchange: Exchange, turn: int) -> None:
        """Thread i of each warp tells block i that the warp has come this far."""
        code, (blocks, warps, *_) = self.code, self.arrangement
        to, warp = (code.op(name, self.thread, by=WARP) for name in ("rem", "div"))
        mask = code.map("and", code.op("lt", to, by=blocks), code.map("ne", to, self.rank))
        base = ptx.in_block(code, self.shared, code.op("min", to, by=blocks - 1))
        own = code.op(
            "mul", code.map("add", code.op("mul", self.rank, by=warps), warp), by=TOKEN_BYTES
        )
        address = code.map("add", code.map("add", base, own), self.half(exchange, turn))
        barrier, start = self._barrier(exchange, turn, base), self.memory.regions[exchange].start
        ptx.send(code, address, start, [turn], barrier, mask)

    def wait(self, exchange: Exchange, turn: int) -> None:
        code = self.code
        self.barriers.before({exchange}, READ)
        if exchange.is_remote:
            phase = code.op("and", code.op("shift_right", turn, by=1), by=1)
            barrier = self._barrier(exchange, turn, self.shared)
            ptx.receive(code, barrier, phase)
