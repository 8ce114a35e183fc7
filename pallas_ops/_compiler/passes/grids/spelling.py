"""Canonicalisation: spells every move at known places as slices and concatenations.

A write of given values at places that only the running program knows, such as a wave's sources,
becomes a select. Each element then looks up its own value, by an array of slots.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import windows
from pallas_ops._compiler.loop_ir.global_arrays import READS
from pallas_ops._compiler.loop_ir.loop import Kind, Loop
from pallas_ops._compiler.loop_ir.ops import Op, apply, dtype_of, shape_of
from pallas_ops._compiler.passes.inner import with_body
from pallas_ops._compiler.row_ir.folding import known_indices
from pallas_ops._compiler.row_ir.indexing import COMBINERS, clips, windows_of
from pallas_ops._compiler.row_ir.maps import identity
from pallas_ops._compiler.row_ir.rules import obstacles

from .lattice import THICKEST_WALL

_MOST_WINDOWS, _LARGE_WINDOW = 32, 16  # in one operation, and elements in each
_DROP = lax.GatherScatterMode.FILL_OR_DROP

# A window's index among its operation's windows, and its start and size along each axis.
type _Window = tuple[tuple[Any, ...], list[int], list[int]]


def respelled(loop: Loop, is_outermost: bool = True) -> Loop:
    loop = _with_pads_joined(loop)
    known, ops, core = known_indices(loop.ops), list[Op](), set(loop.core)
    for op in loop.ops:
        if op.name == "inner_loop":
            ops.append(with_body(op, respelled(op.params["loop"], is_outermost=False)))
            continue
        is_hoisted = is_outermost and loop.kind_of(op) == Kind.FIXED
        function = None if is_hoisted or obstacles(op) else _spelling(loop, op, known, op in core)
        if not function:
            ops.append(op)
            continue
        _define(ops, op, function, op.invars)
    return loop.but(ops=ops)


def _define(ops: list[Op], op: Op, function: Callable[..., Any], args: Sequence[Var]) -> None:
    """Appends the operations of `function(*args)`, whose results take the place of `op`'s."""
    origin = op.origin or op
    for made, var in zip(apply(ops, function, *args, origin=origin), op.outvars, strict=True):
        params = {"new_sizes": shape_of(var), "dimensions": None, "sharding": None}
        ops.append(Op(lax.reshape_p, [made], [var], params, origin=origin))


def _with_pads_joined(loop: Loop) -> Loop:
    """Rewrites `(x + pad(a)) + pad(b)` as `x + concatenate(a, b)`, where the parts fill an axis.

    That is the transpose of a roll. Zeros add nothing, so the result is the same.
    """
    ops: list[Op] = []
    for op in loop.ops:
        found = _complements(loop, op) if op.name == "add_any" else None
        if not found:
            ops.append(op)
            continue
        axis, args = found

        def joined(low: Array, high: Array, *others: Array, axis: int = axis) -> Array:
            return functools.reduce(lax.add, [*others, lax.concatenate([low, high], axis)])

        _define(ops, op, joined, args)
    return loop.but(ops=ops)


def _complements(loop: Loop, addition: Op) -> tuple[int, list[Var]] | None:
    """The axis that two of a sum's latest terms fill between them, their parts and the rest."""
    first, last = addition.invars
    earlier = loop.makers.get(first)
    others, first = (
        (earlier.invars[:1], earlier.invars[1])
        if earlier and earlier.name == "add_any"
        else ([], first)
    )
    pads = [op for op in map(loop.makers.get, (first, last)) if op and op.name == "pad"]
    fills = [loop.makers.get(op.invars[1]) for op in pads]
    if len(pads) < 2 or not all(
        it and it.name == "constant" and it.params["value"] == 0 for it in fills
    ):
        return None
    low, high = sorted(pads, key=lambda op: op.params["padding_config"])
    for axis, sizes in enumerate(
        zip(shape_of(low.invars[0]), shape_of(high.invars[0]), strict=True)
    ):
        wanted = [(0, 0, 0)] * len(shape_of(first)), [(0, 0, 0)] * len(shape_of(first))
        wanted[0][axis], wanted[1][axis] = (0, sizes[1], 0), (sizes[0], 0, 0)
        if wanted == tuple(list(map(tuple, op.params["padding_config"])) for op in (low, high)):
            return axis, [low.invars[0], high.invars[0], *others]
    return None


