"""Physics."""

import jax
import jax.numpy as jnp
import numpy as np

from .registry import Problem, case
from .support import Draw, rk4


@case
def lorenz63_rk4(small: bool) -> Problem:
    """An ensemble of Lorenz-63 trajectories: `s[0], s[1], s[2]`, `jnp.array([...])`, RK4, vmap."""
    T, B = (5, 3) if small else (500, 4096)

    def run(scan, theta, starts):
        def field(s):
            return jnp.array([
                theta[0] * (s[1] - s[0]),
                s[0] * (theta[1] - s[2]) - s[1],
                s[0] * s[1] - theta[2] * s[2],
            ])  # fmt: skip

        def step(s, _):
            s = rk4(field, s, 0.002)
            return s, s

        return jax.vmap(lambda s: scan(step, s, None, length=T)[1])(starts)

    return run, (jnp.array([10.0, 28.0, 8 / 3]), Draw().normal(B, 3) + jnp.array([5.0, 5.0, 20.0]))


@case
def cartpole_policy(small: bool) -> Problem:
    """A cart-pole rollout under a small MLP policy (gymnax, Brax's analytic policy gradients)."""
    T, B, H = (5, 3, 16) if small else (100, 1024, 64)
    d, dt = Draw(), 0.01

    def run(scan, w1, w2, starts):
        def step(s, _):
            force = 10 * jnp.tanh(jnp.tanh(s @ w1) @ w2)[0]
            x, speed, angle, spin = s
            sin, cos = jnp.sin(angle), jnp.cos(angle)
            push = (force + 0.05 * spin**2 * sin) / 1.1
            turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
            s = s + dt * jnp.stack([speed, push - 0.05 * turn * cos / 1.1, spin, turn])
            return s, cos - 0.1 * x**2

        return jax.vmap(lambda s: scan(step, s, None, length=T))(starts)

    return run, (d.weight(4, H), d.weight(H, 1, gain=0.1), d.normal(B, 4, scale=0.05))


@case
def lorenz96_stencil(small: bool) -> Problem:
    """An ensemble forecast of Lorenz-96, as in data assimilation: 40 sites on a ring, RK4."""
    T, B, N = (5, 3, 10) if small else (200, 256, 40)

    def run(scan, forcing, ensemble):
        def field(x):
            return (jnp.roll(x, -1) - jnp.roll(x, 2)) * jnp.roll(x, 1) - x + forcing

        def step(x, _):
            x = rk4(field, x, 0.01)
            return x, x

        return jax.vmap(lambda x: scan(step, x, None, length=T)[1])(ensemble)

    return run, (jnp.float32(8.0), 2.3 + Draw().normal(B, N, scale=3.6))


@case
def burgers_stencil(small: bool) -> Problem:
    """Viscous Burgers on a periodic grid, by finite volumes with a Rusanov flux."""
    T, B, N = (5, 2, 24) if small else (500, 16, 4096)
    d, dx = Draw(), 2 * np.pi / N
    dt = 0.1 * dx
    modes = np.arange(1, 5)[:, None]
    waves = jnp.sin(modes * dx * np.arange(N) + d.uniform(0, 2 * np.pi, B, 4, 1)) / modes

    def run(scan, viscosity, u0):
        def step(u, _):
            right = jnp.roll(u, -1, axis=-1)
            speed = jnp.maximum(jnp.abs(u), jnp.abs(right))
            flux = (u**2 + right**2) / 4 - (speed / 2 + viscosity / dx) * (right - u)
            return u - dt / dx * (flux - jnp.roll(flux, 1, axis=-1)), None

        return scan(step, u0, None, length=T)[0]

    return run, (jnp.float32(0.002), (d.uniform(-1, 1, B, 4, 1) * waves).sum(1))
