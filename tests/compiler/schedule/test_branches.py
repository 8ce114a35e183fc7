"""Costly work that only one side of a `cond` or a select reads is skipped by a real branch."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.kernel_ir import branches
from pallas_ops._compiler.kernel_ir.code import Code
from pallas_ops._compiler.lowering.strategy import _searched
from pallas_ops._compiler.schedule.teams import scalarise, writer
from pallas_ops._compiler.schedule.teams.cells import Cells, TooManyCellsError
from pallas_ops._compiler.schedule.teams.scalarise import scalarised
from tests.interpreters import threads
from tests.rows_support import (
    assert_matches,
    by_lax,
    check,
    check_auto,
    compiled,
    like,
    plans,
    trained,
)
from tests.support import MOSAIC, ON_GPU, lower_for_cuda, lowered_kernels, normal

each_team = pytest.mark.parametrize("strategy", ["thread", "warp", "block"])
each_backend = pytest.mark.parametrize("backend", [MOSAIC, "triton"])


def forget_plans():
    for cached in scalarised, _searched:
        cached.cache_clear()


@pytest.fixture
def made():
    """Counts the branches that are written."""
    forget_plans()
    with mock.patch.object(Code, "branch", autospec=True, side_effect=Code.branch) as spy:
        yield spy
    forget_plans()


@pytest.fixture
def eagerly(monkeypatch, made):
    """Makes a branch of any work, so that the steps can be short."""
    monkeypatch.setattr(branches, "LEAST_SKIPPED", 1)
    yield
    assert made.called


def mix(h):
    """Every lane needs the others' elements, twice."""
    h = jnp.sin(h + jnp.roll(h, 3, -1))
    return jnp.cos(h[..., ::-1]) / (1 + (h * h).sum(-1, keepdims=True))


def every_third(scan, h, xs):
    def step(h, now):
        t, x = now
        h = lax.cond(t % 3 == 1, mix, lambda h: 0.9 * h, jnp.roll(h, 1, -1) + x)
        return jnp.roll(h, 2, -1) + h, h

    return scan(step, h, (jnp.arange(len(xs)), xs))


def arguments(strategy, rows=3):
    width = {"thread": 4, "warp": 24, "block": 70}[strategy]
    return normal(0, (rows, width)), normal(1, (7, rows, width))


@pytest.mark.quick
@each_backend
@each_team
def test_a_cond_and_its_gradient(eagerly, strategy, backend):
    check(trained(every_third), *arguments(strategy), strategy=strategy, backend=backend)


@each_team
def test_rows_that_disagree_keep_their_own_results(eagerly, strategy):
    def row(h, x):
        cases = [mix, lambda h: jnp.tanh(h + x), lambda h: mix(mix(h) * x)]
        return lax.switch((abs(h[0] + x[1]) * 1.5).astype("int32"), cases, h)

    def function(scan, h, xs):
        return scan(lambda h, x: (jax.vmap(row)(h, x),) * 2, h, xs)

    check(function, *arguments(strategy, rows=5), strategy=strategy)


@each_team
def test_branches_nest_with_each_other_and_with_loops(eagerly, strategy):
    def inner(i, h):
        return lax.cond(i == 5, mix, jnp.negative, h) + jnp.roll(h, 1, -1) / 2

    def outer(t, h):
        h = lax.cond(t % 4 == 0, mix, jnp.sin, mix(h))
        return mix(lax.fori_loop(0, 20, inner, h))

    def function(scan, h, xs):
        def step(h, now):
            h = lax.cond(now[0] % 2 == 0, outer, lambda _, h: h, now[0], h + now[1])
            return jnp.roll(h, 5, -1), h

        return scan(step, h, (jnp.arange(len(xs)), xs))

    check(function, *arguments(strategy), strategy=strategy, tolerance=1e-3)


def test_a_loop_never_runs_on_the_zeros_of_a_skipped_branch(eagerly):
    """Other work comes between the two halves of this branch. Doubling 0 would never end."""

    def doubled(x):
        return lax.while_loop(lambda x: x < 8, lambda x: 2 * x, x)

    def step(h, flag):
        positive = jnp.exp(jnp.sin(h))
        middle = jnp.where(flag, positive, 1.0)
        return jnp.where(flag, doubled(positive * middle), h) + middle, middle

    flags = np.bool([0, 1, 0, 0, 1])
    check(lambda scan, h, flags: scan(step, h, flags), np.float32(0.3), flags)


@each_team
def test_a_guard_may_come_from_an_earlier_branch(eagerly, strategy):
    def step(h, flag):
        y = jnp.where(flag, mix(h), h)
        return jnp.where(flag, jnp.where(jnp.sin(h).sum() > 0, mix(y), y), y), y

    h, flags = arguments(strategy)[0][0], np.bool([1, 0, 1, 1, 0, 1])
    check(lambda scan, *args: scan(step, *args), h, flags, strategy=strategy)


def test_the_body_of_a_while_loop_needs_no_branch(monkeypatch, made):
    def row(h, turns):
        return lax.while_loop(lambda it: it[1] > 0, lambda it: (mix(it[0]), it[1] - 1), (h, turns))

    monkeypatch.setattr(branches, "LEAST_SKIPPED", 1)
    step = lambda h, turns: jax.vmap(row)(h, turns)
    check(lambda scan, *args: scan(step, *args), normal(0, (2, 4)), np.int32([[2, 0], [1, 3]]))
    assert not made.called


