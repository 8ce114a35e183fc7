"""Decompositions of `argmax`, sorts and `top_k`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_ops._compiler.row_ir.decompositions import expansion
from tests.compiler.row_ir.decompositions.support import (
    ROWS,
    awkward,
    check,
    equation,
    integers,
    normal,
)


@pytest.mark.quick
def test_argmax_with_ties_and_nans():
    def function(*arrays):
        return [
            search(x, axis, np.int32)
            for x in arrays
            for search in (lax.argmax, lax.argmin)
            for axis in range(1, x.ndim)
        ]

    x = awkward(ROWS, 5, 3)
    check(function, x, x.astype(jnp.bfloat16), x > 0, integers(ROWS, 128, dtype=np.uint8))


@pytest.mark.quick
def test_sorts_and_top_k():
    def function(x, small, z):
        return {
            "float": lax.sort(x),
            "keys": lax.sort((small[:, :5] > 0, x[:, :5].astype(jnp.bfloat16), z), num_keys=2),
            "complex": lax.sort(z[:, :3]),
            "one": lax.sort(x[:, :1]),
            "axis": lax.sort(small[:, :6].reshape(ROWS, 3, 2), 1),
            "top_k": [lax.top_k(y, k) for y in (x, small[:, :7]) for k in (0, 3, 6)],
            "long": lax.top_k(small, 5),
        }

    small = np.where(normal(ROWS, 40) > 1.2, integers(ROWS, 40, dtype=np.int8), np.int8(-128))
    check(function, awkward(ROWS, 7), small, normal(ROWS, 5, dtype=np.complex64).round())


def test_the_sorting_network_at_other_sizes():
    x = integers(200, 32, dtype=np.int32)
    for size in (2, 8, 13, 17, 32):
        (result,) = jax.jit(expansion(equation(lax.sort, x[:, :size])))(x[:, :size])
        np.testing.assert_array_equal(result, np.sort(x[:, :size]))


@pytest.mark.parametrize("size", [33, 64, 300])
def test_long_sorts_are_stable_with_ties_nans_and_the_largest_integer(size):
    def function(x, small):
        return {
            "float": lax.sort((x, small), num_keys=1),
            "keys": lax.sort((small > 0, small, x), num_keys=2),
            "axis": lax.sort(jnp.stack([x, -x], 2), 1),
            "top_k": [lax.top_k(x, 32), lax.top_k(small, size)],
        }

    small = np.where(normal(ROWS, size) > 0, integers(ROWS, size, dtype=np.int8), np.int8(127))
    check(function, awkward(ROWS, size), small)
