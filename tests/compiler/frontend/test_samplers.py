"""JAX's rejection samplers bit for bit, and NumPyro and BlackJAX against known posteriors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from tests.rows_support import (
    assert_matches,
    check_auto,
    compiled,
    like,
    plans,
    run_fused,
    untouched,
)
from tests.support import ON_GPU, normal

pytestmark = [pytest.mark.source_lines, pytest.mark.usefixtures("any_gpu")]
SHAPES, KEY = np.float32([0.05, 0.7, 1, 2.5, 40]), jax.random.key(0)


@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(jax.random.gamma, marks=pytest.mark.quick),
        jax.random.loggamma,
        jax.random.dirichlet,
        lambda key, a: jax.random.beta(key, a, a[::-1]),
        lambda key, a: jax.random.t(key, 2 + a, a.shape),
    ],
)
def test_gamma_and_its_kin_draw_jaxs_numbers(draw):
    check_auto(lambda fuse, a: fuse(draw)(KEY, a), SHAPES, tolerance=1e-4)


@pytest.mark.quick
def test_poisson_draws_jaxs_numbers_in_both_of_its_loops():
    draws = jax.vmap(jax.random.poisson)
    check_auto(lambda fuse, a: fuse(draws)(jax.random.split(KEY, 5), a), SHAPES, kernels=2)


def test_gamma_keeps_its_own_rules_for_vmap_and_grad():
    def function(fuse, a):
        draws = lambda a: jax.vmap(fuse(jax.random.gamma), (0, None))(jax.random.split(KEY), a)
        return jax.value_and_grad(lambda a: draws(a).sum())(a)

    with plans() as launched:
        actual = compiled(function, po.fuse, SHAPES)(SHAPES)
    assert launched
    assert_matches(actual, function(untouched, SHAPES), 1e-4)


def test_gamma_in_a_step():
    def chain(key):
        step = lambda a, key: (1 + jax.random.gamma(key, a) / 2,) * 2
        return lax.scan(step, 1.0, jax.random.split(key, 3))

    check_auto(lambda fuse, it: fuse(jax.vmap(chain))(it), jax.random.split(KEY, 3), tolerance=1e-4)


DATA = normal(0, (8, 2)) + np.float32([1, -2])
# A unit normal prior and unit normal noise.
MEAN, SPREAD = DATA.sum(0) / 9, 1 / 3


def density(mean):
    return -((DATA - mean) ** 2).sum() / 2 - (mean**2).sum() / 2


def assert_posterior(draws):
    draws = np.reshape(draws, (-1, 2))
    np.testing.assert_allclose(draws.mean(0), MEAN, atol=6 * SPREAD / len(draws) ** 0.5)
    np.testing.assert_allclose(draws.std(0), SPREAD, rtol=6 / len(draws) ** 0.5)


def numpyro_run(kind, chains, warmup, draws, progress_bar=False):
    numpyro = pytest.importorskip("numpyro")

    def model(data):
        mean = numpyro.sample("mean", numpyro.distributions.Normal(jnp.zeros(2)))
        numpyro.sample("data", numpyro.distributions.Normal(mean), obs=data)

    options = {"num_chains": chains, "chain_method": "vectorized", "progress_bar": progress_bar}
    # So short a warm-up would leave some of HMC's chains stuck.
    fixed = {
        "trajectory_length": 0.5,
        "step_size": 0.1,
        "adapt_step_size": False,
        "adapt_mass_matrix": False,
    }
    kernel = numpyro.infer.HMC(model, **fixed) if kind == "HMC" else numpyro.infer.NUTS(model)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=warmup, num_samples=draws, **options)

    def run(fuse, data):
        fuse(mcmc.run)(KEY, data)
        return mcmc.get_samples()["mean"]

    return run


@pytest.mark.libraries
@pytest.mark.parametrize(("kind", "chains"), [("NUTS", 1), ("NUTS", 16), ("HMC", 16)])
def test_numpyro_finds_a_known_posterior_in_an_eager_call(kind, chains):
    with plans() as launched:
        draws = numpyro_run(kind, chains, *(500, 10_000) if ON_GPU else (25, 25))(po.fuse, DATA)
    assert max(plan.scalars for plan in launched) > 1000
    assert_posterior(draws)


@pytest.mark.libraries
@pytest.mark.parametrize("progress_bar", [False, True])
def test_numpyro_makes_the_same_first_draws(progress_bar):
    with plans() as launched:
        draws = numpyro_run("NUTS", 1, 3, 2, progress_bar)(po.fuse, DATA)
    assert max(plan.scalars for plan in launched) > 1000
    assert_matches(draws, numpyro_run("NUTS", 1, 3, 2)(untouched, DATA), 1e-3)


@pytest.mark.libraries
def test_ten_thousand_draws_are_one_kernel():
    report = po.explain(functools.partial(numpyro_run("NUTS", 4, 1000, 10_000), untouched))(
        like(8, 2)
    )
    assert (report[-1].length, report[-1].backend) == (11_000, "triton")


@pytest.mark.libraries
@pytest.mark.parametrize("kind", ["nuts", "hmc"])
def test_blackjax_with_its_warm_up(kind):
    blackjax = pytest.importorskip("blackjax")
    method, options = getattr(blackjax, kind), {"num_integration_steps": 3} if kind == "hmc" else {}

    def chain(key):
        warmup = blackjax.window_adaptation(method, density, **options)
        (state, tuned), _ = warmup.run(key, jnp.zeros(2), 500 if ON_GPU else 25)
        advance = method(density, **tuned).step

        def step(state, key):
            state, _ = advance(key, state)
            return state, state.position

        return lax.scan(step, state, jax.random.split(key, 10_000 if ON_GPU else 20))[1]

    keys = jax.random.split(KEY, 16)
    assert_posterior(run_fused(lambda fuse, it: fuse(jax.vmap(chain))(it), keys, kernels=2))


@pytest.mark.libraries
def test_a_progress_bar_of_jax_tqdm(capfd):
    tqdm = pytest.importorskip("jax_tqdm")
    step = tqdm.scan_tqdm(60)(lambda h, t: (jnp.sin(h + t), h))
    check_auto(lambda fuse, h: fuse(lax.scan)(step, h, jnp.arange(60)), SHAPES)
    jax.effects_barrier()
    assert "60/60" in capfd.readouterr().err
