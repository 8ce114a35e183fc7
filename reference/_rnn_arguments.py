"""Checks a recurrent layer's arguments, and gathers them into a `Stack`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import _checks as checks
from ._cells import LSTM, PROJECTED_LSTM, Cell
from ._precision import Precision, as_asked


class Weights(NamedTuple):
    """The weights of one direction of one layer."""

    w_ih: Array
    w_hh: Array
    b_ih: Array | None = None
    b_hh: Array | None = None
    w_hr: Array | None = None  # an LSTM's projection

    def state_sizes(self, cell: Cell) -> tuple[int, ...]:
        """Returns the sizes of h and of an LSTM's c, which differ under a projection."""
        return (self.w_hh.shape[1], self.w_hh.shape[0] // cell.gates)[: 1 + cell.has_c]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stack:
    """A valid call, with its arrays as the caller laid them out."""

    x: Array
    hx: list[Array] | None  # h, and an LSTM's c
    layers: list[list[Weights]]  # by layer, then by direction
    lengths: Array | None
    resets: Array | None
    mask: Array | None
    key: Array | None
    cell: Cell = field(metadata={"static": True})
    dropout: float = field(metadata={"static": True})  # 0 where it does not act
    batch_first: bool = field(metadata={"static": True})
    reverse: bool = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})
    precision: Precision = field(metadata={"static": True})

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return self.layers[0][0].state_sizes(self.cell)

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        """The dtypes in which the state is carried from step to step."""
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
    mask: Any,
    reverse: Any,
) -> Stack:
    has_biases = checks.as_flag("has_biases", has_biases)
    directions = 2 if checks.as_flag("bidirectional", bidirectional) else 1
    num_layers = checks.as_integer("num_layers", num_layers)
    if num_layers < 1:
        raise ValueError(f"num_layers must be at least 1, got {num_layers}")
    reverse = checks.as_flag("reverse", reverse)
    if reverse and directions == 2:
        raise ValueError("reverse must be False with bidirectional=True, which runs both ways")

    x = checks.as_float_array("x", x)
    if x.ndim not in (2, 3):
        raise ValueError(f"x must have shape (T, B, I), (B, T, I) or (T, I), got {x.shape}")
    batch_first = checks.as_flag("batch_first", batch_first) and x.ndim == 3
    batch = x.shape[:1] if batch_first else x.shape[1:-1]

    layers = _check_params(params, cell, has_biases, num_layers, directions, x.shape[-1])
    if layers[0][0].w_hr is not None:
        cell = PROJECTED_LSTM
    if hx is not None:
        leading = num_layers * directions, *batch
        hx = _check_state(cell, hx, leading, layers[0][0].state_sizes(cell))

    lengths = check_lengths(lengths, batch)
    if resets is not None and directions == 2:
        raise ValueError("resets must be None with bidirectional=True, got an array")
    resets, mask = _check_flags("resets", resets, x), _check_flags("mask", mask, x)

    dropout = checks.as_rate("dropout", dropout)
    if not checks.as_flag("train", train) or num_layers == 1:
        dropout = 0.0
    key = checks.as_key(key, f"dropout={dropout} with train=True") if dropout else None

    dtype = jnp.result_type(*jax.tree.leaves((x, hx and hx[0], layers)))
    precision = as_asked(precision, dtype)
    arrays = x, hx, layers, lengths, resets, mask, key
    return Stack(*arrays, cell, dropout, batch_first, reverse, dtype, precision)


def check_lengths(lengths: Any, batch: tuple[int, ...]) -> Array | None:
    if lengths is None:
        return None
    lengths = checks.as_array("lengths", lengths)
    if lengths.size and not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lengths must have an integer dtype, got {lengths.dtype}")
    if batch or lengths.shape != (1,):
        checks.check_shape("lengths", lengths, batch, "(B,)" if batch else "of a scalar")
    return lengths


def _check_flags(name: str, flags: Any, x: Array) -> Array | None:
    if flags is None:
        return None
    flags = checks.as_array(name, flags)
    if flags.dtype != bool:
        raise TypeError(f"{name} must have dtype bool, got {flags.dtype}")
    checks.check_shape(name, flags, x.shape[:-1], "x.shape[:-1]")
    return flags


def _check_state(
    cell: Cell, hx: Any, leading: tuple[int, ...], sizes: tuple[int, ...]
) -> list[Array]:
    if cell.has_c and not (isinstance(hx, Sequence) and len(hx) == 2):
        raise TypeError(f"hx must be None or a pair (h_0, c_0), got {type(hx).__name__}")
    named = zip(("hx[0] (h_0)", "hx[1] (c_0)"), hx, strict=True) if cell.has_c else [("hx", hx)]
    arrays = {name: checks.as_float_array(name, value) for name, value in named}
    for (name, array), size in zip(arrays.items(), sizes, strict=True):
        features = "H" if size == sizes[-1] else "P"
        meaning = f"(layers * directions, {'B, ' * (len(leading) - 1)}{features})"
        checks.check_shape(name, array, (*leading, size), meaning)
    return list(arrays.values())


def _check_params(
    params: Any, cell: Cell, has_biases: bool, num_layers: int, directions: int, input_size: int
) -> list[list[Weights]]:
    if not isinstance(params, Sequence):
        raise TypeError(f"params must be a flat list of arrays, got {type(params).__name__}")
    names, parts = Weights._fields[: 4 if has_biases else 2], num_layers * directions
    if cell is LSTM and len(params) == parts * (len(names) + 1):
        names += ("w_hr",)
    if len(params) != parts * len(names):
        projected = f", or {parts * (len(names) + 1)} with w_hr" if cell is LSTM else ""
        raise ValueError(
            f"params must hold {parts * len(names)} arrays ({', '.join(names)} for each of "
            f"{num_layers} layer(s) and {directions} direction(s)){projected}, got {len(params)}"
        )
    arrays = [checks.as_float_array(f"params[{i}]", each) for i, each in enumerate(params)]
    rows = f"{cell.gates} * H" if cell.gates > 1 else "H"
    if "w_hr" in names:
        last, columns = len(names) - 1, "P"
        if arrays[last].ndim != 2:
            raise ValueError(
                f"params[{last}] must be w_hr, of shape (P, H), since each direction has "
                f"{len(names)} arrays with has_biases={has_biases}, got {arrays[last].shape}"
            )
        outputs, hidden = arrays[last].shape
    elif arrays[1].ndim != 2 or arrays[1].shape[0] != cell.gates * arrays[1].shape[1]:
        raise ValueError(f"params[1] (w_hh) must have shape ({rows}, H), got {arrays[1].shape}")
    else:
        outputs, hidden, columns = arrays[1].shape[1], arrays[1].shape[1], "H"
    size = cell.gates * hidden

    def weights(layer: int, direction: int) -> Weights:
        width = directions * outputs if layer else input_size
        shapes = {
            "w_ih": ((size, width), f"({rows}, inputs)"),
            "w_hh": ((size, outputs), f"({rows}, {columns})"),
            "w_hr": ((outputs, hidden), "(P, H)"),
        }
        first = (layer * directions + direction) * len(names)
        for i, name in enumerate(names, first):
            label = f"params[{i}] ({name} of layer {layer}{', reverse' * direction})"
            checks.check_shape(label, arrays[i], *shapes.get(name, ((size,), f"({rows},)")))
        return Weights(**dict(zip(names, arrays[first:], strict=False)))

    return [[weights(layer, d) for d in range(directions)] for layer in range(num_layers)]
