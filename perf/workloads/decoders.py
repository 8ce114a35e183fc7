"""Decoders, whose every step reads what the last one produced."""

import jax
import jax.numpy as jnp
from jax import lax

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .networks import gru, gru_weights, layers, mlp, rms
from .registry import fused, workload


@workload(has_gradients=False, is_loose=True)
def transformer_decode(small: bool) -> Problem:
    """Sampling from a small Transformer (4 layers, d=256) with a KV cache, a token at a time."""
    T, B, L, D, NH, V = (4, 2, 1, 16, 2, 16) if small else (256, 8, 4, 256, 4, 256)
    d = Draw()
    blocks = [
        {"qkv": d.weight(D, 3 * D), "o": d.weight(D, D), "mlp": layers(d, D, 4 * D, D)}
        for _ in range(L)
    ]

    def f(blocks, embed, places, out):
        def step(carry, now):
            (token, caches), (t, key) = carry, now
            x, kept = embed[token] + places[t], []
            for p, (ks, vs) in zip(blocks, caches, strict=True):
                q, k, v = (
                    each.reshape(B, 1, NH, -1) for each in jnp.split(rms(x) @ p["qkv"], 3, -1)
                )
                ks, vs = (
                    lax.dynamic_update_slice(a, b, (0, t, 0, 0)) for a, b in ((ks, k), (vs, v))
                )
                scores = jnp.einsum("bhk,bthk->bht", q[:, 0], ks) * (D // NH) ** -0.5
                weights = jax.nn.softmax(jnp.where(jnp.arange(T) <= t, scores, -1e30))
                x += jnp.einsum("bht,bthk->bhk", weights, vs).reshape(B, D) @ p["o"]
                x += mlp(p["mlp"], rms(x), jax.nn.gelu)
                kept.append((ks, vs))
            token = jax.random.categorical(key, rms(x) @ out)
            return (token, kept), token

        start = jnp.zeros(B, jnp.int32), [(jnp.zeros((B, T, NH, D // NH)),) * 2] * L
        return lax.scan(step, start, (jnp.arange(T), jax.random.split(jax.random.key(0), T)))[1]

    return fused(f), (blocks, d.normal(V, D), d.normal(T, D), d.weight(D, V))


@workload()
def attention_lstm(small: bool) -> Problem:
    """A teacher-forced LSTM decoder with additive attention, as in LAS and Tacotron."""
    T, S, B, H, A = (3, 5, 2, 16, 8) if small else (100, 128, 32, 256, 128)
    d = Draw()
    p = {
        "cell": d.weight(3 * H, 4 * H),
        "query": d.weight(H, A),
        "key": d.weight(H, A),
        "v": d.normal(A, scale=0.1),
    }
    real = jnp.arange(S) < d.ints(S // 2, S + 1, B, 1)

    def f(p, memory, inputs):
        keys = memory @ p["key"]

        def step(carry, x):
            h, c, context = carry
            i, g, forget, o = jnp.split(jnp.concatenate([x, context, h], -1) @ p["cell"], 4, -1)
            c = jax.nn.sigmoid(forget + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            scores = jnp.tanh(keys + (h @ p["query"])[:, None]) @ p["v"]
            context = jnp.einsum(
                "bs,bsh->bh", jax.nn.softmax(jnp.where(real, scores, -1e9)), memory
            )
            return (h, c, context), (h, context)

        return lax.scan(step, (jnp.zeros((B, H)),) * 3, inputs)[1]

    return fused(f), (p, d.normal(B, S, H), d.normal(T, B, H))


@workload(has_gradients=False, is_loose=True)
def wavernn_sample(small: bool) -> Problem:
    """WaveRNN-style sampling: a GRU of 512 units, two dense layers, and an 8-bit value fed back."""
    T, B, H, M, V = (4, 2, 16, 4, 16) if small else (2000, 8, 512, 80, 256)
    d = Draw()

    def f(p, mels):
        def step(carry, mel):
            h, last, key = carry
            key, now = jax.random.split(key)
            h = gru(p["gru"], h, jnp.concatenate([last[:, None] * (2 / (V - 1)) - 1, mel], -1))
            last = jax.random.categorical(now, mlp(p["out"], h, jax.nn.relu))
            return (h, last, key), last

        return lax.scan(step, (jnp.zeros((B, H)), jnp.full(B, V // 2), jax.random.key(0)), mels)[1]

    return fused(f), (
        {"gru": gru_weights(d, M + 1, H), "out": layers(d, H, H, V)},
        d.normal(T, B, M),
    )
