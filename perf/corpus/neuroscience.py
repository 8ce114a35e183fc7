"""Neuroscience."""

# ruff: noqa: E741

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .registry import Problem, case
from .support import Draw


@case
def echo_state(small: bool) -> Problem:
    """Reservoir computing (reservoirpy): one long sequence, 1000 leaky units, `W @ x`."""
    T, I, N = (6, 3, 20) if small else (1024, 3, 1000)
    d = Draw()

    def run(scan, W, W_in, us):
        def step(x, u):
            x = 0.7 * x + 0.3 * jnp.tanh(W @ x + W_in @ u)
            return x, x

        return scan(step, jnp.zeros(N), us)[1]

    return run, (d.weight(N, N, gain=0.9), d.normal(N, I, scale=0.5), d.normal(T, I))


@case
def low_rank_rnn(small: bool) -> Problem:
    """A rank-two rate network of systems neuroscience, with noise drawn beforehand."""
    T, B, I, N, R = (5, 3, 2, 32, 2) if small else (300, 32, 4, 512, 2)
    d = Draw()
    noise = d.normal(T, B, N)

    def run(scan, m, n, w_in, w_out, us):
        def step(x, inputs):
            u, eps = inputs
            x = x + 0.2 * (-x + (jnp.tanh(x) @ n) @ m.T / N + u @ w_in) + 0.05 * eps
            return x, jnp.tanh(x) @ w_out / N

        return scan(step, jnp.zeros((B, N)), (us, noise))

    return run, (d.normal(N, R), d.normal(N, R), d.normal(I, N), d.normal(N, 1), d.normal(T, B, I))


@jax.custom_gradient
def spike_fast_sigmoid(v: jax.Array) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    return (v > 0).astype(v.dtype), lambda g: g / (1 + 10 * jnp.abs(v)) ** 2


@case
def snn_recurrent_alif(small: bool) -> Problem:
    """A recurrent adaptive LIF layer on spoken digits (spyx, e-prop), with a leaky readout."""
    T, B, I, H, O = (6, 3, 10, 16, 5) if small else (250, 128, 700, 256, 20)
    d = Draw()
    p = {
        "in": d.weight(I, H, gain=2), "rec": d.weight(H, H, gain=0.3), "out": d.weight(H, O),
        "beta": d.uniform(0.8, 0.95, H), "rho": d.uniform(0.9, 0.99, H),
    }  # fmt: skip

    def run(scan, p, events):
        def step(state, x):
            v, a, z, out = state
            a = p["rho"] * a + (1 - p["rho"]) * z
            threshold = 1 + 1.8 * a
            v = (
                jnp.clip(p["beta"], 0, 1) * v
                + x @ p["in"]
                + z @ p["rec"]
                - lax.stop_gradient(z) * threshold
            )
            z = spike_fast_sigmoid(v - threshold)
            out = 0.9 * out + z @ p["out"]
            return (v, a, z, out), out

        return scan(step, (*[jnp.zeros((B, H))] * 3, jnp.zeros((B, O))), events)[1]

    return run, (p, d.flags(0.1, T, B, I).astype(jnp.float32))


@case
def hodgkin_huxley(small: bool) -> Problem:
    """A population of Hodgkin-Huxley neurons (BrainPy, Jaxley), gates by exponential Euler."""
    T, N = (6, 8) if small else (1000, 4096)
    d, dt = Draw(), 0.025

    def relax(x, opening, closing):
        rest = opening / (opening + closing)
        return rest + (x - rest) * jnp.exp(-dt * (opening + closing))

    def ramp(u):
        u = jnp.where(jnp.abs(u) < 1e-3, 1e-3, u)
        return u / -jnp.expm1(-u)

    def run(scan, g, currents):
        def step(s, current):
            v = s["v"]
            m = relax(s["m"], ramp((v + 40) / 10), 4 * jnp.exp(-(v + 65) / 18))
            h = relax(s["h"], 0.07 * jnp.exp(-(v + 65) / 20), 1 / (1 + jnp.exp(-(v + 35) / 10)))
            n = relax(s["n"], 0.1 * ramp((v + 55) / 10), 0.125 * jnp.exp(-(v + 65) / 80))
            ionic = g["na"] * m**3 * h * (v - 50) + g["k"] * n**4 * (v + 77) + 0.3 * (v + 54.4)
            v = v + dt * (current - ionic)
            return {"v": v, "m": m, "h": h, "n": n}, v

        rest = {"v": -65.0, "m": 0.05, "h": 0.6, "n": 0.32}
        return scan(step, {k: jnp.full(N, x) for k, x in rest.items()}, currents)[1]

    return run, ({"na": d.uniform(110, 130, N), "k": d.uniform(32, 40, N)}, d.uniform(5, 15, T, N))
