"""Decompositions of cumulative and custom reductions, convolutions and pooling."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.compiler.row_ir.decompositions.support import ROWS, awkward, check, integers, normal


def test_cumulative_reductions():
    def function(*arrays):
        scans = [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp]
        return [
            [scan(x, 1, reverse) for scan in scans[: 5 if x.dtype == np.float32 else 2]]
            for x in arrays
            for reverse in (False, True)
        ]

    arrays = [awkward(ROWS, 5), normal(ROWS, 19, 2), normal(ROWS, 3, dtype=np.complex64)]
    check(function, *arrays, integers(2, 4096, dtype=np.int32), rtol=1e-5, atol=1e-5)


def test_reductions_by_any_function():
    def function(x, y):
        def combine(left, right):
            return left[0] + right[0], lax.max(left[1], right[1])

        initial = (np.int32(0), np.float32(-np.inf))
        return [
            lax.reduce((x, y), initial, combine, (1, 2)),
            lax.reduce((x[:, :0], y[:, :0]), initial, combine, (1,)),
            lax.reduce_window((x, y), initial, combine, (1, 2, 2), (1, 2, 1), "SAME"),
        ]

    check(function, integers(ROWS, 7, 2, dtype=np.int32), awkward(ROWS, 7, 2))


def with_gradients(function, *args):
    result, pullback = jax.vjp(function, *args)
    return result, pullback(jnp.round(result + 1))


@pytest.mark.quick
def test_convolutions_and_their_transposes():
    def function(x, kernel):
        def convolve(inputs, strides, padding, *dilations, **groups):
            numbers = ("NHWC", "HWIO", "NCHW")
            apply = lambda x, kernel: lax.conv_general_dilated(
                x, kernel, strides, padding, *dilations, dimension_numbers=numbers, **groups
            )
            return with_gradients(apply, x, kernel[:, :, :inputs])

        return [
            convolve(4, (1, 1), "SAME"),
            convolve(2, (2, 1), [(2, -1), (0, 3)], (1, 2), (2, 1), feature_group_count=2),
            convolve(1, (1, 3), "VALID", feature_group_count=4),
            convolve(4, (1, 2), "SAME", batch_group_count=2),
        ]

    check(function, normal(2, 6, 5, 4).round(), normal(3, 2, 4, 4).round(), atol=1e-6)
    signal = normal(ROWS, 1, 300)
    check(lambda x, w: lax.conv(x, w, (1,), "SAME"), signal, normal(1, 1, 5), atol=1e-5)


def test_pooling_and_its_derivatives():
    def function(x, distinct, small):
        results = []
        for initial, combine in [(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)]:
            pool = functools.partial(
                lax.reduce_window,
                init_value=initial,
                computation=combine,
                window_dimensions=(1, 3, 2),
                window_strides=(1, 2, 1),
                padding=[(0, 0), (1, 1), (0, 1)],
            )
            # XLA breaks ties in a fixed order for cotangents alone.
            results += [with_gradients(pool, x), jax.jvp(pool, [distinct], [x])]
            results.append(pool(x, base_dilation=(1, 2, 1), window_dilation=(1, 1, 2)))
        return results, lax.reduce_window(small, np.int8(-128), lax.max, (1, 3), (1, 1), "SAME")

    x = normal(ROWS, 6, 4)
    check(function, (x * 2).round(), x, integers(ROWS, 5, dtype=np.int8), atol=1e-6)
