"""Pallas's GPU interpreter with its race detector, and models of the instructions that it lacks."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops._core import mosaic as instructions
from pallas_ops._gemm import ptx as gemm_ptx
from pallas_ops._recurrence import fragments, mosaic, mosaic_plan, ptx, sync

from . import host

_real_kernel = plgpu.kernel
# This mode runs an inline function called `bar_op` as a named barrier.
_PARAMS = plgpu.InterpretGPUParams(detect_races=True, inline_mgpu="_hack_model_inline_mgpu_tokamax")


def kernel(body, *, out_type, **options):
    """Stands in for `plgpu.kernel`."""
    interpreted = jax.jit(_real_kernel(body, out_type=out_type, interpret=_PARAMS, **options))

    def job(*arrays):
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            results = jax.block_until_ready(interpreted(*arrays))
        assert not gpu_callbacks.get_races().races_found, "the kernel has a race"
        return results

    return lambda *arrays: host.call(job, out_type, *arrays)


def _sync_block(warpgroups):
    operation, barrier_id, num_threads = "sync", 0, 128 * warpgroups

    def bar_op(_):
        return operation, barrier_id, num_threads

    plgpu.inline_mgpu()(bar_op)()


def _mma(total, left, right):
    return total + left.astype(jnp.float32) @ right.astype(jnp.float32)


def _round_to_tf32(tile, layout):
    return lax.reduce_precision(tile, 8, 10)


class _Mover:
    def __init__(self, rows):
        pass

    def load_tile(self, ref):
        return plgpu.load(ref.T)

    def store_tile(self, ref, tile):
        ref.T[...] = tile

    def load_span(self, state, span):
        width = 128 // state.dtype.itemsize
        tile, left = divmod(span * width, 64)
        return plgpu.load(state.at[tile, :, pl.ds(left, width)].T)

    def load_panel(self, weights, result, top, span):
        width = 128 // weights.dtype.itemsize
        return weights[result, pl.ds(top, 64), pl.ds(span * width, width)]

    def spill_panel(self, panel, panels, index):
        panels[index] = panel

    def reload_panel(self, panels, index):
        return panels[index]


def _store_unaligned(tile, staged, out, group, row, column):
    staged[...] = tile
    plgpu.commit_smem()
    window = group, pl.ds(row, tile.shape[0]), pl.ds(column, tile.shape[1])
    plgpu.copy_smem_to_gmem(staged, out.at[window])
    plgpu.wait_smem_to_gmem(0)


def _plan_without_clusters(*args):
    with mock.patch.object(mosaic_plan, "_LARGEST_CLUSTER", 1):
        return mosaic_plan.plan_mosaic(*args)


@contextlib.contextmanager
def inline_ptx_modelled():
    with (
        mock.patch.object(plgpu, "mma", _mma),
        mock.patch.object(gemm_ptx, "store_unaligned", _store_unaligned),
        mock.patch.object(mosaic, "plan_mosaic", _plan_without_clusters),
        mock.patch.object(sync, "sync_block", _sync_block),
        mock.patch.multiple(ptx, mma_tf32=_mma, round_to_tf32=_round_to_tf32),
        mock.patch.object(fragments, "Mover", _Mover),
        mock.patch.multiple(
            instructions,
            exp2=lambda x: jnp.float32(2) ** x,  # exact at whole numbers, as the GPU's is
            reciprocal=jnp.reciprocal,
            await_previous_kernel=lambda: None,
        ),
    ):
        yield
