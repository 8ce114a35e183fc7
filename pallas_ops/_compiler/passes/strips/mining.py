"""Finds the reductions that strips can share, and puts inner loops in their place."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence, Set
from typing import Any, NamedTuple

from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import global_arrays
from pallas_ops._compiler.loop_ir.loop import Kind, Loop
from pallas_ops._compiler.loop_ir.ops import Op, shape_of
from pallas_ops._compiler.loop_ir.points import COMBINERS
from pallas_ops._compiler.passes.cut import compared_selections
from pallas_ops._compiler.passes.inner import hoisted, pruned, with_body
from pallas_ops._compiler.passes.partition import elements_in_row, part_of
from pallas_ops._compiler.row_ir.axes import Axes
from pallas_ops._compiler.row_ir.elementwise import is_aligned
from pallas_ops._compiler.row_ir.rules import RULES, instructions

from .reindexing import RELABELS, Along, operand_axes
from .writing import CUT, Reduction, Strips

_SHORTEST = 32  # A strip should fill a warp.
_THIN = 4  # elements for each index of the axis, in a changing value that strips may share out
_MOST_LENGTHS = 3
_MOST_BLOCKS = 64
_LARGEST_STATE = 2**16  # elements of a row. Strips do not shrink it, and no block holds more.
# Words that each block reads of all blocks. Above the first, fewer blocks may be faster.
_FEW_GATHERED, _MOST_GATHERED = 8 * 1024, 48 * 1024


class Work(NamedTuple):
    """What a row computes for the reductions that strips could share."""

    largest: int  # elements of any one value
    instructions: float  # of all lanes, in one turn of each inner loop
    rows: int


def work_of(loop: Loop) -> Work:
    miner = _Miner(loop)
    sizes = {op: size for each in miner.everywhere() for op, size in miner.elements(each).items()}
    total = sum(instructions(op) * size for op, size in sizes.items())
    return Work(max(sizes.values(), default=0), total, math.prod(miner.axes.rows))


def in_strips(loop: Loop, most: int) -> Loop:
    """Cuts the longest axes into strips, until no reduced value has over `most` elements."""
    for _ in range(_MOST_LENGTHS):
        miner = _Miner(loop)
        large = [pair for pair in miner.sizes() if pair[1] > most]
        length, elements = max(large, default=(0, 0))
        if not large or (longest := length * most // elements) < _SHORTEST:
            break
        loop = miner.cut(length, _strip_size(length, longest))
    return loop


def for_blocks(loop: Loop, blocks: int, most: int) -> Iterator[Loop]:
    """Yields ways to cut the largest value into strips that each have a block, most first.

    Each row of the loop takes its share of the `blocks`. No value in a strip may have over `most`
    elements.
    """
    miner = _Miner(loop, is_side_by_side=True)
    length, elements = max(miner.sizes(), key=lambda pair: pair[::-1], default=(0, 0))
    alike = (each.op for each in miner.everywhere() if each.length == length)
    # Results of one size are mostly terms of one gradient, which a block adds before it sends.
    results = sum({miner.axes.local_size(op.outvars[0]) for op in alike})
    count = min(blocks // math.prod(miner.axes.rows), _MOST_BLOCKS, length // _SHORTEST)
    count = min(count, _MOST_GATHERED // max(results, 1))
    while (count := _dividing(length, count, count // 2)) > 1 and elements <= count * most:
        yield miner.cut(length, length // count)
        count = count // 2 if count * results > _FEW_GATHERED else 0


def _strip_size(length: int, most: int) -> int:
    """A power of two, which fills all lanes, or a little less if that leaves no remainder."""
    full = 1 << (most.bit_length() - 1)
    return _dividing(length, full, full * 3 // 4)


def _dividing(length: int, most: int, above: int) -> int:
    """The largest divisor of `length` in this range, or else `most`."""
    return next((each for each in range(most, above, -1) if length % each == 0), most)


class _Miner:
    """Finds and cuts a loop's long reductions. All of its recurrent path must have kernels."""

    def __init__(self, loop: Loop, is_side_by_side: bool = False) -> None:
        self.loop, self.axes = loop, Axes(part_of(loop, loop.core, (), ()))
        self.known = {var for var, kind in loop.kinds.items() if kind != Kind.LOOPED}
        self.is_side_by_side = is_side_by_side

    def everywhere(self) -> Iterator[Reduction]:
        """Yields the reductions that strips could share, at any depth."""
        held = set(self.loop.state) - global_arrays.of(self.loop).versions
        fits = sum(map(self.axes.local_size, filter(self.axes.knows, held))) <= _LARGEST_STATE
        bodies = [(self.loop, self.known)] * fits
        for body, known in bodies:
            bodies += [_inside(op, known) for op in body.ops if op.name == "inner_loop"]
            yield from self._in_core(body, known)

    def sizes(self) -> Iterator[tuple[int, int]]:
        """Yields the length of each such reduction, and the size of its largest value."""
        return ((it.length, max(self.elements(it).values())) for it in self.everywhere())

    def elements(self, reduction: Reduction) -> dict[Op, int]:
        makers = filter(None, (reduction.op, *reduction.parts.values()))
        changing = (op for op in makers if all(map(self.axes.knows, (*op.invars, *op.outvars))))
        return {op: elements_in_row(self.loop, op, self.axes) for op in changing}

    def cut(self, length: int, size: int) -> Loop:
        ops = self._rewritten(self.loop, self.known, length, size)
        ops = hoisted(ops, set(self.known), lambda op: op.primitive is CUT)
        return pruned(self.loop.but(ops=ops))

    def _in_core(self, body: Loop, known: Set[Var]) -> Iterator[Reduction]:
        for op in body.ops:
            if self.axes.knows(op.outvars[0]) and op.outvars[0] not in known:
                found = (self._walked(body, known, op, axes) for axes in _long_axes(op))
                yield from filter(None, [next(filter(None, found), None)])

    def _walked(
        self, body: Loop, known: Set[Var], op: Op, axes: Sequence[int | None]
    ) -> Reduction | None:
        """Follows an axis back from a reduction. It must be local, and end at suitable inputs."""
        parts, pending = dict[Along, Op | None](), _along(op, axes)
        while pending:
            if (part := pending.pop()) in parts:
                continue
            (var, axis), maker = part, body.makers.get(part.var)
            # Repeating a relabelling in each strip is cheaper than reading a second copy of data.
            is_made = maker and (var not in known or maker.name in RELABELS)
            sources = operand_axes(maker, part) if maker and is_made else None
            parts[part] = None if sources is None else maker
            pending += _along(maker, sources) if maker and sources else []
            if self.axes.knows(var):
                shape, length = self.axes.local_shape(var), shape_of(var)[axis]
                most = 0 if self.is_side_by_side else _THIN * length
                is_wide = var not in known and self.axes.local_size(var) > most
                if shape[axis] != length or (is_wide and sources is None):
                    return None
        is_exact = not _compared(body).isdisjoint([op, *parts.values()])
        return None if is_exact else Reduction(op, axes, parts)

    def _beside(self, body: Loop, known: Set[Var], parts: Collection[Along]) -> Iterator[Reduction]:
        """Yields the reductions off the recurrent path that these parts give for little work."""
        for op in body.ops:
            if op.name in COMBINERS and not self.axes.knows(op.outvars[0]):
                for found in filter(
                    None, (self._walked(body, known, op, it) for it in _long_axes(op))
                ):
                    new = [maker for part, maker in found.parts.items() if part not in parts]
                    is_cheap = all(not it or is_aligned(it) or it.name in RELABELS for it in new)
                    if is_cheap and any(it in parts and it.var not in known for it in found.parts):
                        yield found
                        break

    def _rewritten(self, body: Loop, known: Set[Var], length: int, size: int) -> list[Op]:
        """The body's operations, with its reductions of this length in strips, at any depth."""
        found = [each for each in self._in_core(body, known) if each.length == length]
        found += self._beside(body, known, {part for each in found for part in each.parts})
        reductions = {each.op: each for each in found}
        # A reduction that reads another's result, as a variance does a mean, needs a later loop.
        levels, by_level = defaultdict[Var, int](int), defaultdict[int, list[Op]](list)
        for op in body.ops:
            level = max(map(levels.__getitem__, op.invars), default=0)
            levels.update(dict.fromkeys(op.outvars, level + (op in reductions)))
            by_level[level].append(op)
        ops: list[Op] = []
        for _, alike in sorted(by_level.items()):
            for op in (each for each in alike if each not in reductions):
                if op.name == "inner_loop" and self.axes.knows(op.outvars[0]):
                    inner, own = _inside(op, known)
                    op = with_body(op, inner.but(ops=self._rewritten(inner, own, length, size)))
                ops.append(op)
            if group := [reductions[op] for op in alike if op in reductions]:
                thin = {each.op for each in group if self._is_thin(length, each.op)}
                Strips(body, known, group, thin, ops).write(length, size, self.is_side_by_side)
        return ops

    def _is_thin(self, length: int, op: Op) -> bool:
        """Whether a reduction keeps a whole strip of totals, and so waits for no other lane."""
        if self.is_side_by_side:
            return False
        is_sized = self.axes.knows(op.outvars[0]) and op.name in COMBINERS
        return self.axes.local_size(op.invars[0]) == length if is_sized else op.name in COMBINERS


