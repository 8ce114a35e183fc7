"""The pass that makes several loops of one, by the dependencies among its carries."""

from collections.abc import Callable, Sequence

from jax.extend.core import Var

from .._core.failures import ObstacleError
from .cut import cheapest_cut
from .loop import Loop, Results, Run
from .ops import Values, bytes_of, needed

# Raises an ObstacleError for a loop that cannot run as one.
type Check = Callable[[Loop], object]


def split(check: Check, loop: Loop, values: Values, run: Run) -> Results:
    return run_in_turn(pieces(loop, check), values, run)


def run_in_turn(loops: Sequence[Loop], values: Values, run: Run) -> Results:
    whole = Results({}, {}, {})
    for piece in loops:
        # A carry of an earlier piece is, for later ones, the stream of its values.
        streams = {each: whole.stacked[each] for each in piece.xs if each in whole.stacked}
        for arrays, more in zip(whole, run(piece, values | streams), strict=True):
            arrays.update(more)
    return whole


def pieces(loop: Loop, check: Check) -> list[Loop]:
    """As few loops as pass the check, since side by side they would overlap in one kernel."""
    groups = components(loop)
    try:
        check(loop)
        return [loop]
    except ObstacleError:
        if len(groups) < 2:
            raise

    reasons: list[str] = []
    for piece in separated(loop, groups):
        reasons += _obstacles(check, piece)
    if reasons:
        raise ObstacleError(*dict.fromkeys(reasons))
    index = 0
    while index + 1 < len(groups):
        merged = [*groups[:index], groups[index] + groups[index + 1], *groups[index + 2 :]]
        if len(merged) > 1 and not _obstacles(check, separated(loop, merged)[index]):
            groups = merged
        else:
            index += 1
    return separated(loop, groups)


def _obstacles(check: Check, loop: Loop) -> Sequence[str]:
    try:
        check(loop)
    except ObstacleError as error:
        return error.args
    return ()


def components(loop: Loop) -> list[list[Var]]:
    """The sets of carries that all depend on each other, each after those that it reads."""
    carries, sources = list(loop.carries), _sources(loop)
    reach = [sources[after] | 1 << i for i, after in enumerate(loop.carries.values())]
    for through in range(len(carries)):
        reach = [each | reach[through] if each >> through & 1 else each for each in reach]
    groups: dict[int, list[Var]] = {}
    for carry, key in sorted(zip(carries, reach, strict=True), key=lambda it: it[1].bit_count()):
        groups.setdefault(key, []).append(carry)
    return list(groups.values())


def _sources(loop: Loop) -> dict[Var, int]:
    """For each value, a bit for each carry that it is computed from."""
    sources = dict.fromkeys(loop.inputs, 0) | {each: 1 << i for i, each in enumerate(loop.carries)}
    for op in loop.ops:
        bits = 0
        for each in op.invars:
            bits |= sources[each]
        sources |= dict.fromkeys(op.outvars, bits)
    return sources


def separated(loop: Loop, groups: Sequence[Sequence[Var]]) -> list[Loop]:
    """A loop for each group. An output belongs to the last group that it depends on."""
    sources, bits = _sources(loop), {each: 1 << i for i, each in enumerate(loop.carries)}
    masks = [sum(bits[each] for each in group) for group in groups]
    homes = {
        var: max((i for i, mask in enumerate(masks) if mask & found), default=-1)
        for var, found in sources.items()
    }

    def own(variables: Sequence[Var], index: int) -> list[Var]:
        return [each for each in variables if max(homes[each], 0) == index]

    result: list[Loop] = []
    handed: dict[Var, None] = {}
    for index, group in reversed(list(enumerate(groups))):
        piece = loop.but(
            carries={each: loop.carries[each] for each in group},
            ys=[*own(loop.ys, index), *(each for each in handed if homes[each] == index)],
            sums=own(loop.sums, index),
        )
        streams = _narrowest_streams(
            loop, piece, {each for each in homes if 0 <= homes[each] < index}
        )
        handed |= dict.fromkeys(streams)
        result.append(piece.but(xs=[*piece.xs, *streams]))
    return result[::-1]


def _narrowest_streams(loop: Loop, piece: Loop, earlier: set[Var]) -> list[Var]:
    """The fewest bytes from which a piece can compute what it reads of earlier pieces."""
    later = [op for op in piece.ops if op.outvars[0] not in earlier]
    read = [*(each for op in later for each in op.invars), *piece.outputs]
    wanted = [each for each in read if each in earlier]
    # What an earlier loop computes anyway is not computed again.
    own = [after for each, after in loop.carries.items() if each in earlier]
    computed = {each for op in needed(loop.ops, own) for each in op.outvars}
    free = [op for op in needed(piece.ops, wanted, computed) if op.outvars[0] in earlier]
    cut = cheapest_cut(free, wanted, lambda each: bytes_of(each) * (each in earlier))
    return [each for each in loop.kinds if each in cut and each in earlier]
