"""Equinox's own primitives, on which the solver libraries are built: votes, buffers and errors."""

from unittest import mock

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import pallas_ops as po
from pallas_ops._compiler.lowering import kernel
from pallas_ops._compiler.row_ir.build import Rows
from tests.rows_support import check_auto, like, run_fused, strategies

pytestmark = [pytest.mark.source_lines, pytest.mark.usefixtures("kernels_win")]
# Three warps, of which the first is done at once and the last holds the slowest row.
STARTS = np.float32([0.5] * 32 + [*range(2, 34)] + [3, 900, 7])


def halving(x, kind="checkpointed", max_steps=200):
    def turn(state):
        x, i, trail = state
        return x / 2 + jnp.sin(x) / 9, i + 1, trail.at[i].set(x)

    init = x, 0, jnp.zeros(24)
    options = {"max_steps": max_steps, "buffers": lambda it: it[2], "kind": kind}
    return eqxi.while_loop(lambda it: it[0] > 1, turn, init, **options)


@pytest.mark.quick
@pytest.mark.parametrize(("kind", "max_steps"), [("checkpointed", 200), ("lax", None), ("lax", 4)])
def test_each_warp_stops_when_its_rows_are_done(kind, max_steps):
    mapped = jax.vmap(lambda x: halving(x, kind, max_steps))
    _, turns, _ = check_auto(lambda fuse, x: fuse(mapped)(x), STARTS)
    assert (turns[0], turns[-2]) == (0, max_steps if max_steps == 4 else 10)
    assert strategies(po.explain(mapped)(like(100_000))) == ["thread"]


@pytest.mark.parametrize("order", ["inside", "around"])
def test_the_adjoint_shares_one_schedule_of_checkpoints(order):
    def loss(x):
        last, _, trail = jax.vmap(halving)(x)
        return (last**2).sum() + jnp.sin(trail / 9).sum()

    def function(fuse, x):
        return (jax.grad(fuse(loss)) if order == "inside" else fuse(jax.grad(loss)))(x)

    check_auto(function, STARTS, kernels=3, tolerance=1e-4)


def test_vmap_may_be_outside_fuse():
    check_auto(lambda fuse, x: jax.vmap(fuse(halving))(x), STARTS)
    assert strategies(po.explain(jax.vmap(po.fuse(halving)))(like(100_000))) == ["thread"]


def test_a_loop_in_the_step_of_another():
    def outer(x):
        return lax.scan(
            lambda x, k: (k * halving(x)[0], halving(x)[2].sum()), x, jnp.arange(3.0, 6)
        )

    check_auto(lambda fuse, x: fuse(jax.vmap(outer))(x), STARTS, tolerance=1e-4)


def by_the_whole_batch(x):
    return lax.while_loop(lambda x: eqxi.unvmap_any(x > 1), lambda x: x / 2, x)


def inside_a_masked_loop(x):
    turn = lambda it: (it[0] + 1, it[1] + eqxi.unvmap_any(it[1] > 900))
    return eqxi.while_loop(lambda it: it[0] < 3, turn, (0, x), kind="lax")[1]


def with_nan_for_all(x):
    return lax.fori_loop(
        0, 3, lambda _, x: eqx.error_if(x, x > 900, "large", on_error="nan") + 1, x
    )


@pytest.mark.parametrize("function", [by_the_whole_batch, inside_a_masked_loop, with_nan_for_all])
def test_a_vote_that_promises_nothing_is_taken_among_all_rows(function):
    starts = STARTS + np.float32(0.25)
    results = check_auto(lambda fuse, x: fuse(jax.vmap(function))(x), starts)
    assert results[0] != function(starts[0])


def test_a_finished_row_goes_on_changing_where_nothing_masks_it():
    results = run_fused(lambda fuse, x: fuse(jax.vmap(by_the_whole_batch))(x), np.float32([2, 16]))
    assert results.tolist() == [0.125, 1]


