"""Pallas's GPU interpreter with its race detector, and models of the instructions that it lacks."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops._recurrence import ptx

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


@contextlib.contextmanager
def inline_ptx_modelled():
    models = {"sync_block": _sync_block, "mma_tf32": _mma, "round_to_tf32": _round_to_tf32}
    with mock.patch.multiple(ptx, **models), mock.patch.object(plgpu, "mma", _mma):
        yield
