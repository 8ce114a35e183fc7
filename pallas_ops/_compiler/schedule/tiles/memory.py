"""Allocates a block's shared memory, and divides the weights among registers, it and L2."""

from typing import NamedTuple

from pallas_ops._runtime.sizes import round_up

from .arrangement import Arrangement
from .schedule import Exchange, Schedule
from .step import TileStep
from .weights import FRAGMENT_BYTES, Weights

BARRIER_BYTES, TOKEN_BYTES, COUNTER_BYTES = 8, 4, 256
_ALIGNMENT = 256


class Region(NamedTuple):
    """An exchange's part of shared memory. It is double-buffered, for even and odd turns."""

    start: int
    half: int
    barriers: int | None  # the offset of its two mbarriers, if other blocks write to it


class Residence(NamedTuple):
    """Where a product's fragments live: the first in registers, then shared memory, then L2."""

    held: int
    shared: int
    start: int  # the offset of those in shared memory


class Slot(NamedTuple):
    """Where a buffer that is mailed starts: in shared memory, and in the mailbox for even turns."""

    shared: int
    mailed: int


class Mailbox(NamedTuple):
    """A spread tile's part of global memory: a counter for each exchange, and then two halves."""

    exchanges: list[Exchange]
    slots: dict[int, Slot]
    half: int

    @property
    def size(self) -> int:
        return COUNTER_BYTES * len(self.exchanges) + 2 * self.half


class Memory:
    def __init__(self, step: TileStep, arrangement: Arrangement) -> None:
        self._step, self._arrangement = step, arrangement
        remote = [it for each in step.schedules for it in each.exchanges if it.is_remote]
        mailed, sent = (remote, []) if arrangement.is_spread else ([], remote)
        self._barriers = {exchange: 2 * BARRIER_BYTES * i for i, exchange in enumerate(sent)}
        self.size = round_up(2 * BARRIER_BYTES * len(sent), _ALIGNMENT)
        self.mailbox = self._mailbox(mailed)
        self.regions: dict[Exchange, Region] = {}
        self.offsets: dict[int, int] = {}  # of each buffer in its half. A token comes first
        for schedule in step.schedules:
            self._allocate_buffers(schedule)
        self.stage_bytes = step.ring.row_bytes * arrangement.rows
        self.stages, self.ring = 0, 0
        self.residences: dict[Weights, Residence] = {}

    def _mailbox(self, exchanges: list[Exchange]) -> Mailbox:
        slots, start, half = {}, COUNTER_BYTES * len(exchanges), 0
        for number in (each for exchange in exchanges for each in exchange.buffers):
            if (buffer := self._step.values[number].detail).is_remote:
                size = self._arrangement.bands * int(buffer.size)
                slots[number] = Slot(self._take(size), start + half)
                half += size * buffer.copies
        return Mailbox(exchanges, slots, half)

    def takes_turns(self, schedule: Schedule) -> bool:
        """Whether a schedule's exchanges all share one region, which is safe if none is remote."""
        is_local = not any(exchange.is_remote for exchange in schedule.exchanges)
        return is_local and schedule is not self._step.before

    def _allocate_buffers(self, schedule: Schedule) -> None:
        sizes = list(map(self._fill_half, schedule.exchanges))
        if sizes and self.takes_turns(schedule):
            region = Region(self._take(2 * max(sizes)), max(sizes), None)
            self.regions |= dict.fromkeys(schedule.exchanges, region)
            return
        for exchange, size in zip(schedule.exchanges, sizes, strict=True):
            start = self._take(size if schedule is self._step.before else 2 * size)
            self.regions[exchange] = Region(start, size, self._barriers.get(exchange))

    def _fill_half(self, exchange: Exchange) -> int:
        size = round_up(TOKEN_BYTES * len(exchange.traffic) * exchange.has_token, _ALIGNMENT)
        for number in (each for each in exchange.buffers if each not in self.mailbox.slots):
            self.offsets[number] = size
            size += self._arrangement.bands * self._step.values[number].detail.size
        return size

    def _take(self, size: int) -> int:
        self.size += int(size)
        return self.size - size

    def allocate_ring(self, stages: int) -> None:
        """Reserves the ring for that many steps' inputs. With none, they load on demand."""
        self.stages, self.ring = stages, self._take(stages * self.stage_bytes)

    def allocate_weights(self, registers: int, limit: int) -> None:
        """Gives each product's weights a proportional share of registers, then shared memory."""
        weights, size = self._step.weights, FRAGMENT_BYTES * self._arrangement.warps
        room, left = max(registers, 0) // 4, sum(each.fragments for each in weights)
        for each in weights:
            held = min(each.fragments, room * each.fragments // left)
            room, left = room - held, left - each.fragments
            shared = min(each.fragments - held, max(limit - self.size, 0) // size)
            self.residences[each] = Residence(held, shared, self._take(shared * size))
