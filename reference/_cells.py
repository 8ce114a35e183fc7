"""Recurrent cells. Each is elementwise, and computes in float32 or wider.

For every gate, `x` has `x[t] @ w_ih.T` plus the biases, and `z` has `h[t-1] @ w_hh.T`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid
from jax.typing import DTypeLike

type State = Sequence[Array]  # h, and an LSTM's c


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded_relu(value: Array, dtype: DTypeLike) -> Array:
    """It passes NaN on."""
    result = jnp.maximum(value, 0)
    # A second derivative through `lax.scan` sees this body, where `maximum` has slope 1/2 at 0.
    return jnp.where(value == 0, jax.lax.stop_gradient(result), result).astype(dtype)


@_rounded_relu.defjvp
def _relu_jvp(dtype: DTypeLike, primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    # The slope is read from the result, so a backward pass needs nothing but the layer's output.
    result = _rounded_relu(*primals, dtype)
    return result, jnp.where(result > 0, *tangents, 0).astype(dtype)


def _relu(state: State, x: Sequence[Array], z: Sequence[Array]) -> State:
    return [_rounded_relu(z[0] + x[0], state[0].dtype)]


def _tanh(state: State, x: Sequence[Array], z: Sequence[Array]) -> State:
    return [jnp.tanh(z[0] + x[0]).astype(state[0].dtype)]


def _gru(state: State, x: Sequence[Array], z: Sequence[Array]) -> State:
    (h,), reset, update = state, sigmoid(z[0] + x[0]), sigmoid(z[1] + x[1])
    new = jnp.tanh(x[2] + reset * z[2])
    return [((1 - update) * new + update * h.astype(new.dtype)).astype(h.dtype)]


def _lstm(state: State, x: Sequence[Array], z: Sequence[Array]) -> State:
    h, c = state
    i, f, g, o = ((each + drive).astype(c.dtype) for each, drive in zip(z, x, strict=True))
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return [(sigmoid(o) * jnp.tanh(c)).astype(h.dtype), c]


class Cell(NamedTuple):
    gates: int
    update: Callable[[State, Sequence[Array], Sequence[Array]], State]
    has_c: bool = False
    gated_bias: bool = False  # the last gate's `b_hh` belongs to `z`, not to `x`


RELU, TANH = Cell(1, _relu), Cell(1, _tanh)
GRU, LSTM = Cell(3, _gru, gated_bias=True), Cell(4, _lstm, has_c=True)
