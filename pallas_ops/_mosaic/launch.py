"""Launches a thread program through Pallas Mosaic GPU, on Hopper."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from .._core import buffers, compat
from .._core.device import WARPGROUP
from .._core.mosaic import COMPILER_PARAMS
from .._core.sizes import ceil_div
from .._threads.code import Kernel
from .writer import Places, write


def run(
    kernel: Kernel, operands: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[Array]:
    def inline(_: Any, cluster: Any, rank: Any, *refs: Any) -> None:
        *pointers, shared = map(compat.mosaic_address, refs)
        write(kernel, Places(cluster.registers.item(), rank.registers.item(), pointers, shared))

    def pallas_ops_loop(*refs: Any) -> None:
        rank = lax.axis_index("rank") if kernel.blocks > 1 else jnp.int32(0)
        types = [plgpu.Layout.WG_SPLAT] * 2 + [compat.mosaic_read_only()] * len(operands)
        types += [plgpu.RefType()] * (len(results) + 1)
        plgpu.inline_mgpu(arg_types=types)(inline)(lax.axis_index("cluster"), rank, *refs)

    clustered: dict[str, Any] = {"cluster": (kernel.blocks,), "cluster_names": ("rank",)}
    launch = plgpu.kernel(
        pallas_ops_loop,
        out_type=[jax.ShapeDtypeStruct((each.size,), each.dtype) for each in results],
        scratch_types=[plgpu.SMEM((max(ceil_div(kernel.shared_bytes, 4), 1),), jnp.int32)],
        grid=(kernel.clusters,),
        grid_names=("cluster",),
        num_threads=kernel.threads // WARPGROUP,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
        **clustered if kernel.blocks > 1 else {},
    )
    arrays = buffers.aligned(launch, *(operand.ravel() for operand in operands))
    return [array.reshape(like.shape) for array, like in zip(arrays, results, strict=True)]
