"""Filters that track a state through noisy observations."""

# ruff: noqa: E731

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .registry import fused, workload


@workload(needs=["dynamax"])
def dynamax_kalman_smoother(small: bool) -> Problem:
    """Dynamax's Kalman smoother for 64 tracks of 1,000 steps, 4 states and 2 observations."""
    # Importing it sets the precision to float32, which must not reach the other cases.
    precision = jax.config.jax_default_matmul_precision
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    jax.config.update("jax_default_matmul_precision", precision)
    (B, T), d, model = (2, 4) if small else (64, 1000), Draw(), LinearGaussianSSM(4, 2)

    @jax.default_matmul_precision("float32")
    def smooth(transition, tracks):
        params, _ = model.initialize(
            jax.random.key(0), dynamics_weights=transition, emission_weights=jnp.eye(2, 4)
        )
        post = jax.vmap(lambda y: model.smoother(params, y))(tracks)
        return post.marginal_loglik, post.smoothed_means

    return fused(smooth), (0.98 * jnp.eye(4) + 0.1 * jnp.eye(4, k=2), d.normal(B, T, 2))


@workload(has_gradients=False, is_loose=True)
def particle_filter(small: bool, particles: int = 4096) -> Problem:
    """A bootstrap filter for stochastic volatility: 4,096 particles, resampled at each step."""
    N, T = (8, 4) if small else (particles, 1000)

    def run(theta, returns):
        def step(x, inputs):
            y, (move, pick) = inputs[0], jax.random.split(inputs[1])
            x = theta[0] * x + theta[1] * jax.random.normal(move, (N,))
            logw = jax.scipy.stats.norm.logpdf(y, 0, jnp.exp(x / 2))
            w = jax.nn.softmax(logw)
            parents = jnp.searchsorted(
                jnp.cumsum(w), (jnp.arange(N) + jax.random.uniform(pick)) / N
            )
            return x[jnp.minimum(parents, N - 1)], (w @ x, jax.nn.logsumexp(logw) - np.log(N))

        return lax.scan(step, jnp.zeros(N), (returns, jax.random.split(jax.random.key(0), T)))[1]

    return fused(run), (jnp.array([0.95, 0.3]), Draw().normal(T))


@workload(has_gradients=False)
def rare_refresh(small: bool) -> Problem:
    """A recursive filter of 12 weights, which solves for them afresh at every 200th step."""
    T, B, n = (5, 2, 3) if small else (4000, 64, 12)
    d = Draw()

    def f(xs, ys):
        def step(carry, now):
            (w, gram, moment), (t, x, y) = carry, now
            gram, moment = 0.99 * gram + x[:, :, None] * x[:, None], 0.99 * moment + x * y[:, None]
            miss = y - (w * x).sum(1)
            solve = lambda: jnp.linalg.solve(gram + jnp.eye(n), moment[..., None])[..., 0]
            return (
                lax.cond(t % 200 == 0, solve, lambda: w + 0.01 * miss[:, None] * x),
                gram,
                moment,
            ), miss

        return lax.scan(
            step,
            (jnp.zeros((B, n)), jnp.zeros((B, n, n)), jnp.zeros((B, n))),
            (jnp.arange(T), xs, ys),
        )[1]

    return fused(f), (d.normal(T, B, n), d.normal(T, B))