def checked(x):
    """Without the check, a negative number would never get to 1."""

    def step(x, k):
        x = eqx.error_if(x, x < 0, "it went negative")
        return lax.while_loop(
            lambda x: abs(x - 1) > 0.1, lambda x: jnp.sqrt(abs(x)) * jnp.sign(x), x
        ) + k, x

    return lax.scan(step, x, jnp.arange(4.0))


def test_a_check_that_passes_costs_no_kernel():
    check_auto(lambda fuse, x: fuse(jax.vmap(checked))(x), STARTS)


@pytest.mark.parametrize("row", [0, 66])
def test_a_check_that_fails_raises_its_own_error(row):
    starts = STARTS.copy()
    starts[row] = -3
    with pytest.raises(Exception, match="it went negative"):
        jax.block_until_ready(run_fused(lambda fuse, x: fuse(jax.vmap(checked))(x), starts))


def test_a_check_in_a_branch_that_is_not_taken_does_not_raise():
    def step(x, k):
        return lax.cond(k > 9, lambda: eqx.error_if(x, x > 0, "positive"), lambda: jnp.sin(x)), x

    check_auto(
        lambda fuse, x: fuse(jax.vmap(lambda x: lax.scan(step, x, jnp.arange(4))))(x), STARTS
    )


def test_a_primitive_of_any_library_is_expanded_by_its_lowering_and_not_by_its_impl():
    cube = Primitive("cube")
    cube.def_abstract_eval(lambda x, offset: x)
    cube.def_impl(lambda x, offset: np.asarray(x) ** 3 + offset)
    mlir.register_lowering(cube, mlir.lower_fun(lambda x, offset: x**3 + offset, False))

    def function(fuse, x):
        return fuse(lax.fori_loop)(0, 3, lambda _, x: cube.bind(x, offset=-0.5), x)

    assert run_fused(function, np.float32([1.0])) == ((0.5**3 - 0.5) ** 3 - 0.5)


def test_the_adjoint_is_right_though_the_first_launch_counts_too_few_turns(monkeypatch):
    """Two kernels may round differently, and so disagree on a row's last turn."""

    def run(rows, launch, values, original=Rows.run):
        results = original(rows, launch, values)
        if len(rows.loop.carries) == 1:
            results.last.update((var, (turns + 1) // 2) for var, turns in results.last.items())
        return results

    monkeypatch.setattr(Rows, "run", run)
    test_the_adjoint_shares_one_schedule_of_checkpoints("inside")


def test_a_bounded_loop_is_left_to_xla():
    report = po.explain(jax.vmap(lambda x: halving(x, "bounded", 32)))(STARTS)
    assert report and all("bounded while_loop" in each.reasons[0] for each in report[:1])
    assert {each.backend for each in report} == {"reference"}


@pytest.mark.parametrize("checkpoints", [3, 8])
@pytest.mark.parametrize("order", ["alone", "vmap of grad", "grad of vmap", "fuse outside"])
def test_both_passes_round_alike_however_they_are_made(order, checkpoints):
    def solved(x):
        step = lambda it: (it[0] + 1, jnp.sin(it[1]))
        options = {"max_steps": 8, "checkpoints": checkpoints, "kind": "checkpointed"}
        return eqxi.while_loop(lambda it: it[0] < 9 * it[1].sum(), step, (0, x), **options)[1].sum()

    function = {
        "alone": jax.grad(po.fuse(solved)),
        "vmap of grad": jax.vmap(jax.grad(po.fuse(jax.jit(solved)))),
        "grad of vmap": jax.grad(lambda x: po.fuse(jax.vmap(solved))(x).sum()),
        "fuse outside": po.fuse(jax.vmap(jax.grad(solved))),
    }[order]
    with mock.patch.object(kernel, "bind", wraps=kernel.bind) as bind:
        jax.clear_caches()
        report = po.explain(function)(like(64, 2))
    assert [each.reasons for each in report] == [(), ()]
    assert {call.args[2].program.is_reproducible for call in bind.call_args_list} == {True}
