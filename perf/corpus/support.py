"""What several cases share."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Draw:
    """Reproducible float32 arrays."""

    def __init__(self, seed: int = 0) -> None:
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        return jnp.asarray(np.float32(scale) * self.rng.standard_normal(shape, np.float32))

    def weight(self, *shape: int, gain: float = 1.0) -> Array:
        """Scaled by the size of the second-to-last axis."""
        return self.normal(*shape, scale=gain / np.sqrt(shape[-2]))

    def uniform(self, low: float, high: float, *shape: int) -> Array:
        return jnp.asarray(self.rng.uniform(low, high, shape), jnp.float32)

    def flags(self, p: float, *shape: int) -> Array:
        return jnp.asarray(self.rng.random(shape, np.float32) < p)

    def ints(self, low: int, high: int, *shape: int) -> Array:
        return jnp.asarray(self.rng.integers(low, high, shape), jnp.int32)


def layer_norm(x: Array, gain: Array, shift: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * gain + shift


def rk4(field: Callable[[Array], Array], y: Array, dt: float) -> Array:
    k1 = field(y)
    k2 = field(y + dt / 2 * k1)
    k3 = field(y + dt / 2 * k2)
    k4 = field(y + dt * k3)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
