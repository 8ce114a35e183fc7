"""diffrax, optimistix and lineax, unchanged, against closed forms and SciPy."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.optimize
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.schedule.teams import plan as teams
from tests.rows_support import check_auto, like, run_fused, strategies, untouched
from tests.support import normal

dx, optx, lx = map(pytest.importorskip, ("diffrax", "optimistix", "lineax"))
pytestmark = [pytest.mark.libraries, pytest.mark.source_lines, pytest.mark.usefixtures("any_gpu")]
RATES, TIMES = np.float32([0.3, 1, 2.5]), np.linspace(0, 1, 20, dtype="float32")
ADAPTIVE = dx.PIDController(rtol=1e-5, atol=1e-6)
close = np.testing.assert_allclose


def spring(rate, solver=None, control=ADAPTIVE, first=0.05, **options):
    """Its position is cos(rate t)."""
    term = dx.ODETerm(lambda t, y, rate: jnp.stack([y[1], -(rate**2) * y[0]]))
    options = {"saveat": dx.SaveAt(ts=TIMES), "stepsize_controller": control} | options
    start = jnp.stack([rate**0, 0 * rate])
    return dx.diffeqsolve(term, solver or dx.Tsit5(), 0, 1, first, start, rate, **options)


def mapped(function, **options):
    return lambda fuse, *args: fuse(jax.vmap(functools.partial(function, **options)))(*args)


@pytest.mark.parametrize(
    ("solver", "control", "error"),
    [
        (dx.Tsit5(), ADAPTIVE, 1e-4),
        (dx.Dopri5(), dx.ConstantStepSize(), 1e-4),
        (dx.Heun(), dx.ConstantStepSize(), 2e-2),
        (dx.Kvaerno3(), dx.PIDController(rtol=1e-3, atol=1e-4), 2e-2),
    ],
)
def test_solvers_under_vmap(solver, control, error):
    solve = lambda rate: spring(rate, solver, control).ys[:, 0]
    close(run_fused(mapped(solve), RATES), np.cos(np.outer(RATES, TIMES)), atol=error)


def test_one_solve_in_float64():
    with jax.enable_x64(True):
        control = dx.PIDController(rtol=1e-10, atol=1e-10)
        solve = lambda rate: spring(rate, dx.Dopri8(), control, saveat=dx.SaveAt(t1=True)).ys
        close(
            run_fused(lambda fuse, it: fuse(solve)(it), np.float64(2))[0, 0], np.cos(2), atol=1e-9
        )


def test_rows_in_different_warps_take_different_steps():
    rates = np.float32([0.1] * 32 + [9] * 3)

    def solve(rate):
        solution = spring(rate, saveat=dx.SaveAt(steps=True), max_steps=64)
        return solution.stats["num_steps"], solution.ts, solution.ys[:, 0]

    steps, times, positions = run_fused(mapped(solve), rates)
    assert steps[0] < 6 < steps[-1]
    is_saved = np.isfinite(times)
    close(positions[is_saved], np.cos((rates[:, None] * times)[is_saved]), atol=2e-4)


def test_stiff_kinetics_against_scipy():
    def field(t, y, k):
        a, b, c = 0.04 * k * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return jnp.stack([c - a, a - b - c, b])

    def solve(k):
        control, start = dx.PIDController(rtol=1e-4, atol=1e-7), jnp.array([1.0, 0, 0])
        return dx.diffeqsolve(
            dx.ODETerm(field), dx.Kvaerno5(), 0, 0.02, 2e-4, start, k, stepsize_controller=control
        ).ys[0]

    for found, k in zip(run_fused(mapped(solve), RATES[:2]), RATES, strict=False):
        truth = scipy.integrate.solve_ivp(
            field, (0, 0.02), [1, 0, 0], "Radau", args=(k,), atol=1e-9
        )
        close(found, truth.y[:, -1], rtol=1e-2)


def test_an_event():
    def solve(rate):
        event = dx.Event(lambda t, y, args, **_: y[0], optx.Newton(1e-5, 1e-5))
        return spring(rate, saveat=dx.SaveAt(t1=True), event=event).ts[0]

    close(run_fused(mapped(solve), RATES + 2, kernels=2), np.pi / 2 / (RATES + 2), atol=1e-4)


def test_geometric_brownian_motion_follows_its_own_noise():
    def path(key):
        noise = dx.VirtualBrownianTree(0, 1, 2**-5, (), key)
        term = dx.MultiTerm(
            dx.ODETerm(lambda t, y, _: y / 5), dx.ControlTerm(lambda t, y, _: y / 4, noise)
        )
        return dx.diffeqsolve(term, dx.Heun(), 0, 1, 2**-3, 1.0).ys[0], noise

    keys = jax.random.split(jax.random.key(0), 3)
    ends = jax.vmap(lambda key: path(key)[1].evaluate(0, 1))(keys)
    close(check_auto(mapped(lambda key: path(key)[0]), keys), np.exp(0.2 + ends / 4), rtol=5e-3)


@pytest.mark.parametrize("order", ["inside", "around"])
def test_gradients_by_the_default_adjoint(order):
    loss = lambda rates: jax.vmap(lambda rate: spring(rate).ys[:, 0].sum())(rates).sum()
    function = lambda fuse, it: (
        jax.grad(fuse(loss)) if order == "inside" else fuse(jax.grad(loss))
    )(it)
    slopes = -(TIMES * np.sin(np.outer(RATES, TIMES))).sum(1)
    close(run_fused(function, RATES, kernels=3), slopes, rtol=2e-3)


def test_shared_weights_against_a_matrix_exponential():
    def loss(weights, starts):
        term = dx.ODETerm(lambda t, y, _: weights[1] @ (weights[0] @ y))
        solve = lambda y: (
            dx.diffeqsolve(
                term, dx.Bosh3(), 0, 1, 0.2, y, stepsize_controller=dx.PIDController(1e-4, 1e-4)
            ).ys
        )
        return (jax.vmap(solve)(starts) ** 2).sum()

    def exact(weights, starts):
        return ((starts @ jax.scipy.linalg.expm(weights[1] @ weights[0]).T) ** 2).sum()

    args = (normal(0, (20, 16), scale=0.1), normal(1, (16, 20), scale=0.1)), normal(2, (2, 16))
    found = run_fused(lambda fuse, *it: jax.grad(fuse(loss))(*it), *args, kernels=3)
    with jax.default_matmul_precision("highest"):
        close(found[0], jax.grad(exact)(*args)[0], atol=2e-2)


def test_a_solve_and_its_adjoint_inside_another_loop():
    def descend(rate):
        end = lambda rate: spring(rate, dx.Bosh3(), saveat=dx.SaveAt(t1=True), max_steps=256).ys[
            0, 0
        ]
        return lax.fori_loop(0, 2, lambda _, rate: rate - jax.grad(end)(rate) / 2, rate)

    once = RATES[:2] + np.sin(RATES[:2]) / 2
    close(run_fused(mapped(descend), RATES[:2]), once + np.sin(once) / 2, atol=2e-3)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_solve_that_fails(is_nested):
    def solve(rate, throw):
        def attempt(rate):
            solution = spring(rate, max_steps=6, throw=throw, saveat=dx.SaveAt(t1=True))
            return solution.ys[0, 0], solution.result == dx.RESULTS.max_steps_reached

        return (
            lax.scan(lambda it, _: (it + attempt(it)[0] / 99, attempt(it)[1]), rate, length=2)[1]
            if is_nested
            else attempt(rate)
        )

    rates = np.float32([0.1, 30])
    flags = jax.tree.leaves(run_fused(mapped(solve, throw=False), rates))[-1]
    assert not flags[0].any() and flags[1].all()
    with pytest.raises(Exception, match="maximum number of solver steps"):
        jax.block_until_ready(run_fused(mapped(solve, throw=True), rates))


def test_an_ensemble_has_a_row_for_each_member():
    report = po.explain(jax.vmap(lambda rate: spring(rate).ys))(np.ones(100_000, "float32"))
    assert strategies(report) in (["thread"], ["warp"])


@pytest.mark.parametrize("solver", [optx.Newton(1e-6, 1e-6), optx.Bisection(1e-6, 1e-6)])
def test_roots(solver):
    def root(a):
        bounds = {"lower": 0.0, "upper": 9.0}
        return optx.root_find(lambda x, a: x**3 - a, solver, 1.0, a, options=bounds).value

    close(run_fused(mapped(root), RATES), np.cbrt(RATES), rtol=1e-4)


@pytest.mark.parametrize("solver", [optx.BFGS(1e-5, 1e-5), optx.NonlinearCG(1e-5, 1e-5)])
def test_minimisers(solver):
    def least(a):
        bowl = lambda x, a: (x[0] - a) ** 2 + 2 * (x[1] - x[0] / 2) ** 2
        return optx.minimise(bowl, solver, jnp.zeros(2), a, throw=False).value

    close(run_fused(mapped(least), RATES), np.outer(RATES, [1, 0.5]), atol=1e-2)


@pytest.mark.parametrize(
    "solver", [optx.LevenbergMarquardt(1e-5, 1e-5), optx.Dogleg(1e-5, 1e-5, linear_solver=lx.QR())]
)
def test_least_squares_against_scipy(solver):
    data = 2 * np.exp(-np.outer(RATES, TIMES)) + normal(0, (3, 20), scale=0.01)
    misfit = lambda p, y: p[0] * jnp.exp(-p[1] * TIMES) - y
    fit = lambda y: optx.least_squares(misfit, solver, jnp.ones(2), y, throw=False).value
    truth = [
        scipy.optimize.curve_fit(lambda t, a, b: a * np.exp(-b * t), TIMES, y)[0] for y in data
    ]
    close(run_fused(mapped(fit), data), truth, rtol=2e-3)


@pytest.mark.parametrize(
    "solver", [lx.CG(1e-6, 1e-6), lx.BiCGStab(1e-6, 1e-6), lx.GMRES(1e-6, 1e-6)]
)
def test_an_iterative_solve_is_found_inside_its_primitive(solver):
    matrix, vectors = scipy.linalg.toeplitz(np.float32([4, 1, 0.5, 0, 0, 0])), normal(0, (3, 6))
    operator = lx.MatrixLinearOperator(jnp.asarray(matrix), lx.positive_semidefinite_tag)
    solve = lambda b: lx.linear_solve(operator, b, solver, throw=False).value
    close(run_fused(mapped(solve), vectors), np.linalg.solve(matrix, vectors.T).T, atol=1e-4)


@pytest.mark.parametrize("solver", [lx.LU(), lx.QR(), lx.Cholesky()])
def test_a_direct_solve_in_a_step(solver):
    matrix = scipy.linalg.toeplitz(np.float32([4, 1, 0.5]))

    def step(_, h):
        operator = lx.MatrixLinearOperator(matrix + h[0] * 0, lx.positive_semidefinite_tag)
        return lx.linear_solve(operator, h, solver).value

    starts = normal(0, (2, 3))
    found = run_fused(
        mapped(lambda h: lax.fori_loop(0, 20, lambda i, h: 4 * step(i, h), h)), starts
    )
    close(found, starts @ np.linalg.matrix_power(4 * np.linalg.inv(matrix), 20), rtol=1e-3)


def _lotka_volterra_gradient(fuse, rates):
    def loss(rates):
        field = lambda t, y, k: jnp.stack([k * y[0] - y[0] * y[1], y[0] * y[1] - y[1]])
        control = dx.PIDController(rtol=1e-6, atol=1e-6)
        solve = lambda k: (
            dx.diffeqsolve(
                dx.ODETerm(field),
                dx.Tsit5(),
                0,
                3,
                0.1,
                jnp.array([2.0, 1]),
                k,
                stepsize_controller=control,
            ).ys
        )
        return (jax.vmap(solve)(rates) ** 2).sum()

    return jax.grad(fuse(loss))(rates)


def test_the_backward_pass_accepts_the_steps_that_the_forward_one_did(monkeypatch):
    """So tight a tolerance leaves each decision to rounding, and the passes get different teams."""

    def best_plan(program, shards, target, original=teams.best_plan):
        lanes.append(8 if len(lanes) == 1 else 1)  # The second launch saves the checkpoints.
        return original(
            program, shards, replace(target, wishes=target.wishes._replace(lanes=lanes[-1]))
        )

    lanes, rates = [], np.linspace(0.5, 3, 32, dtype="float32")
    monkeypatch.setattr(teams, "best_plan", best_plan)
    found = run_fused(_lotka_volterra_gradient, rates, kernels=3)
    assert lanes == [1, 8, 1]
    with jax.enable_x64(True):
        close(found, _lotka_volterra_gradient(untouched, np.float64(rates)), rtol=1e-3, atol=1e-3)


def _through_a_field(weights, starts):
    term = dx.ODETerm(lambda t, y, _: weights[2] @ jnp.tanh(weights[1] @ (weights[0] @ y)))
    solve = lambda y: dx.diffeqsolve(term, dx.Bosh3(), 0, 1, 0.2, y, stepsize_controller=ADAPTIVE)
    return jax.vmap(solve)(starts).ys.sum()


@pytest.mark.parametrize("widths", [(16, 160), (512, 16)], ids=str)
def test_both_passes_of_each_solve_fuse_or_neither_does(widths):
    def loss(fields, starts):
        return sum(_through_a_field(each, starts) for each in fields)

    fields = [(like(width, 4), like(width, width), like(4, width)) for width in widths]
    report = po.explain(jax.grad(loss))(fields, like(8, 4))
    assert [not each.reasons for each in report] == [it == 16 for it in (*widths, *widths[::-1])]
