"""Decompositions of real elementwise functions, special functions and operations on bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from jax import lax

from pallas_ops._compiler.row_ir.decompositions import expansion
from tests.compiler.row_ir.decompositions.support import (
    ROWS,
    SPECIAL,
    awkward,
    check,
    equation,
    integers,
    normal,
    run_both,
    tolerance,
)


@pytest.mark.quick
def test_operations_on_bits(x64):
    def function(*arrays):
        results = {}
        for x in arrays:
            found = results[x.dtype.name] = [lax.bitcast_convert_type(x, np.uint8)]
            pairs = x.reshape(ROWS, -1, 2)
            if x.dtype.itemsize < 8:
                found.append(lax.bitcast_convert_type(pairs, f"int{16 * x.dtype.itemsize}"))
            if jnp.issubdtype(x.dtype, jnp.integer):
                found += [lax.mulhi(x, x[:, ::-1]), lax.integer_pow(x, 11), lax.square(x)]
                continue
            found += [lax.reduce_precision(x, *bits) for bits in [(5, 10), (8, 7), (4, 1), (2, 60)]]
            # With no mantissa, XLA's emitters disagree on a NaN.
            found.append(lax.reduce_precision(jnp.where(x == x, x, 0), 4, 0))
            found += [
                order.bind(x, x[:, ::-1]) for order in (lax.lt_to_p, lax.le_to_p, lax.eq_to_p)
            ]
        return results

    whole = [integers(ROWS, 8, dtype=dtype) for dtype in ("int8", "uint16", "int32", "uint64")]
    scaled = normal(ROWS, 8) * 10 ** normal(ROWS, 8, seed=1)
    floats = np.concatenate([awkward(ROWS, 8), scaled, (scaled * 4).round()], axis=1)
    check(function, *whole, *(floats.astype(dtype) for dtype in ("float16", "float32", "float64")))


def spread_of_floats(dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 61), np.linspace(0.03, 25, 400)])
    with np.errstate(over="ignore"):
        x = np.concatenate([sizes, -sizes, SPECIAL, 1 - np.geomspace(1e-15, 0.1, 30)]).astype(dtype)
    return x[~(abs(x) < jnp.finfo(dtype).tiny) | (x == 0)]


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
def test_elementwise_functions(dtype, x64):
    names = "erf_inv bessel_i0e bessel_i1e square log2 one_minus_square"
    newer = "sinpi cospi tanpi asinpi acospi atanpi exp2m1 log2p1"

    def function(x):
        known = [name for name in f"{names} {newer}".split() if hasattr(lax, name)]
        results = {name: getattr(lax, name)(x) for name in known}
        results["integer_pow"] = [lax.integer_pow(x, y) for y in (0, 1, 3, -2, 6)]
        results["pow"] = lax.pow(x, jnp.arange(len(x), dtype=np.int32) % 5 - 2)
        if hasattr(lax, "fma"):
            results["atan2pi"] = lax.atan2pi(x, x[::-1])
            results["fmuladd"] = lax.fmuladd(x, x, abs(x))
            results["polynomial"] = lax.polynomial(abs(x), [1.0, abs(x), 0.5])
        return results

    units = 4 if dtype == jnp.bfloat16 else 16
    check(function, spread_of_floats(dtype), rtol=tolerance(dtype, units))


@pytest.mark.quick
@pytest.mark.skipif(not hasattr(lax, "fma"), reason="came with JAX 0.12")
def test_fma_does_not_round_its_product():
    x, y = normal(2, 500)
    eqn = equation(lax.fma, x, y, y)
    for addend in (-x * y, normal(500, seed=1)):
        (result,) = jax.jit(expansion(eqn))(x, y, addend)
        np.testing.assert_array_equal(result, (x.astype(float) * y + addend).astype(np.float32))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_gamma_family(dtype, x64):
    """SciPy is the judge of ordinary values, since XLA loses digits near roots and poles."""

    def function(x, order):
        return lax.digamma(x), lax.polygamma(order, x), lax.zeta(order + 1.5, x)

    x = np.concatenate([np.geomspace(1e-3, 1e6, 200), np.linspace(1.4, 1.5, 41)]).astype(dtype)
    order = (np.arange(len(x)) % 4).astype(dtype)
    edges = np.array([*SPECIAL, -2, -2.5, -0.3], dtype)
    edge, edge_order = (grid.ravel() for grid in np.meshgrid(edges, [0, 1, 2, -1, 0.5, -0.5]))
    args = np.concatenate([x, edge]), np.concatenate([order, edge_order.astype(dtype)])
    x, order = x.astype(float), order.astype(int)
    truths = scipy.special.psi(x), scipy.special.polygamma(order, x)
    truths += (scipy.special.zeta(order + 1.5, x),)
    results, by_xla = run_both(function, *args)
    for (path, result), truth in zip(results.items(), truths, strict=True):
        np.testing.assert_allclose(result[: len(x)], truth, tolerance(dtype, 16), err_msg=path)
        # XLA's series is NaN at infinity, where the limit is zero.
        rest, wanted = (each[len(x) :][edge != np.inf] for each in (result, by_xla[path]))
        np.testing.assert_allclose(rest, wanted, 1e-4, err_msg=path)
