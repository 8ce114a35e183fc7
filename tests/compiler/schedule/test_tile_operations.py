"""Operations beside a product, on tiles: branches, readouts, and functions at special values."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from tests.rows_support import plans
from tests.scan_cells import H0, XS, B, H, W, check_tiles, rows, scanned, select_step, weights
from tests.support import assert_close, assert_equal, each_kernel, run, with_gradients


def _long_chain(w, h, x):
    for _ in range(300):
        x = x * 0.999 + 0.001
    return jnp.tanh(h @ w + x), h


def _switch(w, h, x):
    def row(z, x):
        return lax.switch((x[0] > 0) + (x[1] > 0).astype(int), [jnp.tanh, jnp.sin, jnp.cos], z)

    return jax.vmap(row)(h @ w, x), h


def _tile(w, h, x):
    a, b = jnp.split(jnp.tanh(h @ w + jnp.tile(h, (1, 2))), 2, -1)
    return a * b + x, h


def _cond(w, h, x):
    z = h @ w
    return lax.cond(
        x[0, 0] > 0, jnp.tanh, lambda z: jnp.tanh(z) * jnp.sqrt(-x[0, 0] + 0 * z), z
    ) + x, h


STEPS = {
    "long chain": (_long_chain, W, H0),
    "select": (select_step, W, H0),
    "switch": (_switch, W, H0),
    "tile": (_tile, weights(3, H, 2 * H), H0),
    "cond": (_cond, W, H0),
}


@each_kernel
@pytest.mark.parametrize("name", STEPS)
def test_step_fuses(backend, name):
    step, params, init = STEPS[name]
    check_tiles(with_gradients(scanned(step)), params, init, XS, backend=backend)


def _pair_along_features(w, carry, x):
    h, a, b = carry
    pair = jnp.broadcast_to(jnp.stack([a, b], -1)[:, None], (B, H, 2))
    return (jnp.tanh(jnp.einsum("bhk,hkj->bj", pair, w) + h + x), b, a / 2), h


@each_kernel
def test_a_pair_along_the_features(backend):
    """Carries `a` and `b` get a loop of their own, and their product is a GEMM before `h`'s."""
    function = with_gradients(scanned(_pair_along_features))
    args = weights(3, H, 2, H), (H0, rows(4, B), rows(5, B)), XS
    actual = run(function, *args, backend=backend)
    assert_close(actual, run(function, *args, backend="reference"), 5e-3)


def _leaky_readout(p, carry, x):
    h = jnp.tanh(carry[0] @ p[0] + x)
    out = p[2] * carry[1] + h @ p[1]
    return (h, out), (jax.nn.softmax(out), h)


@each_kernel
@pytest.mark.parametrize("width", [7, 20])
def test_a_readout_does_not_narrow_the_tiles(backend, width):
    params, init = (W, weights(3, H, width), rows(4, width) / 2), (H0, rows(5, B, width))
    with plans(rows=8):
        (record,) = po.explain(scanned(_leaky_readout), cc=90)(params, init, XS, backend)
    assert record.strategy.startswith("tiles + ")
    check_tiles(
        with_gradients(scanned(_leaky_readout)), params, init, XS, backend=backend, kernels=4
    )


_SIZES = [0, 1e-30, 1e-6, 0.1, 0.125, 0.25, 0.49999997, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 7, 9, 15]
_SIZES += [16, 30, 49, 80, 89, 100, 2**23 - 0.5, 2**23 + 1, 2**31, 1e30, np.inf]
SPECIAL = np.float32([*_SIZES, *(-np.float32(_SIZES)), np.nan])
EXACT = {
    "ceil": lax.ceil,
    "floor": lax.floor,
    "is_finite": lambda x: lax.is_finite(x) * 1.0,
    "round": lax.round,
    "round to even": jnp.round,
    "sign": lax.sign,
    "square": lax.square,
    "clamp": lambda x: lax.clamp(-1.0, x, 2.0),
}
CLOSE = {
    **{
        name: getattr(lax, name)
        for name in ["atan", "cosh", "erf", "erfc", "exp2", "expm1", "log1p", "logistic", "sinh"]
    },
    "tanh": lax.tanh,
    "integer_pow": lambda x: x**3,
    "inverse": lambda x: x**-1,
    "inverse square": lambda x: x**-2,
}


def in_a_kernel(function, backend, *arrays):
    """`function` of the carries, which feeds a carry so that it cannot leave the loop."""
    size = len(arrays[0])
    arrays = [np.resize(each, (-(-size // H), H)) for each in arrays]

    def apply(arrays, backend):
        def step(carry, _):
            h, given, _ = carry
            results, never = function(*given), h == 7
            h = functools.reduce(
                lambda h, y: jnp.where(never, y, h), jax.tree.leaves(results), h @ W
            )
            return (h, [jnp.where(never, h, each) for each in given], results), None

        init = jnp.ones_like(arrays[0]), arrays, jax.tree.map(jnp.zeros_like, function(*arrays))
        return po.scan(step, init, length=1, backend=backend)[0][2]

    with plans(rows=8) as launched:
        results = run(apply, arrays, backend=backend, kernels=1), jax.jit(function)(*arrays)
    assert [plan.strategy for plan in launched] == ["tiles"]
    return jax.tree.map(lambda x: np.asarray(x).ravel()[:size], results)


def assert_like_xla(actual, expected, rtol, name=""):
    # Results that float32 holds only as subnormals may be 0.
    np.testing.assert_allclose(actual, expected, rtol, 3e-38 * bool(rtol), err_msg=name)
    assert_equal(*(np.signbit(each) & ~np.isnan(each) for each in (actual, expected)))


@each_kernel
def test_functions_at_special_values_and_in_their_tails(backend):
    def every(x):
        return {name: function(x) for name, function in (EXACT | CLOSE).items()}

    actual, expected = in_a_kernel(every, backend, SPECIAL)
    for name in actual:
        assert_like_xla(actual[name], expected[name], 0 if name in EXACT else 1e-5, name)


@each_kernel
def test_powers(backend):
    x, y = np.float32(list(itertools.product(SPECIAL, repeat=2))).T
    actual, expected = in_a_kernel(lax.pow, backend, x, y)
    assert_like_xla(actual, expected, 1e-5)
    for base, power in (7, 3), (3, 15), (2, 100), (4, -30), (49, 0.5), (16, 1.5), (-3, 7):
        assert actual[(x == base) & (y == power)] == float(base) ** power
