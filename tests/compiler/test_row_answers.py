"""Dynamic programs against answers that no scan produced."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from tests.rows_support import LANES, on_rows
from tests.support import normal

each_strategy = pytest.mark.parametrize("strategy", ["thread", "warp"])


def markov_model(states=5, steps=5):
    transitions = special.log_softmax(normal(0, (states, states)), 1)
    transitions[0, 2] = transitions[3, 1] = -np.inf
    emissions = normal(1, (steps, states))
    paths = np.array(list(itertools.product(range(states), repeat=steps)))
    scores = np.float64(emissions)[np.arange(steps), paths].sum(1)
    return transitions, emissions, paths, scores + transitions[paths[:, :-1], paths[:, 1:]].sum(1)


@each_strategy
def test_likelihood_and_posteriors_by_enumeration(strategy):
    def likelihood(scan, transitions, emissions):
        def step(alpha, emission):
            return jax.nn.logsumexp(alpha[:, None] + transitions, 0) + emission, None

        return jax.nn.logsumexp(scan(step, emissions[0], emissions[1:])[0])

    def function(scan, *args):
        return jax.value_and_grad(likelihood, 2)(scan, *args)

    transitions, emissions, paths, scores = markov_model()
    total, posteriors = on_rows(function, transitions, emissions, strategy=strategy, kernels=2)
    np.testing.assert_allclose(total, special.logsumexp(scores), rtol=1e-6)
    expected = np.einsum("p,ptk->tk", special.softmax(scores), np.eye(5)[paths])
    np.testing.assert_allclose(posteriors, expected, atol=1e-6)


@each_strategy
def test_best_path_by_enumeration(strategy):
    def viterbi(scan, transitions, emissions):
        def step(best, emission):
            options = best[:, None] + transitions
            return options.max(0) + emission, options.argmax(0)

        best, pointers = scan(step, emissions[0], emissions[1:])
        first, rest = scan(
            lambda state, row: (row[state], state), best.argmax(), pointers, reverse=True
        )
        return best.max(), jnp.append(first, rest)

    transitions, emissions, paths, scores = markov_model()
    score, path = on_rows(viterbi, transitions, emissions, strategy=strategy, kernels=2)
    np.testing.assert_array_equal(path, paths[scores.argmax()])
    np.testing.assert_allclose(score, scores.max(), rtol=1e-6)


def ctc_losses(scan, logits, labels):
    """For logits of (T, B, classes), where class 0 is the blank."""
    states = jnp.zeros((len(labels), 2 * labels.shape[1] + 1), int).at[:, 1::2].set(labels)
    may_skip = (states != 0) & (states != jnp.roll(states, 2, 1))
    emissions = jnp.take_along_axis(jax.nn.log_softmax(logits), states[None], 2)

    def step(alpha, emission):
        padded = jnp.pad(alpha, [(0, 0), (2, 0)], constant_values=-1e30)
        skipped = jnp.where(may_skip, padded[:, :-2], -1e30)
        return jnp.logaddexp(jnp.logaddexp(alpha, padded[:, 1:-1]), skipped) + emission, None

    alpha, _ = scan(step, emissions[0].at[:, 2:].set(-1e30), emissions[1:])
    return -jax.nn.logsumexp(alpha[:, -2:], 1)


@each_strategy
def test_ctc_by_enumeration(strategy):
    logits, labels = normal(0, (6, 2, 3)), np.array([[1, 2, 2], [2, 1, 2]])
    probabilities, expected = special.softmax(np.float64(logits), 2), np.zeros(2)
    for path in itertools.product(range(3), repeat=6):
        spelled = [each for each, _ in itertools.groupby(path) if each]
        expected += probabilities[np.arange(6), :, path].prod(0) * [
            spelled == list(each) for each in labels
        ]
    actual = on_rows(ctc_losses, logits, labels, strategy=strategy)
    np.testing.assert_allclose(actual, -np.log(expected), rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", LANES)
def test_ctc_against_pytorch(strategy):
    torch = pytest.importorskip("torch")
    steps, rows, count = 120, 9, 35
    logits = normal(0, (steps, rows, 20))
    labels = np.random.default_rng(1).integers(1, 20, (rows, count))

    def function(scan, logits):
        losses, pull = jax.vjp(lambda logits: ctc_losses(scan, logits, labels), logits)
        return losses, *pull(jnp.ones(rows))

    given = torch.tensor(logits, device="cuda", dtype=torch.float64, requires_grad=True)
    lengths = [steps] * rows, [count] * rows
    expected = torch.nn.functional.ctc_loss(
        given.log_softmax(2), torch.tensor(labels, device="cuda"), *lengths, reduction="none"
    )
    expected.sum().backward()
    losses, gradient = on_rows(function, logits, strategy=strategy, kernels=2)
    np.testing.assert_allclose(losses, expected.detach().cpu(), rtol=1e-5)
    np.testing.assert_allclose(gradient, given.grad.cpu(), atol=5e-4)
