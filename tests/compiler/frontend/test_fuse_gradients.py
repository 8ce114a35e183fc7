"""Derivatives around `po.fuse`, and loops that JAX has differentiated inside it."""

import functools

import jax
import pytest
from jax import lax

import pallas_ops as po
from perf.corpus import CASES
from tests.compiler.test_corpus import full_size
from tests.rows_support import (
    assert_matches,
    check_fused,
    clip_gradient,
    fuse_on_triton,
    smooth,
    strategies,
    trained,
    untouched,
)
from tests.support import launches, normal

H, XS = normal(0, (4, 3)), normal(1, (20, 4, 3))


def test_a_rule_may_capture_a_value_of_the_function():
    def f(h, xs):
        scale = lax.stop_gradient(xs.mean())
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
        return scaled(lax.scan(lambda h, x: (clip_gradient(h * x), None), h, xs)[0])

    check_fused(trained(lambda fuse, *args: fuse(f)(*args)), H, XS, kernels=2)


def test_an_eager_gradient_sees_a_changed_rule():
    def gradient(scale):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
        loss = fuse_on_triton(lambda h: lax.scan(lambda h, _: (scaled(h), None), h, length=2)[0])
        return jax.grad(loss)(1.0)

    assert [gradient(2), gradient(3)] == [4, 9]


def test_vmap_and_second_derivatives_around_fuse():
    def function(fuse, h, xs):
        return jax.vmap(jax.hessian(lambda h, xs: fuse(smooth)(h, xs).sum()), (0, 1))(h, xs)

    check_fused(function, H, XS, kernels=2, tolerance=1e-4)


def _orders(run):
    """`grad(fuse(f))`, and `fuse(grad(f))`."""
    gradient = functools.partial(trained(run), lax.scan)
    around = trained(lambda fuse, *args: fuse(functools.partial(run, lax.scan))(*args))
    return around, lambda fuse, *args: fuse(gradient)(*args)


@pytest.mark.parametrize(
    "name", ["kalman_filter", "viterbi", "mamba_selective", "stacked_lstm", "lstm_projection"]
)
def test_jaxs_own_gradients_of_the_corpus(name):
    run, args = CASES[name](True)
    program = jax.jit(functools.partial(_orders(run)[1], fuse_on_triton)).lower(*args).compile()
    assert launches(program, "triton") >= 2
    expected = jax.jit(functools.partial(_orders(run)[1], untouched))(*args)
    assert_matches(program(*args), expected, 5e-2 if name == "lstm_projection" else 1e-2)


@pytest.mark.parametrize("name", ["lorenz63_rk4", "crf_forward", "deltanet", "rl_gru_resets"])
def test_jaxs_own_residuals_are_shrunk(name):
    run, args = full_size(name)
    around, inside = (po.explain(functools.partial(f, po.fuse), cc=90)(*args) for f in _orders(run))
    assert strategies(inside) == strategies(around)
