"""Trains a ReLU RNN on scikit-learn's 8x8 digits, read one pixel at a time."""

import jax
import jax.numpy as jnp
from _training import train_and_report

import pallas_ops as po

HIDDEN = 128


def fused(model, images):
    _, h_n = po.rnn_relu(images.T[:, :, None], None, model["rnn"])
    return h_n[0] @ model["readout"]


def plain(model, images):
    w_ih, w_hh, b_ih, b_hh = model["rnn"]

    def step(h, projected):
        return jax.nn.relu(projected + h @ w_hh.T), None

    projected = images.T[:, :, None] @ w_ih.T + b_ih + b_hh
    h_n, _ = jax.lax.scan(step, jnp.zeros((len(images), HIDDEN)), projected, unroll=8)
    return h_n @ model["readout"]


if __name__ == "__main__":
    keys = jax.random.split(jax.random.key(0), 3)
    w_ih, w_hh = jax.random.normal(keys[0], (HIDDEN, 1)), jax.random.orthogonal(keys[1], HIDDEN)
    model = {
        "rnn": [0.5 * w_ih, w_hh, jnp.zeros(HIDDEN), jnp.zeros(HIDDEN)],
        "readout": jax.random.normal(keys[2], (HIDDEN, 10)) / HIDDEN**0.5,
    }
    train_and_report("po.rnn_relu", fused, plain, model, steps=2000, batch=32, learning_rate=2e-3)