def _spelling(
    loop: Loop, op: Op, known: dict[Var, np.ndarray], is_core: bool
) -> Callable[..., Any] | None:
    if op.name == "pad":
        config = op.params["padding_config"]
        if not any(interior for *_, interior in config):
            return functools.partial(padded, config)
        is_given = loop.kinds[op.invars[0]] != Kind.LOOPED
        return functools.partial(_dilated, config) if is_given else None
    if op.name == "slice" and op.params["strides"] is None:
        bounds = op.params["start_indices"], op.params["limit_indices"]
        is_wall = any(map(_is_wall, shape_of(op.invars[0]), *bounds))
        return functools.partial(_sliced, *bounds) if is_wall else None
    if op.name == "stack":
        return lambda *parts: _stacked(parts, op.params["axis"])
    if op.name in ("split", "unstack"):
        return functools.partial(_parts, op.params["axis"], op.params.get("sizes"))
    if op.name not in (*READS, *COMBINERS):
        return None
    updates = None if op.name in READS else op.invars[windows.updates_position(op)]
    indices = [var for var in op.invars[1:] if var is not updates]
    is_given = bool(updates) and Kind.LOOPED not in map(loop.kinds.get, op.invars[1:])
    if all(var in known for var in indices) and (found := _windows(op, [*map(known.get, indices)])):
        is_large = math.prod(found[0][2]) >= _LARGE_WINDOW
        if len(found) == 1 or is_large or (is_core and not is_given):
            return functools.partial(_written if updates else _read, op, found)
    return functools.partial(_injected, op) if is_given and _is_sparse(op) else None


def padded(config: Sequence[tuple[int, int, int]], array: Array, fill: Array) -> Array:
    for axis, (low, high, _) in enumerate(config):
        sides = [
            lax.broadcast(fill, (*array.shape[:axis], max(size, 0), *array.shape[axis + 1 :]))
            for size in (low, high)
        ]
        size = array.shape[axis] + max(low, 0) + max(high, 0)
        array = _joined([sides[0], array, sides[1]], axis)
        array = _between(array, axis, max(-low, 0), size + min(high, 0))
    return array


def _is_wall(size: int, start: int, end: int) -> bool:
    return 1 < end - start <= THICKEST_WALL <= size // 3


def _sliced(starts: Sequence[int], ends: Sequence[int], array: Array) -> Array:
    for axis, bounds in enumerate(zip(starts, ends, strict=True)):
        array = _between(array, axis, *bounds)
    return array


def _between(array: Array, axis: int, start: int, end: int) -> Array:
    """Slices an axis. A wall is cut into layers, which a point may then read one by one."""
    if _is_wall(array.shape[axis], start, end):
        return _joined([_between(array, axis, it, it + 1) for it in range(start, end)], axis)
    is_all = end - start == array.shape[axis]
    return array if is_all else lax.slice_in_dim(array, start, end, axis=axis)


def _joined(parts: Sequence[Array], axis: int) -> Array:
    return lax.concatenate([part for part in parts if part.shape[axis]], axis)


def _stacked(parts: Sequence[Array], axis: int) -> Array:
    return _joined([lax.expand_dims(part, [axis]) for part in parts], axis)


def _parts(axis: int, sizes: Sequence[int] | None, array: Array) -> list[Array]:
    ends = np.cumsum([0, *(sizes or [1] * array.shape[axis])]).tolist()
    return [_between(array, axis, *bounds) for bounds in itertools.pairwise(ends)]


def _windows(op: Op, indices: Sequence[Any]) -> list[_Window]:
    """Lists an operation's windows. The list is empty if they are many, or one is dropped."""
    (along, across, batched, indexed), shape = windows_of(op)
    whole, counts = shape_of(op.invars[0]), [shape[axis] for axis in across]
    extents = {own: shape[axis] for axis, own in along.items()}
    sizes = [extents.get(axis, 1) for axis in range(len(whole))]
    table = np.array(indices) if op.name.startswith("dynamic") else indices[0]
    found = []
    for index in np.ndindex(*counts) if math.prod(counts) <= _MOST_WINDOWS else ():
        starts = [0] * len(whole)
        for own, start in zip(indexed, table[index].tolist(), strict=True):
            starts[own] = min(max(start, 0), whole[own] - sizes[own])
            if starts[own] != start and not clips(op):
                return []
        for axis, own in batched.items():
            starts[own] = index[axis]
        found.append((index, starts, sizes))
    return found


