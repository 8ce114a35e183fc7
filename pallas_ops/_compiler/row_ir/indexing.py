"""Gathers, scatters and dynamic slices: windows of an array, at fixed or computed indices."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._compiler.loop_ir.ops import Op, shape_of

from .builder import Builder
from .elementwise import combine
from .ir import Node, Reach, Shape
from .maps import INT32
from .rule import AxisLabels, Rule, Signature, Site

COMBINERS = {
    "scatter": None,
    "dynamic_update_slice": None,
    **{f"scatter-{name}": name for name in ("add", "sub", "mul", "min", "max")},
}


class Windows(NamedTuple):
    """How the axes of the windows (a gather's result, or a scatter's updates) match the others."""

    along: dict[int, int]  # for each window axis that runs along the operand, the operand's axis
    across: list[int]  # the other window axes, in the order of the indices' axes
    batched: dict[int, int]  # for an axis of the indices, the operand's axis that it runs along
    indexed: Sequence[int]  # the operand's axes that the starts are for


def windows_of(op: Op) -> tuple[Windows, Shape]:
    rank = len(shape_of(op.invars[0]))
    if op.name.startswith("dynamic"):
        shape = shape_of(op.outvars[0] if op.name == "dynamic_slice" else op.invars[1])
        return Windows({axis: axis for axis in range(rank)}, [], {}, range(rank)), shape
    shape = shape_of(op.outvars[0] if op.name == "gather" else op.invars[2])
    windowed, collapsed, indexed, batching, index_batching = op.params["dimension_numbers"]
    kept = [axis for axis in range(rank) if axis not in (*collapsed, *batching)]
    across = [axis for axis in range(len(shape)) if axis not in windowed]
    along, batched = zip(windowed, kept, strict=True), zip(index_batching, batching, strict=True)
    return Windows(dict(along), across, dict(batched), indexed), shape


def _signature(op: Op) -> Signature:
    (windows, shape), whole = windows_of(op), shape_of(op.invars[0])
    is_read = op.name in ("gather", "dynamic_slice")
    # A window as long as its axis can only start at 0, unless an out-of-range start drops it.
    free = {
        own
        for axis, own in windows.along.items()
        if shape[axis] == whole[own] and (own not in windows.indexed or clips(op))
    }
    operand = [
        axis if axis in {*free, *windows.batched.values()} else None for axis in range(len(whole))
    ]
    batch = [
        windows.batched.get(i, ("index", i) if is_read else None)
        for i in range(len(windows.across))
    ]
    labels = dict(zip(windows.across, batch, strict=True))
    labels |= {axis: operand[own] for axis, own in windows.along.items()}
    window = [labels[axis] for axis in range(len(shape))]
    operands: list[AxisLabels]
    if op.name.startswith("dynamic"):
        operands = [operand, *[window] * (not is_read), *[()] * len(whole)]
    else:
        operands = [operand, [*batch, None], *[window] * (not is_read)]
    return Signature(operands, [window if is_read else operand])


def clips(op: Op) -> bool:
    mode = op.params.get("mode", lax.GatherScatterMode.CLIP)
    promised = op.name == "gather" and mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return promised or mode == lax.GatherScatterMode.CLIP


def _locate(b: Builder, site: Site, shape: Shape) -> tuple[Node, Reach, Node]:
    """Returns the windows' index and `Reach` in the operand, and whether each is in bounds."""
    (windows, _), whole = windows_of(site.op), site.args[0].shape
    strides = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    runs = windows.along | {windows.across[i]: own for i, own in windows.batched.items()}
    base = np.zeros(shape, int)
    for axis, positions in enumerate(np.indices(shape, sparse=True)):
        base = base + (positions * strides[runs[axis]] if axis in runs else 0)

    if site.op.name.startswith("dynamic"):
        starts = list(site.args[len(site.args) - len(whole) :])
    else:
        beside = [size if axis in windows.across else 1 for axis, size in enumerate(shape)]
        starts = [
            b.move(lambda x, i=i: x[..., i].reshape(beside), site.args[1])
            for i in range(len(windows.indexed))
        ]
    extents = {own: shape[axis] for axis, own in windows.along.items()}
    index, inside, offsets = b.constant(0, INT32), b.constant(True, bool), np.zeros(1, int)
    for own, start in zip(windows.indexed, starts, strict=True):
        last = whole[own] - extents.get(own, 1)
        clipped = b.map("min", b.map("max", start, 0), min(last, np.iinfo(start.dtype).max))
        if not clips(site.op):
            inside = b.map("and", inside, b.map("eq", start, clipped))
        if last:
            index = b.map("add", index, b.map("mul", b.convert(clipped, INT32), strides[own]))
            offsets = np.add.outer(offsets, np.arange(last + 1) * strides[own]).ravel()
    return index, Reach(np.asarray(base), np.unique(offsets)), inside


def _read(b: Builder, site: Site) -> Node:
    index, reach, inside = _locate(b, site, site.shape)
    found = b.convert(b.take(site.args[0], index, reach), site.dtype)
    fill = site.params.get("fill_value")
    if clips(site.op):
        return found
    if fill is None:
        fill = np.nan if jnp.issubdtype(site.dtype, jnp.floating) else True
    return b.map("select", inside, found, fill)


def write(b: Builder, site: Site) -> Node:
    updates = site.args[1 if site.op.name == "dynamic_update_slice" else 2]
    index, reach, inside = _locate(b, site, updates.shape)
    target, combiner = site.args[0], COMBINERS[site.op.name]
    if target.home is not None:
        if combiner:
            updates = combine(b, combiner, b.take(target, index, reach), updates)
        return b.put(target, updates, index, inside, reach)
    index = b.broadcast(b.map("select", inside, index, -1), updates.shape)
    return put(b, target, updates, index, reach, combiner)


def put(
    b: Builder, target: Node, updates: Node, index: Node, reach: Reach, combiner: str | None = None
) -> Node:
    """Scatters into registers by selects: each element tests every update that could hit it."""
    if index.op == "constant":
        which = np.flatnonzero(index.detail >= 0)
        offsets = index.detail.ravel()[which]
    else:
        which = np.repeat(np.arange(updates.size), len(reach.offsets))
        offsets = np.tile(reach.offsets, updates.size)
    places = reach.base.ravel()[which] + offsets
    order = np.argsort(places, kind="stable")
    turns = np.empty_like(order)
    turns[order] = np.arange(len(order)) - np.searchsorted(places[order], places[order])

    for turn in range(turns.max(initial=-1) + 1):
        # An element with no update in this turn waits for an index that never comes.
        source, awaited = np.zeros(target.size, int), np.full(target.size, -2)
        source[places[turns == turn]] = which[turns == turn]
        awaited[places[turns == turn]] = offsets[turns == turn]
        update, given = (
            b.move(functools.partial(np.take, indices=source.reshape(target.shape)), each)
            for each in (updates, index)
        )
        update = combine(b, combiner, target, update) if combiner else update
        target = b.map("select", b.map("eq", given, awaited.reshape(target.shape)), update, target)
    return target


RULES: dict[str, Rule] = {name: Rule(_signature, write) for name in COMBINERS} | {
    "gather": Rule(_signature, _read, adds=slice(1)),
    "scatter": Rule(_signature, write, adds=slice(0, 3, 2)),
    "dynamic_slice": Rule(_signature, _read, adds=slice(1)),
    "dynamic_update_slice": Rule(_signature, write, adds=slice(2)),
    "scatter-add": Rule(_signature, write, adds=slice(0, 3, 2)),
}
