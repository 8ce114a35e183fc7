"""How the Mosaic kernel holds tiles of (64 features, some rows), and computes on them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from .._core import mosaic as instructions
from . import ptx
from .graph import Node, constant_value
from .mosaic_plan import TILE

LAYOUT = plgpu.Layout.WGMMA


def is_wide(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype).itemsize == 4


def filled(value: Any, dtype: DTypeLike, rows: int) -> Array:
    return plgpu.layout_cast(jnp.full((TILE, rows), value, dtype), LAYOUT)


def load_global(ref: Any) -> Array:
    """Memory holds (rows, features), so every access transposes."""
    tile = plgpu.load(ref.T, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)
    return plgpu.layout_cast(tile, LAYOUT)


def store_global(ref: Any, tile: Array) -> None:
    ref.T[...] = plgpu.layout_cast(tile.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)


def load_flags(ref: Any) -> Array:
    """One int32 for each row, as a boolean tile."""
    row = plgpu.load(ref, layout=LAYOUT.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(row, (TILE, *row.shape), (1,)), LAYOUT) != 0


def as_read(operand: Array, layout: Any = LAYOUT) -> Array:
    """As a product should read it."""
    return ptx.round_to_tf32(operand, layout) if is_wide(operand.dtype) else operand


def without_padding(tile: Array, features: Array) -> Array:
    """Padding can turn NaN, as 0 * inf, and zero weights would pass that on."""
    feature = plgpu.broadcasted_iota(jnp.int32, tile.shape, 0, layout=LAYOUT)
    return lax.select(feature < features, tile, filled(0, tile.dtype, tile.shape[1]))


class Sum:
    """Adds up `weights @ state`, in chains that hide the instruction's latency."""

    def __init__(self, chains: int) -> None:
        self.chains = chains
        self.partials: list[Array] = []

    def add(self, weights: Array, state: Array) -> None:
        mma, half = ptx.mma_tf32 if is_wide(weights.dtype) else plgpu.mma, len(state) // 2
        for columns in slice(0, half), slice(half, 2 * half):
            if len(self.partials) < self.chains:
                partial = filled(0, jnp.float32, state.shape[1])
            else:
                partial = self.partials.pop(0)
            self.partials.append(mma(partial, weights[:, columns], state[columns]))

    def total(self) -> Array:
        sums = self.partials
        while len(sums) > 1:
            sums = [functools.reduce(jnp.add, sums[i : i + 2]) for i in range(0, len(sums), 2)]
        return sums[0]


def compute(node: Node, args: Sequence[Any], rows: int) -> Array:
    match node.op:
        case "constant":
            return filled(constant_value(node), node.dtype, rows)
        case "convert":
            return args[0].astype(node.dtype)
        case "result":
            return args[0][node.value]
        case "fast_exp2":
            return instructions.exp2(*args)
        case "fast_reciprocal":
            return instructions.reciprocal(*args)
        case "and" | "or" | "xor" | "not":
            return getattr(lax, f"bitwise_{node.op}")(*args)
    return getattr(lax, node.op)(*args)
