"""`rnn_params`: weights from other libraries, as the flat list that the layers take."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from . import pytorch_names


def rnn_params(source: Any, *, prefix: str = "") -> list[Array]:
    """The `params` of `rnn_relu`, `rnn_tanh`, `gru` or `lstm`. It opens no file itself.

        params = po.rnn_params(np.load("model.npz"), prefix="encoder.rnn.")

    Args:
        source: A mapping with PyTorch's names, such as a state dict, or a Flax NNX or Equinox cell.
        prefix: What comes before `weight_ih` in the names. Needed only to choose among several.
    """
    if isinstance(source, Mapping):
        return pytorch_names.read(source, prefix)
    # A cell can exist only if its framework is already imported.
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if nnx and isinstance(
        source, nnx.LSTMCell | nnx.OptimizedLSTMCell | nnx.GRUCell | nnx.SimpleCell
    ):
        params = _from_flax(source)
    elif equinox and isinstance(source, equinox.nn.LSTMCell | equinox.nn.GRUCell):
        params = _from_equinox(source)
    else:
        raise TypeError(
            "source must be a mapping, such as module.state_dict(), np.load(path) or safetensors' "
            f"load_file(path), or a Flax NNX or Equinox cell, got {type(source).__name__}"
        )
    if prefix:
        raise ValueError(f"prefix must be empty for a cell, got {prefix!r}")
    return params


def _from_flax(cell: Any) -> list[Array]:
    is_gated = hasattr(cell, "gate_fn")
    expected: dict[str, list[Any]] = {
        "activation_fn": [jnp.tanh] if is_gated else [jnp.tanh, jax.nn.relu],
        "gate_fn": [jax.nn.sigmoid],
        "residual": [False],
    }
    for name, allowed in expected.items():
        if (value := getattr(cell, name, allowed[0])) not in allowed:
            raise ValueError(f"the cell's {name}={value} has no counterpart: run it with po.scan")

    def side(names: list[str]) -> tuple[Array, Array]:
        linears = [getattr(cell, name) for name in names if hasattr(cell, name)]
        weights = jnp.concatenate([each.kernel[...].T for each in linears])
        if linears[0].bias is None:
            return weights, jnp.zeros_like(weights[:, 0])
        return weights, jnp.concatenate([each.bias[...] for each in linears])

    w_ih, b_ih = side(["dense_i", "ii", "if_", "ig", "io"])
    w_hh, b_hh = side(["dense_h", "hi", "hf", "hg", "ho"])
    return [w_ih, w_hh, b_ih, b_hh]


def _from_equinox(cell: Any) -> list[Array]:
    if cell.bias is None:
        return [cell.weight_ih, cell.weight_hh]
    b_hh = jnp.zeros_like(cell.bias)
    if hasattr(cell, "bias_n"):
        b_hh = b_hh.at[-len(cell.bias_n) :].set(cell.bias_n)
    return [cell.weight_ih, cell.weight_hh, cell.bias, b_hh]
