"""Masks, the reverse direction, the GRU that resets first, and projections."""

import functools
import inspect
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops._runtime import cache
from tests.rnn_support import Call, run_unit
from tests.rows_support import plans
from tests.support import (
    MOSAIC,
    RECURRENT_KERNELS,
    assert_close,
    assert_equal,
    assert_same_types,
    every_backend,
    lower_for_cuda,
    lowered_kernels,
    normal,
    run,
    tolerance,
    with_gradients,
)

T, B, I = 6, 11, 5  # noqa: E741
NAN = np.nan


def weights(gates, hidden, projection=0, layers=1, directions=1, biases=True, dtype="float32"):
    size, outputs, shapes = gates * hidden, projection or hidden, []
    for layer in range(layers):
        own = [(size, directions * outputs if layer else I), (size, outputs)]
        shapes += directions * (
            own + [(size,)] * 2 * biases + [(outputs, hidden)] * (projection > 0)
        )
    return [normal(i, shape, dtype, shape[-1] ** -0.5) for i, shape in enumerate(shapes)]


def holes():
    """A first tile of rows that starts late and ends early, with a step that all rows skip."""
    mask = np.random.default_rng(0).random((T, B)) < 0.7
    mask[[0, -1], :8] = mask[2] = mask[:, 3] = False
    return mask


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@every_backend
def test_masked_steps_give_zero_and_keep_the_state(backend):
    mask = np.array([False, True, False, True, True])[:, None]
    output, h_n = run_unit(
        [NAN, 1, NAN, 2, NAN], backend, state=10.0, bidirectional=True, mask=mask, lengths=[4]
    )
    assert_equal(output, [[0, 11, 0, 13, 0], [0, 13, 0, 12, 0]])
    assert_equal(h_n, [13, 13])


@every_backend
def test_reverse_resets_before_a_step_in_its_own_order_unless_it_is_masked(backend):
    mask, resets = np.array([[1, 1, 1, 0, 1, 1], [0, 1, 0, 1, 0, 1]], bool)[..., None]
    output, h_n = run_unit(
        [1, 2, 4, 8, 16, 32],
        backend,
        state=64.0,
        reverse=True,
        mask=mask,
        resets=resets,
        lengths=[5],
    )
    assert_equal(output, [3, 2, 84, 0, 80, 0])
    assert h_n == 3


def test_mask_is_the_same_as_leaving_steps_out():
    x, hx, params, *_ = Call(cell="lstm", batch=None, layers=2, bidirectional=True).arrays()
    lstm = functools.partial(po.reference.lstm, num_layers=2, bidirectional=True)
    mask = np.array([False, True, False, True, True])
    output, state = lstm(x, hx, params, mask=mask)
    assert_close((output[mask], state), lstm(x[mask], hx, params), 3e-3)
    assert not output[~mask].any()


def test_reverse_is_the_second_half_of_bidirectional():
    x, hx, params, lengths, _ = Call(cell="gru", bidirectional=True, lengths=True).arrays()
    output, h_n = po.reference.gru(x, hx, params, bidirectional=True, lengths=lengths)
    actual = po.reference.gru(x, hx[1:], params[4:], reverse=True, lengths=lengths)
    assert_close(actual, (output[..., 8:], h_n[1:]), 3e-3)


def test_gru_that_resets_first_matches_numpy():
    x, h = normal(0, (T, I), "float64"), np.zeros(7)
    w_ih, w_hh, b_ih, b_hh = params = weights(3, 7, dtype="float64")
    for now in x:
        driven = w_ih @ now + b_ih + b_hh
        reset, update = np.split(sigmoid(driven[:14] + w_hh[:14] @ h), 2)
        h = update * h + (1 - update) * np.tanh(driven[14:] + w_hh[14:] @ (reset * h))
    with jax.enable_x64():
        assert_close(po.reference.gru(x, None, params, reset_after=False)[1][0], h, 1e-12)


