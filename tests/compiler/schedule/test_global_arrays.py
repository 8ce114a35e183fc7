"""Long buffers that a kernel updates in place, in global memory."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.kernel_ir.barriers import Barriers
from pallas_ops._compiler.lowering import kernel
from pallas_ops._compiler.row_ir.evaluate import evaluate
from tests.rows_support import assert_matches, compiled, like, plans, untouched
from tests.support import MOSAIC, ON_GPU, launches, normal

SLOTS = 40
STOPS = np.int32([0, 3, 39, 55, 17])


def check(function, *args, arrays=1, backend="triton", **wishes):
    """Proves that one kernel ran, with that many global arrays."""
    with plans(**wishes), mock.patch.object(kernel, "bind", wraps=kernel.bind) as bind:
        program = compiled(function, functools.partial(po.fuse, backend=backend), *args)
    assert launches(program, backend) == 1
    assert len(bind.call_args.args[2].program.global_arrays) == arrays
    actual = program(*args)
    with jax.default_device(jax.devices("cpu")[0]):  # On a GPU, XLA's writes collide in any order.
        assert_matches(actual, compiled(function, untouched, *args)(*args))


WRITES = {
    "set": lambda buffer, i, v: buffer.at[i].set(v),
    "clipped slice": lambda buffer, i, v: lax.dynamic_update_index_in_dim(buffer, v, i, 0),
    "add": lambda buffer, i, v: buffer.at[3 * i % SLOTS].add(v),
    "max": lambda buffer, i, v: buffer.at[i // 2].max(v),
    "under cond": lambda buffer, i, v: lax.cond(
        v[0] > 0, lambda: buffer.at[i].set(v), lambda: buffer
    ),
    "both branches": lambda buffer, i, v: lax.cond(
        v[0] > 0, lambda: buffer.at[i].set(v), lambda: buffer.at[i // 2].add(buffer[i // 3])
    ),
    "where": lambda buffer, i, v: jnp.where(v[0] > 0, buffer, buffer.at[i].set(v)),
    "in an inner loop": lambda buffer, i, v: lax.fori_loop(
        0, i % 3, lambda j, it: it.at[i + j].set(v * j), buffer
    ),
}


def steady(write, reads_back=False):
    """A loop that forgets its rounding, so that 55 turns stay close."""

    def fill(stop, h):
        def turn(state):
            i, h, buffer = state
            earlier = (buffer[i // 2][::-1] + buffer[i - 1, 1]) / 8 if reads_back else 0
            h = jnp.sin(h / 4 + h.mean() / 4 + 2.0 * i + earlier)
            return i + 1, h, write(buffer, i, h)

        return lax.while_loop(lambda it: it[0] < stop, turn, (0, h, jnp.ones((SLOTS, *h.shape))))

    return fill


# With a predicate for each row, JAX turns this `cond` into a select between two separate copies.
@pytest.mark.parametrize(
    ("name", "is_mapped"),
    [
        (name, it)
        for name in WRITES
        for it in (False, True)
        if (name, it) != ("both branches", True)
    ],
)
def test_a_while_loop_writes_in_place(name, is_mapped):
    fill = steady(WRITES[name])
    if is_mapped:
        check(lambda fuse, *args: fuse(jax.vmap(fill))(*args), STOPS, normal(0, (5, 3)))
    else:
        check(lambda fuse, *args: fuse(fill)(*args), STOPS[3], normal(0, (3,)))


@pytest.mark.parametrize(
    ("backend", "lanes"),
    [("triton", 1), ("triton", 4), ("triton", 64), pytest.param("mosaic", 8, marks=MOSAIC.marks)],
)
def test_lanes_read_what_other_lanes_wrote(backend, lanes):
    def function(fuse, *args):
        return fuse(jax.vmap(steady(WRITES["set"], reads_back=True)))(*args)

    check(function, STOPS, normal(0, (5, 9 if lanes < 64 else 70)), backend=backend, lanes=lanes)


@pytest.mark.skipif(ON_GPU, reason="only the interpreter finds races")
def test_the_interpreter_sees_a_missing_barrier(monkeypatch):
    def turn(state):  # It has no sum across lanes, whose barriers would order the buffer too.
        i, h, buffer = state
        h = jnp.sin(h / 4 + i + buffer[i - 1, 1] / 8)
        return i + 1, h, buffer.at[i].set(h)

    def fill(stop, h):
        return lax.while_loop(lambda it: it[0] < stop, turn, (0, h, jnp.ones((SLOTS, 70))))

    args = lambda fuse, *args: fuse(jax.vmap(fill))(*args), STOPS, normal(0, (5, 70))
    check(*args, lanes=8)
    before = Barriers.before

    def only_for_shared_memory(self, cells, *kinds):
        before(self, {each for each in cells if isinstance(each, int)}, *kinds)

    monkeypatch.setattr(Barriers, "before", only_for_shared_memory)
    with pytest.raises(Exception, match="global array races"):
        check(*args, lanes=8)


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float64", "complex64"])
def test_each_dtype(dtype):
    def fill(stop):
        def turn(state):
            i, buffer = state
            return i + 1, buffer.at[i].set((i % 3 + buffer[i - 1].real).astype(dtype))

        return lax.while_loop(lambda it: it[0] < stop, turn, (0, jnp.zeros(SLOTS, dtype)))

    with jax.enable_x64(dtype == "float64"):
        check(lambda fuse, it: fuse(jax.vmap(fill))(it), STOPS, arrays=1 + (dtype == "complex64"))


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("start", ["a constant", "a const", "computed"])
def test_a_step_may_make_its_own_and_read_all_of_it(start, lanes):
    def function(fuse, table, h):
        def step(h, stop):
            first = {
                "a constant": jnp.ones_like(table),
                "a const": table,
                "computed": table * h[0],
            }[start]
            turn = lambda it: (it[0] + 1, it[1].at[it[0]].set(jnp.cos(h + it[1][it[0] - 1] / 2)))
            _, buffer = lax.while_loop(lambda it: it[0] < stop + (h[0] > 9), turn, (0, first))
            return buffer.mean(0) + h[::-1] / 2, buffer[stop % SLOTS]

        return fuse(jax.vmap(lambda h: lax.scan(step, h, STOPS[:3])))(h)

    check(function, normal(0, (SLOTS, 6)), normal(1, (3, 6)), lanes=lanes)


def draws(fuse, h, count=60):
    """As NumPyro collects them: only after the warm-up, and by a `cond`."""

    def step(i, state):
        h, kept = state
        h = jnp.sin(h / 2 + h.sum() / 9 + i)
        return h, lax.cond(i >= 9, lambda: kept.at[i - 9].set(h), lambda: kept)

    return fuse(lambda h: lax.fori_loop(0, count + 9, step, (h, jnp.zeros((count, *h.shape)))))(h)


def test_a_buffer_that_is_written_under_a_cond():
    check(draws, normal(0, (7,)))


def test_ten_thousand_draws_take_no_registers():
    (record,) = po.explain(functools.partial(draws, untouched, count=10_000))(like(25))
    assert (record.backend, record.reasons) == ("triton", ())


def test_an_old_version_that_is_read_later_stays_in_registers():
    def write(buffer, i, v):
        new = buffer.at[i].set(v)
        return new.at[i + 1].set(buffer[i] + new[i])

    check(lambda fuse, *it: fuse(jax.vmap(steady(write)))(*it), STOPS, normal(0, (5, 2)), arrays=0)


def test_the_evaluator_agrees(monkeypatch):
    def launch(target, program, plan, length, reverse, in_place, *arrays):
        assert program.global_arrays
        return jax.jit(evaluate, static_argnums=(0, 1, 2))(program, length, reverse, *arrays)

    def function(fuse, *args):
        return fuse(jax.vmap(steady(WRITES["add"], reads_back=True)))(*args)

    monkeypatch.setattr(kernel, "launch", launch)
    args = STOPS, normal(0, (5, 3))
    actual = compiled(function, functools.partial(po.fuse, backend="triton"), *args)(*args)
    assert_matches(actual, function(untouched, *args))


@pytest.mark.parametrize("mode", ["drop", "clip"])
@pytest.mark.parametrize("name", ["set", "add", "subtract", "multiply", "max"])
def test_many_writes_to_a_long_table_may_collide_or_miss_it(name, mode):
    def row(table, h, spots):
        def step(carry, spots):
            table, h = carry
            table = getattr(table.at[spots], name)(h, mode=mode)
            return (table, jnp.sin(h + table[spots[::-1] % 3])), h

        return lax.scan(step, (table, h), spots)

    spots = np.random.default_rng(0).choice(np.int32([0, 1, 2, 19_999, 20_000, -1]), (2, 3, 4))
    function = lambda fuse, *args: fuse(jax.vmap(row))(*args)
    check(function, normal(0, (2, 20_000, 2)), normal(1, (2, 4, 2)), spots)


def test_a_board_whose_moves_may_be_refused():
    def row(board, moves):
        def step(board, move):
            i, j = move
            is_taken = board[i - 1, j] + board[i, (j + 1) % 40] > 0
            return jnp.where(is_taken, board.at[i, j].multiply(-1), board), is_taken

        return lax.scan(step, board, moves)

    moves = np.random.default_rng(0).choice(np.int32([0, 1, 39]), (3, 12, 2))
    check(lambda fuse, *args: fuse(jax.vmap(row))(*args), normal(0, (3, 40, 40)), moves)
