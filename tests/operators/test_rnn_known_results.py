"""Recurrent layers on inputs whose results are known exactly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.rnn_support import Call, run_unit, unit
from tests.support import ON_GPU, assert_equal, every_backend, run


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_long_sum_is_exact_in_one_launch(backend):
    # Past 2048, TF32 could not count. The interpreter is too slow for the full length.
    length = 10_000 if ON_GPU or backend == "reference" else 200

    def total(x, backend):
        return unit(x, state=10_000.0 - length, backend=backend, precision="highest")[1]

    assert run(total, np.ones(length, np.float32), backend=backend, kernels=1) == 10_000


@every_backend
def test_reverse_direction_starts_at_the_last_valid_step(backend):
    output, h_n = run_unit([10, 20, 99], backend, bidirectional=True, lengths=[2])
    assert_equal(output, [[10, 30, 0], [30, 20, 0]])
    assert_equal(h_n, [30, 30])


@every_backend
def test_reverse_direction_starts_from_the_initial_state(backend):
    output, _ = run_unit([10, 20, 99], backend, state=100.0, bidirectional=True, lengths=[2])
    assert_equal(output[1], [130, 120, 0])


NAN = np.nan


@every_backend
def test_nan_padding_reaches_no_gradient(backend):
    def gradients(x, w_hh, backend):
        def total(x, w_hh):
            return unit(x, w_hh, backend=backend, bidirectional=True, lengths=[2])[0].sum()

        return jax.grad(total, (0, 1))(x, w_hh)

    d_x, d_w = run(gradients, np.float32([10, 20, NAN]), 1.0, backend=backend, kernels=2)
    assert_equal(d_x, [3, 3, 0])
    assert d_w == 30


@every_backend
def test_length_zero_keeps_the_initial_state(backend):
    output, h_n = run_unit(np.ones((3, 2)), backend, state=-7.0, lengths=[3, 0])
    assert_equal(output, [[0, 1, 2], [0, 0, 0]])
    assert_equal(h_n, [2, -7])


@every_backend
def test_nan_and_infinity_pass_on_in_their_own_rows(backend):
    output, _ = run_unit([[1, 1, 1], [NAN, np.inf, 1], [-5, -5, -5]], backend)
    assert_equal(output, [[1, NAN, NAN], [1, np.inf, np.inf], [1, 2, 0]])


@every_backend
def test_slope_at_zero_is_zero(backend):
    def gradient(x, backend):
        return jax.grad(lambda x: unit(x, backend=backend)[1])(x)

    assert_equal(run(gradient, np.float32([0]), backend=backend, kernels=2), [0])


@every_backend
def test_first_and_second_derivatives(backend):
    def derivatives(w_hh, backend):
        first = jax.grad(lambda w_hh: unit(jnp.float32([1, 2, 3]), w_hh, backend=backend)[1])
        return first(w_hh), jax.grad(first)(w_hh)

    assert_equal(run(derivatives, 1.0, backend=backend), [4, 2])


@every_backend
def test_slope_at_zero_is_zero_in_a_second_derivative_too(backend):
    def second(w_hh, backend):
        # The second step's input to ReLU is w_hh - 1, and the third's is 1 + w_hh * relu(w_hh - 1).
        return jax.hessian(lambda w: unit(jnp.float32([1, -1, 1]), w, backend=backend)[1] ** 2)(
            w_hh
        )

    assert run(second, 1.0, backend=backend) == 0


@every_backend
def test_reset_zeroes_the_state_before_its_step(backend):
    resets = np.array([[False, True], [False, False], [True, False]])
    x = [[1, 1], [2, 2], [3, 3]]
    assert_equal(run_unit(x, backend, resets=resets)[0], [[1, 3, 3], [1, 3, 6]])
    assert_equal(run_unit(x, backend, resets=resets, state=NAN)[0], [[NAN, NAN, 3], [1, 3, 6]])


@every_backend
def test_vmap_over_weights_is_one_launch(backend):
    def mapped(w_hh, backend):
        return jax.vmap(lambda w_hh: unit(jnp.float32([1, 2]), w_hh, backend=backend)[1])(w_hh)

    assert_equal(run(mapped, np.float32([0, 1]), backend=backend, kernels=1), [2, 3])


@every_backend
def test_gru_with_no_weights_halves_its_state(backend):
    def outputs(x, backend):
        params = [jnp.zeros((3, 1), x.dtype)] * 2
        return po.gru(x, x[:, :1], params, False, batch_first=True, backend=backend)[0]

    assert_equal(
        run(outputs, jnp.ones((1, 3, 1), "bfloat16"), backend=backend).ravel(), [0.5, 0.25, 0.125]
    )


@every_backend
def test_gru_resets_the_hidden_bias_of_its_new_gate(backend):
    def state(b_hh, backend):
        params = [jnp.zeros((3, 1)), jnp.zeros((3, 1)), jnp.zeros(3), b_hh]
        return po.gru(jnp.zeros((1, 1)), None, params, backend=backend)[1]

    h_n = run(state, np.float32([0, 0, 2]), backend=backend)
    assert h_n.item() == pytest.approx(0.5 * np.tanh(1), rel=1e-6)


@every_backend
def test_lstm_stream_can_be_cut_into_chunks(backend):
    x, _, params, *_ = Call(length=4, cell="lstm", dtype="bfloat16").arrays()

    def both(x, backend):
        lstm = functools.partial(po.lstm, params=params, backend=backend)
        return lstm(x, None)[1], lstm(x[2:], lstm(x[:2], None)[1])[1]

    whole, chunked = run(both, x, backend=backend)
    assert [each.dtype for each in chunked] == [jnp.bfloat16, jnp.float32]
    jax.tree.map(assert_equal, chunked, whole)


def test_dropout_scales_what_it_keeps_and_spares_the_last_layer():
    x, eye, zeros = jnp.ones((50, 20, 10)), jnp.eye(10), jnp.zeros((10, 10))

    def layers(key, dropout=0.75, train=True):
        return po.rnn_relu(x, None, [eye, zeros] * 2, False, 2, dropout, train, key=key)

    output, h_n = layers(jax.random.key(0))
    assert set(np.unique(output)) == {0, 4}
    assert output.mean() == pytest.approx(1, abs=0.06)
    assert_equal(h_n[0], np.ones((20, 10)))
    assert_equal(layers(jax.random.PRNGKey(0))[0], output)
    assert_equal(layers(None, train=False)[0], x)
    assert not layers(jax.random.key(0), dropout=1)[0].any()
