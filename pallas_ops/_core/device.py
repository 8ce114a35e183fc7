"""The GPU that kernels are chosen and built for."""

import functools
import importlib.util
from dataclasses import dataclass

import jax

# The limits of one block on Hopper.
SHARED_BYTES = 227 * 1024
REGISTERS_PER_CORE, REGISTERS_PER_THREAD = 64 * 1024, 255
WARP, WARPGROUP = 32, 128  # threads
CYCLE_SECONDS = 0.57e-9
SWIZZLE_BYTES = 128  # of a row in shared memory


@dataclass(frozen=True)
class Device:
    cc: int  # compute capability, such as 90
    hypothetical: bool = False  # not this machine, so every library counts as installed
    cores: int = 132  # multiprocessors
    kind: str = "unknown"

    def has_library(self, module: str) -> bool:
        return self.hypothetical or _is_installed(module)


@functools.cache
def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


# Set while `explain` traces. JAX's caches tell its values apart, so jitted code is traced anew.
explained = jax.make_user_context(None)


def local_gpu() -> Device | None:
    return explained.value or _installed_gpu()


@functools.cache
def _installed_gpu() -> Device | None:
    try:
        gpu = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = gpu.compute_capability.split(".")[:2]
    return Device(10 * int(major) + int(minor), cores=gpu.core_count, kind=gpu.device_kind)


def target() -> Device:
    """The local GPU. With none, a kernel can still be lowered, and Hopper is assumed."""
    return local_gpu() or Device(90)


def why_no_triton(device: Device) -> str | None:
    if device.cc < 80:
        return f"it needs compute capability 80 or later, got {device.cc}"
    if not (device.has_library("triton") and device.has_library("jax_triton")):
        return "jax-triton is not installed (pip install jax-triton, on Linux)"
    return None


def why_no_mosaic(device: Device) -> str | None:
    if device.cc != 90:
        return f"it needs a Hopper GPU (compute capability 90), got {device.cc}"
    return None
