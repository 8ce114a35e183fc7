"""Partitions a product among a tile's warps, by all-gather or reduce-scatter, whichever is cheaper.

Gathered: every block receives the vectors, and each warp computes the results that its lanes hold.
Scattered: each block multiplies the part of the vectors that it holds, by those columns of the
weights, and sends partial sums to the lanes that hold the results. That suits a result narrower
than its vectors, as in a projection or a backward pass. Warps may share out the vectors further,
and so read less of them, even where their block has received them whole.

A task is one warp's 16 results, over one segment of a buffer. All warps have equally many.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.kernel_ir.lanes import NOWHERE
from pallas_ops._compiler.row_ir.ir import Node
from pallas_ops._runtime.sizes import ceil_div, round_up

from .arrangement import BAND_ROWS, LANES_IN_WARP, Arrangement
from .buffers import EVERYBODY, NOBODY, Format
from .cycles import Cycles, measured
from .places import occurrences

TASK_RESULTS = 2 * LANES_IN_WARP
SPAN_BYTES = 512  # of a buffer, which one `ldmatrix` reads for two instructions


class Segments(NamedTuple):
    """The layout of vectors in a buffer, as segments: parts of a vector, padded to one length."""

    elements: np.ndarray  # by block, segment and position
    positions: np.ndarray  # in the buffer, by scalar and lane
    blocks: np.ndarray  # the destination, by scalar and lane
    run: int  # scalars that go to neighbouring positions


class Sharing(NamedTuple):
    segments: Segments
    segment: np.ndarray  # by task and warp of the cluster
    results: np.ndarray  # by task and warp, 16 elements
    is_scattered: bool


class PartialSums(NamedTuple):
    """Where the partial sums of a scattered product go. Each task gives two scalars."""

    positions: np.ndarray  # by scalar and lane
    blocks: np.ndarray
    terms: int  # for each result
    stride: int  # positions from one term to the next
    firsts: np.ndarray  # the position of each result's first term, by its scalar and lane


class Sharer:
    def __init__(
        self, product: Node, vectors: np.ndarray, results: np.ndarray, arrangement: Arrangement
    ) -> None:
        """`vectors` and `results` are the layouts of the product's operand and its result."""
        self.vectors, self.results, self.arrangement = vectors, results, arrangement
        self.depth, self.width = product.args[0].shape[-1], product.shape[-1]
        self.dtype = product.args[0].dtype
        self.span = SPAN_BYTES // Format(self.dtype).position_bytes
        self.warps = arrangement.blocks * arrangement.warps
        self.run = next(filter(self._may_run, (4, 2, 1)))
        self._ordered_vectors = self._in_order(vectors, self.run)
        self._ordered_results = self._in_order(results)

    def _may_run(self, run: int) -> bool:
        """Whether each lane's scalars come in runs of this length from a single vector."""
        if len(self.vectors) % run:
            return False
        vectors = (self.vectors // self.depth).reshape(-1, run, self.arrangement.lanes)
        return bool((vectors == vectors[:, :1]).all())

    def best(self) -> Sharing:
        cycles = measured(self.arrangement.is_spread)
        cuts = [n for n in (1, 2, 4, 8) if n == 1 or n * self.span <= self.depth]
        ways = [*self._gathered(), *(self._scattered(n, True) for n in cuts)]
        ways += [self._scattered(n, False) for n in cuts if self.arrangement.blocks > 1]
        return min(ways, key=lambda way: self._cost(way, cycles))

    def _cost(self, way: Sharing, cycles: Cycles) -> float:
        blocks, warps, *_ = self.arrangement
        spans = way.segments.elements.shape[-1] // self.span
        fragments = 2 * spans * len(way.results)
        loads = spans * len({each.tobytes() for each in way.segment})
        total = cycles.of_product(warps, fragments, loads) + cycles.held_fragment * fragments
        if is_gathered := EVERYBODY in way.segments.blocks and blocks > 1:
            sent = (
                int((self.vectors >= 0).sum())
                * Format(self.dtype).position_bytes
                * (blocks - 1)
                / blocks
            )
            if Format(self.dtype, self.run).is_by_rows:
                sent *= self.arrangement.period / BAND_ROWS
            total += cycles.of_sending(sent) - cycles.barrier
        if way.is_scattered:
            terms = np.bincount(way.results[way.results >= 0]).max()
            sent = 32 * TASK_RESULTS * len(way.results) * warps * (blocks - 1) / blocks
            sent *= 1 + self.arrangement.is_spread  # it is copied once more
            total += cycles.of_sending(sent) if blocks > 1 and not is_gathered else cycles.barrier
            total += 2 * warps * (terms * len(self.results) + 2 * len(way.results))
        return total

    def _in_order(self, positions: np.ndarray, run: int = 1) -> tuple[np.ndarray, ...]:
        """Lists a layout's elements, with their scalars and lanes, a warp at a time."""
        runs = self._by_warp(positions).reshape(-1, run, self.warps, LANES_IN_WARP)
        warps, firsts, lanes, within = np.nonzero(runs.transpose(2, 0, 3, 1) >= 0)
        scalars, lanes = firsts * run + within, warps * LANES_IN_WARP + lanes
        return positions[scalars, lanes], scalars, lanes

    def _by_warp(self, positions: np.ndarray) -> np.ndarray:
        return positions.reshape(len(positions), self.warps, LANES_IN_WARP)

    def _segments(self, is_local: bool, cuts: int = 1) -> Segments:
        elements, scalars, lanes = self._ordered_vectors
        holders = self.arrangement.block_of_lane[lanes] * is_local
        vectors = elements // self.depth
        keys, parts = np.unique(holders * (vectors.max() + 1) + vectors, return_inverse=True)
        ranks, within = occurrences(keys // (vectors.max() + 1))[parts], occurrences(parts)
        length = round_up(ceil_div(within.max() + 1, cuts), self.span)
        places = ranks * cuts * length + within
        table = np.full((self.arrangement.blocks, round_up(places.max() + 1, length)), NOWHERE)
        table[holders if is_local else slice(None), places] = elements
        positions, blocks = np.zeros_like(self.vectors), np.full_like(self.vectors, NOBODY)
        positions[scalars, lanes], blocks[scalars, lanes] = (
            places,
            holders if is_local else EVERYBODY,
        )
        return Segments(table.reshape(len(table), -1, length), positions, blocks, self.run)

    def _gathered(self) -> Iterator[Sharing]:
        """Yields the all-gather sharing, unless some warp's scalar has results of two vectors."""
        results = self._by_warp(self.results)
        needed = results.max(-1) // self.width  # by scalar and warp
        if not ((results < 0) | (results // self.width == needed[..., None])).all():
            return
        pairs: list[list[int]] = []
        for scalar, own in enumerate(needed):
            for pair in pairs:
                other = needed[pair[0]]
                if len(pair) == 1 and ((own == other) | (own < 0) | (other < 0)).all():
                    pair.append(scalar)
                    break
            else:
                pairs.append([scalar])
        padded = np.concatenate([results, np.full_like(results[:1], NOWHERE)])
        tasks = np.stack([np.concatenate(padded[[*pair, -1][:2]], -1) for pair in pairs])
        wanted = tasks.max(-1) // self.width
        blocks = np.arange(self.warps) // self.arrangement.warps
        for is_local in True, False:
            segments = self._segments(is_local)
            is_whole = (segments.elements >= 0).sum(-1) == self.depth
            held = np.where(is_whole, segments.elements[..., 0] // self.depth, NOWHERE)
            matches = held[blocks] == wanted[..., None]
            if (matches.any(-1) | (wanted < 0)).all():
                yield Sharing(segments, matches.argmax(-1) * (wanted >= 0), tasks, False)
                return

    def _scattered(self, cuts: int, is_local: bool) -> Sharing:
        """A reduce-scatter sharing. Unless `is_local`, each block first gets the whole vectors."""
        segments, (results, _, lanes) = self._segments(is_local, cuts), self._ordered_results
        (blocks, warps, *_), found = self.arrangement, []
        holders, vectors = self.arrangement.block_of_lane[lanes], results // self.width

        @functools.cache
        def tasks_of(vector: int, holder: int | None) -> np.ndarray:
            is_own = True if holder is None else holders == holder
            return _in_tasks(results[(vectors == vector) & is_own])

        for block, firsts in enumerate(segments.elements[..., 0]):
            used, holder = np.flatnonzero(firsts >= 0), None if is_local else block
            made = [tasks_of(each, holder) for each in (firsts[used] // self.depth).tolist()]
            found.append((np.repeat(used, list(map(len, made))), made))
        count = ceil_div(max(len(used) for used, _ in found), warps)
        numbers = np.zeros((blocks, warps * count), int)
        tasks = np.full((blocks, warps * count, TASK_RESULTS), NOWHERE)
        for block, (used, made) in enumerate(found):
            if made:
                numbers[block, : len(used)], tasks[block, : len(used)] = used, np.concatenate(made)
        numbers, tasks = numbers.reshape(self.warps, count), tasks.reshape(self.warps, count, -1)
        return Sharing(segments, numbers.T, tasks.swapaxes(0, 1), True)

    def sums(self, way: Sharing) -> PartialSums:
        elements, scalars, lanes = self._ordered_results
        holders, cells = np.empty((2, len(elements)), int)
        holders[elements] = self.arrangement.block_of_lane[lanes]
        cells[elements] = occurrences(holders[elements])
        made, stride = halves_of(way), cells.max() + 1
        is_made, terms = made >= 0, np.zeros_like(made)
        by_lane = np.argsort(np.nonzero(is_made)[1], kind="stable")
        turns = np.empty(len(by_lane), int)
        turns[by_lane] = occurrences(made[is_made][by_lane])
        terms[is_made] = turns
        firsts = np.zeros_like(self.results)
        firsts[scalars, lanes] = cells[elements]
        blocks = np.where(is_made, holders[made], NOBODY)
        return PartialSums(terms * stride + cells[made], blocks, terms.max() + 1, stride, firsts)


def _in_tasks(results: np.ndarray) -> np.ndarray:
    padding = np.full(-len(results) % TASK_RESULTS, NOWHERE)
    return np.concatenate([results, padding]).reshape(-1, TASK_RESULTS)


def halves_of(way: Sharing) -> np.ndarray:
    """The layout of the tasks' results, with two scalars for each task."""
    count, warps, _ = way.results.shape
    return way.results.reshape(count, warps, 2, -1).swapaxes(1, 2).reshape(2 * count, -1)
