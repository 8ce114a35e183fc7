"""Every backend against the reference, and the reference against NumPy."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from .rnn_support import Call, calls, numpy_rnn
from .support import (
    FLOATS,
    ON_GPU,
    RECURRENT_KERNELS,
    assert_close,
    assert_equal,
    assert_same_types,
    run,
    tolerance,
    with_gradients,
)

# Mosaic's interpreter takes seconds for each launch.
kernel_calls = calls() if ON_GPU else calls(longest=6)
few = settings(max_examples=settings().max_examples // 2)


def check(call, backend, gradients, **options):
    function = with_gradients(call.function(**options)) if gradients else call.function(**options)
    kernels = call.layers * call.directions * (1 + gradients)
    actual = run(function, *call.arrays(), backend=backend, kernels=kernels)
    expected = run(function, *call.arrays(), backend="reference")
    assert_same_types(actual, expected)
    assert_close(actual, expected, 1e-5 if options.get("precision") else tolerance(call.dtype))


@given(calls(dtypes=["float64"], most_layers=3))
def test_reference_values_match_numpy(call):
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
        return sum((each**2).sum() for each in results)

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
        pytest.param(
            Call(length=75, batch=2, lengths=True, dtype="bfloat16"), marks=pytest.mark.quick
        ),
        pytest.param(Call(length=3, batch=17, hidden=100, resets=True), marks=pytest.mark.quick),
        Call(length=3, hidden=192, bidirectional=True, dtype="float16"),
        Call(length=5, hidden=256, lengths=True, resets=True),  # weights beyond the registers
        Call(length=2, hidden=320, dtype="bfloat16"),
    ],
    ids=repr,
)
def test_each_placement_of_the_weights(backend, call):
    check(replace(call, integers=True), backend, gradients=True)


@pytest.mark.parametrize("hidden", [7, 130])
def test_true_float32(hidden):
    check(Call(hidden=hidden), "triton", gradients=True, precision="highest")


def test_triton_streams_wide_weights():
    check(Call(length=2, hidden=700, dtype="bfloat16", integers=True), "triton", gradients=True)


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
def test_dropout_between_layers(backend):
    check(
        Call(layers=2, integers=True), backend, gradients=True, dropout=0.5, key=jax.random.key(1)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@pytest.mark.parametrize(("hidden", "dtype"), list(zip([256, 72, 128], FLOATS, strict=True)))
def test_more_blocks_than_the_gpu_holds_give_the_same_bits_every_time(backend, hidden, dtype):
    call = Call(length=70, batch=2403, hidden=hidden, lengths=True, dtype=dtype)
    arrays = jax.device_put(call.arrays())
    function = jax.jit(with_gradients(call.function()), static_argnames="backend")
    first, expected = function(*arrays, backend=backend), function(*arrays, backend="reference")
    assert_close(first[0], expected[0], tolerance(dtype))
    for got, want in zip(first[1], expected[1], strict=True):
        # In the norm, since rounding flips a few slopes.
        got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
        assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)
    same = jax.jit(lambda a, b: jax.tree.map(lambda x, y: (x == y).all(), a, b))
    for _ in range(20):
        assert_equal(jax.tree.leaves(same(first, function(*arrays, backend=backend))), [True] * 8)
