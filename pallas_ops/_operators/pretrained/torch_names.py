"""Reads PyTorch's layers and cells, from a state dict or a list. Their layout is already ours."""

import re
from collections.abc import Sequence

from jax import Array

from pallas_ops.reference import _checks as checks

from . import torch_layers
from .directions import KINDS, Direction, check_stack
from .entries import Entries, choose, refuse_strays
from .torch_layers import PACKED, PLAIN, Layer

ROOTS = ()
_FIELDS = {
    "weight_ih": "w_ih",
    "weight_hh": "w_hh",
    "bias_ih": "b_ih",
    "bias_hh": "b_hh",
    "weight_hr": "w_hr",
}
_REMEDIES = {
    r"^parametrizations": "it is parametrized: call remove_parametrizations first",
    rf"{PACKED}|_(scale|zero_point)$": "it is quantized: use the float model",
    r"_(orig|mask)$": "it comes from pruning or spectral_norm: undo that first",
    r"_[gv]$": "it comes from weight_norm: call remove_weight_norm first",
    r"": "only PyTorch's plain weights and biases can",
}


def find(entries: Entries, prefix: str) -> set[str]:
    return set(torch_layers.layers(entries))


def read(entries: Entries, prefix: str) -> list[Direction]:
    found = torch_layers.layers(entries)
    scope = choose(found, prefix)
    own = _without_settings(entries, torch_layers.without_dropout(entries, found, scope))
    matches = [_parse(name, full) for name, full in own.items()]
    layers = {int(each[2]) for each in matches if each[2]}
    if layers and (cell := next((each[0] for each in matches if not each[2]), None)):
        raise ValueError(f"{own[cell]!r} is a cell's entry, beside entries with layer numbers")
    others = {k: v for k, v in entries.under(scope).items() if v not in found[scope].values()}
    refuse_strays(entries, (v for k, v in others.items() if _is_own(k, scope, not layers)))

    present = {each[1] for each in matches}
    names = ["weight_ih", "weight_hh"]
    names += ["bias_ih", "bias_hh"] * bool(present & {"bias_ih", "bias_hh"})
    names += ["weight_hr"] * ("weight_hr" in present)
    sides = ["", "_reverse"] if any(each[3] for each in matches) else [""]
    directions: list[Direction] = []
    for layer in range(max(layers, default=0) + 1):
        for side in sides:
            suffix = f"_l{layer}{side}" if layers else ""
            keys = {_FIELDS[name]: own.get(name + suffix, scope + name + suffix) for name in names}
            arrays = {field: (repr(key), entries.weight(key)) for field, key in keys.items()}
            directions.append(_direction(arrays, directions[:1], len(sides) if layer else None))
    return directions


def read_list(arrays: Sequence[Array]) -> list[Direction]:
    """Reads arrays in the order of `module.parameters()`."""
    fields = ["w_ih", "w_hh"]
    if len(arrays) > 2 and arrays[2].ndim == 1:
        fields += "b_ih", "b_hh"
    if len(arrays) > len(fields) and arrays[len(fields)].shape[:1] != arrays[0].shape[:1]:
        fields += ("w_hr",)
    if len(arrays) % len(fields):
        raise ValueError(
            f"source must hold {', '.join(fields)} for each direction, got {len(arrays)} arrays"
        )
    directions = [
        _direction({field: (f"source[{i}]", arrays[i]) for i, field in enumerate(fields, first)})
        for first in range(0, len(arrays), len(fields))
    ]
    return check_stack(directions, 1, 2)


def _without_settings(entries: Entries, names: Layer) -> Layer:
    """Drops biases that are None, and hyperparameters that an `.npz` made into small arrays."""
    is_stack = any(re.search(r"_l\d", name) for name in names)

    def is_setting(name: str, full: str) -> bool:
        if PLAIN.fullmatch(name):
            return entries[full] is None
        return is_stack and not re.search(rf"_l\d|{PACKED}", name) and entries.rank(full) in (0, 1)

    return {name: full for name, full in names.items() if not is_setting(name, full)}


def _parse(name: str, full_name: str) -> re.Match[str]:
    if match := PLAIN.fullmatch(name):
        return match
    remedy = next(text for pattern, text in _REMEDIES.items() if re.search(pattern, name))
    raise ValueError(f"{full_name!r} cannot be used: {remedy}")


def _is_own(name: str, scope: str, is_cell: bool) -> bool:
    """Whether another entry in the scope is part of the layer, and not of the model around it."""
    if not is_cell:
        return bool(re.fullmatch(r"(weight|bias)(_[a-z]{1,2})?_l\d+\w*", name))
    return scope.endswith((".", "/")) or name in ("bias", "bias_n")  # Equinox's names


def _direction(
    arrays: dict[str, tuple[str, Array]],
    first: Sequence[Direction] = (),
    sides_below: int | None = None,
) -> Direction:
    """Builds a direction from (label, array) pairs, whose shapes must agree with any `first`."""
    for field, (label, array) in arrays.items():
        if field[0] == "w" and (array.ndim != 2 or not array.shape[0]):
            raise ValueError(f"{label} must be a matrix, got shape {array.shape}")
    values = {field: array for field, (_, array) in arrays.items()}
    direction = Direction(arrays["w_hh"][0], reset_after=True, **values)
    model = first[0] if first else direction
    size, outputs = model.w_hh.shape
    if model.w_hr is None and size not in [gates * outputs for gates in KINDS]:
        raise ValueError(
            f"{model.name} must have shape (H, H), (3H, H) or (4H, H), or have a projection "
            f"beside it, got {size, outputs}"
        )
    if model.w_hr is not None and size % 4:
        raise ValueError(f"{model.name} has a projection, so must have 4H rows, got {size}")
    inputs = sides_below * outputs if sides_below else model.w_ih.shape[1]
    shapes = {
        "w_ih": ((size, inputs), "(gates * H, inputs)"),
        "w_hh": ((size, outputs), "(gates * H, H)"),
        "w_hr": ((outputs, size // 4), "(P, H)"),
    }
    for field, (label, array) in arrays.items():
        checks.check_shape(label, array, *shapes.get(field, ((size,), "(gates * H,)")))
    return direction
