"""The layers that several workloads share."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..corpus.support import Draw

type Layers = list[tuple[Array, Array]]  # weights and biases


def layers(d: Draw, *sizes: int, gain: float = 1.0, lead: tuple[int, ...] = ()) -> Layers:
    pairs = list(itertools.pairwise(sizes))
    return [
        (
            d.weight(*lead, a, b, gain=gain if i == len(pairs) - 1 else 1.0),
            d.normal(*lead, b, scale=0.01),
        )
        for i, (a, b) in enumerate(pairs)
    ]


def mlp(params: Layers, x: Array, act: Callable[[Array], Array] = jnp.tanh) -> Array:
    for w, b in params[:-1]:
        x = act(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def rms(x: Array) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def standard(x: Array, eps: float = 1e-5) -> Array:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + eps)


def gru(p: dict[str, Array], h: Array, x: Array) -> Array:
    (xr, xz, xn), (hr, hz, hn) = jnp.split(x @ p["i"] + p["b"], 3, -1), jnp.split(h @ p["h"], 3, -1)
    z = jax.nn.sigmoid(xz + hz)
    return (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * h


def gru_weights(d: Draw, inputs: int, units: int) -> dict[str, Array]:
    return {
        "i": d.weight(inputs, 3 * units),
        "h": d.weight(units, 3 * units),
        "b": jnp.zeros(3 * units),
    }
