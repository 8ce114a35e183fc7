"""Divides a row program's carries into the state, which pieces must agree on, and totals."""

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.row_ir.ir import Factor, Node, Port, Program, Shape

_COMBINERS = ("add", "max", "min", "and", "or")


def totals_of(program: Program) -> dict[int, str]:
    """The combiner of each total, by number. A total is a carry that only its update reads."""
    read = [*(arg for node in program.nodes for arg in node.args), *program.nexts]
    readers = Counter([*read, *(port.node for port in program.ys)])
    return {
        number: after.detail
        for number, (port, after) in enumerate(zip(program.carries, program.nexts, strict=True))
        if after.op == "map" and after.detail in _COMBINERS and port.node in after.args
        if readers[port.node] == readers[after] == 1
    }


def state_of(program: Program) -> list[int]:
    """The numbers of the carries that are not totals."""
    totals = totals_of(program)
    return [number for number in range(len(program.carries)) if number not in totals]


class EvidentSums(NamedTuple):
    """The evident counters and sums in a program's state. They must round at every step."""

    are_reset: bool  # Some step may reset one of the sums.
    are_endless: bool  # One is never reset, or is a chain of random keys, so it never forgets.


def sums_in(program: Program) -> EvidentSums:
    inputs = [port.node for port in program.carries]
    sources, state = _sources(program), state_of(program)

    def updates(number: int) -> frozenset[str]:
        """Which of "add" and "reset" the step does to a carry, if it does nothing else to it."""
        done = {inputs[number]: frozenset[str]()}
        for node in (each for each in program.nodes if each.op == "map"):
            operands = node.args[1:] if node.detail == "select" else node.args
            feeding = [arg for arg in operands if sources.get(arg, 0) >> number & 1]
            if not feeding or any(arg not in done for arg in feeding):
                continue
            before = frozenset[str]().union(*(done[arg] for arg in feeding))
            is_subtracted_from = node.detail == "sub" and operands[0] in done
            if node.detail == "select":
                done[node] = before.union(["reset"] * (len(feeding) == 1))
            elif len(feeding) == 1 and (node.detail == "add" or is_subtracted_from):
                done[node] = before | {"add"}
        return done.get(program.nexts[number], frozenset())

    found = list(map(updates, state))
    keys = (inputs[it] for it in state if inputs[it].dtype == np.uint32)
    has_keys = any(not sources[key] >> len(program.carries) for key in keys)
    return EvidentSums({"add", "reset"} in found, has_keys or {"add"} in found)


def reads_xs(program: Program) -> bool:
    """Whether the program's state depends on its xs."""
    sources = _sources(program)
    return any(
        sources[program.carries[it].node] >> len(program.carries) for it in state_of(program)
    )


def _sources(program: Program) -> dict[Node, int]:
    """For each node, a bit for each carry and x that it depends on, over any number of steps."""
    inputs = [port.node for port in (*program.carries, *program.xs)]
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
    """Adds a parallel axis for the pieces, along which each has carries of its own."""
    pieces = [Factor(count, len(program.rows))]
    carries = tuple(in_every_row(port.node, program.rows, pieces) for port in program.carries)
    return replace(program, rows=(*program.rows, count), carries=carries)
