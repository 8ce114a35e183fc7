"""A minimum cut, which decides where work is done: before the loop, inside, after, or again."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np
from jax.extend.core import Var

from .ops import Op

_SOURCE, _SINK = "source", "sink"
_MOST_FLOW = 2**29  # SciPy counts in int32
_SELECTIONS = frozenset({"max", "min", "reduce_max", "reduce_min"})
_RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})


def cheapest_cut(
    ops: Sequence[Op],
    wanted: Iterable[Var],
    crossing: Callable[[Var], float],
    early: Callable[[Op], float] = lambda op: 0,
    late: Callable[[Op], float] = lambda op: 0,
) -> set[Var]:
    """The values to hand from an early place to a late one, where `wanted` are needed.

    What `ops` read from elsewhere is in the early place. The functions give the cost of handing a
    value over, and of running an operation in either place. Among equal cuts it is the earliest.
    """
    makers: dict[Var, Hashable] = {each: op for op in ops for each in op.outvars}
    edges: list[tuple[Hashable, Hashable, float]] = [(each, _SINK, math.inf) for each in wanted]
    variables = dict.fromkeys([each for each, *_ in edges])
    for op in ops:
        edges += [(_SOURCE, op, late(op)), (op, _SINK, early(op))]
        edges += [(each, op, math.inf) for each in op.invars]
        edges += [(each, op, math.inf) for each in _compared_selections(op, makers)]
        variables |= dict.fromkeys(op.invars)
    handed = [each for each in variables if isinstance(each, Var)]
    edges += [(makers.get(each, _SOURCE), each, crossing(each)) for each in handed]
    before = _source_side(edges)
    return {each for each in handed if makers.get(each, _SOURCE) in before and each not in before}


def _compared_selections(op: Op, makers: dict[Var, Hashable]) -> Iterator[Op]:
    """The derivative of a maximum tests `x == max(x)`, so both must come from the same bits."""
    for var in op.invars if op.name in ("eq", "ne") else ():
        path = []
        while isinstance(maker := makers.get(var), Op):
            path.append(maker)
            if maker.name in _SELECTIONS:
                yield from path
            if maker.name not in _RESHAPES:
                break
            var = maker.invars[0]


def _source_side(edges: Sequence[tuple[Hashable, Hashable, float]]) -> set[Hashable]:
    from scipy.sparse import csgraph, csr_array

    room: dict[tuple[Hashable, Hashable], float] = {}
    for start, end, capacity in edges:
        room[start, end] = room.get((start, end), 0) + capacity
    vertices = list(dict.fromkeys([_SOURCE, _SINK, *(each for edge in room for each in edge)]))
    numbers = {each: i for i, each in enumerate(vertices)}
    costs = np.array(list(room.values()), float)
    finite = np.isfinite(costs)
    costs = np.where(finite, np.ceil(costs * (_MOST_FLOW / (costs[finite].sum() or 1))), 2**30)
    ends = np.array([[numbers[each] for each in edge] for edge in room], np.int32).reshape(-1, 2)
    graph = csr_array((costs.astype(np.int32), tuple(ends.T)), (len(vertices),) * 2)
    left = graph - csgraph.maximum_flow(graph, 0, 1).flow
    reached = csgraph.breadth_first_order(left > 0, 0, return_predecessors=False)
    return {vertices[each] for each in reached}
