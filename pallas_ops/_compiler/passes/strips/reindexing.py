"""Follows one axis through an operation, and makes the same operation on a part of that axis."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.ops import Op, like, shape_of
from pallas_ops._compiler.row_ir.indexing import windows_of
from pallas_ops._compiler.row_ir.rules import RULES, obstacles

RELABELS = frozenset({"broadcast_in_dim", "transpose", "reshape", "squeeze"})
_SHAPE_PARAMS = "shape", "new_sizes", "limit_indices"  # each with an entry for a result's axis


class Along(NamedTuple):
    var: Var
    axis: int


def operand_axes(op: Op, result: Along) -> Sequence[int | None] | None:
    """The axis of each operand that runs along a result's, or None for one that lacks it.

    Returns None if elements meet along the axis, or if a part depends on where it starts.
    """
    if op.name not in RULES or not op.invars or obstacles(op):
        return None
    shape = shape_of(result.var)
    if not (describe := RULES[op.name].signature):
        return _through_reshape(op, shape, result.axis)
    signature = describe(op)
    if (label := signature.results[op.outvars.index(result.var)][result.axis]) is None:
        return None
    found = []
    for var, labels in zip(op.invars, signature.operands, strict=True):
        axes = {pair: i for i, pair in enumerate(zip(labels, shape_of(var), strict=True))}
        found.append(axes.get((label, shape[result.axis])))
    return found


def _through_reshape(op: Op, shape: Sequence[int], axis: int) -> list[int | None] | None:
    old = shape_of(op.invars[0])
    is_same = (
        (size, math.prod(old[:i])) == (shape[axis], math.prod(shape[:axis]))
        for i, size in enumerate(old)
    )
    found: list[int | None] = [i for i, flag in enumerate(is_same) if flag]
    is_transposed = op.name == "reshape" and op.params["dimensions"]
    return found if found and not is_transposed else None


def with_size(op: Op, result: Along, size: int) -> Op:
    """The operation with new results, of this size along the axis. It keeps its operands."""

    def resized(shape: Sequence[int], axis: int) -> tuple[int, ...]:
        return (*shape[:axis], size, *shape[axis + 1 :])

    params = dict(op.params)
    for name in params.keys() & set(_SHAPE_PARAMS):
        params[name] = resized(params[name], result.axis)
    if "slice_sizes" in params and (own := windows_of(op)[0].along.get(result.axis)) is not None:
        params["slice_sizes"] = resized(params["slice_sizes"], own)
    results = [like(each, shape=resized(shape_of(each), result.axis)) for each in op.outvars]
    return replace(op, outvars=results, params=params)
