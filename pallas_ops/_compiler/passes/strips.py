"""Strip mining: turns reductions along a long axis into an inner loop over strips of that axis.

A likelihood of many data, or the gradient of a large minibatch, makes large values only to reduce
them. Each strip computes its own part of them, so neither registers nor code grow with the axis.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.loop import Kind, Loop, wide_dtype
from pallas_ops._compiler.loop_ir.ops import Op, Pseudo, apply, dtype_of, like, shape_of
from pallas_ops._compiler.loop_ir.points import COMBINERS
from pallas_ops._compiler.row_ir.axes import Axes
from pallas_ops._compiler.row_ir.elementwise import ON_BOOLEANS, is_aligned
from pallas_ops._compiler.row_ir.maps import BOOL, identity
from pallas_ops._compiler.row_ir.rules import RULES, obstacles

from .cut import compared_selections
from .decompose import INNER_LOOP
from .inner import hoisted, pruned, with_body
from .partition import elements_in_row, part_of
from .reindexing import Along, operand_axes, with_size

_SHORTEST = 32  # A strip should fill a warp.
_THIN = 4  # elements for each index of the axis, in a changing value that strips may share out
_MOST_LENGTHS = 3
# It is cheaper to repeat these in a strip than to read what they make of its other inputs.
_RELABELS = frozenset({"broadcast_in_dim", "transpose", "reshape", "squeeze"})
_COMBINE = {
    "add": jnp.add,
    "mul": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
}


def _cut(array: Array, *, axis: int, start: int, size: int, count: int | None) -> list[Array]:
    """`count` strips side by side, or a lone one. The axis goes last, so that loads coalesce."""
    part = lax.slice_in_dim(
        jnp.moveaxis(array, axis, -1), start, start + size * (count or 1), 1, -1
    )
    return [jnp.moveaxis(part.reshape(*part.shape[:-1], count, size), -2, 0) if count else part]


# It has no kernel, so it is always done before the loop.
_CUT = Pseudo("cut into strips", _cut)


class _Reduction(NamedTuple):
    op: Op
    axes: Sequence[int | None]  # for each operand, the long axis
    parts: dict[Along, Op | None]  # all that it reduces, each with its maker unless it is an input

    @property
    def length(self) -> int:
        return shape_of(self.op.invars[0])[self.axes[0] or 0]

    @property
    def combiner(self) -> str:
        name = COMBINERS.get(self.op.name, "add")
        return ON_BOOLEANS.get(name, name) if dtype_of(self.op.outvars[0]) == BOOL else name

    def combine(self, first: Array, second: Array) -> Array:
        return _COMBINE[self.combiner](first, second)


def largest_value(loop: Loop) -> int:
    """The most elements of a row that a reduction along a long axis takes, or 0 with none."""
    if any(map(obstacles, loop.core)):
        return 0
    return max((size for _, size in _Miner(loop).sizes()), default=0)


def in_strips(loop: Loop, most: int) -> Loop:
    """Cuts the longest axes into strips, until no reduced value has over `most` elements."""
    for _ in range(_MOST_LENGTHS):
        miner = _Miner(loop)
        large = [pair for pair in miner.sizes() if pair[1] > most]
        length, elements = max(large, default=(0, 0))
        if not large or (longest := length * most // elements) < _SHORTEST:
            break
        ops = miner.rewritten(loop, miner.known, length, _strip_size(length, longest))
        ops = hoisted(ops, set(miner.known), lambda op: op.primitive is _CUT)
        loop = pruned(loop.but(ops=ops))
    return loop


def _strip_size(length: int, most: int) -> int:
    """A power of two, which fills all lanes, or a little less if that leaves no remainder."""
    full = 1 << (most.bit_length() - 1)
    return next((size for size in range(full, full * 3 // 4, -1) if length % size == 0), full)


class _Miner:
    def __init__(self, loop: Loop) -> None:
        self.loop, self.axes = loop, Axes(part_of(loop, loop.core, (), ()))
        self.known = {var for var, kind in loop.kinds.items() if kind != Kind.LOOPED}

    def sizes(self) -> Iterator[tuple[int, int]]:
        """Yields the length of each reduction that strips could share, and its largest value."""
        bodies = [(self.loop, self.known)]
        for body, known in bodies:
            bodies += [_inside(op, known) for op in body.ops if op.name == "inner_loop"]
            for each in self._in_core(body, known):
                makers = (op for op in (each.op, *each.parts.values()) if op)
                changing = (op for op in makers if op.outvars[0] not in known)
                yield each.length, max(elements_in_row(self.loop, it, self.axes) for it in changing)

    def _in_core(self, body: Loop, known: Set[Var]) -> Iterator[_Reduction]:
        for op in body.ops:
            if self.axes.knows(op.outvars[0]) and op.outvars[0] not in known:
                found = (self._walked(body, known, op, axes) for axes in _long_axes(op))
                yield from filter(None, [next(filter(None, found), None)])

    def _walked(
        self, body: Loop, known: Set[Var], op: Op, axes: Sequence[int | None]
    ) -> _Reduction | None:
        """Follows an axis back from a reduction. It must be local, and end at suitable inputs."""
        parts, pending = dict[Along, Op | None](), _along(op, axes)
        while pending:
            if (part := pending.pop()) in parts:
                continue
            (var, axis), maker = part, body.makers.get(part.var)
            is_made = maker and (var not in known or maker.name in _RELABELS)
            sources = operand_axes(maker, part) if maker and is_made else None
            parts[part] = None if sources is None else maker
            pending += _along(maker, sources) if maker and sources else []
            if self.axes.knows(var):
                shape, length = self.axes.local_shape(var), shape_of(var)[axis]
                is_wide = var not in known and self.axes.local_size(var) > _THIN * length
                if shape[axis] != length or (is_wide and sources is None):
                    return None
        is_exact = not _compared(body).isdisjoint([op, *parts.values()])
        return None if is_exact else _Reduction(op, axes, parts)

    def _beside(
        self, body: Loop, known: Set[Var], parts: Collection[Along]
    ) -> Iterator[_Reduction]:
        """Yields the reductions off the recurrent path that these parts give for little work."""
        for op in body.ops:
            if op.name in COMBINERS and not self.axes.knows(op.outvars[0]):
                for found in filter(
                    None, (self._walked(body, known, op, it) for it in _long_axes(op))
                ):
                    new = [maker for part, maker in found.parts.items() if part not in parts]
                    is_cheap = all(not it or is_aligned(it) or it.name in _RELABELS for it in new)
                    if is_cheap and any(it in parts and it.var not in known for it in found.parts):
                        yield found
                        break

    def rewritten(self, body: Loop, known: Set[Var], length: int, size: int) -> list[Op]:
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
                    op = with_body(op, inner.but(ops=self.rewritten(inner, own, length, size)))
                ops.append(op)
            if group := [reductions[op] for op in alike if op in reductions]:
                thin = {each.op for each in group if self._is_thin(length, each.op)}
                _Strips(body, known, group, thin, ops).write(length, size)
        return ops

    def _is_thin(self, length: int, op: Op) -> bool:
        """Whether a reduction keeps a whole strip of totals, and so waits for no other lane."""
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


class _Strips:
    """Appends to `ops` the loop that computes a group of reductions."""

    def __init__(
        self,
        body: Loop,
        known: Set[Var],
        group: Sequence[_Reduction],
        thin: Set[Op],
        ops: list[Op],
    ) -> None:
        self.known, self.group, self.thin, self.ops = known, group, thin, ops
        order = {var: number for number, var in enumerate(body.kinds)}
        parts = {part: maker for each in group for part, maker in each.parts.items()}
        self.parts = sorted(parts.items(), key=lambda each: order[each[0].var])

    def write(self, length: int, size: int) -> None:
        (count, rest), step = divmod(length, size), list[Op]()
        stacks = {part: self._cut(part, 0, size, count) for part, it in self.parts if not it}
        xs = {part: like(stack, shape=shape_of(stack)[1:]) for part, stack in stacks.items()}
        given = {xs[part]: stack for part, stack in stacks.items()}
        carries: dict[Var, Var] = {}
        for each, term in zip(self.group, self._terms(step, xs, size, self.thin), strict=True):
            total, start = like(term), identity(each.combiner, dtype_of(term))
            make = functools.partial(jnp.full, shape_of(term), start, dtype_of(term))
            (given[total],) = apply(self.ops, make, origin=each.op)
            (carries[total],) = apply(step, each.combine, total, term, origin=each.op)
        inner = Loop(step, carries, list(xs.values()), (), count, is_in_strips=True).but()
        operands, totals = [given.get(it, it) for it in inner.inputs], list(map(like, carries))
        origin = self.group[0].op.origin or self.group[0].op
        self.ops.append(Op(INNER_LOOP, operands, totals, {"loop": inner}, origin=origin))

        lasts: Sequence[Var | None] = [None] * len(totals)
        if rest:
            inputs = {part: self._cut(part, count * size, rest, None) for part in stacks}
            lasts = self._terms(self.ops, inputs, rest, ())
        for each, total, last in zip(self.group, totals, lasts, strict=True):
            finish = functools.partial(_finished, each, each.op in self.thin)
            (whole,) = apply(self.ops, finish, total, *filter(None, [last]), origin=each.op)
            same = {"new_sizes": shape_of(whole), "dimensions": None, "sharding": None}
            self.ops.append(Op(lax.reshape_p, [whole], each.op.outvars, same, origin=origin))

    def _cut(self, part: Along, start: int, size: int, count: int | None) -> Var:
        params: dict[str, Any] = {"axis": part.axis, "start": start, "size": size, "count": count}
        if part.var not in self.known:
            return apply(self.ops, functools.partial(_cut, **params), part.var)[0]
        others = np.delete(shape_of(part.var), part.axis).tolist()
        made = like(part.var, shape=(*filter(None, [count]), *others, size))
        self.ops.append(Op(_CUT, [part.var], [made], params))
        return made

    def _terms(
        self, ops: list[Op], inputs: dict[Along, Var], size: int, unreduced: Collection[Op]
    ) -> list[Var]:
        """Appends one strip's work, and returns what it adds to each reduction."""
        strips: dict[Along, Var] = {}

        def operands(op: Op, axes: Sequence[int | None]) -> list[Var]:
            pairs = zip(op.invars, axes, strict=True)
            return [var if axis is None else strips[Along(var, axis)] for var, axis in pairs]

        for part, maker in self.parts:
            if maker:
                given = operands(maker, operand_axes(maker, part) or ())
                ops.append(replace(with_size(maker, part, size), invars=given))
                strips[part] = ops[-1].outvars[maker.outvars.index(part.var)]
            else:
                restore = functools.partial(jnp.moveaxis, source=-1, destination=part.axis)
                (strips[part],) = apply(ops, restore, inputs[part])
        return [
            apply(
                ops,
                functools.partial(_term, it.op, it.op not in unreduced),
                *operands(it.op, it.axes),
                origin=it.op,
            )[0]
            for it in self.group
        ]


def _term(op: Op, is_reduced: bool, *operands: Array) -> Array:
    """A strip's part of a reduction. It is never rounded to 16 bits, since the whole was not."""
    wide = wide_dtype(dtype_of(op.outvars[0]))
    if op.name == "dot_general":
        return replace(op, params=op.params | {"preferred_element_type": wide})(*operands)[0]
    return op(operands[0].astype(wide))[0] if is_reduced else operands[0].astype(wide)


def _finished(reduction: _Reduction, is_thin: bool, total: Array, *last: Array) -> Array:
    total = reduction.op(total)[0] if is_thin else total
    whole = functools.reduce(reduction.combine, last, total)
    return whole.astype(dtype_of(reduction.op.outvars[0]))
