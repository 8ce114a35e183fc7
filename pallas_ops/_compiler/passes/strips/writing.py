"""Writes the inner loop that takes a group of reductions one strip at a time."""

import functools
from collections.abc import Collection, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.loop import Loop, wide_dtype
from pallas_ops._compiler.loop_ir.ops import Op, Pseudo, apply, dtype_of, like, shape_of
from pallas_ops._compiler.loop_ir.points import COMBINERS
from pallas_ops._compiler.passes.decompose import INNER_LOOP
from pallas_ops._compiler.row_ir.elementwise import ON_BOOLEANS
from pallas_ops._compiler.row_ir.maps import BOOL, MAPS, identity

from .reindexing import Along, operand_axes, with_size


def _cut(array: Array, *, axis: int, start: int, size: int, count: int | None) -> list[Array]:
    """Cuts out `count` strips, or with None a lone one. The axis goes last, for coalescing."""
    part = lax.slice_in_dim(
        jnp.moveaxis(array, axis, -1), start, start + size * (count or 1), 1, -1
    )
    return [jnp.moveaxis(part.reshape(*part.shape[:-1], count, size), -2, 0) if count else part]


# It has no kernel, so it is always done before the loop.
CUT = Pseudo("cut into strips", _cut, is_harmless=True)


class Reduction(NamedTuple):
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
        return MAPS[self.combiner].meaning(first, second)


class Strips:
    """Appends to `ops` the loop that computes a group of reductions."""

    def __init__(
        self,
        body: Loop,
        known: Set[Var],
        group: Sequence[Reduction],
        thin: Set[Op],
        ops: list[Op],
    ) -> None:
        self.known, self.group, self.thin, self.ops = known, group, thin, ops
        order = {var: number for number, var in enumerate(body.kinds)}
        parts = {part: maker for each in group for part, maker in each.parts.items()}
        self.parts = sorted(parts.items(), key=lambda each: order[each[0].var])

    def write(self, length: int, size: int, is_side_by_side: bool) -> None:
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
        inner = Loop(step, carries, list(xs.values()), (), count)
        inner = inner.but(is_in_strips=True, is_side_by_side=is_side_by_side)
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
        self.ops.append(Op(CUT, [part.var], [made], params))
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


def _finished(reduction: Reduction, is_thin: bool, total: Array, *last: Array) -> Array:
    total = reduction.op(total)[0] if is_thin else total
    whole = functools.reduce(reduction.combine, last, total)
    return whole.astype(dtype_of(reduction.op.outvars[0]))
