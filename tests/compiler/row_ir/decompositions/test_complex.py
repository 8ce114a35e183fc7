"""Decompositions of complex functions and arrays into their real parts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_ops._compiler.row_ir.decompositions import on_parts, separate
from tests.compiler.row_ir.decompositions.support import (
    ROWS,
    check,
    equation,
    normal,
    rearrangements,
    run_both,
    tolerance,
)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions(dtype, x64):
    anywhere = "abs sign sqrt rsqrt log log1p asin acos atan asinh acosh atanh tanh tan neg conj"
    moderate = "exp expm1 cos cosh square"

    def function(z, wide):
        results = {name: getattr(lax, name)(wide) for name in anywhere.split()}
        results |= {name: getattr(lax, name)(z) for name in moderate.split()}
        results["div"] = wide / (wide * z)
        return results

    def with_more_rounding(z, w):
        binary = [lax.pow, lax.atan2, lax.mul, lax.max, lax.min]
        unary = [
            lax.sin,
            lax.sinh,
            lax.exp2,
            lax.logistic,
            jnp.log2,
            lambda z: z**-3,
            lambda z: 2 / z,
        ]
        return [each(z, w) for each in binary], [each(z) for each in unary]

    z = normal(ROWS, 20, dtype=dtype)
    wide = (normal(ROWS, 20, dtype=dtype, seed=1) * np.geomspace(1e-25, 1e25, 20)).astype(dtype)
    wide[:, 0] = z[:, 0]
    wide[:, 1] = np.exp(1j * z[:, 1].real)
    z[:, 2] *= 1e-6
    check(function, z, wide, rtol=tolerance(dtype, 16))
    check(with_more_rounding, z[:, 3:], z[:, :2:-1], rtol=tolerance(dtype, 100))


def test_complex_functions_on_axes_and_at_extremes():
    """NumPy is the judge, since it follows C99 on branch cuts."""
    names = "abs sqrt log exp arcsin arccos arcsinh arccosh arctanh tanh sinh cosh"
    reals = [0.0, -0.0, 0.5, -1.0, 1.0, 2.0, -2.0]
    z = np.array([complex(re, im) for re in reals for im in reals] + [88.9 + 0.8j], np.complex64)
    extreme = np.array([2e38 + 2e38j, 1e-30j, np.inf, -np.inf, complex(1, np.inf)], np.complex64)

    def function(library, z, extreme):
        results = {name: getattr(library, name)(z) for name in names.split()}
        return results, [getattr(library, name)(extreme) for name in names.split()[:3]]

    results, _ = run_both(functools.partial(function, jnp), z, extreme)
    with np.errstate(all="ignore"):
        truths = jax.tree.leaves(function(np, z, extreme))
    for (path, result), truth in zip(results.items(), truths, strict=True):
        for part in (np.real, np.imag):
            np.testing.assert_allclose(part(result), part(truth), 2e-6, 1e-37, err_msg=path)


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:Casting .*complex")
def test_complex_arrays():
    def function(z, matrix, indices):
        return rearrangements(z, indices) | {
            "add": [z.at[:, indices].add(1j), z.at[:, indices].subtract(z[:, 1:]), z - z[:, :1]],
            "pad": jnp.pad(z, [(0, 0), (1, 2)], constant_values=1 + 2j),
            "casts": [z.astype(bool), z.astype(np.int32), z.real.astype(z.dtype), lax.conj(z.imag)],
            "made": [lax.complex(z.imag, np.float32(1)), lax.iota(z.dtype, 3)],
            "reduce": [z.sum(1), z.prod(1), z.max(1), z.min(1)],
            "dot": [z @ matrix, jnp.einsum("bi,ij->bj", z.real, matrix)],
        }

    z, matrix = (normal(size, 4, dtype=np.complex64).round() for size in (ROWS, 4))
    check(function, z, matrix, np.array([2, 0, 9]), atol=1e-6)


def test_complex_products_keep_their_precision():
    z = normal(2, 2, dtype=np.complex64)
    eqn = equation(functools.partial(lax.dot, precision="highest"), z, z)
    eqns = jax.make_jaxpr(on_parts(eqn))(separate(z), separate(z)).eqns
    precisions = [each.params["precision"] for each in eqns if each.primitive is lax.dot_general_p]
    assert precisions == [eqn.params["precision"]] * 4
