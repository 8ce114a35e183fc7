"""Finds a row program's fastest plan on tiles, by branch and bound over the arrangements."""

import itertools
import math
from collections.abc import Iterator, Sequence

from pallas_ops._compiler.kernel_ir.target import PORTABLE_CLUSTER, Target
from pallas_ops._compiler.row_ir.ir import Program
from pallas_ops._runtime import tuning
from pallas_ops._runtime.device import CYCLE_SECONDS, SCHEDULERS
from pallas_ops._runtime.sizes import ceil_div

from .arrangement import BAND_ROWS, LANES_IN_WARP, Arrangement
from .cycles import measured
from .estimate import least_registers
from .lanes import TooManyBuffersError
from .memory import Memory
from .places import places_of
from .plan import TilePlan, fitted, free_registers
from .rows import Tiling, stored_arrays
from .scalarise import TooManyScalarsError, hopeless_bytes
from .step import TileStep
from .weights import FRAGMENT_BYTES

_WARPS = 4, 8, 16  # in a block
_MOST_SPILLED = 8  # times a thread's registers, beyond which a state is too large for a tile
_MOST_HOPELESS = 3  # tiles whose buffers are far too large, after which only one block is tried
_MOST_WASTED = 10_000  # scalars, which take about half a second to unroll
_LONG_STEP, _SHRUNK = 2500, 0.85  # scalars, and the share that twice the lanes should leave
_HELD_BYTES = 400 * 1024  # about the most weights that a block keeps on chip
_WIDE_BYTES = 2560 * 1024  # of weights, beyond which a cluster of 8 might not hold them
_SPREAD_SHARES = 2, 3, 4, 6, 8, 12, 16  # warps' worth of a state, in each block of a spread tile
_MOST_SPREAD_PRODUCTS = 4  # Each needs an exchange, which takes as long as a launch.
_MOST_CLUSTER_STEPS, _MOST_SPREAD_STEPS = 8, 6  # unrolled in search of a better plan
_SPREAD_HANDICAP = 1.25  # A spread tile must be clearly faster, as it needs the GPU to itself.


def best_plan(program: Program, shards: int, target: Target) -> TilePlan | None:
    """The fastest plan, among those nearest to what a tactic asks for."""
    return _Search(program, shards, target).run()


