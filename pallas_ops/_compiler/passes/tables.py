"""Lets a large table's cotangent be updated in place, as the table itself is.

JAX transposes a lookup into a write to zeros, which it then adds to the whole cotangent. And it may
transpose a write into another write, followed by a lookup in the version before.

A cotangent that fits in registers is faster there, so this is only for a loop that does not fit.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from jax import Array
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import windows
from pallas_ops._compiler.loop_ir.global_arrays import MANY_CHOICES, READS
from pallas_ops._compiler.loop_ir.loop import Kind, Loop
from pallas_ops._compiler.loop_ir.ops import Op, apply, aval_of

_LARGE = 2**14  # elements. A smaller table may stay in registers, where nothing is gained.


def updated_in_place(loop: Loop) -> Loop:
    """Makes a backward loop's large cotangents updatable in place."""
    ops: list[Op] = []
    for op in loop.ops if loop.is_backward else ():
        ops += _as_writes(loop, op) or [op]
    ops = _reading_first(ops)
    return loop.but(ops=ops) if ops and ops != list(loop.ops) else loop


def _is_large_write(op: Op) -> bool:
    is_large = op.name in windows.WRITES and aval_of(op.invars[0]).size >= _LARGE
    return is_large and windows.is_single(op) and windows.choices(op) > MANY_CHOICES


def _as_writes(loop: Loop, addition: Op) -> list[Op]:
    """Replaces `table + writes_to_zeros` by additions to those windows of the table."""
    for table, term in [addition.invars, addition.invars[::-1]] * (addition.name == "add_any"):
        writes = _writes_to_zeros(loop, term)
        if writes and loop.kinds[table] == Kind.LOOPED and not _writes_to_zeros(loop, table):
            ops: list[Op] = []
            for write in writes:
                add = functools.partial(_added, write)
                (table,) = apply(ops, add, table, *write.invars[1:], origin=write)
            return [*ops[:-1], replace(ops[-1], outvars=addition.outvars)]
    return []


def _writes_to_zeros(loop: Loop, var: Var) -> list[Op]:
    """The writes that `var` is the sum of, or none if it is anything else."""
    op = loop.makers.get(var)
    if op and op.name == "add_any":
        parts = [_writes_to_zeros(loop, each) for each in op.invars]
        return [*parts[0], *parts[1]] if all(parts) else []
    if not (op and op.name in ("scatter-add", "dynamic_update_slice") and _is_large_write(op)):
        return []
    source = loop.makers.get(op.invars[0])
    while source and source.name == "broadcast_in_dim":
        source = loop.makers.get(source.invars[0])
    is_scalar = source and source.name == "constant" and aval_of(source.outvars[0]).size == 1
    return [op] if source and is_scalar and source.params["value"] == 0 else []


def _added(write: Op, table: Array, *others: Array) -> Array:
    if write.name == "dynamic_update_slice":
        others = others[0] + windows.overwritten(write, table, *others), *others[1:]
    return write(table, *others)[0]


def _reading_first(ops: Sequence[Op]) -> list[Op]:
    """Delays each large write until just before its result is read, and so past other lookups."""
    result, waiting = list[Op](), dict[Var, Op]()
    last_reads = {op.invars[0]: place for place, op in enumerate(ops) if op.name in READS}
    for place, op in enumerate(ops):
        result += [waiting.pop(each) for each in op.invars if each in waiting]
        if _is_large_write(op) and last_reads.get(op.invars[0], -1) > place:
            waiting[op.outvars[0]] = op
        else:
            result.append(op)
    return [*result, *waiting.values()]
