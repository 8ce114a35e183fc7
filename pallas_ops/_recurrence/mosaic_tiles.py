"""How the Mosaic kernel holds tiles of (64 features, some rows), and computes on them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from .._core import mosaic as instructions
from .._core.device import SWIZZLE_BYTES
from .._core.mosaic import SCALAR_ACCUMULATOR
from . import ptx
from .graph import Node, constant_value
from .mosaic_plan import TILE

LAYOUT = plgpu.Layout.WGMMA


def is_wide(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype).itemsize == 4


def shared_buffer(shape: Sequence[int], dtype: DTypeLike) -> Any:
    """Swizzled shared memory, so that tiles move without bank conflicts."""
    span = SWIZZLE_BYTES // jnp.dtype(dtype).itemsize
    return plgpu.SMEM(
        shape, dtype, transforms=instructions.swizzled(span if shape[-1] > span else None)
    )


def filled(value: Any, dtype: DTypeLike, rows: int) -> Array:
    return plgpu.layout_cast(jnp.full((TILE, rows), value, dtype), LAYOUT)


def load_shared(ref: Any) -> Array:
    """Memory holds (rows, features), so every access transposes."""
    layout = SCALAR_ACCUMULATOR if is_wide(ref.dtype) else LAYOUT
    return plgpu.layout_cast(plgpu.load(ref.T, layout=layout), LAYOUT)


def store_shared(ref: Any, tile: Array) -> None:
    ref.T[...] = plgpu.layout_cast(tile, SCALAR_ACCUMULATOR if is_wide(ref.dtype) else LAYOUT)


def load_global(ref: Any) -> Array:
    tile = plgpu.load(ref.T, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)
    return plgpu.layout_cast(tile, LAYOUT)


def store_global(ref: Any, tile: Array) -> None:
    ref.T[...] = plgpu.layout_cast(tile.astype(ref.dtype), plgpu.Layout.WGMMA_TRANSPOSED)


def load_flags(ref: Any) -> Array:
    """One int32 for each row, as a boolean tile."""
    row = plgpu.load(ref, layout=LAYOUT.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(row, (TILE, *row.shape), (1,)), LAYOUT) != 0


def load_weights(ref: Any) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.MMA_LHS(ref.dtype), optimized=False)


def load_state(ref: Any) -> Array:
    layout = ptx.TF32_RIGHT if is_wide(ref.dtype) else plgpu.Layout.MMA_RHS(ref.dtype)
    return plgpu.load(ref.T, layout=layout)


def as_state(tile: Array) -> Array:
    """An operand as a product should read it."""
    if not is_wide(tile.dtype):
        return tile
    return ptx.round_to_tf32(plgpu.layout_cast(tile, SCALAR_ACCUMULATOR), SCALAR_ACCUMULATOR)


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
        wide, half = is_wide(weights.dtype), len(state) // 2
        mma, layout = (ptx.mma_tf32, SCALAR_ACCUMULATOR) if wide else (plgpu.mma, LAYOUT)
        for columns in slice(0, half), slice(half, 2 * half):
            if len(self.partials) < self.chains:
                partial = plgpu.layout_cast(filled(0, jnp.float32, state.shape[1]), layout)
            else:
                partial = self.partials.pop(0)
            self.partials.append(mma(partial, weights[:, columns], state[columns]))

    def total(self) -> Array:
        sums = self.partials
        while len(sums) > 1:
            sums = [functools.reduce(jnp.add, sums[i : i + 2]) for i in range(0, len(sums), 2)]
        return plgpu.layout_cast(sums[0], LAYOUT)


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
