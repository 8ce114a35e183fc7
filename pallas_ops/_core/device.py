"""The GPU that kernels are chosen and built for."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax

from .failures import ObstacleError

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


# Set while a program is lowered for another GPU than the default one.
_placed = jax.make_user_context(None)


def local_gpu() -> Device | None:
    """JAX's default GPU. A program may yet be placed on another."""
    default = jax.config.jax_default_device
    is_gpu = getattr(default, "platform", None) == "gpu"
    return explained.value or (_described(default) if is_gpu else _installed_gpu())


@functools.cache
def _installed_gpu() -> Device | None:
    try:
        return _described(jax.local_devices(backend="cuda")[0])
    except RuntimeError:
        return None


def _described(gpu: Any) -> Device:
    major, minor = gpu.compute_capability.split(".")[:2]
    return Device(10 * int(major) + int(minor), cores=gpu.core_count, kind=gpu.device_kind)


def target() -> Device:
    """The GPU to build for. With none, a kernel can still be lowered, and Hopper is assumed."""
    return _placed.value or local_gpu() or Device(90)


def of_program(assigned: Iterable[Any]) -> Device:
    """The GPU to build for, given a program's devices. Raises an ObstacleError if they differ."""
    gpus = [_described(each) for each in assigned if hasattr(each, "compute_capability")]
    if len({each.cc for each in gpus}) > 1:
        kinds = " and ".join(sorted({each.kind for each in gpus}))
        raise ObstacleError(
            f"a kernel is built for one architecture, and the program spans {kinds}"
        )
    smallest = min(gpus, key=lambda each: each.cores, default=None)
    return smallest or target()


def placed(device: Device) -> contextlib.AbstractContextManager[Any]:
    """Makes `target` return this GPU."""
    return contextlib.nullcontext() if device == target() else _placed(device)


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
