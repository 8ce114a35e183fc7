"""Steps on grids, in many spellings. Each takes a field and its coefficients, of any odd shape."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def rolled(u):
    axes = range(u.ndim)
    return sum(jnp.roll(u, shift, axis) for axis in axes for shift in (1, -1)) - 2 * u.ndim * u


def padded(u, mode="constant", width=1):
    p, (h, w) = jnp.pad(u, width, mode), u.shape
    at = lambda i, j: p[width + i : width + i + h, width + j : width + j + w]
    return at(width, 0) + at(-width, 0) + at(0, width) + at(0, -width) - 4 * u


def interior(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def walls(u, k):
    u = u.at[1:-1, 1:-1].add(k[1:-1, 1:-1] * interior(u))
    return u.at[0].set(u[1]).at[:, -1].set(2 * u[:, -2] - u[:, -3]).at[-1].set(0.5)


def fluxes(u, k):
    p = jnp.pad(u, 1, "edge")
    down, across = jnp.tanh(jnp.diff(p[:, 1:-1], axis=0)), jnp.tanh(jnp.diff(p[1:-1], axis=1))
    return u + k * (jnp.diff(down, axis=0) + jnp.diff(across, axis=1))


def runge_kutta(u, k):
    slope = lambda u: k * rolled(u) - u**3 / 10
    return u + slope(u + slope(u) / 2)


def convolved(u, k):
    kernel = jnp.array([[1.0, 2, 0], [2, -9, 1], [1, 2, 0]])
    return u + k * lax.conv(u[None, None], kernel[None, None], (1, 1), "SAME")[0, 0] / 4


def masked(u, k):
    y, x = jnp.indices(u.shape)
    return jnp.where((y - 5) ** 2 + (x - 7) ** 2 < 9, 0, u + k * rolled(u))


def profiled(u, k):
    return (u + k * padded(u)) * (1 - k[:, :1] / 9) * (1 - k[3] / 9)


STENCILS = {
    "roll": lambda u, k: u + k * rolled(u),
    "upwind": lambda u, k: u - k * (u - jnp.roll(u, (2, -1), (0, 1))),
    "zeros": lambda u, k: u + k * padded(u),
    "wrap": lambda u, k: u + k * padded(u, "wrap", 2),
    "edge": lambda u, k: u + k * padded(u, "edge", 2),
    "reflect": lambda u, k: u + k * padded(u, "reflect", 2),
    "interior": lambda u, k: u.at[1:-1, 1:-1].set(jnp.sin(u[1:-1, 1:-1] + interior(u) / 8)) * k,
    "update_slice": lambda u, k: lax.dynamic_update_slice(u, interior(k * u), (1, 1)),
    "walls": walls,
    "a bounded wall": lambda u, k: (u + k * rolled(u)).at[0, 1:].max(jnp.cos(u[1, :-1])),
    "fluxes": fluxes,
    "gradient": lambda u, k: u - k * (jnp.gradient(u, axis=0) + jnp.gradient(u, axis=1)),
    "two stages": runge_kutta,
    "convolution": convolved,
    "pooling": lambda u, k: k * lax.reduce_window(u, -np.inf, lax.max, (3, 3), (1, 1), "SAME"),
    "transposed": lambda u, k: u + k * jnp.sin(jnp.roll(u.T, 1, 0)).T,
    "flattened": lambda u, k: (u.ravel() + jnp.sin(rolled(k * u).ravel())).reshape(u.shape),
    "mask": masked,
    "profiles": profiled,
}

VELOCITIES = np.array(
    [[0, 0], [0, 1], [1, 0], [0, -1], [-1, 0], [1, 1], [1, -1], [-1, -1], [-1, 1]]
)
WEIGHTS = np.float32([16, 4, 4, 4, 4, 1, 1, 1, 1]) / 36
OPPOSITE = np.array([0, 3, 4, 1, 2, 7, 8, 5, 6])


def _collided(f, solid, rate):
    """Lattice Boltzmann's collision, with the directions last."""
    density = f.sum(-1, keepdims=True)
    flow = f @ np.float32(VELOCITIES) / density
    along, speed = 3 * flow @ np.float32(VELOCITIES.T), 1.5 * (flow**2).sum(-1, keepdims=True)
    relaxed = f + rate * (WEIGHTS * density * (1 + along + along**2 / 2 - speed) - f)
    return jnp.where(solid[..., None], f[..., OPPOSITE], relaxed)


def streamed_in_turn(f, solid, rate):
    f = _collided(f, solid, rate)
    for i, shifts in enumerate(VELOCITIES.tolist()):
        f = f.at[..., i].set(jnp.roll(f[..., i], shifts, (0, 1)))
    return f


def streamed_by_vmap(f, solid, rate):
    roll = lambda plane, shifts: jnp.roll(plane, shifts, (0, 1))
    return jax.vmap(roll, (-1, 0), -1)(_collided(f, solid, rate), VELOCITIES)
