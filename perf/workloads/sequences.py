"""Recurrent models over a given sequence."""

# ruff: noqa: E731

import jax
import jax.numpy as jnp
from jax import lax

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .networks import gru, gru_weights, rms, standard
from .registry import fused, workload


@workload()
def gru_with_progress(small: bool) -> Problem:
    """A GRU that reports its progress to the host at every 50th step."""
    T, B, H = (4, 2, 16) if small else (400, 32, 128)
    d, seen = Draw(), []

    def f(p, xs):
        def step(h, now):
            lax.cond(
                now[0] % 50 == 0, lambda: jax.debug.callback(seen.append, h.mean()), lambda: None
            )
            return (gru(p, h, now[1]),) * 2

        return lax.scan(step, jnp.zeros((B, H)), (jnp.arange(T), xs))[1]

    return fused(f), (gru_weights(d, H, H), d.normal(T, B, H))


@workload()
def reservoir_map(small: bool) -> Problem:
    """lax.map over 12 series, each a scan of 5,000 steps of 100 units."""
    B, T, H = (2, 4, 16) if small else (12, 5000, 100)
    d = Draw()

    def f(w, w_in, series):
        step = lambda h, x: (0.7 * h + 0.3 * jnp.tanh(w @ h + w_in @ x),) * 2
        return lax.map(lambda xs: lax.scan(step, jnp.zeros(H), xs)[1], series)

    return fused(f), (d.weight(H, H, gain=0.9), d.normal(H, 1), d.normal(B, T, 1))


@workload()
def rwkv7_wkv(small: bool) -> Problem:
    """RWKV-7's state update, with bfloat16 inputs and a float32 matrix for each head."""
    T, B, NH, K = (4, 2, 2, 8) if small else (512, 4, 12, 64)
    d = Draw()

    def head(r, w, k, v, a):
        def step(S, now):
            r, w, k, v, a = (each.astype(jnp.float32) for each in now)
            unit = k * lax.rsqrt(k @ k + 1e-6)
            S = (
                S * jnp.exp(-0.6 * jax.nn.sigmoid(w))
                - jnp.outer(S @ unit, unit * jax.nn.sigmoid(a))
                + jnp.outer(v, k)
            )
            return S, (S @ r).astype(jnp.bfloat16)

        inputs = tuple(each.astype(jnp.bfloat16) for each in (r, w, k, v, a))
        return lax.scan(step, jnp.zeros((K, K)), inputs)[1].astype(jnp.float32)

    return fused(jax.vmap(jax.vmap(head, 1, 1))), tuple(
        d.normal(B, T, NH, K, scale=0.3) for _ in range(5)
    )


@workload()
def mamba_blocks(small: bool) -> Problem:
    """Two Mamba-1 blocks in a scan over layers, discretised before the loop as in mamba-minimal."""
    L, T, B, D, N, R = (2, 18, 2, 4, 4, 2) if small else (2, 512, 4, 256, 16, 16)
    d, E = Draw(), 2 * D
    params = {
        "in": d.weight(L, D, 2 * E), "conv": d.weight(L, 4, E), "x": d.weight(L, E, R + 2 * N),
        "dt": d.weight(L, R, E), "bias": d.uniform(-6, -2, L, E), "A": d.uniform(0, 2.7, L, E, N),
        "skip": jnp.ones((L, E)), "out": d.weight(L, E, D),
    }  # fmt: skip

    def block(x, p):
        u, gate = jnp.split(rms(x) @ p["in"], 2, -1)
        u = lax.conv_general_dilated(
            u,
            p["conv"][:, None],
            (1,),
            [(3, 0)],
            dimension_numbers=("NWC", "WIO", "NWC"),
            feature_group_count=E,
        )
        u = jax.nn.silu(u)
        dt, b, c = jnp.split(u @ p["x"], [R, R + N], -1)
        dt = jax.nn.softplus(dt @ p["dt"] + p["bias"])
        decay = jnp.exp(jnp.einsum("btd,dn->tbdn", dt, -jnp.exp(p["A"])))
        drive = jnp.einsum("btd,btn,btd->tbdn", dt, b, u)

        def step(h, now):
            h = now[0] * h + now[1]
            return h, jnp.einsum("bdn,bn->bd", h, now[2])

        y = lax.scan(step, jnp.zeros((B, E, N)), (decay, drive, c.swapaxes(0, 1)))[1].swapaxes(0, 1)
        return x + ((y + u * p["skip"]) * jax.nn.silu(gate)) @ p["out"], None

    return fused(lambda params, x: lax.scan(block, x, params)[0]), (params, d.normal(B, T, D))


@workload()
def ttt_linear(small: bool) -> Problem:
    """Test-time training: each head's linear model takes a gradient step on every 16 tokens."""
    C, M, B, NH, K = (3, 4, 2, 2, 8) if small else (128, 16, 4, 12, 64)
    d = Draw()

    def head(W, gain, q, k, v):
        def model(fast, x):
            return x + gain * standard(x @ fast[0] + fast[1], 1e-2)

        def step(fast, now):
            q, k, v = now
            grads = jax.grad(lambda fast: 0.5 * ((model(fast, k) - v) ** 2).mean(0).sum())(fast)
            fast = jax.tree.map(lambda a, g: a - g / K, fast, grads)
            return fast, model(fast, q)

        return lax.scan(step, (W, jnp.zeros(K)), (q, k, v))[1]

    f = jax.vmap(jax.vmap(head), (None, None, 0, 0, 0))
    return fused(f), (
        d.weight(NH, K, K),
        jnp.ones((NH, K)),
        *(d.normal(B, NH, C, M, K) for _ in range(3)),
    )
