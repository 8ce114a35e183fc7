"""Estimates what a row program takes with some number of lanes for each row, and picks one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .._core.device import Device
from .._core.sizes import ceil_div, next_power_of_2
from .._loops.ops import Op
from .builder import is_in_order
from .ir import Node, Program, nested
from .lanes import WARP, best_axis
from .maps import MAPS
from .rules import RULES
from .scalarise import reduced_axes

CYCLE_SECONDS = 0.57e-9
MOST_LANES = 1024
_SCHEDULERS, _REGISTERS = 4, 64 * 1024  # of a multiprocessor
_DEPENDENT = 4  # cycles from an instruction to one that uses its result
_SHUFFLE, _WARP_EXCHANGE, _BLOCK_EXCHANGE, _MEMORY = 30, 45, 90, 600  # cycles
_SPARE_REGISTERS = 24
_SHARED_CELLS = 12 * 1024


def instructions(op: Op) -> float:
    """For each element."""
    if op.name == "inner_loop":
        return op.params["loop"].length * sum(map(instructions, op.params["loop"].ops))
    if op.name in RULES and RULES[op.name].is_move:
        return 0
    return MAPS[op.name].instructions if op.name in MAPS else {"logistic": 18}.get(op.name, 1)


@dataclass(frozen=True)
class Plan:
    lanes: int
    reloaded: frozenset[int]  # consts that take no registers
    scalars: int  # operations in the step's code
    latency: float  # cycles from one step to the next, in a warp that runs alone
    seconds: float  # for a step of all rows
    free_registers: int  # beside the carries and consts

    @property
    def strategy(self) -> str:
        return "thread" if self.lanes == 1 else "warp" if self.lanes <= WARP else "block"


def plans(program: Program, rows: int, device: Device) -> list[Plan]:
    """All whose carries fit in registers, fastest first."""
    nodes = [*nested(program.nodes), *(each.node for each in program.carries)]
    longest = max((size for node in nodes for size in node.shape), default=1)
    most = min(next_power_of_2(longest), MOST_LANES) if best_axis((longest,), 2) == 0 else 1
    found = (_Estimate(program, 1 << i).plan(rows, device) for i in range(most.bit_length()))
    return sorted((each for each in found if each), key=lambda each: each.seconds)


class _Estimate:
    def __init__(self, program: Program, lanes: int) -> None:
        self.program, self.lanes, self.avoided = program, lanes, reduced_axes(program)
        self.scalars = self.cells = 0
        self.stored = {each.node for each in (*program.consts, *program.xs)}
        # When each value that depends on a carry is ready.
        self.ready = {each.node: 0.0 for each in program.carries}

    def plan(self, rows: int, device: Device) -> Plan | None:
        program, lanes = self.program, self.lanes
        issued = self._follow(program.nodes)
        state = sum(self._registers(each.node) for each in program.carries)
        free = min(_REGISTERS // lanes, 255) - _SPARE_REGISTERS - state
        if free < 0 or self.cells * max(WARP // lanes, 1) > _SHARED_CELLS:
            return None

        reloaded, taken = (
            set(),
            {node.args[0] for node in nested(program.nodes) if node.op == "take"},
        )
        for number, port in sorted(enumerate(program.consts), key=lambda it: it[1].node.size):
            size = 0 if port.node in taken else self._registers(port.node)
            self.scalars += size
            if size <= free - _SPARE_REGISTERS:
                free -= size
            else:
                reloaded.add(number)
                issued += 4 * size
        loads, stores = (
            sum(self._registers(each.node) for each in side) for side in (program.xs, program.ys)
        )
        issued += 3 * (loads + stores)
        latency = max((self.ready.get(each, 0) for each in program.nexts), default=0)
        latency += _MEMORY * (2 * loads > free) * ceil_div(loads, max(free, 8))

        warps = ceil_div(rows * lanes, WARP)
        together = max(warps / (device.cores * _SCHEDULERS), lanes / (WARP * _SCHEDULERS), 1)
        alone = max(latency, issued) + min(latency, issued) / 2
        seconds = CYCLE_SECONDS * max(alone, issued * together)
        scalars = self.scalars + loads + stores + state
        return Plan(lanes, frozenset(reloaded), scalars, alone, seconds, free)

    def _count(self, node: Node) -> int:
        """The scalars that it takes in each lane."""
        axis = best_axis(node.shape, self.lanes, self.avoided[node])
        if axis is None or not node.size:
            return node.size
        return node.size // node.shape[axis] * ceil_div(node.shape[axis], self.lanes)

    def _registers(self, node: Node) -> int:
        return self._count(node) * ceil_div(node.dtype.itemsize, 4)

    def _is_spread(self, node: Node) -> bool:
        return node not in self.stored and best_axis(node.shape, self.lanes) is not None

    def _follow(self, nodes: Sequence[Node]) -> float:
        total = 0.0
        for node in nodes:
            if node.op == "constant" or (node.op == "move" and self.stored.issuperset(node.args)):
                self.stored.add(node)
                continue
            issued, latency = self._cost(node)
            total += issued
            if waits := [self.ready[each] for each in node.args if each in self.ready]:
                self.ready[node] = max(waits) + latency
        return total

    def _cost(self, node: Node) -> tuple[float, float]:
        """Instructions, and cycles until its result."""
        exchange = _WARP_EXCHANGE if self.lanes <= WARP else _BLOCK_EXCHANGE
        count = self._count(node)
        match node.op:
            case "map":
                self.scalars += count
                each = MAPS[node.detail].instructions * (
                    2 if node.args[-1].dtype.itemsize == 8 else 1
                )
                return count * each, each * _DEPENDENT
            case "move" if any(map(self._is_spread, node.args)) and not is_in_order(node.detail):
                count = min(count, sum(each.size for each in node.args))
                self.scalars += 2 * count
                self.cells += sum(self._count(each) for each in node.args) * self.lanes // 2
                return 3 * count, exchange
            case "reduce":
                terms, (source,) = self._count(node.args[0]), node.args
                self.scalars += terms
                latency = _DEPENDENT * (terms / max(count, 1) / 4 + 2)
                if (
                    best_axis(source.shape, self.lanes, self.avoided[source])
                    not in node.detail.axes
                ):
                    return terms / 2, latency
                turns = math.log2(min(self.lanes, WARP))
                shuffles = node.size * (turns if node.size < 5 else 2) + count * (
                    self.lanes // WARP
                )
                self.scalars += int(2 * shuffles)
                return terms / 2 + 3 * shuffles, latency + turns * _SHUFFLE + exchange * (
                    self.lanes > WARP
                )
            case "take":
                is_selected = self.lanes == 1 and len(node.detail.offsets) <= 32
                count *= 2 * len(node.detail.offsets) if is_selected else 4
                self.scalars += count
                return count, exchange
            case "loop":
                inner = node.detail
                self.ready |= dict.fromkeys(inner.carries, 0)
                outer = {each: self.ready.pop(each) for each in node.args if each in self.ready}
                issued = self._follow(inner.nodes)
                self.ready |= outer
                return inner.length * issued, inner.length * max(
                    self.ready.get(each, 0) for each in inner.nexts
                )
        return 0, 0
