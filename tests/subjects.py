"""Every operator as a function of `rows`, whose first axis is the batch, and shared `weights`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po

from .support import MOSAIC, ON_GPU

BATCH = 8


@dataclass(frozen=True)
class Subject:
    name: str
    function: Callable  # (rows, weights, backend) -> an array whose first axis splits as the batch
    row_shape: tuple
    weight_shape: tuple
    tolerance: float = 3e-3
    is_primary: bool = True  # otherwise it shares its code with another, and meets fewer cases

    def arrays(self, row_axes=(), weight_axes=()):
        """Halves, which TF32 holds exactly."""
        rng = np.random.default_rng(0)
        shapes = (*row_axes, BATCH, *self.row_shape), (*weight_axes, *self.weight_shape)
        return tuple(np.float32(rng.integers(-2, 3, shape) / 2) for shape in shapes)


def _rnn_relu(rows, weights, backend):
    params = [weights[0], weights[1], weights[0, 0], weights[1, 1]]
    lengths = 2 + (rows[:, 0, 0] > 0).astype(jnp.int32)
    return po.rnn_relu(rows, None, params, batch_first=True, lengths=lengths, backend=backend)[0]


def _kron_matmul(rows, weights, backend):
    # The first factor is long enough that the two are not multiplied out.
    return po.kron_matmul(
        [jnp.tile(weights[0, :, :3], (8, 1)), weights[1]], rows.T, backend=backend
    ).T


def _feature_dropout(rows, weights, backend):
    # The key follows the weights, so that mapping over them maps over keys.
    key = jax.random.key((weights > 0).sum())
    return po.feature_dropout(rows, 0.25, key=key, backend=backend) * weights.T[None]


def _lstm(rows, weights, backend):
    params = [weights[0], weights[1], weights[1], weights[0]]
    options = {"bidirectional": True, "batch_first": True, "backend": backend}
    return po.lstm(rows, None, params, False, **options)[0]


def _leaky_rnn(rows, weights, backend):
    # Wide enough for tiles.
    w_ih, w_hh = jnp.tile(weights[0], (9, 1)), jnp.tile(weights[1], (9, 9)) / 16
    x, decay = rows.swapaxes(0, 1), jnp.tile(weights[0, 0], 9)
    outputs, _ = po.leaky_rnn(x, w_ih, w_hh, decay, backend=backend)
    return outputs[..., :2].swapaxes(0, 1)


def _hidden_markov(rows, weights, backend):
    def step(carry, x):
        belief, total = carry
        belief = jax.nn.logsumexp(belief[:, :, None] + weights[None], 1) / 2 + x
        return (belief, total + belief.mean(1)), belief

    start = rows[:, 0], rows[:, 0, 0]
    (_, total), beliefs = po.scan(step, start, rows.swapaxes(0, 1), backend=backend)
    return (beliefs.swapaxes(0, 1) + total[:, None, None]) / 4


def _gru(rows, weights, backend):
    x, (w_ih, w_hh) = (each.astype(jnp.bfloat16) for each in (rows, weights))
    params = [w_ih, w_hh, w_ih[:, 0], w_hh[:, 1]]
    return po.gru(x, None, params, batch_first=True, backend=backend)[0].astype(jnp.float32)


def _linear_scan(rows, weights, backend):
    def step(h, x):
        return (h @ weights / 2 + x,) * 2

    return po.scan(step, jnp.zeros((BATCH, 3)), rows.swapaxes(0, 1), backend=backend)[1]


def _plain_mm(rows, weights, backend):
    a, b = (each.astype(jnp.bfloat16) for each in (rows, weights))
    return po.mm_bf16(a, b, out_dtype="float32", backend=backend)


def _mm_bf16(rows, weights, backend):
    a, b = (each.astype(jnp.bfloat16) for each in (rows, weights))
    return po.mm_bf16(a, b, weights[0], activation="silu", out_dtype="float32", backend=backend)


def _bmm_bf16(rows, weights, backend):
    a = rows.astype(jnp.bfloat16)
    return po.bmm_bf16(a, a, weights[0], out_dtype="float32", backend=backend)


KRON = Subject("kron", lambda a, b, backend: po.kron(a, b, backend=backend), (3,), (2, 3))
KRON_MATMUL = Subject("kron_matmul", _kron_matmul, (12,), (2, 3, 4))
FEATURE_DROPOUT = Subject("feature_dropout", _feature_dropout, (3, 2), (2, 3))
MM = Subject("mm_bf16", _mm_bf16, (8,), (8, 8), tolerance=2e-2)
BMM = Subject("bmm_bf16", _bmm_bf16, (3, 3), (2, 3), 2e-2, is_primary=False)
RNN_RELU = Subject("rnn_relu", _rnn_relu, (3, 2), (2, 2, 2))
LSTM = Subject("lstm", _lstm, (2, 2), (2, 8, 2), 1e-2, is_primary=False)
LEAKY_RNN = Subject("leaky_rnn", _leaky_rnn, (2, 2), (2, 2, 2), tolerance=1e-2)  # on tiles
SCAN = Subject("scan", _hidden_markov, (2, 3), (3, 3), tolerance=1e-4)  # by rows

SUBJECTS = [KRON, RNN_RELU, KRON_MATMUL, FEATURE_DROPOUT, MM, BMM, LSTM, LEAKY_RNN, SCAN]
GRU = Subject("gru", _gru, (2, 2), (2, 6, 2), 2e-2, is_primary=False)  # in bfloat16
LINEAR_IN_ROWS = [
    KRON,
    KRON_MATMUL,
    FEATURE_DROPOUT,
    Subject("mm_bf16", _plain_mm, (8,), (8, 8), tolerance=2e-2),
    Subject("scan", _linear_scan, (2, 3), (3, 3)),
]
# Between them these take every path through the core, so a CPU gives the others fewer cases.
THOROUGH = (
    [each for each in SUBJECTS if each.is_primary] if ON_GPU else [RNN_RELU, FEATURE_DROPOUT, SCAN]
)
TRITON_KERNELS = [pytest.param(each, "triton", id=f"{each.name}-triton") for each in SUBJECTS]
KERNELS = [
    *TRITON_KERNELS,
    *(
        pytest.param(each, "mosaic", id=f"{each.name}-mosaic", marks=MOSAIC.marks)
        for each in (RNN_RELU, MM)
    ),
]
