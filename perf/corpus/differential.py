"""Differential equations."""

import jax
import jax.numpy as jnp

from .registry import Problem, case
from .support import Draw, rk4


@case
def neural_ode_rk4(small: bool) -> Problem:
    """A latent ODE with fixed-step RK4: an Equinox MLP as the field, one trajectory under vmap."""
    import equinox as eqx

    T, B, Z, W = (4, 3, 4, 16) if small else (200, 256, 16, 64)
    mlp = eqx.nn.MLP(Z, Z, W, 2, activation=jax.nn.softplus, key=jax.random.key(0))
    params, static = eqx.partition(mlp, eqx.is_inexact_array)

    def run(scan, params, y0):
        field = eqx.combine(params, static)

        def step(y, _):
            y = rk4(field, y, 0.02)
            return y, y

        return jax.vmap(lambda y: scan(step, y, None, length=T)[1])(y0)

    return run, (params, Draw().normal(B, Z))


@case
def neural_sde_key(small: bool) -> Problem:
    """Euler-Maruyama for a neural SDE, with the key and the time in the carry."""
    T, B, H = (5, 3, 16) if small else (256, 512, 64)
    d, dt = Draw(), 0.01

    def run(scan, w1, w2, w_t, sigma, y0):
        def step(state, _):
            y, t, key = state
            key, sub = jax.random.split(key)
            drift = jnp.tanh(y @ w1 + t * w_t) @ w2 - y
            y = (
                y
                + dt * drift
                + jax.nn.sigmoid(sigma * y) * jnp.sqrt(dt) * jax.random.normal(sub, y.shape)
            )
            return (y, t + dt, key), y

        return scan(step, (y0, 0.0, jax.random.key(0)), None, length=T)[1]

    return run, (d.weight(H, H), d.weight(H, H), d.normal(H), d.normal(H), d.normal(B, H))


@case
def heston_paths(small: bool) -> Problem:
    """Monte Carlo pricing with Greeks: Heston paths, a key for each step, and a running average."""
    T, N = (5, 8) if small else (252, 65536)
    keys, dt = jax.random.split(jax.random.key(0), T), 1 / 252

    def run(scan, p):
        def step(state, key):
            log_s, var, total = state
            z = jax.random.normal(key, (2, N))
            shock = p["rho"] * z[0] + jnp.sqrt(1 - p["rho"] ** 2) * z[1]
            vol = jnp.sqrt(jnp.maximum(var, 1e-4) * dt)
            log_s = log_s + (0.02 - var / 2) * dt + vol * z[0]
            var = var + p["kappa"] * (p["theta"] - var) * dt + p["xi"] * vol * shock
            return (log_s, var, total + jnp.exp(log_s)), None

        (_, _, total), _ = scan(step, (jnp.zeros(N), jnp.full(N, p["theta"]), jnp.zeros(N)), keys)
        return jnp.maximum(total / T - 1.0, 0.0)

    values = {"rho": -0.7, "kappa": 2.0, "theta": 0.04, "xi": 0.2}
    return run, (jax.tree.map(jnp.float32, values),)
