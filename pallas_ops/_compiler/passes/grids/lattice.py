"""Guesses which axes of a loop's arrays run along a grid, and how each point sees an array.

The guess goes by sizes. A wrong one makes points read far away, which is slow but exact.
"""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import windows
from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import shape_of
from pallas_ops._compiler.row_ir.axes import Axes
from pallas_ops._compiler.row_ir.ir import Shape

_SHORTEST_AXIS, _SHORTEST_VECTOR = 8, 32
THICKEST_WALL = 4  # A part this thin is taken a layer at a time, so that its place is known.
_WIDEST_WALLS = 16  # elements by which an array may be shorter than the grid, as an interior is


class Along(NamedTuple):
    """The index of a point's coordinate plus a shift. A flattened axis has one for each part."""

    axes: tuple[int, ...]  # of the grid
    shifts: tuple[int, ...]


# What a point sees of one axis of an array: an index that follows it, a fixed one, or None for all.
type Entry = Along | int | None


class View(NamedTuple):
    entries: tuple[Entry, ...]
    # Coordinates that are known, as (axis, value), since only the points on a wall use this view.
    pins: tuple[tuple[int, int], ...] = ()

    @classmethod
    def whole(cls, var: Var) -> "View":
        return cls((None,) * len(shape_of(var)))

    @property
    def along(self) -> dict[int, Along]:
        return {axis: it for axis, it in enumerate(self.entries) if isinstance(it, Along)}

    def shape(self, whole: Shape) -> Shape:
        """The shape of what one point sees. Each axis that has an index keeps a size of 1."""
        return tuple(n if it is None else 1 for n, it in zip(whole, self.entries, strict=True))

    def but(self, axis: int, entry: Entry) -> "View":
        return self._replace(entries=(*self.entries[:axis], entry, *self.entries[axis + 1 :]))


