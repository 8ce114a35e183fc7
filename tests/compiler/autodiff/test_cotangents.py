"""Which of a loop's results and operands have a cotangent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests import scan_cells as cells
from tests.rows_support import H, T, check
from tests.scan_cells import check_tiles, drawn, scanned
from tests.support import assert_close, each_kernel, run, with_gradients


@pytest.mark.quick
@pytest.mark.parametrize("unused", ["output", "carry"])
def test_a_result_that_the_loss_does_not_use_has_no_cotangent(unused):
    def gradients(scan, a, xs):
        def loss(a, xs):
            def step(carry, x):
                h = a * carry[0] + x
                return (h, jnp.log(h) if unused == "carry" else carry[1]), (h, jnp.log(h))

            return scan(step, (jnp.zeros(H), jnp.zeros(H)), xs)[1][0].sum()

        return jax.grad(loss, (0, 1))(a, xs)

    xs = np.float32(np.arange(T)[:, None] > np.arange(H))
    assert all(np.isfinite(each).all() for each in check(gradients, np.float32(0.5), xs))


@each_kernel
@pytest.mark.parametrize("unused", ["output", "carry"])
def test_a_result_that_the_loss_does_not_use_has_no_cotangent_on_tiles(backend, unused):
    def step(w, carry, x):
        h = jax.nn.relu(carry[0] @ w + x) * (x > 0)
        return (h, jnp.log(h) if unused == "carry" else carry[1]), (h, jnp.log(h))

    def gradients(w, xs, backend):
        def loss(w, xs):
            return scanned(step)(w, (cells.H0, cells.H0), xs, backend)[1][0].sum()

        return jax.grad(lambda *args: jax.vmap(loss, (None, 0))(*args).sum(), (0, 1))(w, xs)

    check_tiles(gradients, cells.W, np.stack([cells.XS, -cells.XS]), backend=backend)


@each_kernel
def test_a_loss_on_one_last_carry(backend):
    def step(w, carry, x):
        low = jnp.tanh(carry[0] @ w[0] + x)
        return (low, jnp.sqrt(abs(carry[1] @ w[1]) * (low > 0))), low

    def gradients(w, init, backend):
        return jax.grad(lambda *args: scanned(step)(*args, cells.XS, backend)[0][0].sum(), (0, 1))(
            w, init
        )

    check_tiles(gradients, (cells.W, cells.W.T), (cells.H0, cells.H0), backend=backend)


W = drawn(8, 8) / 3
STEPS = drawn(3)


def test_weights_get_a_gradient_through_operands_that_have_none():
    def function(w, h, backend):
        return po.scan(
            lambda h, x: (h / 2 + (h > 0).astype(h.dtype) @ w + x, h), h, STEPS, backend=backend
        )

    actual, expected = (
        run(with_gradients(function), W, drawn(3, 8), backend=each)
        for each in ("triton", "reference")
    )
    assert expected[1][0].any()
    assert_close(actual, expected, 1e-2)
