"""The instructions that the Mosaic kernel needs and Pallas lacks, hand-written barrier included."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from .._core import compat

_utils, SCALAR_ACCUMULATOR = compat.mosaic_internals()
# MMA_RHS for float32, two instructions deep. Mosaic cannot load MMA_RHS itself in that dtype.
TF32_RIGHT = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 8), (4, 8), (1,))),
    warp_dims=(plgpu.Replicated(4),),
    lane_dims=(-2, -3),
    vector_dim=-1,
)


def sync_block(warpgroups: int) -> None:
    """Waits for the whole block, and orders its ordinary accesses to shared memory.

    `plgpu.Barrier` would serve too, but it takes a round trip through shared memory.
    """

    @plgpu.inline_mgpu()
    def barrier(_: Any) -> None:
        _utils.inline_ptx(
            f"bar.sync 0, {128 * warpgroups};", has_side_effects=True, convergent=True
        )

    barrier()


def round_to_tf32(tile: Array, layout: Any) -> Array:
    """Tensor cores truncate float32, and over a long sequence that bias would add up."""

    @plgpu.inline_mgpu(
        arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(tile.shape, jnp.float32, layout)
    )
    def convert(_: Any, array: Any) -> Any:
        word = _utils.dtype_to_ir_type(jnp.int32)
        rounded = [
            _utils.inline_ptx("cvt.rn.tf32.f32 $0, $1;", each, result_types=word)
            for each in _words(array)
        ]
        return _like(array, rounded)

    return convert(tile)


def mma_tf32(accumulator: Array, left: Array, right: Array) -> Array:
    """`plgpu.mma` for float32: (64, 8) + (64, K) @ (K, 8)."""
    layouts = SCALAR_ACCUMULATOR, plgpu.Layout.MMA_LHS(jnp.float32), TF32_RIGHT
    result = plgpu.ShapeDtypeStruct(accumulator.shape, jnp.float32, SCALAR_ACCUMULATOR)
    instruction = (
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )

    @plgpu.inline_mgpu(arg_types=layouts, return_type=result)
    def multiply(_: Any, total: Any, a: Any, b: Any) -> Any:
        sums, columns = _words(total), _words(b)
        for k in range(0, a.shape[1], 8):
            operands = *_words(a[:, k : k + 8]), *columns[k // 4 : k // 4 + 2], *sums
            types = [each.type for each in sums]
            sums = list(_utils.inline_ptx(instruction, *operands, result_types=types))
        return _like(total, sums)

    return multiply(accumulator, left, right)


def _words(array: Any) -> list[Any]:
    return [
        _utils.bitcast(each, _utils.dtype_to_ir_type(jnp.int32)) for each in array.registers.flat
    ]


def _like(array: Any, words: list[Any]) -> Any:
    kind = array.registers.flat[0].type
    registers = np.array([_utils.bitcast(each, kind) for each in words], dtype=object)
    return mgpu.FragmentedArray(
        _registers=registers.reshape(array.registers.shape), _layout=array.layout, _is_signed=None
    )
