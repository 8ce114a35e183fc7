"""Fits a row program to tiles: tries each arrangement that might be the fastest, and costs it."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from .._core import tuning
from .._core.device import CYCLE_SECONDS, REGISTERS_PER_BLOCK, REGISTERS_PER_THREAD
from .._core.sizes import ceil_div
from .._rows.ir import Program
from .._scalars.wishes import MOST_SCALARS
from .._threads.target import PORTABLE_CLUSTER, Target
from .arrangement import BAND_ROWS, LANES_IN_WARP, Arrangement
from .cycles import SCHEDULERS, Cycles, measured
from .estimate import Timer, registers_of
from .memory import Memory
from .places import places_of
from .rows import Tiling, stored_arrays
from .step import Step
from .weights import FRAGMENT_BYTES

_MOST_AHEAD = 8  # steps whose inputs are on their way
_BUSY_STAGES = 2  # beside those being read: a slower warp is on the one before, and the next is due
_MOST_HOPELESS = 3  # clusters whose buffers are far too large, after which no other is tried
_HELD_BYTES = 400 * 1024  # about the most weights that a block keeps on chip
_WIDE_BYTES = 2560 * 1024  # of weights, beyond which a cluster of 8 might not hold them
_SPREAD_SHARES = 2, 3, 4, 6, 8, 12, 16  # warps' worth of a state, in each block of a spread tile
_SPREAD_HANDICAP = 1.25  # it must be clearly faster, since it needs the GPU to itself


@dataclass(frozen=True)
class Plan:
    arrangement: Arrangement
    step: Step
    memory: Memory
    scalars: int  # operations in the step's code
    seconds: float  # for a step of all rows
    startup_seconds: float
    occupancy: float  # its tiles, over those that the GPU runs at once
    strategy: ClassVar[str] = "tiles"

    def patience(self, length: int) -> int:
        """How often a wait may look at its counter. A tile may have to wait for another to end."""
        limits = tuning.lookup(__package__, "limits")
        looks = length * self.seconds / (CYCLE_SECONDS * limits["look_cycles"])
        return min(limits["patience"] + math.ceil(4 * looks) * (self.occupancy > 1), 2**31)


def weight_bytes(program: Program) -> list[int]:
    """For each distinct use of some weights. True float32 holds them in two parts."""
    uses = {(it.args[1], it.detail, it.args[0].dtype) for it in program.products}
    return [weights.size * dtype.itemsize * (1 + use.is_exact) for weights, use, dtype in uses]


def best_plan(program: Program, shards: int, target: Target) -> Plan | None:
    """The fastest, among those nearest to what a tactic asks for."""
    limits = tuning.lookup(__package__, "limits", cc=target.device.cc)
    largest = max(it.args[1].size * it.args[0].dtype.itemsize for it in program.products)
    if largest > limits["most_weight_bytes"]:
        return None
    tiling, stored, wishes = Tiling.of(program), stored_arrays(program, 1), target.wishes

    def occupancy(arrangement: Arrangement) -> float:
        # A cluster cannot straddle groups of multiprocessors.
        eighths = 8 - (arrangement.blocks > 2) - (arrangement.blocks > PORTABLE_CLUSTER)
        cores = target.device.cores * (8 if arrangement.is_spread else eighths) // 8
        return tiling.tiles(arrangement.rows, shards) / max(cores // arrangement.blocks, 1)

    def unmet(arrangement: Arrangement) -> int:
        pairs = (
            (getattr(wishes, it), getattr(arrangement, it)) for it in ("blocks", "warps", "rows")
        )
        is_unwanted = wishes.spread not in (None, arrangement.is_spread)
        return 4 * is_unwanted + sum(wish not in (0, own) for wish, own in pairs)

    def handicap(arrangement: Arrangement) -> float:
        """A near tie goes to the smaller cluster, which leaves more of the GPU free."""
        return _SPREAD_HANDICAP if arrangement.is_spread else 1 + arrangement.blocks / 100

    def cycles_of(is_spread: bool) -> Cycles:
        return measured().when_spread() if is_spread else measured()

    def bound(arrangement: Arrangement) -> tuple[int, float]:
        least = _least_cycles(program, arrangement, cycles_of(arrangement.is_spread))
        least *= _SPREAD_HANDICAP if arrangement.is_spread else 1
        return unmet(arrangement), CYCLE_SECONDS * least * math.ceil(occupancy(arrangement))

    def rank(plan: Plan) -> tuple[int, float]:
        is_slow_to_compile = plan.scalars > wishes.quick_scalars
        factor = handicap(plan.arrangement) + is_slow_to_compile
        return unmet(plan.arrangement), plan.seconds * factor

    @functools.cache
    def step(arrangement: Arrangement) -> Step:
        return Step(program, arrangement, stored, target.device, cycles_of(arrangement.is_spread))

    best, hopeless = None, set[Step]()
    for each in sorted(_arrangements(program, ceil_div(tiling.rows, shards), target), key=bound):
        if best and bound(each) >= rank(best):
            break
        if each.blocks > 1 and not best and len(hopeless) >= _MOST_HOPELESS:
            continue
        unrolled = step(lowest := each._replace(bands=1))
        if Memory(unrolled, lowest).size > 2 * limits["shared_bytes"]:
            hopeless.add(unrolled)
        plan = _fit(unrolled, each, occupancy(each), limits, cycles_of(each.is_spread))
        if plan and each.is_spread:
            mail = plan.memory.mailbox.size * tiling.tiles(each.rows, shards)
            plan = plan if 0 < mail <= limits["most_mail_bytes"] else None
        best = min(filter(None, [best, plan]), key=rank, default=None)
    return best


def _arrangements(program: Program, rows: int, target: Target) -> Iterator[Arrangement]:
    runs = ceil_div(max(places_of(program).widths.values(), default=1), LANES_IN_WARP)
    is_wide = sum(weight_bytes(program)) > _WIDE_BYTES or target.wishes.blocks > PORTABLE_CLUSTER
    most = target.largest_cluster if is_wide else min(target.largest_cluster, PORTABLE_CLUSTER)
    heights = [bands for bands in (1, 2, 4) if bands == 1 or rows > bands * BAND_ROWS // 2]
    for warps, blocks in itertools.product((4, 8, 16), range(1, most + 1)):
        # More blocks or warps must leave each lane less to do.
        share = ceil_div(runs, blocks * warps)
        if blocks > 1 and share == ceil_div(runs, (blocks - 1) * warps):
            continue
        # Eight warps also have twice the registers for weights.
        is_crowded = is_wide and warps == 8
        if warps > 4 and ceil_div(runs, blocks * warps // 2) <= warps // 8 and not is_crowded:
            continue
        period = min(1 << (rows - 1).bit_length(), BAND_ROWS) if blocks > 1 else BAND_ROWS
        yield from (Arrangement(blocks, warps, bands, period=period) for bands in heights)
    if target.wishes.spread or sum(weight_bytes(program)) > min(most * _HELD_BYTES, _WIDE_BYTES):
        counts = {ceil_div(runs, share) for share in _SPREAD_SHARES} | {target.wishes.blocks}
        for blocks, warps, bands in itertools.product(sorted(counts), (4, 8), heights):
            if 1 < blocks <= max(target.device.cores, target.wishes.blocks):
                yield Arrangement(blocks, warps, bands, is_spread=True)


def _least_cycles(program: Program, arrangement: Arrangement, cycles: Cycles) -> float:
    blocks, _, bands, *_ = arrangement
    work = sum(
        it.size * it.args[0].shape[-1] * it.args[0].dtype.itemsize for it in program.products
    )
    least = cycles.product + cycles.multiply * bands * work / FRAGMENT_BYTES / blocks / SCHEDULERS
    least += cycles.streamed_byte * max(sum(weight_bytes(program)) / blocks - _HELD_BYTES, 0)
    if arrangement.is_spread:
        moved = (
            min(it.args[0].size * it.args[0].dtype.itemsize, 8 * it.size) for it in program.products
        )
        return 1.2 * least + cycles.of_sending(BAND_ROWS * bands * max(moved))
    return 1.2 * (least + (cycles.flight if blocks > 1 else cycles.barrier))


def _fit(
    step: Step, arrangement: Arrangement, occupancy: float, limits: dict[str, Any], cycles: Cycles
) -> Plan | None:
    memory, limit = Memory(step, arrangement), limits["shared_bytes"]
    if memory.size > limit:
        return None
    registers = min(REGISTERS_PER_THREAD, REGISTERS_PER_BLOCK // arrangement.threads)
    needed = registers_of(step, arrangement.bands)
    spare = round(limits["spare_registers"] * needed)
    registers -= needed + spare
    # Weights have the first claim on shared memory.
    is_crowded = 4 * sum(weights.fragments for weights in step.weights) > registers
    latency = limits["latency_cycles" if is_crowded else "busy_latency_cycles"]
    ahead = min(math.ceil(latency / Timer(step, arrangement, cycles, {}).of_step()), _MOST_AHEAD)
    if memory.stage_bytes:
        busy = len(step.steps_read) + _BUSY_STAGES
        stages = min(busy + ahead, (limit - memory.size) // memory.stage_bytes)
        memory.place_ring(stages if stages > busy else 0)
    memory.place_weights(registers, limit)

    total = Timer(step, arrangement, cycles, memory.homes).of_step()
    total += limits["latency_cycles"] * bool(memory.stage_bytes and not memory.stages)
    total += 2 * arrangement.warps * max(-registers - spare // 2, 0)  # spills
    kept = {each: home.held + home.shared for each, home in memory.homes.items()}
    products = (step.values[each] for each in step.live if step.values[each].op == "multiply")
    scalars = arrangement.bands * (
        2 * len(step.live) + 6 * sum(kept[it.detail.weights] for it in products)
    )
    if scalars > MOST_SCALARS:
        return None
    waves = math.ceil(occupancy)
    loaded = sum(kept.values()) * arrangement.warps * FRAGMENT_BYTES
    startup = cycles.launch + waves * cycles.streamed_byte * loaded
    return Plan(
        arrangement,
        step,
        memory,
        scalars,
        CYCLE_SECONDS * total * waves,
        CYCLE_SECONDS * startup,
        occupancy,
    )
