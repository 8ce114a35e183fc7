"""Finds how far a step reaches, and searches for the ghost zones that run it soonest."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pallas_ops._compiler.kernel_ir.lanes import Team
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.kernel_ir.wishes import MOST_SCALARS
from pallas_ops._compiler.row_ir.ir import Node, Program, Shape, nested
from pallas_ops._runtime import tuning
from pallas_ops._runtime.device import CYCLE_SECONDS, REGISTERS_PER_CORE, WARP, register_limit
from pallas_ops._runtime.sizes import ceil_div, round_up

from .costs import point_costs, waits
from .ghosts import GhostPlan, Zoning
from .jam import EXCHANGES
from .plan import batch_of, registers_needed

_THREADS, _PATCHES, _MOST_POINTS = (128, 256, 512, 1024), (1, 2, 4, 8, 16), 32
_STEPS = 1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64, 128
_MOST_THREADS = 2048  # of a multiprocessor
_CACHED_BYTES = 24 * 2**20  # that stay in L2 from one launch to the next


def reach_of(program: Program) -> np.ndarray | None:
    """How far back and ahead a step reads along each axis, or None if that has no bound."""
    assert program.points
    exchanges = [node for node in nested(program.nodes) if node.op in EXCHANGES]
    is_bounded = all(node.op == "neighbour" for node in exchanges)
    # A margin holds nonsense, on which a `while_loop` might never end.
    if program.has_while or not (is_bounded and set(exchanges) <= set(program.nodes)):
        return None
    nothing, found = np.zeros((2, len(program.points.shape)), int), dict[Node, np.ndarray]()
    for node in program.nodes:
        reach = functools.reduce(np.maximum, (found.get(it, nothing) for it in node.args), nothing)
        if node.op == "neighbour":  # Between levels, all that is read must be within the block.
            reach = np.maximum(reach + np.outer([-1, 1], node.detail), 0)
        found[node] = reach
    results = *program.nexts, *(port.node for port in program.ys)
    return functools.reduce(np.maximum, (found.get(it, nothing) for it in results))


def plans(program: Program, length: int, target: Target) -> Iterator[GhostPlan]:
    if (reach := reach_of(program)) is not None and target.wishes.lanes <= 1:
        yield from _Search(program, length, target, reach).plans()


class _Search:
    def __init__(self, program: Program, length: int, target: Target, reach: np.ndarray) -> None:
        assert program.points
        self.program, self.length, self.target = program, length, target
        self.grid, self.reach = program.points.shape, reach.T.tolist()
        self.costs = point_costs(program, Team(1), target.device)
        self.grids, self.waits = math.prod(batch_of(program).values()), waits(program.nodes)
        self.cycles = tuning.lookup(__package__, "ghosts")
        self.shifts = defaultdict[Node, set[Shape]](set)  # at which each value is read
        for node in (each for each in program.nodes if each.op == "neighbour"):
            self.shifts[node.args[0]].add(node.detail)
        self._exchanged = functools.cache(self._words_exchanged)

    def plans(self) -> Iterator[GhostPlan]:
        wishes, costs, rank = self.target.wishes, self.costs, len(self.grid)
        for patch in itertools.product(_PATCHES, repeat=rank):
            count = math.prod(patch)
            if count > _MOST_POINTS or count * costs.scalars > MOST_SCALARS:
                continue
            for size in _THREADS:
                if registers_needed(costs, count) > register_limit(size):
                    continue
                for threads in _shapes(size, rank):
                    for steps in [wishes.steps] if wishes.steps else _STEPS:
                        zoning = self._zoning(threads, patch, min(steps, self.length))
                        if not zoning or not (plan := self._plan(zoning)):
                            break
                        yield plan
                        if steps >= self.length:
                            break

    def _zoning(self, threads: Shape, patch: Shape, steps: int) -> Zoning | None:
        margins, zones = [], []
        for count, points, (back, ahead) in zip(threads, patch, self.reach, strict=True):
            if (zone := count * points - steps * (back + ahead)) < 1:
                return None
            margins.append(steps * back)
            zones.append(zone)
        return Zoning(threads, patch, steps, tuple(margins), tuple(zones))

    def _words_exchanged(self, patch: Shape) -> tuple[int, int]:
        """The words that a thread writes to shared memory in a step, and those that it reads."""
        written = read = 0
        for node, shifts in self.shifts.items():
            inner = [
                [
                    range(max(shift, 0), min(size + shift, size))
                    for shift, size in zip(it, patch, strict=True)
                ]
                for it in shifts
            ]
            words, count = node.size * ceil_div(node.dtype.itemsize, 4), math.prod(patch)
            read += words * sum(count - math.prod(map(len, each)) for each in inner)
            kept = (set.intersection(*map(set, ranges)) for ranges in zip(*inner, strict=True))
            written += words * (count - math.prod(map(len, kept)))
        return written, read

    def _plan(self, zoning: Zoning) -> GhostPlan | None:
        costs, cycles, card = self.costs, self.cycles, self.target.device.card
        threads, count = math.prod(zoning.threads), math.prod(zoning.patch)
        written, read = self._exchanged(zoning.patch)
        if (shared := 8 * written * threads + 1024) > card.shared_bytes:
            return None
        blocks, warps = self.grids * math.prod(zoning.counts(self.grid)), threads // WARP
        queued = ceil_div(blocks, self.target.device.cores)
        # Points whose addresses differ by no constant each keep their own.
        runs = zoning.runs(self.grid)
        addresses = count // math.prod(runs)
        needed = registers_needed(costs, count) + 2 * addresses * costs.streams
        if needed > register_limit(threads):
            return None
        fitting = (
            REGISTERS_PER_CORE // (threads * round_up(int(needed), 8)),
            card.shared_bytes // shared,
        )
        together = max(min(queued, _MOST_THREADS // threads, *fitting), 1)
        waves = ceil_div(queued, together)

        # A warp's access to global memory takes a turn for each line of 128 bytes that it touches.
        lines = zoning.patch[-1] + WARP / min(zoning.threads[-1], WARP)
        accesses = written + read + count * (costs.dense_streams * lines + costs.looked_up)
        own = (
            costs.issued
            + costs.streams
            - costs.walls * (1 - np.mean(np.reciprocal(runs, dtype=float)))
        )
        issued = count * own + written + read + cycles["step_instructions"]
        busy = warps * (cycles["instruction"] * issued + cycles["access"] * accesses)
        latency = cycles["wait"] * self.waits + costs.latency
        points, held = self.grids * math.prod(self.grid), blocks * threads * count
        step = CYCLE_SECONDS * (queued * busy + waves * latency / together)
        step = max(step, 4 * costs.dense_streams * points / card.bytes_per_second)

        loaded, stored = costs.state + costs.consts, costs.state
        moving = (
            CYCLE_SECONDS * cycles["access"] * queued * warps * count * (loaded + stored) * lines
        )
        is_cached = 4 * points * (loaded + stored) <= _CACHED_BYTES
        moved = 4 * (held * loaded + points * stored) / card.cached_bytes_per_second
        moved = max(
            moved, 0 if is_cached else 4 * points * (loaded + stored) / card.bytes_per_second
        )
        launch = CYCLE_SECONDS * (cycles["launch"] + waves * cycles["wave"])
        launch += max(moving, moved) + min(moving, moved) / 1e4  # A tie goes to coalesced loads.
        seconds = step + launch * ceil_div(self.length, zoning.steps) / self.length
        figures = queued * busy / waves + latency, seconds, 0
        registers = register_limit(threads * together)
        return GhostPlan(self.program, costs, threads, count, *figures, zoning, registers)


def _shapes(threads: int, rank: int) -> Sequence[Shape]:
    """The ways to arrange threads along the axes. A warp's accesses coalesce along the last."""
    if rank == 1:
        return [(threads,)]
    lasts = [size for size in (16, 32, 64, 128) if size <= threads]
    sizes = [1 << bit for bit in range(7)]
    return [
        (*others, last)
        for last in lasts
        for others in itertools.product(sizes, repeat=rank - 1)
        if math.prod(others) * last == threads
    ]