@pytest.mark.parametrize("biases", [True, False])
def test_projected_lstm_matches_numpy(biases):
    x, h, c = (normal(0, shape, "float64") for shape in [(T, I), 3, 7])
    w_ih, w_hh, *both, w_hr = params = weights(4, 7, 3, biases=biases, dtype="float64")
    hx = h[None], c[None]
    for now in x:
        i, f, g, o = np.split(w_ih @ now + w_hh @ h + sum(both), 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = w_hr @ (sigmoid(o) * np.tanh(c))
    with jax.enable_x64():
        assert_close(po.reference.lstm(x, hx, params, biases)[1], (h[None], c[None]), 1e-12)


def test_projected_lstm_matches_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, x = torch.nn.LSTM(I, 24, 2, bidirectional=True, proj_size=10), normal(0, (T, B, I))
    expected = jax.tree.map(lambda each: each.detach().numpy(), module(torch.from_numpy(x)))
    lstm = functools.partial(po.lstm, num_layers=2, bidirectional=True)
    actual = run(lstm, x, None, po.rnn_params(module.state_dict()), backend="triton", kernels=2)
    assert_close(actual, expected, 3e-3)


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@pytest.mark.parametrize(
    ("cell", "projection", "dtype", "options"),
    [
        ("gru", 0, "float32", {"reset_after": False, "reverse": True}),
        ("gru", 0, "bfloat16", {"reset_after": False, "bidirectional": True}),
        ("lstm", 20, "float32", {"bidirectional": True}),
        ("lstm", 20, "float16", {"reverse": True}),
    ],
    ids=str,
)
def test_kernels_forward_and_backward(cell, projection, dtype, options, backend):
    hidden, directions, mask = 40, 1 + ("bidirectional" in options), holes()
    params = weights(3 if cell == "gru" else 4, hidden, projection, 1, directions, dtype=dtype)
    x, hx = normal(0, (T, B, I), dtype), normal(1, (directions, B, projection or hidden), dtype)
    x[~mask] = NAN
    if cell == "lstm":
        hx = hx, normal(2, (directions, B, hidden))

    def layer(x, hx, params, mask, backend):
        return getattr(po, cell)(x, hx, params, mask=mask, backend=backend, **options)

    with plans(rows=8):  # a call this short would not get tiles, which are what skips steps
        actual = run(with_gradients(layer), x, hx, params, mask, backend=backend, kernels=2)
    expected = run(with_gradients(layer), x, hx, params, mask, backend="reference")
    assert_same_types(actual, expected)
    assert_close(actual, expected, tolerance(dtype))


@pytest.mark.uninterpreted
@pytest.mark.parametrize(("gates", "projection"), [(3, 0), (4, 128)])
@pytest.mark.parametrize("backend", [MOSAIC])
def test_wide_layers_get_kernels(gates, projection, backend):
    params = weights(gates, 256, projection, dtype="bfloat16")
    layer = po.lstm if projection else functools.partial(po.gru, reset_after=False)

    def outputs(x, params):
        return layer(x, None, params, mask=x[..., 0] > 0, backend=backend)[0]

    text = lower_for_cuda(with_gradients(outputs), jnp.ones((64, 32, I), "bfloat16"), params)
    assert lowered_kernels(text, backend) == 2


def test_stacked_projections_with_a_batch_first_mask():
    x, mask, params = normal(0, (T, B, I)), holes(), weights(4, 7, 3, layers=2)
    first, _ = po.reference.lstm(x, None, params[:5], mask=mask, reverse=True)
    expected, _ = po.reference.lstm(first, None, params[5:], mask=mask, reverse=True)
    output, (h_n, c_n) = po.lstm(
        x.swapaxes(0, 1), None, params, num_layers=2, batch_first=True, mask=mask.T, reverse=True
    )
    assert_close(output.swapaxes(0, 1), expected, 3e-3)
    assert (h_n.shape, c_n.shape) == ((2, B, 3), (2, B, 7))


def test_bfloat16_under_strict_promotion():
    x, params = normal(0, (T, I), "bfloat16"), weights(3, 7, dtype="bfloat16")
    gru = functools.partial(po.reference.gru, x, None, params, reset_after=False)
    with jax.numpy_dtype_promotion("strict"):
        actual = gru()
    jax.tree.map(assert_equal, actual, gru())


@pytest.mark.usefixtures("any_gpu")
def test_tuning_keys_name_only_the_options_that_are_set():
    x, _, params, _, flags = Call(cell="gru", resets=True).arrays()

    def added(**options):
        with mock.patch.object(cache, "load", return_value=None) as load:
            jax.eval_shape(lambda: po.gru(x, None, params, **options))
        return set(load.call_args.args[0]["options"]) - {
            "directions",
            "batch_first",
            "true_float32",
        }

    assert added(resets=flags) == set()
    assert added(mask=flags, reverse=True, reset_after=False) == {"mask", "reverse", "reset_before"}


def test_only_the_gru_takes_reset_after():
    names = list(inspect.signature(po.gru).parameters)
    assert names[-4:] == ["mask", "reverse", "reset_after", "backend"]
    assert list(inspect.signature(po.reference.gru).parameters) == names[:-1]
    assert po.gru.is_backend_supported("mosaic", 90)
    with pytest.raises(TypeError, match="reset_after"):
        po.lstm(np.ones((T, I)), None, weights(4, 7), reset_after=False)


PROJECTED = weights(4, 7, 3)


@pytest.mark.parametrize(
    ("cell", "changes", "error", "message"),
    [
        ("gru", {"mask": np.ones((T, B))}, TypeError, "mask must have dtype bool, got float32"),
        (
            "gru",
            {"mask": holes().T},
            ValueError,
            r"mask must have shape .*\(6, 11\), got \(11, 6\)",
        ),
        ("gru", {"reverse": "yes"}, TypeError, "reverse must be True or False"),
        ("gru", {"reverse": True, "bidirectional": True}, ValueError, "reverse must be False with"),
        ("gru", {"reset_after": None}, TypeError, "reset_after must be True or False"),
        ("gru", {"params": weights(3, 7, 3)}, ValueError, "params must hold 4 arrays.* got 5"),
        ("lstm", {"params": PROJECTED[:2]}, ValueError, "4 arrays.*or 5 with w_hr, got 2"),
        ("lstm", {"params": PROJECTED[:3], "has_biases": False}, ValueError, r"\[2\] must be w_hr"),
        ("lstm", {"params": [*weights(4, 7), PROJECTED[4]]}, ValueError, r"w_hh .*P\) = \(28, 3\)"),
        ("lstm", {"hx": [np.ones((1, B, 7))] * 2}, ValueError, r"h_0.*B, P\) = \(1, 11, 3\)"),
    ],
)
def test_bad_argument(cell, changes, error, message):
    arguments = {"hx": None, "params": PROJECTED if cell == "lstm" else weights(3, 7)} | changes
    with pytest.raises(error, match=message):
        getattr(po, cell)(np.ones((T, B, I)), **arguments)
