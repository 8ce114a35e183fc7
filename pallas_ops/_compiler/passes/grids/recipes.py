"""For each operation, which views of its operands a point needs to compute a view of its result.

This is the index arithmetic of loop fusion. A slice only shifts an index, and a concatenation
selects by it. Where an index cannot pass through an operation, the point computes that whole axis.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import points
from pallas_ops._compiler.loop_ir.loop import wide_dtype
from pallas_ops._compiler.loop_ir.ops import Op, dtype_of, shape_of
from pallas_ops._compiler.row_ir.elementwise import ON_BOOLEANS
from pallas_ops._compiler.row_ir.maps import BOOL, identity
from pallas_ops._compiler.row_ir.rules import RULES

from .lattice import THICKEST_WALL, Along, Entry, Lattice, View
from .writing import PointOps


class Recipe(NamedTuple):
    view: View  # that it computes, which may have whole axes where the wanted one had indices
    needs: Sequence[tuple[Var, View]]
    write: Callable[..., Var]  # takes a `PointOps` and what it needs


def recipe_for(op: Op, view: View, lattice: Lattice) -> Recipe:
    return _SPECIAL.get(op.name, _by_labels)(op, view, lattice)


def _without(view: View, axes: Sequence[int]) -> View:
    return view._replace(
        entries=tuple(None if i in axes else it for i, it in enumerate(view.entries))
    )


def _by_labels(op: Op, view: View, lattice: Lattice) -> Recipe:
    """Passes each index to the operands' axes that have the same label."""
    describe = RULES[op.name].signature
    assert describe
    operands, (labels,), summed = describe(op)
    view = _without(view, [axis for axis, label in enumerate(labels) if label is None])
    entries = dict(zip(labels, view.entries, strict=True))
    views = [View(tuple(map(entries.get, each)), view.pins) for each in operands]
    if (op.name in points.COMBINERS or op.name == "dot_general") and not view.along:
        reduced = [axis for axis, label in enumerate(operands[0]) if label in (None, *summed)]
        if shared := lattice.matched(op.invars[0], reduced):
            entries |= {operands[0][axis]: it for axis, it in shared.along.items()}
            views = [View(tuple(map(entries.get, each))) for each in operands[1:]]
            first = (
                shared.along.get(axis) if axis in reduced else entries.get(label)
                for axis, label in enumerate(operands[0])
            )
            views.insert(0, View(tuple(first)))
            write = functools.partial(_over_points, op, shared)
            return Recipe(view, list(zip(op.invars, views, strict=True)), write)

    params, shape = dict(op.params), view.shape(shape_of(op.outvars[0]))
    if op.name == "broadcast_in_dim":
        params["shape"] = shape
    elif "slice_sizes" in params:
        params["slice_sizes"] = views[0].shape(params["slice_sizes"])

    def write_at_each(writer: PointOps, *args: Var) -> Var:
        return writer.at_each((op, shape), lambda *it: replace(op, params=params)(*it)[0], *args)

    return Recipe(view, list(zip(op.invars, views, strict=True)), write_at_each)


def _over_points(op: Op, shared: View, writer: PointOps, *args: Var) -> Var:
    """Reduces each point's own terms, and then all points' results."""
    dtype = dtype_of(op.outvars[0])
    wide, reduction = wide_dtype(dtype), op.name.replace("dot_general", "reduce_sum")

    def own(*arrays: Array) -> Array:
        if op.name == "dot_general":
            return replace(op, params=op.params | {"preferred_element_type": wide})(*arrays)[0]
        return op(arrays[0].astype(wide))[0]

    terms, combiner = writer.at_each((op, "terms"), own, *args), points.COMBINERS[reduction]
    if dtype == BOOL:
        combiner = ON_BOOLEANS.get(combiner, combiner)
        reduction = f"reduce_{combiner}"
    terms = writer.within(shared, shape_of(op.invars[0]), terms, identity(combiner, wide))
    result = writer.new(writer.own_shape(terms), wide, False)
    total = writer.across(points.TOTAL, [writer.as_field(terms)], result, reduction=reduction)
    return writer.at_each(dtype, lambda it: it.astype(dtype), total)


def _slice(op: Op, view: View, lattice: Lattice) -> Recipe:
    (source,), sizes = op.invars, shape_of(op.outvars[0])
    starts, ends = list(op.params["start_indices"]), list(op.params["limit_indices"])
    strides, needed = list(op.params["strides"] or [1] * len(sizes)), view
    for axis, (entry, size) in enumerate(zip(view.entries, sizes, strict=True)):
        if size == 1 or isinstance(entry, int):
            entry = starts[axis] + strides[axis] * (entry if isinstance(entry, int) else 0)
        elif isinstance(entry, Along) and size != shape_of(source)[axis]:
            is_shift = strides[axis] == len(entry.axes) == 1
            entry = Along(entry.axes, (entry.shifts[0] + starts[axis],)) if is_shift else None
            view = view if is_shift else view.but(axis, None)
        needed = needed.but(axis, entry)
        if entry is not None:
            starts[axis], ends[axis], strides[axis] = 0, 1, 1

    def write(writer: PointOps, var: Var) -> Var:
        if writer.own_shape(var) == view.shape(sizes):
            return var
        name = op, view.shape(sizes)
        return writer.at_each(name, lambda it: lax.slice(it, starts, ends, strides), var)

    return Recipe(view, [(source, needed)], write)


def _rev(op: Op, view: View, lattice: Lattice) -> Recipe:
    axes, sizes = op.params["dimensions"], shape_of(op.outvars[0])
    needed = view = _without(view, [axis for axis in axes if axis in view.along])
    for axis in axes:
        if isinstance(index := view.entries[axis], int):
            needed = needed.but(axis, sizes[axis] - 1 - index)
    return Recipe(
        view,
        [(op.invars[0], needed)],
        lambda writer, var: writer.at_each(op, lambda it: op(it)[0], var),
    )


