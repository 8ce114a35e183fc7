"""Unroll-and-jam over points: makes one team compute several, and groups their exchanges.

Each node that differs among points is copied for each of the team's points. A body is then ordered
by *level*, the number of exchanges that a node must wait for, so that a level shares one wait.

The result is a row program with these further operations.

    place      the number that the kernel's writer knows as `detail`
    half       0 and 1 in turn, at each run of its body: which side of a double buffer to use
    offer      writes its second argument for other threads, to the half that its first names
    received   the value of an `offer`, from the thread that is `detail` further on in the block
    gathered   all points' values. Its arguments are a half, and each of the team's own
    total      the reduction of all teams' `offer`, whose `detail` is the combiner
"""

import abc
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pallas_ops._compiler.row_ir.builder import Builder
from pallas_ops._compiler.row_ir.ir import Node, Port, Program, live, nested
from pallas_ops._compiler.row_ir.maps import INT32

EXCHANGES = ("neighbour", "total", "gathered")


class Origin(NamedTuple):
    port: int  # among the inputs and results of the program for one point
    point: int | None  # among the team's, or None for a port that they share


class Jammed(NamedTuple):
    program: Program
    origins: Sequence[Origin]  # of its inputs and results


def by_point(program: Program) -> set[Node]:
    """The nodes that differ among points, by iteration to a fixed point."""
    assert program.points
    found = {port.node for port in program.inputs if program.points.axis in port.axes}
    nodes, count = list(nested(program.nodes)), -1
    while count != (count := len(found)):
        for node in nodes:
            if node.op == "loop":
                sources = zip(node.detail.carries, node.args, node.detail.nexts, strict=False)
                found.update(carry for carry, *given in sources if not found.isdisjoint(given))
            elif node.op == "result":
                found.update([node] * (node.args[0].detail.carries[node.detail] in found))
            elif node.op not in ("total", "gathered"):
                found.update([node] * (node.op == "coordinate" or not found.isdisjoint(node.args)))
    return found


def levels(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Yields a body's nodes by level. An inner loop also starts one, since all points share it."""
    found: dict[Node, int] = {}
    for node in nodes:
        latest = max((found.get(arg, 0) for arg in node.args), default=0)
        found[node] = latest + (node.op in (*EXCHANGES, "loop"))
    for _, level in itertools.groupby(sorted(nodes, key=found.__getitem__), found.get):
        yield list(level)


class Jam(abc.ABC):
    def __init__(self, program: Program, count: int) -> None:
        assert program.points
        self.program, self.count, self.shape = program, count, program.points.shape
        self.builder, self.differing = Builder(), by_point(program)
        self.copies: dict[tuple[Node, int | None], Node] = {}

    @abc.abstractmethod
    def _half(self) -> Node: ...

    @abc.abstractmethod
    def _send(self, exchange: Node, half: Node) -> None:
        """Starts an exchange. Those of a level all start before any is read."""

    @abc.abstractmethod
    def _receive(self, exchange: Node, point: int | None) -> Node: ...

    def _coordinate(self, point: int, axis: int) -> Node:
        return self.place("coordinate", point, axis)

    def points_of(self, node: Node) -> Sequence[int | None]:
        return range(self.count) if node in self.differing else [None]

    def copy(self, node: Node, point: int | None) -> Node:
        return self.copies[node, point if node in self.differing else None]

    def place(self, *name: object, dtype: object = INT32) -> Node:
        return self.builder.across("place", (), dtype, (), name)

    def run(self) -> Jammed:
        program, origins = self.program, list[Origin]()
        for node, _ in program.inputs:
            self.copies |= {(node, point): replace(node) for point in self.points_of(node)}
        self._follow(program.nodes)
        numbers = itertools.count()

        def copied(ports: Sequence[Port]) -> tuple[Port, ...]:
            made = []
            for (node, factors), number in zip(ports, numbers, strict=False):
                assert program.points
                is_own = node.op == "placed" or program.points.axis in Port(node, factors).axes
                for point in range(self.count) if is_own else [None]:
                    made.append(Port(self.copy(node, point), factors))
                    origins.append(Origin(number, point))
            return tuple(made)

        parts = program.consts, program.carries, program.xs, program.carries, program.ys
        consts, carries, xs, _, ys = map(copied, parts)
        pairs = zip(program.carries, program.nexts, strict=True)
        nexts = tuple(
            self.copy(it, point) for port, it in pairs for point in self.points_of(port.node)
        )
        nodes = live(self.builder.nodes, [*nexts, *(port.node for port in ys)])
        return Jammed(
            Program(program.rows, consts, carries, xs, nodes, nexts, ys, program.is_reproducible),
            origins,
        )

    def _follow(self, nodes: Sequence[Node]) -> None:
        half = self._half() if any(node.op in EXCHANGES for node in nodes) else None
        for level in levels(nodes):
            for node in level:
                if half and node.op in EXCHANGES:
                    self._send(node, half)
            for node in (each for each in level if each.op == "loop"):
                self._loop(node)
            # Finishing one point before the next keeps fewer values in registers.
            for point, node in itertools.product([None, *range(self.count)], level):
                if node.op != "loop" and (point is None) != (node in self.differing):
                    self.copies[node, point] = self._value(node, point)

    def _value(self, node: Node, point: int | None) -> Node:
        if node.op in EXCHANGES:
            return self._receive(node, point)
        if node.op == "result":
            return self.copies[node.args[0].detail.carries[node.detail], point]
        if node.op == "coordinate":
            return self.builder.reshape(self._coordinate(point or 0, node.detail), node.shape)
        self.builder.nodes.append(
            replace(node, args=tuple(self.copy(it, point) for it in node.args))
        )
        return self.builder.nodes[-1]

    def _loop(self, node: Node) -> None:
        """Copies an inner loop. Its carries then stand for its results."""
        inner = node.detail
        parts = zip(inner.carries, node.args, inner.nexts, strict=False)
        copies = [(*part, point) for part in parts for point in self.points_of(part[0])]
        names = [(carry, point) for carry, _, _, point in copies]

        def step(carries: list[Node]) -> list[Node]:
            self.copies.update(zip(names, carries, strict=True))
            self._follow(inner.nodes)
            return [self.copy(after, point) for _, _, after, point in copies]

        init = [self.copy(start, point) for _, start, _, point in copies]
        results = self.builder.loop(inner.length, init, step, inner.is_open)
        self.copies.update(zip(names, results, strict=True))
