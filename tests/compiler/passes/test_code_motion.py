"""Work that has an effect, or might not end, stays in its step, its branch and its inner loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters.ad import add_jaxvals

import pallas_ops as po
from tests import scan_cells as cells
from tests.rows_support import (
    H0,
    XS,
    B,
    H,
    T,
    assert_matches,
    by_lax,
    check,
    like,
    looped,
    on_triton,
    under_auto,
    with_rule,
)
from tests.support import normal


def test_a_hidden_generator_draws_at_every_step(any_gpu):
    function = looped(lambda h, x: (h + x, lax.rng_uniform(0.0, 1.0, (4,))))
    assert len(np.unique(under_auto(function, H0, XS)[1], axis=0)) == T
    with pytest.raises(po.UnsupportedError, match="rng_uniform"):
        function(on_triton, H0, XS)


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda x: lax.rng_uniform(0.0, 1.0, x.shape), "rng_uniform at .* other numbers"),
        (
            lambda x: lax.map(lambda x: lax.rng_uniform(x, x + 1, ()), x[:, 0])[:, None],
            "other numbers",
        ),
        (
            lambda x: lax.rng_bit_generator(x[0, :4].astype("uint32"), x.shape)[1] * 1.0,
            "other numbers",
        ),
    ],
)
@pytest.mark.source_lines
def test_what_cannot_run_for_all_steps_at_once_is_refused(extra, reason):
    with pytest.raises(po.UnsupportedError, match=reason):
        po.scan(lambda h, x: (h @ cells.W + extra(x), h), cells.H0, cells.XS, backend="mosaic")


def test_another_librarys_primitive_is_not_mapped_over_time():
    from equinox.internal import unvmap_max

    def function(scan, xs):
        return scan(lambda h, x: (h // 2 + unvmap_max(x), h), 0, xs)

    check(function, np.arange(9, dtype="int32"))


def test_a_callback_runs_at_every_step(any_gpu):
    seen = []

    def on_host(x):
        seen.append(float(x[0, 0]))
        return np.sin(x)

    function = looped(lambda h, x: (h / 2 + jax.pure_callback(on_host, like(B, H), x), h))
    actual = jax.block_until_ready(under_auto(function, H0, XS))
    assert sorted(seen) == sorted(XS[:, 0, 0])
    assert_matches(actual, by_lax(function, H0, XS))


@pytest.mark.parametrize("has_weights", [False, True])
def test_a_branch_that_is_not_taken_does_not_run(any_gpu, has_weights):
    def on_host(x):
        assert x > 0
        return np.log(x)

    def logarithm(x):
        return jax.pure_callback(on_host, like(), x, vmap_method="sequential")

    def step(h, x):
        h = jnp.tanh((h @ jnp.eye(32) if has_weights else h) + x)
        return h, lax.cond(h[0, 0] > 0, logarithm, jnp.negative, h[0, 0])

    args = normal(0, (8, 32)), normal(1, (64, 8, 32))
    assert_matches(under_auto(looped(step), *args), by_lax(looped(step), *args))


def test_a_callback_stays_in_a_while_that_takes_no_turn(kernels_win):
    def flip(x):
        assert (x > 0).all()
        return -2 * x

    def function(scan, xs):
        def step(h, x):
            turn = lambda it: it + jax.pure_callback(flip, like(), it, vmap_method="expand_dims")
            return h / 2 + lax.while_loop(lambda it: it > 0, turn, x), h

        return scan(step, 0.0, xs)

    assert_matches(under_auto(function, normal(0, 9)), by_lax(function, normal(0, 9)))


def halved(x):
    """Halves `x` until its size is at most 1, and so never ends if `x` is infinite."""
    return lax.while_loop(lambda x: abs(x) > 1, lambda x: x / 2, x)


def if_finite(x):
    return lax.cond(jnp.isfinite(x), halved, jnp.zeros_like, x)


def in_substeps(x):
    thrice = functools.partial(lax.fori_loop, 0, 3, lambda _, x: halved(3 * x))
    return lax.switch(jnp.isfinite(x).astype("int32"), [jnp.zeros_like, thrice], x)


SOME_INFINITE = np.float32([5, np.inf, 0.5, -np.inf, 70])


@pytest.mark.parametrize("guarded", [if_finite, in_substeps])
@pytest.mark.parametrize("place", ["on the path", "before", "after"])
def test_a_while_in_a_branch_that_is_not_taken_does_not_run(guarded, place):
    def function(scan, xs):
        def step(h, x):
            if place == "on the path":
                return guarded(h + x), h
            return (h / 2 + guarded(x), h) if place == "before" else (h / 2 + 1, guarded(h * x))

        return scan(step, 1.0, xs)

    check(function, SOME_INFINITE)


def test_a_while_in_a_backward_rules_untaken_branch_does_not_run(kernels_win):
    def scaled(scan, h, xs):
        tamed = with_rule(lambda _, g: if_finite(g))
        return jax.grad(lambda h: scan(lambda h, x: (tamed(h) * x, None), h, xs)[0])(h)

    check(scaled, np.float32(1), SOME_INFINITE[::-1] * 3, scan=po.scan)


def test_a_backward_rule_that_may_not_end_is_not_tuned(any_gpu, monkeypatch, tmp_path, log):
    endless = with_rule(lambda _, g: lax.while_loop(lambda g: g != 1, lambda g: g, g))
    monkeypatch.setenv("PALLAS_OPS_CACHE_DIR", str(tmp_path))
    with po.autotune():
        jax.eval_shape(lambda xs: on_triton(lambda h, x: (endless(h) + x, None), 0.0, xs), like(4))
    assert any("gradient: not tuned" in each for each in log())


def binary_gcd(a, b):
    """For an odd `a`. Its inner loop would halve the 0 of a finished pair for ever."""

    def reduced(pair):
        b = lax.while_loop(lambda b: b % 2 == 0, lambda b: b // 2, pair[1])
        return jnp.minimum(pair[0], b), abs(pair[0] - b)

    return lax.while_loop(lambda pair: pair[1] != 0, reduced, (a, b))[0]


@pytest.mark.parametrize("decay", [1, 2])
def test_a_finished_step_does_not_run_its_inner_while(decay):
    def function(scan, pairs):
        step = lambda s, it: ((s if decay == 1 else s // decay) + binary_gcd(*it), None)
        return scan(step, 0, pairs)[0]

    check(function, np.int32([[3, 3], [21, 1400], [5, 0], [999, 74]]), kernels=decay - 1)


def test_a_fixed_cotangent_is_added_to_each_steps_own():
    """JAX's `add_any`, unlike `add`, does not broadcast a scalar over time."""

    def function(scan, w, xs):
        return scan(lambda h, x: (jnp.sin(h + x), add_jaxvals(w, x)), w, xs)

    check(function, jnp.float32(0.5), normal(0, (5,)))
