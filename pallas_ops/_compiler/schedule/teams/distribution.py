"""Chooses the axis along which each array is dealt to a row's lanes."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator

from pallas_ops._compiler.kernel_ir.lanes import LEAST_DEALT
from pallas_ops._compiler.row_ir.ir import Node, Program, Shape, nested

type _Axis = tuple[Node, int]


@functools.lru_cache(maxsize=4096)
def best_axis(shape: Shape, lanes: int, avoided: frozenset[int] = frozenset()) -> int | None:
    """The axis that best fills the lanes, preferably not an avoided one. None means replicate."""
    filled = {axis: min(size, lanes) for axis, size in enumerate(shape) if size >= LEAST_DEALT}
    if lanes == 1 or not filled:
        return None
    ample = max(filled.values()) / 2
    return max(
        filled, key=lambda axis: (axis not in avoided and filled[axis] >= ample, filled[axis], axis)
    )


def is_in_one_lane(program: Program, reduction: Node) -> bool:
    """Whether one lane must reduce all terms of each result, so that every team rounds alike."""
    return (
        program.is_reproducible
        and reduction.dtype.kind == "f"
        and reduction.detail.combiner in ("add", "mul")
    )


@functools.lru_cache(maxsize=16)
def avoided_axes(program: Program) -> dict[Node, frozenset[int]]:
    """For each node, the axes that are reduced most often. Dealing those would cost exchanges.

    Union-find joins the axes that meet element by element, so that no array need be transposed.
    """
    nodes, carries = list(nested(program.nodes)), [port.node for port in program.carries]
    carries += [carry for node in nodes if node.op == "loop" for carry in node.detail.carries]
    everything = [*(port.node for port in program.inputs), *carries, *nodes]
    groups = {(node, axis): [(node, axis)] for node in everything for axis in _long_axes(node)}
    for pair in _meetings(program, nodes):
        small, large = sorted(map(groups.__getitem__, pair), key=len)
        if small is not large:
            large += small
            groups |= dict.fromkeys(small, large)

    costs = defaultdict[_Axis, float](float)
    for node in nodes:
        for axis in node.detail.axes if node.op == "reduce" else ():
            if group := groups.get((node.args[0], axis)):
                costs[group[0]] += 1
    # A tie goes to the last axis of a carry, which is the one that is stored contiguously.
    for first in {groups[node, axis][0] for node in carries for axis in _long_axes(node)[-1:]}:
        costs[first] -= 0.5

    def avoided(node: Node) -> frozenset[int]:
        own = {axis: costs[groups[node, axis][0]] for axis in _long_axes(node)}
        return frozenset([axis for axis, cost in own.items() if cost > min(own.values())])

    return {node: avoided(node) for node in everything}


def _meetings(program: Program, nodes: list[Node]) -> Iterator[tuple[_Axis, _Axis]]:
    """Yields the pairs of axes that meet element by element.

    An array in memory can be read along any axis, so it constrains no other.
    """
    stored = {port.node for port in (*program.consts, *program.xs)}
    alike = list(zip((port.node for port in program.carries), program.nexts, strict=True))
    for node in nodes:
        if node.op == "constant" or (node.op == "move" and stored.issuperset(node.args)):
            stored.add(node)
        elif node.op == "move":
            yield from _permuted_axes(node)
        elif node.op == "map":
            alike += [(node, arg) for arg in node.args]
        elif node.op == "loop":
            alike += zip(node.detail.carries, node.detail.nexts, strict=True)
    for left, right in filter(stored.isdisjoint, alike):
        yield from (((left, axis), (right, axis)) for axis in _long_axes(left))


def _permuted_axes(move: Node) -> Iterator[tuple[_Axis, _Axis]]:
    """Pairs the axes of a transpose or a reshape with those of its source that they preserve."""
    source = move.args[0]
    if len(move.args) == 1 and source.size == move.size:
        runs = {(source.shape[i], math.prod(source.shape[i + 1 :])): i for i in _long_axes(source)}
        for axis in _long_axes(move):
            stride = move.detail.flat[math.prod(move.shape[axis + 1 :])] - move.detail.flat[0]
            if (own := runs.get((move.shape[axis], stride))) is not None:
                yield (move, axis), (source, own)


def _long_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if size > 1 and node.size]
