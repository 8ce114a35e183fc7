"""Tabulation: computes `f(table[i])` as `f(table)[i]`, where an inner loop looks up many times.

A binary search is the usual case. It converts each element that it visits to a sort key, which is
most of its work. Once the whole table is converted, code motion takes that out of the loop.
"""

from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np

from .ir import Node, is_in_order, live

_LARGEST = 4  # times the elements that one turn reads. A larger table might not fit in registers.


def tabulated(
    nodes: tuple[Node, ...], nexts: tuple[Node, ...], varying: Set[Node], length: int
) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """Rewrites a loop's body and its nexts. `varying` are all values that change between turns."""
    lookups = {node: node for node in nodes if _is_repeated(node, varying, length)}
    if any(node.op == "loop" for node in nodes):  # Their bodies would need renaming too.
        return nodes, nexts
    for node in nodes if lookups else ():
        sources = {lookups.get(arg) for arg in node.args if not _is_splat(arg)}
        if len(sources) == 1 and (source := sources.pop()) and _keeps_places(node):
            lookups[node] = source
    read = {arg for node in nodes if node not in lookups for arg in node.args}.union(nexts)
    ends: dict[Node, list[Node]] = {}
    for node in read.intersection(lookups):
        ends.setdefault(lookups[node], []).append(node)
    # With several results, one lookup would become several.
    chosen = {end: take for take, (end, *others) in ends.items() if not others and end.op == "map"}
    if not chosen:
        return nodes, nexts

    made, renamed = list[Node](), dict[Node, Node]()
    for node in nodes:
        if take := chosen.get(node):
            steps = [it for it in nodes if lookups.get(it) is take and it is not take]
            table = _applied(steps, take, made)[node]
            index = renamed.get(take.args[1], take.args[1])
            made.append(Node("take", (table, index), node.dtype, take.shape, take.detail))
            places = np.arange(node.size).reshape(node.shape)
            made.append(Node("move", (made[-1],), node.dtype, node.shape, places))
        else:
            made.append(replace(node, args=tuple(renamed.get(it, it) for it in node.args)))
        renamed[node] = made[-1]
    nexts = tuple(renamed.get(it, it) for it in nexts)
    return live(made, nexts), nexts


def _applied(steps: Sequence[Node], take: Node, made: list[Node]) -> dict[Node, Node]:
    """Appends each step's counterpart on the whole table to `made`, and returns them by step."""
    whole, shape = {take: take.args[0]}, take.args[0].shape
    for step in steps:
        for arg in (it for it in step.args if it not in whole):
            value = np.full(shape, arg.detail.flat[0], arg.dtype)
            made.append(whole.setdefault(arg, Node("constant", (), arg.dtype, shape, value)))
        if step.op == "move":
            whole[step] = whole[step.args[0]]
        else:
            whole[step] = replace(step, args=tuple(map(whole.__getitem__, step.args)), shape=shape)
            made.append(whole[step])
    return whole


def _is_repeated(node: Node, varying: Set[Node], length: int) -> bool:
    """Whether this is a lookup in a computed table, whose elements it reads twice or more."""
    if node.op != "take" or (table := node.args[0]) in varying:
        return False
    is_computed = table.op not in ("input", "constant") and table.home is None
    return is_computed and table.size <= min(length // 2, _LARGEST) * node.size


def _is_splat(node: Node) -> bool:
    if node.op != "constant" or not node.size:
        return False
    return node.detail.tobytes() == node.detail.flat[0].tobytes() * node.size


def _keeps_places(node: Node) -> bool:
    if node.op == "move":
        return [it.size for it in node.args] == [node.size] and is_in_order(node.detail)
    return node.op == "map" and node.detail not in ("vote", "is_active")
