"""Launches a row program on one device's arrays, with a team for each row."""

import dataclasses
import math
from collections.abc import Sequence

import jax
from jax import Array

from pallas_ops._compiler.kernel_ir import arrays
from pallas_ops._compiler.kernel_ir.arrays import Storage
from pallas_ops._compiler.kernel_ir.code import Kernel
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.row_ir.ir import Program
from pallas_ops._runtime import device, tuning
from pallas_ops._runtime.device import (
    REGISTERS_PER_CORE,
    REGISTERS_PER_THREAD,
    WARP,
    register_limit,
)
from pallas_ops._runtime.sizes import ceil_div

from .cells import BLOCK_CELLS
from .plan import FETCHED_REGISTERS, TeamPlan
from .storage import stored_arrays
from .writer import Pace, TeamStep, write


def run(
    target: Target,
    program: Program,
    plan: TeamPlan,
    length: int,
    reverse: bool,
    in_place: frozenset[int],
    *operands: Array,
) -> list[Array]:
    step = _unrolled(program, plan, length, len(program.rows) - 1)
    pace = Pace(length, reverse, _threads(target, step), steps_ahead(step, plan, length))
    in_place = frozenset(map(step.pointers.__getitem__, in_place))
    kernel = dataclasses.replace(_written(step, pace), in_place=in_place)
    return arrays.launch(target.emit, kernel, step.stored, operands, step.tables.arrays())


class InWindows:
    """One kernel that is launched many times, each for other windows. See `windows.py`.

    Every step runs the same instructions, so its bits do not depend on the windows.
    """

    def __init__(
        self,
        target: Target,
        program: Program,
        plan: TeamPlan,
        length: int,
        reverse: bool,
        dividing: int = 0,
    ) -> None:
        """The number of steps in a turn will divide `dividing`, unless that is 0."""
        pieces = program.rows[-1]
        step = _unrolled(program, plan, length, len(program.rows) - 2, has_windows=True)
        ahead = min(steps_ahead(step, plan, length), length // pieces)
        ahead = next((n for n in range(ahead, 0, -1) if dividing % n == 0), 0)
        piece_blocks = min(pieces, device.target().cores)
        kernel = _written(step, Pace(length, reverse, _threads(target, step), ahead, piece_blocks))
        self.turn_steps = max(ahead, 1)
        self.turns = length // self.turn_steps

        def launch(
            inputs: Sequence[Array], window: Sequence[Array], ys: Sequence[Array]
        ) -> list[Array]:
            extras = [*step.tables.arrays(), *(each.reshape(1) for each in window)]
            return arrays.launch(target.emit, kernel, step.stored, inputs, extras, ys)

        self.launch = jax.jit(launch)


def _unrolled(
    program: Program, plan: TeamPlan, length: int, innermost: int, has_windows: bool = False
) -> TeamStep:
    most_strided = tuning.lookup(__package__, "launch")["most_strided"]
    stored = stored_arrays(program, plan.lanes, length, innermost)
    step = TeamStep(program, plan, stored, has_windows)
    # A fragment's lanes access whole sectors, whichever of its axes is contiguous.
    if not program.matmuls and (scattered := _scattered_factors(step, plan, most_strided)):
        for number, factor in scattered.items():
            order = sorted(stored[number].order, key=factor.__eq__)
            stored[number] = dataclasses.replace(stored[number], order=order)
        step = TeamStep(program, plan, stored, has_windows)
    return step


def _threads(target: Target, step: TeamStep) -> int:
    settings, lanes = tuning.lookup(__package__, "launch"), step.lanes
    total = math.prod(step.program.rows) * lanes
    is_crowded = total > settings["lone_warps"] * WARP * device.target().cores
    threads = max(lanes, settings["crowded_threads"] if is_crowded else WARP)
    if (len(step.cells) + WARP) * threads // lanes > BLOCK_CELLS:
        threads = max(lanes, WARP)
    return max(threads, target.least_threads)


def _written(step: TeamStep, pace: Pace) -> Kernel:
    kernel = write(step, pace)
    # If registers do not limit occupancy, let ptxas spend them all on a better schedule.
    on_a_core = pace.threads * ceil_div(kernel.clusters, device.target().cores)
    if on_a_core * REGISTERS_PER_THREAD <= REGISTERS_PER_CORE:
        return dataclasses.replace(kernel, registers=REGISTERS_PER_THREAD)
    if step.program.matmuls:  # Left to itself, ptxas may take half of these and spill the rest.
        return dataclasses.replace(kernel, registers=register_limit(pace.threads))
    return kernel


def copied_bytes(program: Program, plan: TeamPlan, length: int) -> int:
    """An upper bound on the bytes of the arrays that are copied to another layout.

    It is not exact, since only unrolling shows which axis of a matrix is dealt to the lanes.
    """
    most_strided = tuning.lookup(__package__, "launch")["most_strided"]

    def may_turn(storage: Storage) -> bool:
        long = [size for size, axis in storage.port.factors if axis is None and size > most_strided]
        return storage.is_stream and plan.lanes > 1 and len(long) > 1 and not program.matmuls

    stored = stored_arrays(program, plan.lanes, length, len(program.rows) - 1)
    return sum(storage.size for storage in stored if storage.is_copy or may_turn(storage))


def _scattered_factors(step: TeamStep, plan: TeamPlan, most_strided: int) -> dict[int, int]:
    """By port, the local factor that was dealt to the lanes, if its stride spoils coalescing."""
    found = {}
    for number, storage in enumerate(step.stored):
        if storage.is_stream or number in plan.reloaded:
            gaps = [gap for gap, _ in step.gaps[number].most_common(1) if gap > most_strided]
            for factor, (size, axis) in enumerate(storage.port.factors):
                if axis is None and size > most_strided and storage.stride(factor) in gaps:
                    found[number] = factor
    return found


def steps_ahead(step: TeamStep, plan: TeamPlan, length: int) -> int:
    """How many steps' inputs to prefetch: enough to hide latency, if registers and code allow."""
    settings = tuning.lookup(__package__, "launch")
    registers = sum(ceil_div(step.values[each].dtype.itemsize, 4) for each in step.fetched)
    if 2 * registers > plan.free_registers:
        return 0
    code = len(step.inside(step.unrolled.loop.body, ["branch"])) + len(step.unrolled.stores)
    most = min(
        math.ceil(settings["latency_cycles"] / max(plan.latency, 1)),
        min(plan.free_registers, FETCHED_REGISTERS) // max(2 * registers, 1),
        max(plan.idle_registers // max(2 * registers, 1), settings["unroll"]),
        settings["unrolled_scalars"] // max(code, 1),
        settings["ahead"] if registers else settings["unroll"],
        length,
    )
    # A divisor of the length needs no remainder loop, which would be one more copy of the step.
    return next((n for n in range(most, most // 2, -1) if length % n == 0), max(most, 1))
