"""A GPU's memories, which fail on any access that is out of bounds or could race.

All threads run in step here. So a race is found from what each warp knows of the others' progress,
which only barriers tell it.
"""

import numpy as np

from pallas_ops._runtime.sizes import round_up

WARP = 32
GLOBAL_START, SHARED_START, _RANK = 2**40, 1024, 2**24
_GAP = 256
_NOBODY, _ONE_WARP, _SEVERAL = -1, -2, -3  # in place of the thread that read a word


def _pieces(array, size):
    """A view of bytes as whole accesses, which NumPy indexes far sooner than rows of bytes."""
    return array.view(f"V{size}")


def _read(array, pieces, size):
    return _pieces(array, size)[pieces].view(array.dtype).reshape(-1, size)


def _write(array, pieces, data):
    size = data.shape[1]
    _pieces(array, size)[pieces] = _pieces(np.ascontiguousarray(data).ravel(), size)


class GlobalMemory:
    def __init__(self, operands, results, updated=0):
        arrays = [*operands, *results]
        self._starts = np.cumsum(
            [_GAP, *(-(-each.nbytes // _GAP) * _GAP + _GAP for each in arrays)]
        )
        self._results = list(zip(self._starts[len(operands) :], results, strict=False))
        self._updated = list(zip(self._starts, operands, strict=False))[len(operands) - updated :]
        self.operands = operands
        self.pointers = self._starts[:-1] + GLOBAL_START
        self._bytes = np.zeros(self._starts[-1], np.uint8)
        self._is_readable, self._is_writable = np.zeros((2, len(self._bytes)), bool)
        for number, (start, array) in enumerate(zip(self._starts, arrays, strict=False)):
            self._bytes[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
            allowed = self._is_readable if number < len(operands) else self._is_writable
            allowed[start : start + array.nbytes] = True
        for start, array in self._updated:
            self._is_writable[start : start + array.nbytes] = True

    def _places(self, addresses, size, is_allowed):
        assert not (addresses & size - 1).any(), "a misaligned access"
        places = (addresses - GLOBAL_START) // size
        assert places.min(initial=0) >= 0 and _read(is_allowed, places, size).all(), "out of bounds"
        return places

    def load(self, addresses, size):
        return _read(self._bytes, self._places(addresses, size, self._is_readable), size)

    def store(self, addresses, data):
        _write(self._bytes, self._places(addresses, data.shape[1], self._is_writable), data)

    def is_updated(self, addresses):
        return (
            self._is_readable[addresses - GLOBAL_START]
            & self._is_writable[addresses - GLOBAL_START]
        )

    def results(self):
        return self._arrays(self._results)

    def updated(self):
        return self._arrays(self._updated)

    def _arrays(self, places):
        return [
            self._bytes[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
            for start, like in places
        ]


class GlobalArrays:
    """Finds the races in arrays that a kernel both reads and writes."""

    def __init__(self, memory, shared):
        self._memory, self._shared = memory, shared
        self._writes, self._reads = {}, {}  # by address, the threads and their times

    def access(self, threads, addresses, is_write):
        is_own, time = self._memory.is_updated(addresses), self._shared.tick()
        for thread, address in zip(
            threads[is_own].tolist(), addresses[is_own].tolist(), strict=True
        ):
            earlier = [
                *self._writes.get(address, ()),
                *(self._reads.pop(address, {}).items() if is_write else ()),
            ]
            for other, then in earlier:
                is_ordered = other == thread or self._shared.has_seen(thread, other // WARP, then)
                assert is_ordered, "an access to a global array races with another"
            if is_write:
                self._writes[address] = [(thread, time)]
            else:
                self._reads.setdefault(address, {})[thread] = time


class SharedMemory:
    """Of all blocks. Threads, warps and blocks are numbered through the whole launch."""

    def __init__(self, clusters, blocks, threads, size):
        self._blocks, self._threads, self._warps = blocks, threads, threads // WARP
        self._limit, self._size, self._time = size, round_up(size, 16), 0
        words = clusters * blocks * self._size // 4
        self._bytes = np.zeros(4 * words, np.uint8)
        self._writer, self._reader, self._reading_warp = np.full((3, words), _NOBODY)
        self._written, self._read = np.zeros((2, words), int)
        self._awaited = np.zeros(words, int)  # a group of copies, or minus a barrier's place
        # Up to which time each warp knows that each other one of its cluster has come.
        self._known = np.zeros((clusters * blocks * self._warps, blocks * self._warps), int)
        self._in_cluster = np.arange(len(self._known)) % self._known.shape[1]  # by warp
        self._barriers, self._group = {}, 1

    def in_block(self, addresses, ranks):
        assert ((ranks >= 0) & (ranks < self._blocks)).all(), "no such block in the cluster"
        return addresses + (ranks + 1) * _RANK

    def _places(self, threads, addresses, size, is_remote=False):
        ranks, offsets = (addresses - SHARED_START) // _RANK, (addresses - SHARED_START) & _RANK - 1
        assert ((ranks > 0) == is_remote).all(), "an address in the wrong block"
        assert (offsets + size <= self._limit).all(), "out of bounds"
        assert not (offsets & size - 1).any(), "a misaligned access"
        blocks = threads // self._threads
        if is_remote:
            blocks = blocks - blocks % self._blocks + ranks - 1
        return blocks * self._size + offsets

    def _words(self, threads, places, size):
        count = max(size // 4, 1)
        return np.repeat(threads, count), (places[:, None] // 4 + np.arange(count)).ravel()

    def has_seen(self, threads, warps, times):
        places = threads // WARP * self._known.shape[1] + self._in_cluster[warps]
        return self._known.take(places) >= times

    def known_blocks(self):
        """Up to which time each warp knows that all of each block has come."""
        return self._known.reshape(len(self._known), self._blocks, -1).min(-1)

    def learn(self, warp, progress):
        self._known[warp] = np.maximum(self._known[warp], progress)

    def tick(self):
        self._time += 1
        return self._time

    def _follows_write(self, threads, words):
        writers = self._writer[words]
        return (writers == threads) | self.has_seen(threads, writers // WARP, self._written[words])

    def load(self, threads, addresses, size):
        places = self._places(threads, addresses, size)
        threads, words = self._words(threads, places, size)
        assert (self._writer[words] != _NOBODY).all(), "a read of what nothing wrote"
        assert not self._awaited[words].any(), "a read of what has not been awaited"
        assert self._follows_write(threads, words).all(), "a read races with a write"
        self._time += 1
        earlier, warps = self._reader[words], self._reading_warp[words]
        self._reader[words], self._reading_warp[words] = threads, threads // WARP
        is_again = earlier != _NOBODY
        shared = (self._reader[words] != threads) | (is_again & (earlier != threads))
        apart = (self._reading_warp[words] != threads // WARP) | (earlier == _SEVERAL)
        self._reader[words[shared]] = _ONE_WARP
        self._reader[words[apart | (is_again & (warps != threads // WARP))]] = _SEVERAL
        self._read[words] = self._time
        return _read(self._bytes, places // size, size)

    def store(self, threads, addresses, data, awaited=0, is_remote=False):
        places = self._places(threads, addresses, data.shape[1], is_remote)
        threads, words = self._words(threads, places, data.shape[1])
        assert not self._awaited[words].any(), "a write over what is still on its way"
        assert self._follows_write(threads, words).all(), "a write races with a write"
        readers, times = self._reader[words], self._read[words]
        is_over = self.has_seen(threads, self._reading_warp[words], times)
        if (several := readers == _SEVERAL).any():
            blocks = 4 * words[several] // self._size % self._blocks
            known = self.known_blocks()[threads[several] // WARP, blocks]
            is_over[several] = known >= times[several]
        assert (is_over | (readers == _NOBODY) | (readers == threads)).all(), (
            "a write races with a read"
        )
        self._time += 1
        self._writer[words], self._written[words], self._reader[words] = (
            threads,
            self._time,
            _NOBODY,
        )
        assert (self._writer[words] == threads).all(), "two threads write one word"
        self._awaited[words] = np.repeat(awaited, len(words) // max(np.size(awaited), 1))
        _write(self._bytes, places // data.shape[1], data)

    def start_copy(self, threads, addresses, data):
        self.store(threads, addresses, data, self._group)

    def end_copies(self):
        self._group += 1

    def await_copies(self, pending):
        """Only the thread that started a copy knows by this that it is done."""
        self._time += 1
        is_done = (self._awaited > 0) & (self._awaited < self._group - pending)
        self._awaited[is_done], self._written[is_done] = 0, self._time

    def progress(self):
        """What each warp could tell another now."""
        known = self._known.copy()
        known[np.arange(len(known)), self._in_cluster] = self._time
        return known

    def sync(self, scope):
        count = {"warp": 1, "block": self._warps, "cluster": self._known.shape[1]}[scope]
        together = self.progress().reshape(-1, count, self._known.shape[1]).max(1)
        self._known = together.repeat(count, 0)

    def open_barriers(self, threads, addresses):
        for place in self._places(threads, addresses, 8).tolist():
            self._barriers[place] = _Barrier(self._known.shape[1])

    def expect(self, threads, addresses, sizes):
        for place, size in zip(self._places(threads, addresses, 8).tolist(), sizes, strict=True):
            self._barriers[place].arrivals += 1
            self._barriers[place].missing += size

    def send(self, threads, addresses, data, barriers):
        places, progress = self._places(threads, barriers, 8, is_remote=True), self.progress()
        assert (addresses // _RANK == barriers // _RANK).all(), "the barrier of another block"
        self.store(threads, addresses, data, -1 - places, is_remote=True)
        for place in np.unique(places).tolist():
            barrier, senders = self._barriers[place], threads[places == place]
            barrier.missing -= len(senders) * data.shape[1]
            barrier.known = np.maximum(barrier.known, progress[senders // WARP].max(0))

    def receive(self, threads, addresses, parities):
        places = self._places(threads, addresses, 8)[:: self._threads].tolist()
        for block, (place, parity) in enumerate(
            zip(places, parities[:: self._threads], strict=True)
        ):
            barrier, warps = (
                self._barriers[place],
                slice(block * self._warps, (block + 1) * self._warps),
            )
            assert (barrier.arrivals, barrier.missing) == (1, 0), "a wait would never end"
            assert barrier.phase % 2 == parity, "a wait for a phase that has ended"
            barrier.arrivals, barrier.phase = 0, barrier.phase + 1
            self._known[warps] = np.maximum(self._known[warps], barrier.known)
            first, end = block * self._size // 4, (block + 1) * self._size // 4
            arrived = first + np.flatnonzero(self._awaited[first:end] == -1 - place)
            self._awaited[arrived] = self._written[arrived] = 0

    def close(self):
        assert not self._awaited.any(), "the kernel ends while something is on its way"


class _Barrier:
    def __init__(self, warps):
        self.phase = self.arrivals = self.missing = 0
        self.known = np.zeros(warps, int)
