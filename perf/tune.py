"""Regenerates the table of measured choices that ships with the package."""

import functools
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax

import pallas_ops as po
from pallas_ops._runtime import cache

from .case import Case


def regenerate(cases: Sequence[Case]) -> None:
    """Replaces these cases' entries for this kind of GPU, and keeps all others."""
    sys.modules["cudnn"] = None  # its plans are numbered differently in each version
    table = Path(cache.__file__).with_name(cache.SHIPPED)
    entries = json.loads(table.read_text())
    with tempfile.TemporaryDirectory() as folder, po.autotune():
        os.environ["PALLAS_OPS_CACHE_DIR"] = folder
        for case in cases:
            jax.eval_shape(
                functools.partial(case.ours, backend="auto"), *jax.eval_shape(case.inputs)
            )
        entries += [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    latest = {json.dumps(each["key"], sort_keys=True): each for each in entries}
    lines = [
        json.dumps({field: latest[key][field] for field in ("key", "winner")})
        for key in sorted(latest)
    ]
    table.write_text("[\n" + ",\n".join(lines) + "\n]\n")