class _Search:
    def __init__(self, program: Program, shards: int, target: Target) -> None:
        self.program, self.shards, self.target = program, shards, target
        shared = {"shared_bytes": target.device.card.shared_bytes}
        self.limits = shared | tuning.lookup(__package__, "limits")
        self.tiling, self.stored = Tiling.of(program), stored_arrays(program, 1)
        uses = {(it.args[1], it.detail, it.args[0].dtype) for it in program.products}
        sizes = [(weights.size * dtype.itemsize, use.is_exact) for weights, use, dtype in uses]
        self.largest = max(size for size, _ in sizes)
        # True float32 holds each weight in two parts, and multiplies by one of them twice.
        self.weight_bytes = sum(size * (1 + is_exact) for size, is_exact in sizes)
        self.read_bytes = sum(size * (1 + 2 * is_exact) for size, is_exact in sizes)
        self.registers = least_registers(program)
        self.steps: dict[Arrangement, TileStep | None] = {}  # Each serves any number of bands.
        self.shared_bytes: dict[Arrangement, float] = {}  # that each step needs, with one band

    def run(self) -> TilePlan | None:
        if self.largest > self.limits["most_weight_bytes"]:
            return None
        ordered = sorted(filter(self._may_hold_state, self._arrangements()), key=self._bound)
        return self._best_of(ordered, _MOST_WASTED) or self._best_of(ordered, math.inf)

    def _best_of(self, ordered: Sequence[Arrangement], patience: float) -> TilePlan | None:
        """The best plan. After `patience` unrolled scalars with none, it tries only lone blocks."""
        best = None
        for each in ordered:
            lowest = each._replace(bands=1)
            if best and self._bound(each) >= self._rank(best):
                break
            wasted = 0 if best else sum(len(it.values) for it in self.steps.values() if it)
            if (each.blocks > 1 and wasted > patience) or self._would_overflow(lowest, best):
                continue
            if best and lowest not in self.steps and self._is_too_wide(lowest):
                continue
            tried = sum(it.is_spread == each.is_spread for it in {*self.steps, lowest})
            if best and tried > (_MOST_SPREAD_STEPS if each.is_spread else _MOST_CLUSTER_STEPS):
                continue
            if lowest not in self.steps:
                self._unroll(lowest)
            if step := self.steps[lowest]:
                plan = fitted(step, each, self._occupancy(each), self.limits)
                best = min(filter(None, [best, plan]), key=self._rank, default=None)
        return best

    def _unroll(self, arrangement: Arrangement) -> None:
        self.steps[arrangement] = None
        try:
            step = TileStep(self.program, arrangement, self.stored, self.target.device)
        except TooManyBuffersError:
            self.shared_bytes[arrangement] = math.inf
        except TooManyScalarsError:
            pass
        else:
            self.steps[arrangement] = step
            self.shared_bytes[arrangement] = Memory(step, arrangement).size

    def _is_too_wide(self, arrangement: Arrangement) -> bool:
        """Whether more lanes stopped shortening a long step, at fewer than this arrangement's.

        Most of the step is then work that every lane repeats, and its weights need no more blocks.
        """
        sizes = {it.lanes: len(step.live) for it, step in self.steps.items() if step}
        return self.weight_bytes <= _HELD_BYTES / 4 and any(
            lanes < arrangement.lanes and size > max(_LONG_STEP, _SHRUNK * sizes[lanes // 2])
            for lanes, size in sizes.items()
            if lanes // 2 in sizes
        )

    def _may_hold_state(self, arrangement: Arrangement) -> bool:
        return self.registers <= _MOST_SPILLED * arrangement.registers * arrangement.lanes

    def _would_overflow(self, arrangement: Arrangement, best: TilePlan | None) -> bool:
        """Whether the steps unrolled so far show that this arrangement's buffers would not fit."""
        far = hopeless_bytes(self.target.device)
        hopeless = [each for each, size in self.shared_bytes.items() if size > far]
        if not best and arrangement.blocks > 1 and len(hopeless) >= _MOST_HOPELESS:
            return True
        # If more blocks than the best plan's overflowed by far, then still more blocks would too.
        alike = (
            it.blocks for it in hopeless if it._replace(blocks=arrangement.blocks) == arrangement
        )
        if best and any(best.arrangement.blocks < each < arrangement.blocks for each in alike):
            return True
        # More warps only exchange more, though in a lone block their buffers may share memory.
        most = self.limits["shared_bytes"] if arrangement.blocks > 1 else far
        fewer = (arrangement._replace(warps=warps) for warps in _WARPS if warps < arrangement.warps)
        return any(self.shared_bytes.get(each, 0) > most for each in fewer)

    def _arrangements(self) -> Iterator[Arrangement]:
        target, rows = self.target, ceil_div(self.tiling.rows, self.shards)
        runs = ceil_div(max(places_of(self.program).widths.values(), default=1), LANES_IN_WARP)
        heights = [bands for bands in (1, 2, 4) if bands == 1 or rows > bands * BAND_ROWS // 2]
        for blocks, warps in self._clusters(runs):
            period = min(1 << (rows - 1).bit_length(), BAND_ROWS) if blocks > 1 else BAND_ROWS
            yield from (Arrangement(blocks, warps, bands, period=period) for bands in heights)

        # Buffers and the step's own values take a good part of a block.
        is_beyond = self.read_bytes > min(target.largest_cluster * _HELD_BYTES / 2, _WIDE_BYTES)
        is_worth_trying = is_beyond and len(self.program.products) <= _MOST_SPREAD_PRODUCTS
        # A spread tile's wait may give up, and its blocks would then disagree on when to stop.
        # Nor could XLA redo its steps, once it has updated a global array.
        may_spread = not (self.program.has_while or self.program.global_arrays)
        if (target.wishes.spread or is_worth_trying) and may_spread:
            counts = {ceil_div(runs, share) for share in _SPREAD_SHARES}
            counts = {each for each in counts if each <= target.device.cores}
            counts = (counts | {target.wishes.blocks}) - {0, 1}
            for shape in itertools.product(sorted(counts), (4, 8), heights):
                yield Arrangement(*shape, is_spread=True)

    def _clusters(self, runs: int) -> Iterator[tuple[int, int]]:
        """Yields the (blocks, warps) worth trying, for a state that would fill `runs` warps."""
        is_wide = self.weight_bytes > _WIDE_BYTES or self.target.wishes.blocks > PORTABLE_CLUSTER
        most = self.target.largest_cluster
        most = most if is_wide else min(most, PORTABLE_CLUSTER)
        for warps, blocks in itertools.product(_WARPS, range(1, most + 1)):
            # More blocks or warps must leave each lane less to do, or hold more of wide weights.
            sharing = 1 if warps == 8 and blocks > PORTABLE_CLUSTER else warps
            share = ceil_div(runs, blocks * sharing)
            if blocks > 1 and share == ceil_div(runs, (blocks - 1) * sharing):
                continue
            if warps == 4 or ceil_div(runs, blocks * sharing // 2) > warps // 8:
                yield blocks, warps

    def _occupancy(self, arrangement: Arrangement) -> float:
        return self._tiles(arrangement) / max(arrangement.tiles_at_once(self.target.device), 1)

    def _tiles(self, arrangement: Arrangement) -> int:
        return self.tiling.tiles(arrangement.rows, self.shards)

    def _unmet(self, arrangement: Arrangement) -> int:
        wishes, names = self.target.wishes, ("blocks", "warps", "rows")
        unmet = sum(getattr(wishes, it) not in (0, getattr(arrangement, it)) for it in names)
        return unmet + (len(names) + 1) * (wishes.spread not in (None, arrangement.is_spread))

    def _rank(self, plan: TilePlan) -> tuple[int, float]:
        """A plan's sort key. Near ties go to the smaller cluster, which leaves more GPU free."""
        arrangement = plan.arrangement
        handicap = _SPREAD_HANDICAP if arrangement.is_spread else 1 + arrangement.blocks / 100
        mail = plan.memory.mailbox.size * self._tiles(arrangement)
        handicap += plan.scalars > self.target.wishes.quick_scalars
        handicap += mail > self.limits["most_mail_bytes"]
        return self._unmet(arrangement), plan.seconds * handicap

    def _bound(self, arrangement: Arrangement) -> tuple[int, float]:
        """A lower bound on the rank of any plan with this arrangement."""
        (blocks, _, bands, *_), products = arrangement, self.program.products
        cycles = measured(arrangement.is_spread)
        vectors = [it.args[0].size * it.args[0].dtype.itemsize for it in products]
        work = sum(it.size * it.args[0].shape[-1] * it.args[0].dtype.itemsize for it in products)
        least = cycles.multiply * bands * work / FRAGMENT_BYTES / blocks / SCHEDULERS
        least += cycles.product
        least += cycles.streamed_byte * max(self.weight_bytes / blocks - _HELD_BYTES, 0)
        if arrangement.is_spread:  # either the vectors are mailed, or partial sums both ways
            mailed = max(map(min, vectors, (8 * it.size for it in products)))
            least = _SPREAD_HANDICAP * (1.2 * least + cycles.of_sending(arrangement.rows * mailed))
        else:
            least = 1.2 * (least + (cycles.flight if blocks > 1 else cycles.barrier))
        least += free_registers(self.registers // arrangement.lanes, arrangement, self.limits)[1]
        waves = math.ceil(self._occupancy(arrangement))
        return self._unmet(arrangement), CYCLE_SECONDS * least * waves
