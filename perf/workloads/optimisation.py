"""Optimisers that run as a loop."""

# ruff: noqa: E731

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .networks import layers, mlp
from .registry import fused, workload


def decays(small: bool) -> tuple[Callable[[Array], Array], Array]:
    B, T = (3, 8) if small else (4096, 64)
    d, t = Draw(), jnp.linspace(0, 4, T)
    curve = lambda p: p[0] * jnp.exp(-p[1] * t) + p[2]
    return curve, jax.vmap(curve)(d.uniform(0.6, 1.6, B, 3)) + d.normal(B, T, scale=0.02)


@workload(needs=["optimistix"], has_gradients=False)
def optimistix_curve_fits(small: bool) -> Problem:
    """Levenberg-Marquardt fits of an exponential decay, one for each of 4,096 voxels."""
    import optimistix as optx

    curve, data = decays(small)

    def fit(y):
        solver = optx.LevenbergMarquardt(rtol=1e-4, atol=1e-4)
        return optx.least_squares(
            lambda p, y: curve(p) - y, solver, jnp.ones(3), y, max_steps=64, throw=False
        ).value

    return fused(jax.vmap(fit)), (data,)


@workload(needs=["optax"], has_gradients=False)
def optax_adam_many_fits(small: bool) -> Problem:
    """4,096 fits of an exponential decay, by 1,000 steps of optax's Adam in a scan."""
    import optax

    (curve, data), adam = decays(small), optax.adam(0.02)

    def fit(y):
        def step(carry, _):
            p, state = carry
            loss, grads = jax.value_and_grad(lambda p: jnp.mean((curve(p) - y) ** 2))(p)
            updates, state = adam.update(grads, state)
            return (optax.apply_updates(p, updates), state), loss

        (p, _), losses = lax.scan(
            step, (jnp.ones(3), adam.init(jnp.ones(3))), length=4 if small else 1000
        )
        return p, losses

    return fused(jax.vmap(fit)), (data,)


@workload(needs=["ott-jax"])
def ott_sinkhorn(small: bool) -> Problem:
    """OTT's Sinkhorn between two clouds of 256 points, as a loss."""
    from ott.geometry import pointcloud
    from ott.solvers import linear

    n, d = 6 if small else 256, Draw()
    cost = lambda x, y: linear.solve(pointcloud.PointCloud(x, y, epsilon=0.05)).reg_ot_cost
    return fused(cost), (d.normal(n, 2), 0.5 + d.normal(n, 2))


@workload(needs=["optax"], has_gradients=False, is_loose=True)
def pinn_adam(small: bool) -> Problem:
    """A physics-informed network for a 1-D Poisson problem, trained by optax's Adam in a scan."""
    import optax

    T, N, H = (3, 4, 8) if small else (1000, 128, 32)
    d, tx = Draw(), optax.adam(1e-3)

    def loss(params, xs):
        u = lambda x: mlp(params, x[None])[0]
        residual = jax.vmap(jax.grad(jax.grad(u)))(xs) + jnp.pi**2 * jnp.sin(jnp.pi * xs)
        return (residual**2).mean() + u(jnp.float32(0)) ** 2 + u(jnp.float32(1)) ** 2

    def f(params, xs):
        def step(carry, _):
            value, grads = jax.value_and_grad(loss)(carry[0], xs)
            updates, moments = tx.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), moments), value

        (params, _), losses = lax.scan(step, (params, tx.init(params)), None, T)
        return params, losses

    return fused(f), (layers(d, 1, H, H, H, 1), d.uniform(0, 1, N))
