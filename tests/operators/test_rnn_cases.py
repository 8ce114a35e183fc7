"""Inputs with known results. `unit` is a layer with one input, one unit and weights of 1."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.rnn_support import Call
from tests.support import (
    MOSAIC,
    ON_GPU,
    RECURRENT_KERNELS,
    assert_close,
    assert_equal,
    run,
    with_gradients,
)

every_backend = pytest.mark.parametrize("backend", [*RECURRENT_KERNELS, "reference"])
NAN = np.nan


def unit(x, w_hh=1.0, state=None, *, backend, bidirectional=False, **options):
    """`x` is (T,) or (T, B). The results have no axes of size 1."""
    x, directions = x.reshape(len(x), -1, 1), 1 + bidirectional
    params = [jnp.ones((1, 1)), jnp.full((1, 1), w_hh)] * directions
    hx = None if state is None else jnp.full((directions, x.shape[1], 1), state)
    output, h_n = po.rnn_relu(
        x, hx, params, False, bidirectional=bidirectional, backend=backend, **options
    )
    return output.squeeze().T, h_n.squeeze()


def run_unit(x, backend, **options):
    return run(
        lambda x, backend: unit(x, backend=backend, **options), np.float32(x), backend=backend
    )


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


def test_lstm_state_must_be_a_pair():
    x, (h, c), params, *_ = Call(cell="lstm").arrays()
    with pytest.raises(TypeError, match=r"hx must be None or a pair \(h_0, c_0\), got ndarray"):
        po.lstm(x, h, params)
    with pytest.raises(ValueError, match=r"c_0\) must have shape .*got \(3, 8\)"):
        po.lstm(x, (h, c[0]), params)
    with pytest.raises(ValueError, match=r"w_hh\) must have shape \(3 \* H, H\), got \(32, 8\)"):
        po.gru(x, h, params)


@pytest.mark.parametrize(
    ("cell", "saved"), [("rnn_relu", 0), ("rnn_tanh", 2), ("gru", 8), ("lstm", 12)]
)
def test_bytes_saved_for_each_output(cell, saved):
    def kept(length):
        x, _, params, *_ = Call(length, hidden=64, cell=cell, dtype="bfloat16").arrays()
        layer = lambda x, params: getattr(po, cell)(x, None, params, backend="mosaic")[0]
        output, pull = jax.eval_shape(functools.partial(jax.vjp, layer), x, params)
        held = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(pull))
        return np.array([held - x.nbytes - 2 * output.size, output.size])

    more_bytes, more_outputs = kept(20) - kept(10)
    assert more_bytes == saved * more_outputs


@every_backend
@pytest.mark.parametrize("empty", ["length", "batch", "hidden"])
def test_empty_axis(backend, empty):
    call = Call(**{empty: 0}, lengths=True, resets=True, layers=2)
    x, hx, *_ = arrays = call.arrays()
    (output, h_n), gradients = with_gradients(call.function())(*arrays, backend=backend)
    assert output.shape == (*x.shape[:2], call.hidden)
    assert_equal(h_n, hx)
    assert not any(each.any() for each in gradients[2:])


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_mixed_dtypes_promote(backend):
    x, hx, params, *_ = Call(dtype="bfloat16").arrays()
    output, h_n = po.rnn_relu(x, hx.astype(np.float32), params, backend=backend)
    assert output.dtype == h_n.dtype == jnp.float32
    wide = jax.tree.map(np.float32, (x, hx, params))
    assert_close((output, h_n), po.reference.rnn_relu(*wide), 3e-3)


@pytest.mark.parametrize("backend", [MOSAIC, "triton"])
def test_narrow_arrays_with_64_bit_mode_on(backend):
    call = Call(lengths=True, integers=True)
    x, hx, params, lengths, _ = call.arrays()
    with jax.enable_x64():
        args = x, hx, params, lengths.astype(np.int64), None
        actual = run(with_gradients(call.function()), *args, backend=backend, kernels=2)
        assert_close(actual, run(with_gradients(call.function()), *args, backend="reference"), 3e-3)


def test_lengths_in_a_narrow_dtype():
    _, h_n = run_unit(np.ones((300, 2)), "reference", lengths=np.int8([100, -3]))
    assert_equal(h_n, [100, 0])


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


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
def test_training_memory_is_linear_in_the_sequence(backend):
    length, batch, hidden = 512, 16, 64
    x, _, params, *_ = Call(length, batch, hidden, hidden).arrays()
    gradient = jax.grad(
        lambda params: (po.rnn_relu(x, None, params, backend=backend)[0] ** 2).sum()
    )
    memory = jax.jit(gradient).lower(params).compile().memory_analysis()
    # The rest is cuBLAS's workspace.
    assert memory.temp_size_in_bytes < 6 * x.nbytes + ON_GPU * 2**25


def _change(index, value):
    return lambda params: [*params[:index], value, *params[index + 1 :]]


@pytest.mark.parametrize("backend", ["auto", "mosaic", "triton", "reference"])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones(4)}, ValueError, r"x must have shape .* got \(4,\)"),
        ({"x": np.ones((5, 3, 4), int)}, TypeError, "x must have one of the dtypes .* got int32"),
        ({"x": np.ones((5, 3, 9))}, ValueError, r"params\[0\] \(w_ih.*\(8, 9\), got \(8, 4\)"),
        ({"hx": np.ones((3, 8))}, ValueError, r"hx must have shape .*\(1, 3, 8\), got \(3, 8\)"),
        ({"params": lambda params: params[:3]}, ValueError, "params must hold 4 arrays.* got 3"),
        ({"params": lambda params: dict(enumerate(params))}, TypeError, "flat list.* got dict"),
        ({"params": _change(1, np.ones(8))}, ValueError, r"w_hh\) must have shape \(H, H\)"),
        ({"params": _change(3, np.ones(7))}, ValueError, r"b_hh of layer 0.*\(8,\), got \(7,\)"),
        ({"params": _change(2, None)}, TypeError, r"params\[2\] must be a numeric array"),
        ({"num_layers": 0}, ValueError, "num_layers must be at least 1, got 0"),
        ({"num_layers": 1.0}, TypeError, "num_layers must be an integer, got 1.0"),
        ({"has_biases": "no"}, TypeError, "has_biases must be True or False"),
        ({"dropout": 1.5}, ValueError, "dropout must be between 0 and 1, got 1.5"),
        ({"dropout": NAN}, ValueError, "dropout must be between 0 and 1, got nan"),
        ({"lengths": np.ones(2, int)}, ValueError, r"lengths must have shape .*\(3,\), got \(2,\)"),
        ({"lengths": np.ones(3)}, TypeError, "lengths must have an integer dtype"),
        ({"resets": np.ones((5, 3))}, TypeError, "resets must have dtype bool"),
        ({"resets": np.ones((3, 5), bool)}, ValueError, r"resets .*\(5, 3\), got \(3, 5\)"),
        ({"precision": "best"}, ValueError, "precision must be .* got 'best'"),
    ],
)
def test_bad_argument(backend, changes, error, message):
    arguments = dict(zip(["x", "hx", "params"], Call().arrays(), strict=False))
    for name, change in changes.items():
        arguments[name] = change(arguments[name]) if callable(change) else change
    with pytest.raises(error, match=message):
        po.rnn_relu(**arguments, backend=backend)


def test_bad_combinations():
    x, hx, params, _, resets = Call(layers=2, bidirectional=True, resets=True).arrays()

    def call(**options):
        return po.rnn_relu(x, hx, params, num_layers=2, bidirectional=True, **options)

    with pytest.raises(ValueError, match="resets must be None with bidirectional"):
        call(resets=resets)
    with pytest.raises(ValueError, match=r"key is required for dropout=0\.5"):
        call(dropout=0.5)
    with pytest.raises(TypeError, match=r"key must come from jax\.random"):
        call(dropout=0.5, key=0)
    with pytest.raises(TypeError, match="dropout must be static"):
        jax.jit(lambda rate: call(dropout=rate))(0.5)
