"""Fits a predator-prey model to noisy counts, by gradient descent through diffrax's adaptive Tsit5.

A start with the wrong period ends in a local minimum, so thousands descend side by side. The solver
knows nothing of pallas_ops. The one line that does is marked.

    uv run --group solvers examples/predator_prey.py
"""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import pallas_ops as po

HAS_GPU = jax.default_backend() == "gpu"
STARTS, STEPS = 4096 if HAS_GPU else 16, 200  # fits, and updates of each
TRUE_RATES = {"prey's births": 1.1, "predation": 0.4, "predators' births": 0.2, "deaths": 0.7}
YEARS, FIRST_COUNTS, NOISE = np.linspace(0, 20, 41), np.array([8.0, 2.0]), 0.1
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.1, STEPS), b2=0.9)


def growth(_, log_counts, rates):
    """The Lotka-Volterra equations. They are in logarithms, so that no count can turn negative."""
    prey, predators = jnp.exp(log_counts)
    return jnp.stack([rates[0] - rates[1] * predators, rates[2] * prey - rates[3]])


def simulate(rates):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(growth),
        diffrax.Tsit5(),
        t0=YEARS[0],
        t1=YEARS[-1],
        dt0=0.1,
        y0=jnp.log(FIRST_COUNTS),
        args=rates,
        saveat=diffrax.SaveAt(ts=YEARS),
        # A longer trial step can overflow the exponentials.
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-4, dtmax=0.5),
        max_steps=256,
        throw=False,  # a start that the solver gives up on must not stop the others
    ).ys


def loss(log_rates, observed):
    return jnp.mean((simulate(jnp.exp(log_rates)) - observed) ** 2)


def descend(log_rates, state, observed):
    losses, gradients = jax.vmap(jax.value_and_grad(loss), (0, None))(log_rates, observed)
    updates, state = OPTIMIZER.update(jnp.nan_to_num(gradients), state)
    return optax.apply_updates(log_rates, updates), state, losses


def main():
    noise, guesses = jax.random.split(jax.random.key(0))
    observed = simulate(jnp.array([*TRUE_RATES.values()]))
    observed += NOISE * jax.random.normal(noise, observed.shape)
    fits = jax.random.uniform(guesses, (STARTS, 4), minval=np.log(0.1), maxval=np.log(2))
    state = OPTIMIZER.init(fits)
    print(f"device: {jax.devices()[0].device_kind}")
    report = po.compare if HAS_GPU else po.explain  # With no GPU there is nothing to time.
    print(report(descend)(fits, state, observed), flush=True)

    step = jax.jit(po.fuse(descend))  # the one line
    for _ in range(STEPS):
        fits, state, losses = step(fits, state, observed)
    best = jnp.nanargmin(losses)
    print(f"best RMS error: {jnp.sqrt(losses[best]):.3f}, with noise of {NOISE}")
    print(f"{jnp.sum(losses < 1.1 * losses[best])} of {STARTS} starts came as close")
    for (name, true), fitted in zip(TRUE_RATES.items(), jnp.exp(fits[best]), strict=True):
        print(f"{name}: fitted {fitted:.3f}, true {true}")


if __name__ == "__main__":
    main()
