"""rnn_relu at T x B x H, with input size H and the input GEMM included."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_ops as po

from .case import Case, normal, with_gradients


def _ours(x: jax.Array, params: list[jax.Array], backend: str) -> jax.Array:
    return po.rnn_relu(x, None, params, backend=backend)[0]


def _plain(x: jax.Array, params: list[jax.Array]) -> jax.Array:
    w_ih, w_hh, b_ih, b_hh = params

    def step(h: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = jax.nn.relu(projected + h @ w_hh.T)
        return h, h

    return jax.lax.scan(step, jnp.zeros_like(x[0]), x @ w_ih.T + (b_ih + b_hh), unroll=8)[1]


def _cudnn(x: Any, params: list[Any], cotangent: Any = None) -> Callable[[], Any]:
    import torch

    # cuDNN's persistent kernel takes float16 but not bfloat16. Float32 uses TF32 by default.
    dtype = torch.float16 if x.dtype == torch.bfloat16 else x.dtype
    layer = torch.nn.RNN(x.shape[2], x.shape[2], nonlinearity="relu", device="cuda", dtype=dtype)
    layer.load_state_dict(dict(zip(layer.state_dict(), params, strict=True)))
    x = x.to(dtype)
    if cotangent is None:
        return torch.inference_mode()(lambda: layer(x))
    leaves, cotangent = [x.requires_grad_(), *layer.parameters()], cotangent.to(dtype)
    return lambda: torch.autograd.grad(layer(x)[0], leaves, cotangent)


def _case(shape: tuple[int, int, int], dtype: str, grad: bool, target: float | None) -> Case:
    hidden = shape[2]

    def inputs() -> tuple:
        weights = [normal(seed, (hidden, hidden), dtype, 0.7 * hidden**-0.5) for seed in (1, 2)]
        biases = [normal(seed, (hidden,), dtype, 0.1) for seed in (3, 4)]
        cotangent = [normal(5, shape, dtype)] if grad else []
        return normal(0, shape, dtype), weights + biases, *cotangent

    name = f"{'x'.join(map(str, shape))} {dtype}{' +grad' * grad}"
    if not grad:
        return Case("rnn_relu", name, inputs, _ours, _plain, _cudnn, target)
    # Rounding flips the slope of a few units that are near zero.
    both = with_gradients(_ours), with_gradients(_plain)
    return Case("rnn_relu", name, inputs, *both, _cudnn, target, tolerance=5e-2)


CASES = [
    _case((64, 16, 128), "bfloat16", False, 1.0),
    _case((1024, 16, 64), "bfloat16", False, 2.0),
    _case((1024, 64, 128), "bfloat16", False, 1.8),
    _case((1024, 64, 128), "bfloat16", True, 1.8),
    _case((1024, 64, 256), "bfloat16", False, 1.5),
    _case((1024, 64, 256), "bfloat16", True, 1.5),
    _case((256, 1024, 256), "bfloat16", False, 1.1),
    _case((1024, 64, 128), "float32", False, 1.0),
    _case((1024, 64, 128), "float32", True, 1.5),
    _case((1000, 50, 100), "bfloat16", False, None),
    _case((999, 37, 201), "bfloat16", True, None),
    _case((1024, 64, 256), "float32", False, None),
]
