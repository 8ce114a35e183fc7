"""Trains a Flax model with optax's CTC loss to read strings of scikit-learn's 8x8 digits.

Neither the model nor the loss knows of pallas_ops. The one line that does is marked.
"""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pallas_ops as po

DIGITS, BATCH, STEPS, BLANK = 8, 32, 400, 10  # in a string, strings in a batch, updates, a label


class Reader(nn.Module):
    @nn.compact
    def __call__(self, columns):
        features = nn.relu(nn.Conv(32, 5)(columns))
        both_ways = nn.Bidirectional(nn.RNN(nn.GRUCell(48)), nn.RNN(nn.GRUCell(48)))
        return nn.Dense(BLANK + 1)(both_ways(features))


def strings(key, images, labels, count):
    """Random digits side by side, as (strings, columns, pixels), and their labels."""
    chosen = jax.random.randint(key, (count, DIGITS), 0, len(labels))
    return images[chosen].swapaxes(2, 3).reshape(count, -1, 8), labels[chosen]


def decoded(logits):
    best = logits.argmax(-1).tolist()
    return [[label for label, _ in itertools.groupby(row) if label != BLANK] for row in best]


def edits(got, want):
    row = list(range(len(want) + 1))
    for i, first in enumerate(got, 1):
        above, row = row, [i]
        for j, second in enumerate(want):
            row.append(min(above[j] + (first != second), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def main():
    data = load_digits()
    split = train_test_split(data.images / 16, data.target, test_size=0.2, random_state=0)
    train_images, test_images, train_labels, test_labels = map(jnp.asarray, split)
    model, schedule = Reader(), optax.cosine_decay_schedule(1e-2, STEPS)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    def loss(params, columns, labels):
        logits, no_padding = model.apply(params, columns), jnp.zeros(columns.shape[:2])
        return optax.ctc_loss(logits, no_padding, labels, 0.0 * labels, blank_id=BLANK).mean()

    def train_step(params, state, number):
        batch = strings(jax.random.key(number), train_images, train_labels, BATCH)
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state)
        return optax.apply_updates(params, updates), state

    columns, labels = strings(jax.random.key(STEPS), test_images, test_labels, 500)
    params = jax.jit(model.init)(jax.random.key(0), columns)
    state = optimizer.init(params)
    print(f"device: {jax.devices()[0].device_kind}")
    print(po.compare(train_step)(params, state, jnp.array(0)), flush=True)

    step = jax.jit(po.fuse(train_step))  # the one line
    for number in range(STEPS):
        params, state = step(params, state, number)
    errors = list(map(edits, decoded(jax.jit(model.apply)(params, columns)), labels.tolist()))
    whole, each = errors.count(0) / len(errors), 1 - sum(errors) / labels.size
    print(f"test accuracy: {each:.1%} of digits, {whole:.1%} of whole strings")


if __name__ == "__main__":
    main()
