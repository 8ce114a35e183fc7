"""Loops whose rows are sharded over a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import pallas_ops as po
from tests import scan_cells as cells
from tests.grid_steps import rolled
from tests.rows_support import (
    H,
    assert_matches,
    by_lax,
    check_grid,
    compiled,
    looped,
    on_rows,
    on_triton,
    trained,
)
from tests.scan_cells import rows, scanned
from tests.support import assert_close, each_kernel, launches, normal, run, with_gradients


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_stacked_carry_with_the_batch_on_an_explicit_mesh():
    def step(h, x):
        low = jnp.tanh(h[0] + x)
        return jnp.stack([low, jnp.sin(h[1] * low)]), low

    function, init, xs = trained(looped(step)), normal(0, (2, 8, H)), normal(1, (3, 8, H))
    expected = by_lax(function, init, xs)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))):
        init, xs = jax.device_put((init, xs), PartitionSpec(None, "rows"))
        assert_matches(on_rows(function, init, xs, kernels=2), expected)


@each_kernel
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_stacked_carry_and_weights_with_the_batch_on_an_explicit_mesh(backend):
    def step(w, h, x):
        h = jnp.tanh(h @ w + x)
        return h, h

    function, init, xs = (
        with_gradients(scanned(step)),
        rows(0, 2, 8, cells.H),
        rows(1, cells.T, 8, cells.H),
    )
    expected = run(function, cells.W, init, xs, backend="reference")
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))):
        init, xs = jax.device_put((init, xs), PartitionSpec(None, "rows"))
        assert_close(run(function, cells.W, init, xs, backend=backend, kernels=2), expected, 5e-3)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_lanes_that_exchange_on_a_mesh(kind):
    def step(h, x):
        return jnp.roll(h, 5, 1) * jnp.sin(h[:, ::-1]) + x, h

    function, init, xs = trained(looped(step)), normal(0, (8, 21)), normal(1, (3, 8, 21))
    expected = by_lax(function, init, xs)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (kind,))):
        init, xs = jax.device_put((init, xs), (PartitionSpec("rows"), PartitionSpec(None, "rows")))
        assert_matches(on_rows(function, init, xs, strategy="warp", kernels=2), expected)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_tables_gradient_gathers_no_rows():
    def gradient(scan, table, h, tokens):
        def loss(table):
            return scan(lambda h, token: (jnp.tanh(h + table[token]), None), h, tokens)[0].sum()

        return jax.grad(loss)(table)

    args = normal(0, (7, H)), normal(1, (8, H)), np.arange(40).reshape(5, 8) % 7
    expected = by_lax(gradient, *args)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (AxisType.Auto,))):
        specs = PartitionSpec(), PartitionSpec("rows"), PartitionSpec(None, "rows")
        args = jax.device_put(args, specs)
        program = compiled(gradient, on_triton, *args)
    assert "all-gather" not in program.as_text()
    assert_matches(program(*args), expected)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("strategy", ["ghost zones", "spread grid"])
def test_each_device_takes_its_own_grid_under_shard_map(strategy):
    def function(fuse, grids):
        step = lambda u, _: (u + jnp.sin(rolled(u)) / 8, None)
        one = fuse(lambda u: jax.lax.scan(step, u[0], length=3)[0][None])
        mesh, spec = jax.make_mesh((4,), ("grids",), (AxisType.Auto,)), PartitionSpec("grids")
        return jax.shard_map(one, mesh=mesh, in_specs=spec, out_specs=spec)(grids)

    check_grid(strategy, trained(function), normal(0, (4, 20, 21)), kernels=2, points=4)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_grid_that_is_split_among_devices_is_left_to_xla(kind, any_gpu):
    def run(u):
        step = lambda u, _: (u + jnp.sin(jnp.roll(u, 1, 1)) / 8, None)
        return jax.lax.scan(step, u, length=100)[0]

    u = normal(0, (4, 40_000))
    expected = run(u)
    assert po.explain(run)(u)[0].strategy == "ghost zones"
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (kind,))):
        u = jax.device_put(u, PartitionSpec("rows"))
        program = jax.jit(po.fuse(run)).lower(u).compile()
        assert not launches(program, "triton")
        assert_matches(program(u), expected)
