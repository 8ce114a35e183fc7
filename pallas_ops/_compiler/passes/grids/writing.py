"""Writes the operations of a loop whose rows are points, each given as a function of one point."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import points
from pallas_ops._compiler.loop_ir.ops import Op, Pseudo, apply, dtype_of, shape_of
from pallas_ops._compiler.row_ir.ir import Shape

from .lattice import Along, Lattice, View


class PointOps:
    """Collects one body's operations. A value that is no field is the same at every point."""

    def __init__(self, lattice: Lattice, fields: set[Var]) -> None:
        self.lattice, self.fields = lattice, fields
        self.ops: list[Op] = []
        self.origin: Op | None = None  # the user's operation that is being rewritten
        self._made: dict[Hashable, Var] = {}

    def new(self, shape: Sequence[int], dtype: np.dtype, is_field: bool) -> Var:
        var = Var(ShapedArray((*[self.lattice.points] * is_field, *shape), dtype))
        self.fields.update([var] * is_field)
        return var

    def own_shape(self, var: Var) -> Shape:
        return shape_of(var)[var in self.fields :]

    def at_each(self, name: Hashable, function: Callable[..., Any], *args: Var) -> Var:
        """Applies `function` at each point. Equal names and arguments share one result."""
        if (name, *args) not in self._made:
            axes = tuple(0 if each in self.fields else None for each in args)
            mapped = jax.vmap(function, axes) if 0 in axes else function
            (made,) = apply(self.ops, mapped, *args, origin=self.origin)
            self.fields.update([made] * (0 in axes))
            self._made[name, *args] = made
        return self._made[name, *args]

    def on_whole(self, function: Callable[..., Any], var: Var, is_field: bool) -> Var:
        (made,) = apply(self.ops, function, var, origin=self.origin)
        self.fields.update([made] * is_field)
        return made

    def across(self, primitive: Pseudo, args: Sequence[Var], result: Var, **params: Any) -> Var:
        key = primitive.name, *args, *params.items()
        if key not in self._made:
            self.ops.append(Op(primitive, args, [result], params, origin=self.origin))
            self._made[key] = result
        return self._made[key]

    def as_field(self, var: Var) -> Var:
        if var in self.fields:
            return var
        return self.on_whole(lambda x: lax.broadcast(x, [self.lattice.points]), var, True)

    def index(self, entry: Along) -> Var:
        """The index that each point has along an array's axis. It may be out of range."""
        shape = self.lattice.shape
        coordinates = [
            self.across(
                points.COORDINATE, (), self.new((), np.dtype("int32"), True), shape=shape, axis=it
            )
            for it in entry.axes
        ]

        def flat(*arrays: Array) -> Array:
            index = arrays[0] + np.int32(entry.shifts[0])
            for array, axis, shift in list(zip(arrays, *entry, strict=True))[1:]:
                index = index * np.int32(shape[axis]) + (array + np.int32(shift))
            return index

        return self.at_each(entry, flat, *coordinates)

    def from_index(self, entry: Along, least: int, above: Var, below: Var) -> Var:
        """Selects `above` at the points whose index is at least `least`, and `below` elsewhere."""
        if above is below:
            return above
        index = self.index(entry._replace(shifts=(0,)))
        least -= entry.shifts[0]
        flag = self.at_each(("from", least), lambda it: it >= np.int32(least), index)
        return self.at_each("select", lax.select, flag, above, below)

    def within(self, view: View, shape: Shape, var: Var, fill: Any) -> Var:
        """Gives `fill` to the points at which a view lies beyond an array of this shape."""
        own, dtype = self.own_shape(var), dtype_of(var)
        other = self.at_each(
            ("fill", own, dtype.name, str(fill)), lambda: lax.full(own, fill, dtype)
        )
        for axis, entry in view.along.items():
            if entry.shifts[0]:
                var = self.from_index(entry, 0, var, other)
            if (
                len(entry.axes) == 1
                and shape[axis] - entry.shifts[0] < self.lattice.shape[entry.axes[0]]
            ):
                var = self.from_index(entry, shape[axis], other, var)
        return var

    def converted(self, var: Var, shape: Shape, source: View, target: View) -> Var:
        """Turns one view of an array of this shape into another, by the cheapest exchange."""
        whole = [axis for axis, entry in enumerate(source.entries) if entry is None]
        var, shifts = self._picked(var, whole, target), self._shifts(source, target)
        if shifts is None:
            field = self.as_field(var)
            var = self.across(
                points.GATHERED, [field], self.new(shape_of(field), dtype_of(var), False)
            )
            collect = functools.partial(self.lattice.from_points, source, shape)
            var = self._picked(self.at_each(source, collect, var), list(source.along), target)
            whole += source.along
        elif any(shifts) and var in self.fields:
            result = self.new(self.own_shape(var), dtype_of(var), True)
            var = self.across(
                points.NEIGHBOUR, [var], result, shape=self.lattice.shape, shifts=shifts
            )
        indexed = {axis: entry for axis, entry in target.along.items() if axis in whole}
        if not indexed:
            return var

        def look_up(array: Array, *indices: Array) -> Array:
            own = dict(zip(indexed, indices, strict=True))
            starts = [own.get(axis, np.int32(0)) for axis in range(array.ndim)]
            sizes = [1 if axis in own else size for axis, size in enumerate(array.shape)]
            return lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)

        return self.at_each(("at", *indexed), look_up, var, *map(self.index, indexed.values()))

    def _picked(self, var: Var, axes: Sequence[int], target: View) -> Var:
        for axis in axes:
            if isinstance(index := target.entries[axis], int):
                pick = functools.partial(lax.index_in_dim, index=index, axis=axis)
                var = self.at_each(("pick", axis, index), pick, var)
        return var

    def _shifts(self, source: View, target: View) -> tuple[int, ...] | None:
        """How far each point must look to turn one view into another, if all look equally far."""
        grid, pins = self.lattice.shape, dict(target.pins)
        shifts = [0] * len(grid)
        for axis, (axes, own) in source.along.items():
            entry = target.entries[axis]
            if isinstance(entry, int) and pins.keys() >= set(axes):
                indices = np.unravel_index(entry, [grid[each] for each in axes])
                entry = Along(
                    axes, tuple(int(i) - pins[it] for i, it in zip(indices, axes, strict=True))
                )
            if not isinstance(entry, Along) or entry.axes != axes:
                return None
            for each, wanted, held in zip(axes, entry.shifts, own, strict=True):
                shifts[each] = self.lattice.nearest(wanted - held, each)
        return tuple(shifts)