def _concatenate(op: Op, view: View, lattice: Lattice) -> Recipe:
    axis = op.params["dimension"]
    entry, sizes = view.entries[axis], [shape_of(var)[axis] for var in op.invars]
    parts = list(zip(op.invars, itertools.accumulate(sizes, initial=0), sizes, strict=False))
    if isinstance(entry, int):
        var, start = next((var, start) for var, start, size in parts if entry < start + size)
        return Recipe(view, [(var, view.but(axis, entry - start))], lambda _, var: var)
    if entry is None or len(entry.axes) > 1:
        return _by_labels(op, view, lattice)

    (own,), (shift,) = entry
    found: dict[int, tuple[Var, View]] = {}  # by the first index at which each is used
    for var, start, size in parts:
        seen = range(max(start, shift), min(start + size, shift + lattice.shape[own]))
        if len(seen) > THICKEST_WALL:
            found[start] = var, view.but(axis, Along((own,), (shift - start,)))
        for index in seen if len(seen) <= THICKEST_WALL else ():
            pins = tuple(sorted((dict(view.pins) | {own: index - shift}).items()))
            found[index] = var, view.but(axis, index - start)._replace(pins=pins)
    # No point that is in range needs this view, so any value will do.
    found = found or {0: (op.invars[0], view.but(axis, 0))}

    def write(writer: PointOps, *args: Var) -> Var:
        result = args[0]
        for start, var, before in zip(list(found)[1:], args[1:], args, strict=False):
            result = result if var is before else writer.from_index(entry, start, var, result)
        return result

    return Recipe(view, list(found.values()), write)


def _reshape(op: Op, view: View, lattice: Lattice) -> Recipe:
    (source,), sizes = op.invars, shape_of(op.outvars[0])
    needed = View.whole(source)._replace(pins=view.pins)
    order = op.params["dimensions"] if op.name == "reshape" else None
    for before, after in _runs(shape_of(source), sizes):
        entries = [view.entries[axis] for axis in after]
        lengths = [shape_of(source)[axis] for axis in before], [sizes[axis] for axis in after]
        found = None if order else _regrouped(entries, *lengths, view, lattice)
        for axis, entry in zip(before, found or (), strict=False):
            needed = needed.but(axis, entry)
        view = view if found else _without(view, after)
    shape = view.shape(sizes)

    def write(writer: PointOps, var: Var) -> Var:
        return writer.at_each(
            ("reshape", shape, order), lambda it: lax.reshape(it, shape, order), var
        )

    return Recipe(view, [(source, needed)], write)


def _runs(before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[list[int], ...]]:
    """Yields the shortest runs of two shapes' axes that hold the same elements."""
    shapes = before, after
    left = [[axis for axis, size in enumerate(shape) if size > 1] for shape in shapes]
    while all(left):
        runs = [left[0].pop(0)], [left[1].pop(0)]
        while (
            sizes := [
                math.prod(shape[it] for it in run) for shape, run in zip(shapes, runs, strict=True)
            ]
        )[0] != sizes[1]:
            side = int(sizes[1] < sizes[0])
            runs[side].append(left[side].pop(0))
        yield runs


def _regrouped(
    entries: Sequence[Entry],
    before: Sequence[int],
    after: Sequence[int],
    view: View,
    lattice: Lattice,
) -> Sequence[Entry] | None:
    """The entries for a run of axes before a reshape, given those after it, if there are any."""
    first, pins = entries[0], dict(view.pins)
    if len(before) == len(after) == 1:
        return entries
    if isinstance(first, Along) and len(after) == 1:
        is_split = before == [lattice.shape[axis] for axis in first.axes]
        return (
            [Along((it,), (shift,)) for it, shift in zip(*first, strict=True)] if is_split else None
        )
    if len(before) > 1 or tuple(after) != lattice.shape:
        return None
    shifts: list[int] = []
    for axis, entry in enumerate(entries):
        if isinstance(entry, int) and axis in pins:
            entry = Along((axis,), (entry - pins[axis],))
        if not isinstance(entry, Along) or entry.axes != (axis,):
            return None
        shifts += entry.shifts
    return [Along(tuple(range(len(after))), tuple(shifts))]


def _iota(op: Op, view: View, lattice: Lattice) -> Recipe:
    (var,), axis = op.outvars, op.params["dimension"]
    entry, shape, dtype = view.entries[axis], view.shape(shape_of(var)), dtype_of(var)

    def write(writer: PointOps) -> Var:
        if isinstance(entry, Along):
            spread = lambda index: jnp.full(shape, index.astype(dtype))  # noqa: E731
            return writer.at_each((op, shape), spread, writer.index(entry))
        first = np.array(entry or 0, dtype)
        return writer.at_each(
            (op, shape, entry), lambda: lax.broadcasted_iota(dtype, shape, axis) + first
        )

    return Recipe(view, [], write)


def _constant(op: Op, view: View, lattice: Lattice) -> Recipe:
    def write(writer: PointOps) -> Var:
        (var,) = op.outvars
        writer.ops.append(replace(op, outvars=[writer.new(shape_of(var), dtype_of(var), False)]))
        return writer.ops[-1].outvars[0]

    return Recipe(View.whole(op.outvars[0]), [], write)


_SPECIAL: dict[str, Callable[[Op, View, Lattice], Recipe]] = {
    "slice": _slice,
    "rev": _rev,
    "concatenate": _concatenate,
    "reshape": _reshape,
    "squeeze": _reshape,
    "iota": _iota,
    "constant": _constant,
}
