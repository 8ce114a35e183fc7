"""Fits a Kalman filter to Seattle's daily high and low temperatures by gradient descent.

The records are NOAA's (public domain), for 2012 to 2015, as the vega-datasets package ships them
(MIT, github.com/altair-viz/vega_datasets). Each year is one series, and the last is held out.
Then the same filter runs over one long series: every hour of 2010 in Seattle and San Francisco.
"""

import functools
import sys
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.linalg import block_diag, cho_factor, cho_solve

import pallas_ops as po

DAYS, HOURS, STEPS = 365, 24, 300
OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.05, STEPS))

# The state is a point that circles once a year, and the weather's departure from the season, in the
# high and in the low. This first guess knows nothing of Seattle but that January is cold.
GUESS = {
    "average": np.array([10.0, 10.0]),
    "seasonal": np.array([[5.0, 0.0], [5.0, 0.0]]),
    "persistence": 0.5 * np.eye(2),
    "shocks": np.eye(2),
    "log_drift": np.array(-3.0),
    "log_noise": np.zeros(2),
}


# Hours are closer to each other than days are, and the point now circles once a day.
HOURLY = GUESS | {
    "average": np.array([11.0, 14.0]),
    "seasonal": np.array([[2.0, 1.5], [2.0, 1.5]]),
    "persistence": 0.99 * np.eye(2),
    "shocks": 0.2 * np.eye(2),
    "log_drift": np.array(-2.0),
    "log_noise": np.full(2, -2.0),
}


def table(name):
    """Importing the package needs pandas, so this only finds its file."""
    folder = metadata.distribution("vega-datasets").locate_file("vega_datasets/_data")
    return np.genfromtxt(folder / name, None, delimiter=",", names=True)


def load_days():
    """(years, DAYS, 2) in °C."""
    days = table("seattle-weather.csv")
    days = days[~np.char.endswith(days["date"], "02/29")]
    return jnp.asarray(np.stack([days["temp_max"], days["temp_min"]], -1).reshape(-1, DAYS, 2))


def load_hours():
    """(hours, 2) in °C."""
    fahrenheit = np.stack([table(f"{city}-temps.csv")["temp"] for city in ("seattle", "sf")], -1)
    return jnp.asarray((fahrenheit - 32) / 1.8)


def kalman_filter(model, temperatures, period=DAYS):
    """A series' log-likelihood, and each step's forecast from the steps before it."""
    sin, cos = np.sin(2 * np.pi / period), np.cos(2 * np.pi / period)
    F = block_diag(jnp.array([[cos, -sin], [sin, cos]]), model["persistence"])
    Q = block_diag(
        jnp.exp(2 * model["log_drift"]) * jnp.eye(2), model["shocks"] @ model["shocks"].T
    )
    H = jnp.hstack([model["seasonal"], jnp.eye(2)])
    R = jnp.diag(jnp.exp(2 * model["log_noise"]))

    def step(state, observed):
        log_likelihood, mean, cov = state
        forecast = H @ mean + model["average"]
        surprise, S = observed - forecast, H @ cov @ H.T + R
        factor = cho_factor(S, lower=True)
        log_likelihood -= surprise @ cho_solve(factor, surprise) / 2
        log_likelihood -= jnp.log(jnp.diag(factor[0])).sum() + jnp.log(2 * jnp.pi)
        gain = cho_solve(factor, H @ cov).T
        mean, cov = mean + gain @ surprise, cov - gain @ S @ gain.T
        cov = (cov + cov.T) / 2  # or rounding builds up until the factorisation fails
        return (log_likelihood, F @ mean, F @ cov @ F.T + Q), forecast

    new_year = jnp.array([-1.0, 0, 0, 0]), jnp.diag(jnp.array([0.02, 0.02, 9, 9]))
    (log_likelihood, *_), forecasts = jax.lax.scan(step, (0.0, *new_year), temperatures)
    return log_likelihood, forecasts


def evaluate(model, years):
    """The log-likelihood of an average day, and the forecasts."""
    totals, forecasts = jax.vmap(functools.partial(kalman_filter, model))(years)
    return totals.mean() / DAYS, forecasts


def descend(model, state, years):
    gradients = jax.grad(lambda model: -evaluate(model, years)[0])(model)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(model, updates), state


def filter_one_long_series():
    """Returns whether the forecasts beat repeating the last hour."""
    model, hours = jax.tree.map(jnp.asarray, HOURLY), load_hours()
    hourly = functools.partial(kalman_filter, period=HOURS)
    print(f"one series of {len(hours):,} hours:")
    print(po.compare(hourly)(model, hours), flush=True)
    forecasts = jax.jit(po.fuse(hourly))(model, hours)[1]
    error, naive = (rms(each - hours[1:]) for each in (forecasts[1:], hours[:-1]))
    print(f"RMS error of the next hour: {error:.2f} C, repeating the last hour {naive:.2f} C")
    return error < naive


def rms(errors):
    return jnp.sqrt(jnp.mean(errors**2))


def main():
    # TF32 cannot tell the cosine of one day's turn from 1.
    jax.config.update("jax_default_matmul_precision", "highest")
    years, guess = load_days(), jax.tree.map(jnp.asarray, GUESS)
    past, held_out = years[:-1], years[-1:]

    print(f"device: {jax.devices()[0].device_kind}")
    model, state = guess, OPTIMIZER.init(guess)
    print(po.compare(descend)(model, state, past), flush=True)

    step, score = jax.jit(po.fuse(descend)), jax.jit(po.fuse(evaluate))
    for _ in range(STEPS):
        model, state = step(model, state, past)
    before, after = score(guess, past)[0], score(model, past)[0]
    print(f"log-likelihood a day: {before:.3f} before, {after:.3f} after {STEPS} steps")
    forecasts = score(model, held_out)[1]
    error, naive = (rms(each - held_out[:, 1:]) for each in (forecasts[:, 1:], held_out[:, :-1]))
    print(f"held-out RMS error a day ahead: {error:.2f} C, repeating yesterday {naive:.2f} C")
    return 0 if filter_one_long_series() and after > before and error < naive else 1


if __name__ == "__main__":
    sys.exit(main())
