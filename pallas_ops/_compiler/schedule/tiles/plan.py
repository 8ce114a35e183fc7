"""Allocates memory for an unrolled step in one arrangement, and estimates its time."""

import math
from dataclasses import dataclass
from typing import Any

from pallas_ops._compiler.kernel_ir.wishes import MOST_SCALARS
from pallas_ops._runtime import tuning
from pallas_ops._runtime.device import CYCLE_SECONDS

from .arrangement import Arrangement
from .cycles import measured
from .estimate import Timer, registers_of
from .memory import Memory
from .step import TileStep
from .weights import FRAGMENT_BYTES

_MOST_AHEAD = 8  # steps whose inputs are on their way
# Stages in use besides those being read: a slower warp is on the one before, and the next is due.
_BUSY_STAGES = 2


@dataclass(frozen=True)
class TilePlan:
    arrangement: Arrangement
    step: TileStep
    memory: Memory
    scalars: int  # operations in the step's code
    seconds: float  # for a step of all rows
    startup_seconds: float
    occupancy: float  # the number of tiles, divided by how many the GPU runs at once

    @property
    def strategy(self) -> str:
        return "spread tiles" if self.arrangement.is_spread else "tiles"

    def patience(self, length: int) -> int:
        """How many times a wait may poll. It allows for tiles that queue behind others."""
        limits = tuning.lookup(__package__, "limits")
        looks = length * self.seconds / (CYCLE_SECONDS * limits["look_cycles"])
        return min(limits["patience"] + math.ceil(4 * looks) * (self.occupancy > 1), 2**31)


def free_registers(
    needed: int, arrangement: Arrangement, limits: dict[str, Any]
) -> tuple[int, float]:
    """Returns the registers that a thread has left for weights, and the cycles lost to spills."""
    spare = round(limits["spare_registers"] * needed)
    free = arrangement.registers - needed - spare
    spilled = max(-free - spare // 2, 0)  # The more spills, the fewer stay in L1.
    return free, arrangement.warps * spilled * (2 + spilled / 10)


def fitted(
    step: TileStep, arrangement: Arrangement, occupancy: float, limits: dict[str, Any]
) -> TilePlan | None:
    memory, limit = Memory(step, arrangement), limits["shared_bytes"]
    cycles = measured(arrangement.is_spread)
    if memory.size > limit or (arrangement.is_spread and not memory.mailbox.size):
        return None
    registers, spilling = free_registers(registers_of(step, arrangement.bands), arrangement, limits)
    # Weights have the first claim on shared memory.
    is_crowded = 4 * sum(weights.fragments for weights in step.weights) > registers
    latency = limits["latency_cycles" if is_crowded else "busy_latency_cycles"]
    ahead = min(math.ceil(latency / Timer(step, arrangement, cycles, {}).of_step()), _MOST_AHEAD)
    if memory.stage_bytes:
        busy = len(step.steps_read) + _BUSY_STAGES
        stages = min(busy + ahead, (limit - memory.size) // memory.stage_bytes)
        memory.allocate_ring(stages if stages > busy else 0)
    memory.allocate_weights(registers, limit)

    total = Timer(step, arrangement, cycles, memory.residences).of_step()
    total += limits["latency_cycles"] * bool(memory.stage_bytes and not memory.stages)
    total += spilling
    kept = {each: own.held + own.shared for each, own in memory.residences.items()}
    products = (step.values[each] for each in step.live if step.values[each].op == "multiply")
    scalars = arrangement.bands * (
        2 * len(step.live) + 6 * sum(kept[it.detail.weights] for it in products)
    )
    if scalars > MOST_SCALARS:
        return None
    waves = math.ceil(occupancy)
    loaded = sum(kept.values()) * arrangement.warps * FRAGMENT_BYTES
    startup = cycles.launch + waves * cycles.streamed_byte * loaded
    return TilePlan(
        arrangement,
        step,
        memory,
        scalars,
        CYCLE_SECONDS * total * waves,
        CYCLE_SECONDS * startup,
        occupancy,
    )
