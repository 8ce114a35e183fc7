"""Launches a thread program through Pallas Mosaic GPU, on Hopper."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops._compat import compat
from pallas_ops._compiler.kernel_ir.code import Kernel
from pallas_ops._runtime import buffers
from pallas_ops._runtime.device import WARPGROUP
from pallas_ops._runtime.mosaic import COMPILER_PARAMS, divide
from pallas_ops._runtime.sizes import ceil_div

from .writer import Specials, write


def run(
    kernel: Kernel, operands: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[Array]:
    def updating(*arrays: Array) -> list[Array]:
        read, changed = kernel.split(arrays)
        refs = list(map(jax.new_ref, changed))
        return [*_launch(kernel, results, refs, *read), *map(jax.freeze, refs)]

    plain = functools.partial(_launch, kernel, results, [])
    launch = jax.jit(updating) if kernel.updated else plain
    arrays = buffers.aligned(launch, *map(jnp.ravel, operands), in_place=kernel.in_place)
    shapes = [
        *(each.shape for each in results),
        *(each.shape for each in kernel.split(operands)[1]),
    ]
    return [array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]


def _launch(
    kernel: Kernel, results: Sequence[jax.ShapeDtypeStruct], updated: Sequence[Any], *inputs: Array
) -> Sequence[Array]:
    """Launches the kernel on flat arrays. Those in `updated` are refs."""
    is_clustered, count = kernel.blocks > 1 and not kernel.is_spread, len(inputs)

    def inline(_: Any, cluster: Any, rank: Any, *refs: Any) -> None:
        *pointers, shared = map(compat.mosaic_address, refs)
        write(kernel, Specials(cluster.registers.item(), rank.registers.item(), pointers, shared))

    def pallas_ops_loop(*refs: Any) -> None:
        rank = lax.axis_index("rank") if is_clustered else jnp.int32(0)
        cluster = lax.axis_index("cluster")
        if kernel.is_spread:
            cluster, rank = divide(cluster, kernel.blocks)
        types = [plgpu.Layout.WG_SPLAT] * 2 + [compat.mosaic_read_only()] * count
        types += [plgpu.RefType()] * (len(updated) + len(results) + 1)
        refs = *refs[:count], *updated, *refs[count:]
        plgpu.inline_mgpu(arg_types=types)(inline)(cluster, rank, *refs)

    clustered: dict[str, Any] = {"cluster": (kernel.blocks,), "cluster_names": ("rank",)}
    return plgpu.kernel(
        pallas_ops_loop,
        out_type=[jax.ShapeDtypeStruct((each.size,), each.dtype) for each in results],
        scratch_types=[plgpu.SMEM((max(ceil_div(kernel.shared_bytes, 4), 1),), jnp.int32)],
        grid=(kernel.clusters * (1 if is_clustered else kernel.blocks),),
        grid_names=("cluster",),
        num_threads=kernel.threads // WARPGROUP,
        thread_name="warpgroup",
        compiler_params=COMPILER_PARAMS,
        **clustered if is_clustered else {},
    )(*inputs)
