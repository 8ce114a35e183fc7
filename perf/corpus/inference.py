"""Inference and dynamic programs."""

# ruff: noqa: E731

import jax
import jax.numpy as jnp
import numpy as np

from .registry import Problem, case
from .support import Draw


@case
def kalman_filter(small: bool) -> Problem:
    """A linear Gaussian filter as in dynamax, with its likelihood, vmapped over series."""
    T, B, N, M = (5, 3, 4, 2) if small else (500, 256, 4, 2)
    d = Draw()

    def run(scan, F, C, q, r, series):
        def step(state, y):
            loglik, mean, cov = state
            S = C @ cov @ C.T + jnp.diag(r)
            loglik += jax.scipy.stats.multivariate_normal.logpdf(y, C @ mean, S)
            gain = jnp.linalg.solve(S, C @ cov).T
            mean, cov = mean + gain @ (y - C @ mean), cov - gain @ S @ gain.T
            return (loglik, F @ mean, F @ cov @ F.T + jnp.diag(q)), mean

        return jax.vmap(lambda ys: scan(step, (0.0, jnp.zeros(N), jnp.eye(N)), ys))(series)

    F = 0.8 * jnp.eye(N) + d.normal(N, N, scale=0.04)
    return run, (F, d.weight(M, N), jnp.full(N, 0.1), jnp.full(M, 0.5), d.normal(B, T, M))


@case
def hmm_forward(small: bool) -> Problem:
    """An HMM filter in the style of dynamax: scaled probabilities, scanning over time indices."""
    T, B, K = (5, 3, 8) if small else (1000, 64, 32)
    d = Draw()

    def run(scan, logits, batch):
        A = jax.nn.softmax(logits)

        def one(logliks):
            def step(state, t):
                total, prior = state
                peak = logliks[t].max()
                joint = prior * jnp.exp(logliks[t] - peak)
                evidence = joint.sum()
                posterior = joint / evidence
                return (total + jnp.log(evidence) + peak, A.T @ posterior), posterior

            (total, _), filtered = scan(step, (0.0, jnp.full(K, 1 / K)), jnp.arange(T))
            return total, filtered

        return jax.vmap(one)(batch)

    return run, (d.normal(K, K), d.normal(B, T, K))


@case
def viterbi(small: bool) -> Problem:
    """Viterbi decoding: a max-plus pass, then a second scan that follows the pointers back."""
    T, B, K = (5, 3, 8) if small else (1000, 64, 32)
    d = Draw()

    def run(scan, log_A, batch):
        def one(logliks):
            def forward(best, loglik):
                options = best[:, None] + log_A
                return options.max(0) + loglik, options.argmax(0)

            best, pointers = scan(forward, logliks[0], logliks[1:])
            first, rest = scan(lambda s, row: (row[s], s), best.argmax(), pointers, reverse=True)
            return best.max(), jnp.append(first, rest)

        return jax.vmap(one)(batch)

    return run, (d.normal(K, K), d.normal(B, T, K))


@case
def ctc_forward(small: bool) -> Problem:
    """The CTC loss of speech recognition (as optax offers): log-sums of a state and its shifts."""
    T, B, L, V = (8, 2, 3, 5) if small else (500, 32, 100, 32)
    d, never = Draw(), -1e5
    states = jnp.zeros((B, 2 * L + 1), jnp.int32).at[:, 1::2].set(d.ints(1, V, B, L))
    may_skip = (states != 0) & (states != jnp.roll(states, 2, axis=1))
    shift = lambda a, n: jnp.pad(a[:, :-n], ((0, 0), (n, 0)), constant_values=never)

    def run(scan, logits):
        emitted = jnp.take_along_axis(jax.nn.log_softmax(logits), states[None], axis=2)

        def step(alpha, emit):
            stay_or_step = jnp.logaddexp(alpha, shift(alpha, 1))
            return emit + jnp.logaddexp(
                stay_or_step, jnp.where(may_skip, shift(alpha, 2), never)
            ), None

        alpha, _ = scan(step, jnp.where(jnp.arange(2 * L + 1) < 2, emitted[0], never), emitted[1:])
        return -jnp.logaddexp(alpha[:, -1], alpha[:, -2])

    return run, (d.normal(T, B, V),)


@case
def greedy_decode(small: bool) -> Problem:
    """A seq2seq decoder at inference: embed the last token, a GRU, logits, argmax, stop at EOS."""
    import flax.linen as nn

    T, B, H, E, V = (5, 3, 16, 8, 11) if small else (128, 32, 256, 64, 128)
    d = Draw()
    cell = nn.GRUCell(features=H)
    gru = cell.init(jax.random.key(0), jnp.zeros((B, H)), jnp.zeros((B, E)))

    def run(scan, gru, table, head, h0):
        def step(state, _):
            h, token, finished = state
            h, out = cell.apply(gru, h, table[token])
            logits = out @ head
            token = jnp.where(finished, 0, logits.argmax(-1))
            return (h, token, finished | (token == 2)), (token, logits)

        return scan(step, (h0, jnp.ones(B, jnp.int32), jnp.zeros(B, bool)), None, length=T)[1]

    return run, (gru, d.normal(V, E), d.weight(H, V), d.normal(B, H))


@case
def crf_forward(small: bool) -> Problem:
    """The partition function of a linear-chain CRF tagger (pytorch-crf), on padded sentences."""
    T, B, K = (6, 3, 5) if small else (256, 64, 48)
    d = Draw()
    mask = jnp.arange(T)[:, None] < d.ints(T // 2, T + 1, B)

    def run(scan, transitions, start, end, emissions):
        def step(score, inputs):
            emission, valid = inputs
            paths = score[:, :, None] + transitions + emission[:, None, :]
            return jnp.where(valid[:, None], jax.nn.logsumexp(paths, axis=1), score), None

        score, _ = scan(step, start + emissions[0], (emissions[1:], mask[1:]))
        return jax.nn.logsumexp(score + end, axis=1)

    return run, (d.normal(K, K), d.normal(K), d.normal(K), d.normal(T, B, K))


@case
def soft_alignment(small: bool) -> Problem:
    """Soft-DTW between pairs of sequences, one anti-diagonal of the table at a time."""
    B, N, M, D = (3, 5, 6, 2) if small else (64, 300, 350, 16)
    d, gamma, far = Draw(), 1.0, 1e8
    rows = np.arange(N)
    columns = np.arange(N + M - 1)[:, None] - rows
    inside = (columns >= 0) & (columns < M)

    def run(scan, xs, ys):
        def distance(x, y):
            cost = (x**2).sum(-1)[:, None] + (y**2).sum(-1) - 2 * x @ y.T
            diagonals = jnp.where(inside, cost[rows, columns.clip(0, M - 1)], far)

            def step(state, diagonal):
                two_ago, one_ago = state
                moves = jnp.stack([two_ago[:-1], one_ago[:-1], one_ago[1:]])
                best = diagonal - gamma * jax.nn.logsumexp(-moves / gamma, axis=0)
                return (one_ago, jnp.pad(best, (1, 0), constant_values=far)), None

            border = jnp.full(N + 1, far)
            (_, last), _ = scan(step, (border.at[0].set(0.0), border), diagonals)
            return last[-1]

        return jax.vmap(distance)(xs, ys)

    return run, (d.normal(B, N, D, scale=D**-0.5), d.normal(B, M, D, scale=D**-0.5))
