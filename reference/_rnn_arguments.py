"""Checks a recurrent layer's arguments, and gathers them into a `Stack`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import _checks as checks
from ._cells import Cell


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
    hx: list[Array] | None  # h, and an LSTM's c
    layers: list[list[Weights]]  # by layer, then by direction
    lengths: Array | None
    resets: Array | None
    key: Array | None
    cell: Cell = field(metadata={"static": True})
    dropout: float = field(metadata={"static": True})  # 0 where it does not act
    batch_first: bool = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})
    precision: lax.Precision = field(metadata={"static": True})

    @property
    def hidden_size(self) -> int:
        return self.layers[0][0].w_hh.shape[1]

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        """Of the state from step to step."""
        if not self.cell.has_c:
            return (self.dtype,)
        widest = max(self.dtype.itemsize, self.hx[1].dtype.itemsize if self.hx else 0)
        return self.dtype, np.dtype("float64" if widest > 4 else "float32")


def check(
    cell: Cell,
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

    layers = _check_params(params, cell.gates, has_biases, num_layers, directions, x.shape[-1])
    if hx is not None:
        expected = (num_layers * directions, *batch, layers[0][0].w_hh.shape[1])
        hx = _check_state(cell, hx, expected)

    lengths = check_lengths(lengths, batch)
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

    dtype = jnp.result_type(*jax.tree.leaves((x, hx and hx[0], layers)))
    precision = checks.as_precision(precision)
    return Stack(x, hx, layers, lengths, resets, key, cell, dropout, batch_first, dtype, precision)


def check_lengths(lengths: Any, batch: tuple[int, ...]) -> Array | None:
    if lengths is None:
        return None
    lengths = checks.as_array("lengths", lengths)
    if lengths.size and not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lengths must have an integer dtype, got {lengths.dtype}")
    if batch or lengths.shape != (1,):
        checks.check_shape("lengths", lengths, batch, "(B,)" if batch else "of a scalar")
    return lengths


def _check_state(cell: Cell, hx: Any, shape: tuple[int, ...]) -> list[Array]:
    if cell.has_c and not (isinstance(hx, Sequence) and len(hx) == 2):
        raise TypeError(f"hx must be None or a pair (h_0, c_0), got {type(hx).__name__}")
    named = zip(("hx[0] (h_0)", "hx[1] (c_0)"), hx, strict=True) if cell.has_c else [("hx", hx)]
    arrays = {name: checks.as_float_array(name, value) for name, value in named}
    for name, array in arrays.items():
        checks.check_shape(
            name, array, shape, f"(layers * directions, {'B, ' * (len(shape) - 2)}H)"
        )
    return list(arrays.values())


def _check_params(
    params: Any, gates: int, has_biases: bool, num_layers: int, directions: int, input_size: int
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
    rows = f"{gates} * H" if gates > 1 else "H"
    if arrays[1].ndim != 2 or arrays[1].shape[0] != gates * arrays[1].shape[1]:
        raise ValueError(f"params[1] (w_hh) must have shape ({rows}, H), got {arrays[1].shape}")
    size, hidden = arrays[1].shape

    def weights(layer: int, direction: int) -> Weights:
        width = directions * hidden if layer else input_size
        shapes = {
            "w_ih": ((size, width), f"({rows}, inputs)"),
            "w_hh": ((size, hidden), f"({rows}, H)"),
        }
        first = (layer * directions + direction) * len(names)
        for i, name in enumerate(names, first):
            label = f"params[{i}] ({name} of layer {layer}{', reverse' * direction})"
            checks.check_shape(label, arrays[i], *shapes.get(name, ((size,), f"({rows},)")))
        return Weights(*arrays[first : first + len(names)])

    return [[weights(layer, d) for d in range(directions)] for layer in range(num_layers)]
