"""Expresses a matrix product and its gradients as calls of one backend's GEMM."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_ops._runtime import transforms
from pallas_ops._runtime.backends import Choice
from pallas_ops.reference import _gemm as definition
from pallas_ops.reference._gemm import Epilogue

from .product import Gemm, GemmOperand

_NARROW, _WIDE = (Epilogue(None, np.dtype(dtype)) for dtype in (jnp.bfloat16, jnp.float32))


def kernels_for(
    choice: Choice, epilogue: Epilogue, pdl: bool, operands: Sequence[Array]
) -> transforms.Kernels:
    activation = definition.ACTIVATIONS[epilogue.activation]

    def gemm(
        epilogue: Epilogue, a: GemmOperand, b: GemmOperand, bias: Array | None = None
    ) -> Array:
        """Multiplies stacks of matrices, and broadcasts their leading axes."""
        lead = jnp.broadcast_shapes(a.stored.shape[:-2], b.stored.shape[:-2])
        if bias is not None:
            bias = jnp.expand_dims(bias, range(1, len(lead)))
            lead = jnp.broadcast_shapes(lead, bias.shape[:-1])
            bias = _one_group_axis(bias, lead)
        a, b = (each._replace(stored=_one_group_axis(each.stored, lead)) for each in (a, b))
        result = choice.backend.run(Gemm(a, b, bias, epilogue, pdl))
        return result.reshape(*lead, *result.shape[1:])

    def forward(a: Array, b: Array, *bias: Array) -> list[Array]:
        return [gemm(epilogue, GemmOperand(a), GemmOperand(b), *bias)]

    def saving_forward(a: Array, b: Array, *bias: Array) -> list[Array]:
        total = gemm(_WIDE, GemmOperand(a), GemmOperand(b), *bias)
        return [activation(total).astype(epilogue.dtype), total]

    def backward(pullback: transforms.Pullback) -> list[Array]:
        (a, b, *bias), (cotangent,) = pullback.operands, pullback.cotangents
        groups = max(len(each) for each in (*pullback.operands, cotangent))
        if epilogue.activation:
            total, cotangent = jnp.broadcast_arrays(pullback.saved[1], cotangent)
            (cotangent,) = jax.vjp(activation, total)[1](cotangent.astype(jnp.float32))
        cotangent = jnp.broadcast_to(cotangent, (groups, *cotangent.shape[1:]))
        d_bias = cotangent.sum(range(1, cotangent.ndim - 1), jnp.float32)
        cotangent = cotangent.astype(jnp.bfloat16)
        d_a = gemm(_NARROW, GemmOperand(cotangent), GemmOperand(b, transposed=True))
        d_b = gemm(_NARROW, GemmOperand(a, transposed=True), GemmOperand(cotangent))
        return [d_a, d_b, *[d_bias] * len(bias)]

    residuals = transforms.Residuals(
        saving_forward, lambda *operands: [definition.multiply(_WIDE, *operands)], batch=(0,)
    )
    return transforms.Kernels(
        lambda *operands: [definition.multiply(epilogue, *operands)],
        forward,
        backward,
        operand_batch=(0, 0 if operands[1].ndim == 3 else None, None)[: len(operands)],
        result_batch=(0,),
        residuals=residuals if epilogue.activation else None,
    )


def _one_group_axis(array: Array, lead: tuple[int, ...]) -> Array:
    if any(size > 1 for size in array.shape[: len(lead)]):
        array = jnp.broadcast_to(array, (*lead, *array.shape[len(lead) :]))
    return lax.collapse(array, 0, len(lead))
