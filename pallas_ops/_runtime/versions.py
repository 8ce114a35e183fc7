"""Hashes the software that turns a loop into code, for the keys of the cache on disk."""

import functools
import hashlib
import os
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import jax
import jaxlib

from pallas_ops import reference
from pallas_ops._compat import compat_cuda

_LIBRARIES = (
    *("jax-cuda12-plugin", "jax-cuda13-plugin", "jax-cuda12-pjrt", "jax-cuda13-pjrt"),
    *("jax-triton", "triton", "numpy", "ml-dtypes"),
)
_FOLDERS = Path(__file__).parent.parent, Path(reference.__file__).parent
_KINDS = "py", "toml", "ll"
_IMPORTED = time.time()


@functools.cache
def digest() -> str | None:
    """Returns the hash, or None if this package's files may differ from the running code."""
    files = [it for folder in _FOLDERS for kind in _KINDS for it in folder.rglob(f"*.{kind}")]
    now = time.time()
    if not files or any(_IMPORTED < each.stat().st_mtime <= now for each in files):
        return None
    sources = sorted((it.name, hashlib.sha256(it.read_bytes()).hexdigest()) for it in files)
    libraries = [[each.version for each in metadata.distributions(name=it)] for it in _LIBRARIES]
    knobs = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("TRITON_") and not name.endswith(("_DIR", "_HOME"))
    )
    versions = sys.version_info[:2], jax.__version__, jaxlib.__version__, libraries
    text = repr((sources, versions, knobs, _toolkit()))
    return hashlib.sha256(text.encode()).hexdigest()


def _toolkit() -> list[bytes]:
    ptxas, library = compat_cuda.ptxas(), compat_cuda.math_library()
    version = subprocess.run([ptxas, "--version"], capture_output=True).stdout if ptxas else b""
    return [version, hashlib.sha256(library.read_bytes()).digest() if library else b""]
