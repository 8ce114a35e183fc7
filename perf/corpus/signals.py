"""Signals and time series."""

import jax
import jax.numpy as jnp
import numpy as np

from .registry import Problem, case
from .support import Draw


@case
def lfilter(small: bool) -> Problem:
    """scipy's lfilter for differentiable audio: a fourth-order transposed direct form, vmapped."""
    T, B = (8, 3) if small else (1024, 256)
    a = jnp.asarray(np.poly([0.5, -0.3, 0.6 + 0.3j, 0.6 - 0.3j]).real, jnp.float32)

    def run(scan, b, a, signals):
        def step(delays, x):
            y = b[0] * x + delays[0]
            return jnp.append(delays[1:], 0.0) + b[1:] * x - a[1:] * y, y

        return jax.vmap(lambda xs: scan(step, jnp.zeros(4), xs)[1])(signals)

    return run, (Draw(1).normal(5, scale=0.3), a, Draw().normal(B, T))


@case
def garch(small: bool) -> Problem:
    """A GARCH(1,1) likelihood as NUTS evaluates it: one series, and scalars vmapped by chain."""
    T, chains = (8, 2) if small else (1024, 4)
    d = Draw()

    def run(scan, p, returns):
        def loglik(p):
            def step(state, r):
                var, last = state
                var = p["omega"] + p["alpha"] * last**2 + p["beta"] * var
                return (var, r - p["mu"]), jax.scipy.stats.norm.logpdf(r, p["mu"], jnp.sqrt(var))

            return scan(step, (returns.var(), 0.0), returns)[1].sum()

        return jax.vmap(loglik)(p)

    ranges = {"omega": (0.05, 0.1), "alpha": (0.05, 0.1), "beta": (0.8, 0.88), "mu": (-0.1, 0.1)}
    return run, ({k: d.uniform(*span, chains) for k, span in ranges.items()}, d.normal(T))
