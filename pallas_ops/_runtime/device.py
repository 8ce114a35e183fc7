"""Describes the GPU that kernels are chosen and built for."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from .failures import ObstacleError

# The limits of one block on Hopper.
SHARED_BYTES = 227 * 1024
SCHEDULERS = 4  # in a multiprocessor, each with its own tensor core
REGISTERS_PER_CORE, REGISTERS_PER_THREAD = 64 * 1024, 255
WARP, WARPGROUP = 32, 128  # threads
CYCLE_SECONDS = 0.57e-9
SWIZZLE_BYTES = 128  # of a row in shared memory


class Card(NamedTuple):
    """A GPU's rates and limits, for the cost models. The times were measured on an H100."""

    bytes_per_second: float
    instructions_per_second: float  # on float32, by all threads
    multiplied_bytes_per_second: float  # of one operand, in a product on tensor cores
    float64_slowness: int  # the time of float64 arithmetic, as a multiple of float32's
    shared_bytes: int  # the most that one block may have
    launch_seconds: float = 0.9e-6  # to launch one of XLA's kernels from a CUDA graph
    host_launch_seconds: float = 2e-6  # to launch one from the host
    predicate_seconds: float = 8e-6  # for the host to learn which way a `while` or a `cond` goes
    turn_seconds: float = 5e-6  # for the host to start a turn of a loop that is not unrolled
    kernel_seconds: float = 8e-6  # for a loop's kernel and the launches around it

    @property
    def cached_bytes_per_second(self) -> float:
        return 2 * self.bytes_per_second

    def times(self, devices: int) -> "Card":
        """Returns the combined rates of this many devices."""
        rates = (name for name in self._fields if name.endswith("_per_second"))
        return self._replace(**{name: devices * getattr(self, name) for name in rates})


# By compute capability: a multiprocessor's memory and tensor core rates, relative to an H100's.
_DATACENTRE = {80: 0.7, 90: 1.0, 100: 2.2, 103: 2.2}
_SHARED_BYTES = {80: 166_912, 90: 230_400, 100: 230_400, 103: 230_400}
_FAST_FLOAT64 = (
    80,
    90,
    100,
)  # Other multiprocessors have two float64 units, beside 128 for float32.


@dataclass(frozen=True)
class Device:
    cc: int  # compute capability, such as 90
    hypothetical: bool = False  # not this machine, so every library counts as installed
    cores: int = 132  # multiprocessors
    kind: str = "unknown"

    @property
    def card(self) -> Card:
        share = self.cores / 132
        return Card(
            bytes_per_second=2.5e12 * share * _DATACENTRE.get(self.cc, 0.4),
            instructions_per_second=128 * self.cores / CYCLE_SECONDS,
            multiplied_bytes_per_second=4e14 * share * _DATACENTRE.get(self.cc, 0.3),
            float64_slowness=2 if self.cc in _FAST_FLOAT64 else 64,
            shared_bytes=_SHARED_BYTES.get(self.cc, 101_376),
        )

    def has_library(self, module: str) -> bool:
        return self.hypothetical or _is_installed(module)


@functools.cache
def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


# The GPU that `explain` is tracing for, if any. JAX's caches key on it, so jitted code is retraced.
explained = jax.make_user_context(None)


# The GPU that a program is being lowered for, if that is not the default one.
_built_for = jax.make_user_context(None)


def local_gpu() -> Device | None:
    """Returns JAX's default GPU, if any. A program may still be placed on another."""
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
    """Returns the GPU to build for. With none present it assumes Hopper, so kernels still lower."""
    return _built_for.value or local_gpu() or Device(90)


def of_program(assigned: Iterable[Any]) -> Device:
    """Returns the smallest of a program's GPUs. Mixed architectures raise an `ObstacleError`."""
    gpus = [_described(each) for each in assigned if hasattr(each, "compute_capability")]
    if len({each.cc for each in gpus}) > 1:
        kinds = " and ".join(sorted({each.kind for each in gpus}))
        raise ObstacleError(
            f"a kernel is built for one architecture, and the program spans {kinds}"
        )
    smallest = min(gpus, key=lambda each: each.cores, default=None)
    return smallest or target()


def building_for(device: Device) -> contextlib.AbstractContextManager[Any]:
    """Makes `target` return this GPU."""
    return contextlib.nullcontext() if device == target() else _built_for(device)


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


def register_limit(threads: int) -> int:
    """The most registers for each of this many threads of a multiprocessor."""
    return min(REGISTERS_PER_CORE // threads // 8 * 8, REGISTERS_PER_THREAD)
