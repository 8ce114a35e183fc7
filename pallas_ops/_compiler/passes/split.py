"""Loop fission, along the strongly connected components of the carries' dependence graph."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.loop import Loop, Results, Run
from pallas_ops._compiler.loop_ir.ops import Values, bytes_of, free_variables
from pallas_ops._runtime.failures import ObstacleError

from .cut import cheapest_cut

# A `Check` raises an ObstacleError for a loop that cannot run as one kernel.
type Check = Callable[[Loop], object]


def run_in_turn(loops: Sequence[Loop], values: Values, run: Run) -> Results:
    whole = Results({}, {}, {})
    for piece in loops:
        # A carry of an earlier piece is, for later ones, the stream of its values.
        streams = {each: whole.stacked[each] for each in piece.xs if each in whole.stacked}
        for arrays, more in zip(whole, run(piece, values | streams), strict=True):
            arrays.update(more)
    return whole


def pieces(loop: Loop, check: Check) -> list[Loop]:
    """Splits the loop into as few as pass `check`, since work in one kernel can overlap."""
    try:
        check(loop)
        return [loop]
    except ObstacleError:
        if len(groups := components(loop)) < 2:
            raise

    fission = _Fission(loop, groups)
    singles = fission.pieces(range(len(groups) + 1))
    if reasons := [reason for piece in singles for reason in _obstacles(check, piece)]:
        raise ObstacleError(*dict.fromkeys(reasons))
    sizes = [0, *itertools.accumulate(len(piece.ops) + 1 for piece in singles)]

    # For each stream, the last group that reads it.
    readers = {var: number for number, piece in enumerate(singles) for var in piece.xs}

    def fits(start: int, end: int) -> bool:
        if end - start == len(groups):
            return False
        handed = (
            it for piece in singles[start:end] for it in piece.ys if readers.get(it, 0) >= end
        )
        return not _obstacles(check, fission.piece(start, end, handed))

    bounds, size = [0], 0
    while (start := bounds[-1]) < len(groups):
        bounds.append(_furthest(functools.partial(fits, start), start, sizes, size))
        size = sizes[bounds[-1]] - sizes[start]
    return fission.pieces(bounds)


def _furthest(fits: Callable[[int], bool], start: int, sizes: Sequence[int], guess: int) -> int:
    """The end of the longest run of groups that fits, by a galloping search from a guessed size.

    `sizes` has the total size before each group. A check takes as long as its run is large, so the
    strides are sizes and not counts.
    """
    good, bad, stride = start + 1, len(sizes), sizes[start + 1] - sizes[start]
    goal = sizes[start] + max(guess, 2 * stride)
    while good + 1 < bad:
        trial = min(max(bisect.bisect(sizes, goal) - 1, good + 1), bad - 1)
        good, bad = (trial, bad) if fits(trial) else (good, trial)
        if bad < len(sizes):
            stride = min(stride, (sizes[bad] - sizes[good]) // 2)
        goal = sizes[trial] + (stride if trial == good else -stride)
        stride *= 2
    return good


def _obstacles(check: Check, loop: Loop) -> Sequence[str]:
    try:
        check(loop)
    except ObstacleError as error:
        return error.args
    return ()


def components(loop: Loop) -> list[list[Var]]:
    """The strongly connected components of the carries, in topological order."""
    sources = {each: 1 << i for i, each in enumerate(loop.carries)}  # a bit for each carry
    for op in loop.core:
        bits = 0
        for each in op.invars:
            bits |= sources.get(each, 0)
        sources |= dict.fromkeys(op.outvars, bits)
    reach = _closure([sources.get(after, 0) | sources[it] for it, after in loop.carries.items()])
    groups: dict[int, list[Var]] = {}
    for carry, key in sorted(
        zip(loop.carries, reach, strict=True), key=lambda it: it[1].bit_count()
    ):
        groups.setdefault(key, []).append(carry)
    return list(groups.values())


def _closure(edges: Sequence[int]) -> list[int]:
    """The transitive closure of a graph, in which each vertex has a bit for each successor."""
    reach, unseen, path = list(edges), (1 << len(edges)) - 1, list[int]()
    finished = 0  # In depth-first postorder, most successors already have all that they reach.
    while unseen or path:
        if ahead := unseen & (edges[path[-1]] if path else unseen):
            path.append(ahead.bit_length() - 1)
            unseen ^= 1 << path[-1]
            continue
        vertex = path.pop()
        followed = 1 << vertex
        while pending := reach[vertex] & ~followed:
            other = pending.bit_length() - 1
            reach[vertex] |= reach[other]
            followed |= reach[other] if finished >> other & 1 else 1 << other
        finished |= 1 << vertex
    return reach


def separated(loop: Loop, groups: Sequence[Sequence[Var]]) -> list[Loop]:
    """Makes a loop for each group of carries. An output goes to the last group it depends on."""
    return _Fission(loop, groups).pieces(range(len(groups) + 1))


class _Fission:
    """Makes a loop of any consecutive groups, in time that grows only with that loop's size."""

    def __init__(self, loop: Loop, groups: Sequence[Sequence[Var]]) -> None:
        self.loop, self.groups = loop, groups
        self.order = {var: number for number, var in enumerate(loop.kinds)}
        own = {carry: number for number, group in enumerate(groups) for carry in group}
        # The last group that each value depends on, and the first whose carries need it.
        self.last_groups = dict.fromkeys(loop.inputs, -1) | own
        for op in loop.ops:
            last = max(map(self.last_groups.__getitem__, op.invars), default=-1)
            self.last_groups |= dict.fromkeys(op.outvars, last)
        self.first_needs: dict[Var, int] = {}
        for number, group in enumerate(groups):
            nexts = map(loop.carries.__getitem__, group)
            for op in loop.graph.needed(nexts, self.first_needs.__contains__):
                self.first_needs |= dict.fromkeys(op.outvars, number)
        self.ys, self.sums = self._by_group(loop.ys), self._by_group(loop.sums)
        self._made: dict[tuple, Loop] = {}  # A piece that was checked need not be planned again.

    def _by_group(self, outputs: Sequence[Var]) -> list[list[tuple[int, Var]]]:
        found: list[list[tuple[int, Var]]] = [[] for _ in self.groups]
        for number, var in enumerate(outputs):
            found[max(self.last_groups[var], 0)].append((number, var))
        return found

    def pieces(self, bounds: Sequence[int]) -> list[Loop]:
        result: list[Loop] = []
        handed: list[dict[Var, None]] = [{} for _ in bounds]  # by the piece that computes them
        for number, (start, end) in reversed(list(enumerate(itertools.pairwise(bounds)))):
            result.append(self.piece(start, end, handed[number]))
            for var in (each for each in result[-1].xs if self.last_groups[each] >= 0):
                handed[bisect.bisect(bounds, self.last_groups[var]) - 1][var] = None
        return result[::-1]

    def piece(self, start: int, end: int, handed: Iterable[Var]) -> Loop:
        """The loop for groups `start` up to `end`. It stacks `handed` for later loops to read."""
        own = tuple(each for each in handed if start <= self.last_groups[each] < end)
        if (start, end, own) not in self._made:
            self._made[start, end, own] = self._piece(start, end, own)
        return self._made[start, end, own]

    def _piece(self, start: int, end: int, handed: Sequence[Var]) -> Loop:
        loop = self.loop
        carries = {each: loop.carries[each] for group in self.groups[start:end] for each in group}
        ys, sums = (
            [var for _, var in sorted(itertools.chain(*part[start:end]))]
            for part in (self.ys, self.sums)
        )
        outputs = [*carries.values(), *ys, *handed, *sums]

        def is_earlier(var: Var) -> bool:
            return 0 <= self.last_groups[var] < start

        # What an earlier loop computes anyway is not computed again.
        ops = loop.graph.needed(
            outputs, lambda var: is_earlier(var) and self.first_needs.get(var, end) < start
        )
        later = [op for op in ops if not is_earlier(op.outvars[0])]
        free = [op for op in ops if is_earlier(op.outvars[0])]
        read = [*(each for op in later for each in op.invars), *outputs]
        # Stream the fewest bytes from which this piece can recompute what it needs of earlier ones.
        cut = cheapest_cut(free, filter(is_earlier, read), lambda it: bytes_of(it) * is_earlier(it))
        streams = sorted(filter(is_earlier, cut), key=self.order.__getitem__)
        given = (
            it for it in free_variables(ops, outputs) if self.last_groups[it] < 0 and loop.kinds[it]
        )
        xs = [*sorted(given, key=self.order.__getitem__), *streams]
        return loop.but(ops=ops, carries=carries, xs=xs, ys=[*ys, *handed], sums=sums)
