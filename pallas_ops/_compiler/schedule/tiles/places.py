"""Layout assignment: puts elements that meet in the same lane, whatever their arrays' widths.

A family is a set of arrays that meet element by element, such as a state and the slices of its
gates. Each of their elements has a place in the family, and one lane holds all with the same place.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pallas_ops._compiler.kernel_ir.lanes import LEAST_DEALT, NOWHERE
from pallas_ops._compiler.row_ir.ir import Node, Program, is_in_order, nested
from pallas_ops._compiler.row_ir.maps import MAPS
from pallas_ops._runtime.sizes import ceil_div

from .arrangement import LANES_IN_WARP, Arrangement

_MOST_STACKED = 64  # elements that a broadcast or a reduction may put in one place
_FAMILY = 2**32  # A place is encoded as `family * _FAMILY + index`.
_TRIED_WIDTHS, _TYPICAL_LANES, _EXCHANGE = 4, 64, 100  # the last in instructions


class Places:
    def __init__(self, by_node: dict[Node, np.ndarray]) -> None:
        self._by_node, self.widths = by_node, Counter[int]()
        self._positions: dict[tuple[int, Arrangement], np.ndarray] = {}
        for places in {id(each): each for each in by_node.values()}.values():
            for family in np.unique(places // _FAMILY).tolist():
                width = int((places[places // _FAMILY == family] % _FAMILY).max()) + 1
                self.widths[family] = max(self.widths[family], width)

    def positions(self, node: Node, arrangement: Arrangement) -> np.ndarray:
        """A node's layout: for each of its scalars, which element is in each lane."""
        if node not in self._by_node:
            return dealt(node.size, arrangement)
        key = id(self._by_node[node]), arrangement  # most nodes share their places with others
        if key not in self._positions:
            self._positions[key] = self._dealt(self._by_node[node], arrangement)
        return self._positions[key]

    def _dealt(self, numbered: np.ndarray, arrangement: Arrangement) -> np.ndarray:
        families, places = np.divmod(numbered, _FAMILY)
        scalars, lanes = np.empty((2, len(numbered)), int)
        for family in np.unique(families).tolist():
            own = families == family
            scalars[own], lanes[own] = _deal(places[own], self.widths[family], arrangement)
        keys = np.stack([families, occurrences(numbered), scalars])
        return gathered(keys, lanes, arrangement.lanes)


def dealt(size: int, arrangement: Arrangement) -> np.ndarray:
    """The positions of an array that meets no other."""
    scalars, lanes = _deal(np.arange(size), size, arrangement)
    return gathered(scalars[None], lanes, arrangement.lanes)


def _deal(places: np.ndarray, width: int, arrangement: Arrangement) -> tuple[np.ndarray, ...]:
    """Each place's scalar and lane. A lane gets neighbours where it can, for vector accesses."""
    blocks, warps, *_ = arrangement

    def share(stripe: int) -> int:
        """How many warps' worth of places each block gets. A very narrow family takes one block."""
        count = ceil_div(width, LANES_IN_WARP * stripe)
        return max(ceil_div(count, blocks), min(count, 2))

    stripe = min((4, 2, 1), key=lambda stripe: stripe * ceil_div(share(stripe), warps))
    run, within = np.divmod(places, LANES_IN_WARP * stripe)
    block, run = np.divmod(run, share(stripe))
    turn, warp = np.divmod(run, warps)
    return turn * stripe + within % stripe, (
        block * warps + warp
    ) * LANES_IN_WARP + within // stripe


def gathered(keys: np.ndarray, lanes: np.ndarray, count: int) -> np.ndarray:
    """A layout with element i in `lanes[i]`, and a scalar for each distinct column of `keys`."""
    _, scalars = np.unique(np.ravel_multi_index(tuple(keys), keys.max(1) + 1), return_inverse=True)
    positions = np.full((scalars.max() + 1, count), NOWHERE)
    positions[scalars, lanes] = np.arange(len(lanes))
    return positions


def occurrences(keys: np.ndarray) -> np.ndarray:
    """For each key, how many equal keys come before it."""
    order, counts = np.argsort(keys, kind="stable"), np.empty(len(keys), int)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


class _Link(NamedTuple):
    """Element `few[i]` of one group of arrays meets element `many[i]` of another."""

    source: Node
    few: np.ndarray
    copy: Node
    many: np.ndarray
    fan: int  # how often `few` repeats an element


@functools.lru_cache(maxsize=16)
def find_places(
    nodes: tuple[Node, ...], carries: tuple[Node, ...], nexts: tuple[Node, ...]
) -> Places:
    """Assigns places. It tries aligning all arrays to a few likely widths, and keeps the best."""
    graph = _Groups(nodes, carries, nexts)
    widths = Counter[int]()
    for group, work in graph.work.items():
        widths[group.size] += work
    trials = (graph.lined_up(width) for width, _ in widths.most_common(_TRIED_WIDTHS))
    best = min(trials, key=graph.cost, default={})
    return Places({node: best[group] for node, group in graph.groups.items() if group in best})


def places_of(program: Program) -> Places:
    return find_places(program.nodes, tuple(port.node for port in program.carries), program.nexts)


