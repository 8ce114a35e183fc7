"""Places work by a minimum cut: before, inside or after a loop, or rematerialised later."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.ops import Op

from .flow import SINK, SOURCE, source_side

_SELECTIONS = frozenset({"max", "min", "reduce_max", "reduce_min", "scatter-max", "scatter-min"})
_MOVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "gather"})


def cheapest_cut(
    ops: Sequence[Op],
    wanted: Iterable[Var],
    crossing: Callable[[Var], float],
    early: Callable[[Op], float] = lambda op: 0,
    late: Callable[[Op], float] = lambda op: 0,
) -> set[Var]:
    """Splits `ops` into an early and a late part, and returns the values that cross between them.

    `wanted` are needed late, and the inputs of `ops` are available early. `crossing` is the cost of
    handing a value over, and `early` and `late` are the costs of running an operation in each part.
    Among equal cuts, the earliest wins.
    """
    makers: dict[Var, Hashable] = {each: op for op in ops for each in op.outvars}
    edges: list[tuple[Hashable, Hashable, float]] = [(each, SINK, math.inf) for each in wanted]
    variables = dict.fromkeys([each for each, *_ in edges])
    for op in ops:
        edges += [(SOURCE, op, late(op)), (op, SINK, early(op))]
        edges += [(each, op, math.inf) for each in op.invars]
        edges += [(each, op, math.inf) for each in compared_selections(op, makers)]
        variables |= dict.fromkeys(op.invars)
    handed = [each for each in variables if isinstance(each, Var)]
    edges += [(makers.get(each, SOURCE), each, crossing(each)) for each in handed]
    before = source_side(edges)
    return {each for each in handed if makers.get(each, SOURCE) in before and each not in before}


def compared_selections(op: Op, makers: Mapping[Var, Hashable]) -> Iterator[Op]:
    """Yields the operations from a maximum or minimum to `op`, if `op` tests it for equality.

    The derivative of a maximum tests `x == max(x)`, so both sides must come from the same bits.
    """
    for var in op.invars if op.name in ("eq", "ne") else ():
        path = []
        while isinstance(maker := makers.get(var), Op):
            path.append(maker)
            if maker.name in _SELECTIONS:
                yield from path
            if maker.name not in _MOVES:
                break
            var = maker.invars[0]
