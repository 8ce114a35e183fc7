"""A sum that is taken out of its loop neither cancels nor overflows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from tests.rows_support import H0, check, compiled, on_rows, on_triton, plans, with_rule
from tests.support import launches

STEPS = 2000
T0 = np.float32(1e6 + np.arange(STEPS))
PAIRS = np.stack([T0 + np.float32(0.125), T0], 1)
SIGNS = np.float32([1, -1])
DIFFERENCES = {
    "one term": lambda s, t: s + (t[0] - t[1]),
    "two terms": lambda s, t: s + t[0] - t[1],
    "scaled": lambda s, t: s + (2 * t[0] - 2 * t[1]) / 2,
    "a sum": lambda s, t: s + (t * SIGNS).sum(),
    "a product": lambda s, t: s + t @ SIGNS,
    "a product of two streams": lambda s, t: s + t @ (SIGNS + 0 * t),
    "diff": lambda s, t: s - jnp.diff(t)[0],
    "a scatter": lambda s, t: s + t.at[0].add(-t[1])[0],
}


@pytest.mark.quick
@pytest.mark.parametrize("add", DIFFERENCES.values(), ids=DIFFERENCES)
@pytest.mark.parametrize("source", ["xs", "carry"])
def test_a_sum_of_differences_does_not_cancel(add, source):
    def function(scan, pairs):
        def step(carry, pair):
            total, held = carry
            return (add(total, pair if source == "xs" else held), held + 1), None

        return scan(step, (0.0, pairs[0]), pairs)[0][0]

    assert on_rows(function, PAIRS, kernels=source == "carry") == 250


def test_a_sum_whose_terms_alternate_in_time_does_not_cancel():
    def function(scan, xs):
        return scan(lambda total, x: (total + x, None), 0.0, xs)[0]

    assert on_rows(function, (PAIRS * SIGNS).ravel(), kernels=0) == 250


def test_a_sum_over_many_rows_does_not_cancel():
    def function(scan, h):
        step = lambda carry, _: ((carry[0] + carry[1].sum(), carry[1].clip(-1e7)), None)
        return scan(step, (0.0, h), length=400)[0][0]

    h = np.zeros(40, np.float32)
    h[:2] = PAIRS[0] * SIGNS
    assert on_rows(function, h) == 50


def test_a_histograms_sums_do_not_cancel():
    def function(scan, pairs):
        step = lambda bins, t: (bins.at[np.int32([3, 3])].add(t * SIGNS), None)
        return scan(step, jnp.zeros(20), pairs)[0][3]

    assert on_rows(function, PAIRS, kernels=0) == 250


@pytest.mark.parametrize("term", [lambda p, t: p * (t[0] - t[1]), lambda p, t: p * t[0] - p * t[1]])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_gradient_that_sums_differences_does_not_cancel(term, is_inside):
    def total(p):
        return lax.scan(lambda s, t: (s + term(p, t), None), 0.0, PAIRS)[0]

    fuse = functools.partial(po.fuse, backend="triton")
    assert jax.jit(fuse(jax.grad(total)) if is_inside else jax.grad(fuse(total)))(1.0) == 250


MEANS = {
    "a quotient": lambda x: x[0] / STEPS,
    "a product": lambda x: x[0] * (1 / STEPS),
    "a mean": lambda x: x.mean() / STEPS,
    "a matrix product": lambda x: x @ np.full(2, 0.5 / STEPS, np.float32),
}


@pytest.mark.parametrize("term", MEANS.values(), ids=MEANS)
def test_a_sum_of_small_shares_does_not_overflow(term):
    def function(scan, xs):
        return scan(lambda total, x: (total + term(x), None), 0.0, xs)[0]

    total = on_rows(function, np.full((STEPS, 2), 1e36, np.float32), kernels=0)
    np.testing.assert_allclose(total, 1e36, rtol=1e-4)


def test_a_sum_over_rows_is_scaled_only_once_it_is_whole():
    def function(scan, h):
        return scan(lambda h, _: (-h, h.sum() * 1e30), h, length=3)[1]

    h = np.zeros(2000, np.float32)
    h[:2] = 1e20, -1e20
    np.testing.assert_array_equal(on_rows(function, h), 0)


def test_an_integer_quotient_is_not_linear():
    def rule(_, g):
        def step(carry, _):
            total, h = carry
            return (lax.div(total + h.sum(), 2), h + 1), None

        total, _ = lax.scan(step, (0, jnp.arange(24)), length=11)[0]
        return total.astype(g.dtype) * g

    gradient = jax.grad(with_rule(rule))
    program = jax.jit(po.fuse(gradient, backend="triton")).lower(1.0).compile()
    assert launches(program, "triton")
    assert program(1.0) == gradient(1.0)


def test_a_sum_of_16_bit_floats_adds_up_in_float32():
    def function(scan, xs):
        def step(carry, x):
            return (jnp.maximum(carry[0], x), carry[1] + carry[0]), None

        return scan(step, (xs[0], 0 * xs[0]), xs)[0][1]

    assert on_rows(function, jnp.ones(512, jnp.bfloat16)) == 512  # in bfloat16 it stops at 256


@pytest.mark.parametrize("terms", [2, 3])
def test_a_steps_terms_are_scaled_before_they_are_added(terms):
    """XLA would turn `a / 16 + b / 16` into `(a + b) / 16`, which overflows."""

    def function(scan, h, xs):
        def step(state, x):
            total = functools.reduce(lambda total, it: total + it * 0.0625, x, state[1])
            return (jnp.sin(state[0]), total), None

        return scan(step, (h, np.float32(0)), xs)[0]

    _, total = check(function, H0, [np.full(4, 3e38, "float32")] * terms)
    np.testing.assert_allclose(total, 3e38 / 4 * terms, rtol=1e-6)


LARGE = 1.5 * 2.0**127  # Twice this is not a float32.
CLIMBS = {
    "one term": lambda s, x: s + x,
    "a negated term": lambda s, x: s - x * -1,
    "two terms": lambda s, x: s + x / 2 + x / 2,
    "a constant": lambda s, x: s + LARGE / 32,
    "a slice": lambda s, x: s + jnp.roll(x, 1),
    "a histogram": lambda s, x: s.at[jnp.argsort(x)].add(x),
    "a sum of histograms": lambda s, x: s + jnp.zeros_like(s).at[jnp.argsort(x)].add(x),
}


@pytest.mark.parametrize("add", CLIMBS.values(), ids=CLIMBS)
@pytest.mark.parametrize("source", ["xs", "carry"])
def test_a_sum_may_move_by_more_than_the_largest_float(add, source):
    def function(scan, start, xs):
        def step(carry, x):
            total, held = carry
            return (add(total, x if source == "xs" else held), jnp.maximum(held, x)), None

        return scan(step, (start, xs[0]), xs)[0]

    start, xs = np.full(20, -LARGE, "float32"), np.full((64, 20), LARGE / 32, "float32")
    np.testing.assert_array_equal(on_rows(function, start, xs)[0], LARGE)


@pytest.mark.parametrize("source", ["xs", "carry"])
def test_one_step_may_move_a_sum_by_more_than_the_largest_float(source):
    def function(scan, xs):
        def step(carry, x):
            total, held = carry
            terms = x if source == "xs" else held
            return (total + terms[0] + terms[1], jnp.maximum(held, x)), None

        return scan(step, (0.0, xs[0]), xs[1:])[0]

    down, up = [-LARGE, 0], [LARGE, LARGE]
    xs = np.float32([down, down, up] if source == "xs" else [down, up, up])
    assert on_rows(function, xs)[0] == LARGE


def test_a_sum_of_large_products_may_move_by_more_than_the_largest_float():
    def function(scan, start, xs):
        return scan(lambda total, x: (total + x.T @ (3 * x), None), start, xs)[0]

    start, xs = np.full((128, 128), -LARGE, "float32"), np.full((16, 64, 128), 2.0**58.5, "float32")
    np.testing.assert_allclose(on_rows(function, start, xs, kernels=0), LARGE, rtol=1e-2)


def test_a_piece_of_time_may_move_a_sum_by_more_than_the_largest_float():
    def function(scan, xs):
        step = lambda carry, x: ((carry[0] + carry[1], jnp.maximum(carry[1] - jnp.inf, x)), None)
        return scan(step, (0.0, 0.0), xs)[0][0]

    xs = np.zeros(1024, "float32")
    xs[[10, 300, 310]] = -LARGE, LARGE, LARGE
    with plans(pieces=4) as launched:
        total = compiled(function, on_triton, xs)(xs)
    assert [plan.count for plan in launched] == [4]
    assert total == LARGE
