"""Decompositions of QR and of products of reflections."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from jax import lax
from jax._src.lax.linalg import geqp3, geqrf
from jax.scipy import linalg

from tests.compiler.row_ir.decompositions.support import ROWS, check, normal, run_both, tolerance


@pytest.mark.parametrize(
    ("height", "length", "dtype"),
    [
        pytest.param(5, 2, np.float32, marks=pytest.mark.quick),
        (2, 4, np.complex64),
        (1, 1, np.complex64),
        (40, 9, np.complex128),
        (9, 12, np.float64),
        (1024, 32, np.float64),
    ],
)
def test_qr(height, length, dtype, lapack):
    def function(a):
        return geqrf(a), lax.linalg.qr(a, full_matrices=height < 100)

    a = normal(ROWS if height < 100 else 4, height, length, dtype=dtype)
    a[0], a[1], a[2, :, 0], a[3, 0, 0] = 0, np.triu(a[1]), 0, -0.0
    check(function, a, atol=tolerance(dtype, 1000))


@pytest.mark.parametrize(("height", "length", "dtype"), [(7, 4, np.complex128), (3, 6, np.float64)])
def test_qr_with_pivots(height, length, dtype, lapack):
    a = normal(ROWS, height, length, dtype=dtype)
    a[0], a[1], a[2, :, 0] = 0, np.eye(height, length), 0
    a[3, :, 1] *= 1e-200
    leading = np.zeros((ROWS, length), np.int32)
    leading[4, 2] = leading[5, [0, 3]] = leading[6, 1:3] = 1
    check(geqp3, a, leading, atol=1e-12)


@pytest.mark.parametrize(("count", "dtype"), [(2, np.complex128), (9, np.complex128), (0, float)])
def test_products_of_reflections(count, dtype, lapack):
    def function(a, taus, c):
        return lax.linalg.householder_product(a, taus), [
            lax.linalg.ormqr(a, taus, c if left else c.mT, left=left, transpose=transpose)
            for left, transpose in itertools.product([False, True], repeat=2)
        ]

    a, c = normal(ROWS, 11, 10, dtype=dtype) / 3, normal(ROWS, 11, 2, dtype=dtype, seed=1)
    check(function, a, normal(ROWS, count, dtype=dtype, seed=2), c, atol=1e-10)


@pytest.mark.parametrize(("length", "pivoting"), [(2, False), (9, False), (3, True)])
def test_qr_at_extremes(length, pivoting):
    """SciPy in float64 is the judge, since no square overflows there."""
    a = normal(7, 12, length)
    a[0] *= 1e30
    a[1] *= 1e-30
    a[2] *= np.geomspace(1e-30, 1e30, length)
    a[3, 1:, 0] *= 1e-30  # It is still reflected, which changes its sign.
    a[4, 0, 0] = 3e38
    a[5, :, 1] = a[5, :, 0]
    a[6, 3, 0] = np.nan
    results, _ = run_both(functools.partial(linalg.qr, mode="economic", pivoting=pivoting), a)
    q, r, *_ = results.values()
    for row in range(5):
        wanted = scipy.linalg.qr(a[row].astype(float), mode="economic", pivoting=pivoting)
        sizes = np.linalg.norm(wanted[1], axis=0)
        np.testing.assert_allclose(q[row], wanted[0], atol=1e-5)
        np.testing.assert_allclose(r[row] / sizes, wanted[1] / sizes, atol=1e-5)
    # Rounding decides where a dependent column points, so only the identities hold.
    order = results["[2]"][5] if pivoting else slice(None)
    np.testing.assert_allclose(q[5] @ r[5], a[5][:, order], atol=1e-5)
    np.testing.assert_allclose(q[5].T @ q[5], np.eye(length), atol=1e-5)
    assert np.isnan(r[6, 0, 0])


def test_what_is_built_on_qr(lapack):
    def function(a, b):
        return {
            "modes": [jnp.linalg.qr(a, mode) for mode in ("r", "raw")],
            "multiply": [linalg.qr_multiply(a, b, pivoting=each) for each in (False, True)],
            "gradient": jax.grad(lambda a: b @ jnp.linalg.qr(a)[0].sum(1))(a),
        }

    check(jax.vmap(function), normal(ROWS, 3, 2), normal(ROWS, 3), rtol=1e-4, atol=1e-5)
