"""Measured choices: the user's cache on disk, then the table that ships with the package.

Each entry of the cache is a file of its own, so no process can lose another's.
"""

import functools
import hashlib
import json
import os
import tempfile
import warnings
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import jax
import platformdirs

from .device import Device

FORMAT = 1
SHIPPED = "measured.json"
_LIBRARIES = ("jax", "jaxlib", "jax-triton", "triton", "nvidia-cudnn-frontend")

type Key = dict[str, Any]
type Winner = dict[str, Any]  # "backend", "tactic", "backward_tactic" and "microseconds"

# What this process has read or measured. It stands in for a file that cannot be written.
_known: dict[Path, Winner | None] = {}


def key_for(operator: str, name: str, operands: Any, options: dict[str, Any], gpu: Device) -> Key:
    return {
        "operator": operator,
        "backend": name,
        "operands": [[str(each.dtype), *each.shape] for each in jax.tree.leaves(operands)],
        "options": options,
        "device": gpu.kind,
    }


def load(key: Key) -> Winner | None:
    path = _path(key)
    if path not in _known:
        _known[path] = _read(path, key)
    return _known[path]


def shipped(key: Key) -> Winner | None:
    return _shipped_table().get(_text(key))


def store(key: Key, winner: Winner) -> None:
    path = _path(key)
    _known[path] = winner
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "draft")
            draft.write_text(json.dumps({**_header(key), "winner": winner}, indent=1))
            draft.replace(path)
    except OSError as error:
        warnings.warn(
            f"pallas_ops cannot write to {path.parent} ({error.strerror}), so what it tunes lasts "
            "for this process only. Set PALLAS_OPS_CACHE_DIR to another folder.",
            stacklevel=1,
        )


def _read(path: Path, key: Key) -> Winner | None:
    try:
        entry = json.loads(path.read_bytes())
        if any(entry[field] != value for field, value in _header(key).items()):
            return None
        return {field: entry["winner"][field] for field in ("backend", "tactic", "backward_tactic")}
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        warnings.warn(
            f"pallas_ops ignores the tuning result {path}, which it cannot read ({error!r}). "
            "Delete it, or tune again with po.autotune().",
            stacklevel=1,
        )
        return None


def _header(key: Key) -> dict[str, Any]:
    return {"format": FORMAT, "key": key, "libraries": libraries()}


def _path(key: Key) -> Path:
    folder = os.environ.get("PALLAS_OPS_CACHE_DIR") or platformdirs.user_cache_dir("pallas_ops")
    digest = hashlib.sha256(_text(_header(key)).encode()).hexdigest()
    return Path(folder).expanduser() / f"{key['operator']}-{digest[:24]}.json"


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


@functools.cache
def libraries() -> dict[str, str]:
    """The versions of those that are installed."""
    cudnn = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
    found = {
        name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES + cudnn
    }
    return {name: each.version for name, each in found.items() if each}


@functools.cache
def _shipped_table() -> dict[str, Winner]:
    entries = json.loads(resources.files(__package__).joinpath(SHIPPED).read_bytes())
    return {_text(entry["key"]): entry["winner"] for entry in entries}
