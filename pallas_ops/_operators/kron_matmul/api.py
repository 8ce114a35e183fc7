"""`kron_matmul`, which multiplies by a Kronecker product without building it, and its backend."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_ops._runtime import device as devices
from pallas_ops._runtime import transforms
from pallas_ops._runtime.backends import Backend, Choice
from pallas_ops._runtime.operator import Operator
from pallas_ops.reference import _checks as checks
from pallas_ops.reference import _kron
from pallas_ops.reference import _kron_matmul as definition
from pallas_ops.reference._precision import Precision, as_asked

from . import plan


class _KronMatmulCall(NamedTuple):
    dtype: np.dtype
    shapes: tuple[plan.Shape, ...]
    precision: Precision

    @property
    def true_float32(self) -> bool:
        return (
            self.dtype == jnp.float32
            and checks.as_precision(self.precision) == lax.Precision.HIGHEST
        )

    @property
    def limits(self) -> dict:
        return plan.settings(self.dtype.itemsize, self.true_float32)


def _why_not_triton(call: _KronMatmulCall | None, device: devices.Device) -> str | None:
    if call and call.dtype.name not in ("bfloat16", "float16", "float32"):
        return f"it multiplies bfloat16, float16 and float32, got {call.dtype}"
    return devices.why_no_triton(device)


def _why_triton_is_slow(call: _KronMatmulCall, device: devices.Device) -> str | None:
    if (side := max(map(max, call.shapes))) > call.limits["worthwhile_side"]:
        return f"a factor of side {side} is bound by arithmetic, where XLA's GEMM is faster"
    return None


def _triton_kernels(true_float32: bool) -> Any:
    from .triton import FactorMultiplier

    return FactorMultiplier(true_float32)


_OPERATOR = Operator[_KronMatmulCall](
    "kron_matmul",
    [Backend("triton", _triton_kernels, _why_not_triton, _why_triton_is_slow)],
    __package__,
)


@_OPERATOR.publish
def kron_matmul(factors: Sequence[ArrayLike], x: ArrayLike, *, backend: str = "auto") -> Array:
    """`kron(factors[0], kron(factors[1], ...)) @ x`, without building the product.

        y = po.kron_matmul([k_time, k_space], x)

    Args:
        factors: Matrices, square or not.
        x: (n,) or (n, columns), where n is the product of the factors' column counts.
        backend: "auto", "triton" or "reference".
    """
    matrices, x = definition.check(factors, x)
    shapes = tuple(matrix.shape for matrix in matrices)
    dtype = jnp.result_type(*matrices, x)
    call = _KronMatmulCall(dtype, shapes, as_asked(None, dtype))
    run = functools.partial(_run, call)
    return _OPERATOR.run(backend, call, run, matrices, x, true_float32=call.true_float32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(call: _KronMatmulCall, choice: Choice | None, factors: list[Array], x: Array) -> Array:
    if choice is None:
        return definition.multiply(factors, x, call.precision)

    def merged(axes: list[int]) -> Array:
        wide = [factors[axis].astype(jnp.float32) for axis in axes]
        return functools.reduce(_kron.product, wide).astype(call.dtype)

    def reference(x: Array, *factors: Array) -> list[Array]:
        return [definition.multiply(list(factors), x, call.precision)]

    factors = [merged(axes) for axes in plan.merge_small(call.shapes, call.limits)]
    multiplier = choice.backend.run(call.true_float32)
    columns = 1 if x.ndim == 2 else None
    kernels = transforms.Kernels(
        reference,
        multiplier.forward,
        multiplier.backward,
        operand_batch=(columns, *[None] * len(factors)),
        result_batch=(columns,),
        folds=False,  # the batch axis is last, so folding a vmap into it would transpose
    )
    return transforms.apply(choice, kernels, x.astype(call.dtype), *factors)[0]
