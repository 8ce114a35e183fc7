"""`kron`, the Kronecker product, and its backend."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_ops._runtime import device as devices
from pallas_ops._runtime import transforms
from pallas_ops._runtime.backends import Backend, Choice
from pallas_ops._runtime.operator import Operator
from pallas_ops.reference import _kron as definition
from pallas_ops.reference._checks import as_promotable_arrays

_TRITON_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64"),
)


def _why_not_triton(dtype: np.dtype | None, device: devices.Device) -> str | None:
    if dtype is not None and dtype.name not in _TRITON_DTYPES:
        return f"Triton has no arithmetic in {dtype}"
    return devices.why_no_triton(device)


def _triton_kernels() -> transforms.Kernels:
    from . import triton_backward, triton_forward

    return transforms.Kernels(
        _reference,
        triton_forward.run,
        triton_backward.run,
        operand_batch=(0, None),
        result_batch=(0,),
    )


_OPERATOR = Operator[np.dtype](
    "kron", [Backend("triton", _triton_kernels, _why_not_triton)], __package__
)


@_OPERATOR.publish
def kron(a: ArrayLike, b: ArrayLike, *, backend: str = "auto") -> Array:
    """The Kronecker product, as `numpy.kron`, for any ranks and dtypes.

    Dtypes promote as in JAX, and the product of booleans is AND.

        po.kron(jnp.array([1, 2]), jnp.array([1, 10]))  # [1, 10, 2, 20]

    Args:
        a: Each of its elements scales one block of the result.
        b: The block. The operand of lower rank gains leading axes of size 1.
        backend: "auto", "triton" or "reference".
    """
    a, b = as_promotable_arrays({"a": a, "b": b})
    return _OPERATOR.run(backend, jnp.result_type(a, b), _run, a, b)


@functools.partial(jax.jit, static_argnums=0)
def _run(choice: Choice | None, a: Array, b: Array) -> Array:
    if choice is None:
        return definition.product(a, b)
    a, b = definition.align(a, b)
    (blocks,) = transforms.apply(choice, choice.backend.run(), *jnp.atleast_1d(a, b))
    return definition.assemble(blocks) if a.ndim else blocks.reshape(())


def _reference(a: Array, b: Array) -> Sequence[Array]:
    """Leaves the axes interleaved, so that the result's first is `a`'s and is sharded like it."""
    return [definition.blocks(a, b)]
