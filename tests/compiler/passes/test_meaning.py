"""The passes keep a program's meaning: its rounding, its effects, and whether it ends."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from tests.rows_support import (
    assert_matches,
    by_lax,
    check,
    compiled,
    like,
    on_rows,
    on_triton,
    plans,
    with_rule,
)
from tests.support import RECURRENT_KERNELS, launches, lower_for_cuda, normal


def under_auto(function, *args):
    return jax.block_until_ready(compiled(function, po.scan, *args)(*args))


# Running sums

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


def test_nor_does_one_whose_terms_alternate_in_time():
    def function(scan, xs):
        return scan(lambda total, x: (total + x, None), 0.0, xs)[0]

    assert on_rows(function, (PAIRS * SIGNS).ravel(), kernels=0) == 250


def test_nor_one_over_many_rows():
    def function(scan, h):
        step = lambda carry, _: ((carry[0] + carry[1].sum(), carry[1].clip(-1e7)), None)
        return scan(step, (0.0, h), length=400)[0][0]

    h = np.zeros(40, np.float32)
    h[:2] = PAIRS[0] * SIGNS
    assert on_rows(function, h) == 50


def test_nor_a_histograms():
    def function(scan, pairs):
        step = lambda bins, t: (bins.at[np.int32([3, 3])].add(t * SIGNS), None)
        return scan(step, jnp.zeros(20), pairs)[0][3]

    assert on_rows(function, PAIRS, kernels=0) == 250


@pytest.mark.parametrize("term", [lambda p, t: p * (t[0] - t[1]), lambda p, t: p * t[0] - p * t[1]])
@pytest.mark.parametrize("is_inside", [False, True])
def test_nor_a_gradient(term, is_inside):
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


# Products


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
def test_a_scaled_loss_in_float16_has_finite_gradients(backend):
    def step_with(w, h, _):
        halves = h.astype("float16"), w.astype("float16")
        return h + jnp.tanh(jnp.dot(*halves, preferred_element_type="float32")) / 1024, None

    def scaled(scan, w, h):
        def loss(w):
            return 2.0**27 * scan(functools.partial(step_with, w), h, length=3)[0].sum()

        return jax.grad(loss)(w)

    args = normal(0, (32, 32), scale=0.005), normal(1, (8, 32), scale=0.005)
    with plans(warps=4):
        actual = jax.jit(functools.partial(scaled, functools.partial(po.scan, backend=backend)))(
            *args
        )
    expected = by_lax(scaled, *args)
    assert np.isfinite(expected).all()
    assert_matches(actual, expected, 3e-3)


ROTATION = np.linalg.qr(normal(0, (160, 160), "float64"))[0]


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@pytest.mark.parametrize(
    ("shape", "multiply"),
    [((160,), lambda h, w: h @ w), ((1, 160), functools.partial(jnp.dot, precision="default"))],
)
def test_a_lone_vector_is_multiplied_in_true_float32(backend, shape, multiply):
    def function(w, h):
        return po.scan(lambda h, _: (multiply(h, w), None), h, length=12, backend=backend)[0]

    h = normal(1, shape)
    with plans(warps=4) as launched:
        actual = jax.jit(function)(np.float32(ROTATION), h)
    assert [plan.strategy for plan in launched] == ["tiles"]
    expected = h @ np.linalg.matrix_power(np.float64(np.float32(ROTATION)), 12)
    assert np.linalg.norm(actual - expected) < 3e-6 * np.linalg.norm(expected)


@pytest.mark.uninterpreted
def test_so_is_one_that_leaves_the_loop():
    def loss(w, u, table, xs, tokens):
        def step(h, now):
            x = lax.fori_loop(0, 2, lambda _, x: jnp.sin(x @ u), now[0])
            return jnp.tanh(x @ u + h @ w + table[h.argmax()] @ u), h

        return on_triton(step, jnp.zeros(160), (xs, tokens))[1].sum()

    args = *[like(160, 160)] * 3, like(400, 160), like(400, dtype="int32")
    for function in loss, jax.grad(loss, (0, 1)):
        products = [
            it for it in lower_for_cuda(function, *args).splitlines() if "dot_general" in it
        ]
        assert products and all("HIGHEST" in each for each in products)


# Custom rules


def test_rbg_keys_in_a_backward_rule(kernels_win):
    def noisy(x, g):
        key = jax.random.key(x[0].astype("int32"), impl="rbg")
        return g + jax.random.normal(key, g.shape)

    def gradient(scan, xs):
        step = lambda h, x: (h / 2 + with_rule(noisy)(x), None)
        return jax.grad(lambda xs: scan(step, xs[0], xs)[0].sum())(xs)

    xs = np.arange(40, dtype="float32").reshape(10, 4)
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


def test_another_librarys_primitive_is_not_mapped_over_time():
    from equinox.internal import unvmap_max

    def function(scan, xs):
        return scan(lambda h, x: (h // 2 + unvmap_max(x), h), 0, xs)

    check(function, np.arange(9, dtype="int32"))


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


@pytest.mark.parametrize("method", ["max", "min", "set", "add"])
def test_tied_writes_share_a_gradient_as_in_jax(method):
    def gradient(scan, buffer, vs):
        def step(buffer, now):
            return getattr(buffer.at[now[0]], method)(now[1]), None

        loss = lambda *args: scan(step, args[0], (np.int32([3, 3, 3, 5]), args[1]))[0].sum()
        return jax.grad(loss, (0, 1))(buffer, vs)

    check(gradient, np.ones(20, "float32"), np.ones(4, "float32"), kernels=0)


WRITES = {
    "a ring": lambda b, t, v: b.at[t % 19].set(v[:3]),
    "dropped": lambda b, t, v: b.at[3 * t - 9].set(v[:3], wrap_negative_indices=False),
    "overlapping": lambda b, t, v: lax.dynamic_update_slice(
        b, v.reshape(3, 2), (t * 7 % 23, t % 2)
    ),
    "for each row": lambda b, t, v: jax.vmap(lambda b, i, v: b.at[i].set(v), (1, 0, 0), 1)(
        b, (t * np.int32([1, 2, 0])) % 5, v[:3]
    ),
    "narrow indices": lambda b, t, v: b.at[(t * 20).astype("uint8")].set(v[:3], mode="clip"),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("reverse", [False, True])
def test_the_last_write_to_a_buffer_wins(write, reverse):
    def function(scan, buffer, vs):
        step = lambda b, now: (write(b, *now), None)
        return scan(step, buffer, (jnp.arange(len(vs)), vs), reverse=reverse)[0]

    check(function, normal(0, (20, 3)), normal(1, (30, 6)), kernels=0, tolerance=0)


# Tracing


@pytest.mark.parametrize(
    "init", [0.0, 0, np.zeros((), "float32")], ids=["weak", "promoted", "array"]
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad, jax.checkpoint])
@pytest.mark.parametrize("last", [jnp.sin, lambda x: jnp.fft.fft(x[None]).real[0]])
def test_f_is_traced_as_often_as_by_lax_scan(any_gpu, init, wrap, last):
    def numbers(scan):
        draws = itertools.count(1)
        step = lambda h, x: (last(h + x * next(draws)), None)
        function = wrap(lambda x: scan(step, init, x * jnp.ones(200))[0])
        return [function(0.01), function(0.01), next(draws)]

    np.testing.assert_allclose(numbers(po.scan), numbers(lax.scan), 1e-4)


def test_a_weak_type_stays_weak():
    last, _ = on_triton(lambda h, _: (h / 2 + 1, None), 1.0, length=5)
    assert (last * jnp.ones((), "bfloat16")).dtype == "bfloat16"


# Loops that might not end


def halved(x):
    """It never ends on infinity."""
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


def test_nor_does_one_in_a_backward_rule(kernels_win):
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
