"""feature_dropout, in bfloat16."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_ops as po

from .case import Case, label, normal


def _case(shape: tuple[int, ...], p: float, target: float | None, last: bool = False) -> Case:
    channel_axis = len(shape) - 1 if last else 1

    def inputs() -> tuple:
        return normal(0, shape, "bfloat16"), jax.random.PRNGKey(1)

    def ours(x: jax.Array, key: jax.Array, backend: str) -> jax.Array:
        return po.feature_dropout(x, p, key=key, channel_axis=channel_axis, backend=backend)

    def plain(x: jax.Array, key: jax.Array) -> jax.Array:
        draws = [size if axis in (0, channel_axis) else 1 for axis, size in enumerate(shape)]
        return jnp.where(jax.random.bernoulli(key, 1 - p, draws), x / (1 - p), 0)

    def with_torch(x: Any, _: Any) -> Callable[[], Any]:
        import torch

        x = x.movedim(channel_axis, 1)
        return lambda: torch.feature_dropout(x, p, True)

    name = f"{label(shape)} p={p}{' channels last' * last}"
    return Case("feature_dropout", name, inputs, ours, plain, with_torch, target, tolerance=1e-9)


CASES = [
    _case((256, 256, 56, 56), 0.5, 1.25),
    _case((2048, 2048, 7, 7), 0.5, 1.1),
    _case((32768, 8192), 0.5, 2.2),
    _case((32768, 8192), 0.1, 2),
    _case((50001, 4099), 0.25, 2.2),
    _case((4096, 16384, 3), 0.5, 1.7),
    _case((16, 64, 512, 512), 0.5, 1.25),
    _case((255, 255, 55, 55), 0.5, None),
    _case((256, 56, 56, 256), 0.5, None, last=True),
    _case((255, 55, 55, 255), 0.5, None, last=True),
]
