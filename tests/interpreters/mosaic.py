"""Pallas's GPU interpreter with its race detector, for the GEMM, and what it lacks."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops._operators.gemm import ptx as gemm_ptx
from pallas_ops._runtime import mosaic as instructions

from . import host

_real_kernel = plgpu.kernel
_PARAMS = plgpu.InterpretGPUParams(detect_races=True)


def kernel(body, *, out_type, **options):
    """Stands in for `plgpu.kernel`."""
    interpreted = jax.jit(_real_kernel(body, out_type=out_type, interpret=_PARAMS, **options))

    def job(*arrays):
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            results = jax.block_until_ready(interpreted(*arrays))
        assert not gpu_callbacks.get_races().races_found, "the kernel has a race"
        return results

    return lambda *arrays: host.call(job, out_type, *arrays)


def _store_unaligned(tile, staged, out, group, row, column):
    staged[...] = tile
    plgpu.commit_smem()
    window = group, pl.ds(row, tile.shape[0]), pl.ds(column, tile.shape[1])
    plgpu.copy_smem_to_gmem(staged, out.at[window])
    plgpu.wait_smem_to_gmem(0)


@contextlib.contextmanager
def inline_ptx_modelled():
    with (
        mock.patch.object(gemm_ptx, "store_unaligned", _store_unaligned),
        mock.patch.multiple(
            instructions,
            exp2=lambda x: jnp.float32(2) ** x,  # exact at whole numbers, as the GPU's is
            reciprocal=jnp.reciprocal,
            await_previous_kernel=lambda: None,
        ),
    ):
        yield
