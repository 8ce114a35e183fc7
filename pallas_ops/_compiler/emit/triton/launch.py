"""Launches a thread program through jax-triton, on any GPU from Ampere on."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from pallas_ops._compiler.kernel_ir.code import Kernel
from pallas_ops._runtime import triton_calls
from pallas_ops._runtime.device import WARP

from .source import write


def run(
    kernel: Kernel, operands: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[Array]:
    read, changed = kernel.split(operands)
    updated = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in changed]
    return triton_calls.triton_call(
        *operands,
        kernel=_compiled(write(kernel, len(operands) + len(results))),
        out_type=[*results, *updated],
        aliases={len(read) + i: len(results) + i for i in range(len(updated))} or None,
        in_place=kernel.in_place,
        registers=kernel.registers,
        grid=kernel.clusters * kernel.blocks,
        num_warps=kernel.threads // WARP,
    )


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    from triton.language.extra import libdevice

    scope = {"libdevice": libdevice, **triton_calls.marks()}
    return triton_calls.triton_kernel(source, triton_calls.PLAIN_KERNEL, **scope)
