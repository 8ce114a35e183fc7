"""`mm_bf16` and `bmm_bf16`: matrix products with a fused bias and activation."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_ops._runtime import transforms
from pallas_ops._runtime.backends import Choice
from pallas_ops._runtime.operator import Operator
from pallas_ops.reference import _gemm as definition
from pallas_ops.reference._gemm import Epilogue

from .backends import BACKENDS, GemmCall, why_no_pdl
from .kernels import kernels_for

_MM, _BMM = (
    Operator[GemmCall](name, BACKENDS, __package__, why_no_pdl) for name in ("mm_bf16", "bmm_bf16")
)


@_MM.publish
def mm_bf16(
    a: ArrayLike,
    b: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    out: jax.Ref | None = None,
    out_dtype: DTypeLike = jnp.bfloat16,
    pdl: bool = False,
    backend: str = "auto",
) -> Array:
    """`activation(a @ b + bias)` in float32, rounded once to `out_dtype`.

        logits = po.mm_bf16(hidden, embedding, out_dtype=jnp.float32)

    Args:
        a: (M, K), bfloat16.
        b: (K, N), bfloat16.
        bias: (N,), of any float dtype.
        activation: None, "relu", "gelu" or "silu", as in `jax.nn`.
        out: A `jax.Ref` of the result's shape and dtype, which is written too.
        out_dtype: bfloat16, float16 or float32.
        pdl: Asks for programmatic dependent launch. For "auto" it is a hint.
        backend: "auto", "mosaic", "triton", "cudnn" or "reference".
    """
    epilogue, operands = definition.check(2, a, b, bias, activation, out, out_dtype, pdl)
    return definition.write(out, _multiply(_MM, epilogue, operands, bool(pdl), backend))


@_BMM.publish
def bmm_bf16(
    a: ArrayLike,
    b: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    out: jax.Ref | None = None,
    out_dtype: DTypeLike = jnp.bfloat16,
    pdl: bool = False,
    backend: str = "auto",
) -> Array:
    """`mm_bf16` for a batch of products, which share their bias.

    Args:
        a: (B, M, K), bfloat16.
        b: (B, K, N), bfloat16.
        bias: (N,).
        activation: As for `mm_bf16`.
        out: A `jax.Ref` of shape (B, M, N), which is written too.
        out_dtype: As for `mm_bf16`.
        pdl: As for `mm_bf16`.
        backend: As for `mm_bf16`.
    """
    epilogue, operands = definition.check(3, a, b, bias, activation, out, out_dtype, pdl)
    return definition.write(out, _multiply(_BMM, epilogue, operands, bool(pdl), backend))


def _multiply(
    operator: Operator[GemmCall], epilogue: Epilogue, operands: list[Array], pdl: bool, backend: str
) -> Array:
    call = GemmCall.of(epilogue, operands, needs_pdl=pdl and backend != "auto")
    options = {"activation": epilogue.activation, "out_dtype": epilogue.dtype.name, "pdl": pdl}
    return operator.run(backend, call, functools.partial(_run, epilogue, pdl), *operands, **options)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(epilogue: Epilogue, pdl: bool, choice: Choice | None, *operands: Array) -> Array:
    if choice is None:
        return definition.multiply(epilogue, *operands)
    return transforms.apply(choice, kernels_for(choice, epilogue, pdl, operands), *operands)[0]
