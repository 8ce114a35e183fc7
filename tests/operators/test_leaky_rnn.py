"""`leaky_rnn`: its values and gradients, its activation, and its arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_ops as po
from tests.rows_support import with_rule
from tests.scan_cells import XS, H, W, spike
from tests.support import (
    FLOATS,
    ON_GPU,
    RECURRENT_KERNELS,
    assert_close,
    assert_equal,
    assert_same_types,
    normal,
    run,
    tolerance,
    with_gradients,
)


@st.composite
def leaky_calls(draw):
    length, batch = draw(st.integers(1, 20 if ON_GPU else 4)), draw(st.integers(1, 10))
    hidden, dtype = draw(st.integers(1, 256)), draw(st.sampled_from(FLOATS))
    arrays = [
        normal(0, (length, batch, 3), dtype),
        normal(1, (hidden, 3), dtype, 0.5),
        normal(2, (hidden, hidden), dtype, 0.5 * hidden**-0.5),
        normal(3, (hidden,), dtype, 0.3) if draw(st.booleans()) else 0.5,
        [normal(4, (batch, hidden)), normal(5, (batch, hidden), dtype)]
        if draw(st.booleans())
        else None,
    ]
    lengths = np.arange(batch) - 1 if draw(st.booleans()) else None
    if lengths is not None:
        arrays[0][np.arange(length)[:, None] >= lengths] = np.nan
    return arrays, {"reverse": draw(st.booleans()), "lengths": lengths}


@given(leaky_calls())
def test_leaky_reference_matches_numpy(call):
    (x, w_ih, w_hh, decay, init), options = jax.tree.map(np.float64, call[0]), call[1]
    first, second = init or np.zeros((2, x.shape[1], len(w_hh)))
    lengths, outputs = options["lengths"], np.zeros((*x.shape[:2], len(w_hh)))
    for t in range(len(x))[:: -1 if options["reverse"] else 1]:
        valid = True if lengths is None else t < lengths[:, None]
        first = np.where(valid, x[t] @ w_ih.T + second @ w_hh.T + decay * first, first)
        second = np.where(valid, np.tanh(first), second)
        outputs[t] = np.where(valid, second, 0)
    with jax.enable_x64():
        actual = po.reference.leaky_rnn(x, w_ih, w_hh, decay, init=init, **options)
        assert_close(actual, (outputs, (first, second)), 1e-12)


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@settings(max_examples=settings().max_examples // 2)
@given(leaky_calls())
def test_leaky_values_and_gradients(backend, call):
    arrays, options = call

    def function(x, w_ih, w_hh, decay, init, backend):
        return po.leaky_rnn(x, w_ih, w_hh, decay, init=init, backend=backend, **options)

    actual = run(with_gradients(function), *arrays, backend=backend, kernels=2)
    expected = run(with_gradients(function), *arrays, backend="reference")
    assert_same_types(actual, expected)
    if np.ndim(arrays[3]) == 0:  # a sum that may cancel, so it takes the scale of w_hh's gradient
        for _, gradients in actual, expected:
            gradients[3] = np.append(np.float32(gradients[2]), gradients[3])
    assert_close(actual, expected, 2 * tolerance(arrays[0].dtype))


@pytest.mark.parametrize("backend", [*RECURRENT_KERNELS, "reference"])
def test_leaky_respects_a_custom_derivative(backend):
    def gradient(x, backend):
        one = jnp.ones((1, 1))
        return jax.grad(
            lambda x: po.leaky_rnn(x, one, 0 * one, 0.5, spike, backend=backend)[0].sum()
        )(x)

    assert_equal(run(gradient, np.float32([[[0]], [[1]]]), backend=backend).ravel(), [0.75, 1])


class _Sloped:
    """An activation that holds state in an array, in a number, and in its derivative."""

    def __init__(self):
        self.slope, self.gain, self.surrogate = jnp.full(H, 0.1), 1.0, 1.0

    def __call__(self, x):
        scaled = with_rule(lambda _, g: g * self.surrogate)(x)
        return self.gain * jnp.where(x > 0, scaled, self.slope[None] * scaled)


@pytest.mark.parametrize("backend", [*RECURRENT_KERNELS, "reference"])
def test_eager_leaky_rnn_sees_its_activation_change(backend):
    def call(activation, backend=backend):
        return lambda x: po.leaky_rnn(x, W, W, 0.5, activation, backend=backend)[0]

    def fresh(x):
        return activation(x)

    activation = _Sloped()
    call(activation)(XS)
    for name, value in ("slope", jnp.full(H, 0.7)), ("gain", 0.5):
        setattr(activation, name, value)
        assert_close(call(activation)(XS), call(lambda x: fresh(x), "reference")(XS), 5e-3)
    for activation.surrogate in 1.0, 0.25:
        actual = with_gradients(call(activation))(XS)
    assert_close(actual, with_gradients(call(lambda x: fresh(x), "reference"))(XS), 5e-3)


def test_a_new_array_in_an_activation_compiles_nothing():
    activation, events = _Sloped(), []

    def listen(event, *_, **__):
        events.append("backend_compile" in event)

    po.leaky_rnn(XS, W, W, 0.5, activation, backend="triton")
    activation.slope = jnp.full(H, 0.3)
    jax.monitoring.register_event_duration_secs_listener(listen)
    po.leaky_rnn(XS, W, W, 0.5, activation, backend="triton")
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not any(events)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((4, 3))}, ValueError, r"x must have shape \(T, B, I\), got \(4, 3\)"),
        ({"w_ih": np.ones((3, 5))}, ValueError, r"w_ih must have shape .*\(5, 3\), got \(3, 5\)"),
        ({"w_hh": np.ones((5, 4))}, ValueError, r"w_hh must have shape \(H, H\)"),
        ({"decay": np.ones(2)}, ValueError, r"decay must have shape .*\(5,\), got \(2,\)"),
        ({"activation": "relu"}, TypeError, "activation must be a function"),
        ({"activation": jnp.sum}, ValueError, "activation must be elementwise"),
        ({"init": np.ones((2, 5))}, TypeError, "init must be None or a pair"),
        ({"init": [np.ones(5)] * 2}, ValueError, r"init\[0\] must have shape \(B, H\)"),
        ({"lengths": np.ones(3, int)}, ValueError, "lengths must have shape"),
    ],
)
def test_leaky_bad_argument(changes, error, message):
    arguments = {
        "x": np.ones((4, 2, 3)),
        "w_ih": np.ones((5, 3)),
        "w_hh": np.ones((5, 5)),
        "decay": 1,
    }
    with pytest.raises(error, match=message):
        po.leaky_rnn(**arguments | changes)
