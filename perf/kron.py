"""kron, and its backward pass alone."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

import pallas_ops as po

from .case import Case, backward_only, label, normal

type Shape = tuple[int, ...]


def _torch(a: Any, b: Any) -> Callable[[], Any]:
    return lambda: a.kron(b)


def _cases(
    a: Shape, b: Shape, dtype: str, forward: float | None, backward: float | None
) -> list[Case]:
    def operands() -> tuple:
        return normal(0, a, dtype), normal(1, b, dtype)

    def with_cotangent() -> tuple:
        return *operands(), normal(2, tuple(m * n for m, n in zip(a, b, strict=True)), dtype)

    name = f"{label(a)}x{label(b)} {dtype}"
    vjps = backward_only(po.kron), backward_only(jnp.kron)
    return [
        Case("kron", name, operands, po.kron, jnp.kron, _torch, forward),
        Case("kron", f"{name} vjp", with_cotangent, *vjps, None, backward),
    ]


CASES = [
    *_cases((128, 128), (128, 128), "bfloat16", 1.7, 3),
    *_cases((128, 128), (128, 128), "float32", 0.97, 3),
    *_cases((4096, 4096), (4, 4), "bfloat16", 1.6, 3),
    *_cases((4, 4), (4096, 4096), "bfloat16", 1.6, 2),
    *_cases((127, 131), (113, 109), "bfloat16", 3, 3),
    *_cases((16, 32, 32), (16, 32, 32), "bfloat16", 1.7, 3),
    *_cases((5001, 4999), (3, 3), "bfloat16", None, None),
]
