"""Chooses what a forward loop saves: the cheapest values from which the rest is recomputed."""

import math
from collections.abc import Sequence

from jax.extend.core import Var

from .._core import compat
from .._recurrence.graph import CUSTOM_CALLS, called_jaxpr
from .._rows import decompositions
from .._rows.costs import instructions
from .._rows.rules import RULES
from . import chunks
from .cut import cheapest_cut
from .loop import Kind, Loop
from .ops import Op, aval_of, bytes_of, inline, needed, shape_of

_INSTRUCTION_BYTES = 0.05  # written and read back in the time of one instruction
_DECOMPOSED = {"random_bits": 80, "threefry2x32": 80, "erf_inv": 40}  # instructions
_CHECKPOINTS, _LEAST_CHECKPOINTED = 8, 32 * 2**20  # chunks, and bytes of all states
_FREE = frozenset({"copy", "stop_gradient", "name", "pvary", "reshard"})


def choose(loop: Loop, ys: Sequence[Var], wanted: Sequence[Var]) -> list[Var]:
    """The values to stack, so that `wanted` can be had at every step. `ys` are stacked anyway."""
    stored = {*loop.xs, *ys}

    def saving(var: Var) -> float:
        if loop.kinds[var] == Kind.FIXED:
            return 0
        return bytes_of(var) * (0.5 if var in stored else 1)

    costs = {
        op: 0 if loop.kind_of(op) == Kind.FIXED else _work(op) for op in needed(loop.ops, wanted)
    }
    repeatable = [op for op, cost in costs.items() if cost < math.inf]
    cut = cheapest_cut(repeatable, wanted, saving, late=lambda op: _INSTRUCTION_BYTES * costs[op])
    return [each for each, kind in loop.kinds.items() if each in cut and kind != Kind.FIXED]


def checkpoint_interval(loop: Loop, ys: Sequence[Var], wanted: Sequence[Var], streamed: int) -> int:
    """The steps between the saved copies of a matrix state, or 0 to save at every step.

    Its inputs' gradients pass through arrays as large as all its states. So saving those states
    too may take more than `lax.scan`, which keeps `wanted`. `streamed` is 0 in a checkpoint.
    """
    if not (streamed and loop.xs and loop.length >= _CHECKPOINTS**2):
        return 0
    copies = compat.surroundings().copies * loop.length
    kept = [var for var in set(wanted) - set(loop.xs) if loop.kinds[var] != Kind.FIXED]
    states, streams, theirs = (
        copies * sum(map(bytes_of, part)) for part in (loop.carries, [*loop.xs, *ys], kept)
    )
    ours = states + min(len(loop.xs) * states, chunks.spare_bytes(streams))
    is_matrix = states >= max(3 * streams, _LEAST_CHECKPOINTED)
    if is_matrix and states <= theirs < min(ours, 3 * states):
        return chunks.equal_chunks(loop.length, loop.length // _CHECKPOINTS)
    return 0


def _work(op: Op) -> float:
    """Instructions, or infinity for what should not run twice."""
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
    if op.name.startswith("random_") or decompositions.expansion(op) or decompositions.on_parts(op):
        return size * _DECOMPOSED.get(op.name, 8)
    return math.inf
