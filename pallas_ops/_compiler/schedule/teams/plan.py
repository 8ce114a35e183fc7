"""Estimates a row program's time for each number of lanes in a team, and picks the best."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pallas_ops._compiler.kernel_ir.arrays import Storage
from pallas_ops._compiler.kernel_ir.lanes import LEAST_DEALT, Team
from pallas_ops._compiler.kernel_ir.scalarise import Unrolled
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.kernel_ir.wishes import MOST_SCALARS, Wishes
from pallas_ops._compiler.row_ir.ir import Program, nested
from pallas_ops._runtime.device import (
    CYCLE_SECONDS,
    REGISTERS_PER_CORE,
    SCHEDULERS,
    WARP,
    Device,
    register_limit,
)
from pallas_ops._runtime.sizes import ceil_div, next_power_of_2

from .cells import BLOCK_CELLS, Room, TooManyCellsError
from .costs import ACCESS, MEMORY, Costs
from .ordering import peak_registers
from .scalarise import TeamScalariser, scalarised
from .storage import stored_arrays

MOST_LANES = 1024
FETCHED_REGISTERS = 128  # the most that hold the inputs of this step and later ones
_CACHED_RELOAD, _RELOAD, _CACHED_BYTES = 8, 50, 96 * 1024  # for a const that is read at every step
_BUSY_MEMORY = 1000  # cycles for a load that no cache serves
_SPILL = 16  # cycles for each register that does not fit
_MOST_SPILLED = 2.5  # times a thread's registers. Strips are far faster beyond that.
LONE_WARP = 1.35  # cycles for each instruction around matmuls, if a scheduler has no other warp
_LOADS_IN_FLIGHT = 16
_SCALARS_IN_A_SMALL_NODE = 2
_ROOMY_WARPS = 5  # on a multiprocessor, up to which each has room for a whole ring
_SPARE_REGISTERS = 24
_LONGEST_STRIPE = 32
_MATMUL_LANES = 128, 256, 512


@dataclass(frozen=True)
class TeamPlan:
    team: Team
    reloaded: frozenset[int]  # consts that are read from memory at each step, to save registers
    scalars: int  # operations in the step's code
    latency: float  # cycles from one step to the next, in a warp that runs alone
    seconds: float  # for a step of all rows
    free_registers: int  # beside the carries and consts
    idle_registers: int  # how many of the free ones can be used without making rows queue
    most_cells: int  # of shared memory, for a block
    startup_seconds: float = 0
    has_matmuls: bool = False  # If so, `seconds` includes its spills.
    nodes: int = 0  # in its row program
    is_crowded: bool = False  # whether a whole ring for each warp would make rows queue
    spilled: int = 0  # registers of each lane, counted only beside matmuls

    @property
    def lanes(self) -> int:
        return self.team.lanes

    @property
    def slowness(self) -> float:
        """A factor for what `seconds` omits: long code misses the code cache, and it spills.

        It spills far less where it is long by having many operations, and not large arrays.
        """
        in_arrays = max(self.scalars - _SCALARS_IN_A_SMALL_NODE * self.nodes, 0)
        return 1 + self.scalars / 10_000 * (not self.has_matmuls) + 1.5 * (in_arrays / 10_000) ** 4

    @property
    def strategy(self) -> str:
        return "thread" if self.lanes == 1 else "warp" if self.lanes <= WARP else "block"

    def unrolled(
        self, program: Program, stored: Sequence[Storage], may_branch: bool = True
    ) -> tuple[TeamScalariser, Unrolled]:
        strides = tuple(tuple(storage.strides) for storage in stored)
        room = Room(self.most_cells, self.is_crowded)
        return scalarised(program, self.team, strides, self.reloaded, room, may_branch)


def best_plan(program: Program, shards: int, target: Target) -> TeamPlan | None:
    """The fastest plan that compiles soon enough, or the nearest to a tactic's team."""
    ranked = candidates(program, shards, target.wishes, target.device)
    return next((plan for plan in ranked if _fits_shared_memory(program, plan)), None)


@functools.lru_cache(maxsize=16)
def candidates(program: Program, shards: int, wishes: Wishes, device: Device) -> list[TeamPlan]:
    """Lists the plans, best first. None has been unrolled, so their exchanges may not fit."""

    def rank(plan: TeamPlan) -> tuple[float, ...]:
        cost = plan.seconds * plan.slowness
        if not wishes.lanes:
            return max(plan.scalars, wishes.most_quick(plan.nodes)), cost
        stripes = abs(plan.team.stripe - wishes.stripe) if wishes.stripe else 0
        return abs(math.log(plan.lanes / wishes.lanes)), stripes, cost

    rows = math.prod(program.rows) // shards
    found = filter(None, (_Estimate(program, team, device).plan(rows) for team in _teams(program)))
    return sorted((plan for plan in found if plan.scalars <= MOST_SCALARS), key=rank)


