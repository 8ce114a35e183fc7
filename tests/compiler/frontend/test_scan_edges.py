"""Unusual steps. Each either fuses and matches `lax.scan`, or is refused with its reason."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from tests.support import assert_close, assert_same_types, normal, run, with_gradients


def r(*shape):
    return jnp.asarray(normal(len(shape), shape))


W, TABLE, KEYS = r(8, 8) / 3, r(11, 8), jax.random.split(jax.random.key(0), 3)
STEPS = r(3)

FUSING = {
    "noise from keys": (
        lambda h, key: (jnp.tanh(h @ W) + jax.random.normal(key, h.shape), h),
        r(2, 8),
        KEYS,
    ),
    "embedding and argmax": (
        lambda h, i: (jnp.tanh(h @ W + TABLE[i]), h.argmax(-1)),
        r(2, 8),
        np.ones((3, 2), "int8"),
    ),
    "empty input": (lambda h, x: (h / 2 + x[0] + x[1].sum(), x[1]), r(8), (r(3, 8), r(3, 0))),
    "empty output": (lambda h, x: (h + x, h[:0]), r(8), r(3, 8)),
    "boolean carry": (lambda c, x: (c ^ (x > 0), c), r(2, 40) > 0, r(3, 2, 40)),
    "integer carry": (lambda c, x: (c + x, c * 2), 0, np.arange(3)),
    "swapped carries": (lambda c, x: (c[::-1], 1.0), (r(8), -r(8)), STEPS),
    "loop over an input": (
        lambda h, x: (h + lax.scan(lambda a, b: (a + b, a), 0.0, x)[1], h),
        r(8),
        r(3, 8),
    ),
    "constant carry": (lambda h, x: (jnp.zeros_like(h), h), r(2, 8), STEPS),
    "carry for each row": (
        lambda c, x: ((c[0] @ W * c[1][:, None], c[1] * x), c[1]),
        (r(8, 8), r(8)),
        r(3, 8),
    ),
    "carry for each feature": (
        lambda c, x: ((c[0] @ W * c[1], c[1] * x), c[1]),
        (r(8, 8), r(8)),
        r(3, 8),
    ),
    "carries that never meet": (lambda c, x: ((c[0] * x, c[1] + x), c), (r(50), r(70)), STEPS),
    "stacked layers": (
        lambda h, x: (jnp.stack([h[0] @ W + x, h[1] @ W + h[0]]), h[1]),
        r(2, 5, 8),
        r(3, 5, 8),
    ),
    "one feature": (lambda h, x: (jnp.tanh(h @ W[:1, :1] + x), h), r(5, 1), r(3, 5, 1)),
    "the same weights twice": (
        lambda h, x: (jnp.tanh(jnp.tanh(h @ W) @ W + h @ W), h),
        r(3, 8),
        STEPS,
    ),
    "checkpoint and glu": (
        jax.checkpoint(lambda h, x: (jax.nn.glu(h @ jnp.hstack([W, W.T])) + x, h)),
        r(3, 8),
        STEPS,
    ),
    "rows that meet": (lambda h, x: (h.T + x, h), r(8, 8), r(3, 8, 8)),
    "weights on both sides": (lambda h, x: (W @ h @ W, h), r(8, 8), STEPS),
    "product of integers": (
        lambda h, x: (h @ np.tri(8, dtype=int), h),
        np.ones((2, 8), int),
        STEPS,
    ),
    "key alone": (
        lambda key, x: (jax.random.split(key)[0], x * jax.random.normal(key)),
        jax.random.PRNGKey(0),
        STEPS,
    ),
    "complex carry": (lambda h, x: (0.5j * h + x, h.real), r(8) + 0j, STEPS),
}
REFUSED = {
    "fft at .* has no kernel": (lambda h, x: (jnp.fft.fft(h) + x, h), r(8) + 0j, STEPS),
    "needs float8": (lambda h, x: (-h, h), r(8).astype(jnp.float8_e4m3fn), STEPS),
    "Ref.*is not an array": (lambda h, ref: (h + ref[...], h), r(8), jax.new_ref(r(3, 8))),
}


@pytest.mark.parametrize("name", FUSING)
def test_fuses(name):
    step, *args = FUSING[name]
    function = with_gradients(lambda init, xs, backend: po.scan(step, init, xs, backend=backend))
    actual, expected = (run(function, *args, backend=each) for each in ("triton", "reference"))
    assert_same_types(actual, expected)
    assert_close(actual, expected, 1e-2)


def test_a_step_with_no_carry_needs_no_loop():
    function = jax.jit(lambda xs: po.scan(lambda h, x: (h, 2 * x), None, xs, backend="triton")[1])
    assert "while" not in function.lower(STEPS).as_text()
    assert_close(function(STEPS), 2 * STEPS, 0)


@pytest.mark.parametrize("reason", REFUSED)
@pytest.mark.source_lines
def test_is_refused(reason):
    with pytest.raises(po.UnsupportedError, match=reason):
        po.scan(*REFUSED[reason], backend="triton")


def test_weights_get_a_gradient_through_operands_that_have_none():
    def function(w, h, backend):
        return po.scan(
            lambda h, x: (h / 2 + (h > 0).astype(h.dtype) @ w + x, h), h, STEPS, backend=backend
        )

    actual, expected = (
        run(with_gradients(function), W, r(3, 8), backend=each) for each in ("triton", "reference")
    )
    assert expected[1][0].any()
    assert_close(actual, expected, 1e-2)


def test_python_numbers_in_64_bit_mode():
    def function(h, backend):
        return po.scan(
            lambda h, x: (jax.nn.softplus(h @ W * 0.9 + 2 * x), h), h, STEPS, backend=backend
        )

    with jax.enable_x64():
        actual, expected = (
            run(with_gradients(function), r(2, 8), backend=each) for each in ("triton", "reference")
        )
    assert_close(actual, expected, 1e-2)


@pytest.mark.parametrize("forward", ["the body", "itself", "another function"])
def test_second_derivatives_follow_the_forward_rule_of_a_custom_vjp(forward):
    squash = jax.custom_vjp(jnp.tanh)
    rule = {"the body": jnp.tanh, "itself": squash, "another function": jnp.sin}[forward]
    squash.defvjp(lambda x: (rule(x), x), lambda x, slope: (slope / (1 + x * x),))

    def derivatives(gain, backend):
        def total(gain):
            return po.scan(lambda h, x: (squash(gain * h + x), h), r(8), r(3, 8), backend=backend)

        return jax.value_and_grad(jax.grad(lambda gain: total(gain)[0].sum()))(gain)

    # No kernel is left in such a program, but a named backend runs the fused step or raises.
    compiled = jax.jit(derivatives, static_argnums=1)
    assert_close(compiled(0.7, "triton"), compiled(0.7, "reference"), 1e-5)
