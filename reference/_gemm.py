"""Matrix products of bfloat16 operands, with a bias and an activation in float32."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from . import _checks as checks

ACTIVATIONS = {None: lambda x: x, "relu": jax.nn.relu, "gelu": jax.nn.gelu, "silu": jax.nn.silu}
_OUT_DTYPES = ("bfloat16", "float16", "float32")


def mm_bf16(
    a: ArrayLike,
    b: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    out: jax.Ref | None = None,
    out_dtype: DTypeLike = jnp.bfloat16,
    pdl: bool = False,
) -> Array:
    """The definition of `pallas_ops.mm_bf16`. `pdl` changes no result."""
    epilogue, operands = check(2, a, b, bias, activation, out, out_dtype, pdl)
    return write(out, multiply(epilogue, *operands))


def bmm_bf16(
    a: ArrayLike,
    b: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    out: jax.Ref | None = None,
    out_dtype: DTypeLike = jnp.bfloat16,
    pdl: bool = False,
) -> Array:
    """The definition of `pallas_ops.bmm_bf16`. `pdl` changes no result."""
    epilogue, operands = check(3, a, b, bias, activation, out, out_dtype, pdl)
    return write(out, multiply(epilogue, *operands))


class Epilogue(NamedTuple):
    """The activation and the cast that follow the product and the bias."""

    activation: str | None
    dtype: np.dtype


@functools.partial(jax.jit, static_argnums=0)
def multiply(epilogue: Epilogue, a: Array, b: Array, bias: Array | None = None) -> Array:
    # Products of bfloat16 are exact, so the default precision loses nothing.
    matmul = functools.partial(jnp.matmul, precision="default")
    if bias is None and epilogue == (None, jnp.bfloat16):
        return matmul(a, b)  # XLA sums in float32 and rounds once
    total = matmul(a, b, preferred_element_type=jnp.float32)
    if bias is not None:
        total += jax.lax.broadcast_to_rank(bias.astype(jnp.float32), total.ndim)
    return ACTIVATIONS[epilogue.activation](total).astype(epilogue.dtype)


def write(out: jax.Ref | None, result: Array) -> Array:
    if out is not None:
        out[...] = result
    return result


def check(
    rank: int, a: Any, b: Any, bias: Any, activation: Any, out: Any, out_dtype: Any, pdl: Any
) -> tuple[Epilogue, list[Array]]:
    a, b = checks.as_array("a", a), checks.as_array("b", b)
    batch = "B, " * (rank - 2)
    for name, array, shape in ("a", a, f"({batch}M, K)"), ("b", b, f"({batch}K, N)"):
        if array.dtype != jnp.bfloat16:
            raise TypeError(f"{name} must have dtype bfloat16, got {array.dtype}")
        if array.ndim != rank:
            raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    expected = (*a.shape[:-2], a.shape[-1], b.shape[-1])
    checks.check_shape(f"with a of shape {a.shape}, b", b, expected, f"({batch}K, N)")
    if bias is not None:
        bias = checks.as_float_array("bias", bias)
        checks.check_shape("bias", bias, b.shape[-1:], "(N,)")
    if activation not in list(ACTIVATIONS):
        raise ValueError(f"activation must be one of {tuple(ACTIVATIONS)}, got {activation!r}")
    try:
        dtype = jnp.dtype(out_dtype)
    except TypeError:
        dtype = None
    if dtype is None or dtype.name not in _OUT_DTYPES:
        raise TypeError(f"out_dtype must be one of {_OUT_DTYPES}, got {out_dtype!r}")
    if out is not None:
        checks.check_ref("out", out)
        checks.check_shape("out", out, (*a.shape[:-1], b.shape[-1]), f"({batch}M, N)")
        if out.dtype != dtype:
            raise TypeError(f"out must have the dtype out_dtype = {dtype}, got {out.dtype}")
    checks.as_flag("pdl", pdl)
    return Epilogue(activation, dtype), [a, b] if bias is None else [a, b, bias]
