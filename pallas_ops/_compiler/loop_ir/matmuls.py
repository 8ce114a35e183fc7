"""Finds the loops that multiply changing matrices, as one that trains a model does.

Tiles hold one operand of each product for the whole loop, so such a loop runs on teams instead,
and its large products there are called *matmuls*.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.extend.core import Var

from .loop import Loop
from .ops import Op, dtype_of, free_axes, shape_of

_SHORTEST_SIDE = 8
_LEAST_TERMS = 16 * 1024  # A smaller product is as fast without tensor cores.
_DTYPES = frozenset(map(jnp.dtype, ("float32", "bfloat16", "float16")))

type ShapeOf = Callable[[Var], Sequence[int]]


def is_large(op: Op, shape: ShapeOf = shape_of) -> bool:
    """Whether `op` is a product of matrices that suit tensor cores, if arrays have these shapes."""
    if op.name != "dot_general" or not _DTYPES.issuperset(map(dtype_of, (*op.invars, *op.outvars))):
        return False
    summed = op.params["dimension_numbers"][0][0]
    parts = (0, free_axes(op, 0)), (1, free_axes(op, 1)), (0, summed)
    sides = [[shape(op.invars[side])[axis] for axis in axes] for side, axes in parts]
    is_wide = all(max(sizes, default=1) >= _SHORTEST_SIDE for sizes in sides)
    return is_wide and math.prod(map(math.prod, sides)) >= _LEAST_TERMS


@functools.lru_cache(maxsize=64)
def changes_weights(loop: Loop) -> bool:
    """Whether the recurrent path has a large product of two changing matrices, at any depth."""

    def among(ops: Sequence[Op], is_fixed: Callable[[Var], bool]) -> bool:
        for op in ops:
            if op.name == "inner_loop":
                named = zip(op.params["loop"].consts, op.invars, strict=False)
                fixed = {name for name, var in named if is_fixed(var)}
                if among(op.params["loop"].ops, fixed.__contains__):
                    return True
            elif is_large(op) and not any(map(is_fixed, op.invars)):
                return True
        return False

    return among(loop.core, loop.is_fixed)


def is_matmul(loop: Loop, op: Op, local_shape: ShapeOf) -> bool:
    """Whether the loop's team runs `op` on tensor cores."""
    is_for_teams = not (loop.products or loop.grid or loop.is_reproducible)
    return is_for_teams and is_large(op, local_shape) and changes_weights(loop)
