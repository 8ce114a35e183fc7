"""Chooses the axis along which each array is spread over a row's lanes."""

import functools
import itertools
from collections.abc import Container, Iterator

import numpy as np

from .builder import is_in_order
from .ir import Node, Program, Shape, nested

LEAST_SPREAD = 5  # all lanes repeat the work on a shorter axis, and need no exchange


def best_axis(shape: Shape, lanes: int, avoided: Container[int] = ()) -> int | None:
    """One that fills the lanes, and if possible one that is not avoided."""
    filled = {axis: min(size, lanes) for axis, size in enumerate(shape) if size >= LEAST_SPREAD}
    if lanes == 1 or not filled:
        return None
    ample = max(filled.values()) / 2
    return max(
        filled, key=lambda axis: (axis not in avoided and filled[axis] >= ample, filled[axis], axis)
    )


@functools.lru_cache(maxsize=16)
def reduced_axes(program: Program) -> dict[Node, set[int]]:
    """Those that are reduced most often. Spread over lanes, they would need exchanges.

    Arrays that meet element by element share theirs, so that none of them need be transposed.
    What is in memory can be read both ways, so it binds no others.
    """
    nodes = list(nested(program.nodes))
    stored = {port.node for port in (*program.consts, *program.xs)}
    for node in nodes:
        if node.op == "constant" or (node.op == "move" and stored.issuperset(node.args)):
            stored.add(node)
    inner = [carry for node in nodes if node.op == "loop" for carry in node.detail.carries]
    groups = {node: [node] for node in (*(port.node for port in program.inputs), *inner, *nodes)}
    for pair in filter(stored.isdisjoint, _meetings(program, nodes)):
        small, large = sorted(map(groups.__getitem__, pair), key=len)
        if small is not large:
            large += small
            groups |= dict.fromkeys(small, large)

    counts = {group[0]: np.zeros(len(_long_axes(node))) for node, group in groups.items()}
    for node in nodes:
        if node.op == "reduce":
            counts[groups[node.args[0]][0]] += np.isin(_long_axes(node.args[0]), node.detail.axes)
    return {
        node: set(itertools.compress(_long_axes(node), count > count.min(initial=np.inf)))
        for node, group in groups.items()
        for count in [counts[group[0]]]
    }


def _meetings(program: Program, nodes: list[Node]) -> Iterator[tuple[Node, Node]]:
    yield from zip((port.node for port in program.carries), program.nexts, strict=True)
    for node in nodes:
        if node.op == "map":
            yield from ((node, arg) for arg in node.args)
        elif node.op == "loop":
            yield from zip(node.detail.carries, node.detail.nexts, strict=True)
        elif node.op == "move" and len(node.args) == 1 and is_in_order(node.detail):
            sizes = [[size for size in each.shape if size != 1] for each in (node, *node.args)]
            if sizes[0] == sizes[1]:
                yield node, node.args[0]


def _long_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if size != 1]
