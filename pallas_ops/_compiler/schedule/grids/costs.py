"""What one point's step costs, beside its exchanges."""

import functools
import math
from collections.abc import Sequence

from pallas_ops._compiler.kernel_ir.lanes import Team
from pallas_ops._compiler.row_ir.ir import Node, Program, nested
from pallas_ops._compiler.row_ir.maps import BOOL
from pallas_ops._compiler.schedule.teams.costs import ACCESS, Cost, Costs
from pallas_ops._runtime.device import Device

from .jam import EXCHANGES, by_point, levels
from .scalarise import MOST_SELECTED

_CACHED_LOAD = 40  # cycles
_HELD_CONST = 48  # registers, beyond which a point reads a const again at each step
SPARE_REGISTERS = 26


class PointCosts(Costs):
    """The cost of one point's step. It omits fixed work, which is done before the loop."""

    def __init__(self, program: Program, team: Team, device: Device) -> None:
        nodes, self.differing = list(nested(program.nodes)), by_point(program)
        self.fixed = {port.node for port in program.consts}
        for node in nodes:
            if node.op not in (*EXCHANGES, "loop") and self.fixed.issuperset(node.args):
                self.fixed.add(node)
        self.positional = set[Node]()  # what depends on nothing but a point's place
        for node in nodes:
            if node.op != "loop" and self.positional.issuperset(node.args):
                self.positional.add(node)
        self.looked_up = 0  # loads of elements at computed places
        super().__init__(program, team, device)

        carries = [port.node for port in program.carries]
        inner = [it for node in nodes if node.op == "loop" for it in node.detail.carries]
        self.state = max(self._held(carries), self._held(inner))
        self.reloaded = frozenset(
            number
            for number, (node, _) in enumerate(program.consts)
            if node not in self.tables and self._registers(node) > _HELD_CONST
        )
        again = [program.consts[number].node for number in self.reloaded]
        self.looked_up += sum(map(self._registers, again))
        moving = [node for node in nodes if node not in self.fixed and node.op != "loop"]
        kept = self.fixed.intersection(arg for node in moving for arg in node.args)
        kept = {self._source(node) for node in kept}.difference(self.tables, again)
        self.consts = self._held([port.node for port in program.consts if port.node not in again])
        self.streams = self._held([port.node for port in (*program.xs, *program.ys)])
        self.dense_streams = self.streams - self._held(
            [it for it in nodes if it.op == "placed" and 2 * it.size < math.prod(program.rows)]
        )
        # Selects by a point's place, most of which fold where its patch is aligned.
        self.walls = self._held(
            [
                it
                for it in moving
                if it.op == "map" and it.detail == "select" and it.args[0] in self.positional
            ]
        )
        computed = (self._registers(node) for node in moving if node.op == "map")
        # A step's results are live beside its state, and flags fit in predicate registers.
        self.registers = 1.4 * self.state + self._held([it for it in kept if it.dtype != BOOL])
        self.registers += 2 * self._held([port.node for port in program.xs])
        self.registers += sum(node.op == "take" for node in moving if node in self.differing)
        self.temporaries = min(2 * max(computed, default=0), _HELD_CONST)
        self.latency = max((self.ready.get(node, 0) for node in program.nexts), default=0)

    def _source(self, node: Node) -> Node:
        return self._source(node.args[0]) if node.op == "move" and len(node.args) == 1 else node

    def _held(self, nodes: Sequence[Node]) -> int:
        own = (node.args[0] if node.op == "placed" else node for node in nodes)
        return sum(self._registers(node) for node in own if node in self.differing)

    def _cost(self, node: Node) -> Cost:
        count = self._count(node)
        if node.op == "gathered":
            self.stored.add(node)
            return Cost(0, 0)
        if node.op == "take" and node.args[0] in self.stored and node.args[0].size > MOST_SELECTED:
            self.scalars += 2 * count
            cost = Cost(ACCESS * count, _CACHED_LOAD)
            self.looked_up += count * (node not in self.fixed)
        else:
            cost = super()._cost(node)
        if node.op == "map":  # An operand that is still in the mailbox is loaded as it is read.
            self.looked_up += sum(
                min(count, self._source(arg).size)
                for arg in node.args
                if arg in self.stored and arg not in self.fixed and arg not in self.differing
            ) * (count > 1)
        return Cost(0, 0) if node in self.fixed else cost


@functools.lru_cache(maxsize=32)
def point_costs(program: Program, team: Team, device: Device) -> PointCosts:
    return PointCosts(program, team, device)


def waits(nodes: Sequence[Node]) -> int:
    """How often a body waits for other points."""
    own = sum(any(node.op in EXCHANGES for node in level) for level in levels(nodes))
    return own + sum(it.detail.length * waits(it.detail.nodes) for it in nodes if it.op == "loop")
