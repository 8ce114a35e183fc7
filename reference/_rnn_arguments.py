"""Checks a recurrent layer's arguments, and gathers them into a `Stack`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import _checks as checks


class Weights(NamedTuple):
    """One direction of one layer."""

    w_ih: Array
    w_hh: Array
    b_ih: Array | None = None
    b_hh: Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack:
    """A valid call, with its arrays as the caller laid them out."""

    x: Array
    hx: Array | None
    layers: list[list[Weights]]  # by layer, then by direction
    lengths: Array | None
    resets: Array | None
    key: Array | None
    dropout: float = field(metadata={"static": True})  # 0 where it does not act
    batch_first: bool = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})
    precision: lax.Precision = field(metadata={"static": True})

    @property
    def hidden_size(self) -> int:
        return self.layers[0][0].w_hh.shape[1]


def check(
    x: Any,
    hx: Any,
    params: Any,
    has_biases: Any,
    num_layers: Any,
    dropout: Any,
    train: Any,
    bidirectional: Any,
    batch_first: Any,
    lengths: Any,
    resets: Any,
    key: Any,
    precision: Any,
) -> Stack:
    has_biases = checks.as_flag("has_biases", has_biases)
    directions = 2 if checks.as_flag("bidirectional", bidirectional) else 1
    num_layers = checks.as_integer("num_layers", num_layers)
    if num_layers < 1:
        raise ValueError(f"num_layers must be at least 1, got {num_layers}")

    x = checks.as_float_array("x", x)
    if x.ndim not in (2, 3):
        raise ValueError(f"x must have shape (T, B, I), (B, T, I) or (T, I), got {x.shape}")
    batch_first = checks.as_flag("batch_first", batch_first) and x.ndim == 3
    batch = x.shape[:1] if batch_first else x.shape[1:-1]

    layers = _check_params(params, has_biases, num_layers, directions, x.shape[-1])
    if hx is not None:
        hx = checks.as_float_array("hx", hx)
        expected = (num_layers * directions, *batch, layers[0][0].w_hh.shape[1])
        meaning = "(layers * directions, B, H)" if batch else "(layers * directions, H)"
        checks.check_shape("hx", hx, expected, meaning)

    if lengths is not None:
        lengths = checks.as_array("lengths", lengths)
        if lengths.size and not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise TypeError(f"lengths must have an integer dtype, got {lengths.dtype}")
        if batch or lengths.shape != (1,):
            checks.check_shape("lengths", lengths, batch, "(B,)" if batch else "of a scalar")

    if resets is not None:
        if directions == 2:
            raise ValueError("resets must be None with bidirectional=True, got an array")
        resets = checks.as_array("resets", resets)
        if resets.dtype != bool:
            raise TypeError(f"resets must have dtype bool, got {resets.dtype}")
        checks.check_shape("resets", resets, x.shape[:-1], "x.shape[:-1]")

    dropout = checks.as_rate("dropout", dropout)
    if not checks.as_flag("train", train) or num_layers == 1:
        dropout = 0.0
    key = checks.as_key(key, f"dropout={dropout} with train=True") if dropout else None

    dtype = jnp.result_type(*jax.tree.leaves((x, hx, layers)))
    precision = checks.as_precision(precision)
    return Stack(x, hx, layers, lengths, resets, key, dropout, batch_first, dtype, precision)


def _check_params(
    params: Any, has_biases: bool, num_layers: int, directions: int, input_size: int
) -> list[list[Weights]]:
    if not isinstance(params, Sequence):
        raise TypeError(f"params must be a flat list of arrays, got {type(params).__name__}")
    names = Weights._fields[: 4 if has_biases else 2]
    count = num_layers * directions * len(names)
    if len(params) != count:
        raise ValueError(
            f"params must hold {count} arrays ({', '.join(names)} for each of {num_layers} "
            f"layer(s) and {directions} direction(s)), got {len(params)}"
        )
    arrays = [checks.as_float_array(f"params[{i}]", each) for i, each in enumerate(params)]
    if arrays[1].ndim != 2:
        raise ValueError(f"params[1] (w_hh) must have shape (H, H), got {arrays[1].shape}")
    hidden = arrays[1].shape[1]

    def weights(layer: int, direction: int) -> Weights:
        width = directions * hidden if layer else input_size
        shapes = {"w_ih": ((hidden, width), "(H, inputs)"), "w_hh": ((hidden, hidden), "(H, H)")}
        first = (layer * directions + direction) * len(names)
        for i, name in enumerate(names, first):
            label = f"params[{i}] ({name} of layer {layer}{', reverse' * direction})"
            checks.check_shape(label, arrays[i], *shapes.get(name, ((hidden,), "(H,)")))
        return Weights(*arrays[first : first + len(names)])

    return [[weights(layer, d) for d in range(directions)] for layer in range(num_layers)]
