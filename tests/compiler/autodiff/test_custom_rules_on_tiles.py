"""Custom derivatives in steps that multiply by weights, and so run on tiles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from tests.rows_support import clip_gradient, like, with_rule
from tests.scan_cells import H0, XS, B, H, T, W, check_tiles, scanned, through_weights
from tests.support import (
    assert_close,
    each_kernel,
    lower_for_cuda,
    lowered_kernels,
    run,
    with_gradients,
)


@each_kernel
@pytest.mark.parametrize("call", [lambda f: f, jax.jit, lambda f: lambda b: lax.map(f, b)])
def test_a_custom_vjp_on_a_fixed_value_acts_at_every_step(backend, call):
    def step(b, h, x):
        return h + x + h @ (0 * W) + call(clip_gradient)(b), None

    def gradient(b, backend):
        return jax.grad(lambda b: scanned(step)(b, H0, XS, backend)[0].sum())(b)

    actual = run(gradient, np.zeros(H, "float32"), backend=backend)
    np.testing.assert_allclose(actual, 0.1 * T, rtol=1e-6)


@each_kernel
def test_a_linear_rule_on_weights_keeps_its_kernels(backend):
    masked = with_rule(lambda w, g: jnp.where(w > 0, 2 * g, 0))
    check_tiles(with_gradients(through_weights(masked)), W, H0, XS, backend=backend)


@each_kernel
@pytest.mark.parametrize(
    "function",
    [
        through_weights(clip_gradient),
        through_weights(with_rule(lambda w, g: g + w)),
        scanned(lambda w, h, x: (with_rule(lambda _, g: g / abs(g).max(1)[:, None])(h @ w) + x, h)),
    ],
)
def test_a_rule_that_is_not_linear_acts_at_every_step(backend, function):
    """The tolerance is wider, since a clipped sum is small but keeps its large terms' rounding."""
    check_tiles(with_gradients(function), W, H0, XS, backend=backend, tolerance=1e-2)


@pytest.mark.uninterpreted
def test_a_backward_step_that_does_not_fit(auto_has_kernels):
    spectral = with_rule(lambda _, g: jnp.fft.fft(g).real)
    function = scanned(lambda w, h, x: (spectral(h @ w) + x, h))
    args = W, H0, like(64, B, H)
    lower = lambda f, backend: lower_for_cuda(functools.partial(f, backend=backend), *args)
    assert lowered_kernels(lower(function, "mosaic"), "mosaic") == 1
    text = lower(with_gradients(function), "auto")
    assert lowered_kernels(text, "mosaic") + lowered_kernels(text, "triton") == 1
    with pytest.raises(po.UnsupportedError, match="fft at"):
        lower(with_gradients(function), "mosaic")


@each_kernel
def test_inference_traces_no_rule(backend):
    squash = jax.custom_jvp(lambda x: jnp.tanh(x))
    squash.defjvp(lambda *_: pytest.fail("the rule was traced"))
    check_tiles(
        scanned(lambda w, h, x: (squash(h @ w + x), h)), W, H0, XS, backend=backend, kernels=1
    )


def test_a_rule_that_captures_a_tracer(auto_has_kernels):
    def gradient(w, slope, backend):
        squash = jax.custom_jvp(lambda x: jnp.tanh(x))
        squash.defjvp(lambda x, dx: (jnp.tanh(x[0]), slope * dx[0]))
        function = scanned(lambda w, h, x: (squash(h @ w + x), h))
        return jax.grad(lambda w: function(w, H0, XS, backend)[1].sum())(w)

    compiled = jax.jit(gradient, static_argnums=2)
    for backend in "auto", "mosaic":
        assert_close(compiled(W, 0.5, backend), compiled(W, 0.5, "reference"), 5e-3)


@each_kernel
def test_a_custom_function_that_captures_a_tracer(backend):
    def gradient(w, gain, backend):
        squash = jax.custom_jvp(lambda x: gain * jnp.tanh(x))
        squash.defjvp(lambda x, dx: (jnp.tanh(x[0]), dx[0]))
        function = scanned(lambda w, h, x: (squash(h @ w + x), h))
        return jax.grad(lambda w: function(w, H0, XS, backend)[1].sum())(w)

    check_tiles(gradient, W, np.float32(1), backend=backend)
