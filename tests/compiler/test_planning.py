"""Planning takes work about linear in a program. These tests count the work, and never time it."""

import functools
import itertools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops._compiler.frontend.scan import backends
from pallas_ops._compiler.kernel_ir.scalars import Scalars
from pallas_ops._compiler.loop_ir.loop import loop_of
from pallas_ops._compiler.lowering import once
from pallas_ops._compiler.passes import flow, split
from pallas_ops._runtime.failures import ObstacleError
from perf import planning
from perf.workloads import WORKLOADS

pytestmark = pytest.mark.uninterpreted


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (planning.equations, 24),
        (planning.equations_with_gradients, 9),
        (planning.carries, 8),
        (planning.nesting, 2),
        (planning.loops_in_a_step, 1),
        (planning.loops_in_turn, 1),
        (planning.products, 2),
    ],
)
def test_ten_times_the_program_takes_about_ten_times_the_work(build, size):
    planning.calls(build(2 * size))  # The first also counts imports.
    small, large = (planning.calls(build(each)) for each in (size, 10 * size))
    assert small.is_fused and large.is_fused
    assert small.amount < large.amount < 13 * small.amount


def test_equal_layers_cost_little_more_than_one():
    def work(layers):
        weights = [jax.ShapeDtypeStruct(each, "float32") for each in [(256, 64)] * 2 + [(256,)] * 2]
        run = functools.partial(po.lstm, num_layers=layers, backend="triton")
        loss = jax.grad(lambda x, params: run(x, None, params)[0].sum(), (0, 1))
        jax.clear_caches()
        return planning.calls(
            (loss, (jax.ShapeDtypeStruct((9, 16, 64), "float32"), weights * layers))
        )

    many, few = work(16), work(2)
    assert many.is_fused and many.amount < 3 * few.amount


@pytest.mark.parametrize("name", ["transformer_decode", "attention_lstm"])
def test_a_step_that_is_left_to_xla_is_refused_after_little_unrolling(name):
    run, args = WORKLOADS[name].build(False)
    unrolled, start = [], Scalars.__init__
    with mock.patch.object(Scalars, "__init__", lambda it: unrolled.append(it) or start(it)):
        (record,) = po.explain(functools.partial(run, lambda f: f))(*args)
    assert record.backend == "reference"
    assert 0 < sum(len(each.values) for each in unrolled) < 40_000


def test_a_scan_with_a_very_long_step_is_not_planned(monkeypatch):
    def run(h, xs):
        return po.scan(lambda h, x: (jnp.tanh(h * x + 1), None), h, xs)[0]

    monkeypatch.setattr(backends, "_MOST_EQUATIONS", 2)
    with mock.patch.object(once, "compile_loop") as compiled:
        (record,) = po.explain(run)(jnp.ones(7), jnp.ones((999, 7)))
    assert "a step of 3 operations would take too long to compile" in record.reasons[0]
    assert not compiled.called


def _loop_with_carries_that_read(reads):
    def step(*state):
        return [functools.reduce(jnp.add, [state[i] for i in each], 1.0) * 2 for each in reads]

    return loop_of(jax.make_jaxpr(step)(*[1.0] * len(reads)), 0, len(reads), length=5)[0]


@pytest.mark.parametrize("most", [1, 2, 7, 33, 199])
def test_splitting_finds_the_longest_pieces_by_checking_few(most):
    loop, checked = _loop_with_carries_that_read([[i, max(i - 1, 0)] for i in range(200)]), []

    def check(piece):
        checked.append(len(piece.carries))
        if len(piece.carries) > most:
            raise ObstacleError("too many")

    found = [list(piece.carries) for piece in split.pieces(loop, check)]
    assert found == list(map(list, itertools.batched(loop.carries, most)))
    assert sum(checked) <= 10 * len(loop.carries)


@pytest.mark.parametrize("seed", range(10))
def test_components_are_the_carries_that_reach_each_other(seed):
    edges = np.random.default_rng(seed).random((12, 12)) < 0.12
    loop = _loop_with_carries_that_read([np.flatnonzero(each) for each in edges])
    reaches = np.linalg.matrix_power(edges | np.eye(12, dtype=bool), 12)
    groups = {var: i for i, group in enumerate(split.components(loop)) for var in group}
    places = np.array([groups[var] for var in loop.carries])
    assert ((places[:, None] == places) == (reaches & reaches.T)).all()
    assert (places[:, None] >= places)[reaches].all()


def test_the_cut_is_the_earliest_of_the_cheapest():
    inner, rng = range(6), np.random.default_rng(0)
    sides = [{flow.SOURCE, *it} for n in range(7) for it in itertools.combinations(inner, n)]
    for _ in range(200):
        pairs = itertools.product([flow.SOURCE, *inner], [*inner, flow.SINK])
        edges = [(a, b, int(rng.integers(4))) for a, b in pairs if a != b and rng.random() < 0.35]
        edges = [(a, b, math.inf if c == 3 and a in inner else c) for a, b, c in edges]
        # With a total that is a power of two, no capacity is rounded, and ties stay ties.
        edges.append((flow.SOURCE, flow.SINK, 256 - sum(c for *_, c in edges if c < math.inf)))
        costs = [sum(c for a, b, c in edges if a in side and b not in side) for side in sides]
        assert flow.source_side(edges) == sides[np.argmin(costs)]
