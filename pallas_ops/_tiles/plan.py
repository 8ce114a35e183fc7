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


def weight_bytes(program: Program) -> list[int]:
    """For each distinct use of some weights."""
    uses = {(it.args[1], it.detail.axes, it.args[0].dtype) for it in program.products}
    return [weights.size * dtype.itemsize for weights, _, dtype in uses]


def best_plan(program: Program, shards: int, target: Target) -> Plan | None:
    """The fastest, among those nearest to what a tactic asks for."""
    limits, cycles = tuning.lookup(__package__, "limits", cc=target.device.cc), measured()
    if max(weight_bytes(program)) > limits["most_weight_bytes"]:
        return None
    tiling, stored, wishes = Tiling.of(program), stored_arrays(program, 1), target.wishes

    def occupancy(arrangement: Arrangement) -> float:
        # A cluster cannot straddle groups of multiprocessors.
        eighths = 8 - (arrangement.blocks > 2) - (arrangement.blocks > PORTABLE_CLUSTER)
        cores = target.device.cores * eighths // 8
        return tiling.tiles(arrangement.rows, shards) / max(cores // arrangement.blocks, 1)

    def unmet(arrangement: Arrangement) -> int:
        pairs = (
            (getattr(wishes, it), getattr(arrangement, it)) for it in ("blocks", "warps", "rows")
        )
        return sum(wish not in (0, own) for wish, own in pairs)

    def bound(arrangement: Arrangement) -> tuple[int, float]:
        least = _least_cycles(program, arrangement, cycles)
        return unmet(arrangement), CYCLE_SECONDS * least * math.ceil(occupancy(arrangement))

    def rank(plan: Plan) -> tuple[int, float]:
        """A near tie goes to the smaller cluster, which leaves more of the GPU free."""
        handicap = 1 + plan.arrangement.blocks / 100 + (plan.scalars > wishes.quick_scalars)
        return unmet(plan.arrangement), plan.seconds * handicap

    @functools.cache
    def step(blocks: int, warps: int) -> Step:
        return Step(program, Arrangement(blocks, warps), stored, target.device, cycles)

    best, hopeless = None, set[Step]()
    for each in sorted(_arrangements(program, ceil_div(tiling.rows, shards), target), key=bound):
        if best and bound(each) >= rank(best):
            break
        if each.blocks > 1 and not best and len(hopeless) >= _MOST_HOPELESS:
            continue
        unrolled = step(each.blocks, each.warps)
        if Memory(unrolled, each._replace(bands=1)).size > 2 * limits["shared_bytes"]:
            hopeless.add(unrolled)
        plan = _fit(unrolled, each, occupancy(each), limits, cycles)
        best = min(filter(None, [best, plan]), key=rank, default=None)
    return best


def _arrangements(program: Program, rows: int, target: Target) -> Iterator[Arrangement]:
    runs = ceil_div(max(places_of(program).widths.values(), default=1), LANES_IN_WARP)
    is_wide = sum(weight_bytes(program)) > _WIDE_BYTES or target.wishes.blocks > PORTABLE_CLUSTER
    most = target.largest_cluster if is_wide else min(target.largest_cluster, PORTABLE_CLUSTER)
    for warps, blocks in itertools.product((4, 8, 16), range(1, most + 1)):
        # More blocks or warps must leave each lane less to do.
        share = ceil_div(runs, blocks * warps)
        if blocks > 1 and share == ceil_div(runs, (blocks - 1) * warps):
            continue
        if warps > 4 and ceil_div(runs, blocks * warps // 2) <= warps // 8:
            continue
        for bands in 1, 2, 4:
            if bands == 1 or rows > bands * BAND_ROWS // 2:
                yield Arrangement(blocks, warps, bands)


def _least_cycles(program: Program, arrangement: Arrangement, cycles: Cycles) -> float:
    blocks, _, bands = arrangement
    work = sum(
        it.size * it.args[0].shape[-1] * it.args[0].dtype.itemsize for it in program.products
    )
    least = cycles.product + cycles.multiply * bands * work / FRAGMENT_BYTES / blocks / SCHEDULERS
    least += cycles.streamed_byte * max(sum(weight_bytes(program)) / blocks - _HELD_BYTES, 0)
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
