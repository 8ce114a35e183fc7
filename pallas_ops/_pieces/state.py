"""Sorts a row program's carries into its state, which pieces must agree on, and its totals."""

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._rows.ir import Factor, Node, Port, Program, Shape

_COMBINERS = ("add", "max", "min", "and", "or")


def totals_of(program: Program) -> dict[int, str]:
    """By number, the carries that nothing reads but their own update, each with its combiner."""
    read = [*(arg for node in program.nodes for arg in node.args), *program.nexts]
    readers = Counter([*read, *(port.node for port in program.ys)])
    return {
        number: after.detail
        for number, (port, after) in enumerate(zip(program.carries, program.nexts, strict=True))
        if after.op == "map" and after.detail in _COMBINERS and port.node in after.args
        if readers[port.node] == readers[after] == 1
    }


def state_of(program: Program) -> list[int]:
    """The numbers of the other carries."""
    totals = totals_of(program)
    return [number for number in range(len(program.carries)) if number not in totals]


def never_forgets(program: Program) -> bool:
    """Whether its state has a chain of random keys, or a counter or sum that the step reads."""
    inputs = [port.node for port in (*program.carries, *program.xs)]
    sources = _sources(program, inputs)

    def is_sum(number: int, node: Node) -> bool:
        while node.op == "map" and node.detail in ("add", "sub"):
            feeding = [arg for arg in node.args if sources.get(arg, 0) >> number & 1]
            if len(feeding) != 1 or (node.detail == "sub" and feeding[0] is node.args[1]):
                return False
            (node,) = feeding
        return node is inputs[number]

    def is_key(number: int) -> bool:
        carry = inputs[number]
        return carry.dtype == np.uint32 and not sources[carry] >> len(program.carries)

    return any(is_key(it) or is_sum(it, program.nexts[it]) for it in state_of(program))


def _sources(program: Program, inputs: Sequence[Node]) -> dict[Node, int]:
    """For each node, a bit for each of the inputs that it depends on, over any number of steps."""
    sources, before = {node: 1 << i for i, node in enumerate(inputs)}, None
    while sources != before:
        before = dict(sources)
        for node in program.nodes:
            sources[node] = functools.reduce(
                operator.or_, (sources.get(arg, 0) for arg in node.args), 0
            )
        for port, after in zip(program.carries, program.nexts, strict=True):
            sources[port.node] |= sources.get(after, 0)
    return sources


def in_every_row(node: Node, rows: Shape, leading: Sequence[Factor] = ()) -> Port:
    """A port whose array is (*leading, *rows, the node's elements)."""
    parallel = (Factor(size, axis) for axis, size in enumerate(rows))
    return Port(node, (*leading, *parallel, Factor(node.size, None)))


def with_pieces(program: Program, count: int) -> Program:
    """The program with one more parallel axis, along which each piece has carries of its own."""
    pieces = [Factor(count, len(program.rows))]
    carries = tuple(in_every_row(port.node, program.rows, pieces) for port in program.carries)
    return replace(program, rows=(*program.rows, count), carries=carries)
