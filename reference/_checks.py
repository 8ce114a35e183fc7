"""Argument checks that the definitions and the kernels' front ends share."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_FLOATS = ("bfloat16", "float16", "float32", "float64")


def as_array(name: str, value: Any) -> Array:
    if isinstance(value, jax.Ref):
        raise TypeError(f"{name} must be an array, got a jax.Ref: read it with {name}[...]")
    if isinstance(value, Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a numeric array, got {type(value).__name__}: {error}"
        ) from None


def as_float_array(name: str, value: Any) -> Array:
    array = as_array(name, value)
    if array.dtype.name not in _FLOATS:
        raise TypeError(f"{name} must have one of the dtypes {_FLOATS}, got {array.dtype}")
    return array


def as_promotable_arrays(named: dict[str, Any]) -> list[Array]:
    arrays = {name: as_array(name, value) for name, value in named.items()}
    for name, array in arrays.items():
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            raise TypeError(f"{name} must have a numeric or boolean dtype, got {array.dtype}")
    try:
        jnp.result_type(*arrays.values())
    except ValueError:
        names = " and ".join(arrays)
        dtypes = " and ".join(str(array.dtype) for array in arrays.values())
        raise TypeError(f"{names} must have dtypes that JAX can promote, got {dtypes}") from None
    return list(arrays.values())


def check_ref(name: str, value: Any) -> None:
    # A view such as `ref.at[0]` has no public type, but holds its Ref.
    if not isinstance(getattr(value, "ref", value), jax.Ref):
        raise TypeError(f"{name} must be a jax.Ref, from jax.new_ref, got {type(value).__name__}")


def check_shape(name: str, array: Array, expected: tuple[int, ...], meaning: str) -> None:
    if array.shape != expected:
        raise ValueError(f"{name} must have shape {meaning} = {expected}, got {array.shape}")


def _static(name: str, value: Any) -> Any:
    """Unwraps a scalar that NumPy or JAX holds."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be static, got a traced value: use jit's static_argnames")
    if isinstance(value, Array | np.ndarray | np.generic) and value.ndim == 0:
        return value.item()
    return value


def as_flag(name: str, value: Any) -> bool:
    value = _static(name, value)
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_integer(name: str, value: Any) -> int:
    value = _static(name, value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return value


def as_rate(name: str, value: Any) -> float:
    value = _static(name, value)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number between 0 and 1, got {value!r}")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")
    return float(value)


def as_key(key: Any, needed_for: str) -> Array:
    """Returns a single typed key, given a typed or a legacy one."""
    if key is None:
        raise ValueError(f"key is required for {needed_for}, got None: pass jax.random.key(seed)")
    key = as_array("key", key)
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        try:
            key = jax.random.wrap_key_data(key)
        except TypeError:
            raise TypeError(
                f"key must come from jax.random.key or PRNGKey, got {jax.typeof(key)}"
            ) from None
    if key.shape != ():
        raise ValueError(f"key must be a single key, got keys of shape {key.shape}")
    return key


def as_precision(precision: lax.PrecisionLike) -> lax.Precision:
    """Returns a kernel's precision: DEFAULT if a float32 product may use TF32, else HIGHEST.

    `None` is resolved now: kernels are traced later, outside `jax.default_matmul_precision`.
    """
    if precision is None:
        precision = jax.config.jax_default_matmul_precision
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return max(map(as_precision, precision), key=lambda each: each.value)
    presets = lax.DotAlgorithmPreset
    if isinstance(precision, str):
        precision = presets.__members__.get(precision, precision)
    if isinstance(precision, presets):
        coarse = precision in (presets.DEFAULT, presets.TF32_TF32_F32, presets.BF16_BF16_F32)
    else:
        try:
            coarse = lax.Precision(precision) != lax.Precision.HIGHEST
        except ValueError:
            raise ValueError(
                "precision must be None, a jax.lax.Precision, a DotAlgorithmPreset or a name such "
                f"as 'highest', got {precision!r}"
            ) from None
    return lax.Precision.DEFAULT if coarse else lax.Precision.HIGHEST
