"""Finds a recurrent layer among the entries of a mapping with PyTorch's names."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..reference import _checks as checks

_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_RELATED = re.compile(r"(.*?)((?:weight|bias)_(?:ih|hh|hr)(?![a-z]).*)")
_KNOWN = re.compile(r"(weight|bias)_(?:ih|hh)(?:_l(\d+)(_reverse)?)?")


def read(source: Mapping, prefix: str) -> list[Array]:
    source = _flattened(source) if isinstance(source, dict) else source
    groups: dict[str, list[str]] = {}
    for key in source:
        if match := _RELATED.fullmatch(str(key)):
            groups.setdefault(match[1], []).append(match[2])
    prefix = _choose(list(groups), prefix)
    # Equinox has these names for a cell's biases, and leaving them out would go unnoticed.
    strays = [
        name
        for name in ("bias", "bias_n")
        if "weight_ih" in groups[prefix] and prefix + name in source
    ]
    matches = [_parse(prefix, name) for name in groups[prefix] + strays]

    layers = {int(each[2]) for each in matches if each[2]}
    if layers and (cell := next((each[0] for each in matches if not each[2]), None)):
        raise ValueError(f"{prefix + cell!r} is a cell's entry, beside entries with layer numbers")
    directions = ["", "_reverse"] if any(each[3] for each in matches) else [""]
    names = _NAMES if any(each[1] == "bias" for each in matches) else _NAMES[:2]
    params: list[Array] = []
    for layer in range(max(layers, default=0) + 1):
        for direction in directions:
            keys = [prefix + name + (f"_l{layer}{direction}" if layers else "") for name in names]
            arrays = [_entry(source, key) for key in keys]
            params += arrays
            _check_shapes(keys, arrays, params[:2], len(directions) if layer else None)
    return params


def _flattened(source: Mapping) -> dict[str, Any]:
    """A training checkpoint keeps the state dict inside another."""
    entries: dict[str, Any] = {}
    for key, value in source.items():
        if isinstance(value, Mapping):
            entries |= {f"{key}.{name}": each for name, each in _flattened(value).items()}
        else:
            entries[str(key)] = value
    return entries


def _choose(found: list[str], prefix: str) -> str:
    exact = [each for each in found if each in (prefix, f"{prefix}.")]
    options = exact or [each for each in found if each.startswith(prefix)]
    if len(options) == 1:
        return options[0]
    if not found:
        raise ValueError("source must have entries such as 'weight_ih_l0' or 'weight_ih', got none")
    raise ValueError(f"prefix must be one of {sorted(options or found)}, got {prefix!r}")


def _parse(prefix: str, name: str) -> re.Match[str]:
    if match := _KNOWN.fullmatch(name):
        return match
    reason = "LSTM projections are not supported" if "_hr" in name else (
        "only PyTorch's plain weights and biases are, so undo pruning or normalisation first"
    )  # fmt: skip
    raise ValueError(f"{prefix + name!r} cannot be used: {reason}")


def _entry(source: Mapping, key: str) -> Array:
    if key not in source:
        raise ValueError(f"source has no entry {key!r}, which its other entries call for")
    try:
        value = source[key]
    except ValueError as error:  # such as NumPy's refusal to unpickle
        raise ValueError(f"{key!r} cannot be read: {error}") from None
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        is_bfloat16 = str(tensor.dtype) == "torch.bfloat16"  # which `numpy()` refuses
        value = tensor.float().numpy().astype(jnp.bfloat16) if is_bfloat16 else tensor.numpy()
    if isinstance(value, np.ndarray):
        if value.dtype == np.dtype("V2"):
            raise TypeError(
                f"{key!r} lost its dtype when saved: if it is bfloat16, .view() it as that"
            )
        value = value.astype(value.dtype.newbyteorder("="))  # a copy, safe from later training
    return checks.as_float_array(repr(key), value)


def _check_shapes(
    keys: list[str], arrays: list[Array], first: list[Array], directions_below: int | None
) -> None:
    """Against the first layer's weights."""
    for key, array in zip(keys[:2], arrays, strict=False):
        if array.ndim != 2:
            raise ValueError(f"{key!r} must be a matrix, got shape {array.shape}")
    size, hidden = first[1].shape
    if size not in (hidden, 3 * hidden, 4 * hidden):
        raise ValueError(
            f"{keys[1]!r} must have shape (H, H), (3H, H) or (4H, H), got {size, hidden}"
        )
    inputs = directions_below * hidden if directions_below else first[0].shape[1]
    shapes = [(size, inputs), (size, hidden), (size,), (size,)]
    meanings = ["(gates * H, inputs)", "(gates * H, H)", "(gates * H,)", "(gates * H,)"]
    for key, array, shape, meaning in zip(keys, arrays, shapes, meanings, strict=False):
        checks.check_shape(repr(key), array, shape, meaning)
