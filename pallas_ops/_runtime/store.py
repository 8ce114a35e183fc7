"""Stores bytes in the folder of JAX's compilation cache, whose size limit then covers them.

An entry begins with a checksum of its name and contents, and counts as absent if that is wrong.
"""

import hashlib
import warnings
import zlib

from pallas_ops._compat import compat_cache

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_failed: set[str | None] = set()  # the folders already named in a warning


def load(key: str) -> bytes | None:
    try:
        entry = compat_cache.read(_name(key)) or b""
    except Exception as error:  # A remote file system raises its own kinds of error.
        _warn(error)
        return None
    checksum, packed = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return zlib.decompress(packed) if checksum == _checksum(key, packed) else None


def save(key: str, value: bytes) -> None:
    packed = zlib.compress(value, 1)
    try:
        compat_cache.write(_name(key), _checksum(key, packed) + packed)
    except Exception as error:
        _warn(error)


def _name(key: str) -> str:
    return f"pallas_ops-{key}"


def _checksum(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()


def _warn(error: Exception) -> None:
    if (folder := compat_cache.folder()) not in _failed:
        _failed.add(folder)
        warnings.warn(
            f"pallas_ops cannot use JAX's compilation cache at {folder} ({error!r}), so each "
            "process compiles its loops again.",
            stacklevel=1,
        )
