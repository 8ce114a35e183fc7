"""Linear recurrences."""

import jax
import jax.numpy as jnp

from .registry import Problem, case
from .support import Draw


@case
def lru_complex(small: bool) -> Problem:
    """LRU or S5 run step by step: a complex diagonal state, one sequence under vmap."""
    T, B, H, N = (5, 3, 4, 16) if small else (1024, 32, 128, 256)
    d = Draw()
    p = {
        "nu": d.uniform(-4, -1, N), "theta": d.uniform(-3, 0, N),
        "B": d.weight(2, H, N), "C": d.weight(2, N, H),
    }  # fmt: skip

    def run(scan, p, batch):
        lam = jnp.exp(-jnp.exp(p["nu"]) + 1j * jnp.exp(p["theta"]))
        into = (p["B"][0] + 1j * p["B"][1]) * jnp.sqrt(1 - jnp.abs(lam) ** 2)
        out = p["C"][0] + 1j * p["C"][1]

        def step(x, u):
            x = lam * x + u @ into
            return x, (x @ out).real

        return jax.vmap(lambda us: scan(step, jnp.zeros(N, jnp.complex64), us)[1])(batch)

    return run, (p, d.normal(B, T, H))


@case
def mamba_selective(small: bool) -> Problem:
    """Mamba's selective scan as minimal ports write it, discretising inside the step."""
    T, B, D, N = (5, 2, 8, 4) if small else (512, 4, 1024, 16)
    d = Draw()

    def run(scan, A_log, us, deltas, Bs, Cs):
        A = -jnp.exp(A_log)

        def step(h, inputs):
            u, delta, b, c = inputs
            h = jnp.exp(delta[..., None] * A) * h + (delta * u)[..., None] * b[:, None, :]
            return h, jnp.einsum("bdn,bn->bd", h, c)

        return scan(step, jnp.zeros((B, D, N)), (us, deltas, Bs, Cs))

    return run, (
        d.uniform(0, 2.7, D, N), d.normal(T, B, D), d.uniform(0.001, 0.1, T, B, D),
        d.normal(T, B, N), d.normal(T, B, N),
    )  # fmt: skip


@case
def deltanet(small: bool) -> Problem:
    """The gated delta rule (DeltaNet, RWKV-7): the matrix state is read before it is written."""
    T, B, NH, K = (5, 3, 2, 8) if small else (512, 4, 8, 64)
    d = Draw()

    def run(scan, q, k, v, beta):
        k = k / jnp.linalg.norm(k, axis=-1, keepdims=True)

        def step(S, inputs):
            q, k, v, b = inputs
            S = 0.98 * S
            surprise = b[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, S))
            S = S + k[..., :, None] * surprise[..., None, :]
            return S, jnp.einsum("bhk,bhkv->bhv", q, S)

        return scan(step, jnp.zeros((B, NH, K, K)), (q, k, v, beta))

    return run, (
        *(d.normal(T, B, NH, K, scale=K**-0.5) for _ in range(3)),
        d.uniform(0, 1, T, B, NH),
    )


@case
def linear_attention(small: bool) -> Problem:
    """Causal linear attention as a recurrence: keeping its matrix states would take 34 GB."""
    T, B, NH, K = (5, 3, 2, 8) if small else (4096, 8, 16, 128)
    d = Draw()

    def run(scan, q, k, v):
        def step(S, inputs):
            q, k, v = inputs
            S = S + jnp.einsum("bhk,bhv->bhkv", k, v)
            return S, jnp.einsum("bhk,bhkv->bhv", q, S)

        return scan(step, jnp.zeros((B, NH, K, K)), (q, k, v))

    return run, tuple(d.normal(T, B, NH, K, scale=K**-0.5) for _ in range(3))
