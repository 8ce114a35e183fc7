"""Bayesian inference with NumPyro and BlackJAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..corpus.registry import Problem
from ..corpus.support import Draw
from .registry import fused, workload


def logistic_data(small: bool, count: int = 1000) -> tuple[Array, Array]:
    N, D = (12, 3) if small else (count, 25)
    d = Draw(1)
    x = d.normal(N, D)
    return x, 1.0 * (d.uniform(0, 1, N) < jax.nn.sigmoid(x @ d.normal(D, scale=0.4)))


def logistic_density(x: Array, y: Array) -> Callable[[Array], Array]:
    def density(w):
        z = x @ w
        return jnp.sum(y * z - jax.nn.softplus(z)) - 0.5 * jnp.sum(w**2)

    return density


def logistic_model(x: Array, y: Array) -> None:
    import numpyro
    import numpyro.distributions as dist

    w = numpyro.sample("w", dist.Normal(0, 1).expand([x.shape[1]]).to_event(1))
    b = numpyro.sample("b", dist.Normal(0, 2))
    with numpyro.plate("rows", x.shape[0]):
        numpyro.sample("y", dist.Bernoulli(logits=x @ w + b), obs=y)


def numpyro_nuts(
    model: Callable[..., None], chains: int, draws: int, depth: int
) -> Callable[..., Any]:
    from numpyro.infer import MCMC, NUTS

    def sample(*data):
        mcmc = MCMC(
            NUTS(model, max_tree_depth=depth),
            num_warmup=draws,
            num_samples=draws,
            num_chains=chains,
            chain_method="vectorized",
            progress_bar=False,
        )
        mcmc.run(jax.random.key(0), *data)
        return mcmc.get_samples()

    return sample


@workload(needs=["numpyro"], has_gradients=False, is_loose=True)
def numpyro_nuts_schools(small: bool) -> Problem:
    """NumPyro's NUTS on a non-centred hierarchical model of eight groups, in four chains."""
    import numpyro
    import numpyro.distributions as dist

    def model(effects, errors):
        mean, spread = (
            numpyro.sample("mean", dist.Normal(0, 5)),
            numpyro.sample("spread", dist.HalfCauchy(5)),
        )
        with numpyro.plate("groups", 8):
            offset = numpyro.sample("offset", dist.Normal(0, 1))
            numpyro.sample("effects", dist.Normal(mean + spread * offset, errors), obs=effects)

    d, sample = Draw(), numpyro_nuts(model, *((2, 3, 3) if small else (4, 100, 10)))
    return fused(sample), (8 + d.normal(8, scale=10), d.uniform(9, 18, 8))


@workload(needs=["numpyro"], has_gradients=False, is_loose=True)
def numpyro_nuts_logistic(small: bool) -> Problem:
    """NumPyro's MCMC(NUTS) on logistic regression, N=1000 and D=25, four vectorized chains."""
    x, y = logistic_data(small)
    sample = numpyro_nuts(logistic_model, *((2, 3, 3) if small else (4, 100, 10)))
    return (lambda fuse, x: fuse(sample)(x, y)), (x,)


@workload(needs=["numpyro"], has_gradients=False, is_loose=True)
def numpyro_nuts_many_data(small: bool) -> Problem:
    """NumPyro's MCMC(NUTS) on logistic regression, N=20,000 and D=25, four vectorized chains."""
    x, y = logistic_data(small, 20_000)
    sample = numpyro_nuts(logistic_model, *((2, 3, 3) if small else (4, 100, 10)))
    return (lambda fuse, x: fuse(sample)(x, y)), (x,)


@workload(needs=["numpyro"], has_gradients=False, is_loose=True)
def numpyro_mcmc_run(small: bool) -> Problem:
    """One NumPyro chain through MCMC.run."""
    import numpyro
    import numpyro.distributions as dist

    def model(wins, trials):
        mean, spread = (
            numpyro.sample("mean", dist.Normal(0, 1)),
            numpyro.sample("spread", dist.LogNormal(0, 0.5)),
        )
        z = numpyro.sample("z", dist.Normal(jnp.zeros(4), 1))
        numpyro.factor(
            "wins", (wins * (mean + spread * z) - trials * jax.nn.softplus(mean + spread * z)).sum()
        )

    def f(wins, trials):
        n = 2 if small else 50
        chain = numpyro.infer.MCMC(
            numpyro.infer.NUTS(model), num_warmup=n, num_samples=n, progress_bar=False
        )
        chain.run(jax.random.key(0), wins, trials)
        return chain.get_samples()

    return fused(f), (jnp.array([2.0, 3, 11, 8]), jnp.array([18.0, 22, 30, 33]))


@workload(needs=["numpyro"], has_gradients=False)
def numpyro_svi(small: bool) -> Problem:
    """NumPyro's SVI.run with an AutoNormal guide and Adam, on a logistic regression."""
    import numpyro
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    x, y = logistic_data(small)

    def fit(x):
        svi = SVI(
            logistic_model,
            autoguide.AutoNormal(logistic_model),
            numpyro.optim.Adam(0.01),
            Trace_ELBO(),
        )
        result = svi.run(jax.random.key(0), 4 if small else 2000, x, y, progress_bar=False)
        return result.params, result.losses

    return fused(fit), (x,)


def chain_of(step: Callable[..., Any], state: Any, key: Array, draws: int) -> Array:
    def advance(state, key):
        state, _ = step(key, state)
        return state, state.position

    return lax.scan(advance, state, jax.random.split(key, draws))[1]


@workload(needs=["blackjax"], has_gradients=False, is_loose=True)
def blackjax_hmc(small: bool) -> Problem:
    """BlackJAX's HMC with 16 leapfrog steps on a logistic regression, in 64 chains."""
    import blackjax

    (x, y), (C, draws, leaps) = logistic_data(small), (2, 4, 2) if small else (64, 500, 16)
    keys = jax.random.split(jax.random.key(0), C)

    def sample(x, key, start):
        hmc = blackjax.hmc(logistic_density(x, y), 0.02, jnp.ones(x.shape[1]), leaps)
        return chain_of(hmc.step, hmc.init(start), key, draws)

    return (lambda fuse, x, starts: fuse(jax.vmap(sample, (None, 0, 0)))(x, keys, starts)), (
        x,
        Draw().normal(C, x.shape[1], scale=0.1),
    )


@workload(needs=["blackjax"], has_gradients=False, is_loose=True)
def blackjax_mclmc(small: bool) -> Problem:
    """BlackJAX's MCLMC through run_inference_algorithm, on a curved 100-dimensional target."""
    import blackjax

    C, D, draws = (2, 4, 4) if small else (16, 100, 2000)
    keys = jax.random.split(jax.random.key(0), C)

    def density(q):
        a, b = q[: D // 2], q[D // 2 :]
        return -0.5 * jnp.sum((a - 1) ** 2 + (b - 0.3 * a**2) ** 2)

    def sample(key, start):
        method = blackjax.mclmc(density, L=10.0, step_size=0.5)
        return blackjax.util.run_inference_algorithm(
            key, method, draws, initial_position=start, transform=lambda s, _: s.position
        )[1]

    return (lambda fuse, starts: fuse(jax.vmap(sample))(keys, starts)), (Draw().normal(C, D),)
