"""Primitives that hold jaxprs, or that only arrange or create values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun
from jax.typing import DTypeLike

from pallas_ops._compat import compat_math

from .decomposition import Decomposition

# The platforms of each branch, with None for the default branch.
type Platforms = Sequence[Sequence[str] | None]


def _cuda_branch(platforms: Platforms) -> int | None:
    named = [index for index, names in enumerate(platforms) if names and "cuda" in names]
    default = [index for index, names in enumerate(platforms) if names is None]
    return next(iter(named + default), None)


def platform_index(*, platforms: Platforms) -> Array:
    return lax.full((), _cuda_branch(platforms) or 0, np.int32)


def branch_for_cuda(
    _: Array, *operands: Array, branches: Sequence[ClosedJaxpr], branches_platforms: Platforms
) -> Sequence[Array]:
    return jaxpr_as_fun(branches[_cuda_branch(branches_platforms) or 0])(*operands)


def _has_branch_for_cuda(eqn: JaxprEqn) -> bool:
    return _cuda_branch(eqn.params.get("branches_platforms") or ()) is not None


def custom_linear_solve(*operands: Array, const_lengths: Any, jaxprs: Any) -> Sequence[Array]:
    # The operands are the constants of matvec, vecmat, solve and transpose_solve, and then b.
    start = const_lengths.matvec + const_lengths.vecmat
    constants = operands[start : start + const_lengths.solve]
    return jaxpr_as_fun(jaxprs.solve)(*constants, *operands[sum(const_lengths) :])


def composite(*operands: Array, jaxpr: ClosedJaxpr, **_: Any) -> Sequence[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _is_pure_on_arrays(eqn: JaxprEqn) -> bool:
    variables = (*eqn.invars, *eqn.outvars)
    return not eqn.effects and all(isinstance(var.aval, ShapedArray) for var in variables)


def tile(x: Array, *, reps: Sequence[int]) -> Array:
    factors: list[int] = []
    kept = []
    for size, count in zip(x.shape, reps, strict=True):
        factors += [size] if count == 1 else [count, size]
        kept.append(len(factors) - 1)
    shape = [size * count for size, count in zip(x.shape, reps, strict=True)]
    return lax.reshape(lax.broadcast_in_dim(x, factors, kept), shape)


def empty(*, dtype: DTypeLike, shape: Sequence[int] = (), **_: Any) -> Array:
    return lax.full(shape, 0, dtype)


RULES = {
    "call_hi_primitive": Decomposition(compat_math.expand_high_level, _is_pure_on_arrays),
    "composite": Decomposition(composite),
    "cond": Decomposition(branch_for_cuda, _has_branch_for_cuda),
    "custom_linear_solve": Decomposition(custom_linear_solve),
    "empty": Decomposition(empty),
    "empty2": Decomposition(empty),
    "platform_index": Decomposition(
        platform_index, lambda eqn: _cuda_branch(eqn.params["platforms"]) is not None
    ),
    "tile": Decomposition(tile),
}
