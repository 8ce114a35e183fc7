"""Steps that call a `custom_jvp`, `custom_vjp` or `custom_vmap` function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.rows_support import (
    H0,
    XS,
    B,
    H,
    T,
    assert_matches,
    by_lax,
    check,
    clip_gradient,
    compiled,
    looped,
    on_rows,
    on_triton,
    trained,
    under_auto,
    with_rule,
)
from tests.scan_cells import drawn
from tests.support import assert_close, normal


@pytest.mark.parametrize("call", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("on", ["const", "input"])
def test_a_custom_rule_acts_at_every_step(call, on):
    def gradient(scan, b):
        def step(h, x):
            return h + x + call(clip_gradient)(b if on == "const" else b + 0 * x), None

        return scan(step, jnp.zeros(H), XS[:3, 0])[0].sum()

    def function(scan, b):
        return jax.grad(functools.partial(gradient, scan))(b)

    np.testing.assert_allclose(on_rows(function, jnp.zeros(H), kernels=0), 0.3, rtol=1e-6)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_an_effect_in_a_custom_rule_happens_at_every_step(any_gpu, kind):
    seen = []

    def watch(value):
        jax.debug.callback(seen.append, value)
        return value

    watched = jax.custom_jvp(lambda x: x) if kind == "jvp" else with_rule(lambda _, g: watch(g))
    if kind == "jvp":
        watched.defjvp(lambda x, dx: (watch(x[0]), dx[0]))
    function = trained(looped(lambda h, x: (jnp.tanh(watched(h) + x), h)))
    actual = under_auto(function, H0, XS)
    jax.effects_barrier()
    assert len(seen) == T
    assert_matches(actual, by_lax(function, H0, XS))
    with pytest.raises(po.UnsupportedError, match="effect"):
        compiled(function, on_triton, H0, XS)


def test_a_step_keeps_its_checkpoint_when_a_rules_effect_leaves_it_to_xla(any_gpu):
    seen, watched = [], jax.custom_jvp(lambda x: x)
    watched.defjvp(lambda x, dx: (jax.debug.callback(seen.append, x[0]) or x[0], dx[0]))
    step = jax.checkpoint(lambda h, x: (jnp.tanh(watched(h) + x), h))
    under_auto(trained(looped(step)), H0, XS)
    jax.effects_barrier()
    assert len(seen) == 2 * T  # once in the forward pass, and once as the step is recomputed


@pytest.mark.parametrize("part", ["function", "rule"])
def test_a_custom_jvp_that_captures_a_tracer(part):
    def gradient(scan, h, gain):
        squash = jax.custom_jvp(lambda x: jnp.tanh(x) * (gain if part == "function" else 1))
        squash.defjvp(lambda x, dx: (jnp.tanh(x[0]), dx[0] * (gain if part == "rule" else 1)))
        return jax.grad(lambda h: scan(lambda h, x: (squash(h + x), h), h, XS)[1].sum())(h)

    check(gradient, H0, np.float32(0.5))


def test_inference_traces_no_rule():
    squash = jax.custom_jvp(lambda x: jnp.tanh(x))
    squash.defjvp(lambda *_: pytest.fail("the rule was traced"))
    check(looped(lambda h, x: (squash(h + x), h)), H0, XS)


def test_inference_runs_where_the_derivative_has_no_kernel(any_gpu):
    blurred = with_rule(lambda _, g: jnp.fft.fft(g).real / H)
    function, xs = looped(lambda h, x: (blurred(h) / 2 + x, h)), normal(1, (64, B, H))
    check(function, H0, xs, scan=po.scan)
    assert_matches(under_auto(trained(function), H0, xs), by_lax(trained(function), H0, xs))
    with pytest.raises(po.UnsupportedError, match="fft"):
        compiled(trained(function), on_triton, H0, xs)


@pytest.mark.parametrize("forward", ["the body", "itself", "another function"])
def test_second_derivatives_follow_the_forward_rule_of_a_custom_vjp(forward):
    squash = jax.custom_vjp(jnp.tanh)
    rule = {"the body": jnp.tanh, "itself": squash, "another function": jnp.sin}[forward]
    squash.defvjp(lambda x: (rule(x), x), lambda x, slope: (slope / (1 + x * x),))

    def derivatives(gain, backend):
        def total(gain):
            return po.scan(
                lambda h, x: (squash(gain * h + x), h), drawn(8), drawn(3, 8), backend=backend
            )

        return jax.value_and_grad(jax.grad(lambda gain: total(gain)[0].sum()))(gain)

    # No kernel is left in such a program, but a named backend runs the fused step or raises.
    compiled = jax.jit(derivatives, static_argnums=1)
    assert_close(compiled(0.7, "triton"), compiled(0.7, "reference"), 1e-5)


def test_rbg_keys_in_a_backward_rule(kernels_win):
    def noisy(x, g):
        key = jax.random.key(x[0].astype("int32"), impl="rbg")
        return g + jax.random.normal(key, g.shape)

    def gradient(scan, xs):
        step = lambda h, x: (h / 2 + with_rule(noisy)(x), None)
        return jax.grad(lambda xs: scan(step, xs[0], xs)[0].sum())(xs)

    xs = np.arange(40, dtype="float32").reshape(10, 4)
    assert_matches(under_auto(gradient, xs), by_lax(gradient, xs))


def test_a_ref_that_only_a_backward_rule_writes(kernels_win):
    def backward(total, g):
        total[...] += g.sum()
        return None, g

    watched = jax.custom_vjp(lambda total, x: x)
    watched.defvjp(lambda total, x: (x, total), backward)

    def gradient(scan, xs):
        total = jax.new_ref(0.0)
        step = lambda h, x: (watched(total, jnp.sin(h + x)), None)
        return jax.grad(lambda xs: scan(step, xs[0], xs)[0].sum())(xs), total[...]

    xs = normal(0, (6, 4))
    assert_matches(under_auto(gradient, xs), by_lax(gradient, xs))


def watched_by_vmap(seen):
    function = jax.custom_batching.custom_vmap(jnp.sin)

    @function.def_vmap
    def rule(size, is_mapped, x):
        jax.debug.callback(seen.append, x.sum())
        return jnp.cos(x), True

    return function


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_custom_vmap_rule_acts_only_under_the_callers_vmap(kernels_win, is_mapped):
    seen = []

    def function(scan, xs):
        def one(xs):
            return scan(lambda h, x: (h / 2 + watched_by_vmap(seen)(x), h), xs[0], xs)

        return jax.vmap(one)(xs) if is_mapped else one(xs)

    xs = normal(0, (3, 5, 4))
    actual = under_auto(function, xs)
    jax.effects_barrier()
    assert len(seen) == 5 * is_mapped
    assert_matches(actual, by_lax(function, xs))
