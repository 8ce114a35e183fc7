"""Float32 products on tensor cores, which Pallas lacks."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from .._core.mosaic import elementwise, like, utils, words

# MMA_RHS for float32, two instructions deep.
TF32_RIGHT = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 8), (4, 8), (1,))),
    warp_dims=(plgpu.Replicated(4),),
    lane_dims=(-2, -3),
    vector_dim=-1,
)


def round_to_tf32(tile: Array, layout: Any) -> Array:
    """Tensor cores truncate float32, and over a long sequence that bias would add up."""
    return elementwise("cvt.rn.tf32.f32", tile, layout)


def mma_tf32(accumulator: Array, left: Array, right: Array) -> Array:
    """`plgpu.mma` for float32: (64, 8) + (64, K) @ (K, 8)."""
    layouts = plgpu.Layout.WGMMA, plgpu.Layout.MMA_LHS(jnp.float32), TF32_RIGHT
    result = plgpu.ShapeDtypeStruct(accumulator.shape, jnp.float32, plgpu.Layout.WGMMA)
    instruction = (
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )

    @plgpu.inline_mgpu(arg_types=layouts, return_type=result)
    def multiply(_: Any, total: Any, a: Any, b: Any) -> Any:
        sums, columns = words(total), words(b)
        for k in range(0, a.shape[1], 8):
            operands = *words(a[:, k : k + 8]), *columns[k // 4 : k // 4 + 2], *sums
            types = [each.type for each in sums]
            sums = list(utils.inline_ptx(instruction, *operands, result_types=types))
        return like(total, sums)

    return multiply(accumulator, left, right)
