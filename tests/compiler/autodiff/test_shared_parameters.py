"""Gradients of parameters that all rows share: where they are summed, and in what order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.loop_ir import sums
from tests.rows_support import assert_matches, by_lax, check, like, on_rows, on_triton, trained
from tests.support import ON_GPU, assert_equal, normal


def by_pairs(scan, w, xs):
    def step(h, x):
        return (jnp.tanh(x + (h[:, :, None] * w).sum(1)),) * 2

    return scan(step, xs[0], xs)


def synapses(scan, weights, xs):
    """A liquid time-constant cell, with a sigmoid for each pair of neurons."""
    gain, threshold, strength, rest = weights

    def step(v, x):
        open_ = strength**2 * jax.nn.sigmoid(gain * (v[..., None] - threshold))
        return ((v + x + (open_ * rest).sum(1)) / (2 + open_.sum(1)),) * 2

    return scan(step, xs[0], xs)


@pytest.mark.parametrize(("function", "shape"), [(by_pairs, (256, 256)), (synapses, (4, 64, 64))])
def test_gradients_too_large_for_a_row_are_summed_after_the_loop(function, shape):
    weights, xs = normal(0, shape, scale=0.1), normal(1, (3, 2, shape[-1]))
    check(trained(function), weights, xs, kernels=2)


@pytest.mark.uninterpreted
def test_a_broadcast_leaves_the_loop_before_it_is_repeated():
    gradient = jax.grad(lambda *args: by_pairs(on_triton, *args)[1].sum())
    w, xs = like(256, 256), like(64, 4, 256)
    _, backward = po.explain(gradient)(w, xs)
    assert backward.backend == "triton"
    assert backward.bytes < 32 * xs.size  # and not 256 floats for each


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-7), ("float64", 1e-15)])
def test_a_tables_gradient_is_exact_in_any_order(dtype, rtol):
    def total(places, terms):
        numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
        return sums.scatter_add(jnp.zeros((6, 3), dtype), places[:, None], terms, numbers, "drop")

    places = np.arange(3000) % 5 * 3 // 2  # so one place gets nothing, and one is out of range
    terms = abs(normal(0, (3000, 3), dtype)) * np.array([1e-30, 1, 1e30], dtype)
    terms[[0, 1, 2, 7], 1] = np.inf, np.nan, np.inf, -np.inf
    expected = np.zeros((7, 3), np.longdouble)
    with jax.enable_x64(dtype == "float64"), np.errstate(invalid="ignore"):
        np.add.at(expected, places, terms)
        actual = jax.jit(total)(places, terms)
        assert_equal(jax.jit(total)(places[::-1], terms[::-1]), actual)
    np.testing.assert_allclose(actual, np.float64(expected[:6]), rtol)


def test_gradients_of_shared_parameters_are_the_same_at_every_run():
    def function(scan, table, w, tokens):
        def step(h, token):
            return jax.nn.logsumexp(h[:, :, None] + w, 1) + table[token], None

        return scan(step, jnp.zeros((rows, 12)), tokens.astype(int))[0]

    rows, steps = (512, 64) if ON_GPU else (5, 3)
    tokens = np.float32(np.random.default_rng(0).integers(0, 7, (steps, rows)))
    args = normal(0, (7, 12)), normal(1, (12, 12)), tokens
    program = jax.jit(functools.partial(trained(function), on_triton))
    first = on_rows(trained(function), *args, kernels=2)
    assert_matches(first, by_lax(trained(function), *args), 1e-3)
    first = program(*args)
    for _ in range(20 if ON_GPU else 1):
        jax.tree.map(assert_equal, program(*args), first)
