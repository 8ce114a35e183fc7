"""Stencils on two-dimensional grids."""

# ruff: noqa: E731

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .networks import layers, mlp
from .registry import fused, workload


def laplacian(u: Array) -> Array:
    p = jnp.pad(u, 1)
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u


@workload()
def wave_2d(small: bool) -> Problem:
    """Acoustic waves on 256 x 256 for 1,000 steps, with a line of receivers, as in seismology."""
    n, T = (8, 4) if small else (256, 1000)
    pulse = jnp.exp(-(((jnp.arange(T) - T / 20) / (T / 60)) ** 2))

    def shoot(speed):
        def step(carry, source):
            before, u = carry
            after = (2 * u - before + speed**2 * laplacian(u)).at[2, n // 2].add(source)
            return (u, after), after[3]

        return lax.scan(step, (jnp.zeros((n, n)),) * 2, pulse)[1]

    return fused(shoot), (Draw().uniform(0.4, 0.5, n, n),)


@workload(has_gradients=False)
def scipy_cg_poisson(small: bool) -> Problem:
    """jax.scipy's conjugate gradients on a matrix-free Poisson problem of 256 x 256."""
    n = 6 if small else 256
    solve = lambda b: jax.scipy.sparse.linalg.cg(
        lambda u: -laplacian(u), b, tol=1e-5, maxiter=1000
    )[0]
    return fused(solve), (Draw().normal(n, n),)


@workload(is_loose=True)
def neural_ca(small: bool) -> Problem:
    """Growing neural cellular automata: Sobel filters, an MLP, random firing and an alive mask."""
    T, B, S, C, H = (3, 2, 4, 4, 16) if small else (64, 8, 56, 16, 128)
    d, sobel = Draw(), jnp.outer(jnp.array([1.0, 2, 1]), jnp.array([-1.0, 0, 1])) / 8
    filters = jnp.tile(jnp.stack([jnp.zeros((3, 3)).at[1, 1].set(1), sobel, sobel.T], -1), C)[
        :, :, None
    ]

    def f(params, grid):
        def alive(x):
            return (
                lax.reduce_window(x[..., 3:4], -jnp.inf, lax.max, (1, 3, 3, 1), (1,) * 4, "SAME")
                > 0.1
            )

        def step(x, key):
            seen = lax.conv_general_dilated(
                x,
                filters,
                (1, 1),
                "SAME",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=C,
            )
            grown = x + mlp(params, seen, jax.nn.relu) * jax.random.bernoulli(
                key, 0.5, (B, S, S, 1)
            )
            return grown * (alive(x) & alive(grown)), None

        return lax.scan(step, grid, jax.random.split(jax.random.key(0), T))[0]

    return fused(f), (layers(d, 3 * C, H, C, gain=0.02), d.uniform(0, 1, B, S, S, C))