def _read(op: Op, found: Sequence[_Window], array: Array, *indices: Array) -> Array:
    (along, across, _, _), shape = windows_of(op)
    inner = [shape[axis] for axis in along]
    parts = [lax.slice(array, starts, np.add(starts, sizes).tolist()) for _, starts, sizes in found]
    if len(parts) == 1:
        return parts[0]
    stacked = _stacked([part.reshape(inner) for part in parts], 0)
    stacked = stacked.reshape(*(shape[axis] for axis in across), *inner)
    return jnp.moveaxis(stacked, range(len(across)), across)


def _written(op: Op, found: Sequence[_Window], array: Array, *others: Array) -> Array:
    updates, across = others[windows.updates_position(op) - 1], windows_of(op)[0].across
    combiner = COMBINERS[op.name]
    for index, starts, sizes in found:
        update = updates
        for axis, position in zip(across, index, strict=True):
            update = _between(update, axis, position, position + 1)
        update = update.reshape(sizes)
        if combiner in ("add", "sub"):
            ends = np.subtract(array.shape, np.add(starts, sizes)).tolist()
            config = [(*widths, 0) for widths in zip(starts, ends, strict=True)]
            array = _combined(combiner, array, padded(config, update, jnp.zeros((), array.dtype)))
        else:
            array = _replaced(array, starts, update, combiner)
    return array


def _combined(combiner: str | None, old: Array, update: Array) -> Array:
    if combiner and old.dtype == bool:
        return old | update if combiner in ("add", "max") else old & update
    return getattr(lax, combiner)(old, update) if combiner else update


def _replaced(array: Array, starts: Sequence[int], update: Array, combiner: str | None) -> Array:
    """Cuts the window out along one axis after another, and joins the parts again."""
    axis = next((it for it in range(array.ndim) if array.shape[it] != update.shape[it]), None)
    if axis is None:
        return _combined(combiner, array, update)
    start, end = starts[axis], starts[axis] + update.shape[axis]
    middle = _replaced(_between(array, axis, start, end), starts, update, combiner)
    after = _between(array, axis, end, array.shape[axis])
    return _joined([_between(array, axis, 0, start), middle, after], axis)


def _is_sparse(write: Op) -> bool:
    updates = write.invars[windows.updates_position(write)]
    return windows.choices(write) >= _LARGE_WINDOW and dtype_of(updates).kind != "b"


def numbered(shape: Sequence[int]) -> Array:
    return lax.iota(np.int32, math.prod(shape)).reshape(shape)


def _looked_up(slots: Array, values: Array) -> Array:
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(values.reshape(-1), slots[..., None], numbers, (1,), mode="clip")


def _dilated(config: Sequence[tuple[int, int, int]], array: Array, fill: Array) -> Array:
    slots = lax.pad(numbered(array.shape), np.int32(-1), config)
    return lax.select(slots >= 0, _looked_up(slots, array), lax.broadcast(fill, slots.shape))


def _injected(op: Op, array: Array, *others: Array) -> Array:
    nowhere, combiner = lax.full(array.shape, -1, np.int32), COMBINERS[op.name]
    if op.name == "dynamic_update_slice":
        updates, *starts = others
        (slots,) = op(nowhere, numbered(updates.shape), *starts)
    else:
        (indices, updates), numbers = others, op.params["dimension_numbers"]
        mode = lax.GatherScatterMode.CLIP if clips(op) else _DROP
        slots = lax.scatter_max(nowhere, indices, numbered(updates.shape), numbers, mode=mode)
        if combiner and windows.count(op) > 1:
            owners = windows.gathered(numbers, slots, indices, updates, mode, updates.size)
            updates = _merged(combiner.replace("sub", "add"), owners.ravel(), updates.ravel())
    return lax.select(slots >= 0, _combined(combiner, array, _looked_up(slots, updates)), array)


def _merged(combiner: str, owners: Array, updates: Array) -> Array:
    """Combines the updates that collide, each into the one that owns their element."""
    dtype = jnp.promote_types(updates.dtype, "float32" if updates.dtype.kind not in "iu" else bool)
    start = jnp.full(updates.shape, identity(combiner, dtype))
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    write = getattr(lax, f"scatter_{combiner}")
    merged = write(start, owners[:, None], updates.astype(dtype), numbers, mode=_DROP)
    return merged.astype(updates.dtype)
