"""mm_bf16 at M x N x K, and bmm_bf16 at B x M x N x K."""

import functools
from collections.abc import Callable
from typing import Any

import jax

import pallas_ops as po

from .case import Case, normal, with_gradients


def _plain(a: jax.Array, b: jax.Array, *bias: jax.Array) -> jax.Array:
    return jax.nn.silu(a @ b + bias[0]) if bias else a @ b


def _torch(a: Any, b: Any, *bias: Any) -> Callable[[], Any]:
    import torch

    return (lambda: torch.nn.functional.silu(torch.addmm(*bias, a, b))) if bias else lambda: a @ b


def _case(
    sizes: tuple[int, ...],
    target: float | None,
    fused: bool = False,
    grad: bool = False,
    also: tuple[str, ...] = (),
) -> Case:
    *batch, m, n, k = sizes

    def inputs() -> tuple:
        a, b = normal(0, (*batch, m, k), "bfloat16"), normal(1, (*batch, k, n), "bfloat16", k**-0.5)
        last = [(n,)] * fused + [(*batch, m, n)] * grad
        return a, b, *(normal(2, shape, "bfloat16") for shape in last)

    operator = po.bmm_bf16 if batch else po.mm_bf16
    ours = functools.partial(operator, activation="silu" if fused else None)
    name = f"{'bmm' if batch else 'mm'} {'x'.join(map(str, sizes))}{' +bias+silu' * fused}"
    if grad:
        both = with_gradients(ours), with_gradients(_plain)
        return Case("GEMM", f"{name} +grad", inputs, *both, also=also)
    return Case("GEMM", name, inputs, ours, _plain, _torch, target, also=also)


_BACKENDS = tuple(filter(po.mm_bf16.is_backend_supported, ("mosaic", "triton", "cudnn")))
# Where "auto" may take XLA's dot, our own kernels are timed too.
CASES = [
    _case((4096, 4096, 4096), 0.97, also=_BACKENDS),
    _case((8192, 8192, 8192), 1.0, also=("mosaic",)),
    _case((4096, 14336, 4096), 0.97, also=("mosaic",)),
    _case((8, 14336, 4096), 0.97, also=("mosaic", "triton")),
    _case((16, 28672, 8192), 0.97, also=("mosaic", "triton")),
    _case((4000, 4001, 4003), 2.3),
    _case((4096, 50257, 768), 1.8),
    _case((8192, 4096, 1024), 1.15, fused=True),
    _case((64, 1024, 1024, 1024), 0.97, also=("mosaic",)),
    _case((64, 1001, 1003, 999), 1.8),
    _case((4096, 50257, 768), None, grad=True),
    _case((1500, 2999, 1111), None),
]
