"""Single long series. Without a kernel, a user would run these on a CPU and not on a GPU."""

# ruff: noqa: E731

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .registry import fused, workload

GARCH_LENGTH = 2**17


def _series(step: Callable[..., Any], init: Any) -> Callable[..., Any]:
    return fused(lambda p, xs: lax.scan(lambda c, x: step(p, c, x), init, xs))


@workload()
def garch_long(small: bool, length: int = GARCH_LENGTH) -> Problem:
    """One GARCH(1,1) likelihood over 131,072 returns."""

    def step(p, carry, r):
        v, total = carry
        return (p[0] + p[1] * r * r + p[2] * v, total + jnp.log(v) + r * r / v), None

    return _series(step, (1.0, 0.0)), (
        jnp.array([0.05, 0.1, 0.88]),
        Draw().normal(40 if small else length),
    )


@workload()
def biquad_clip(small: bool) -> Problem:
    """A low-pass biquad on ten seconds of audio."""

    def step(p, z, x):
        y = p[0] * x + z[0]
        return jnp.stack([p[1] * x - p[3] * y + z[1], p[2] * x - p[4] * y]), y

    p = jnp.array([0.0046, 0.0092, 0.0046, -1.7974, 0.8158])
    return _series(step, jnp.zeros(2)), (p, Draw().normal(40 if small else 441_000))


@workload()
def compressor_clip(small: bool) -> Problem:
    """An envelope follower with separate attack and release, on a stereo clip. It is not linear."""

    def step(p, level, x):
        level += jnp.where(abs(x) > level, p[0], p[1]) * (abs(x) - level)
        return level, x / (1 + level)

    return _series(step, jnp.zeros(2)), (
        jnp.array([0.1, 0.005]),
        Draw().normal(40 if small else 441_000, 2),
    )


@workload()
def kalman_long(small: bool, length: int = 50_000) -> Problem:
    """One Kalman filter of four states over 50,000 observations."""
    H = jnp.eye(2, 4)

    def step(A, state, y):
        m, P = A @ state[0], A @ state[1] @ A.T + 0.1 * jnp.eye(4)
        K = jnp.linalg.solve(H @ P @ H.T + jnp.eye(2), H @ P).T
        m, P = m + K @ (y - H @ m), P - K @ H @ P
        return (m, (P + P.T) / 2), m

    A = jnp.eye(4) + 0.1 * jnp.eye(4, k=2)
    return _series(step, (jnp.zeros(4), jnp.eye(4))), (A, Draw().normal(40 if small else length, 2))


@workload()
def oscillator_long(small: bool) -> Problem:
    """A driven oscillator with no damping, over 200,000 steps. It is linear, and never forgets."""

    def step(w, state, push):
        v = state[1] + 0.01 * (push - w * state[0])
        return jnp.stack([state[0] + 0.01 * v, v]), state[0]

    return _series(step, jnp.zeros(2)), (jnp.float32(0.5), Draw().normal(40 if small else 200_000))


@workload(has_gradients=False, is_loose=True)
def chaos_long(small: bool) -> Problem:
    """A kicked logistic map, which no cutting of time can help."""
    step = lambda r, x, kick: ((r * x * (1 - x) + 1e-4 * kick).clip(0, 1), x)
    return _series(step, 0.3), (jnp.float32(3.9), Draw().normal(40 if small else 2**17))


@workload(needs=["tinygp"])
def tinygp_quasisep(small: bool) -> Problem:
    """tinygp's likelihood for a light curve of 10,000 points: an oscillator plus a Matern term."""
    from tinygp import GaussianProcess
    from tinygp.kernels import quasisep

    N, d = 5 if small else 10000, Draw()
    t = jnp.cumsum(d.uniform(0.02, 0.2, N))

    def likelihood(p, y):
        kernel = quasisep.SHO(omega=p[0], quality=3 * p[1], sigma=p[2]) + quasisep.Matern32(
            scale=p[3]
        )
        return GaussianProcess(kernel, t, diag=0.1, assume_sorted=True).log_probability(y)

    return fused(likelihood), (d.uniform(0.8, 1.2, 4), jnp.sin(t) + d.normal(N, scale=0.3))
