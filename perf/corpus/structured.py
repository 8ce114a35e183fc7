"""Cells whose weights meet something other than gates: norms, blocks, samples and small solves."""

import jax
import jax.numpy as jnp
from jax import lax

from .registry import Problem, case
from .support import Draw


def _gru(h, drive, recurrent):
    (xr, xz, xn), (hr, hz, hn) = jnp.split(drive, 3, -1), jnp.split(recurrent, 3, -1)
    update = jax.nn.sigmoid(xz + hz)
    return (1 - update) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + update * h


def _rms_norm(x, gain):
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * gain


@case
def mlp_dynamics(small: bool) -> Problem:
    """A pendulum with a learnt torque: a state of three under two wide hidden layers."""
    T, B, H = (5, 3, 24) if small else (400, 128, 192)
    d, dt = Draw(), 0.02

    def run(scan, w1, w2, w3, starts):
        def step(s, _):
            torque = (jnp.tanh(jax.nn.gelu(s @ w1) @ w2) @ w3)[0]
            angle, spin, heat = s
            s = s + dt * jnp.stack([spin, torque - jnp.sin(angle) - spin / 2, spin**2 - heat])
            return s, s

        return jax.vmap(lambda s: scan(step, s, None, length=T)[1])(starts)

    return run, (d.weight(3, H), d.weight(H, H), d.weight(H, 1), d.normal(B, 3))


@case
def softmax_memory(small: bool) -> Problem:
    """A recurrent Hopfield layer: RMSNorm, then attention over a fixed bank of patterns."""
    T, B, H, N = (5, 3, 24, 20) if small else (256, 64, 192, 96)
    d = Draw()

    def run(scan, keys, values, gain, xs):
        def step(h, x):
            attention = jax.nn.softmax(jnp.einsum("bh,nh->bn", _rms_norm(h + x, gain), keys))
            h = 0.8 * h + attention @ values
            return h, h

        return scan(step, jnp.zeros((B, H)), xs)

    return run, (d.weight(H, N).T, d.normal(N, H), d.uniform(0.8, 1.2, H), d.normal(T, B, H))


@case
def block_gru(small: bool) -> Problem:
    """A GRU with block-diagonal weights, whose blocks meet in one norm, as in DreamerV3."""
    T, B, G, D = (5, 3, 2, 16) if small else (256, 32, 8, 64)
    d = Draw()

    def run(scan, blocks, gain, xs):
        def step(h, x):
            normed = _rms_norm(h, gain).reshape(B, G, D)
            h = _gru(h.reshape(B, G, D), x, jnp.einsum("bgi,gio->bgo", normed, blocks))
            return h.reshape(B, G * D), h

        return scan(step, jnp.full((B, G * D), 0.1), xs)

    gain = d.uniform(0.4, 0.6, G * D)
    return run, (d.weight(G, D, 3 * D), gain, d.normal(T, B, G, 3 * D))


@case
def neural_cde(small: bool) -> Problem:
    """A neural controlled differential equation: an MLP gives each row a matrix for its control."""
    T, B, H, W, C = (5, 3, 16, 24, 3) if small else (256, 64, 64, 128, 8)
    d = Draw()

    def run(scan, w1, w2, z0, increments):
        def step(z, dx):
            field = jnp.tanh(jax.nn.softplus(z @ w1) @ w2).reshape(B, H, C)
            z = z + jnp.einsum("bhc,bc->bh", field, dx)
            return z, z

        return scan(step, z0, increments)

    controls = d.normal(T, B, C, scale=0.02)
    return run, (d.weight(H, W), d.weight(W, H * C), d.normal(B, H), controls)


@case
def sampled_decode(small: bool) -> Problem:
    """A character model that writes: the key rides in the carry, and each token is drawn."""
    T, B, H, E, V = (5, 3, 24, 12, 21) if small else (256, 32, 192, 48, 80)
    d = Draw()

    def run(scan, w, table, head, h0):
        def step(state, _):
            h, token, key = state
            key, draw = jax.random.split(key)
            h = jnp.tanh(jnp.concatenate([table[token], h], -1) @ w)
            logits = h @ head
            token = jax.random.categorical(draw, logits / 0.8)
            return (h, token, key), (token, logits)

        return scan(step, (h0, jnp.zeros(B, jnp.int32), jax.random.key(0)), None, length=T)[1]

    return run, (d.weight(E + H, H), d.normal(V, E), d.weight(H, V), d.normal(B, H))


@case
def deep_kalman(small: bool) -> Problem:
    """A GRU that watches a filter's innovations and sets its noise, beside a 2x2 solve."""
    T, B, H = (5, 3, 24) if small else (256, 64, 128)
    d, turn = Draw(), jnp.array([[0.9, 0.2], [-0.2, 0.9]])

    def run(scan, w_in, w_hh, w_out, series):
        def step(state, y):
            h, mean, cov = state
            h = _gru(h, (y - mean) @ w_in, h @ w_hh)
            gain = jnp.linalg.solve(cov + jnp.diag(jnp.exp(h @ w_out)), cov).T
            mean, cov = mean + gain @ (y - mean), cov - gain @ cov
            return (h, turn @ mean, turn @ cov @ turn.T + 0.1 * jnp.eye(2)), mean

        start = jnp.zeros(H), jnp.zeros(2), jnp.eye(2)
        return jax.vmap(lambda ys: scan(step, start, ys)[1])(series)

    return run, (d.weight(2, 3 * H), d.weight(H, 3 * H), d.weight(H, 2), d.normal(B, T, 2))
