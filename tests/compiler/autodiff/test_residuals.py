"""What a forward loop saves for its backward loop, and how much memory that takes."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.autodiff import residuals
from pallas_ops._compiler.lowering import choice, primitive
from pallas_ops._runtime.failures import ObstacleError
from tests import scan_cells as cells
from tests.rnn_support import Call
from tests.rows_support import H0, B, H, assert_matches, check, compiled, like, looped, trained
from tests.scan_cells import lstm_layer, rows, scanned, select_step
from tests.support import ON_GPU, RECURRENT_KERNELS, assert_close, launches, normal


def _refuse(*_, **__):
    raise ObstacleError("this test says so")


def test_a_forward_pass_that_falls_back_saves_true_residuals(any_gpu, monkeypatch, log):
    function = looped(lambda h, x: (jnp.sin(h * x) + jnp.roll(h, 1, 1) / 2, h))
    xs = normal(2, (40, B, H))
    with monkeypatch.context() as patch:
        patch.setattr("pallas_ops._compiler.lowering.primitive.decide", _refuse)
        results, pull = jax.jit(lambda *a: jax.vjp(functools.partial(function, po.scan), *a))(
            H0, xs
        )
    assert any("this test says so" in each for each in log())
    backward = jax.jit(lambda pull, results: pull(results)).lower(pull, results).compile()
    assert launches(backward, "triton") == 1
    expected, pull_expected = jax.vjp(functools.partial(function, lax.scan), H0, xs)
    assert_matches(backward(pull, results), pull_expected(expected), 1e-4)


@pytest.mark.parametrize("function", [lstm_layer, scanned(select_step)])
def test_a_forward_pass_with_weights_that_falls_back_saves_true_residuals(
    auto_has_kernels, function, log
):
    def forward(*args):
        return jax.vjp(functools.partial(function, backend="auto"), *args)

    args = cells.W, cells.H0, rows(2, 12, cells.B, cells.H)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            primitive, "choice", mock.Mock(wraps=choice, why_slower=lambda *_: "this test says so")
        )
        results, pull = jax.jit(forward)(*args)
    assert any("this test says so" in each for each in log())
    backward = jax.jit(lambda pull, results: pull(results)).lower(pull, results).compile()
    assert max(launches(backward, each) for each in ("mosaic", "triton")) == 1
    expected, pull_expected = jax.vjp(functools.partial(function, backend="reference"), *args)
    assert_close(backward(pull, results), pull_expected(expected), 1e-2)


def delta_rule(scan, queries, keys, values, reverse=False):
    def step(state, inputs):
        query, key, value = inputs
        error = value - jnp.einsum("bk,bkv->bv", key, state)
        state += key[:, :, None] * error[:, None]
        return state, (jnp.einsum("bk,bkv->bv", query, state), jnp.log(0 * error))

    _, rows, size = keys.shape
    last, (outputs, _) = scan(
        step, jnp.zeros((rows, size, size)), (queries, keys, values), reverse=reverse
    )
    return last, outputs


@pytest.mark.parametrize(("length", "reverse"), [(8, False), (11, True)])
def test_a_matrix_state_is_saved_only_now_and_then(monkeypatch, length, reverse):
    monkeypatch.setattr(residuals, "_CHECKPOINTS", 2)
    monkeypatch.setattr(residuals, "_LEAST_CHECKPOINTED", 0)
    args = [normal(seed, (length, 2, 16), scale=0.2) for seed in range(3)]
    check(trained(functools.partial(delta_rule, reverse=reverse)), *args, kernels=3, lanes=16)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [24, 128])
def test_training_a_matrix_state_takes_no_more_memory_than_lax_scan(size):
    ours, theirs = (
        compiled(trained(delta_rule), scan, *[like(512, 32, size)] * 3).memory_analysis()
        for scan in (po.scan, lax.scan)
    )
    assert ours.temp_size_in_bytes <= theirs.temp_size_in_bytes


@pytest.mark.parametrize("is_cell", [False, True])
def test_only_a_cell_copies_its_states_from_its_outputs(is_cell):
    def loss(w, xs):
        def step(h, x):
            return (jnp.sin(x + h @ w if is_cell else x * h),) * 2

        return po.scan(step, xs[0], xs, backend="triton")[1].sum()

    program = jax.make_jaxpr(jax.grad(loss, (0, 1)))(like(32, 32), like(5, 4, 32))
    assert ("concatenate" in str(program)) == is_cell


@pytest.mark.parametrize(
    ("cell", "saved"), [("rnn_relu", 0), ("rnn_tanh", 2), ("gru", 8), ("lstm", 12)]
)
def test_bytes_that_a_layer_saves_for_each_output(cell, saved):
    def kept(length):
        x, _, params, *_ = Call(length, hidden=64, cell=cell, dtype="bfloat16").arrays()
        layer = lambda x, params: getattr(po, cell)(x, None, params, backend="mosaic")[0]
        output, pull = jax.eval_shape(functools.partial(jax.vjp, layer), x, params)
        held = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(pull))
        return np.array([held - x.nbytes - 2 * output.size, output.size])

    more_bytes, more_outputs = kept(20) - kept(10)
    assert more_bytes == saved * more_outputs


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
def test_a_layers_training_memory_is_linear_in_the_sequence(backend):
    length, batch, hidden = 512, 16, 64
    x, _, params, *_ = Call(length, batch, hidden, hidden).arrays()
    gradient = jax.grad(
        lambda params: (po.rnn_relu(x, None, params, backend=backend)[0] ** 2).sum()
    )
    memory = jax.jit(gradient).lower(params).compile().memory_analysis()
    # The rest is cuBLAS's workspace.
    assert memory.temp_size_in_bytes < 6 * x.nbytes + ON_GPU * 2**25
