"""QR and the larger factorisations on the path between carries, in kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg

import pallas_ops as po
from tests.rows_support import check, like, trained
from tests.support import normal


def least_squares(a, b):
    """As lineax's `QR` does it."""
    transposed, taus = jnp.linalg.qr(a, mode="raw")
    rotated = lax.linalg.ormqr(transposed.mT, taus, b[:, None], transpose=True)
    return linalg.solve_triangular(transposed.mT[: len(taus)], rotated[: len(taus), 0])


def pivoted_least_squares(a, b):
    rotated, r, order = linalg.qr_multiply(a, b, pivoting=True)
    return jnp.zeros_like(rotated).at[order].set(linalg.solve_triangular(r, rotated))


def by_cholesky(a, b):
    return linalg.cho_solve(linalg.cho_factor(a @ a.T), b)


def by_inverse(a, b):
    return jnp.linalg.inv(a) @ b


def solving(solve):
    """Each row's matrix depends on its last solution."""

    def function(scan, h, a, xs):
        def step(h, x):
            return jax.vmap(solve)(a + jnp.tanh(h)[:, None] * x[..., None] / 8, x), h

        return scan(step, h, xs)

    return function


def problem(height, length):
    """It is well conditioned, and needs pivots."""
    a = normal(0, (3, height, length)) / height**0.5 + 4 * np.eye(height, length)[::-1]
    return normal(1, (3, length)), a.astype("float32"), normal(2, (2, 3, height))


@pytest.mark.parametrize(
    ("solve", "height", "length", "lanes"),
    [
        pytest.param(least_squares, 70, 2, 32, marks=pytest.mark.quick),
        (least_squares, 70, 9, 64),
        (pivoted_least_squares, 6, 2, 8),
        (jnp.linalg.solve, 17, 17, 32),
    ],
)
def test_solves(solve, height, length, lanes):
    h, a, xs = problem(height, length)
    a[1] = np.nan
    last, _ = check(solving(solve), h, a, xs, lanes=lanes)
    assert np.isnan(last).any(1).tolist() == [False, True, False]


def test_a_cholesky_factor_as_the_state():
    def function(scan, factor, xs):
        return scan(
            lambda h, x: (jnp.linalg.cholesky(h * x[:, None] + 9 * jnp.eye(17)), ()), factor, xs
        )

    check(function, normal(0, (2, 17, 17)) / 4, normal(1, (2, 2, 17)), lanes=32)


def test_the_gradient_of_an_orthogonal_iteration():
    def function(scan, q, xs):
        return scan(lambda q, x: (jnp.linalg.qr(q + x / 4)[0], None), q, xs)[0]

    check(trained(function), normal(0, (4, 3, 2)), normal(1, (2, 4, 3, 2)), kernels=2, lanes=1)


@pytest.mark.uninterpreted
@pytest.mark.usefixtures("kernels_win")
@pytest.mark.parametrize(
    ("solve", "height"),
    [(by_cholesky, 32), (by_inverse, 32), (least_squares, 1024)],
)
def test_the_largest_are_short_enough_for_auto(solve, height):
    function = functools.partial(solving(solve), po.scan)
    (record,) = po.explain(function)(like(64, 32), like(64, height, 32), like(100, 64, height))
    assert (record.backend, record.reasons) == ("triton", ())
