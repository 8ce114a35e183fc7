"""A loop in the form where each point is a row, and the conversion of its arrays to and fro."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import points
from pallas_ops._compiler.loop_ir.loop import Loop, Results, Run
from pallas_ops._compiler.loop_ir.ops import Op, Values, aval_of, dtype_of, shape_of
from pallas_ops._compiler.passes.outside import Outside
from pallas_ops._compiler.passes.partition import elements_in_row, part_of
from pallas_ops._compiler.row_ir.axes import Axes
from pallas_ops._compiler.row_ir.rules import RULES, obstacles
from pallas_ops._runtime.failures import ObstacleError
from pallas_ops._runtime.sizes import needs_64_bits

from . import extent, lattice, sampling, spelling
from .body import Body, Seen
from .lattice import Lattice, View
from .writing import PointOps

_LARGEST_VALUE = 16 * 1024  # elements that one point computes at once
_MOST_GATHERED = 2**21  # elements of a field that any point may read


def forms(loop: Loop) -> Iterator["Form"]:
    """Yields a form for each grid on which the points have little to compute."""
    if any(map(obstacles, loop.core)):
        return
    whole = spelling.respelled(loop)
    core = part_of(whole, whole.core, (), ())
    for grid in lattice.candidates(core, Axes(core)):
        tried: list[Sequence[Op]] = []
        for is_lean in False, True:
            inner = extent.inside_of(whole, grid, is_lean)
            if inner.ops in tried:
                continue
            tried.append(inner.ops)
            try:
                yield Form(whole, inner, grid)
                break
            except ObstacleError:
                continue


class Form:
    def __init__(self, whole: Loop, inner: Loop, grid: Lattice) -> None:
        """`inner` is the part of the `whole` loop that the points run."""
        self._whole, self._inner, self._grid = whole, inner, grid
        self._samplers = {y: op for y in inner.ys if (op := extent.sampler_of(inner, y, grid))}
        sources = [self._samplers[y].invars[0] if y in self._samplers else y for y in inner.ys]
        self._outputs = [(it, grid.primary(it) or View.whole(it)) for it in (*sources, *inner.sums)]
        # For each y that only some points write: where each element of its source goes in it.
        ops, slots = list(inner.ops), dict[Var, Seen]()
        for y, (source, primary) in zip(inner.ys, self._outputs, strict=False):
            if y in self._samplers or (primary.along and not grid.is_exact(primary, shape_of(y))):
                slots[y] = sampling.slots_of(ops, y, self._samplers.get(y), source), primary
        self._slots = {y: var for y, (var, _) in slots.items()}
        wider = replace(inner, ops=ops, ys=[*inner.ys, *self._slots.values()])
        body = self._body = Body(wider, grid, [*self._outputs, *slots.values()], self._entrance)
        if not any(primary.along for primary in body.primaries.values()):
            raise ObstacleError("none of its carries lies on the grid")

        writer = PointOps(grid, set())
        self._given = {
            (var, view): writer.new(view.shape(shape_of(var)), dtype_of(var), bool(view.along))
            for var, view in body.inputs
        }
        carries, made = body.write(writer, self._given)
        count = len(self._outputs)
        for y, own in zip(slots, made[count:], strict=True):
            number, size = list(inner.ys).index(y), aval_of(y).size
            own = writer.within(self._outputs[number][1], shape_of(self._slots[y]), own, -1)
            result = writer.new([size], dtype_of(y), False)
            made[number] = writer.across(points.PLACED, [made[number], own], result, size=size)
        self._ys, self._sums = made[: len(inner.ys)], made[len(inner.ys) : count]
        self.loop = inner.but(
            ops=writer.ops,
            carries=carries,
            xs=[new for (var, _), new in self._given.items() if var in inner.xs],
            ys=self._ys,
            sums=self._sums,
            is_reproducible=extent.must_round_alike(inner, grid),
            grid=points.Grid(grid.shape, frozenset(writer.fields)),
        )
        self._check()

    def _entrance(self, var: Var, views: Sequence[View]) -> Mapping[View, View]:
        """Maps each wanted view of an input to the view that is loaded. No stream is copied."""
        grid, whole = self._grid, View.whole(var)
        if var in self._inner.xs:
            primary = None if grid.is_pairs(var) else grid.primary(var, views)
            if primary and grid.is_exact(primary, shape_of(var)):
                return dict.fromkeys(views, primary)
            own = {view: view._replace(pins=()) for view in views}
            return {it: own[it] if grid.is_exact(it, shape_of(var)) else whole for it in views}

        def may_be_laid_out(view: View) -> bool:
            is_flat = (len(it.axes) > 1 and any(it.shifts) for it in view.along.values())
            return grid.is_covered_by(view) and not any(is_flat)

        return {it: it._replace(pins=()) if may_be_laid_out(it) else whole for it in views}

    def _check(self) -> None:
        """Raises an ObstacleError if a point would have to work on much of the grid."""
        loop = self.loop
        if reasons := [reason for op in loop.ops for reason in obstacles(op)]:
            raise ObstacleError(*reasons)
        axes = Axes(loop)
        for op in loop.owners:
            if op.name == "gathered":
                fits = axes.local_size(op.outvars[0]) <= _MOST_GATHERED
            elif op.name in ("inner_loop", "placed") or RULES[op.name].is_move:
                fits = op.name == "placed" or axes.local_size(op.outvars[0]) <= _MOST_GATHERED
            else:
                fits = elements_in_row(loop, op, axes) <= _LARGEST_VALUE
            if not fits or needs_64_bits(aval_of(op.outvars[0]).size):
                raise ObstacleError(op.describe("needs too much of the grid at each point"))
        placed = {op.outvars[0] for op in loop.ops if op.name == "placed"}
        if max(map(axes.local_size, set(loop.outputs) - placed)) > _LARGEST_VALUE:
            raise ObstacleError("each point would hold too much")

    def run(self, values: Values, run: Run) -> Results:
        whole, inner, grid, primaries = self._whole, self._inner, self._grid, self._body.primaries
        outside, given = Outside(whole, values), dict[Var, Array]()
        listed = {
            y: sampling.Listed(op, *map(outside.value, op.invars[1:]))
            for y, op in self._samplers.items()
            if sampling.is_listed(op)
        }
        outside.known |= {self._slots[y]: each.slots for y, each in listed.items()}
        for (var, view), new in self._given.items():
            spread = functools.partial(grid.to_points, view)
            given[new] = (jax.vmap(spread) if var in inner.xs else spread)(outside.value(var))
        for (var, primary), new in zip(primaries.items(), self.loop.carries, strict=True):
            given[new] = grid.to_points(primary, jnp.asarray(values[var], dtype_of(var)))
        results = run(self.loop, given)
        for y, new, (_, primary) in zip(inner.ys, self._ys, self._outputs, strict=False):
            collect = functools.partial(grid.from_points, primary, shape_of(y))
            stacked = results.stacked[new]
            if y in self._slots:
                stacked = listed[y].finished(stacked) if y in listed else stacked
                outside.known[y] = stacked.reshape(inner.length, *shape_of(y))
            else:
                outside.known[y] = jax.vmap(collect)(stacked)
        sums = zip(self._sums, self._outputs[len(inner.ys) :], strict=True)
        for new, (var, primary) in sums:
            outside.totals[var] = grid.from_points(primary, shape_of(var), results.summed[new])
        last = {
            var: grid.from_points(primary, shape_of(var), results.last[new])
            for (var, primary), new in zip(primaries.items(), self.loop.carries, strict=True)
        }
        summed = {var: outside.total(var) for var in whole.sums}
        return Results(last, {var: outside.stacked(var) for var in whole.ys}, summed)
