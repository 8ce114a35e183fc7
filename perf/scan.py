"""leaky_rnn, and spiking neurons through po.scan, at T x B x H."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_ops as po

from .case import Case, gradient_tolerance, in_float32, normal, with_gradients

DECAY = 0.9


def _leaky(x: jax.Array, weights: list[jax.Array], backend: str) -> jax.Array:
    return po.leaky_rnn(x, *weights, backend=backend)[0]


def _plain_leaky(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
    w_ih, w_hh, decay = weights

    def step(carry: tuple, projected: jax.Array) -> tuple[tuple, jax.Array]:
        carry1 = projected + carry[1] @ w_hh.T + decay * carry[0]
        return (carry1, jnp.tanh(carry1)), jnp.tanh(carry1)

    return jax.lax.scan(step, (jnp.zeros_like(x[0]),) * 2, x @ w_ih.T, unroll=8)[1]


@jax.custom_jvp
def _spike(v: jax.Array) -> jax.Array:
    return (v >= 1).astype(v.dtype)


@_spike.defjvp
def _surrogate(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return _spike(*primals), tangents[0] / (1 + abs(primals[0] - 1)) ** 2


def _neuron(v: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    v = DECAY * v + x
    fired = _spike(v)
    return v - fired, fired


def _spiking(x: jax.Array, backend: str) -> jax.Array:
    return po.scan(_neuron, jnp.zeros_like(x[0]), x, backend=backend)[1]


def _plain_spiking(x: jax.Array) -> jax.Array:
    return jax.lax.scan(_neuron, jnp.zeros_like(x[0]), x, unroll=8)[1]


def _cases(
    name: str, inputs: Callable[[], tuple], ours: Any, plain: Any, target: float
) -> list[Case]:
    def with_cotangent() -> tuple:
        x, *rest = inputs()
        return x, *rest, normal(5, x.shape, x.dtype.name)

    dtype, both = name.split()[-1], (with_gradients(ours), with_gradients(plain))
    tolerance, oracle = gradient_tolerance(dtype), None
    if dtype != "float32":
        oracle = in_float32(both[0])
    return [
        Case("scan", name, inputs, ours, plain, None, target),
        Case(
            "scan", f"{name} +grad", with_cotangent, *both, None, target, tolerance, oracle=oracle
        ),
    ]


def _leaky_cases(hidden: int) -> list[Case]:
    def inputs() -> tuple:
        # Small recurrent weights, since the decay multiplies their gain by ten.
        weights = [
            normal(i, (hidden, hidden), "bfloat16", s * hidden**-0.5)
            for i, s in [(1, 0.5), (2, 0.07)]
        ]
        return normal(0, (1024, 64, hidden), "bfloat16"), [
            *weights,
            jnp.full(hidden, DECAY, "bfloat16"),
        ]

    return _cases(f"leaky_rnn 1024x64x{hidden} bfloat16", inputs, _leaky, _plain_leaky, 5)


CASES = [
    *_leaky_cases(128),
    *_leaky_cases(256),
    *_cases(
        "spiking neurons 1024x64x512 float32",
        lambda: (normal(0, (1024, 64, 512), "float32"),),
        _spiking,
        _plain_spiking,
        3,
    ),
]
