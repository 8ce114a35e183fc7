"""Flattens a nested mapping of weights, and chooses among its layers by a prefix of their names."""

import re
import shelve
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array
from numpy.lib.npyio import NpzFile

from .arrays import as_weight, is_instance, rank_of

SCOPE = r"((?:.*[./])?)"  # a pattern for all that comes before the last part of a name


class Entries:
    """A flat, lazy view of a mapping. Nested names are joined by dots, or by slashes in HDF5."""

    def __init__(self, source: Mapping) -> None:
        self._places: dict[str, list[tuple[Mapping, Any]]] = {}
        self._loaded: dict[str, Any] = {}
        self._add(source, "", [])

    def _add(self, mapping: Mapping, scope: str, above: list[Mapping]) -> None:
        is_hdf5, is_flat = is_instance(mapping, "h5py", "Group"), _is_flat(mapping)
        path = [*above, mapping]
        for key in mapping:
            name = scope + (".".join(map(str, key)) if isinstance(key, tuple) else str(key))
            value = None if is_flat or _is_external_link(mapping, key) else mapping.get(key)
            if not isinstance(value, Mapping):
                self._places.setdefault(name, []).append((mapping, key))
            elif not any(value == each if is_hdf5 else value is each for each in path):
                self._add(value, name + ("/" if is_hdf5 else "."), path)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def _load(self, name: str) -> Any:
        if name not in self._places:
            raise ValueError(f"source has no entry {name!r}, which its other entries call for")
        (mapping, key), *others = self._places[name]
        if others:
            raise ValueError(f"source has {1 + len(others)} entries whose name is {name!r}")
        if _is_external_link(mapping, key):
            raise ValueError(f"{name!r} links to another file, which rnn_params does not open")
        try:
            if isinstance(mapping, NpzFile) and mapping.allow_pickle and mapping.zip:
                with mapping.zip.open(f"{key}.npy") as member:
                    return np.lib.format.read_array(member, allow_pickle=False)
            return mapping[key]
        except (KeyError, ValueError) as error:  # a dangling link, or a refusal to unpickle
            raise ValueError(f"{name!r} cannot be read: {error}") from None

    def weight(self, name: str) -> Array:
        return as_weight(repr(name), self[name])

    def rank(self, name: str) -> int | None:
        """Returns an entry's rank, or None if it is not an array."""
        try:
            return rank_of(self[name])
        except ValueError:
            # An `.npz` pickles only what is not numbers. Anything else may be a matrix, and then
            # the attempt to read it will say what is wrong.
            return None if isinstance(self._places[name][0][0], NpzFile) else 2

    def matches(self, pattern: str) -> list[re.Match[str]]:
        """Matches the names of arrays only, since hyperparameters may have any names."""
        return [
            match for name in self if (match := re.fullmatch(pattern, name)) and self.rank(name)
        ]

    def under(self, scope: str) -> dict[str, str]:
        """Maps each name relative to `scope`, with dots for slashes, to its full name."""
        inside = (name for name in self if _dotted(name).startswith(_dotted(scope)))
        return {_dotted(name[len(scope) :]): name for name in inside}


def _is_flat(mapping: Mapping) -> bool:
    """Whether to assume that a mapping has no nesting, to avoid reads that may be costly."""
    if isinstance(mapping, NpzFile | shelve.Shelf):
        return True
    library = type(mapping).__module__.partition(".")[0]
    is_tree = isinstance(mapping, dict) or library in ("builtins", "collections", "flax", "h5py")
    return not is_tree and any("weight_ih" in str(key) for key in mapping)


def _is_external_link(mapping: Any, key: Any) -> bool:
    return is_instance(mapping, "h5py", "Group") and is_instance(
        mapping.get(key, getlink=True), "h5py", "ExternalLink"
    )


def _dotted(name: str) -> str:
    return name.replace("/", ".")


def is_named(name: str, prefix: str) -> bool:
    return _dotted(name).removesuffix(".") == _dotted(prefix).removesuffix(".")


def matching(found: Collection[str], prefix: str, roots: Sequence[str] = ()) -> list[str]:
    """Returns the names that equal `prefix`, or else start with it.

    The prefix may leave out one of `roots`.
    """
    for start in prefix, *(root + prefix for root in roots):
        # "rnn1" begins "rnn1_a" but not "rnn10".
        begins = re.compile(re.escape(_dotted(start)) + r"(?!\d)" * start[-1:].isdigit())
        exact = [each for each in found if is_named(each, start)]
        if options := exact or [each for each in found if begins.match(_dotted(each))]:
            return options
    return []


def choose(found: Collection[str], prefix: str, roots: Sequence[str] = ()) -> str:
    options = matching(found, prefix, roots)
    if len(options) == 1:
        return options[0]
    advice = ". For a stack, or two directions, read each and add the lists" * bool(options)
    raise ValueError(f"prefix must be one of {sorted(options or found)}, got {prefix!r}{advice}")


def choose_directions(found: Collection[str], prefix: str, roots: Sequence[str]) -> list[str]:
    """Returns one scope, or two whose names first differ at "forward" and "backward"."""
    options = sorted(matching(found, prefix, roots), reverse=True)
    if len(options) == 2:
        parts = zip(*(_dotted(each).split(".") for each in options), strict=False)
        first, second = next((pair for pair in parts if pair[0] != pair[1]), ("", ""))
        if first.startswith("forward") and second.startswith("backward"):
            return options
    return [choose(found, prefix, roots)]


def refuse_strays(entries: Entries, names: Iterable[str]) -> None:
    if strays := sorted(name for name in names if entries.rank(name) is not None):
        raise ValueError(
            f"{', '.join(map(repr, strays))} cannot be used: a plain cell has no such entry. Run "
            "the cell with po.scan or po.fuse, or leave the entry out if the cell does not read it"
        )
