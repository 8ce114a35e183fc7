"""A model of XLA's fusion: which values it writes to memory, and how many bytes are live at once.

A value is assumed to be stored unless it is known to fuse into what reads it.
"""

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from jax.extend import core
from jax.extend.core import Var

from pallas_ops._compat import compat
from pallas_ops._compiler.loop_ir.ops import (
    ALIASES,
    CUSTOM_CALLS,
    PLAIN_CALLS,
    Op,
    aval_of,
    bytes_of,
    flattened,
)
from pallas_ops._compiler.row_ir.rules import RULES, instructions

# Prefixes of the primitives that fuse their operands' computation, but store their result.
_REDUCTIONS = (
    "reduce_sum",
    "reduce_prod",
    "reduce_m",
    "reduce_and",
    "reduce_or",
    "reduce_xor",
    "arg",
)
_IN_PLACE = ("scatter", "dynamic_update_slice")
_FREE = frozenset({"complex", "conj", "copy", "imag", "random_unwrap", "random_wrap", "real"})
_MOST_REPEATED = 8  # instructions for an element, up to which XLA computes it in each reader

# The bytes that an operation needs while it runs, or None to leave them to the model.
type Workspace = Callable[[Op], int | None]


def fuses(op: Op) -> bool:
    """Whether XLA can compute `op`'s result element by element, inside whatever reads it."""
    is_barrier = op.name.startswith(("dot_general", *_REDUCTIONS, *_IN_PLACE))
    return (op.name in RULES and not is_barrier) or op.name in _FREE


def stored_values(ops: Sequence[Op], results: Iterable[Var]) -> set[Var]:
    """The results of `ops` that XLA writes to memory."""
    results = list(results)
    costly = _costly(ops, ())
    # A value that is cheap to compute from stored ones is computed again by each of its readers.
    return _stored(ops, results, _costly(ops, _stored(ops, results, costly)))


def _costly(ops: Sequence[Op], shared: Container[Var]) -> set[Var]:
    """The values that are too costly to recompute in each reader.

    The work is summed along chains of fused operations, and restarts at a costly `shared` value.
    """
    work, costly = dict[Var, float](), set[Var]()
    for op in filter(fuses, ops):
        total = instructions(op) + sum(work.get(it, 0) for it in op.invars)
        costly.update(op.outvars if total > _MOST_REPEATED else ())
        work |= {it: total for it in op.outvars if not (it in costly and it in shared)}
    return costly


def _stored(ops: Sequence[Op], results: Iterable[Var], costly: Container[Var]) -> set[Var]:
    stored = set(results)
    readers: dict[Var, set[Op]] = {}  # for each value, up to two of the launches that need it
    for op in reversed(ops):
        for var in op.outvars:
            is_shared = len(readers.get(var, ())) > 1 and op.name not in ALIASES
            if not fuses(op) or (is_shared and var in costly):
                stored.add(var)
        launches = {op} if not stored.isdisjoint(op.outvars) else set()
        launches = launches.union(*(readers.get(it, ()) for it in op.outvars if it not in stored))
        for var in op.invars:
            readers[var] = set(itertools.islice(readers.get(var, set()) | launches, 2))
        if (op.name in ALIASES and op.outvars[0] in stored) or op.name.startswith(_IN_PLACE):
            stored.add(op.invars[0])
        elif not (fuses(op) or op.name.startswith(_REDUCTIONS)):
            stored.update(op.invars)
    return stored.intersection(var for op in ops for var in op.outvars)


def peak_bytes(
    ops: Sequence[Op], results: Sequence[Var], workspace: Workspace = lambda op: None
) -> int:
    """The most bytes that temporaries take at once, by a liveness analysis."""
    stored, buffers = stored_values(ops, results), dict[Var, Var]()
    for op in ops:
        for operand, result in _shared_buffers(op):
            source = buffers.get(operand, operand)
            if op.name in ALIASES or source in stored:
                buffers[result] = source
    kept = {buffers.get(var, var) for var in results}
    ends: dict[Var, int] = {}  # the position of the last launch that reads each value
    changes = [0] * (len(ops) + 1)
    for position, op in reversed(list(enumerate(ops))):
        # A value stays live while anything that shares its buffer, or is fused from it, is live.
        for var in op.invars:
            later = op.outvars if stored.isdisjoint(op.outvars) else ()
            ends[var] = max(ends.get(var, 0), position, *(ends.get(it, 0) for it in later))
        for operand, result in _shared_buffers(op):
            ends[operand] = max(ends[operand], ends.get(result, 0))
        own = [
            var for var in op.outvars if var in stored and var not in buffers and var not in kept
        ]
        lifetimes = [
            (bytes_of(var), ends.get(var, position)) for var in own if op.name != "constant"
        ]
        known = workspace(op)
        lifetimes.append((_workspace(op, workspace) if known is None else known, position))
        for size, last in lifetimes:
            changes[position] += size
            changes[last + 1] -= size
    return max(itertools.accumulate(changes))


def _shared_buffers(op: Op) -> Iterable[tuple[Var, Var]]:
    """Each operand whose buffer a result may take over, with that result."""
    if op.name == "scan":
        consts, carries, *_ = compat.scan_layout(op)
        return zip(op.invars[consts:][:carries], op.outvars, strict=False)
    shares = op.name in ALIASES or op.name.startswith(_IN_PLACE)
    return [(op.invars[0], op.outvars[0])] if shares else []


def peak_of(jaxpr: Any, workspace: Workspace) -> int:
    ops, _, results = flattened(jaxpr, PLAIN_CALLS | CUSTOM_CALLS)  # XLA inlines them all.
    return peak_bytes(ops, results, workspace)


def _workspace(op: Op, workspace: Workspace) -> int:
    """The bytes that an operation needs while it runs.

    A loop copies each step's arrays. A library's routine is assumed to copy its results.
    """
    if (
        op.name in RULES
        or op.name.startswith((*_REDUCTIONS, "optimization_barrier", "sort"))
        or fuses(op)
    ):
        return 0
    bodies: list[Any] = list(core.jaxprs_in_params(op.params))
    if op.name == "scan":
        given = {aval_of(var) for var in (*op.invars, *op.outvars)}
        ends = (it for it in (*bodies[0].invars, *bodies[0].outvars) if it.aval not in given)
        return peak_of(bodies[0], workspace) + sum(map(bytes_of, ends))
    inside = max((peak_of(body, workspace) for body in bodies), default=0)
    return inside + sum(map(bytes_of, op.outvars))
