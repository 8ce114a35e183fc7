"""Grids whose points add up, read far away or come in pairs, on blocks that wait for each other."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.kernel_ir import ptx
from pallas_ops._compiler.schedule.grids import spread
from pallas_ops._runtime import tuning
from tests.grid_steps import STENCILS, padded, rolled
from tests.rows_support import (
    assert_matches,
    check_grid,
    compiled,
    fuse_on_triton,
    like,
    plans,
    trained,
    without_block_barriers,
)
from tests.support import ON_GPU, each_kernel, normal

check = functools.partial(check_grid, "spread grid", warps=4, points=1)


def repeated(step, length=3):
    def run(state, *consts):
        return lax.scan(lambda state, _: (step(state, *consts),) * 2, state, length=length)

    return lambda fuse, *args: fuse(run)(*args)


@pytest.fixture(autouse=True)
def no_wait_gives_up(monkeypatch, request):
    """XLA would redo the work, and so hide a kernel that is wrong."""
    if "gives_up" not in request.node.name:
        monkeypatch.setattr(spread, "redone", lambda *args: args[-1])


def poisson(fuse, b, is_flat=False):
    def negative_laplacian(u):
        return -padded(u.reshape(b.shape)).reshape(u.shape)

    solve = lambda b: jax.scipy.sparse.linalg.cg(negative_laplacian, b, tol=1e-5)[0]
    return fuse(solve)(b.ravel() if is_flat else b).reshape(b.shape)


@each_kernel
@pytest.mark.parametrize(
    ("shape", "points", "is_flat"), [((16, 32), 2, False), ((13, 23), 1, True)]
)
def test_conjugate_gradients_solve_a_poisson_problem(shape, points, is_flat, backend):
    b, function = normal(0, shape), functools.partial(poisson, is_flat=is_flat)
    u = check(function, b, points=points, backend=backend, tolerance=1e-3)
    np.testing.assert_allclose(-padded(u), b, atol=1e-3)


def test_a_batch_of_solves_stop_apart():
    function = lambda fuse, b: jax.vmap(functools.partial(poisson, fuse))(b)
    b = normal(0, (2, 12, 14)).copy()
    b[1] = np.outer(*(np.sin(np.pi * np.arange(1, n + 1) / (n + 1)) for n in b.shape[1:]))
    check(function, b, tolerance=1e-3)


TOTALS = {
    "mean": lambda u: u - u.mean() / 2,
    "softmax": lambda u: 300 * jax.nn.softmax(u.ravel()).reshape(u.shape),
    "an interior's extremes": lambda u: u / u[1:-2, 3:].max() + u[1:].min() / 9,
    "argmax": lambda u: jnp.sin(u + jnp.argmax(u) / 100),
    "any": lambda u: jnp.where((u > 2.9).any(), u / 2, -u) + (u > 0).sum() / 300,
    "components": lambda u: u * jnp.stack([u, u * u, u**3]).mean((1, 2)).sum(),
    "far away": lambda u: u[::-1] / 2 + u[3, 4] * u[0],
}


@pytest.mark.parametrize("name", TOTALS)
def test_a_step_may_read_the_whole_grid(name):
    function = repeated(lambda u: TOTALS[name](u + rolled(u) / 8))
    check(trained(function), normal(0, (17, 19)), kernels=2, points=2, tolerance=2e-4)


@pytest.mark.parametrize("name", ["upwind", "walls"])
def test_a_stencil_may_be_spread_too(name):
    check(repeated(STENCILS[name]), normal(0, (17, 19)), normal(1, (17, 19), scale=0.1), points=2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int8", "complex64"])
def test_every_width_of_type(dtype):
    def step(u):
        return (
            jnp.where(abs(u) == abs(u).max(), u[::-1], jnp.roll(u, 77))
            + (u == 1).sum(dtype=u.dtype) * 0
        )

    with jax.enable_x64(dtype == "float64"):
        check(repeated(step), jnp.asarray(np.arange(300) % 50, dtype), tolerance=0)


def test_coupled_oscillators_feel_their_mean_field():
    def step(phases, rates):
        field = jnp.exp(1j * phases).mean()
        return phases + rates + abs(field) * jnp.sin(jnp.angle(field) - phases) / 4

    check(trained(repeated(step)), normal(0, (700,)), normal(1, (700,)), kernels=2, points=2)


def test_value_iteration_runs_until_it_converges():
    def solve(rewards, successors):
        def sweep(state):
            values = (rewards + 0.5 * state[0][successors]).max(1)
            return values, abs(values - state[0]).max()

        return lax.while_loop(lambda it: it[1] > 1e-4, sweep, (jnp.zeros(len(rewards)), 1.0))[0]

    successors = np.random.default_rng(0).integers(0, 301, (301, 3), np.int32)
    check(lambda fuse, *args: fuse(solve)(*args), normal(0, (301, 3)), successors)


@pytest.mark.parametrize("lanes", [1, 8, 32])
def test_sinkhorn_matches_its_marginals(lanes):
    def potentials(cost):
        def step(state, _):
            g = -jax.nn.logsumexp(state[0][:, None] - cost, 0) - np.log(cost.shape[1])
            return (-jax.nn.logsumexp(g - cost, 1) - np.log(len(cost)), g), None

        return lax.scan(step, tuple(map(jnp.zeros, cost.shape)), length=12)[0]

    cost = abs(normal(0, (37, 70)))
    f, g = check(lambda fuse, cost: fuse(potentials)(cost), cost, lanes=lanes)
    plan = np.exp(f[:, None] + g - cost)
    np.testing.assert_allclose(plan.sum(0), 1 / 70, rtol=1e-4)
    np.testing.assert_allclose(plan.sum(1), 1 / 37, rtol=1e-4)


def energy(x, softness):
    squares = ((x[:, None] - x) ** 2).sum(-1) + softness
    return jnp.where(jnp.eye(len(x), dtype=bool), 0, 1 / squares**2 - 1 / squares).sum() / 2


def atoms(x, softness):
    def step(state, _):
        x, v = state
        v = v - 0.1 * jax.grad(energy)(x, softness)
        return (x + 0.1 * v, v), energy(x, softness)

    return lax.scan(step, (x, jnp.zeros_like(x)), length=3)


@pytest.mark.parametrize("lanes", [4, 64])
def test_forces_among_all_pairs(lanes):
    function = trained(lambda fuse, *args: fuse(atoms)(*args))
    args = normal(0, (130 if lanes > 32 else 33, 3), scale=2), np.float32(1)
    check(function, *args, kernels=2, lanes=lanes, tolerance=2e-4)


def test_the_gradient_of_a_maximum_over_pairs_finds_its_element():
    step = lambda x, w: jnp.sin(x[:, None] * w + x).max(1) + jnp.cos(x[:, None] + w).min(0)
    function = trained(repeated(step))
    with jax.disable_jit():  # XLA's own fusions may round the two sides of a comparison apart.
        expected = function(lambda f: f, *(args := (normal(0, (40,)), normal(1, (40, 40)))))
    with plans(points=1, spread=True) as launched:
        actual = compiled(function, fuse_on_triton, *args)(*args)
    assert [plan.strategy for plan in launched] == ["spread grid"] * 2
    assert_matches(actual, expected, 1e-3)


def test_an_inner_loop_has_streams_of_fields():
    def step(u, forces):
        def substep(u, force):
            u = u + force - u.mean()
            return u, jnp.roll(u, 1)

        u, seen = lax.scan(substep, u, forces * u.max())
        return u + seen.mean(0)

    with mock.patch("pallas_ops._compiler.row_ir.build._MOST_UNROLLED", 0):
        check(
            repeated(step, 40), normal(0, (200,)), normal(1, (3, 200), scale=0.01), tolerance=1e-3
        )


@pytest.mark.parametrize("has_while", [False, True])
def test_xla_takes_over_when_a_wait_gives_up(has_while, monkeypatch):
    def impatient(package, section, original=tuning.lookup, **facts):
        return original(package, section, **facts) | (
            {"patience": 0} if section == "spread" else {}
        )

    monkeypatch.setattr(tuning, "lookup", impatient)
    sampled = lambda u: lax.scan(lambda u, _: (rolled(u) / 8 + u.mean(), u[2]), u, length=3)
    function = poisson if has_while else lambda fuse, u: fuse(sampled)(u)
    with mock.patch.object(ptx, "await_count", wraps=ptx.await_count) as awaited:
        check(function, normal(0, (13, 23)), tolerance=1e-3)
    assert {each.args[4] for each in awaited.call_args_list} == {0}


@pytest.mark.skipif(ON_GPU, reason="only the interpreter is sure to see a race")
@pytest.mark.parametrize(
    ("name", "broken"), [("barrier", without_block_barriers), ("await_count", lambda *_: None)]
)
def test_a_broken_kernel_fails(name, broken):
    with mock.patch.object(ptx, name, broken), pytest.raises(Exception, match="races"):
        check(repeated(TOTALS["mean"]), normal(0, (17, 19)))


@pytest.mark.uninterpreted
def test_auto_spreads_a_solver_and_a_cloud_of_atoms():
    plain, descent = lambda f: f, repeated(lambda x: x - jax.grad(energy)(x, 1.0), 1000)
    reports = [
        *po.explain(functools.partial(poisson, plain))(like(256, 256)),
        *po.explain(functools.partial(descent, plain))(like(200, 3)),
    ]
    assert [each.strategy for each in reports] == ["spread grid"] * 2


@pytest.mark.uninterpreted
def test_pairs_that_already_fill_the_gpu_are_left_to_xla():
    step = lambda h, _: (h + jnp.tanh(h[:, None] - h).mean(1), None)
    explained = po.explain(lambda h: lax.scan(step, h, length=100))
    assert explained(like(16_000))[0].backend == "reference"
    assert explained(like(1000))[0].strategy == "spread grid"
