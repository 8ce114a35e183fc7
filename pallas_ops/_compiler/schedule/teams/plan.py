"""Estimates what a row program takes with some number of lanes for each row, and picks one."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.kernel_ir.arrays import Storage
from pallas_ops._compiler.kernel_ir.lanes import LEAST_DEALT, Team
from pallas_ops._compiler.kernel_ir.scalarise import MOST_SELECTED, Unrolled
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.kernel_ir.wishes import MOST_SCALARS, Wishes
from pallas_ops._compiler.row_ir.builder import is_in_order
from pallas_ops._compiler.row_ir.ir import Node, Program, nested
from pallas_ops._compiler.row_ir.maps import BRANCHING, MAPS
from pallas_ops._runtime.device import (
    CYCLE_SECONDS,
    REGISTERS_PER_CORE,
    REGISTERS_PER_THREAD,
    WARP,
    Device,
)
from pallas_ops._runtime.sizes import ceil_div, next_power_of_2

from .cells import BLOCK_CELLS, TooManyCellsError
from .distribution import avoided_axes, best_axis, is_in_one_lane
from .scalarise import TeamScalariser, scalarised
from .storage import stored_arrays

MOST_LANES = 1024
FETCHED_REGISTERS = 128  # the most that hold the inputs of this step and later ones
_SCHEDULERS = 4  # of a multiprocessor
_DEPENDENT = 4  # cycles from an instruction to one that uses its result
_SHUFFLE, _WARP_EXCHANGE, _BLOCK_EXCHANGE, _MEMORY = 30, 45, 90, 600  # cycles
_ACCESS = 3  # cycles for a stream's element
_CACHED_RELOAD, _RELOAD, _CACHED_BYTES = 8, 50, 96 * 1024  # for a const that is read at every step
_CACHED_MEMORY = 150  # cycles for a global array's element, which half of all reads do not need
_BUSY_MEMORY = 1000  # cycles for a load that no cache serves
_LOADS_IN_FLIGHT = 16
_SPARE_REGISTERS = 24
_LONGEST_STRIPE = 32


@dataclass(frozen=True)
class TeamPlan:
    team: Team
    reloaded: frozenset[int]  # consts that take no registers
    scalars: int  # operations in the step's code
    latency: float  # cycles from one step to the next, in a warp that runs alone
    seconds: float  # for a step of all rows
    free_registers: int  # beside the carries and consts
    idle_registers: int  # of those, how many it can take before some rows must wait for others
    most_cells: int  # of shared memory, for a block
    startup_seconds: float = 0

    @property
    def lanes(self) -> int:
        return self.team.lanes

    @property
    def slowness(self) -> float:
        """What `seconds` leaves out: long code spills registers, and misses its cache."""
        size = self.scalars / 10_000
        return 1 + size + 1.5 * size**4

    @property
    def strategy(self) -> str:
        return "thread" if self.lanes == 1 else "warp" if self.lanes <= WARP else "block"

    def unrolled(
        self, program: Program, stored: Sequence[Storage]
    ) -> tuple[TeamScalariser, Unrolled]:
        strides = tuple(tuple(storage.strides) for storage in stored)
        return scalarised(program, self.team, strides, self.reloaded, self.most_cells)


class _Cost(NamedTuple):
    issued: float  # instructions
    latency: float  # cycles until the result


def best_plan(program: Program, shards: int, target: Target) -> TeamPlan | None:
    """The fastest that compiles soon enough, or the nearest to a tactic's team."""
    ranked = candidates(program, shards, target.wishes, target.device)
    return next((plan for plan in ranked if _fits_shared_memory(program, plan)), None)


@functools.lru_cache(maxsize=16)
def candidates(program: Program, shards: int, wishes: Wishes, device: Device) -> list[TeamPlan]:
    """The best come first. None has been unrolled, so their exchanges may not fit."""

    def rank(plan: TeamPlan) -> tuple[float, ...]:
        cost = plan.seconds * plan.slowness
        if not wishes.lanes:
            return max(plan.scalars, wishes.quick_scalars), cost
        stripes = abs(plan.team.stripe - wishes.stripe) if wishes.stripe else 0
        return abs(math.log(plan.lanes / wishes.lanes)), stripes, cost

    rows = math.prod(program.rows) // shards
    found = filter(None, (_Estimate(program, team, device).plan(rows) for team in _teams(program)))
    return sorted((plan for plan in found if plan.scalars <= MOST_SCALARS), key=rank)


