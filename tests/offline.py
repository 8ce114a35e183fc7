"""Compiles for an H100 with XLA's real GPU compiler, on a machine that has no GPU.

It needs the `cuda` extra and `JAX_PLATFORMS=cpu`. The programs can be inspected, but not run.
"""

import functools
import importlib.util
from unittest import mock

import jax
from jax.experimental import topologies
from jax.extend.backend import get_backend
from jax.interpreters import mlir

IS_AVAILABLE = (
    jax.config.jax_platforms == "cpu" and importlib.util.find_spec("jax_plugins") is not None
)
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 22 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 85000000000 memory_bandwidth: 3352000000000
}
"""
# Tuning would need the GPU.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@functools.cache
def _sharding():
    topology = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def compiled(function, args, options):
    placed = lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=_sharding())
    # A callback asks for the backend that will run it, and there is none for CUDA.
    with mock.patch.object(mlir.ModuleContext, "get_backend", lambda *_, **__: get_backend()):
        return jax.jit(function).lower(*jax.tree.map(placed, args)).compile(_OPTIONS | options)
