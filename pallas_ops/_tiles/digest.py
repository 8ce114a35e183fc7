"""The name of a step in the tuning cache. It is a stored format, so it must not change."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..reference._checks import as_precision
from .body import Body, Traced


def digest(traced: Traced) -> str:
    body = Body(traced)
    names = " ".join(each.name for each in body.operations)
    return hashlib.sha256(f"{names} {precision_of(body).name}".encode()).hexdigest()[:16]


def precision_of(body: Body) -> lax.Precision:
    """HIGHEST if a float32 product on the recurrent path asks for more than TF32."""
    for each in body.recurrent():
        if each.name == "dot_general" and _is_fine(each.params["precision"]):
            with jax.numpy_dtype_promotion("standard"):
                if jnp.result_type(*(value.dtype for value in each.inputs)) == jnp.float32:
                    return lax.Precision.HIGHEST
    return lax.Precision.DEFAULT


def _is_fine(precision: Any) -> bool:
    if isinstance(precision, lax.DotAlgorithm):
        types = precision.lhs_precision_type, precision.rhs_precision_type
        is_wide = any(jnp.dtype(each).itemsize > 2 for each in types)
        return is_wide or precision.num_primitive_operations > 1
    return bool(precision) and as_precision(precision) != lax.Precision.DEFAULT
