"""`while_loop` beside products on tensor cores, in one block and across a cluster."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.kernel_ir import ptx
from pallas_ops._compiler.passes import products
from pallas_ops._compiler.row_ir import build
from pallas_ops._compiler.schedule.tiles.writer import Writer
from tests.rows_support import assert_matches, compiled, like, plans, untouched
from tests.support import MOSAIC, ON_GPU, launches, lower_for_cuda, lowered_kernels, normal

H = 80
W = normal(0, (H, H), scale=0.8 * H**-0.5)
each_tile = pytest.mark.parametrize(
    ("backend", "blocks", "rows"),
    [
        ("triton", 1, 9),
        pytest.param("mosaic", 3, 19, marks=MOSAIC.marks),
        pytest.param("mosaic", 2, 3, marks=MOSAIC.marks),
    ],
)


@pytest.fixture
def narrow(monkeypatch):
    """Offers small weights to tensor cores too, since large ones are slow to interpret."""
    monkeypatch.setattr(products, "_HELD_BY_A_TEAM", 0)


def check(function, *args, backend, blocks):
    with plans(blocks=blocks) as launched:
        program = compiled(function, functools.partial(po.fuse, backend=backend), *args)
    assert launches(program, backend) == 1
    assert [plan.arrangement.blocks for plan in launched] == [blocks]
    assert_matches(program(*args), compiled(function, untouched, *args)(*args), 1e-4)


def pondered(w, h, turns):
    """One row, which takes its own number of turns."""
    step = lambda it: (jnp.tanh(it[0] @ w.T + h), it[1] - 1)
    return lax.while_loop(lambda it: it[1] > 0, step, (h, turns))[0]


def counts(*shape):
    """At some steps no row takes a turn, and at others an odd or an even number."""
    turns = np.random.default_rng(0).integers(0, 4, shape, "int32")
    return np.minimum(turns.T, np.resize([3, 0, 2, 1, 1], shape[0]), dtype="int32").T


def in_a_step(w, h, turns):
    def step(h, turns):
        return (jax.vmap(pondered, (None, 0, 0))(w, jnp.sin(h @ w), turns),) * 2

    return lax.scan(step, h, turns)


@pytest.mark.quick
@each_tile
def test_each_step_takes_its_own_turns(narrow, backend, blocks, rows):
    function = lambda fuse, *args: fuse(in_a_step)(*args)
    check(function, W, normal(1, (rows, H)), counts(5, rows), backend=backend, blocks=blocks)


@each_tile
def test_rows_stop_when_their_values_settle(narrow, backend, blocks, rows):
    def settled(w, x):
        goes = lambda it: (abs(it[0] - it[1]).max() > 0.05) & (it[2] < 30)
        step = lambda it: (jnp.tanh(it[0] @ w + x), it[0], it[2] + 1)
        return lax.while_loop(goes, step, (x, 0 * x, 0))

    function = lambda fuse, *args: fuse(jax.vmap(settled, (None, 0)))(*args)
    check(function, W, normal(1, (rows, H)), backend=backend, blocks=blocks)


@each_tile
def test_it_nests_in_fixed_loops_and_around_them(narrow, monkeypatch, backend, blocks, rows):
    monkeypatch.setattr(build, "_MOST_UNROLLED", 0)

    def row(w, h, turns):
        thrice = lambda h: lax.fori_loop(0, 3, lambda i, h: pondered(w, h, (turns + i) % 2), h)
        return lax.while_loop(
            lambda it: it[1] > 0, lambda it: (thrice(it[0]), it[1] - 1), (h, turns)
        )

    def function(fuse, w, h, turns):
        step = lambda h, turns: (jax.vmap(row, (None, 0, 0))(w, h, turns)[0],) * 2
        return fuse(lambda: lax.scan(step, h, turns))()

    check(function, W, normal(1, (rows, H)), counts(3, rows), backend=backend, blocks=blocks)


@pytest.mark.skipif(ON_GPU, reason="on a GPU this would hang")
def test_the_interpreter_sees_warps_that_disagree(narrow):
    def vote_in_one_warp(code, flag, *scopes, **more):
        is_first_warp = code.op("lt", code.special("thread"), by=32)
        return vote(code, code.map("and", flag, is_first_warp), *scopes, **more)

    vote, function = ptx.vote, lambda fuse, *args: fuse(in_a_step)(*args)
    with (
        mock.patch.object(ptx, "vote", vote_in_one_warp),
        pytest.raises(Exception, match="never reach"),
    ):
        check(function, W, normal(1, (8, H)), counts(2, 8), backend="triton", blocks=1)


@pytest.mark.uninterpreted
@pytest.mark.parametrize(("width", "strategy"), [(32, "warp"), (256, "tiles")])
def test_auto_takes_tensor_cores_only_for_large_weights(pretend_gpu, width, strategy):
    pretend_gpu(90)
    args = like(width, width), like(64, width), like(200, 64, dtype="int32")
    (record,) = po.explain(in_a_step)(*args)
    with mock.patch.object(
        Writer, "_open_loop", autospec=True, side_effect=Writer._open_loop
    ) as spy:
        assert lowered_kernels(lower_for_cuda(po.fuse(in_a_step), *args), record.backend) == 1
    assert record.strategy == strategy and spy.called == (strategy == "tiles")
