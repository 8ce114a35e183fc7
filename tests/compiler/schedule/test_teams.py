"""Values that cross the lanes of a team: ties, padding, matrices and every width of type."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_ops._compiler.row_ir import lookups
from tests.rows_support import assert_matches, by_lax, check, on_rows, trained
from tests.support import normal


@pytest.mark.parametrize("strategy", ["thread", "warp", "block"])
def test_argmax_with_ties_and_nans(strategy):
    def function(scan, h):
        def step(h, _):
            first, least = h.argmax(1), h.argmin(1)
            return jnp.where(jnp.arange(70) == first[:, None], h.min(), h), (first, least)

        return scan(step, h, length=3)[1]

    h = np.float32(np.random.default_rng(0).integers(-1, 2, (2, 70)))
    h[1, [40, 66]] = np.nan
    for row in (*h, np.full(70, -np.inf, "float32")):
        check(function, row[None], strategy=strategy)


@pytest.mark.parametrize("strategy", ["warp", "block"])
@pytest.mark.parametrize("least", [-np.inf, -1e30])
def test_padding_lanes_reach_no_value_or_gradient(strategy, least):
    def function(scan, transitions, emissions):
        def step(alpha, emission):
            alpha = jax.nn.logsumexp(alpha[:, None] + transitions, 0) + emission
            return alpha, (alpha.max(), jnp.log(jnp.exp(alpha - alpha.max()).sum()))

        return scan(step, jnp.full(37, least).at[0].set(-1e3), emissions)[1]

    transitions = np.where(np.eye(37, k=3), least, normal(0, (37, 37))).astype("float32")
    transitions[0, 3] = 0
    _, gradients = check(
        trained(function), transitions, normal(1, (3, 37)) - 500, strategy=strategy, tolerance=1e-3
    )
    assert all(np.isfinite(each).all() for each in gradients)


@pytest.mark.parametrize("size", [(5, 7), (33, 20), (128, 128)])
def test_a_matrix_state_that_is_read_along_both_axes(size):
    def function(scan, keys, values):
        def step(state, inputs):
            key, value = inputs
            error = value - jnp.einsum("bk,bkv->bv", key, state)
            back = jnp.einsum("bkv,bv->bk", state, value)
            return 0.9 * state + (key + jnp.tanh(back))[:, :, None] * error[:, None], error

        return scan(step, jnp.zeros((2, *size)), (keys, values))

    keys, values = (normal(n, (3, 2, n), scale=n**-0.5) for n in size)
    check(trained(function), keys, values, kernels=2)


@pytest.mark.parametrize(
    "dtype", ["float64", "complex64", "complex128", "bfloat16", "int64", "uint8"]
)
@pytest.mark.parametrize("strategy", ["thread", "warp", "block"])
def test_every_width_of_type_crosses_lanes(dtype, strategy):
    def function(scan, h):
        return scan(
            lambda h, _: (jnp.roll(h, 1) - h[::-1] + (h[:40] - h[1:]).sum(dtype=dtype), h),
            h,
            length=2,
        )

    with jax.enable_x64("64" in dtype or "128" in dtype):
        h = np.random.default_rng(0).integers(0, 3, 41) * (2**40 + 1 if dtype == "int64" else 1)
        h = (h * (1 + 2j) if "complex" in dtype else h).astype(jnp.dtype(dtype))
        actual = on_rows(function, h, strategy=strategy)
        assert_matches(actual, by_lax(function, h), 0)


@pytest.mark.parametrize(("size", "strategy"), [(50, "warp"), (200, "block")])
def test_a_population_is_ranked_at_each_step(size, strategy):
    def function(scan, h, xs):
        def step(h, x):
            best, order = lax.top_k(h + x, size // 2)
            return jnp.concatenate([best, jnp.sort(h)[:, : size // 2]], 1), order

        return scan(step, h, xs)

    check(trained(function), normal(0, (2, size)), normal(1, (3, 2, size)), strategy=strategy)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_binary_search_converts_its_table_once(side):
    def function(scan, h, xs):
        def step(h, x):
            table = jnp.round(jnp.linspace(-3, 3, len(h)) + h[0])  # It has both zeros.
            table = table.at[-5:].set(jnp.nan)
            places = jnp.searchsorted(table, jnp.round(x), side=side)
            return h / 2 + places / 300, places

        return scan(step, h, xs)

    with mock.patch.object(lookups, "_applied", wraps=lookups._applied) as applied:
        check(function, normal(0, (1030,)), normal(1, (2, 1030)), strategy="block")
    assert applied.called
