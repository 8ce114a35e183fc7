"""Every operator as a function of `rows`, whose first axis is the batch, and shared `weights`."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po

from .support import MOSAIC

BATCH = 8


@dataclass(frozen=True)
class Subject:
    name: str
    function: Callable  # (rows, weights, backend) -> an array whose first axis splits as the batch
    row_shape: tuple
    weight_shape: tuple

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


KRON = Subject("kron", lambda a, b, backend: po.kron(a, b, backend=backend), (3,), (2, 3))
RNN_RELU = Subject("rnn_relu", _rnn_relu, (3, 2), (2, 2, 2))

KRON_MATMUL = Subject("kron_matmul", _kron_matmul, (12,), (2, 3, 4))
FEATURE_DROPOUT = Subject("feature_dropout", _feature_dropout, (3, 2), (2, 3))

SUBJECTS = [KRON, RNN_RELU, KRON_MATMUL, FEATURE_DROPOUT]
KERNELS = [
    *(pytest.param(each, "triton", id=f"{each.name}-triton") for each in SUBJECTS),
    pytest.param(RNN_RELU, "mosaic", id="rnn_relu-mosaic", marks=MOSAIC.marks),
]
