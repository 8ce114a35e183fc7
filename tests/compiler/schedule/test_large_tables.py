"""Tables that are too large for registers, beside tensor cores and with few wide entries."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.kernel_ir.writing import ThreadWriter
from pallas_ops._compiler.lowering import kernel
from tests import exchanges
from tests.rows_support import assert_matches, compiled, plans, trained, untouched
from tests.support import MOSAIC, ON_GPU, launches, normal

SLOTS, WIDTH, STEPS = 300, 256, 5
WEIGHTS = normal(0, (WIDTH, WIDTH), scale=WIDTH**-0.5)
TILES = [
    pytest.param("triton", 1, id="a block"),
    pytest.param("mosaic", 4, id="a cluster", marks=MOSAIC.marks),
]


def check(function, *args, strategy, kernels=1, backend="triton", **wishes):
    """Proves that so many kernels ran on this strategy, each with a global array."""
    with plans(**wishes) as launched, mock.patch.object(kernel, "bind", wraps=kernel.bind) as bind:
        program = compiled(function, functools.partial(po.fuse, backend=backend), *args)
    assert launches(program, backend) == kernels
    assert [plan.strategy for plan in launched] == [strategy] * kernels
    assert all(call.args[2].program.global_arrays for call in bind.call_args_list)
    assert_matches(program(*args), compiled(function, untouched, *args)(*args), 5e-5)


def plainly(table, at, h):
    return table.at[at].set(h)


def under_a_cond(table, at, h):
    return lax.cond(h[0] > 0, lambda: table.at[at].set(h), lambda: table)


def twice(table, at, h):
    table = table.at[at].add(h)
    return table.at[at // 2].max(table[at][::-1])


def in_a_while_loop(table, at, h):
    return lax.fori_loop(0, at % 3, lambda i, it: it.at[at - i].set(h + it[at][::-1]), table)


def remembering(write, layer=lambda h: h @ WEIGHTS):
    """A cell that reads an entry backwards, and so from other lanes, and then writes one."""

    def run(h, table, places):
        def step(state, at):
            h, table = state
            h = jnp.tanh(layer(h) + table[at[0]][::-1])
            return (h, write(table, at[1], h)), h[:3]

        return lax.scan(step, (h, table), places)

    return lambda fuse, *args: fuse(jax.vmap(run))(*args)


def inputs(rows):
    """Most places repeat, so that steps read what earlier ones wrote. A few are out of range."""
    choices = np.int32([0, 1, 2, 2, 1, SLOTS - 1, SLOTS, -1])
    places = np.random.default_rng(0).choice(choices, (rows, STEPS, 2))
    return normal(1, (rows, WIDTH)), normal(2, (rows, SLOTS, WIDTH)), places


@pytest.mark.parametrize(("backend", "blocks"), TILES)
@pytest.mark.parametrize("write", [plainly, under_a_cond, twice, in_a_while_loop])
def test_a_tile_reads_what_its_other_lanes_wrote(write, backend, blocks):
    check(remembering(write), *inputs(3), strategy="tiles", backend=backend, blocks=blocks)


@pytest.mark.parametrize(("backend", "blocks"), TILES)
@pytest.mark.parametrize("rows", [1, 10])
def test_a_tile_may_have_spare_rows(rows, backend, blocks):
    check(remembering(plainly), *inputs(rows), strategy="tiles", backend=backend, blocks=blocks)


def test_gradients_pass_through_a_table_on_tiles():
    h, table, places = inputs(2)
    function = trained(lambda fuse, h, table: remembering(plainly)(fuse, h, table, places))
    check(function, h, table, strategy="tiles", kernels=2, warps=4)


def test_gradients_pass_through_a_delay_line_with_two_taps():
    def run(h, line, places):
        def step(state, at):
            h, line = state
            taps = [lax.dynamic_index_in_dim(line, it, keepdims=False) for it in at]
            h = jnp.sin(h + taps[0][::-1] * taps[1])
            return (h, lax.dynamic_update_index_in_dim(line, h, at[1] + 1, 0)), None

        return lax.scan(step, (h, line), places)[0]

    h, line, places = (each[0] for each in inputs(1))
    function = trained(lambda fuse, h, line: fuse(run)(h, line, places))
    check(function, h, line, strategy="block", kernels=2, lanes=64)


def test_a_team_keeps_few_wide_entries_in_global_memory():
    check(remembering(plainly, jnp.cos), *inputs(2), strategy="block", lanes=64)


@pytest.mark.skipif(ON_GPU, reason="only the interpreter is sure to see a race")
@pytest.mark.parametrize(("backend", "blocks"), TILES)
def test_the_interpreter_sees_a_missing_barrier(monkeypatch, backend, blocks):
    monkeypatch.setattr(ThreadWriter, "_before_access", lambda *_: None)
    with pytest.raises(Exception, match="race"):
        check(remembering(twice), *inputs(3), strategy="tiles", backend=backend, blocks=blocks)


@MOSAIC.marks[0]
def test_the_sanitizers_case_agrees_with_numpy():
    exchanges.check_table()
