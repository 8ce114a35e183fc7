"""The precision of the definitions' matrix products, as the caller asked for it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ._checks import as_precision

_Preset = lax.DotAlgorithmPreset
type Precision = lax.Precision | tuple[lax.Precision, lax.Precision] | lax.DotAlgorithmPreset

_ON_CPU = (
    *(_Preset.F16_F16_F16, _Preset.F32_F32_F32, _Preset.F64_F64_F64),
    *(_Preset.BF16_BF16_F32, _Preset.BF16_BF16_F32_X3, _Preset.BF16_BF16_F32_X6),
)


def as_asked(precision: Any, dtype: np.dtype) -> Precision:
    """Resolves `None` and names. A preset would convert other dtypes, so only float32 gets one."""
    nearest = as_precision(precision)
    if precision is None:
        precision = jax.config.jax_default_matmul_precision
    if isinstance(precision, tuple | list):
        left, right = (as_asked(each, dtype) for each in precision)
        if isinstance(left, lax.Precision) and isinstance(right, lax.Precision):
            return left, right
        return nearest
    if isinstance(precision, str):
        precision = _Preset.__members__.get(precision, precision)
    if isinstance(precision, _Preset):
        return precision if dtype == jnp.float32 and precision != _Preset.DEFAULT else nearest
    return lax.Precision(precision)


def product(multiply: Callable[..., Array], a: Array, b: Array, precision: Precision) -> Array:
    """Calls `multiply(a, b, precision=precision)`.

    A CPU uses float32 for a preset that it lacks.
    """
    asked = functools.partial(multiply, precision=precision)
    if not isinstance(precision, _Preset) or precision in _ON_CPU:
        return asked(a, b)
    plain = functools.partial(multiply, precision=lax.Precision.HIGHEST)
    return lax.platform_dependent(a, b, cpu=plain, default=asked)
