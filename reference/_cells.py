"""Recurrent cells. Each computes in float32 or wider.

For every gate, `x` has `x[t] @ w_ih.T` plus the biases, and `z` has `h[t-1] @ w_hh.T`. The rest is
elementwise, except that two cells also take a `Product` by a second matrix.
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
type Product = Callable[[Array], Array]  # `value @ matrix.T`, of a value rounded to h's dtype


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded_relu(value: Array, dtype: DTypeLike) -> Array:
    """Applies ReLU and rounds to `dtype`. NaN propagates."""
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


def _gru_reset_before(state: State, x: Sequence[Array], z: Sequence[Array], w_hn: Product) -> State:
    reset, update = sigmoid(z[0] + x[0]), sigmoid(z[1] + x[1])
    h = state[0].astype(reset.dtype)
    new = jnp.tanh(x[2] + w_hn(reset * h))
    return [((1 - update) * new + update * h).astype(state[0].dtype)]


def _lstm(state: State, x: Sequence[Array], z: Sequence[Array]) -> State:
    h, c = state
    i, f, g, o = ((each + drive).astype(c.dtype) for each, drive in zip(z, x, strict=True))
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return [(sigmoid(o) * jnp.tanh(c)).astype(h.dtype), c]


def _projected_lstm(state: State, x: Sequence[Array], z: Sequence[Array], w_hr: Product) -> State:
    h, c = _lstm(state, x, z)
    return [w_hr(h).astype(h.dtype), c]


class Cell(NamedTuple):
    gates: int
    update: Callable[..., State]
    has_c: bool = False
    gated_bias: bool = False  # the last gate's `b_hh` belongs to `z`, not to `x`
    late_gate: bool = False  # the last gate has no `z`: its rows of `w_hh` are the second matrix


RELU, TANH = Cell(1, _relu), Cell(1, _tanh)
GRU, LSTM = Cell(3, _gru, gated_bias=True), Cell(4, _lstm, has_c=True)
GRU_RESET_BEFORE = Cell(3, _gru_reset_before, late_gate=True)
PROJECTED_LSTM = Cell(4, _projected_lstm, has_c=True)