@functools.lru_cache(maxsize=16)
def _compared(body: Loop) -> set[Op]:
    """The operations of each test like `x == x.max()`. Two copies of `x` might round apart."""
    found = set[Op]()
    for op in body.ops:
        path = list(compared_selections(op, body.makers))
        found.update([op, *path] if any(each.name in COMBINERS for each in path) else ())
    return found


def _inside(op: Op, known: Set[Var]) -> tuple[Loop, set[Var]]:
    """An inner loop's body, and those of its values that are known before the outermost loop."""
    inner: Loop = op.params["loop"]
    own = {name for name, var in zip(inner.consts, op.invars, strict=False) if var in known}
    for each in inner.ops:
        own.update(each.outvars if each.name in RULES and own.issuperset(each.invars) else ())
    return inner, own


def _long_axes(op: Op) -> list[Sequence[int | None]]:
    """The axes that `op` reduces, longest first, each as its position in every operand."""
    found: list[Any] = list(zip(op.params["axes"])) if op.name in COMBINERS else []
    if op.name == "dot_general":
        found = list(zip(*op.params["dimension_numbers"][0], strict=True))
    length = lambda axes: shape_of(op.invars[0])[axes[0]]  # noqa: E731
    return sorted((it for it in found if length(it) > _SHORTEST), key=length, reverse=True)


def _along(op: Op, axes: Sequence[int | None]) -> list[Along]:
    pairs = zip(op.invars, axes, strict=True)
    return [Along(var, axis) for var, axis in pairs if axis is not None]
