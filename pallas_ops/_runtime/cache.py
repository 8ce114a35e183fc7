"""Stores autotuning's results: in the user's cache on disk, and in a table that is shipped.

Each entry of the cache is a file of its own, so no process can overwrite another's entries.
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

# Tactics that an earlier release stored in format 1, and what each means now.
_MIGRATIONS = [
    ({"mosaic": {"prefer": {"blocks": 1}}}, {"blocks": 1}),
    ({"mosaic": {"prefer": {"share": 1, "warpgroups": 1, "helper": False}}}, {"warps": 4}),
    ({"mosaic": {"prefer": {"share": 1, "helper": True}}}, {"warps": 8}),
    ({"mosaic": {"prefer": {"rows": 16}}}, {"rows": 16}),
    ({"triton": {"warps": 4}}, {"warps": 4}),
]

# What this process has read or measured, by folder and name, even if a file could not be written.
_known: dict[tuple[Path | None, str], Winner | None] = {}
_unreadable: set[Path] = set()  # the folders already named in a warning


def key_for(operator: str, name: str, operands: Any, options: dict[str, Any], gpu: Device) -> Key:
    return {
        "operator": operator,
        "backend": name,
        "operands": [[str(each.dtype), *each.shape] for each in jax.tree.leaves(operands)],
        "options": options,
        "device": gpu.kind,
    }


def load(key: Key) -> Winner | None:
    folder, name = place = _folder(), _name(key)
    if place not in _known:
        _known[place] = _read(folder / name, key) if folder else None
    return _known[place]


def contents() -> list[bytes] | None:
    """Returns every entry's bytes, or None if they cannot be read."""
    folder = _folder()
    try:
        return [each.read_bytes() for each in sorted(folder.glob("*.json"))] if folder else []
    except OSError:
        return None


def shipped(key: Key) -> Winner | None:
    return _shipped_table().get(_text(key))


def store(key: Key, winner: Winner) -> None:
    folder, name = place = _folder(), _name(key)
    _known[place] = winner
    problem = "has no home folder to write to"
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                draft = Path(scratch, "draft")
                draft.write_text(json.dumps({**_header(key), "winner": winner}, indent=1))
                draft.replace(folder / name)
            return
        except OSError as error:
            problem = f"cannot write to {folder} ({error.strerror})"
    warnings.warn(
        f"pallas_ops {problem}, so what it tunes lasts for this process only. "
        "Set PALLAS_OPS_CACHE_DIR to another folder.",
        stacklevel=1,
    )


def _read(path: Path, key: Key) -> Winner | None:
    if not _exists(path):
        return None
    try:
        entry = json.loads(path.read_bytes())
        if any(entry[field] != value for field, value in _header(key).items()):
            return None
        tactics = {it: _migrated(entry["winner"][it]) for it in ("tactic", "backward_tactic")}
        return {"backend": entry["winner"]["backend"], **tactics}
    except (OSError, ValueError, KeyError, TypeError) as error:
        warnings.warn(
            f"pallas_ops ignores the tuning result {path}, which it cannot read ({error!r}). "
            "Delete it, or tune again with po.autotune().",
            stacklevel=1,
        )
        return None


def _exists(path: Path) -> bool:
    """Whether the file exists. Warns once if its folder cannot be searched."""
    try:
        return bool(path.stat())
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        if path.parent not in _unreadable:
            _unreadable.add(path.parent)
            warnings.warn(
                f"pallas_ops cannot read its tuning cache {path.parent} ({error.strerror}), so it "
                "goes without. Set PALLAS_OPS_CACHE_DIR to another folder.",
                stacklevel=1,
            )
    return False


def _migrated(tactic: Any) -> Any:
    return next(({"wishes": new} for stored, new in _MIGRATIONS if stored == tactic), tactic)


def _header(key: Key) -> dict[str, Any]:
    return {"format": FORMAT, "key": key, "libraries": libraries()}


def _folder() -> Path | None:
    """Returns the cache's folder, or None for a user with no home, as in some containers."""
    try:
        named = os.environ.get("PALLAS_OPS_CACHE_DIR") or platformdirs.user_cache_dir("pallas_ops")
        return Path(named).expanduser()
    except RuntimeError:
        return None


def _name(key: Key) -> str:
    digest = hashlib.sha256(_text(_header(key)).encode()).hexdigest()
    return f"{key['operator']}-{digest[:24]}.json"


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


@functools.cache
def libraries() -> dict[str, str]:
    """Returns the versions of the installed libraries that can affect timings."""
    cudnn = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
    found = {
        name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES + cudnn
    }
    return {name: each.version for name, each in found.items() if each}


@functools.cache
def _shipped_table() -> dict[str, Winner]:
    entries = json.loads(resources.files(__package__).joinpath(SHIPPED).read_bytes())
    return {_text(entry["key"]): entry["winner"] for entry in entries}
