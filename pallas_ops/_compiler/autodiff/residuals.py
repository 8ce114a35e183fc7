"""Rematerialisation by minimum cut: chooses what a forward loop saves, and what is recomputed."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compat import compat
from pallas_ops._compiler.loop_ir.loop import Kind, Loop
from pallas_ops._compiler.loop_ir.ops import (
    CUSTOM_CALLS,
    Op,
    aval_of,
    bytes_of,
    called_jaxpr,
    dtype_of,
    inline,
    needed,
    shape_of,
)
from pallas_ops._compiler.passes import chunks, products
from pallas_ops._compiler.passes.allowance import Allowance
from pallas_ops._compiler.passes.cut import cheapest_cut
from pallas_ops._compiler.row_ir import decompositions
from pallas_ops._compiler.row_ir.rules import RULES, instructions
from pallas_ops._runtime.purity import nested

_INSTRUCTION_BYTES = 0.05  # the bytes written and read back in the time of one instruction
_DECOMPOSED = {"random_bits": 80, "threefry2x32": 80, "erf_inv": 40}  # instructions
_CHECKPOINTS, _LEAST_CHECKPOINTED = 8, 32 * 2**20  # chunks, and bytes of all states
_FREE = frozenset({"copy", "stop_gradient", "name", "pvary", "reshard"})


def choose(
    loop: Loop,
    ys: Sequence[Var],
    wanted: Sequence[Var],
    narrow: np.dtype | None,
    is_checkpointed: bool,
) -> dict[Var, np.dtype]:
    """Chooses the values to save, with their dtypes, so that each step can recompute `wanted`.

    `ys` are stacked anyway. With `narrow`, all floats but the carries may be saved in that dtype.
    Then only bytes count, and the earliest values win: a gate's input survives rounding, and its
    output, near 1, does not. Under a checkpoint only bytes count too, and any work is repeated.
    """
    stored = {*loop.xs, *ys, *among_outputs(loop, ys)}
    exact = {*stored, *loop.carries, *loop.carries.values()}

    def dtype(var: Var) -> np.dtype:
        return (
            narrow if narrow and var not in exact and dtype_of(var) == np.float32 else dtype_of(var)
        )

    def saving(var: Var) -> float:
        if loop.is_fixed(var):
            return 0
        # Ties go to values from inside the loop, which need no separate pass before it.
        share = 0.5 if var in stored else 1.05 if narrow and loop.kinds[var] == Kind.STEPPED else 1
        return aval_of(var).size * dtype(var).itemsize * share

    costs = {
        op: 0 if loop.kind_of(op) == Kind.FIXED else _work(op) for op in needed(loop.ops, wanted)
    }
    if is_checkpointed:
        costs = dict.fromkeys(costs, 0)
    elif narrow:
        costs = {
            op: math.inf if op.name == "dot_general" or cost == math.inf else 0
            for op, cost in costs.items()
        }
    repeatable = [op for op, cost in costs.items() if cost < math.inf]
    cut = cheapest_cut(repeatable, wanted, saving, late=lambda op: _INSTRUCTION_BYTES * costs[op])
    return {
        var: dtype(var) for var, kind in loop.kinds.items() if var in cut and kind != Kind.FIXED
    }


def among_outputs(loop: Loop, ys: Sequence[Var]) -> list[Var]:
    """The carries that need not be saved, since `one_step_earlier` can copy them from `ys`.

    That copy is cheap beside a cell's products. A loop with no products is faster saving them.
    """
    is_cell = any(each.primitive is lax.dot_general_p for each in nested(loop.ops))
    return [carry for carry, after in loop.carries.items() if is_cell and after in ys]


def one_step_earlier(first: Array, nexts: Array, reverse: bool) -> Array:
    """A carry's value before each step, from its initial value and its value after each step."""
    parts = (nexts[1:], first[None]) if reverse else (first[None], nexts[:-1])
    return lax.concatenate(parts, 0)


def stacked_bytes(loop: Loop, variables: Iterable[Var], besides: Iterable[Var] = ()) -> int:
    """The bytes needed to stack `variables` over all steps, not counting xs or `besides`."""
    kept = set(variables).difference(loop.xs, besides)
    return loop.length * sum(bytes_of(var) for var in kept if loop.kinds[var] != Kind.FIXED)


def checkpoint_interval(loop: Loop, ys: Sequence[Var], wanted: Sequence[Var]) -> int:
    """The number of steps between checkpoints of a matrix state, or 0 to save at every step.

    The gradients of such a loop's xs pass through arrays as large as all its states. So saving
    those states too may take more memory than `lax.scan`, which saves `wanted`.
    """
    if not (loop.xs and loop.length >= _CHECKPOINTS**2) or products.by_weights(loop):
        return 0
    copies = compat.mapped_copies()
    states, theirs = (copies * stacked_bytes(loop, part) for part in (loop.carries, wanted))
    streams = copies * loop.length * sum(map(bytes_of, [*loop.xs, *ys]))
    ours = states + min(len(loop.xs) * states, Allowance(streams).spare)
    is_matrix = states >= max(3 * streams, _LEAST_CHECKPOINTED)
    if is_matrix and states <= theirs < min(ours, 3 * states):
        return chunks.equal_chunks(loop.length, loop.length // _CHECKPOINTS)
    return 0


def _work(op: Op) -> float:
    """The instructions needed to recompute `op`, or infinity if it should not run twice."""
    size = max((aval_of(each).size for each in (*op.invars, *op.outvars)), default=0)
    if op.name in CUSTOM_CALLS:
        inner: list[Op] = []
        inline(inner, called_jaxpr(op), op.invars)
        return sum(map(_work, inner))
    if op.name == "dot_general":
        summed = op.params["dimension_numbers"][0][0]
        return aval_of(op.outvars[0]).size * math.prod(shape_of(op.invars[0])[i] for i in summed)
    if op.name in ("gather", "dynamic_slice"):
        return 4 * aval_of(op.outvars[0]).size
    if op.name in RULES or op.name in _FREE:
        return size * instructions(op)
    is_cheap = decompositions.expansion(op, is_core=op.name == "conv_general_dilated")
    if op.name.startswith("random_") or is_cheap or decompositions.on_parts(op):
        return size * _DECOMPOSED.get(op.name, 8)
    return math.inf
