"""Trains a recurrent model on scikit-learn's 8x8 digits, and times it beside `lax.scan`."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pallas_ops as po

ROUND = 50  # steps in one jitted call


def train_and_report(name, fused, plain, model, *, steps, batch, learning_rate):
    """`fused(model, images)` and `plain(model, images)` both return ten logits for each image."""
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images / 16, labels, test_size=0.2, random_state=0)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, split)
    schedule = optax.cosine_decay_schedule(learning_rate, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @functools.partial(jax.jit, static_argnums=0)
    def one_round(logits, state):
        def loss(model, rows):
            scores = logits(model, train_images[rows])
            return optax.softmax_cross_entropy_with_integer_labels(
                scores, train_labels[rows]
            ).mean()

        def step(state, _):
            model, optimizer_state, key = state
            key, draw = jax.random.split(key)
            rows = jax.random.randint(draw, (batch,), 0, len(train_labels))
            value, gradients = jax.value_and_grad(loss)(model, rows)
            updates, optimizer_state = optimizer.update(gradients, optimizer_state)
            return (optax.apply_updates(model, updates), optimizer_state, key), value

        state, losses = jax.lax.scan(step, state, length=ROUND)
        return state, losses.mean()

    def train(logits, steps):
        """The model, and the median milliseconds a step, which leaves compilation out."""
        state, times = (model, optimizer.init(model), jax.random.key(1)), []
        for step in range(ROUND, steps + 1, ROUND):
            start = time.perf_counter()
            state, loss = jax.block_until_ready(one_round(logits, state))
            times.append(1e3 * (time.perf_counter() - start) / ROUND)
            if step % 500 == 0:
                print(f"step {step:4}  loss {loss:.3f}", flush=True)
        return state[0], statistics.median(times)

    print(f"device: {jax.devices()[0].device_kind}")
    print(po.explain(fused)(model, train_images[:batch]), flush=True)

    trained, ours = train(fused, steps)
    accuracy = (jax.jit(fused)(trained, test_images).argmax(-1) == test_labels).mean()
    print(f"test accuracy: {accuracy:.1%}")
    if jax.default_backend() == "gpu":  # Elsewhere both are JAX's own loop.
        _, theirs = train(plain, 4 * ROUND)
        print(f"step time: {name} {ours:.3f} ms, lax.scan {theirs:.3f} ms ({theirs / ours:.1f}x)")
