"""Writes the exchanges of a spread tile, which go through a mailbox in global memory.

Nothing guarantees that the tile's blocks run at the same time. So a wait times out, and marks its
counter. That ends every other wait on the counter, and tells the launch to discard the results.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from pallas_ops._compiler.kernel_ir import ptx
from pallas_ops._compiler.kernel_ir.barriers import READ
from pallas_ops._compiler.kernel_ir.code import Code
from pallas_ops._compiler.row_ir.maps import INT64
from pallas_ops._runtime.device import WARP

from .memory import COUNTER_BYTES
from .plan import TilePlan
from .ring import WIDEST_ACCESS
from .schedule import Exchange
from .sync import Sync


class Mail(Sync):
    """Each block increments a counter after writing, and copies what it needs once all have.

    The mailbox is double-buffered, for even and odd turns. A block reuses a half only after the
    turn between, which no other block counts itself into before it has made its copy.
    """

    def __init__(self, code: Code, plan: TilePlan, pointer: int, patience: int) -> None:
        """`patience` is how many times a wait polls its counter before it gives up."""
        super().__init__(code, plan)
        self._box = ptx.advanced(code, pointer, code.special("cluster"), self.memory.mailbox.size)
        self._patience, self._published = patience, Counter[Exchange]()

    def address(self, buffer: int, turn: int, own: int, base: int | None = None) -> tuple[int, int]:
        if slot := self.memory.mailbox.slots.get(buffer):
            return self.code.map("add", self.shared, own), slot.shared
        return super().address(buffer, turn, own, base)

    def _letters(self, exchange: Exchange) -> list[int]:
        return [each for each in exchange.buffers if each in self.memory.mailbox.slots]

    def _counter(self, exchange: Exchange) -> int:
        return COUNTER_BYTES * self.memory.mailbox.exchanges.index(exchange)

    def _in_half(self, own: int, turn: int) -> int:
        code, address = self.code, ptx.advanced(self.code, self._box, own, 1)
        return ptx.advanced(code, address, code.op("and", turn, by=1), self.memory.mailbox.half)

    def publish(self, number: int, turn: int, known: Callable[[int], Sequence[int]]) -> None:
        code, buffer, exchange = self.code, self.values[number].detail, self.exchanges[number]
        if not buffer.is_remote:
            return super().publish(number, turn, known)
        start = self.memory.mailbox.slots[number].mailed
        for write in buffer.writes:
            for own, offset, words in self._pieces(buffer, write, known, self.pair):
                address = self._in_half(own, turn)
                ptx.store(code, address, start + offset, words, known(write.mask)[0])
        self._published[exchange] += 1
        if self._published[exchange] % len(self._letters(exchange)) == 0:
            self.barriers.place()
            # The increment waits for the writes to land, so the warp that polls does not make it.
            is_counting = code.op("eq", self.thread, by=self.arrangement.threads - WARP)
            ptx.count_in(code, self._box, self._counter(exchange), is_counting)

    def expect(self, exchange: Exchange, turn: int) -> None:
        """Does nothing, since a counter need not be told how many bytes are coming."""

    def wait(self, exchange: Exchange, turn: int) -> None:
        code, blocks = self.code, self.arrangement.blocks
        if exchange.is_remote:
            count = ptx.advanced(code, code.constant(blocks, INT64), turn, blocks)
            counter = self._counter(exchange)
            ptx.await_count(code, self._box, counter, count, self._patience, self.is_first)
            self.barriers.place()  # Only one thread has waited.
            for number in self._letters(exchange):
                self._copy(number, turn)
            ptx.end_copies(code)
            ptx.await_copies(code, 0)
            self.barriers.filling(exchange)
        self.barriers.before({exchange}, READ)

    def _copy(self, number: int, turn: int) -> None:
        code, buffer = self.code, self.values[number].detail
        slot, own = self.memory.mailbox.slots[number], code.op("mul", self.thread, by=WIDEST_ACCESS)
        part = code.op("mul", self.rank, by=buffer.size * (buffer.copies > 1))
        source, to = (
            self._in_half(code.map("add", part, own), turn),
            code.map("add", self.shared, own),
        )
        stride = WIDEST_ACCESS * self.arrangement.threads
        for band in range(self.arrangement.bands):
            for first in range(0, buffer.size, stride):
                is_whole = first + stride <= buffer.size
                ptx.start_copy(
                    code,
                    to,
                    slot.shared + band * buffer.size + first,
                    source,
                    slot.mailed + band * buffer.size * buffer.copies + first,
                    WIDEST_ACCESS,
                    None if is_whole else code.op("lt", own, by=buffer.size - first),
                )
