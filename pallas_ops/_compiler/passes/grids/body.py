"""Rewrites a loop's body for one point, by demand: a backward pass, and then a forward one.

The first finds which views of each value are wanted. A field is computed once, in its primary view,
and its other views come from other points. Any other value is computed for each view, and so a
matrix of pairs is never stored.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.loop import Kind, Loop
from pallas_ops._compiler.loop_ir.ops import Op, dtype_of, shape_of
from pallas_ops._compiler.row_ir.rules import RULES
from pallas_ops._runtime.failures import ObstacleError

from .lattice import Lattice, View
from .recipes import Recipe, recipe_for
from .writing import PointOps

_MOST_VIEWS = 200  # of one value, which bounds the time that a hopeless step can take

type Seen = tuple[Var, View]
# Given a const or an x and the views that are wanted of it, says which view each is made from.
type Entrance = Callable[[Var, Sequence[View]], Mapping[View, View]]


class Body:
    def __init__(
        self, loop: Loop, lattice: Lattice, outputs: Iterable[Seen], entrance: Entrance
    ) -> None:
        self.loop, self.lattice = loop, lattice
        self._wanted = defaultdict[Var, dict[View, None]](dict)
        self._made: dict[Seen, Var] = {}  # as its operation computes it, or as it is passed in
        self._seen: dict[Seen, Var] = {}  # as it is wanted
        self._steps: list[tuple[Op | None, Callable[[PointOps], None]]] = []  # the last one first
        self._is_long = {it: any(map(lattice.is_long, shape_of(it))) for it in loop.inputs}
        for op in loop.ops:
            self._is_long |= dict.fromkeys(op.outvars, any(map(self._is_long.get, op.invars)))

        self.primaries = {var: lattice.primary(var) or View.whole(var) for var in loop.carries}
        for predicate in list(loop.carries)[: loop.is_open]:
            self.primaries[predicate] = View.whole(predicate)
        self._nexts = [
            self._want(after, self.primaries[var]) for var, after in loop.carries.items()
        ]
        self._outputs = [self._want(*each) for each in outputs]
        for op in reversed(loop.ops):
            if op.name == "inner_loop":
                self._plan_loop(op)
            elif self._wanted[op.outvars[0]]:
                self._plan(op)
        self.inputs: list[Seen] = []  # of the consts and xs
        for var in (*loop.consts, *loop.xs):
            sources = entrance(var, list(self._wanted[var]))
            self.inputs += [(var, view) for view in dict.fromkeys(sources.values())]
            self._convert(None, var, sources)
        for var, primary in self.primaries.items():
            self._convert(None, var, dict.fromkeys(self._wanted[var], primary))

    def write(
        self, writer: PointOps, given: Mapping[Seen, Var]
    ) -> tuple[dict[Var, Var], list[Var]]:
        """Writes the step from its `inputs`. Returns its carries' nexts, and its outputs."""
        carries = [
            writer.new(primary.shape(shape_of(var)), dtype_of(var), bool(primary.along))
            for var, primary in self.primaries.items()
        ]
        self._made = dict(given) | dict(zip(self.primaries.items(), carries, strict=True))
        for op, step in reversed(self._steps):
            writer.origin = op and (op.origin or op)
            step(writer)
        nexts = dict(zip(carries, self._finished(writer, self._nexts), strict=True))
        return nexts, self._finished(writer, self._outputs)

    def _finished(self, writer: PointOps, wanted: Sequence[Seen]) -> list[Var]:
        return [writer.as_field(self._seen[it]) if it[1].along else self._seen[it] for it in wanted]

    def _want(self, var: Var, view: View) -> Seen:
        pairs = zip(shape_of(var), view.entries, strict=True)
        entries = tuple(None if size == 1 else entry for size, entry in pairs)
        view = View(entries, view.pins if self._is_long[var] else ())
        self._wanted[var][view] = None
        if len(self._wanted[var]) > _MOST_VIEWS:
            raise ObstacleError("its points read too many others")
        return var, view

    def _convert(self, op: Op | None, var: Var, sources: Mapping[View, View]) -> None:
        def step(writer: PointOps) -> None:
            for view, source in sources.items():
                made = self._made[var, source]
                self._seen[var, view] = writer.converted(made, shape_of(var), source, view)

        self._steps.append((op, step))

    def _plan(self, op: Op) -> None:
        (var,), lattice = op.outvars, self.lattice
        views = list(self._wanted[var])
        is_kept = self.loop.kinds[var] != Kind.FIXED and not RULES[op.name].is_move
        primary = lattice.primary(var, views) if is_kept and not lattice.is_pairs(var) else None
        recipes = {it: recipe_for(op, it, lattice) for it in ([primary] if primary else views)}
        self._convert(op, var, {view: recipes[primary or view].view for view in views})
        for recipe in {each.view: each for each in recipes.values()}.values():
            needs = [self._want(*each) for each in recipe.needs]
            self._steps.append((op, functools.partial(self._follow, var, recipe, needs)))

    def _follow(self, var: Var, recipe: Recipe, needs: Sequence[Seen], writer: PointOps) -> None:
        self._made[var, recipe.view] = recipe.write(writer, *map(self._seen.__getitem__, needs))

    def _plan_loop(self, op: Op) -> None:
        inner: Loop = op.params["loop"]
        ys = [(var, self.lattice.primary(var) or View.whole(var)) for var in inner.ys]
        body = Body(inner, self.lattice, ys, lambda _, views: dict(zip(views, views, strict=True)))
        operands = dict(zip(inner.inputs, op.invars, strict=True))
        given = {
            (var, view): self._want(operands[var], _in_time(view) if var in inner.xs else view)
            for var, view in body.inputs
        }
        init = [self._want(operands[var], primary) for var, primary in body.primaries.items()]
        primaries = [*body.primaries.values(), *(_in_time(view) for _, view in ys)]
        for var, primary in zip(op.outvars, primaries, strict=True):
            self._convert(op, var, dict.fromkeys(self._wanted[var], primary))

        def step(writer: PointOps) -> None:
            arrays = {name: self._seen[each] for name, each in given.items()}
            results = _loop(writer, op, body, arrays, self._finished(writer, init))
            self._made.update(zip(zip(op.outvars, primaries, strict=True), results, strict=True))

        self._steps.append((op, step))


