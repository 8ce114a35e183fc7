"""The shapes and dtypes that the recurrent layers accept, and their errors for bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.rnn_support import Call, run_unit
from tests.support import MOSAIC, assert_close, assert_equal, every_backend, run, with_gradients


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


NAN = np.nan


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


def test_lstm_state_must_be_a_pair():
    x, (h, c), params, *_ = Call(cell="lstm").arrays()
    with pytest.raises(TypeError, match=r"hx must be None or a pair \(h_0, c_0\), got ndarray"):
        po.lstm(x, h, params)
    with pytest.raises(ValueError, match=r"c_0\) must have shape .*got \(3, 8\)"):
        po.lstm(x, (h, c[0]), params)
    with pytest.raises(ValueError, match=r"w_hh\) must have shape \(3 \* H, H\), got \(32, 8\)"):
        po.gru(x, h, params)
