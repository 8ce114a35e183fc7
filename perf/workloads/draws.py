"""Millions of independent random draws."""

# ruff: noqa: E731

import jax
import jax.numpy as jnp
from jax import lax

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .registry import fused, workload


@workload(has_gradients=False, is_loose=True)
def gamma_draws(small: bool) -> Problem:
    """A million gamma draws."""
    return fused(lambda a: jax.random.gamma(jax.random.key(0), jnp.exp(a))), (
        Draw().normal(5 if small else 1_000_000),
    )


@workload(has_gradients=False, is_loose=True)
def poisson_draws(small: bool) -> Problem:
    """A million Poisson draws. They share one loop, and a finished one still changes."""
    f = lambda log_rate: jax.random.poisson(jax.random.key(0), jnp.exp(log_rate)).astype(
        jnp.float32
    )
    return fused(f), (Draw().uniform(-2.3, 4.6, 5 if small else 1_000_000),)


@workload()
def volatility_paths(small: bool) -> Problem:
    """Ten million short paths, whose noise is drawn as one array of (2, paths)."""
    M, n = (5, 4) if small else (10_000_000, 20)

    def f(p):
        def day(_, state):
            price, vol, key = state
            key, sub = jax.random.split(key)
            z = jax.random.normal(sub, (2, M))
            return price + p[0] + jnp.exp(vol) * z[0] * 0.1, p[1] * vol + p[2] * z[1], key

        price = lax.fori_loop(0, n, day, (jnp.zeros(M), jnp.zeros(M), jax.random.key(3)))[0]
        return jnp.maximum(jnp.exp(price) - 1, 0).mean()

    return fused(f), (jnp.array([1e-4, 0.1, 0.01]),)
