"""Decompositions of Cholesky, LU and triangular solves."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, stats

from tests.compiler.row_ir.decompositions.support import ROWS, check, normal


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_factorisations_and_triangular_solves(dtype):
    def function(a, definite, b):
        results = {
            "cholesky": lax.linalg.cholesky(definite, symmetrize_input=False),
            "lu": [lax.linalg.lu(part) for part in (a, a[:, :2], a[:, :, :2], a[:, :1, :1])],
        }
        names = ["left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"]
        for flags in itertools.product([False, True], repeat=5):
            if flags[3] == (dtype == np.complex64 and flags[0] != flags[4]):
                options = dict(zip(names, flags, strict=True))
                right = b if flags[0] else b.mT
                results[str(options)] = lax.linalg.triangular_solve(a[:, 1:, 1:], right, **options)
        return results

    a = normal(ROWS, 4, 4, dtype=dtype)
    definite = np.tril(a @ a.mT.conj() + np.eye(4, dtype=dtype))
    definite[0, 3, 3], definite[1] = -1, 0
    a[0, :, 0] = 0
    a[1, :, 0] = [1, -2, 2, -2]
    # cuBLAS takes other pivots than LAPACK where a matrix is singular or complex.
    with jax.default_device(jax.devices("cpu")[0]):
        check(function, a, definite, normal(ROWS, 3, 2, dtype=dtype), rtol=1e-4, atol=1e-5)


def test_the_largest_unrolled_matrices(x64):
    def function(a):
        return lax.linalg.lu(a), jnp.linalg.cholesky(a @ a.mT)

    check(function, normal(2, 16, 16, dtype=np.float64), atol=1e-10)


@pytest.mark.parametrize(("size", "dtype"), [(17, np.complex128), (32, np.float64)])
def test_larger_factorisations(size, dtype, lapack):
    def function(a, definite):
        parts = [a, a[:, :, :2], a[:, :9]] if size == 17 else [a]
        return {
            "cholesky": lax.linalg.cholesky(definite, symmetrize_input=False),
            "lu": [lax.linalg.lu(part) for part in parts],
        }

    a = normal(ROWS, size, size, dtype=dtype)
    unread = np.triu(np.full((size, size), np.nan), 1)
    definite = a @ a.mT.conj() + np.eye(size) + unread
    definite[0, 12, 12], definite[1] = -1, 0
    a[0, :, 0], a[1] = 0, 0
    # The first swap moves row 0 below row 2, which then wins their tie.
    a[2, :, :2] = 0
    a[2, 5, 0], a[2, 0, 1], a[2, 2, 1] = 1, 2, -2
    check(function, a, definite, atol=1e-9)


def test_longer_permutations():
    pivots = np.random.default_rng(0).integers(np.arange(9), 20, (ROWS, 9), np.int32)
    check(lambda pivots: lax.linalg.lu_pivots_to_permutation(pivots, 20), pivots)


@pytest.mark.parametrize("lower", [False, True])
def test_larger_triangular_solves(lower, lapack):
    def function(a, b):
        options = {"left_side": lower, "transpose_a": not lower, "unit_diagonal": lower}
        return lax.linalg.triangular_solve(a, b if lower else b.mT, lower=lower, **options)

    a = np.tril(normal(ROWS, 18, 18, dtype=float) / 4 + 2 * np.eye(18))
    a += np.triu(np.full((18, 18), np.nan), 0 if lower else 1)
    check(function, a if lower else a.mT, normal(ROWS, 18, 9, dtype=float), atol=1e-12)


@pytest.mark.quick
def test_what_is_built_on_factorisations():
    def function(a, b):
        definite = a @ a.T + jnp.eye(4)
        return {
            "solve": jax.value_and_grad(lambda a: jnp.linalg.solve(a, b).sum())(definite),
            "inv": jnp.linalg.inv(definite),
            "det": (jnp.linalg.det(a), tuple(jnp.linalg.slogdet(a))),
            "cho_solve": linalg.cho_solve(linalg.cho_factor(definite), b),
            "logpdf": jax.value_and_grad(stats.multivariate_normal.logpdf, 2)(b, -b, definite),
        }

    check(jax.vmap(function), normal(ROWS, 4, 4), normal(ROWS, 4), rtol=1e-4, atol=1e-5)
