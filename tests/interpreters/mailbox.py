"""The global memory through which spread blocks meet. It fails on any access that could race."""

import numpy as np

from pallas_ops._compiler.kernel_ir.ptx import GIVEN_UP

from .memory import WARP

_EVERY_BLOCK = -1


class Mailbox:
    def __init__(self, array, start, shared, threads):
        """It updates `array`, which is at `start`. `shared` says what each warp knows."""
        self._bytes, self._start = array.reshape(-1).view(np.uint8), start
        self._shared, self._threads, self._released = shared, threads, {}
        self._writer, self._written, self._reader, self._read = np.zeros((4, array.size), int)
        self._has_given_up = False

    def holds(self, addresses):
        offsets = addresses - self._start
        return len(offsets) > 0 and ((offsets >= 0) & (offsets < len(self._bytes))).all()

    def _words(self, threads, addresses, size):
        assert not (addresses % size).any(), "a misaligned access"
        words = (addresses - self._start)[:, None] // 4 + np.arange(size // 4)
        return np.repeat(threads, size // 4), words.ravel()

    def _check(self, is_ordered, fault):
        assert self._has_given_up or is_ordered.all(), f"in the mailbox, {fault}"

    def _follows_write(self, threads, words):
        return self._shared.has_seen(threads, self._writer[words], self._written[words])

    def load(self, threads, addresses, size):
        threads, words = self._words(threads, addresses, size)
        self._check(self._follows_write(threads, words), "a read races with a write")
        blocks = threads // self._threads
        self._reader[words], self._read[words] = blocks, self._shared.tick()
        self._reader[words[self._reader[words] != blocks]] = _EVERY_BLOCK
        data = self._bytes.reshape(-1, 4)[words].reshape(-1, size)
        return np.full_like(data, 0xFF) if self._has_given_up else data

    def store(self, threads, addresses, data):
        threads, words = self._words(threads, addresses, data.shape[1])
        self._check(self._follows_write(threads, words), "a write races with a write")
        known, readers = self._shared.known_blocks(), self._reader[words]
        seen = np.where(
            readers == _EVERY_BLOCK,
            known.min(1)[threads // WARP],
            known[threads // WARP, readers % known.shape[1]],
        )
        self._check(seen >= self._read[words], "a write races with a read")
        assert len(np.unique(words)) == len(words), "two threads write one word"
        self._writer[words], self._written[words] = threads // WARP, self._shared.tick()
        self._bytes.reshape(-1, 4)[words] = data.reshape(-1, 4)

    def _counter(self, address):
        return self._bytes[address - self._start :][:8].view(np.int64)

    def peek(self, addresses):
        return self._bytes.view(np.int32)[(addresses - self._start) // 4]

    def count_in(self, threads, addresses):
        progress = self._shared.progress()
        for thread, address in zip(threads, addresses.tolist(), strict=True):
            self._counter(address)[0] += 1
            earlier = self._released.get(address, 0)
            self._released[address] = np.maximum(earlier, progress[thread // WARP])

    def await_count(self, threads, addresses, counts, looks):
        for thread, address, count in zip(threads, addresses.tolist(), counts, strict=True):
            if not looks:
                self._counter(address)[0] |= GIVEN_UP
                self._has_given_up = True
                continue
            # All threads are in step here, so a wait for less would end too soon on a GPU.
            assert self._counter(address)[0] == count, "a wait for the wrong count"
            self._shared.learn(thread // WARP, self._released[address])
