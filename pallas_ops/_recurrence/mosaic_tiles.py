"""How the Mosaic kernel holds (64 features, 8 rows) tiles, and evaluates a step on them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from . import ptx
from .graph import constant_value
from .loop import Values
from .plan import MOSAIC_ROWS, MOSAIC_TILE, SWIZZLE_BYTES
from .step import Step

SHAPE = MOSAIC_TILE, MOSAIC_ROWS
LAYOUT = plgpu.Layout.WGMMA
_FUNCTIONS = {"and": lax.bitwise_and, "or": lax.bitwise_or, "not": lax.bitwise_not}


def is_wide(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype).itemsize == 4


def shared_buffer(shape: Sequence[int], dtype: DTypeLike) -> Any:
    """Swizzled shared memory, so that tiles move without bank conflicts."""
    span = SWIZZLE_BYTES // jnp.dtype(dtype).itemsize
    tiling = [plgpu.TilingTransform((8, span))] if shape[-1] > span else []
    return plgpu.SMEM(shape, dtype, transforms=(*tiling, plgpu.SwizzleTransform(SWIZZLE_BYTES)))


def filled(value: Any, dtype: DTypeLike) -> Array:
    return plgpu.layout_cast(jnp.full(SHAPE, value, dtype), LAYOUT)


def load_shared(ref: Any) -> Array:
    """Memory holds (rows, features), so every access transposes."""
    layout = ptx.SCALAR_ACCUMULATOR if is_wide(ref.dtype) else LAYOUT
    return plgpu.layout_cast(plgpu.load(ref.T, layout=layout), LAYOUT)


def store_shared(ref: Any, tile: Array) -> None:
    ref.T[...] = plgpu.layout_cast(tile, ptx.SCALAR_ACCUMULATOR if is_wide(ref.dtype) else LAYOUT)


def load_global(ref: Any) -> Array:
    tile = plgpu.load(ref.T, layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)
    return plgpu.layout_cast(tile, LAYOUT)


def store_global(ref: Any, tile: Array) -> None:
    ref.T[...] = plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)


def load_flags(ref: Any) -> Array:
    """One int32 for each row, as a boolean tile."""
    row = plgpu.load(ref, layout=LAYOUT.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(row, SHAPE, (1,)), LAYOUT) != 0


def load_weights(ref: Any) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.MMA_LHS(ref.dtype), optimized=False)


def load_state(ref: Any) -> Array:
    layout = ptx.TF32_RIGHT if is_wide(ref.dtype) else plgpu.Layout.MMA_RHS(ref.dtype)
    return plgpu.load(ref.T, layout=layout)


def as_state(tile: Array) -> Array:
    """A carry as the next product should read it."""
    if not is_wide(tile.dtype):
        return tile
    return ptx.round_to_tf32(
        plgpu.layout_cast(tile, ptx.SCALAR_ACCUMULATOR), ptx.SCALAR_ACCUMULATOR
    )


def multiply(pairs: Sequence[tuple[Array, Array]], chains: int) -> Array:
    """The sum of `weights @ state` over pairs, in chains that hide the instruction's latency."""
    wide = is_wide(pairs[0][0].dtype)
    mma, layout = (ptx.mma_tf32, ptx.SCALAR_ACCUMULATOR) if wide else (plgpu.mma, LAYOUT)
    sums = [plgpu.layout_cast(filled(0, jnp.float32), layout)] * min(chains, 2 * len(pairs))
    turn = 0
    for weights, state in pairs:
        half = state.shape[0] // 2
        for start in (0, half):
            columns = slice(start, start + half)
            sums[turn] = mma(sums[turn], weights[:, columns], state[columns])
            turn = (turn + 1) % len(sums)
    while len(sums) > 1:
        sums = [functools.reduce(jnp.add, sums[i : i + 2]) for i in range(0, len(sums), 2)]
    return plgpu.layout_cast(sums[0], LAYOUT)


def evaluate(step: Step, values: Values[Array]) -> tuple[list[Array], list[list[Array]]]:
    arguments = jax.tree.leaves(values)
    tiles: list[Array] = []
    for node in step.nodes:
        if node.op == "argument":
            tiles.append(arguments[node.value])
        elif node.op == "constant":
            tiles.append(filled(constant_value(node), node.dtype))
        elif node.op == "convert":
            tiles.append(tiles[node.args[0]].astype(node.dtype))
        else:
            function: Any = _FUNCTIONS.get(node.op) or getattr(lax, node.op)
            tiles.append(function(*(tiles[i] for i in node.args)))
    return [tiles[i] for i in step.carries], [[tiles[i] for i in each] for each in step.outputs]
