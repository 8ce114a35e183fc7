"""`leaky_rnn`, a layer of leaky integrators, run by the loop compiler."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pallas_ops._compiler.frontend.scan import backends
from pallas_ops._compiler.frontend.scan.api import run_scan
from pallas_ops._compiler.loop_ir import hints
from pallas_ops.reference import _leaky as definition

from .activation import Activation, trace_activation

_LEAKY_RNN = backends.operator("leaky_rnn")


@_LEAKY_RNN.publish
def leaky_rnn(
    x: ArrayLike,
    w_ih: ArrayLike,
    w_hh: ArrayLike,
    decay: ArrayLike,
    activation: Callable[[Array], Array] = jnp.tanh,
    init: Sequence[ArrayLike] | None = None,
    *,
    reverse: bool = False,
    lengths: ArrayLike | None = None,
    backend: str = "auto",
) -> tuple[Array, tuple[Array, Array]]:
    """A layer of leaky integrators.

        carry1[t] = x[t] @ w_ih.T + carry2[t-1] @ w_hh.T + decay * carry1[t-1]
        carry2[t] = activation(carry1[t])

    Args:
        x: (T, B, I).
        w_ih: (H, I).
        w_hh: (H, H).
        decay: A scalar, or (H,).
        activation: Any elementwise function. Its custom derivative is respected.
        init: (carry1, carry2), each (B, H). None is zeros. `carry1` is float32 or wider inside,
            and comes back in the dtype that it was given in.
        reverse: Runs from the last step to the first. Outputs keep x's order.
        lengths: (B,) integers. Past its length a row's output is 0 and its state stays.
        backend: "auto", "mosaic", "triton" or "reference".

    Returns:
        `carry2` at every step, and the last (carry1, carry2).
    """
    layer = definition.prepare(x, w_ih, w_hh, decay, activation, init, reverse, lengths)
    # Captured arrays are passed in the carry, so that equal activations share a compilation.
    others = layer.projected, layer.w_hh, layer.decay
    traced, captured = trace_activation(activation, layer.state[0], others)
    carry = captured, layer.state, layer.w_hh, layer.decay
    step = _shared(_LeakyCell(traced)) if traced.is_reusable else _LeakyCell(traced)
    xs = layer.projected, layer.valid
    (_, state, *_), outputs = run_scan(
        _LEAKY_RNN, backend, step, carry, xs, None, layer.reverse, definition.UNROLL
    )
    return layer.results(outputs, state)


@dataclass(frozen=True)
class _LeakyCell:
    activation: Activation

    def __call__(self, carry: tuple, now: tuple[Array, Array | None]) -> tuple[tuple, Array]:
        (captured, state, w_hh, decay), valid = carry, now[1]

        def activation(carry1: Array) -> Array:
            return self.activation(
                captured, carry1 if valid is None else hints.if_active(valid, carry1)
            )

        state, output = definition.step(activation, w_hh, decay, state, now)
        return (captured, state, w_hh, decay), output


@functools.lru_cache(maxsize=64)
def _shared(step: _LeakyCell) -> _LeakyCell:
    return step
