"""Which operations have a decomposition, and the decompositions of tiles and choices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.lax.linalg import geqrf

from pallas_ops._compiler.row_ir.decompositions import expansion, on_parts, why_too_large
from tests.compiler.row_ir.decompositions.support import ROWS, check, equation, evaluate, normal


@pytest.mark.quick
def test_tiles_and_selects():
    def function(x, z):
        return {
            "tile": [jnp.tile(x, (1, 3)), jnp.tile(z, (2, 1, 2))],
            "frexp": jnp.frexp(x),
            "select": jnp.select([x > 1, x < 0], [x, -x], 5.0),
        }

    z = (normal(ROWS, 4, dtype=np.complex64) * 8).round()
    check(function, normal(ROWS, 4), z)


def test_a_choice_of_platform_takes_cuda_or_else_the_default():
    def function(x):
        return [
            lax.platform_dependent(x, cpu=jnp.sin, cuda=jnp.negative, default=jnp.cos),
            lax.platform_dependent(x, cpu=jnp.sin, default=jnp.negative),
        ]

    for (result,) in evaluate(jax.make_jaxpr(function)(2.0), [[jnp.float32(2)]]):
        assert result == -2
    assert expansion(equation(lambda x: lax.platform_dependent(x, cpu=jnp.sin), 2.0)) is None


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: lax.linalg.lu(x[:33, :33]), "is larger than 32 x 32"),
        (lambda x: lax.linalg.qr(x[:33]), "is larger than 32 on its shorter side"),
        (lambda x: geqrf(jnp.tile(x[:, :9], (40, 1))), "is larger than 32,768 elements"),
        (lambda x: lax.linalg.ormqr(x, x[0, :33], x), "is larger than 32 on its shorter side"),
        (lambda x: lax.sort(jnp.tile(x, 164)), "orders more than 16,384 elements"),
        (lambda x: lax.top_k(jnp.tile(x, 164), 11), "orders more than 16,384 elements"),
        (
            lambda x: lax.reduce_window(x, 0.0, lax.add, (9, 9)),
            "has a window of more than 64 elements",
        ),
        (lambda x: lax.cond(True, lambda: jax.debug.print("effect"), lambda: None), None),
        (lambda x: lax.igamma(x, x), None),
        (lambda x: lax.pow(x, x), None),
        (lambda x: lax.bitcast_convert_type(x, np.int32), None),
        (lambda x: jax.random.split(jax.random.key(0, impl="rbg")), None),
    ],
)
def test_what_has_no_decomposition(function, why):
    eqn = equation(function, np.ones((100, 100), np.float32))
    assert (expansion(eqn), on_parts(eqn), why_too_large(eqn)) == (None, None, why)


@pytest.mark.parametrize(
    ("function", "is_left"),
    [
        (lambda x: lax.linalg.lu(x[:16, :16]), False),
        (lambda x: lax.linalg.lu(x[:17, :2]), True),
        (lax.linalg.cholesky_p.bind, True),
        (lambda x: lax.linalg.triangular_solve(x[:2, :2], x[:, :2]), False),
        (lambda x: lax.linalg.triangular_solve(x, x), True),
        (lambda x: lax.linalg.lu_pivots_to_permutation(x[0, :2].astype(int), 17), True),
        (lambda x: lax.linalg.qr(x[:2, :2]), True),
        (lambda x: lax.linalg.householder_product(x, x[0]), True),
        (lambda x: lax.conv(x[None], x[None, :, :3], (1,), "SAME"), True),
    ],
)
def test_what_is_left_to_xla_off_the_path_between_carries(function, is_left):
    eqn = equation(function, np.ones((17, 17), np.float32))
    assert expansion(eqn)
    assert (expansion(eqn, is_core=False) is None) == is_left
