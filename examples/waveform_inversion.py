"""Recovers the speed of sound in a medium from the waves that crossed it.

Sources and receivers ring the area, and gradient descent fits the simulated waves to the recorded
ones. The one line that is not plain JAX is marked. A picture is saved to the path that is given:

    uv run examples/waveform_inversion.py speeds.png
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import pallas_ops as po

HAS_GPU = jax.default_backend() == "gpu"
SIZE, SHOTS, UPDATES = (128, 8, 100) if HAS_GPU else (48, 4, 30)  # cells along each side
STEPS, PERIOD, USUAL_SPEED = 3 * SIZE, SIZE / 4, 0.45  # Speeds are in cells for each step.
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.004, UPDATES), eps=1e-12)

Y, X = np.indices((SIZE, SIZE)) / SIZE - 0.5
DAMPING = np.float32(np.maximum(np.maximum(abs(X), abs(Y)) - 0.4, 0) ** 2 * 20)  # It stops echoes.


def on_a_ring(count):
    angles = 2 * np.pi * np.arange(count) / count
    return np.int32(SIZE * (0.5 + 0.38 * np.stack([np.sin(angles), np.cos(angles)], 1)))


def record(speeds, source):
    """The waves that the receivers record, from a Ricker pulse at the source."""

    def step(state, push):
        before, u = state
        p = jnp.pad(u, 1)
        curvature = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u
        after = (2 * u - (1 - DAMPING) * before + speeds**2 * curvature) / (1 + DAMPING)
        after = after.at[source[0], source[1]].add(push)
        return (u, after), after[*on_a_ring(64).T]

    phases = (np.pi * (np.arange(STEPS, dtype="float32") / PERIOD - 1)) ** 2
    return jax.lax.scan(step, (jnp.zeros_like(speeds),) * 2, (1 - 2 * phases) * np.exp(-phases))[1]


def survey(speeds):
    return jax.vmap(record, (None, 0))(speeds, on_a_ring(SHOTS))


def descend(speeds, state, observed):
    misfit, gradient = jax.value_and_grad(lambda it: ((survey(it) - observed) ** 2).sum())(speeds)
    updates, state = OPTIMIZER.update(gradient * (np.hypot(X, Y) < 0.33), state)
    return optax.apply_updates(speeds, updates), state, misfit


def save_picture(path, true, found):
    figure = Figure(figsize=(8, 4), layout="constrained")
    for axes, title, speeds in zip(
        figure.subplots(1, 2), ("True", "Recovered"), (true, found), strict=True
    ):
        image = axes.imshow(speeds, vmin=true.min(), vmax=true.max(), cmap="RdBu_r")
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, label="cells for each step")
    figure.savefig(path)


def main(path="speeds.png"):
    bump = lambda y, x: np.exp(-((np.hypot(Y - y, X - x) / 0.1) ** 4))  # noqa: E731
    true = np.float32(USUAL_SPEED + 0.04 * (bump(-0.1, 0.08) - bump(0.1, -0.1)))
    observed, speeds = jax.jit(survey)(true), jnp.full(true.shape, USUAL_SPEED, true.dtype)
    state = OPTIMIZER.init(speeds)
    print(f"device: {jax.devices()[0].device_kind}")
    report = po.compare if HAS_GPU else po.explain  # With no GPU there is nothing to time.
    print(report(descend)(speeds, state, observed), flush=True)

    step = jax.jit(po.fuse(descend))  # the one line
    for _ in range(UPDATES):
        speeds, state, _ = step(speeds, state, observed)
    left = np.linalg.norm(speeds - true) / np.linalg.norm(USUAL_SPEED - true)
    print(f"error left in the speeds: {left:.0%}")
    save_picture(path, true, speeds)
    print(f"saved {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
