"""Reads Keras's weights without their layer, from a list or the entries of an HDF5 file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from jax import Array

from .arrays import is_instance
from .directions import KINDS, Direction, check_stack, from_kernels, variant
from .entries import SCOPE, Entries, choose_directions, refuse_strays

ROOTS = "layers/", "model_weights/"
# `save_weights` numbers a cell's weights. The older format names them, as a variable's path does.
_NUMBERED, _NAMED = ("vars.0", "vars.1", "vars.2"), ("kernel", "recurrent_kernel", "bias")
_RECURRENT_KERNELS = SCOPE + r"recurrent_kernel(?::0)?", r"((?:.*[./_])?cell(?:_\d+)?[./])vars[./]1"
_CLASSES = "LSTM", "GRU", "SimpleRNN"


def direction(name: str, kernel: Array, recurrent: Array, bias: Array | None = None) -> Direction:
    found = from_kernels(name, kernel, recurrent)
    if bias is not None and found.gates > 1 and bias.shape == (2 * len(found.w_hh),):
        kind = KINDS[found.gates]
        raise ValueError(
            f"{name} has a bias of shape {bias.shape}, twice its kernels' width, as CuDNN{kind} "
            "does. That format lays out its kernels differently. Keras 2 converts it when it loads "
            f"the .h5 file into a model with {'GRU(reset_after=True)' if kind == 'GRU' else kind} "
            "in its place"
        )
    if found.gates != 3:
        return from_kernels(name, kernel, recurrent, b_ih=bias)
    if bias is not None:
        # Only a GRU that resets after its product has a second row of biases.
        reset_after = bias.ndim == 2 and len(bias) == 2
        b_ih, b_hh = bias if reset_after else (bias, None)
        found = from_kernels(name, kernel, recurrent, b_ih=b_ih, b_hh=b_hh, reset_after=reset_after)
    return found.with_gates("rzn", "zrn")


def check_settings(name: str, settings: Mapping[str, Any]) -> None:
    """Raises if the config of a layer or a cell has a setting that we do not compute."""
    is_gated = "recurrent_activation" in settings
    allowed: dict[str, Sequence[str | None]] = {
        "activation": ["tanh"] if is_gated else ["tanh", "relu"],
        "recurrent_activation": ["sigmoid"],
    }
    for setting, values in allowed.items():
        if settings.get(setting, values[0]) not in values:
            raise variant(name, f"{setting}={settings[setting]!r}")
    if settings.get("merge_mode") not in ("concat", None):
        raise ValueError(
            f"{name} has merge_mode={settings['merge_mode']!r}, and the layers only concatenate. "
            'Pass its weights as a list with framework="keras" and merge the halves of the output, '
            "or run it with po.scan or po.fuse"
        )


def read_list(arrays: Sequence[Array]) -> list[Direction]:
    """Reads the result of `get_weights()`, whose layers and directions are in our order."""
    size = 3 if _has_biases(arrays) else 2
    if size == 3 and len(arrays) > 3 and arrays[3].ndim == 1:
        raise variant("source", "vectors after its bias, such as peepholes or a layer norm's")
    if len(arrays) % size or len(arrays) < 2:
        raise ValueError(
            "source must hold kernel, recurrent_kernel and, in all or none, bias for each "
            f"direction, got shapes {[each.shape for each in arrays]}"
        )
    directions = [
        direction(f"source[{first}:{first + size}]", *arrays[first : first + size])
        for first in range(0, len(arrays), size)
    ]
    return check_stack(directions, 1, 2)


def _has_biases(arrays: Sequence[Array]) -> bool:
    """Whether the list includes biases.

    A GRU's two rows of biases look like a kernel for two inputs, so the list's length decides.
    """
    if len(arrays) < 3:
        return False
    recurrent, third = arrays[1:3]
    is_gru = recurrent.ndim == 2 and recurrent.shape[1] == 3 * len(recurrent)
    return third.ndim == 1 or (is_gru and third.shape[:1] == (2,) and len(arrays) % 3 == 0)


def find(entries: Entries, prefix: str) -> set[str]:
    return {match[1] for pattern in _RECURRENT_KERNELS for match in entries.matches(pattern)}


def read(entries: Entries, prefix: str) -> list[Direction]:
    scopes = choose_directions(find(entries, prefix), prefix, ROOTS)
    return check_stack([_read_cell(entries, scope) for scope in scopes], len(scopes))


def _read_cell(entries: Entries, scope: str) -> Direction:
    own = {name.removesuffix(":0"): full for name, full in entries.under(scope).items()}
    names = _NAMED if _NAMED[1] in own else _NUMBERED
    refuse_strays(entries, (full for name, full in own.items() if name not in names))
    keys = [own.get(name, scope + name) for name in names[: 2 + (names[2] in own)]]
    found = direction(repr(scope) if scope else "source", *map(entries.weight, keys))
    for kind, settings in _saved_configs(entries[keys[1]]):
        name = f"layer {settings.get('name')!r}"
        if "units" in settings and kind.removesuffix("Cell") not in _CLASSES:
            raise variant(name, f"the class {kind}")
        check_settings(name, settings)
        found = replace(found, reset_after=settings.get("reset_after", found.reset_after))
    return found


def _saved_configs(weight: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the class and settings of each layer around a weight, if a whole model was saved."""
    if not is_instance(weight, "h5py", "Dataset") or "model_config" not in weight.file.attrs:
        return
    path = weight.name.split("/")
    # Some releases add the direction to a wrapped layer's name in the path alone.
    path += [part.removeprefix("forward_").removeprefix("backward_") for part in path]
    yield from _configs(json.loads(weight.file.attrs["model_config"]), path)


def _configs(tree: Any, path: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(tree, dict):
        settings = tree.get("config")
        if "class_name" in tree and isinstance(settings, dict) and "layers" not in settings:
            if settings.get("name") not in path:
                return
            yield tree["class_name"], settings
        tree = list(tree.values())
    for branch in tree if isinstance(tree, list) else []:
        yield from _configs(branch, path)
