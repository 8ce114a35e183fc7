"""Launches a thread program through jax-triton, on any GPU from Ampere on."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from .._core import compat_triton
from .._core.device import WARP
from .._threads.code import Kernel
from .source import write


def run(
    kernel: Kernel, operands: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[Array]:
    read, changed = kernel.split(operands)
    updated = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in changed]
    return compat_triton.triton_call(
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

    scope = {"libdevice": libdevice, "together": compat_triton.convergent_mark()}
    return compat_triton.triton_kernel(source, compat_triton.PLAIN_KERNEL, **scope)