class _Groups:
    """Groups the arrays that must have the same places, by union-find, and links the groups."""

    def __init__(
        self, nodes: tuple[Node, ...], carries: tuple[Node, ...], nexts: tuple[Node, ...]
    ) -> None:
        body = list(nested(nodes))
        pairs = list(zip(carries, nexts, strict=True))
        for loop in (node for node in body if node.op == "loop"):
            pairs += zip(loop.detail.carries, loop.detail.nexts, strict=True)
            pairs += zip(loop.detail.carries, loop.args, strict=False)
        # An array in memory can be read in any order, so it constrains no other.
        held = dict.fromkeys(carry for carry, _ in pairs)
        for node in body:
            if node.op != "constant" and (
                node.op != "move" or not held.keys().isdisjoint(node.args)
            ):
                held[node] = None
            if node.op in ("map", "take") or _is_reshape(node):
                pairs += [(node, arg) for arg in node.args[node.op == "take" :]]
            elif node.op == "result":
                pairs.append((node, node.args[0].detail.carries[node.detail]))
        self.groups = _grouped([node for node in held if _is_dealt(node)], pairs)
        self.work = Counter[Node]()
        for node, group in self.groups.items():
            is_map = node.op == "map"
            self.work[group] += (
                MAPS[node.detail].instructions if is_map else 4 * (node.op != "move")
            )
        links = (link for node in body if node in self.groups for link in self._links(node))
        self.links = sorted(links, key=lambda link: link.fan)
        self.touching = defaultdict[Node, list[int]](list)  # the numbers of each group's links
        for number, link in enumerate(self.links):
            self.touching[link.source].append(number)
            self.touching[link.copy].append(number)

    def _links(self, node: Node) -> Iterator[_Link]:
        if node.op == "reduce" and node.args[0] in self.groups:
            terms = reduced_terms(node)
            results = np.repeat(np.arange(node.size), terms.shape[1])
            yield _Link(
                self.groups[node], results, self.groups[node.args[0]], terms.ravel(), terms.shape[1]
            )
        elif node.op == "move" and not _is_reshape(node):
            table, start = node.detail.ravel(), 0
            for arg in node.args:
                many = np.flatnonzero((table >= start) & (table < start + arg.size))
                if arg in self.groups and len(many):
                    few = table[many] - start
                    fan = int(np.bincount(few).max())
                    yield _Link(self.groups[arg], few, self.groups[node], many, fan)
                start += arg.size

    def lined_up(self, width: int) -> dict[Node, np.ndarray]:
        places = {group: np.full(group.size, NOWHERE) for group in self.work}
        order = sorted(self.work, key=lambda group: (group.size != width, -self.work[group]))
        for family, group in enumerate(order):
            if (unknown := places[group] == NOWHERE).any():
                places[group][unknown] = family * _FAMILY + np.arange(unknown.sum())
                self._propagate(places, group)
        return places

    def _propagate(self, places: dict[Node, np.ndarray], changed: Node) -> None:
        """Propagates places to a fixed point, first along the links that stack the fewest."""
        pending = set(self.touching[changed])  # No other link has anything new to pass on.

        def passes_on(number: int) -> bool:
            if number not in pending:
                return False
            pending.remove(number)
            for group in (gained := _pass_on(places, self.links[number])):
                pending.update(self.touching[group])
            return bool(gained)

        one_to_one = range(sum(link.fan == 1 for link in self.links))
        stacking = range(len(one_to_one), len(self.links))
        while sum(map(passes_on, one_to_one)) or any(map(passes_on, stacking)):
            one_to_one = one_to_one[::-1]

    def cost(self, places: dict[Node, np.ndarray]) -> float:
        total = 0
        for group, work in self.work.items():
            _, counts = np.unique(places[group], return_counts=True)
            total += work * int(counts.max()) * ceil_div(len(counts), _TYPICAL_LANES)
        for source, few, copy, many, _ in self.links:
            total += _EXCHANGE * bool((places[source][few] != places[copy][many]).any())
        return total


def _pass_on(places: dict[Node, np.ndarray], link: _Link) -> list[Node]:
    """Propagates places along a link. Returns the groups in which some element gained one."""
    few, many = places[link.source][link.few], places[link.copy][link.many]
    back = (few == NOWHERE) & (many != NOWHERE)
    forth = (many == NOWHERE) & (few != NOWHERE) & (link.fan <= _MOST_STACKED)
    places[link.source][link.few[back][::-1]] = many[back][::-1]  # the first copy decides
    places[link.copy][link.many[forth]] = few[forth]
    return [link.source] * bool(back.any()) + [link.copy] * bool(forth.any())


def _grouped(nodes: list[Node], pairs: list[tuple[Node, Node]]) -> dict[Node, Node]:
    groups = {node: [node] for node in nodes}
    for pair in pairs:
        if all(node in groups for node in pair):
            small, large = sorted(map(groups.__getitem__, pair), key=len)
            if small is not large:
                large += small
                groups |= dict.fromkeys(small, large)
    return {node: group[0] for node, group in groups.items()}


def _is_dealt(node: Node) -> bool:
    return node.size >= LEAST_DEALT and node.home is None


def _is_reshape(node: Node) -> bool:
    is_alike = node.op == "move" and [arg.size for arg in node.args] == [node.size]
    return is_alike and is_in_order(node.detail)


def reduced_terms(reduction: Node) -> np.ndarray:
    """The indices of the argument's elements that each result combines, as (results, terms)."""
    (source,), axes = reduction.args, reduction.detail.axes
    elements = np.arange(source.size).reshape(source.shape)
    return np.moveaxis(elements, axes, range(-len(axes), 0)).reshape(reduction.size, -1)
