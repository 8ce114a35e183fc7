"""Runs the real kernels on a CPU, by giving the launch primitive its CUDA lowering there too."""

import contextlib
from unittest import mock

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir

from pallas_ops._core import compat, primitive

from . import host, mosaic, triton

_patches = contextlib.ExitStack()
_active = False


def _lower(ctx, *operands, **params):
    if not _active:
        return primitive._lower_elsewhere(ctx, *operands, **params)
    if not ctx.module_context.host_callbacks:
        ctx.module_context.add_host_callback(host.dispatch)
    return primitive.lower_kernel(ctx, *operands, **params)


def install():
    # A callback that itself runs JAX must not wait behind the program that called it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    mlir.register_lowering(primitive.launch_p, _lower, platform="cpu")


def set_active(active):
    """Switches between interpreting kernels, and the product as users have it."""
    global _active
    if active == _active:
        return
    _active = active
    _patches.close()
    jax.clear_caches()
    if active:
        _patches.enter_context(mock.patch.object(compat, "triton_call", triton.call))
        _patches.enter_context(mock.patch.object(plgpu, "kernel", mosaic.kernel))
        _patches.enter_context(mosaic.inline_ptx_modelled())
