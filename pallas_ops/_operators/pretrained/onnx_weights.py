"""Reads the weights and attributes of ONNX's LSTM, GRU and RNN, from a mapping, list or node."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_ops.reference import _checks as checks

from .arrays import unwrapped
from .directions import KINDS, Direction, variant
from .entries import SCOPE, Entries, choose, refuse_strays

ROOTS = ()
WEIGHTS = "W", "R", "B", "P"
_ATTRIBUTES = (
    *("activations", "clip", "direction"),
    *("hidden_size", "input_forget", "linear_before_reset"),
)
# By the number of gates: our order and ONNX's, and the activations that a direction may have.
_ORDERS = {1: ("h", "h"), 3: ("rzn", "zrn"), 4: ("ifgo", "iofg")}
_ACTIVATIONS = {1: [["tanh"], ["relu"]], 3: [["sigmoid", "tanh"]], 4: [["sigmoid", "tanh", "tanh"]]}


def find(entries: Entries, prefix: str) -> set[str]:
    return {match[1] for match in entries.matches(SCOPE + "R") if match[1] + "W" in entries}


def read(entries: Entries, prefix: str) -> list[Direction]:
    scope = choose(find(entries, prefix), prefix)
    own = entries.under(scope)
    refuse_strays(entries, (own[name] for name in ("b", "bias", "Wb", "Rb", "p") if name in own))
    given = {name: entries[own[name]] for name in (*WEIGHTS, *_ATTRIBUTES) if name in own}
    given = {name: value for name, value in given.items() if value is not None}
    weights = {name: entries.weight(own[name]) for name in WEIGHTS if name in given}
    attributes = {name: unwrapped(name, given[name]) for name in _ATTRIBUTES if name in given}
    return directions(repr(scope) if scope else "source", weights, attributes)


def read_list(arrays: Sequence[Array]) -> list[Direction]:
    if not 2 <= len(arrays) <= len(WEIGHTS):
        raise ValueError(f"source must hold W, R and perhaps B and P, got {len(arrays)} arrays")
    return directions("source", dict(zip(WEIGHTS, arrays, strict=False)), {})


def directions(
    name: str, weights: Mapping[str, Array], attributes: Mapping[str, Any]
) -> list[Direction]:
    sides, gates, hidden = _check_shapes(name, weights)
    settings = {key: _plain(attributes[key]) for key in _ATTRIBUTES if key in attributes}
    _check_attributes(name, settings, sides, gates, hidden)
    if "P" in weights and weights["P"].any():
        raise variant(name, "peepholes (P)")
    if gates == 3 and "linear_before_reset" not in settings:
        raise ValueError(
            f"{name} is an ONNX GRU, whose weights do not show its kind: pass a mapping that also "
            "has the node's 'linear_before_reset', which is 0 where the node does not set it"
        )

    def direction(side: int) -> Direction:
        b_ih, b_hh = jnp.split(weights["B"][side], 2) if "B" in weights else (None, None)
        arrays = weights["W"][side], weights["R"][side], b_ih, b_hh
        found = Direction(name, *arrays, reset_after=bool(settings.get("linear_before_reset")))
        return found.with_gates(*_ORDERS[gates])

    return list(map(direction, range(sides)))


def _plain(attribute: Any) -> Any:
    """Converts to Python's numbers and strings, from ONNX's bytes or an `.npz`'s arrays."""
    array = np.asarray(attribute)
    is_text = array.dtype.kind in "SO"
    return (array.astype(bytes).astype(str) if is_text else array).tolist()


def _check_shapes(name: str, weights: Mapping[str, Array]) -> tuple[int, int, int]:
    """Returns the number of directions, the number of gates, and H."""
    if missing := [each for each in ("W", "R") if each not in weights]:
        raise ValueError(f"{name} has no {missing[0]}")
    shape = weights["R"].shape
    if len(shape) != 3 or 0 in shape or shape[0] > 2 or shape[1] / shape[2] not in KINDS:
        raise ValueError(
            f"R of {name} must have shape (directions, gates * H, H), with 1 or 2 directions and "
            f"1, 3 or 4 gates, got {shape}"
        )
    sides, size, hidden = shape
    expected = {
        "W": ((sides, size, *weights["W"].shape[-1:]), "(directions, gates * H, inputs)"),
        "B": ((sides, 2 * size), "(directions, 2 * gates * H)"),
    }
    for key in sorted(expected.keys() & weights.keys()):
        checks.check_shape(f"{key} of {name}", weights[key], *expected[key])
    return sides, size // hidden, hidden


def _check_attributes(
    name: str, settings: Mapping[str, Any], sides: int, gates: int, hidden: int
) -> None:
    if settings.get("hidden_size", hidden) != hidden:
        raise ValueError(f"{name} has hidden_size={settings['hidden_size']}, but R has H={hidden}")
    allowed = ["bidirectional"] if sides == 2 else ["forward", "reverse"]
    if settings.get("direction", allowed[0]) not in allowed:
        raise ValueError(
            f"{name} has direction={settings['direction']!r}, but R has {sides} direction(s), so "
            f"it must be one of {allowed}"
        )
    if settings.get("clip", np.inf) < np.finfo(np.float32).max:
        raise variant(name, f"clip={settings['clip']}")
    if settings.get("input_forget"):
        raise variant(name, f"input_forget={settings['input_forget']}")
    if given := settings.get("activations"):
        # An RNN's default lists two, even for one direction.
        used = [each.lower() for each in np.ravel(given)][: sides * len(_ACTIVATIONS[gates][0])]
        if used not in [each * sides for each in _ACTIVATIONS[gates]]:
            raise variant(name, f"activations={given}")
