"""Prints, as JSON, a digest of each matching case's program for an H100 and of each kernel in it.

`changed.py` runs this file on other commits too, so it may rely on little of their code.
"""

import contextlib
import functools
import hashlib
import json
import re
import sys
from typing import Any
from unittest import mock

import jax
from jax.experimental.mosaic.gpu import core as mosaic
from jax.extend.backend import get_backend
from jax.interpreters import mlir
from jaxlib.mlir.passmanager import PassManager
from tqdm import tqdm

from perf import catalogue

_KERNEL = re.compile(r"custom_call @(?:mosaic_gpu|triton_kernel_call)\w*\([^)]*\)(.*)")


def digests_of(function: Any, types: Any) -> dict[str, Any]:
    traced = jax.jit(functools.partial(function, backend="auto")).trace(*types)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    kernels = dict.fromkeys(map(_digest, _KERNEL.findall(text)))
    return {"program": _digest(text), "kernels": list(kernels)}


def _types_of(case: Any) -> Any:
    """A loop's inputs are on the host, and the others' are made only as types."""
    is_on_host = case.rolled is not None
    return jax.eval_shape(tuple, case.inputs()) if is_on_host else jax.eval_shape(case.inputs)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _anonymous(serialised: Any, *args: Any, **options: Any) -> Any:
    """A Mosaic module without its source files' paths, or its number in this process."""
    module = serialised(*args, **options)
    if "mosaic_gpu.dump_basename" in module.operation.attributes:
        del module.operation.attributes["mosaic_gpu.dump_basename"]
    module.context.allow_unregistered_dialects = True
    PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)
    return module


def digests(pattern: str) -> dict[str, Any]:
    (device,) = (
        it for name, it in sys.modules.items() if re.fullmatch(r"pallas_ops\.\w+\.device", name)
    )
    device._installed_gpu = lambda: device.Device(90, kind="NVIDIA H100 80GB HBM3")
    # A callback asks for the backend that will run it, and this machine may have none for CUDA.
    mock.patch.object(mlir.ModuleContext, "get_backend", lambda *_, **__: get_backend()).start()
    mosaic._run_serde_pass = functools.partial(_anonymous, mosaic._run_serde_pass)
    found = {}
    for case in tqdm([it for it in catalogue.cases() if re.search(pattern, it.title)], leave=False):
        ways = {case.title: case.ours, f"{case.title}, as fuse(grad)": case.around}
        for title, function in ((title, it) for title, it in ways.items() if it):
            try:
                found[title] = digests_of(function, _types_of(case))
            except Exception as error:
                found[title] = {"error": repr(error)[:200]}
        jax.clear_caches()  # No case's text may depend on which others ran.
    return found


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # Some libraries print as they are imported.
        result = digests(sys.argv[1])
    json.dump(result, sys.stdout)
