"""Finds the parts of CUDA that JAX uses, by its private record of where CUDA is."""

import shutil
from pathlib import Path

from jax._src import lib


def ptxas() -> str | None:
    return lib.cuda_path and shutil.which("ptxas", path=Path(lib.cuda_path, "bin"))


def math_library() -> Path | None:
    folders = filter(None, [lib.cuda_path, "/usr/local/cuda"])
    paths = (Path(folder, "nvvm/libdevice/libdevice.10.bc") for folder in folders)
    return next((path for path in paths if path.exists()), None)
