"""The precision of a step's matrix products, inside the loop and outside it."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.lowering import kernel
from tests import scan_cells as cells
from tests.rows_support import (
    H0,
    XS,
    H,
    assert_matches,
    by_lax,
    like,
    on_rows,
    on_triton,
    plans,
    trained,
)
from tests.scan_cells import scanned, through_weights
from tests.support import (
    RECURRENT_KERNELS,
    assert_close,
    each_kernel,
    lower_for_cuda,
    normal,
    run,
    with_gradients,
)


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
def test_a_lone_vectors_product_that_leaves_the_loop_is_in_true_float32():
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


def test_a_dot_algorithm():
    def function(scan, w, precision):
        return scan(lambda h, x: (jnp.tanh(jnp.dot(h, w, precision=precision) + x), h), H0, XS)

    exact, w = lax.DotAlgorithm(jnp.float32, jnp.float32, jnp.float32), normal(0, (H, H), scale=0.3)
    actual = on_rows(trained(functools.partial(function, precision=exact)), w, kernels=2)
    assert_matches(actual, by_lax(trained(functools.partial(function, precision="highest")), w))


def _algorithm(w, h, x):
    exact = lax.DotAlgorithm(jnp.float32, jnp.float32, jnp.float32)
    return jnp.tanh(jnp.dot(h, w, precision=exact) + x), h


@each_kernel
def test_a_dot_algorithm_is_a_precision(backend):
    actual = run(
        with_gradients(scanned(_algorithm)), cells.W, cells.H0, cells.XS, backend=backend, kernels=2
    )
    with jax.default_matmul_precision("highest"):  # XLA has no such algorithm on a CPU
        expected = run(
            with_gradients(through_weights(lambda w: w)),
            cells.W,
            cells.H0,
            cells.XS,
            backend="reference",
        )
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("size", [20, 300])
def test_a_fixed_product_in_inner_loops_rounds_as_it_does_outside_them(size):
    def run(scan, x, y):
        def balance(_, f):
            return -jax.nn.logsumexp((2 * x) @ y.T + f, 1) / 2

        def outer(f, _):
            going = lambda it: it[0] < 2
            return lax.while_loop(
                going, lambda it: (it[0] + 1, lax.fori_loop(0, 2, balance, it[1])), (0, f)
            )[1], None

        return scan(outer, jnp.zeros(size), length=2)[0]

    args, launch = (normal(0, (size, 2)), normal(1, (size, 2))), kernel.launch
    with plans(), mock.patch.object(kernel, "launch", side_effect=launch) as launched:
        actual = jax.jit(functools.partial(run, on_triton))(*args)
    (call,) = launched.call_args_list
    assert (size, size) in [port.shape[:2] for port in call.args[1].consts]
    assert_close(actual, jax.jit(functools.partial(run, lax.scan))(*args), 1e-5)
