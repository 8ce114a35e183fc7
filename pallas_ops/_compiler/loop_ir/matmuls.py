"""Finds the loops that multiply changing matrices, as one that trains a model does.

Tiles hold one operand of each product for the whole loop, so such a loop runs on teams instead,
and its large products there are called *matmuls*.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.extend.core import Var

from .loop import Loop, nested_products
from .ops import Op, dtype_of, free_axes, shape_of

_SHORTEST_SIDE = 8
# Tensor cores pay for a step with one large product, or with many of a middling size.
_MIDDLING_TERMS, _LARGE_TERMS, _MANY_TERMS = 4 * 1024, 16 * 1024, 96 * 1024
_DTYPES = frozenset(map(jnp.dtype, ("float32", "bfloat16", "float16")))

type ShapeOf = Callable[[Var], Sequence[int]]


def _terms(op: Op, shape: ShapeOf, thinnest: int) -> int:
    """A product's multiplications, or 0 if it cannot suit tensor cores. One side may be thin."""
    if op.name != "dot_general" or not _DTYPES.issuperset(map(dtype_of, (*op.invars, *op.outvars))):
        return 0
    summed = op.params["dimension_numbers"][0][0]
    parts = (0, free_axes(op, 0)), (1, free_axes(op, 1)), (0, summed)
    sides = [[shape(op.invars[side])[axis] for axis in axes] for side, axes in parts]
    shortest, middle, _ = sorted(max(sizes, default=1) for sizes in sides)
    terms = math.prod(map(math.prod, sides))
    return terms * (shortest >= thinnest and middle >= _SHORTEST_SIDE and terms >= _MIDDLING_TERMS)


@functools.lru_cache(maxsize=64)
def changes_weights(loop: Loop) -> bool:
    """Whether the recurrent path has large products of two changing matrices, at any depth."""
    found = nested_products(loop, loop.core, loop.is_fixed)
    terms = [_terms(op, shape_of, _SHORTEST_SIDE) for _, op, fixed in found if not any(fixed)]
    return max(terms, default=0) >= _LARGE_TERMS or sum(terms) >= _MANY_TERMS


def is_matmul(loop: Loop, op: Op, local_shape: ShapeOf) -> bool:
    """Whether the loop's team runs `op` on tensor cores."""
    is_grid = loop.grid and not loop.grid.has_strips
    is_for_teams = not (loop.products or is_grid or loop.is_reproducible)
    return is_for_teams and bool(_terms(op, local_shape, 2)) and changes_weights(loop)
