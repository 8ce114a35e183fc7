"""Unusual steps and carries that `scan` fuses, against `lax.scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from tests.rows_support import H0, XS, T, check, looped, trained
from tests.scan_cells import drawn
from tests.support import assert_close, assert_same_types, run, with_gradients

W, TABLE, KEYS = drawn(8, 8) / 3, drawn(11, 8), jax.random.split(jax.random.key(0), 3)
STEPS = drawn(3)
FUSING = {
    "noise from keys": (
        lambda h, key: (jnp.tanh(h @ W) + jax.random.normal(key, h.shape), h),
        drawn(2, 8),
        KEYS,
    ),
    "embedding and argmax": (
        lambda h, i: (jnp.tanh(h @ W + TABLE[i]), h.argmax(-1)),
        drawn(2, 8),
        np.ones((3, 2), "int8"),
    ),
    "empty input": (
        lambda h, x: (h / 2 + x[0] + x[1].sum(), x[1]),
        drawn(8),
        (drawn(3, 8), drawn(3, 0)),
    ),
    "empty output": (lambda h, x: (h + x, h[:0]), drawn(8), drawn(3, 8)),
    "boolean carry": (lambda c, x: (c ^ (x > 0), c), drawn(2, 40) > 0, drawn(3, 2, 40)),
    "integer carry": (lambda c, x: (c + x, c * 2), 0, np.arange(3)),
    "swapped carries": (lambda c, x: (c[::-1], 1.0), (drawn(8), -drawn(8)), STEPS),
    "loop over an input": (
        lambda h, x: (h + lax.scan(lambda a, b: (a + b, a), 0.0, x)[1], h),
        drawn(8),
        drawn(3, 8),
    ),
    "constant carry": (lambda h, x: (jnp.zeros_like(h), h), drawn(2, 8), STEPS),
    "carry for each row": (
        lambda c, x: ((c[0] @ W * c[1][:, None], c[1] * x), c[1]),
        (drawn(8, 8), drawn(8)),
        drawn(3, 8),
    ),
    "carry for each feature": (
        lambda c, x: ((c[0] @ W * c[1], c[1] * x), c[1]),
        (drawn(8, 8), drawn(8)),
        drawn(3, 8),
    ),
    "carries that never meet": (
        lambda c, x: ((c[0] * x, c[1] + x), c),
        (drawn(50), drawn(70)),
        STEPS,
    ),
    "stacked layers": (
        lambda h, x: (jnp.stack([h[0] @ W + x, h[1] @ W + h[0]]), h[1]),
        drawn(2, 5, 8),
        drawn(3, 5, 8),
    ),
    "one feature": (lambda h, x: (jnp.tanh(h @ W[:1, :1] + x), h), drawn(5, 1), drawn(3, 5, 1)),
    "the same weights twice": (
        lambda h, x: (jnp.tanh(jnp.tanh(h @ W) @ W + h @ W), h),
        drawn(3, 8),
        STEPS,
    ),
    "checkpoint and glu": (
        jax.checkpoint(lambda h, x: (jax.nn.glu(h @ jnp.hstack([W, W.T])) + x, h)),
        drawn(3, 8),
        STEPS,
    ),
    "rows that meet": (lambda h, x: (h.T + x, h), drawn(8, 8), drawn(3, 8, 8)),
    "weights on both sides": (lambda h, x: (W @ h @ W, h), drawn(8, 8), STEPS),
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
    "complex carry": (lambda h, x: (0.5j * h + x, h.real), drawn(8) + 0j, STEPS),
}


@pytest.mark.parametrize("name", FUSING)
def test_an_unusual_step_fuses(name):
    step, *args = FUSING[name]
    function = with_gradients(lambda init, xs, backend: po.scan(step, init, xs, backend=backend))
    actual, expected = (run(function, *args, backend=each) for each in ("triton", "reference"))
    assert_same_types(actual, expected)
    assert_close(actual, expected, 1e-2)


def test_a_step_with_no_carry_needs_no_loop():
    function = jax.jit(lambda xs: po.scan(lambda h, x: (h, 2 * x), None, xs, backend="triton")[1])
    assert "while" not in function.lower(STEPS).as_text()
    assert_close(function(STEPS), 2 * STEPS, 0)


def test_python_numbers_in_64_bit_mode():
    def function(h, backend):
        return po.scan(
            lambda h, x: (jax.nn.softplus(h @ W * 0.9 + 2 * x), h), h, STEPS, backend=backend
        )

    with jax.enable_x64():
        actual, expected = (
            run(with_gradients(function), drawn(2, 8), backend=each)
            for each in ("triton", "reference")
        )
    assert_close(actual, expected, 1e-2)


def _with_key(make, split=jax.random.split):
    def function(scan, h, xs):
        def step(carry, x):
            key, fresh = split(carry[1])
            return (carry[0] / 2 + x * jax.random.normal(fresh, x.shape), key), jax.random.bits(
                fresh
            )

        return scan(step, (h, make(7)), xs)

    return function


def _indexed(scan, h, xs):
    def step(carry, _):
        h, t, kept = carry
        h = jnp.tanh(h + xs[t])
        return (h, t + 1, kept.at[t].set(h)), None

    return scan(step, (h, 0, jnp.zeros_like(xs)), length=T)


def _running_loss(scan, h, xs):
    def step(carry, x):
        h = jnp.tanh(carry[0] + x)
        return (h, carry[1] + ((h - x) ** 2).mean()), None

    return scan(step, (h, 0.0), xs)


def _by_row(branch):
    return looped(lambda h, x: (jax.vmap(branch)(h, x), h))


def _branches_in_parts(h, x):
    z, key = lax.complex(h, x), jax.random.key(0)
    z, key = lax.cond(h[0, 0] > 0, lambda: (z, key), lambda: (z * z, jax.random.fold_in(key, 1)))
    return jnp.tanh(z.real) + jax.random.uniform(key) - 0.5, h


SPELLINGS = {
    "select": looped(lambda h, x: (jnp.select([h > 1, x > 0], [h / 2, h + x], -0.25), h)),
    "tile": looped(lambda h, x: (jnp.tile(h[:, :2], (1, 3)) / 2 + x, h)),
    "remainder": looped(lambda h, x: ((h + x) % 1.5, h)),
    "cond": _by_row(lambda h, x: lax.cond(h[0] > 0, lambda: h / 2 - x, lambda: jnp.sin(h) + x)),
    "switch": _by_row(lambda h, x: lax.switch(h[:3].argmax(), [jnp.sin, jnp.cos, jnp.tanh], h + x)),
    "cond that guards a root": looped(
        lambda h, x: (lax.cond(h[0, 0] > 0, lambda: jnp.sqrt(h[0, 0]) * x, lambda: h / 2 + x), h)
    ),
    "switch past its ends": looped(
        lambda h, x: (lax.switch(3 * h[0].argmax() - 4, [jnp.sin, jnp.cos, jnp.tanh], h + x), h)
    ),
    "cond on a key and a complex number": looped(_branches_in_parts),
    "inner loop": looped(lambda h, x: (lax.fori_loop(0, 3, lambda i, h: jnp.sin(h) + i * x, h), h)),
    "running loss": _running_loss,
    "counter": _indexed,
    "typed key": _with_key(jax.random.key),
    "raw key": _with_key(jax.random.PRNGKey),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_control_flow_counters_and_keys_fuse(name):
    check(trained(SPELLINGS[name]), H0, XS, kernels=2, tolerance=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("is_partitionable", [False, True])
def test_keys_give_the_bits_of_the_setting_at_trace_time(is_partitionable):
    with jax.threefry_partitionable(is_partitionable):
        check(SPELLINGS["typed key"], H0, XS[:2])


@pytest.mark.parametrize("on", ["carry", "input"])
def test_a_long_chain(on):
    def step(h, x):
        z = h if on == "carry" else x
        for _ in range(200):
            z = z * 0.999 + 0.001
        return h / 2 + z / 4 + x, h

    check(trained(looped(step)), H0[0], XS[:2, 0], kernels=2)
