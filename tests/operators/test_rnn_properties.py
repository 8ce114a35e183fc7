"""Every backend against the reference, and the reference against NumPy."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from tests.rnn_support import GATES, Call, calls, numpy_rnn
from tests.rows_support import plans
from tests.support import (
    ON_GPU,
    RECURRENT_KERNELS,
    assert_close,
    assert_same_types,
    run,
    tolerance,
    with_gradients,
)

kernel_calls = calls() if ON_GPU else calls(longest=8)
few = settings(max_examples=settings().max_examples // 2)
each_cell = pytest.mark.parametrize("cell", GATES)


def check(call, backend, gradients, **options):
    function = with_gradients(call.function(**options)) if gradients else call.function(**options)
    kernels = call.layers * (1 + gradients)
    with plans(rows=8 * (call.seed % 2 == 0)):  # or short calls would all be left to teams
        actual = run(function, *call.arrays(), backend=backend, kernels=kernels)
    expected = run(function, *call.arrays(), backend="reference")
    assert_same_types(actual, expected)
    if gradients:
        # Those of the parameters are sums over every step and row. One may cancel to far less
        # than its terms, whose rounding it keeps, so they share a scale.
        count = len(call.arrays()[2])
        for _, each in actual, expected:
            each[-count:] = [np.concatenate([np.ravel(one) for one in each[-count:]])]
    assert_close(actual, expected, 1e-5 if options.get("precision") else tolerance(call.dtype))


@each_cell
@few
@given(calls(dtypes=["float64"], most_layers=3))
def test_reference_values_match_numpy(cell, call):
    call = replace(call, cell=cell)
    with jax.enable_x64():
        actual = call.function()(*call.arrays(), backend="reference")
        assert actual[0].dtype == np.float64
        assert_close(actual, numpy_rnn(call, *call.arrays()), 1e-12)


@few
@given(calls(dtypes=["float64"], longest=6))
def test_reference_gradients_match_numpy_differences(call):
    call = replace(call, biases=True, hidden=min(call.hidden, 20))
    *floats, lengths, resets = call.arrays()
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda each: rng.normal(size=each.shape), floats)

    def total(results):
        return sum((each**2).sum() for each in jax.tree.leaves(results))

    def moved(distance):
        shifted = jax.tree.map(lambda each, d: each + distance * d, floats, direction)
        return total(numpy_rnn(call, *shifted, lengths, resets))

    with jax.enable_x64():
        layer = call.function()
        gradients = jax.grad(lambda args: total(layer(*args, lengths, resets, "reference")))(floats)
        slope = sum(map(np.vdot, jax.tree.leaves(gradients), jax.tree.leaves(direction)))
    assert slope == pytest.approx((moved(1e-8) - moved(-1e-8)) / 2e-8, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@few
@given(kernel_calls)
def test_values(backend, call):
    check(call, backend, gradients=False)


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@few
@given(kernel_calls)
def test_gradients(backend, call):
    check(replace(call, integers=True), backend, gradients=True)


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@pytest.mark.parametrize(
    "call",
    [
        # More chunks of steps than buffers for them, and a ragged last one, in both directions.
        Call(length=75, batch=2, lengths=True, dtype="bfloat16"),
        Call(length=3, batch=17, hidden=100, resets=True),
        Call(length=3, hidden=192, bidirectional=True, dtype="float16"),
        pytest.param(
            Call(length=3, cell="lstm", bidirectional=True, lengths=True), marks=pytest.mark.quick
        ),
        Call(length=3, hidden=70, cell="gru", resets=True, dtype="bfloat16"),
        Call(length=3, cell="rnn_tanh", biases=False, dtype="float16"),
    ],
    ids=repr,
)
def test_chosen_calls(backend, call):
    check(replace(call, integers=True), backend, gradients=True)


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
def test_a_tile_stops_at_its_longest_row(backend):
    call = Call(length=40, batch=17, bidirectional=True, cell="gru", dtype="float16")
    x, hx, params, *_ = call.arrays()
    arrays = x, hx, params, np.int32([0] * 16 + [3]), None
    actual, expected = (
        run(with_gradients(call.function()), *arrays, backend=each)
        for each in (backend, "reference")
    )
    assert_close(actual, expected, tolerance(call.dtype))


def test_a_gradient_that_cancels_is_as_near_to_float32_as_the_reference():
    options = {"bidirectional": True, "lengths": True, "dtype": "float16", "cell": "gru"}
    call = Call(14, 18, inputs=26, hidden=5, layers=2, seed=280, **options)
    function, (*floats, lengths, _) = with_gradients(call.function()), call.arrays()

    def d_w_hh(floats, backend):
        return np.float64(run(function, *floats, lengths, None, backend=backend)[1][7])

    exact = d_w_hh(jax.tree.map(np.float32, floats), "reference")
    ours, plain = (abs(d_w_hh(floats, each) - exact).max() for each in ("triton", "reference"))
    assert ours < 1.5 * plain < 0.02 * abs(exact).max()


@pytest.mark.parametrize("hidden", [7, 130])
@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
def test_true_float32(hidden, backend):
    check(Call(hidden=hidden), backend, gradients=True, precision="highest")


def test_triton_streams_wide_weights():
    check(Call(length=2, hidden=700, dtype="bfloat16", integers=True), "triton", gradients=True)


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
def test_dropout_between_layers(backend):
    check(
        Call(layers=2, integers=True), backend, gradients=True, dropout=0.5, key=jax.random.key(1)
    )
