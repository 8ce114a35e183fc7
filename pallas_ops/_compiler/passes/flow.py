"""A graph's minimum cut, by highest-label push-relabel with gaps and global relabelling.

SciPy has a maximum flow, but importing it takes longer than planning most loops does.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

SOURCE, SINK = "source", "sink"
_UNITS = 2**29  # All finite capacities add up to about this, as integers, so that no flow rounds.

type Edge = tuple[Hashable, Hashable, float]  # its start, its end and its capacity


def source_side(edges: Iterable[Edge]) -> set[Hashable]:
    """Returns the vertices that every minimum cut leaves with the source."""
    capacities: dict[tuple[Hashable, Hashable], float] = {}
    for start, end, capacity in edges:
        if capacity:
            capacities[start, end] = capacities.get((start, end), 0) + capacity
    scale = _UNITS / (math.fsum(filter(math.isfinite, capacities.values())) or 1)

    # A preflow reveals only the side of the cut that it flows to, so the graph is reversed.
    vertices = list(dict.fromkeys([SOURCE, SINK, *(each for edge in capacities for each in edge)]))
    numbers = {each: i for i, each in enumerate(vertices)}
    room: list[dict[int, int]] = [{} for _ in vertices]
    for (start, end), capacity in capacities.items():
        units = math.ceil(capacity * scale) if math.isfinite(capacity) else 2 * _UNITS
        room[numbers[end]][numbers[start]] = units
        room[numbers[start]].setdefault(numbers[end], 0)
    excess = [0] * len(vertices)
    for vertex, units in room[1].items():
        excess[vertex], room[1][vertex] = units, 0

    while not _push_to_zero(room, excess):
        pass
    return {vertices[each] for each in _distances(room)}


def _distances(room: list[dict[int, int]]) -> dict[int, int]:
    """The distance to vertex 0 in the residual graph, from each vertex that can reach it."""
    distances, queue = {0: 0}, [0]
    for vertex in queue:
        for other in room[vertex]:
            if other not in distances and room[other][vertex]:
                distances[other] = distances[vertex] + 1
                queue.append(other)
    return distances


def _push_to_zero(room: list[dict[int, int]], excess: list[int]) -> bool:
    """Moves excess to vertex 0. Returns False if it stopped early, to start from fresh heights.

    A vertex loses its height once it is known to have no path there.
    """
    heights, budget = _distances(room), len(room) // 2  # relabellings
    levels = defaultdict[int, set[int]](set)
    for vertex, height in heights.items():
        levels[height].add(vertex)
    active = sorted((-height, each) for each, height in heights.items() if each and excess[each])
    while active and budget > 0:
        if (vertex := heapq.heappop(active)[1]) not in heights:
            continue
        edges, old = room[vertex], heights.pop(vertex)
        levels[old].remove(vertex)
        for height, end in sorted((heights[it], it) for it in edges if edges[it] and it in heights):
            if height >= old and not levels[old]:
                break
            if end and not excess[end]:
                heapq.heappush(active, (-height, end))
            units = min(excess[vertex], edges[end])
            edges[end] -= units
            room[end][vertex] += units
            excess[vertex] -= units
            excess[end] += units
            if not excess[vertex]:
                heights[vertex] = height + 1
                levels[height + 1].add(vertex)
                break
        if not levels[old]:  # The gap heuristic: no path crosses an empty level.
            for level in itertools.takewhile(bool, map(levels.get, itertools.count(old + 1))):
                while level:
                    del heights[level.pop()]
        budget -= heights.get(vertex) != old
    return not active