@dataclass(frozen=True)
class Lattice:
    shape: Shape
    lengths: tuple[frozenset[int], ...]  # that the state's arrays have along each axis
    axes: Axes  # of the loop's core, which tell batch axes from the grid's

    @property
    def points(self) -> int:
        return math.prod(self.shape)

    def is_long(self, size: int) -> bool:
        return 2 * size > min(map(min, self.lengths))

    def is_covered_by(self, view: View) -> bool:
        return sum(len(it.axes) for it in view.along.values()) == len(self.shape)

    def is_pairs(self, var: Var) -> bool:
        """Whether the array has an element for each pair of points."""
        return len(self.shape) == 1 and sum(self._fits(n, (0,)) for n in self.local_shape(var)) > 1

    def primary(self, var: Var, wanted: Sequence[View] = ()) -> View | None:
        """The view in which the points hold all of a field between them, or None if it is none.

        It is near the `wanted` views, so that few of them need a neighbour.
        """
        sizes = shape_of(var)
        covering = [view.along for view in wanted if self.is_covered_by(view)]
        usable = [
            along
            for along in covering
            if all(self._fits(sizes[axis], it.axes) for axis, it in along.items())
        ]
        if not usable:
            return self.matched(var, range(len(sizes)))
        view = View.whole(var)
        for axis, (axes, _) in usable[0].items():
            alike = [it[axis].shifts[0] for it in usable if axis in it and it[axis].axes == axes]
            shift = statistics.median_low(self.nearest(each, axes[0]) for each in alike)
            shift = min(max(shift, sizes[axis] - self._size(axes)), 0)
            view = view.but(axis, Along(axes, (shift,) * len(axes)))
        return view

    def matched(self, var: Var, among: Iterable[int]) -> View | None:
        """The view that lays the last fitting axes of an array along the grid, if it has them."""
        sizes, everything = self.local_shape(var), tuple(range(len(self.shape)))
        view, missing = View.whole(var), everything
        for axis in sorted(among, reverse=True):
            for axes in (missing[-1:], missing) if missing else ():
                if self._fits(sizes[axis], axes):
                    spare = self._size(axes) - sizes[axis]
                    shift = -(spare // 2) if spare <= _WIDEST_WALLS else 0
                    view = view.but(axis, Along(axes, (shift,) * len(axes)))
                    missing = missing[: -len(axes)]
                    break
        return None if missing else view

    def nearest(self, shift: int, axis: int) -> int:
        """The shortest shift that reaches the same point, as the grid wraps around."""
        size = self.shape[axis]
        return (shift + size // 2) % size - size // 2

    def is_exact(self, view: View, shape: Shape) -> bool:
        """Whether the points see each element of an array once, so that a reshape will do."""
        is_whole = (
            not any(it.shifts) and shape[axis] == self._size(it.axes)
            for axis, it in view.along.items()
        )
        return self.is_covered_by(view) and all(is_whole) and int not in map(type, view.entries)

    def to_points(self, view: View, array: Array) -> Array:
        """The field of what each point sees of an array, or the array if all see it whole."""
        if not view.along:
            return array
        shape, padding = view.shape(array.shape), [(0, 0, 0)] * array.ndim
        for axis, (size, entry) in enumerate(zip(array.shape, view.entries, strict=True)):
            if entry is not None:
                first, count = (
                    (entry, 1)
                    if isinstance(entry, int)
                    else (entry.shifts[0], self._size(entry.axes))
                )
                padding[axis] = -first, first + count - size, 0
        if any(map(any, padding)):
            array = lax.pad(array, jnp.zeros((), array.dtype), padding)
        order = sorted(view.along, key=view.along.__getitem__)
        # The grid's axes are merged where they are, so that XLA can cancel a kernel's transpose.
        array = jnp.moveaxis(array, order, range(min(order), min(order) + len(order)))
        array = lax.collapse(array, min(order), min(order) + len(order))
        return jnp.moveaxis(array, min(order), 0).reshape(self.points, *shape)

    def from_points(self, view: View, shape: Shape, field: Array) -> Array:
        """Inverts `to_points`, for a view that covers an array of this shape."""
        if not view.along:
            return field
        order = sorted(view.along, key=view.along.__getitem__)
        others = [size for axis, size in enumerate(field.shape[1:]) if axis not in order]
        used = {axis for it in view.along.values() for axis in it.axes}
        if len(used) < len(self.shape):
            firsts = tuple(slice(None if axis in used else 1) for axis in range(len(self.shape)))
            field = field.reshape(*self.shape, -1)[firsts]
        sizes, first = [self._size(view.along[axis].axes) for axis in order], min(order)
        array = jnp.moveaxis(field.reshape(math.prod(sizes), *others), 0, first)
        array = array.reshape(*others[:first], *sizes, *others[first:])
        array = jnp.moveaxis(array, range(first, first + len(order)), order)
        for axis, (_, (shift, *_)) in view.along.items():
            if array.shape[axis] != shape[axis]:
                array = lax.slice_in_dim(array, -shift, shape[axis] - shift, axis=axis)
        return array

    def _size(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def local_shape(self, var: Var) -> Shape:
        return self.axes.local_shape(var) if self.axes.knows(var) else shape_of(var)

    def _fits(self, size: int, axes: tuple[int, ...]) -> bool:
        if len(axes) > 1:
            return size == self._size(axes)
        return any(0 <= n - size <= min(n // 2, _WIDEST_WALLS) for n in self.lengths[axes[0]])


def candidates(core: Loop, axes: Axes) -> Iterator[Lattice]:
    """Yields the grids that a loop's state may lie on, with the most axes first."""
    tables = set(_table_shapes(core))
    state = [axes.local_shape(var) for var in core.state if shape_of(var) not in tables]
    largest = max(state, key=math.prod, default=())
    # A solver's state is often flat, and its step reshapes it.
    reshaped = (axes.local_shape(op.outvars[0]) for op in core.owners if op.name == "reshape")
    alike = [shape for shape in reshaped if math.prod(shape) == math.prod(largest)]
    shape = max([largest, *alike], key=lambda each: len(_longest(each, 3)))
    for count in 3, 2:
        if len(sizes := _longest(shape, count)) == count:
            near = [it for it in (_longest(each, count) for each in state) if _is_near(it, sizes)]
            sizes = tuple(map(max, zip(sizes, *near, strict=True)))
            yield Lattice(sizes, tuple(frozenset([size]) for size in sizes), axes)
    if lengths := {size for each in state for size in _longest(each, 1)}:
        shortest = min(max(lengths), _SHORTEST_VECTOR)
        yield Lattice((max(lengths),), (frozenset(it for it in lengths if it >= shortest),), axes)


def _longest(shape: Shape, count: int) -> Shape:
    long = [axis for axis, size in enumerate(shape) if size >= _SHORTEST_AXIS]
    return tuple(shape[axis] for axis in sorted(sorted(long, key=shape.__getitem__)[-count:]))


def _is_near(shape: Shape, other: Shape) -> bool:
    gaps = (abs(one - two) for one, two in itertools.zip_longest(shape, other, fillvalue=0))
    return len(shape) == len(other) and max(gaps) <= _WIDEST_WALLS


def _table_shapes(loop: Loop) -> Iterator[Shape]:
    """The shapes of the arrays that are written at changing places, such as a solver's errors."""
    for op in loop.ops:
        if op.name == "inner_loop":
            yield from _table_shapes(op.params["loop"])
        elif op.name in windows.WRITES:
            updates = op.invars[windows.updates_position(op)]
            if not all(loop.is_fixed(var) for var in op.invars[1:] if var is not updates):
                yield shape_of(op.invars[0])
