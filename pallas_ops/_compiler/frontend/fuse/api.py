"""The public `fuse`, which runs a function under the trace that finds its loops."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from pallas_ops._compiler.frontend.scan import backends
from pallas_ops._runtime import device as devices
from pallas_ops._runtime.operator import check_name

from .finder import Finder
from .surroundings import Surroundings

_FUSE = backends.operator("fuse")


@_FUSE.publish
def fuse[**Arguments, Result](
    f: Callable[Arguments, Result], *, backend: str = "auto"
) -> Callable[Arguments, Result]:
    """Returns a function with `f`'s results, whose loops run as those of `scan` do.

    It reaches every `scan`, `fori_loop`, `map` and `while_loop` in `f`, at any depth and in any
    library, and composes with `jit`, `grad` and `vmap` in either order. A loop that cannot gain is
    left as it is, and `explain` says why.

        logits = po.fuse(model.apply)(params, x)

    Args:
        f: Any function that JAX can trace. Its arguments and results pass through untouched.
        backend: "auto", "mosaic", "triton" or "reference". A named kernel raises
            `UnsupportedError` if an innermost loop cannot run on it.
    """
    if not callable(f):
        raise TypeError(f"f must be a function, got {f!r}")
    check_name(backend)
    if backend == "cudnn":
        _FUSE.without_kernels(backend, "the operator has no such kernel")

    @functools.wraps(f, updated=())
    def fused(*args: Any, **kwargs: Any) -> Result:
        if backend == "auto" and (jax.config.jax_disable_jit or not devices.local_gpu()):
            return f(*args, **kwargs)
        with jax.disable_jit(False):
            return Finder(Surroundings(backend)).call(f, *args, **kwargs)

    return fused
