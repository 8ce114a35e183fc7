"""Other cells than ReLU run forward and backward on the same two kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._core.backends import Operator
from pallas_ops._recurrence import engine, graph, loop, step
from pallas_ops._rnn.api import _ReluCell

from .support import (
    RECURRENT_KERNELS,
    assert_close,
    lower_for_cuda,
    lowered_kernels,
    normal,
    run,
    tolerance,
    with_gradients,
)


def lstm(values):
    h, c = values.carries
    i, f, g, o = (z + x for z, x in zip(values.products, values.inputs, strict=True))
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = (jax.nn.sigmoid(o) * jnp.tanh(c)).astype(h.dtype)
    return [h, c], [h]


def gru(values):
    (h,), (z_r, z_u, z_n), (x_r, x_u, x_n) = values.carries, values.products, values.inputs
    reset, update = jax.nn.sigmoid(z_r + x_r), jax.nn.sigmoid(z_u + x_u)
    new = jnp.tanh(x_n + reset * (z_n + values.constants[0]))
    h = jnp.where(values.flags[0], ((1 - update) * new + update * h).astype(h.dtype), h)
    return [h], [h]


@jax.custom_vjp
def steep(x):
    return jnp.tanh(x)


steep.defvjp(lambda x: (steep(x), x), lambda x, d: (2 * d / (1 + jnp.abs(x)) ** 2,))


def every_operation(values):
    (h, v), (z,), (x,) = values.carries, values.products, values.inputs
    v = 0.5 * v + z - x + jnp.log(jnp.exp(-jnp.square(z)) + 1) + lax.rsqrt(2 + v * v)
    inside = (x <= 1) & ~(x < -1) | (x == 2) | (x != x)
    v = jnp.where(inside, jnp.clip(v, -9, 9), jnp.sqrt(1 + v**2))
    h = jax.jit(steep)(v).astype(h.dtype)
    return [h, v], [h, v * (x > 0)]


def arrays_for(cell, hidden, dtype, length=4, batch=3):
    gates = {lstm: 4, gru: 3}.get(cell, 1)
    extra = [normal(1, (batch, hidden))]
    return loop.Arrays(
        normal(0, (gates * hidden, hidden), dtype, hidden**-0.5),
        [normal(2, (batch, hidden), dtype), *([] if cell is gru else extra)],
        extra if cell is gru else [],
        [normal(3, (length, batch, gates * hidden), dtype)],
        [normal(4, (length, batch)) > -0.5] if cell is gru else [],
    )


def recurrence(cell, reverse=False):
    def function(arrays, backend):
        described = loop.describe(cell, arrays, lax.Precision.DEFAULT)
        choice = Operator("test", engine.BACKENDS).choose(backend, described, arrays)
        if choice is None:
            return loop.scan(described, arrays, reverse)
        return engine.run(choice, described, arrays, reverse)

    return function


CELLS = [(lstm, 128, "bfloat16"), (gru, 20, "float32"), (every_operation, 40, "float16")]


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@pytest.mark.parametrize(("cell", "hidden", "dtype"), CELLS)
def test_cell_matches_scan(backend, cell, hidden, dtype):
    function, arrays = (
        with_gradients(recurrence(cell, cell is gru)),
        arrays_for(cell, hidden, dtype),
    )
    actual = run(function, arrays, backend=backend, kernels=2)
    assert_close(actual, run(function, arrays, backend="reference"), 2 * tolerance(dtype))


@pytest.mark.uninterpreted
@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@pytest.mark.parametrize(("cell", "hidden", "dtype"), CELLS)
def test_cell_lowers(backend, cell, hidden, dtype):
    function = with_gradients(recurrence(cell))
    text = lower_for_cuda(
        lambda arrays: function(arrays, backend=backend), arrays_for(cell, hidden, dtype)
    )
    assert lowered_kernels(text, backend) == 2


def test_triton_has_every_operation():
    from pallas_ops._recurrence import triton_source

    assert triton_source._TEMPLATES.keys() == graph.OPERATIONS


def test_relu_saves_nothing_beyond_its_output():
    bfloat16 = np.dtype(jnp.bfloat16)
    signature = loop.Signature(1, 1, (bfloat16,), (graph.FLOAT32,), (loop.Stream(bfloat16, 1),), 0)
    training = step.compile_training(_ReluCell(False, False), signature)
    assert len(training.forward.outputs) == len(training.backward.outputs) == 1
    assert training.inputs_read == ()


def test_unknown_primitive_is_named():
    def cell(values):
        return [jnp.arcsinh(values.products[0]), values.carries[1]], [values.products[0]]

    with pytest.raises(po.UnsupportedError, match="the cell uses asinh"):
        recurrence(cell)(arrays_for(cell, 8, "float32"), "triton")
