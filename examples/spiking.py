"""Trains a recurrent spiking network on the digits, shown one row of pixels at a time."""

import functools

import jax
import jax.numpy as jnp
from _training import train_and_report

import pallas_ops as po

HIDDEN, STEPS_PER_ROW = 128, 4


@jax.custom_jvp
def spike(v):
    return (v >= 1).astype(v.dtype)


@spike.defjvp
def surrogate_slope(primals, tangents):
    (v,), (change,) = primals, tangents
    return spike(v), change / (1 + 4 * abs(v - 1)) ** 2


def logits(scan, model, images):
    def step(carry, row):
        v, fired, count = carry
        v = jax.nn.sigmoid(model["leak"]) * (v - fired) + fired @ model["recurrent"]
        v += row @ model["input"] + model["bias"]
        fired = spike(v)
        return (v, fired, count + fired), None

    rows = jnp.repeat(images.reshape(-1, 8, 8).swapaxes(0, 1), STEPS_PER_ROW, axis=0)
    (*_, count), _ = scan(step, (jnp.zeros((len(images), HIDDEN)),) * 3, rows, unroll=8)
    return count / STEPS_PER_ROW @ model["readout"]


if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), 3)
    model = {
        "input": 0.4 * jax.random.normal(keys[0], (8, HIDDEN)),
        "recurrent": 0.5 * jax.random.orthogonal(keys[1], HIDDEN),
        "bias": jnp.zeros(HIDDEN),
        "leak": jnp.linspace(0, 3, HIDDEN),
        "readout": 0.02 * jax.random.normal(keys[2], (HIDDEN, 10)),
    }
    fused, plain = (functools.partial(logits, scan) for scan in (po.scan, jax.lax.scan))
    train_and_report("po.scan", fused, plain, model, steps=1000, batch=32, learning_rate=5e-3)