def _in_time(view: View) -> View:
    return view._replace(entries=(None, *view.entries))


def _loop(
    writer: PointOps, op: Op, body: Body, given: Mapping[Seen, Var], init: Sequence[Var]
) -> list[Var]:
    """Writes an inner loop. In its streams, time comes before the points."""
    inner, fields = body.loop, writer.fields
    operands, names, xs = dict[Var, Var](), dict[Seen, Var](), list[Var]()
    for (var, view), operand in given.items():
        is_x, is_field = var in inner.xs, operand in fields
        name = writer.new(writer.own_shape(operand)[is_x:], dtype_of(operand), is_field)
        if is_x and is_field:
            operand = writer.on_whole(lambda it: jnp.swapaxes(it, 0, 1), operand, False)
        names[var, view], operands[name] = name, operand
        xs += [name] * is_x
    inside = PointOps(writer.lattice, fields)
    carries, ys = body.write(inside, names)
    loop = inner.but(ops=inside.ops, carries=carries, xs=xs, ys=ys)
    operands |= zip(carries, init, strict=True)
    last = [writer.new(writer.own_shape(it), dtype_of(it), it in fields) for it in carries]
    stacks = {it: writer.new((loop.length, *shape_of(it)), dtype_of(it), False) for it in loop.ys}
    invars, outvars = [operands[var] for var in loop.inputs], [*last, *stacks.values()]
    writer.ops.append(replace(op, invars=invars, outvars=outvars, params={"loop": loop}))
    return last + [
        writer.on_whole(lambda it: jnp.swapaxes(it, 0, 1), stacks[y], True)
        if y in fields
        else stacks[y]
        for y in ys
    ]
