"""Runs the real kernels on a CPU, by giving the launch primitive its CUDA lowering there too."""

import contextlib
import functools
from unittest import mock

import jax
from jax import lax
from jax._src.interpreters.mlir import _platform_specific_lowerings
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir

from pallas_ops._compiler.emit.mosaic import launch as mosaic_emitter
from pallas_ops._compiler.emit.triton import launch as triton_emitter
from pallas_ops._compiler.lowering import primitive as loops
from pallas_ops._runtime import primitive, triton_calls

from . import host, mosaic, threads, triton

_patches = contextlib.ExitStack()
_active = False
_add_callback = mlir.ModuleContext.add_host_callback


def _lower(on_cuda, elsewhere, ctx, *operands, **params):
    if not _active:
        return elsewhere(ctx, *operands, **params)
    if not ctx.module_context.host_callbacks:
        _add_callback(ctx.module_context, host.dispatch)
    return on_cuda(ctx, *operands, **params)


def _add_after_ours(context, callback):
    """The program's own callbacks must leave number 0 to the kernels."""
    for each in [host.dispatch] * (not context.host_callbacks) + [callback]:
        _add_callback(context, each)


def _lower_product(own, ctx, *operands, **params):
    """XLA's CPU backend lacks some products of bfloat16 into float32, and most algorithms."""
    is_algorithm = isinstance(params["precision"], lax.DotAlgorithm)
    is_mixed = ctx.avals_out[0].dtype != ctx.avals_in[0].dtype == "bfloat16"
    if not (_active and (is_algorithm or is_mixed)):
        return own(ctx, *operands, **params)

    def widened(*arrays):
        arrays = (each.astype("float32") for each in arrays)
        return lax.dot_general_p.bind(*arrays, **params | {"precision": None})

    return mlir.lower_fun(widened, multiple_results=False)(ctx, *operands)


def install():
    # A callback that itself runs JAX must not wait behind the program that called it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    for each, *rules in (
        (primitive.launch_p, primitive.lower_kernel, primitive._lower_elsewhere),
        (loops.loop_p, loops.lower_kernels, loops.lower_elsewhere),
    ):
        mlir.register_lowering(each, functools.partial(_lower, *rules), platform="cpu")
    own = _platform_specific_lowerings["cpu"][lax.dot_general_p].rule
    mlir.register_lowering(lax.dot_general_p, functools.partial(_lower_product, own), "cpu")


def set_active(active):
    """Switches between interpreting kernels, and the product as users have it."""
    global _active
    if active == _active:
        return
    _active = active
    _patches.close()
    jax.clear_caches()
    if active:
        _patches.enter_context(mock.patch.object(triton_calls, "triton_call", triton.call))
        _patches.enter_context(mock.patch.object(plgpu, "kernel", mosaic.kernel))
        _patches.enter_context(mock.patch.object(triton_emitter, "run", triton.launch))
        _patches.enter_context(mock.patch.object(mosaic_emitter, "run", threads.launch))
        _patches.enter_context(
            mock.patch.object(mlir.ModuleContext, "add_host_callback", _add_after_ours)
        )
        _patches.enter_context(mosaic.inline_ptx_modelled())
