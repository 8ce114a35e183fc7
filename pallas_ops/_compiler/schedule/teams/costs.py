"""A team's cost model: the instructions and the latency of each operation of a row program."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.kernel_ir.lanes import LEAST_DEALT, Team
from pallas_ops._compiler.kernel_ir.scalarise import MOST_SELECTED
from pallas_ops._compiler.row_ir.ir import Node, Program, is_in_order, nested
from pallas_ops._compiler.row_ir.maps import BRANCHING, MAPS
from pallas_ops._runtime.device import WARP, Device
from pallas_ops._runtime.sizes import ceil_div

from . import fragments
from .distribution import avoided_axes, best_axis, is_in_one_lane
from .matmul import panel_cells, shares_of

ACCESS, MEMORY = 3, 600  # cycles to issue a load or a store, and for a load to return
_DEPENDENT = 4  # cycles from an instruction to one that uses its result
_SHUFFLE, _WARP_EXCHANGE, _BLOCK_EXCHANGE = 30, 45, 90  # cycles
_MMA, _MMA_LATENCY, _SHARED_WORD = 6, 18, 3  # cycles, of which the first and last are to issue
_CACHED_MEMORY = 150  # cycles to read a global array, on average: half of all reads are dropped


class Cost(NamedTuple):
    issued: float  # instructions
    latency: float  # cycles until the result


@functools.lru_cache(maxsize=1)
def _uses(program: Program) -> tuple[set[Node], set[Node]]:
    """The tables that a program looks things up in, and all nodes that it reads."""
    nodes, results = list(nested(program.nodes)), [port.node for port in program.ys]
    tables = {node.args[0] for node in nodes if node.op == "take"}
    return tables, {arg for node in nodes for arg in node.args}.union(program.nexts, results)


class Costs:
    """The cost of one step in each lane, assuming that every branch is taken."""

    def __init__(self, program: Program, team: Team, device: Device) -> None:
        self.program, self.team, self.lanes, self.device = program, team, team.lanes, device
        self.avoided = avoided_axes(program)
        self.exchange = _WARP_EXCHANGE if self.lanes <= WARP else _BLOCK_EXCHANGE
        self.scalars = 0
        self.unoverlapped = 0.0  # cycles
        self.stored = {port.node for port in (*program.consts, *program.xs)}
        self.tables, self.read = _uses(program)
        # The cycle at which each value that depends on a carry is ready.
        self.ready = {port.node: 0.0 for port in program.carries}
        self.issued_by: dict[Node, float] = {}
        self.issued = self._follow(program.nodes)

    def _is_read_in_place(self, node: Node) -> bool:
        return node in self.tables and node.size > MOST_SELECTED * self.lanes

    def _axis(self, node: Node) -> int | None:
        return best_axis(node.shape, self.lanes, self.avoided[node])

    def _count(self, node: Node) -> int:
        """The number of scalars that a node takes in each lane."""
        if node.home is not None:
            return 0
        if self.program.matmuls and (layout := fragments.layout(node.shape, self.lanes)):
            return len(layout.positions)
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
            self.issued_by[node] = issued
            if waits := [self.ready[arg] for arg in node.args if arg in self.ready]:
                self.ready[node] = max(waits) + latency
        return total

    def _cost(self, node: Node) -> Cost:
        count = self._count(node)
        match node.op:
            case "map":
                self.scalars += count
                each = MAPS[node.detail].instructions * ceil_div(node.args[-1].dtype.itemsize, 4)
                self.unoverlapped += count * each * _DEPENDENT * (node.detail in BRANCHING)
                is_slow = node.args[-1].dtype == np.float64
                turns = self.device.card.float64_slowness // 2 if is_slow else 1
                return Cost(count * each * turns, each * max(_DEPENDENT, 2 * turns))
            case "move" if self.program.matmuls and node.size == sum(it.size for it in node.args):
                return Cost(0, 0)  # A transposed matrix has the same fragments.
            case "move" if any(map(self._is_dealt, node.args)) and not is_in_order(node.detail):
                share = self._share_exchanged(node) if self.team.stripe > 1 else 1
                count = math.ceil(share * min(count, sum(arg.size for arg in node.args)))
                self.scalars += 2 * count
                return Cost((3 if self.team.stripe == 1 else 8) * count, self.exchange)
            case "matmul":
                return self._matmul(node)
            case "reduce" if self.program.matmuls and fragments.matrix_axes(node.args[0].shape):
                return self._reduction_of_fragments(node, count)
            case "reduce":
                return self._reduction(node, count)
            case "put":
                count = self._count(node.args[1])
                self.scalars += 3 * count
                return Cost(ACCESS * count, 0)
            case "take" if node.args[0].home is not None:
                self.scalars += 2 * count
                return Cost(ACCESS * count, _CACHED_MEMORY)
            case "take" if node.args[0] in self.stored and self._is_read_in_place(node.args[0]):
                self.scalars += 4 * count
                return Cost(4 * count, MEMORY)
            case "take":
                is_selected = self.lanes == 1
                count *= 2 * len(node.detail.offsets) if is_selected else 4
                self.scalars += count
                return Cost(count, self.exchange)
            case "loop":
                return self._inner_loop(node)
        return Cost(0, 0)

    def _share_exchanged(self, move: Node) -> float:
        """The share of a move's elements that leave their stripe, for shifts of the last axis."""
        if any(self._axis(node) != len(node.shape) - 1 for node in move.args if node.size > 4):
            return 1
        if self._axis(move) != len(move.shape) - 1:
            return 1
        places = [np.arange(arg.size) % max(arg.shape[-1:], default=1) for arg in move.args]
        moved = np.abs(np.concatenate(places)[move.detail] - np.arange(move.shape[-1]))
        return float(np.minimum(np.median(moved) / self.team.stripe, 1))

    def _reduction(self, node: Node, count: int) -> Cost:
        (source,) = node.args
        terms = self._count(source)
        self.scalars += terms
        latency = _DEPENDENT * (terms / max(count, 1) / 4 + 2)
        if self._axis(source) not in node.detail.axes:
            return Cost(terms / 2, latency)
        if is_in_one_lane(self.program, node):
            terms = count * source.size // node.size
            self.scalars += 2 * terms
            return Cost(3 * terms, self.exchange + _DEPENDENT * terms / count / 4)
        turns = math.log2(min(self.lanes, WARP))
        shuffles = node.size * (turns if node.size < LEAST_DEALT else 2)
        shuffles += count * (self.lanes // WARP)
        self.scalars += int(2 * shuffles)
        latency += turns * _SHUFFLE + self.exchange * (self.lanes > WARP)
        return Cost(terms / 2 + 3 * shuffles, latency)

    def _reduction_of_fragments(self, node: Node, count: int) -> Cost:
        terms = self._count(node.args[0])
        sides = fragments.matrix_axes(node.args[0].shape) or ()
        if set(sides).isdisjoint(node.detail.axes):
            self.scalars += terms
            return Cost(terms / 2, _DEPENDENT * 2)
        shuffles = min(terms // 2, node.size) + count * self.lanes // WARP
        self.scalars += terms // 2 + 3 * shuffles
        return Cost(terms / 2 + 4 * shuffles, 3 * _SHUFFLE + self.exchange)

    def _matmul(self, node: Node) -> Cost:
        shares = shares_of(node, self.lanes)
        (_, _, down, across), steps = shares.dealt, shares.steps * shares.repeats
        products = down * across * steps * (3 if node.detail else 1)
        taken = steps * (4 * down + 2 * across)
        read = taken - steps * 4 * down * shares.has_its_rows
        written = shares.repeats * panel_cells(node, self.lanes) // self.lanes
        rounded = 2 * taken if node.detail else written + taken - read
        self.scalars += products + read // 4 + written + rounded
        issued = _MMA * products + _SHARED_WORD * (read + written) + rounded
        return Cost(issued, self.exchange + _MMA_LATENCY * steps)

    def _inner_loop(self, node: Node) -> Cost:
        inner = node.detail
        self.ready |= dict.fromkeys(inner.carries, 0)
        outer = {arg: self.ready.pop(arg) for arg in node.args if arg in self.ready}
        issued = self._follow(inner.nodes)
        self.ready |= outer
        # Work that depends on no carry of a counted loop is hoisted out of it.
        fixed = (it for it in inner.nodes if it not in self.ready and not inner.is_open)
        once = sum(self.issued_by.get(it, 0) for it in fixed)
        latency = max(self.ready.get(after, 0) for after in inner.nexts)
        return Cost(once + inner.length * (issued - once), inner.length * latency)
