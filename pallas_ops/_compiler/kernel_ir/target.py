"""The compilation target: an emitter on a GPU, and the limits that they set for a plan."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax import Array

from pallas_ops._runtime import device as devices
from pallas_ops._runtime.device import WARP, WARPGROUP, Device

from .code import Kernel
from .wishes import Wishes

PORTABLE_CLUSTER, _WHOLE_CHIP = 8, 132  # blocks, and multiprocessors


@dataclass(frozen=True)
class Target:
    backend: str  # "mosaic" or "triton"
    device: Device
    wishes: Wishes
    may_decline: bool = False  # whether to refuse a launch that turns out slower than XLA's loop

    @property
    def is_mosaic(self) -> bool:
        return self.backend == "mosaic"

    @property
    def least_threads(self) -> int:
        return WARPGROUP if self.is_mosaic else WARP

    @property
    def largest_cluster(self) -> int:
        """The most blocks in a cluster.

        Sixteen need as many multiprocessors in one group, which only a whole chip surely has.
        """
        if not self.is_mosaic:
            return 1
        return 2 * PORTABLE_CLUSTER if self.device.cores >= _WHOLE_CHIP else PORTABLE_CLUSTER

    def why_absent(self) -> str | None:
        return (devices.why_no_mosaic if self.is_mosaic else devices.why_no_triton)(self.device)

    def emit(
        self, kernel: Kernel, operands: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]
    ) -> Sequence[Array]:
        """Launches a kernel through this target's emitter, which is imported on first use."""
        launch = importlib.import_module(f"pallas_ops._compiler.emit.{self.backend}.launch")
        return launch.run(kernel, operands, results)