def _fits_shared_memory(program: Program, plan: TeamPlan) -> bool:
    if plan.lanes > 1:
        try:
            plan.unrolled(program, stored_arrays(program, plan.lanes, 1, len(program.rows) - 1))
        except TooManyCellsError:
            return False
    return True


def _teams(program: Program) -> Iterator[Team]:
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


@functools.lru_cache(maxsize=1)
def _uses(program: Program) -> tuple[set[Node], set[Node]]:
    """The tables that a program looks things up in, and all nodes that it reads."""
    nodes, results = list(nested(program.nodes)), [port.node for port in program.ys]
    tables = {node.args[0] for node in nodes if node.op == "take"}
    return tables, {arg for node in nodes for arg in node.args}.union(program.nexts, results)


class _Estimate:
    def __init__(self, program: Program, team: Team, device: Device) -> None:
        self.program, self.team, self.lanes, self.device = program, team, team.lanes, device
        self.avoided = avoided_axes(program)
        self.exchange = _WARP_EXCHANGE if self.lanes <= WARP else _BLOCK_EXCHANGE
        self.scalars = 0
        self.unoverlapped = 0.0  # cycles
        self.stored = {port.node for port in (*program.consts, *program.xs)}
        self.tables, self.read = _uses(program)
        # When each value that depends on a carry is ready.
        self.ready = {port.node: 0.0 for port in program.carries}

    def plan(self, rows: int) -> TeamPlan | None:
        program, lanes, device = self.program, self.lanes, self.device
        issued = self._follow(program.nodes)
        xs = [port for port in program.xs if not self._is_read_in_place(port.node)]
        state, loads, stores = (
            sum(self._registers(port.node) for port in ports)
            for ports in (program.carries, xs, program.ys)
        )
        most = min(REGISTERS_PER_CORE // lanes, REGISTERS_PER_THREAD)
        free = most - _SPARE_REGISTERS - state
        if free < 0:
            return None

        reloaded, free = self._allocate_consts(free)
        again = [program.consts[number].node for number in reloaded]
        is_cached = sum(node.size * node.dtype.itemsize for node in again) <= _CACHED_BYTES
        issued += (_CACHED_RELOAD if is_cached else _RELOAD) * sum(map(self._registers, again))
        # A stripe's accesses are strided, so each takes several turns.
        issued += _ACCESS * (loads + stores) * (2 * self.team.stripe - 1)
        latency = max((self.ready.get(node, 0) for node in program.nexts), default=0)
        latency = max(latency, self.unoverlapped)
        ahead = min(free, FETCHED_REGISTERS) // max(2 * loads, 1)
        latency += 0 if ahead else _MEMORY * ceil_div(loads, _LOADS_IN_FLIGHT)

        warps = ceil_div(rows * lanes, WARP)
        together = max(warps / (device.cores * _SCHEDULERS), lanes / (WARP * _SCHEDULERS), 1)
        resident = REGISTERS_PER_CORE / (WARP * _SCHEDULERS) // min(most - free + 2 * loads, most)
        alone = max(latency, issued) + min(latency, issued) / 2
        fed = max(alone, _BUSY_MEMORY / max(ahead, 1) * bool(loads))
        seconds = CYCLE_SECONDS * max(fed * math.ceil(together / resident), issued * together)
        idle = REGISTERS_PER_CORE * device.cores // max(rows * lanes, 1) - (most - free)
        scalars = self.scalars + loads + stores + state
        has_a_core = lanes > WARP and rows <= device.cores
        cells = device.card.shared_bytes // 4 if has_a_core else BLOCK_CELLS
        return TeamPlan(self.team, reloaded, scalars, alone, seconds, free, min(idle, free), cells)

    def _allocate_consts(self, free: int) -> tuple[frozenset[int], int]:
        """The smallest get registers. Returns the others, and the registers left."""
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

    def _is_read_in_place(self, node: Node) -> bool:
        return node in self.tables and node.size > MOST_SELECTED * self.lanes

    def _axis(self, node: Node) -> int | None:
        return best_axis(node.shape, self.lanes, self.avoided[node])

    def _count(self, node: Node) -> int:
        """The scalars that it takes in each lane."""
        if node.home is not None:
            return 0
        axis = self._axis(node)
        if axis is None or not node.size:
            return node.size
        return node.size // node.shape[axis] * self.team.scalars(node.shape[axis])

    def _registers(self, node: Node) -> int:
        return self._count(node) * ceil_div(node.dtype.itemsize, 4)

    def _is_dealt(self, node: Node) -> bool:
        return node not in self.stored and self._axis(node) is not None

    def _follow(self, nodes: Sequence[Node]) -> float:
        total = 0.0
        for node in nodes:
            if node.op == "constant" or (node.op == "move" and self.stored.issuperset(node.args)):
                self.stored.add(node)
                continue
            issued, latency = self._cost(node)
            total += issued
            if waits := [self.ready[arg] for arg in node.args if arg in self.ready]:
                self.ready[node] = max(waits) + latency
        return total

    def _cost(self, node: Node) -> _Cost:
        count = self._count(node)
        match node.op:
            case "map":
                self.scalars += count
                each = MAPS[node.detail].instructions * ceil_div(node.args[-1].dtype.itemsize, 4)
                self.unoverlapped += count * each * _DEPENDENT * (node.detail in BRANCHING)
                is_slow = node.args[-1].dtype == np.float64
                turns = self.device.card.float64_slowness // 2 if is_slow else 1
                return _Cost(count * each * turns, each * max(_DEPENDENT, 2 * turns))
            case "move" if any(map(self._is_dealt, node.args)) and not is_in_order(node.detail):
                share = self._share_exchanged(node) if self.team.stripe > 1 else 1
                count = math.ceil(share * min(count, sum(arg.size for arg in node.args)))
                self.scalars += 2 * count
                return _Cost((3 if self.team.stripe == 1 else 8) * count, self.exchange)
            case "reduce":
                return self._reduction(node, count)
            case "put":
                count = self._count(node.args[1])
                self.scalars += 3 * count
                return _Cost(_ACCESS * count, 0)
            case "take" if node.args[0].home is not None:
                self.scalars += 2 * count
                return _Cost(_ACCESS * count, _CACHED_MEMORY)
            case "take" if node.args[0] in self.stored and self._is_read_in_place(node.args[0]):
                self.scalars += 4 * count
                return _Cost(4 * count, _MEMORY)
            case "take":
                is_selected = self.lanes == 1
                count *= 2 * len(node.detail.offsets) if is_selected else 4
                self.scalars += count
                return _Cost(count, self.exchange)
            case "loop":
                return self._inner_loop(node)
        return _Cost(0, 0)

    def _share_exchanged(self, move: Node) -> float:
        """The share of its elements that leave their stripe, if it shifts along the last axis."""
        if any(self._axis(node) != len(node.shape) - 1 for node in move.args if node.size > 4):
            return 1
        if self._axis(move) != len(move.shape) - 1:
            return 1
        places = [np.arange(arg.size) % max(arg.shape[-1:], default=1) for arg in move.args]
        moved = np.abs(np.concatenate(places)[move.detail] - np.arange(move.shape[-1]))
        return float(np.minimum(np.median(moved) / self.team.stripe, 1))

    def _reduction(self, node: Node, count: int) -> _Cost:
        (source,) = node.args
        terms = self._count(source)
        self.scalars += terms
        latency = _DEPENDENT * (terms / max(count, 1) / 4 + 2)
        if self._axis(source) not in node.detail.axes:
            return _Cost(terms / 2, latency)
        if is_in_one_lane(self.program, node):
            terms = count * source.size // node.size
            self.scalars += 2 * terms
            return _Cost(3 * terms, self.exchange + _DEPENDENT * terms / count / 4)
        turns = math.log2(min(self.lanes, WARP))
        shuffles = node.size * (turns if node.size < LEAST_DEALT else 2)
        shuffles += count * (self.lanes // WARP)
        self.scalars += int(2 * shuffles)
        latency += turns * _SHUFFLE + self.exchange * (self.lanes > WARP)
        return _Cost(terms / 2 + 3 * shuffles, latency)

    def _inner_loop(self, node: Node) -> _Cost:
        inner = node.detail
        self.ready |= dict.fromkeys(inner.carries, 0)
        outer = {arg: self.ready.pop(arg) for arg in node.args if arg in self.ready}
        issued = self._follow(inner.nodes)
        self.ready |= outer
        latency = max(self.ready.get(after, 0) for after in inner.nexts)
        return _Cost(inner.length * issued, inner.length * latency)
