"""Gated cells."""

# ruff: noqa: E731, E741

import jax
import jax.numpy as jnp
import numpy as np

from .registry import Problem, case
from .support import Draw, layer_norm


@case
def slstm(small: bool) -> Problem:
    """The sLSTM of xLSTM: heads with block-diagonal recurrence, exponential gates, a stabiliser."""
    T, B, NH, DH = (5, 3, 2, 8) if small else (512, 16, 4, 128)
    d = Draw()

    def run(scan, R, bias, wx):
        def step(state, wx_t):
            h, c, n, m = state
            raw = wx_t + jnp.einsum("bhd,hdge->bghe", h, R) + bias
            i, f, z, o = raw[:, 0], raw[:, 1], raw[:, 2], raw[:, 3]
            kept = jax.nn.log_sigmoid(f) + m
            m = jnp.maximum(kept, i)
            i, f = jnp.exp(i - m), jnp.exp(kept - m)
            c, n = f * c + i * jnp.tanh(z), f * n + i
            h = jax.nn.sigmoid(o) * c / jnp.maximum(n, 1e-6)
            return (h, c, n, m), h

        return scan(step, (jnp.zeros((B, NH, DH)),) * 4, wx)

    R = d.normal(NH, DH, 4, DH, scale=0.5 / np.sqrt(DH))
    return run, (R, d.normal(4, NH, DH, scale=0.1), d.normal(T, B, 4, NH, DH))


@case
def layernorm_lstm(small: bool) -> Problem:
    """The layer-normalised LSTM of speech models and R2D2-like agents."""
    T, B, I, H = (5, 3, 6, 16) if small else (256, 64, 128, 256)
    d = Draw()
    p = {"wx": d.weight(I, 4 * H), "wh": d.weight(H, 4 * H)}
    p |= {
        name: (0.5 * jnp.ones(n), jnp.zeros(n))
        for name, n in [("x", 4 * H), ("h", 4 * H), ("c", H)]
    }

    def run(scan, p, xs):
        def step(state, x):
            h, c = state
            gates = layer_norm(x @ p["wx"], *p["x"]) + layer_norm(h @ p["wh"], *p["h"])
            i, f, g, o = jnp.split(gates, 4, -1)
            c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(layer_norm(c, *p["c"]))
            return (h, c), h

        return scan(step, (jnp.full((B, H), 0.1), jnp.zeros((B, H))), xs)

    return run, (p, d.normal(T, B, I))


@case
def lstm_projection(small: bool) -> Problem:
    """LSTMP (torch's proj_size; speaker embeddings and RNN-T), in bfloat16 with a float32 cell."""
    T, B, I, H, P = (5, 3, 6, 32, 16) if small else (160, 64, 40, 512, 128)
    d = Draw()

    def run(scan, w, b, proj, xs, half=jnp.bfloat16):
        w, b, proj, xs = (each.astype(half) for each in (w, b, proj, xs))

        def step(state, x):
            r, c = state
            i, f, g, o = jnp.split(jnp.concatenate([x, r], -1) @ w + b, 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            r = (jax.nn.sigmoid(o) * jnp.tanh(c)).astype(r.dtype) @ proj
            return (r, c), r

        return scan(step, (jnp.zeros((B, P), half), jnp.zeros((B, H))), xs)

    return run, (
        d.weight(I + P, 4 * H),
        d.normal(4 * H, scale=0.1),
        d.weight(H, P),
        d.normal(T, B, I),
    )


@case
def stacked_lstm(small: bool) -> Problem:
    """Two cells inside one step, as hk.DeepRNN or a character model has them."""
    import flax.linen as nn

    T, B, I, H = (5, 3, 6, 16) if small else (200, 32, 64, 128)
    d = Draw()
    cell, xs = nn.OptimizedLSTMCell(H), d.normal(T, B, I)
    zero = (jnp.zeros((B, H)), jnp.zeros((B, H)))
    params = [cell.init(jax.random.key(k), zero, jnp.zeros((B, n))) for k, n in enumerate((I, H))]

    def run(scan, params, xs):
        def step(states, x):
            after = []
            for layer, state in zip(params, states, strict=True):
                state, x = cell.apply(layer, state, x)
                after.append(state)
            return after, x

        return scan(step, [zero, zero], xs)

    return run, (params, xs)


@case
def eqx_gru_classifier(small: bool) -> Problem:
    """The Equinox tutorial's shape: an unbatched GRUCell under vmap, keeping the last state."""
    import equinox as eqx

    T, B, I, H = (5, 3, 2, 16) if small else (784, 128, 1, 128)
    cell = eqx.nn.GRUCell(I, H, key=jax.random.key(0))

    def run(scan, cell, batch):
        def encode(xs):
            return scan(lambda h, x: (cell(x, h), None), jnp.zeros(H), xs)[0]

        return jax.vmap(encode)(batch)

    return run, (cell, Draw().normal(B, T, I))


@case
def cfc(small: bool) -> Problem:
    """Closed-form continuous-time cell (ncps): a backbone wider than the state, and four heads."""
    T, B, I, H, W = (5, 3, 4, 16, 32) if small else (256, 128, 32, 64, 128)
    d = Draw()
    p = {"trunk": (d.weight(I + H, W), jnp.zeros(W))}
    p |= {name: (d.weight(W, H, gain=0.7), jnp.zeros(H)) for name in ("g", "h", "slope", "offset")}

    def run(scan, p, xs, gaps):
        dense = lambda name, x: x @ p[name][0] + p[name][1]

        def step(h, inputs):
            x, gap = inputs
            z = 1.7159 * jnp.tanh(0.666 * dense("trunk", jnp.concatenate([x, h], -1)))
            blend = jax.nn.sigmoid(dense("slope", z) * gap[:, None] + dense("offset", z))
            h = (1 - blend) * jnp.tanh(dense("g", z)) + blend * jnp.tanh(dense("h", z))
            return h, h

        return scan(step, jnp.zeros((B, H)), (xs, gaps))

    return run, (p, d.normal(T, B, I), d.uniform(0.1, 1, T, B))
