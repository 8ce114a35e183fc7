"""Reads the cells of Flax NNX, alone or in `nnx.RNN` and `nnx.Bidirectional`."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from . import flax_params
from .directions import Direction, check_stack, refuse_overrides, variant

_CELLS = nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell, nnx.SimpleCell
_SIDES = ["dense_i", "ii", "if_", "ig", "io"], ["dense_h", "hi", "hf", "hg", "ho"]


def read(module: Any) -> list[Direction]:
    if not isinstance(module, nnx.Bidirectional):
        return [_read_cell(_cell_of(module))]
    refuse_overrides("the module", module, "flax", "__call__")
    if (
        module.merge_fn
        is not inspect.signature(nnx.Bidirectional.__init__).parameters["merge_fn"].default
    ):
        raise ValueError(
            f"the module has merge_fn={module.merge_fn}, and the layers only concatenate. Read its "
            "forward_rnn and backward_rnn one at a time, or run it with po.scan or po.fuse"
        )
    cells = _cell_of(module.forward_rnn), _cell_of(module.backward_rnn)
    directions = list(map(_read_cell, cells))
    check_stack(directions, 2)
    if cells[0].activation_fn is not cells[1].activation_fn:
        raise variant("the module", "another activation_fn in each direction")
    return directions


def _cell_of(module: Any) -> Any:
    refuse_overrides("the module", module, "flax", "__call__")
    if isinstance(module, nnx.RNN):
        return _cell_of(module.cell)
    if not isinstance(module, _CELLS):
        raise variant("the module", f"the cell {type(module).__name__}")
    return module


def _read_cell(cell: Any) -> Direction:
    is_gated = hasattr(cell, "gate_fn")
    expected: dict[str, list[Any]] = {
        "activation_fn": [jnp.tanh] if is_gated else [jnp.tanh, jax.nn.relu],
        "gate_fn": [jax.nn.sigmoid],
        "residual": [False],
    }
    for name, allowed in expected.items():
        if (value := getattr(cell, name, allowed[0])) not in allowed:
            raise variant("the cell", f"{name}={value}")

    def layer(name: str) -> tuple[Array, Array | None]:
        linear = getattr(cell, name)
        if type(linear).__call__ is not nnx.Linear.__call__:
            raise variant("the cell", f"a {type(linear).__name__} as {name}")
        return linear.kernel[...], None if linear.bias is None else linear.bias[...]

    sides = ({name: layer(name) for name in side if hasattr(cell, name)} for side in _SIDES)
    return flax_params.direction("the cell", *sides)
