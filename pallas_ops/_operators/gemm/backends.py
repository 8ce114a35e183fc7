"""The backends of `mm_bf16` and `bmm_bf16`, and what each requires."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array

from pallas_ops._runtime import device as devices
from pallas_ops._runtime import sharding, tuning
from pallas_ops._runtime.backends import Backend, lazy_run
from pallas_ops._runtime.device import Device
from pallas_ops.reference._gemm import Epilogue

_LONGEST_SIDE = 2**31 - 2**10  # tiles are addressed in 32 bits


class GemmCall(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    has_bias: bool
    epilogue: Epilogue
    needs_pdl: bool
    on_mesh: bool  # on a mesh, XLA can shard any axis, and a kernel only the first

    @classmethod
    def of(cls, epilogue: Epilogue, operands: Sequence[Array], needs_pdl: bool) -> "GemmCall":
        (*batch, m, k), n = operands[0].shape, operands[1].shape[-1]
        mesh = sharding.mesh_of([jax.typeof(each) for each in operands])
        on_mesh = any(mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes))
        return cls(math.prod(batch), m, n, k, len(operands) == 3, epilogue, needs_pdl, on_mesh)


def why_no_pdl(call: GemmCall | None) -> str | None:
    return "it has no programmatic dependent launch (pdl=True)" if call and call.needs_pdl else None


def _why_not_mosaic(call: GemmCall | None, device: Device) -> str | None:
    if call and (side := max(call.m, call.n, call.k)) > _LONGEST_SIDE:
        return f"it takes sides up to {_LONGEST_SIDE}, got {side}"
    return devices.why_no_mosaic(device)


def _why_not_triton(call: GemmCall | None, device: Device) -> str | None:
    return devices.why_no_triton(device) or why_no_pdl(call)


def _why_not_cudnn(call: GemmCall | None, device: Device) -> str | None:
    if device.cc < 80:
        return f"it needs compute capability 80 or later, got {device.cc}"
    if not device.has_library("cudnn"):
        return "nvidia-cudnn-frontend is not installed (pip install 'pallas-ops[cudnn]')"
    if (reason := why_no_pdl(call)) or device.hypothetical or devices.local_gpu() is None:
        return reason
    from . import cudnn

    if (reason := cudnn.why_not_loaded()) or call is None:
        return reason
    return cudnn.why_no_plan(call.batch, call.m, call.n, call.k, call.has_bias, call.epilogue)


def _why_mosaic_is_slow(call: GemmCall, device: Device) -> str | None:
    limits = tuning.lookup(__package__, "auto")
    outputs, sides = call.batch * call.m * call.n, (call.m, call.n, call.k)
    if outputs < limits["least_outputs"] or outputs * call.k < limits["least_products"]:
        return "XLA's dot is as fast on a product this small"
    if min(sides) < limits["least_side"]:
        return "XLA's dot is as fast on a product this narrow"
    if call.n % 8 or call.k % 8:
        return None
    needs_padding = call.n % 64 or call.k % 64 or call.m % 8
    if call.has_bias or call.epilogue.activation:
        if needs_padding and min(call.m, call.n) < limits["padded_side"]:
            return "padding the operands would cost more than fusing saves"
    elif needs_padding or min(sides) < limits["plain_side"] or call.on_mesh:
        return "XLA's dot is as fast on aligned sizes with nothing to fuse"
    return None


BACKENDS = (
    Backend[GemmCall](
        "mosaic",
        lazy_run(__package__, "mosaic"),
        _why_not_mosaic,
        _why_mosaic_is_slow,
        exportable=True,
    ),
    Backend[GemmCall](
        "triton", lazy_run(__package__, "triton"), _why_not_triton, only_when_timed=True
    ),
    Backend[GemmCall](
        "cudnn", lazy_run(__package__, "cudnn"), _why_not_cudnn, only_when_timed=True
    ),
)