def _fits_shared_memory(program: Program, plan: TeamPlan) -> bool:
    if plan.lanes > 1:
        try:
            stored = stored_arrays(program, plan.lanes, 1, len(program.rows) - 1)
            plan.unrolled(program, stored, may_branch=False)
        except TooManyCellsError:
            return False
    return True


def _teams(program: Program) -> Iterator[Team]:
    if program.matmuls:
        yield from map(Team, _MATMUL_LANES)
        return
    carries = [port.node for port in program.carries if port.node.home is None]
    nodes = [*nested(program.nodes), *carries, *(port.node for port in program.xs)]
    longest = max((size for node in nodes if node.home is None for size in node.shape), default=1)
    state = max((size for node in carries for size in node.shape), default=1)
    yield Team(1)
    most = min(next_power_of_2(longest), MOST_LANES) if longest >= LEAST_DEALT else 1
    for lanes in (1 << i for i in range(1, most.bit_length())):
        yield Team(lanes)
        if 1 < (stripe := ceil_div(state, lanes)) <= _LONGEST_STRIPE:
            yield Team(lanes, stripe)


class _Estimate(Costs):
    """Adds the loads, the registers and the number of rows to the costs of a step."""

    def plan(self, rows: int) -> TeamPlan | None:
        program, lanes, device = self.program, self.lanes, self.device
        issued = self.issued
        xs = [port for port in program.xs if not self._is_read_in_place(port.node)]
        state, loads, stores = (
            sum(self._registers(port.node) for port in ports)
            for ports in (program.carries, xs, program.ys)
        )
        most = register_limit(lanes)
        free = most - _SPARE_REGISTERS - state
        if free < (-most if program.matmuls else 0):  # XLA is slow enough at training to spill.
            return None
        peak = peak_registers(program, lanes) if program.matmuls else 0
        spilled = max(peak + _SPARE_REGISTERS - most, 0)
        if spilled > _MOST_SPILLED * most:
            return None
        issued, free = issued + _SPILL * spilled, max(free, 0)

        reloaded, free = self._allocate_consts(free)
        again = [program.consts[number].node for number in reloaded]
        is_cached = sum(node.size * node.dtype.itemsize for node in again) <= _CACHED_BYTES
        issued += (_CACHED_RELOAD if is_cached else _RELOAD) * sum(map(self._registers, again))
        # A stripe's accesses are strided, so each takes several transactions.
        issued += ACCESS * (loads + stores) * (2 * self.team.stripe - 1)
        latency = max((self.ready.get(node, 0) for node in program.nexts), default=0)
        latency = max(latency, self.unoverlapped)
        ahead = min(free, FETCHED_REGISTERS) // max(2 * loads, 1)
        latency += 0 if ahead else MEMORY * ceil_div(loads, _LOADS_IN_FLIGHT)

        warps = ceil_div(rows * lanes, WARP)
        together = max(warps / (device.cores * SCHEDULERS), lanes / (WARP * SCHEDULERS), 1)
        resident = REGISTERS_PER_CORE / (WARP * SCHEDULERS) // min(most - free + 2 * loads, most)
        alone = max(latency, issued) + min(latency, issued) / 2
        fed = max(alone, _BUSY_MEMORY / max(ahead, 1) * bool(loads))
        busy = issued * together
        if program.matmuls:  # All warps wait at the same barriers, so none hides another's latency.
            busy = max(busy, issued * LONE_WARP) + latency
        seconds = CYCLE_SECONDS * max(fed * math.ceil(together / resident), busy)
        idle = REGISTERS_PER_CORE * device.cores // max(rows * lanes, 1) - (most - free)
        scalars = self.scalars + loads + stores + state
        has_a_core = (lanes > WARP and rows <= device.cores) or bool(program.matmuls)
        cells = device.card.shared_bytes // 4 if has_a_core else BLOCK_CELLS
        plan = TeamPlan(self.team, reloaded, scalars, alone, seconds, free, min(idle, free), cells)
        return replace(
            plan,
            has_matmuls=bool(program.matmuls),
            nodes=program.size,
            is_crowded=lanes <= WARP and warps > _ROOMY_WARPS * device.cores,
            spilled=spilled,
        )

    def _allocate_consts(self, free: int) -> tuple[frozenset[int], int]:
        """Gives registers to the smallest consts. Returns the others, and the registers left."""
        program, reloaded = self.program, set()
        for number, port in sorted(enumerate(program.consts), key=lambda it: it[1].node.size):
            size = (
                0
                if port.node in self.tables or port.node not in self.read
                else self._registers(port.node)
            )
            self.scalars += size
            if size <= free - _SPARE_REGISTERS:
                free -= size
            else:
                reloaded.add(number)
        return frozenset(reloaded), free
