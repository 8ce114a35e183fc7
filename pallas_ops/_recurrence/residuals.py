"""Chooses what a forward pass saves: the fewest bytes from which all else is recomputed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from .graph import Node, ancestors

type Vertex = tuple[int, int]  # a node's index, and 0 for its way in or 1 for its way out
_SOURCE, _SINK = (-1, 0), (-1, 1)


def choose(nodes: Sequence[Node], wanted: Iterable[int], cost: Callable[[int], float]) -> list[int]:
    """A minimum cut between `wanted` and what cannot be recomputed: arguments and products.

    Among equal cuts it is the earliest, since a gate's input survives rounding and its output,
    close to 1, does not.
    """
    given = [i for i, node in enumerate(nodes) if node.op in ("argument", "result")]
    room: dict[Vertex, dict[Vertex, float]] = defaultdict(lambda: defaultdict(float))
    for index in ancestors(nodes, wanted, stop=given):
        room[index, 0][index, 1] = cost(index)
        for before in [_SOURCE] if index in given else [(each, 1) for each in nodes[index].args]:
            room[before][index, 0] = math.inf
    for index in wanted:
        room[index, 1][_SINK] = math.inf

    while _SINK in (came_from := _reachable(room)):
        path = [_SINK]
        while path[-1] != _SOURCE:
            path.append(came_from[path[-1]])
        flow = min(room[start][end] for end, start in itertools.pairwise(path))
        for end, start in itertools.pairwise(path):
            room[start][end] -= flow
            room[end][start] += flow
    return [i for i in range(len(nodes)) if (i, 0) in came_from and (i, 1) not in came_from]


def _reachable(room: dict[Vertex, dict[Vertex, float]]) -> dict[Vertex, Vertex]:
    came_from, queue = {_SOURCE: _SOURCE}, [_SOURCE]
    for vertex in queue:
        for neighbour, left in room[vertex].items():
            if left > 0 and neighbour not in came_from:
                came_from[neighbour] = vertex
                queue.append(neighbour)
    return came_from
