"""Turns a choice between two versions of a long array into masked writes.

`where(flag, buffer.at[i].set(v), buffer)` touches every element, and keeps both versions alive. The
same result comes from writing either `v` or what is already there.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import windows
from pallas_ops._compiler.loop_ir.global_arrays import (
    MANY_CHOICES,
    READS,
    carry_giving,
    keeps_old_values,
    operand_updated,
)
from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import Op, apply, like, shape_of
from pallas_ops._compiler.row_ir.indexing import windows_of

from .inner import with_body


class Mask(NamedTuple):
    flags: Var
    axes: Sequence[int] = ()  # the axes of the array along which the flags lie
    is_negated: bool = False


def first_version(ops: Sequence[Op], last: Var) -> Var:
    """Follows an array back through the writes among `ops`."""
    for op in reversed(ops):
        if last in op.outvars:
            last = operand_updated(op, last) or last
    return last


def masked(ops: Sequence[Op], first: Var, last: Var, mask: Mask) -> list[Op] | None:
    """Masks the writes in `ops`, so that `last` equals `first` where the mask is false.

    Returns None unless writes to a long array are all that lies between the two. A read between
    them sees a masked version, so the caller must discard its result where the mask is false.
    """
    if max(shape_of(last), default=0) <= MANY_CHOICES:
        return None
    result, choices = _masked(ops, first, last, mask)
    return result if choices > MANY_CHOICES else None


def _masked(ops: Sequence[Op], first: Var, last: Var, mask: Mask) -> tuple[list[Op] | None, int]:
    """Returns the masked operations or None, and the most positions that a write may choose."""
    result, choices = list(ops), 0
    for place, op in reversed(list(enumerate(ops))):
        if last is first or last not in op.outvars:
            continue
        if not (before := operand_updated(op, last)):
            return None, 0
        new, own = (
            _masked_loop(op, last, mask) if op.name == "inner_loop" else _masked_write(op, mask)
        )
        if new is None:
            return None, 0
        result[place : place + 1], last, choices = new, before, max(choices, own)
    return (result, choices) if last is first else (None, 0)


def _masked_loop(op: Op, result: Var, mask: Mask) -> tuple[list[Op] | None, int]:
    inner, carry, flags = op.params["loop"], carry_giving(op, result), like(mask.flags)
    body, choices = _masked(inner.ops, carry, inner.carries[carry], mask._replace(flags=flags))
    return None if body is None else [
        with_body(op, inner.but(ops=body), {flags: mask.flags})
    ], choices


def _masked_write(op: Op, mask: Mask) -> tuple[list[Op] | None, int]:
    layout, shape = windows_of(op)
    runs = {own: axis for axis, own in layout.along.items()}
    runs |= {own: layout.across[i] for i, own in layout.batched.items()}
    whole = shape_of(op.invars[0])
    if not all(own in runs and shape[runs[own]] == whole[own] for own in mask.axes):
        return None, 0
    ops: list[Op] = []
    choose = functools.partial(_new_or_old, op, [runs[own] for own in mask.axes], mask.is_negated)
    invars = list(op.invars)
    (invars[windows.updates_position(op)],) = apply(ops, choose, mask.flags, *op.invars)
    return [*ops, replace(op, invars=invars)], windows.choices(op)


def _new_or_old(
    write: Op, axes: list[int], is_negated: bool, flags: Array, *operands: Any
) -> Array:
    new = operands[windows.updates_position(write)]
    is_sum = write.name in ("scatter-add", "scatter-sub")
    old = jnp.zeros_like(new) if is_sum else windows.overwritten(write, *operands)
    flags = flags.astype(bool).transpose(sorted(range(len(axes)), key=axes.__getitem__))
    flags = lax.broadcast_in_dim(flags, new.shape, sorted(axes))
    return lax.select(flags, *(old, new) if is_negated else (new, old))


def in_turn(
    branches: list[list[Op]], cases: Sequence[Sequence[Var]], taken: Sequence[Var]
) -> dict[int, Var]:
    """Has the branches of a `cond` update one array in turn, by masked writes, where they can.

    It edits `branches` in place. `cases[i]` holds result `i` of every branch. Returns the last
    version of each such array, by the index of its result.
    """
    found = {}
    for number, lasts in enumerate(cases):
        firsts = set(map(first_version, branches, lasts))
        first = current = firsts.pop()
        uses = sum(each.count(first) for each in cases) - list(lasts).count(first)
        changed = [
            ops if last is first else masked(ops, first, last, Mask(flag))
            for ops, last, flag in zip(branches, lasts, taken, strict=True)
        ]
        if firsts or uses or None in changed:
            continue
        for i, (ops, last) in enumerate(zip(changed, lasts, strict=True)):
            branches[i] = [_reading(op, first, current) for op in ops or ()]
            current = current if last is first else last
        found[number] = current
    return found


def _reading(op: Op, old: Var, new: Var) -> Op:
    return (
        replace(op, invars=[new if var is old else var for var in op.invars])
        if old in op.invars
        else op
    )


def where_going(step: Loop, goes: Var, origin: Op) -> Loop:
    """Masks the step of a mapped `while_loop`, so that it leaves finished rows unchanged."""
    ops, carries, axes = list(step.ops), dict(step.carries), range(len(shape_of(goes)))
    for carry, after in step.carries.items():
        # A nested loop of a finished row must see what it would in JAX, or it might not end.
        is_safe = not (step.open_loops and _is_read_back(step, carry, after))
        is_safe &= list(step.carries.values()).count(after) == 1
        if is_safe and (changed := masked(ops, carry, after, Mask(goes, axes))):
            ops = changed
        elif after is not carry:
            (carries[carry],) = apply(ops, _chosen, goes, after, carry, origin=origin)
    return step.but(ops=ops, carries=carries)


def _chosen(goes: Array, new: Array, old: Array) -> Array:
    return lax.select(lax.broadcast_in_dim(goes, new.shape, range(goes.ndim)), new, old)


def _is_read_back(loop: Loop, first: Var, last: Var) -> bool:
    """Whether anything but a write reads a version of the array after `first`."""
    while last is not first and (op := loop.makers.get(last)):
        others = (
            it for it in loop.readers[last] if it and it.name not in (*windows.WRITES, "inner_loop")
        )
        if any(not (it.name in READS and keeps_old_values(loop, it)) for it in others):
            return True
        if op.name == "inner_loop":
            inner, carry = op.params["loop"], carry_giving(op, last)
            reads = (it for it in inner.readers[carry] if it and it.name in READS)
            if _is_read_back(inner, carry, inner.carries[carry]) or not all(
                keeps_old_values(inner, it) for it in reads
            ):
                return True
        last = operand_updated(op, last) or first
    return False


def without_selects(loop: Loop) -> Loop:
    """Masks the writes in place of each select between an array and its next version.

    `vmap` makes such selects from a `cond`.
    """
    replacements: dict[Op, list[Op]] = {}
    for op in loop.ops:
        if (
            op.name == "select_n"
            and len(op.invars) == 3
            and max(shape_of(op.outvars[0]), default=0) > MANY_CHOICES
        ):
            flags, *cases = op.invars
            for is_negated, (old, new) in (False, cases), (True, cases[::-1]):
                writes, mask = _private_writes(loop, old, new), _mask_of(loop, flags, is_negated)
                if writes and (ops := masked(writes, old, new, mask)):
                    replacements |= {write: [] for write in writes}
                    replacements[op] = [*ops[:-1], replace(ops[-1], outvars=op.outvars)]
    if not replacements:
        return loop
    return loop.but(ops=[each for op in loop.ops for each in replacements.get(op, [op])])


def _private_writes(loop: Loop, first: Var, last: Var) -> list[Op]:
    writes: list[Op] = []
    while last is not first:
        op = loop.makers.get(last)
        if not (op and op.name in windows.WRITES and len(loop.readers[last]) == 1):
            return []
        writes, last = [op, *writes], op.invars[0]
    return writes


def _mask_of(loop: Loop, flags: Var, is_negated: bool) -> Mask:
    axes = list(range(len(shape_of(flags))))
    while (op := loop.makers.get(flags)) and op.name == "broadcast_in_dim":
        dimensions, sizes = op.params["broadcast_dimensions"], shape_of(op.invars[0])
        if sizes != tuple(shape_of(flags)[axis] for axis in dimensions):
            break
        flags, axes = op.invars[0], [axes[axis] for axis in dimensions]
    return Mask(flags, axes, is_negated)
