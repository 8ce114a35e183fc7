"""Samples a Bayesian logistic regression with NumPyro's NUTS, on scikit-learn's breast cancer data.

NumPyro knows nothing of pallas_ops. The one line that does is marked.

    uv run --group solvers examples/nuts.py
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, NUTS
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import pallas_ops as po

HAS_GPU = jax.default_backend() == "gpu"
CHAINS, DRAWS = (4, 300) if HAS_GPU else (2, 100)  # a chain warms up for as many draws as it keeps


def model(features, labels):
    weights = numpyro.sample("weights", dist.Normal(0, 1).expand([features.shape[1]]).to_event(1))
    bias = numpyro.sample("bias", dist.Normal(0, 2))
    with numpyro.plate("tumours", len(features)):
        numpyro.sample("benign", dist.Bernoulli(logits=features @ weights + bias), obs=labels)


def sample(key, features, labels):
    mcmc = MCMC(
        NUTS(model),
        num_warmup=DRAWS,
        num_samples=DRAWS,
        num_chains=CHAINS,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(key, features, labels)
    return mcmc.get_samples(group_by_chain=True)


def main():
    split = train_test_split(*load_breast_cancer(return_X_y=True), test_size=0.2, random_state=0)
    train, test, train_labels, test_labels = map(jnp.asarray, split)
    train, test = ((each - train.mean(0)) / train.std(0) for each in (train, test))
    args = jax.random.key(0), train, train_labels
    print(f"device: {jax.devices()[0].device_kind}")
    report = po.compare if HAS_GPU else po.explain  # With no GPU there is nothing to time.
    print(report(sample)(*args), flush=True)

    draws = jax.jit(po.fuse(sample))(*args)  # the one line
    chances = jax.nn.sigmoid(draws["weights"] @ test.T + draws["bias"][..., None]).mean((0, 1))
    r_hat = max(split_gelman_rubin(each).max() for each in jax.device_get(draws).values())
    print(f"{CHAINS} chains of {DRAWS} draws, largest R-hat {r_hat:.3f}")
    print(f"test accuracy: {jnp.mean((chances > 0.5) == test_labels):.1%}")


if __name__ == "__main__":
    main()
