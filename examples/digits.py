"""Trains a ReLU RNN on scikit-learn's 8x8 digits, read one pixel at a time."""

import functools
import logging
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pallas_ops as po

HIDDEN, BATCH, STEPS = 128, 64, 2000
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(2e-3, STEPS))
)


def fused_rnn(x, params):
    return po.rnn_relu(x, None, params)[1][0]


def plain_rnn(x, params):
    w_ih, w_hh, b_ih, b_hh = params

    def step(h, projected):
        return jax.nn.relu(projected + h @ w_hh.T), None

    return jax.lax.scan(step, jnp.zeros((x.shape[1], HIDDEN)), x @ w_ih.T + b_ih + b_hh, unroll=8)[
        0
    ]


def initial_model(key):
    keys = jax.random.split(key, 3)
    w_ih, w_hh = jax.random.normal(keys[0], (HIDDEN, 1)), jax.random.orthogonal(keys[1], HIDDEN)
    return {
        "rnn": [0.5 * w_ih, w_hh, jnp.zeros(HIDDEN), jnp.zeros(HIDDEN)],
        "readout": jax.random.normal(keys[2], (HIDDEN, 10)) / HIDDEN**0.5,
    }


def logits(rnn, model, images):
    return rnn(images.T[:, :, None], model["rnn"]) @ model["readout"]


@functools.partial(jax.jit, static_argnums=(0, 1))
def train(rnn, steps, state, images, labels):
    def loss(model, rows):
        scores = logits(rnn, model, images[rows])
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels[rows]).mean()

    def step(state, _):
        model, optimizer_state, key = state
        key, draw = jax.random.split(key)
        value, gradients = jax.value_and_grad(loss)(
            model, jax.random.randint(draw, (BATCH,), 0, len(labels))
        )
        updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state)
        return (optax.apply_updates(model, updates), optimizer_state, key), value

    state, losses = jax.lax.scan(step, state, length=steps)
    return state, losses.mean()


def timed_rounds(rnn, rounds, steps, state, data):
    """Yields the state, the mean loss and the milliseconds a step, after each round of steps."""
    for _ in range(rounds):
        start = time.perf_counter()
        state, loss = jax.block_until_ready(train(rnn, steps, state, *data))
        yield state, loss, 1e3 * (time.perf_counter() - start) / steps


def main():
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images / 16, labels, test_size=0.2, random_state=0)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, split)
    data = train_images, train_labels
    model = initial_model(jax.random.key(0))
    start = model, OPTIMIZER.init(model), jax.random.key(1)

    print(f"device: {jax.devices()[0].device_kind}")
    logging.basicConfig(format="backend: %(message)s", stream=sys.stdout)
    logging.getLogger("pallas_ops").setLevel(logging.DEBUG)
    jax.eval_shape(lambda: logits(fused_rnn, model, train_images[:BATCH]))
    logging.getLogger("pallas_ops").setLevel(logging.WARNING)

    steps, times = 50, []
    for state, loss, milliseconds in timed_rounds(fused_rnn, STEPS // steps, steps, start, data):
        model = state[0]
        times.append(milliseconds)
        if len(times) * steps % 500 == 0:
            print(f"step {len(times) * steps:4}  loss {loss:.3f}", flush=True)
    accuracy = (logits(fused_rnn, model, test_images).argmax(-1) == test_labels).mean()
    print(f"test accuracy: {accuracy:.1%}")

    # Medians, since the first round includes compilation.
    fused = statistics.median(times)
    plain = statistics.median(each for *_, each in timed_rounds(plain_rnn, 5, steps, start, data))
    print(f"step time: po.rnn_relu {fused:.3f} ms, lax.scan {plain:.3f} ms ({plain / fused:.1f}x)")


if __name__ == "__main__":
    main()
