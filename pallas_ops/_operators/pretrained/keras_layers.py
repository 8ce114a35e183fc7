"""Reads live Keras layers, cells and models, and checks their settings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import keras

from .arrays import as_weight
from .directions import Direction, check_stack, refuse_overrides, variant
from .entries import choose
from .keras_weights import check_settings, direction

_CELLS = keras.layers.LSTMCell, keras.layers.GRUCell, keras.layers.SimpleRNNCell
_ACTIVATIONS = [
    (getattr(library, name), name)
    for library in (keras.activations, keras.ops, jax.nn)
    for name in ("tanh", "relu", "sigmoid")
]


def read(source: Any, prefix: str) -> list[Direction]:
    found = dict(_recurrent_layers(source, ""))
    if not found:
        raise TypeError(
            "source must be Keras's LSTM, GRU, SimpleRNN or Bidirectional, one of their cells, or "
            f"a model that holds one, got {_label(source)}"
        )
    layer = found[choose(found, prefix)]
    is_pair = isinstance(layer, keras.layers.Bidirectional)
    cells = _both_cells(layer) if is_pair else _cells(layer)
    directions = [_read_cell(cell, _label(owner)) for owner, cell in cells]
    check_stack(directions, 1 + is_pair)
    if len(activations := {_name_of(cell.activation) for _, cell in cells}) > 1:
        raise variant(_label(layer), f"a mix of the activations {sorted(activations)}")
    return directions


def _recurrent_layers(layer: Any, scope: str) -> Iterator[tuple[str, Any]]:
    if isinstance(layer, keras.layers.Bidirectional) or hasattr(layer, "state_size"):
        yield scope or layer.name, layer
        return
    for each in layer._flatten_layers(include_self=False, recursive=False):  # as `Model.layers`
        yield from _recurrent_layers(each, f"{scope}/{each.name}".removeprefix("/"))


def _label(layer: Any) -> str:
    return f"{type(layer).__name__} {getattr(layer, 'name', '')!r}"


def _both_cells(layer: Any) -> list[tuple[Any, Any]]:
    refuse_overrides(_label(layer), layer, "keras", "call", "__call__")
    check_settings(_label(layer), {"merge_mode": layer.merge_mode})
    cells = _cells(layer.forward_layer) + _cells(layer.backward_layer)
    apart = "pass its forward_layer and backward_layer one at a time"
    if layer.forward_layer.go_backwards:
        raise ValueError(f"{_label(layer)} has go_backwards=True in its first half: {apart}")
    if len(cells) > 2:
        raise ValueError(f"{_label(layer)} has stacked cells, whose directions never meet: {apart}")
    return cells


def _cells(layer: Any, owner: Any = None) -> list[tuple[Any, Any]]:
    """Returns (owner, cell) pairs from the input up. The owner is the layer that errors name."""
    owner = layer if owner is None else owner
    refuse_overrides(_label(owner), layer, "keras", "call", "__call__", "inner_loop")
    if isinstance(layer, keras.layers.RNN):
        return _cells(layer.cell, layer)
    if isinstance(layer, keras.layers.StackedRNNCells):
        return [found for cell in layer.cells for found in _cells(cell)]
    if not isinstance(layer, _CELLS):
        raise variant(_label(owner), f"the cell {type(layer).__name__}")
    gates = "_compute_carry_and_output", "_compute_carry_and_output_fused"  # where peepholes go
    refuse_overrides(_label(owner), layer, "keras", *gates)
    return [(owner, layer)]


def _read_cell(cell: Any, name: str) -> Direction:
    functions = [each for each in ("activation", "recurrent_activation") if hasattr(cell, each)]
    check_settings(name, {each: _name_of(getattr(cell, each)) for each in functions})
    if not hasattr(cell, "kernel"):
        raise ValueError(f"{name} has no weights yet: build it or call it first")
    weights = [cell.kernel, cell.recurrent_kernel, *[cell.bias] * cell.use_bias]
    found = direction(name, *(as_weight(f"a weight of {name}", each) for each in weights))
    return replace(found, reset_after=getattr(cell, "reset_after", None))


def _name_of(activation: Any) -> str:
    """Names an activation.

    An unknown one gets its module too, so it cannot pass for a known one.
    """
    known = (name for function, name in _ACTIVATIONS if function is activation)
    name = getattr(activation, "__name__", type(activation).__name__)
    return next(known, f"{getattr(activation, '__module__', '')}.{name}")