@pytest.mark.parametrize(
    ("backend", "blocks"), [("triton", 1), pytest.param("mosaic", 3, marks=MOSAIC.marks)]
)
def test_branches_beside_tensor_cores(eagerly, backend, blocks):
    def row(h, kind):
        reset = lambda h: lax.cond(h.sum() > 0, mix, jnp.cos, mix(h))
        return lax.switch(kind, [jnp.tanh, reset, lambda h: h[jnp.argmax(h) - jnp.arange(80)]], h)

    def function(scan, w, h, kinds):
        return scan(lambda h, kinds: (jax.vmap(row)(h @ w, kinds),) * 2, h, kinds)

    # At some steps no row takes a branch, so its buffers alternate out of step with the loop's.
    kinds = (
        np.random.default_rng(0).integers(0, 3, (7, 11), "int32")
        * np.int32([[1, 0, 0, 1, 1, 0, 1]]).T
    )
    args = normal(0, (80, 80), scale=0.1), normal(1, (11, 80)), kinds
    with plans(blocks=blocks) as launched:
        program = compiled(function, functools.partial(po.scan, backend=backend), *args)
    assert [plan.arrangement.blocks for plan in launched] == [blocks]
    assert_matches(program(*args), by_lax(function, *args), 1e-4)


def refreshed(scan, xs):
    def step(carry, now):
        (w, gram), (t, x) = carry, now
        gram = 0.9 * gram + x[:, :, None] * x[:, None]
        solve = lambda: jnp.linalg.solve(gram + jnp.eye(6), (w + x)[..., None])[..., 0]
        return (lax.cond(t % 5 == 2, solve, lambda: w + 0.1 * x), gram), w

    start = jnp.zeros(xs.shape[1:]), jnp.zeros((*xs.shape[1:], 6))
    return scan(step, start, (jnp.arange(len(xs)), xs))[1]


def test_auto_makes_a_branch_of_a_rare_solve(kernels_win, made):
    check_auto(lambda fuse, xs: fuse(refreshed)(lax.scan, xs), normal(0, (9, 4, 6)), tolerance=1e-4)
    assert made.called


def test_a_reset_under_vmap_is_a_branch(kernels_win, made):
    def act(key, h):
        key, sub = jax.random.split(key)
        fresh = jax.vmap(jax.random.normal)(jax.random.split(sub, 4))
        return key, jnp.where(h.sum() > 3, fresh, h + 0.4)

    def rollout(keys, h):
        return lax.scan(lambda it, _: (jax.vmap(act)(*it), it[1]), (keys, h), length=9)[1]

    keys = jax.random.split(jax.random.key(0), 3)
    check_auto(lambda fuse, *args: fuse(rollout)(*args), keys, normal(0, (3, 4)))
    assert made.called


def test_cheap_work_stays_straight(made):
    check(every_third, *arguments("warp"), strategy="warp")
    assert not made.called


@pytest.mark.skipif(ON_GPU, reason="only the interpreter counts what runs")
def test_an_untaken_branch_does_not_run(eagerly):
    def count_cosines(length):
        h, xs = arguments("thread")
        with mock.patch.object(threads, "apply", wraps=threads.apply) as applied:
            check(every_third, h, xs[:length], strategy="thread", backend="mosaic")
        return sum(call.args[0] == "cos" for call in applied.call_args_list)

    assert [count_cosines(length) for length in (2, 4, 5)] == [4, 4, 8]


@pytest.mark.parametrize("words", [2, 3, 5])
def test_a_branch_may_overwrite_the_cells_of_its_step(eagerly, monkeypatch, words):
    monkeypatch.setattr(scalarise, "RING_CELLS", 64 * words)
    check(trained(every_third), *arguments("block"), strategy="block")


@pytest.mark.skipif(ON_GPU, reason="only the interpreter finds races")
def test_the_interpreter_sees_a_branch_that_ends_with_no_barrier(eagerly, monkeypatch):
    def step(h, flag):
        turn = lambda h: jnp.sin(h) + jnp.roll(jnp.cos(h), 33)
        return turn(jnp.where(flag, turn(h), h)), None

    monkeypatch.setattr(scalarise, "RING_CELLS", 64)  # Both exchanges then use the same cells.
    monkeypatch.setattr(writer.Barriers, "finish_accesses", lambda _: None)
    with pytest.raises(Exception, match="race"):
        check(lambda scan, *it: scan(step, *it), normal(0, (64,)), np.bool([1, 0, 1]), lanes=64)


def test_a_step_stays_straight_if_its_branch_needs_too_much_shared_memory(monkeypatch, made):
    @contextlib.contextmanager
    def overflow(_):
        raise TooManyCellsError
        yield

    monkeypatch.setattr(branches, "LEAST_SKIPPED", 1)
    monkeypatch.setattr(Cells, "lending", overflow)
    check(every_third, *arguments("block"), strategy="block")
    assert not made.called


@pytest.mark.quick
@pytest.mark.uninterpreted
@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_a_branch_lowers_for_cuda(pretend_gpu, made, backend):
    pretend_gpu(90)
    text = lower_for_cuda(
        lambda xs: po.fuse(refreshed, backend=backend)(lax.scan, xs), like(90, 64, 6)
    )
    assert made.called and lowered_kernels(text, backend) == 1
