"""Sorts the entries of a PyTorch state dict into layers, with weight dropout undone."""

import re

import numpy as np

from .arrays import unwrapped
from .entries import SCOPE, Entries

PLAIN = re.compile(r"(weight_(?:ih|hh|hr)|bias_(?:ih|hh))(?:_l(0|[1-9]\d*)(_reverse)?)?")
PACKED = r"^_packed_|^_all_weight"  # A quantized layer keeps these in objects that are not arrays.
# A scope, then a weight or what a tool has put in its place.
_RELATED = re.compile(
    r"(.*?)((?:parametrizations[./]|_packed_)?(?:weight|bias)_(?:ih|hh|hr)(?![a-z]).*"
    r"|_all_weight_values[./].*)"
)
_RAW_SCOPE = re.compile(SCOPE + r"_?raw(?:_[a-z]+)?[_./]")

type Layer = dict[str, str]  # from an entry's name within the layer to its full name


def layers(entries: Entries) -> dict[str, Layer]:
    """Returns the layers by scope. A wrapper's entries count as those of the layer inside it."""
    found = _by_scope(entries)
    wrappers = [scope for scope, names in found.items() if _has_only_stand_ins(names)]
    holders = [scope for scope in found if scope not in wrappers]
    for wrapper in wrappers:
        module = wrapper[: max(wrapper.rfind("."), wrapper.rfind("/")) + 1]
        inside = [module] if module in holders else [it for it in holders if it.startswith(module)]
        for scope in inside:
            lent = {
                name: full
                for name, full in found.get(wrapper, {}).items()
                if not PLAIN.fullmatch(name) and (is_raw(name) or _stem(name) in found[scope])
            }
            found[scope] |= lent
        if any(set(found[wrapper].values()) & set(found[scope].values()) for scope in inside):
            del found[wrapper]
    return {scope: names for scope, names in found.items() if _is_layer(entries, names)}


def without_dropout(entries: Entries, found: dict[str, Layer], scope: str) -> Layer:
    """Returns a layer's entries, with each `name_raw` in place of `name`.

    Weight dropout trains `name_raw`, and leaves the last step's dropped copy in `name`.
    """
    names = found[scope]
    if not any(map(is_raw, names)):
        # A model may hold the same module twice, once by itself and once in its wrapper.
        names = next((it for it in found.values() if _wraps(entries, it, names)), names)
    raw = {name.removesuffix("_raw"): full for name, full in names.items() if is_raw(name)}
    for full in raw.values():
        if len(owners := [each for each in found if full in found[each].values()]) > 1:
            raise ValueError(
                f"{full!r} is the weight before dropout of one of {sorted(owners)}: move it there"
            )
    return {name: full for name, full in names.items() if not is_raw(name)} | raw


def is_raw(name: str) -> bool:
    return name == f"{_stem(name)}_raw"


def _by_scope(entries: Entries) -> dict[str, Layer]:
    found: dict[str, Layer] = {}
    for match in filter(None, map(_RELATED.fullmatch, entries)):
        full, scope, name = match[0], match[1], match[2]
        if PLAIN.fullmatch(name) or re.search(PACKED, name) or entries.rank(full) is not None:
            found.setdefault(scope, {})[name] = full
    for scope, names in list(found.items()):
        is_whole = {"weight_ih", "weight_hh"} <= {name[: len("weight_ih")] for name in names}
        if not is_whole and (outer := _RAW_SCOPE.fullmatch(scope)):
            renamed = {f"{name}_raw": full for name, full in found.pop(scope).items()}
            found.setdefault(outer[1], {}).update(renamed)
    return found


def _stem(name: str) -> str:
    match = PLAIN.search(name)
    return match[0] if match else ""


def _has_only_stand_ins(names: Layer) -> bool:
    return all(f"{name}_raw" in names for name in names if PLAIN.fullmatch(name))


def _is_layer(entries: Entries, names: Layer) -> bool:
    """Whether the entries include real weights, and not just hyperparameters with such names."""
    return any(
        re.search(PACKED, name)
        or (entries.rank(full) or 0) >= (1 if re.fullmatch(r"weight_..(_l\d+)?", name) else 2)
        for name, full in names.items()
    )


def _wraps(entries: Entries, wrapped: Layer, bare: Layer) -> bool:
    def read(layer: Layer, name: str) -> np.ndarray:
        return unwrapped(repr(layer[name]), entries[layer[name]])

    return (
        any(map(is_raw, wrapped))
        and bare.keys() == {name for name in wrapped if not is_raw(name)}
        and all(np.array_equal(read(wrapped, name), read(bare, name)) for name in bare)
    )
