"""Steps as users write them, and helpers that run steps with weights on tiles.

Each maker in `CELLS` returns (step(params, carry, x), params, init, xs).
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops as po

from .rows_support import plans
from .support import assert_close, normal, run

T, B, H, I = 4, 3, 40, 5  # noqa: E741
CELLS = {}


def cell(maker):
    CELLS[maker.__name__] = maker
    return maker


def weights(seed, *shape, dtype="float32"):
    return normal(seed, shape, dtype, max(shape) ** -0.5)


def rows(seed, *shape, dtype="float32"):
    return normal(seed, shape or (B, H), dtype)


def drawn(*shape):
    """Normal values, seeded by their rank."""
    return jnp.asarray(normal(len(shape), shape))


@jax.custom_jvp
def spike(v):
    return (v >= 1).astype(v.dtype)


spike.defjvp(
    lambda primals, tangents: (spike(*primals), tangents[0] / (1 + abs(primals[0] - 1)) ** 2)
)


@jax.custom_vjp
def clipped_scale(x, gain):
    return x * gain


clipped_scale.defvjp(
    lambda x, gain: (x * gain, (x, gain)),
    lambda saved, g: (jnp.clip(g * saved[1], -0.3, 0.3), (g * saved[0]).sum(0)),
)


@cell
def lstm_on_a_concatenation():
    def step(p, carry, x):
        z = jnp.concatenate([x, carry["h"]], -1) @ p["w"] + p["b"]
        i, f, g, o = jnp.split(z, 4, -1)
        c = jax.nn.sigmoid(f + 1) * carry["c"] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return {"h": h, "c": c}, (h, {"c": c})

    params = {"w": weights(0, I + H, 4 * H), "b": rows(1, 4 * H)}
    return step, params, {"h": rows(2), "c": rows(3)}, rows(4, T, B, I)


@cell
def original_gru_with_masks():
    def step(p, h, now):
        x, mask = now
        drive, gates = x @ p[0].T, jnp.einsum("bh,ghk->bgk", h, p[1])
        r, z = (jax.nn.sigmoid(gates[:, i] + drive[:, i * H : (i + 1) * H]) for i in range(2))
        new = jnp.tanh(drive[:, 2 * H :] + jnp.dot(r * h, p[2]))
        h = jnp.where(mask[:, None], z * h + (1 - z) * new, h)
        return h, h * mask[:, None]

    params = weights(0, 3 * H, I), weights(1, 2, H, H), weights(2, H, H)
    return step, params, rows(3), (rows(4, T, B, I), rows(5, T, B) > -0.5)


@cell
def spiking_with_a_refractory_counter():
    def step(p, carry, x):
        v, wait = carry
        v = jnp.where(wait > 0, 0, p["decay"] * v + p["gain"] * x)
        fired = spike(v)
        wait = jnp.where(fired > 0, 2, jnp.maximum(wait - 1, 0))
        return (v - fired, wait), (fired, fired > 0)

    params = {"decay": jnp.float32(0.5), "gain": 2 + rows(0, H) // 1}
    return (
        step,
        params,
        (jnp.zeros((B, H)), jnp.zeros((B, H), jnp.int32)),
        rows(1, T, B, H) // 0.25 / 4,
    )


@cell
def float32_state_with_bfloat16_weights():
    def step(w, v, x):
        v = 0.9 * v + jnp.dot(jnp.tanh(v).astype(w.dtype), w, preferred_element_type=v.dtype) + x
        return v, v.astype(jnp.bfloat16)

    return step, weights(0, H, H, dtype="bfloat16"), rows(1), rows(2, T, B, H, dtype="bfloat16")


@cell
def custom_vjp_that_is_not_linear():
    def step(gain, v, x):
        v = jax.jit(clipped_scale)(v, gain) + x
        return v, v

    return step, rows(0, H), rows(1), rows(2, T, B, H)


@cell
def no_inputs_and_a_clock():
    def step(p, carry, _):
        h, t = carry
        new = jnp.sin(h @ p + 0.1 * t)
        return (jnp.where(t < np.arange(B, dtype=np.int32)[:, None] + 2, new, h), t + 1), t

    return step, weights(0, H, H), (rows(1), 0), None


@cell
def features_first():
    def step(w, h, x):
        h = jax.nn.gelu(w @ h + x)
        return h, h.T

    return step, weights(0, H, H), rows(1, H, B), rows(2, T, H, B)


@cell
def vmap_inside_the_step():
    def step(w, h, x):
        h = jax.vmap(lambda h, x: jax.nn.silu(w[0] @ h + w[1] @ x))(h, x)
        return h, None

    return step, (weights(0, H, H), weights(1, H, I)), rows(2), rows(3, T, B, I)


@cell
def two_layers_of_different_widths_in_one_carry():
    def step(w, state, x):
        low = jnp.tanh(state[..., :16] @ w[0] + x)
        high = jnp.tanh(jnp.concatenate([low, state[..., 16:]], -1) @ w[1])
        return jnp.concatenate([low, high], -1), high

    params = weights(0, 16, 16), weights(1, 24, 8)
    return step, params, rows(2, 2, B, 24), rows(3, T, 2, B, 16)


@cell
def second_order_filter():
    def step(a, state, x):
        y = x - a[0] * state[:, 0] - a[1] * state[:, 1]
        return jnp.stack([y, state[:, 0]], 1), y

    return step, jnp.array([0.3, -0.2]), rows(0, 70, 2), rows(1, T, 70)


@cell
def scalar_average():
    def step(rate, mean, x):
        mean = mean + rate * (x - mean)
        return mean, mean

    return step, jnp.float32(0.25), 0.0, rows(0, T)


@cell
def readout_and_loss_after_the_loop():
    def step(p, h, x):
        h = jnp.tanh(h @ p[0] + x)
        return h, (jax.nn.log_softmax(h @ p[1]), (h**2).mean(), p[1][0], x)

    return step, (weights(0, H, H), weights(1, H, 7)), rows(2), rows(3, T, B, H)


@cell
def weights_in_the_carry():
    def step(_, carry, x):
        h, w, before = carry
        return (lax.tanh(h @ w + x - before), w, x), h

    return step, (), (rows(0), weights(1, H, H), rows(2)), rows(3, T, B, H)


# For tests of the tiles

W, H0, XS = weights(0, H, H), rows(1), rows(2, T, B, H)


def scanned(step):
    return lambda p, init, xs, backend: po.scan(
        functools.partial(step, p), init, xs, backend=backend
    )


def through_weights(rule):
    return scanned(lambda w, h, x: (jnp.tanh(h @ rule(w) + x), h))


def select_step(w, h, x):
    z = h @ w + x
    return jnp.select([x > 1, x > 0, h > 9], [jnp.tanh(z), z / 2, -z], 0.25), h


def lstm_layer(w, h, xs, backend):
    params = [jnp.tile(w, (4, 1)), jnp.tile(w.T, (4, 1))]
    lengths = np.arange(B) + T - 2
    return po.lstm(xs, (h[None],) * 2, params, False, lengths=lengths, backend=backend)


def check_tiles(function, *args, backend, kernels=2, tolerance=5e-3):
    with plans(rows=8) as launched:
        actual = run(function, *args, backend=backend, kernels=kernels)
    assert "tiles" in [plan.strategy for plan in launched]
    assert_close(actual, run(function, *args, backend="reference"), tolerance)
    return actual
