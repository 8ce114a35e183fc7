"""Runs a loop's strips side by side, as the points of a grid. This is data parallelism.

Each point keeps a copy of the state, and computes its own strip's terms. It then reads those of all
points and combines them in the same order, so the copies never differ.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import points
from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import Op, apply, aval_of, like, shape_of
from pallas_ops._compiler.passes.inner import with_body

from .reindexing import RELABELS

_REDUCTIONS = {combiner: name for name, combiner in points.COMBINERS.items()}
_LARGE_TERM = 256  # elements
_SUMS = "reduce_sum", "dot_general"


def side_by_side(loop: Loop) -> Loop:
    """The loop as a grid, if it holds inner loops that were cut for that."""
    inner = (op.params["loop"] for op in loop.owners if op.name == "inner_loop")
    if not (counts := {each.length for each in inner if each.is_side_by_side}):
        return loop
    fields = set[Var]()
    ops = _Body(fields).rewritten(loop.ops)
    return loop.but(ops=ops, grid=points.Grid(tuple(counts), frozenset(fields), has_strips=True))


class _Sum(NamedTuple):
    """A value that is the sum of all points' terms, and of what each point has alike."""

    terms: Var
    rest: Var | None


class _Body:
    """Rewrites one body. Points add up their own terms first, and so send fewer to each other."""

    def __init__(self, fields: set[Var]) -> None:
        self.fields, self.ops, self.sums = fields, list[Op](), dict[Var, _Sum]()

    def rewritten(self, ops: Sequence[Op]) -> list[Op]:
        for op in ops:
            if op.name != "inner_loop":
                self._add(op)
            elif (inner := op.params["loop"]).is_side_by_side:
                self._add_strips(op, inner)
            else:
                self.ops.append(
                    with_body(op, inner.but(ops=_Body(self.fields).rewritten(inner.ops)))
                )
        return self.ops

    def _add_strips(self, op: Op, inner: Loop) -> None:
        """Gives each turn of `inner` to a point, which starts from the neutral initial totals."""
        axes = tuple(0 if each in inner.xs else None for each in inner.inputs)
        step = jax.vmap(inner.step, axes, axis_size=inner.length)
        made = apply(self.ops, step, *op.invars, origin=op)
        self.fields.update(made, op.invars[len(op.invars) - len(inner.xs) :])
        for terms, after, total in zip(made, inner.carries.values(), op.outvars, strict=True):
            self._define(total, inner.makers[after].name, _Sum(terms, None), op)

    def _add(self, op: Op) -> None:
        sums = [self.sums[each] for each in op.invars if each in self.sums]
        is_even = all(aval_of(it).size == aval_of(op.outvars[0]).size for it in op.invars)
        # A user's own additions keep their order. Those of cotangents and of strips have none.
        is_addition = op.name == "add_any" or (op.name == "add" and op.written.name in _SUMS)
        if not (sums and is_even and (is_addition or op.name in RELABELS)):
            self.ops.append(op)
        elif op.name in RELABELS:
            ((terms, rest),) = sums
            (terms,) = apply(self.ops, jax.vmap(op), terms, origin=op)
            rest = rest and apply(self.ops, op, rest, origin=op)[0]
            self._define(op.outvars[0], "add", _Sum(terms, rest), op)
        elif len(set(map(shape_of, op.invars))) > 1:
            self.ops.append(op)
        else:
            rests = [self.sums[it].rest if it in self.sums else it for it in op.invars]
            both = self._added([each.terms for each in sums])
            assert both
            self._define(op.outvars[0], "add", _Sum(both, self._added(rests)), op)

    def _added(self, parts: Sequence[Var | None]) -> Var | None:
        given = list(filter(None, parts))
        return apply(self.ops, lax.add, *given)[0] if given[1:] else next(iter(given), None)

    def _define(self, var: Var, combiner: str, parts: _Sum, origin: Op) -> None:
        """Computes `var` in every point. That is dead code if only later sums read it."""
        everything = like(parts.terms)
        self.ops.append(Op(points.GATHERED, [parts.terms], [everything], origin=origin))
        reduce = functools.partial(_combined, combiner)
        self._added([*apply(self.ops, reduce, everything, origin=origin), parts.rest])
        self.ops.append(replace(self.ops.pop(), outvars=[var]))
        self.sums |= {var: parts} if combiner == "add" else {}


def _combined(combiner: str, terms: Array) -> Array:
    """Combines the points' terms. A lane reads all those of a large array, so needs no shuffle."""
    if combiner == "add" and terms.size // len(terms) >= _LARGE_TERM:
        return functools.reduce(lax.add, jnp.unstack(terms))
    return getattr(lax, _REDUCTIONS[combiner])(terms, [0])
