"""kron_matmul with square bfloat16 factors, named by their sides and the columns of x."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_ops as po

from .case import Case, label, normal, with_gradients


def _plain(factors: list[jax.Array], x: jax.Array) -> jax.Array:
    grid = x.reshape(*(len(factor) for factor in factors), -1)
    for axis, factor in enumerate(factors):
        grid = jnp.moveaxis(jnp.tensordot(factor, grid, (1, axis)), 0, axis)
    return grid.reshape(x.shape)


def _case(sides: tuple[int, ...], columns: int, target: float | None, grad: bool = False) -> Case:
    shape = math.prod(sides), columns

    def inputs() -> tuple:
        factors = [
            normal(2 + i, (side, side), "bfloat16", side**-0.5) for i, side in enumerate(sides)
        ]
        return factors, *(normal(seed, shape, "bfloat16") for seed in range(1 + grad))

    functions: list[Callable[..., Any]] = [po.kron_matmul, _plain]
    ours, plain = map(with_gradients, functions) if grad else functions
    name = f"{label(sides)} x {columns}{' +grad' * grad}"
    return Case("kron_matmul", name, inputs, ours, plain, None, target, tolerance=2e-2)


CASES = [
    _case((64, 64), 16384, 1.5),
    _case((16, 16, 16), 16384, 2),
    _case((64, 64), 16384, None, grad=True),
    _case((50, 70), 10001, None),
    _case((256, 256), 1024, None),
]
