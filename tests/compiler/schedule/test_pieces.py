"""One long series, cut into pieces of time."""

import contextlib
import functools
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.schedule.pieces import launch, state
from tests.accuracy import assert_accurate, run_in_float64
from tests.random_steps import random_step
from tests.rows_support import assert_matches, compiled, like, on_triton, plans, strategies, trained
from tests.support import MOSAIC, ON_GPU, lower_for_cuda, lowered_kernels, normal

# A GPU can afford pieces that are long enough for slower filters, and more of them.
SCALE = 50 if ON_GPU else 1


class Run(NamedTuple):
    results: object
    strategies: list[str]
    in_sequence: list[float]  # for each loop in pieces, the share that its last launch took


@contextlib.contextmanager
def shares_in_sequence():
    shares, finished = [], launch._Series.finished

    def watched(series, progress):
        share = (series.kernel.turns - progress.turns) / series.kernel.turns
        jax.debug.callback(lambda it: shares.append(float(it)), share)
        return finished(series, progress)

    with mock.patch.object(launch._Series, "finished", watched):
        yield shares


def run(function, *args, pieces=4, scan=on_triton, watches=True, **wishes):
    watch = shares_in_sequence() if watches else contextlib.nullcontext([])
    with plans(pieces=pieces, **wishes) as launched, watch as shares:
        results = jax.block_until_ready(compiled(function, scan, *args)(*args))
        jax.effects_barrier()
    return Run(results, [plan.strategy for plan in launched], shares)


def without_passes():
    return mock.patch.object(launch._Series, "speculated", launch._Series.unstarted)


def as_one_piece(function, *args, **options):
    """The same kernel, with every step left to its last launch.

    A GPU's compiler may fuse other products with sums in a kernel that takes no windows.
    """

    if not ON_GPU:
        return run(function, *args, **options | {"pieces": 1})
    with without_passes():
        return run(function, *args, **options)


def assert_same_bits(actual, expected):
    for got, want in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_array_equal(*(np.ravel(it).view(np.uint8) for it in (got, want)))


def by_bits(function, *args, **options):
    """Returns the share that ran in sequence, having checked the bits against one piece."""
    found = run(function, *args, **options)
    assert [it.split()[1:] for it in found.strategies] == [["in", "pieces"]]
    assert_same_bits(found.results, as_one_piece(function, *args, **options).results)
    return found.in_sequence[0]


def accurate(function, *args, **options):
    found = run(function, *args, **options)
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(functools.partial(function, lax.scan)).trace(*args)
    expected = traced.lower().compile()(*args)
    assert_accurate(found.results, expected, run_in_float64(traced.jaxpr, args))
    return found


def series(step, init, reverse=False):
    return lambda scan, xs: scan(step, init, xs, reverse=reverse)


def follower(level, x):
    """An envelope follower, which is not linear and forgets a tenth of its error in a step."""
    level += jnp.where(abs(x) > level, 0.95, 0.9) * (abs(x) - level)
    return level, x / (1 + level)


def logistic(x, kick):
    return (3.9 * x * (1 - x) + 1e-4 * kick).clip(0, 1), x


def latch(held, x):
    """It forgets everything where x is over 1, and nothing elsewhere."""
    return jnp.where(x > 1, x, -abs(held) * 1.001), held


# Pieces that meet by their bits


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("length", "pieces"), [(96, 4), (101, 3), (149, 7)])
def test_a_filter_settles(length, pieces, reverse):
    xs = normal(0, (length * SCALE + SCALE // 2,))
    assert by_bits(series(follower, 0.0, reverse), xs, pieces=pieces) == 0


@pytest.mark.parametrize("length", [2, 3, 5])
def test_pieces_of_a_step_or_two(length):
    by_bits(series(follower, 0.0), normal(0, (length,)), pieces=min(length, 4))


@pytest.mark.parametrize(
    ("backend", "lanes"),
    [("triton", 4), ("triton", 64), pytest.param("mosaic", 1, marks=MOSAIC.marks)],
)
def test_rows_and_lanes_beside_the_pieces(backend, lanes):
    def step(state, x):
        h, count = state
        h = jnp.where(x[:, :1] > 0, x, jnp.sin(h + h.sum(1, keepdims=True)))
        return (h, jnp.where(x[0, 0] > 0, 0, count + 1)), (h, count)

    width, scan = 70 if lanes == 64 else 6, functools.partial(po.scan, backend=backend)
    function, xs = series(step, (jnp.zeros((3, width)), 0)), normal(0, (41, 3, width))
    assert by_bits(function, xs, pieces=3, lanes=lanes, scan=scan) == 0


def test_a_chaotic_map_goes_on_in_sequence():
    assert by_bits(series(logistic, 0.3), normal(0, (96 * SCALE,)), pieces=24) > 0


@pytest.mark.parametrize(
    ("resets", "share"),
    [
        (range(5, 160, 10), 0),  # in every piece
        (range(5, 160, 30), 0),  # Only longer pieces meet.
        (range(5, 40, 10), 0.25),  # The passes reach three times their longest pieces' length.
        ((), 0.25),
    ],
)
def test_inputs_that_settle_late_or_never(resets, share):
    xs = np.zeros(160, "float32")
    xs[list(resets)] = 2 + np.arange(len(resets))
    found = by_bits(series(latch, 1.0), xs, pieces=16)
    assert found >= share and bool(found) == bool(share)


@pytest.mark.parametrize(("period", "is_found"), [(1, True), (7, True), (19, True), (97, False)])
def test_a_state_that_reads_no_inputs_repeats(period, is_found):
    def step(h, x):
        return jnp.where(h + 1 < period, h + 1, 0), h * x

    assert (by_bits(series(step, -5.0), normal(0, (131,))) == 0) == is_found


@pytest.mark.parametrize("value", [np.nan, np.inf, -0.0])
@pytest.mark.parametrize("step", [follower, latch])
def test_special_values_keep_their_bits(step, value):
    xs = normal(0, (64,), scale=3)
    xs[[15, 16, 40]] = value
    assert by_bits(series(step, -0.0), xs) == 0


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "float64", "complex64"])
def test_each_dtype(dtype):
    def step(held, x):
        return jnp.where(x > 0, x.astype(dtype), held * held), held

    with jax.enable_x64(dtype == "float64"):
        assert by_bits(series(step, jnp.ones((), dtype)), normal(1, (48,), scale=2), pieces=3) == 0


def test_a_guess_never_reads_outside_a_table():
    table = np.int32([3, 1_000_000, -1_000_000, 2, 0] * 20)

    def function(scan, table, xs):
        return scan(lambda i, x: (jnp.where(x > 1, 0, table[i] + (x > 0)), i), 0, xs)

    by_bits(function, table, normal(0, (40,)))


@pytest.mark.parametrize("step", [follower, logistic])
def test_totals_take_no_part_in_the_meeting(step):
    def with_totals(state, x):
        h, total, count, peak, seen = state
        h, _ = step(h, x)
        return (h, total + 1e3 * h, count + (h > 0.5), jnp.maximum(peak, h), seen | (h > 0.9)), h

    function, xs = series(with_totals, (0.3, 7.0, 1, 0.0, False)), normal(0, (130,))
    found, whole = (
        it(function, xs, pieces=5 if step is follower else 26) for it in (run, as_one_piece)
    )
    assert (found.in_sequence == [0]) == (step is follower)
    (_, total, *others), hs = found.results
    assert_same_bits((others, hs), (whole.results[0][2:], whole.results[1]))
    np.testing.assert_allclose(total, 7 + 1e3 * np.sum(hs, dtype=float), rtol=2e-6)


# The affine form


def linear(matrix):
    def function(scan, matrix, init, xs):
        return scan(lambda h, x: (matrix @ h + x,) * 2, init, xs)

    return function, np.float32(matrix), np.ones(len(matrix), "float32")


def rotation(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


MAPS = {
    "decaying": [[0.9]],
    "growing": [[1 + 0.05 / SCALE]],
    "rotating": rotation(0.3),
    "spiralling out": (1 + 0.02 / SCALE) * rotation(2),
    "ill-conditioned": [[1.9989, -0.999], [1, 0]],
    "sheared": [[0.99, 300, 0], [0, 0.98, 1e-3], [0, 0, -1]],
}


@pytest.mark.parametrize("name", MAPS)
def test_an_affine_step_need_not_forget(name):
    function, matrix, init = linear(MAPS[name])
    xs = normal(0, (61 * SCALE, len(init)))
    found = run(function, matrix, init, xs, pieces=5)
    assert (found.strategies, found.in_sequence) == (["thread in affine pieces"], [0])

    # Each step's rounding is carried to the end by a power of the matrix.
    states, wide = [init.astype(float)], matrix.astype(float)
    for x in xs:
        states.append(wide @ states[-1] + x)
    rounded = 2.0**-23 * (abs(np.array(states[:-1])) @ abs(wide.T) + abs(xs))
    powers = abs(np.array([np.linalg.matrix_power(wide, n) for n in range(len(xs))]))
    variance = sum(
        np.apply_along_axis(np.convolve, 0, powers[:, :, j] ** 2, rounded[:, j] ** 2)[: len(xs)]
        for j in range(len(init))
    )
    assert (abs(found.results[1] - np.array(states[1:])) <= 4 * np.sqrt(variance)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("gain", [2, 1.5, 1 + 2**-7 * (1 if ON_GPU else 32)])
def test_an_unstable_fixed_point_stays_exact(gain, dtype):
    with jax.enable_x64(dtype == "float64"):
        function = series(lambda h, x: (gain * h + x, h), jnp.ones((), dtype))
        found = run(function, np.full(160 * SCALE, 1 - gain, dtype), pieces=8)
    assert found.strategies == ["thread in affine pieces"]
    np.testing.assert_array_equal(found.results[1], 1)


def compensated(state, x):
    term = x - state[1]
    total = state[0] + term
    return jnp.stack([total, (total - state[0]) - term]), total


ROUNDING = {
    "a counter in a vector": (lambda it, x: (jnp.stack([it[0] + 1e-3, it[1] / 2 + x]), it), 2),
    "a decay of one": (lambda t, x: ((0 * x + 1) * t + 1e-3, t), 1),
    "a clock that a mask resets": (lambda t, x: ((x < 1) * t + 1.1, t), 1),
    "a compensated sum": (compensated, 2),
}


@pytest.mark.parametrize("name", ROUNDING)
def test_sums_that_are_read_still_round_at_every_step(name):
    step, size = ROUNDING[name]
    function, xs = series(step, jnp.full(size, 200.0)), normal(0, (90 * SCALE,))
    found, whole = (it(function, xs, pieces=6) for it in (run, as_one_piece))
    assert found.strategies == ["thread in affine pieces"]
    assert_same_bits(*(it.results[1].reshape(len(xs), -1)[:, 0] for it in (found, whole)))


def test_a_sum_that_a_select_resets_meets_by_its_bits():
    function = series(lambda total, x: (jnp.where(x > 0.5, 0, total + x), total), 0.0)
    assert by_bits(function, normal(0, (90,)), pieces=6) == 0


def test_a_filter_that_skips_steps_is_no_sum():
    function = series(lambda h, x: (jnp.where(x > 0, h, 0.99 * h + x), h), 0.0)
    assert accurate(function, normal(0, (90,)), pieces=6).in_sequence == [0]


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_the_affine_form_spreads_special_values_as_the_steps_do(value):
    def step(state, x):
        state = jnp.where(x == 0, 1, jnp.stack([1.25 * state[0] + x, 0.5 * state[1] + 1]))
        return state, state

    xs = normal(0, (60,))
    xs[20], xs[47] = value, 0
    function = series(step, jnp.ones(2))
    found = run(function, xs, pieces=6)
    assert_matches(found.results, function(lax.scan, xs))
    assert found.strategies == ["thread in affine pieces"]
    assert np.isfinite(found.results[0]).all() and not np.isfinite(found.results[1]).all()


def test_a_decay_keeps_its_relative_accuracy():
    function = series(lambda h, x: (h * x, h), 1e30)
    assert accurate(function, np.full(90, 0.3, "float32")).in_sequence == [0]


@pytest.mark.parametrize("lanes", [1, 8])
def test_gradients_of_several_series_of_a_cell(lanes):
    def function(scan, w, xs):
        return scan(lambda h, x: (jnp.tanh(h @ w / 99 + x),) * 2, jnp.zeros((2, 8)), xs)

    found = accurate(
        trained(function), normal(0, (8, 8)), normal(1, (45, 2, 8)), pieces=3, lanes=lanes
    )
    assert sorted(it.split()[-2] for it in found.strategies) == ["affine", "in"]
    assert found.in_sequence == [0, 0]


def test_forward_mode():
    def function(scan, xs):
        return jax.jvp(functools.partial(series(follower, 0.0), scan), [xs], [xs**2])

    found = accurate(function, normal(0, (75,)), pieces=3)
    assert found.strategies and all("pieces" in it for it in found.strategies)
    assert not any(found.in_sequence)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_each_device_cuts_its_own_rows(kind):
    count = jax.device_count()
    mesh = jax.make_mesh((count,), ("rows",), (getattr(jax.sharding.AxisType, kind),))
    xs = normal(0, (30, 2 * count))

    def function(scan, xs):
        return scan(follower, 0 * xs[0], xs)

    with jax.set_mesh(mesh):
        found = run(
            trained(function), jax.device_put(xs, jax.P(None, "rows")), pieces=2, watches=False
        )
    assert found.strategies[-1] == "thread in affine pieces"
    assert_matches(found.results, trained(function)(lax.scan, xs))


# Parts of different kinds


def clocked(state, x):
    t, level, z = state
    level, y = follower(level, x * jnp.sin(9 * t))
    return (t + 1e-3, level, rotation(0.1).astype("float32") @ z + y), (t, z)


def test_a_counter_a_follower_and_a_resonator_each_go_their_own_way():
    found = accurate(series(clocked, (200.0, 0.0, jnp.ones(2))), normal(0, (70,)), pieces=3)
    assert found.strategies == ["thread", "thread in pieces", "thread in affine pieces"]
    assert found.in_sequence == [0, 0]
    times = np.add.accumulate(np.float32([200] + [1e-3] * 69))
    np.testing.assert_array_equal(found.results[1][0], times)


# Generated steps


SEEDS = [seed for seed in range(4000, 4030) if seed % 6] if ON_GPU else [4001, 4004, 4018, 4021]


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_steps(seed, monkeypatch):
    differences, in_pieces = [], launch.run

    def beside_one_piece(target, program, plan, length, reverse, *arrays):
        results = in_pieces(target, program, plan, length, reverse, *arrays)
        if not plan.maps:
            with without_passes():
                whole = in_pieces(target, program, plan, length, reverse, *arrays)
            for number in set(range(len(results))) - set(state.totals_of(program)):
                differs = (launch._bits(results[number]) != launch._bits(whole[number])).any()
                jax.debug.callback(differences.append, differs)
        return results

    monkeypatch.setattr(launch, "run", beside_one_piece)
    # Cutting a step that cannot meet is only a waste, and must be right too.
    monkeypatch.setattr(
        state, "sums_in", lambda _: state.EvidentSums(are_reset=False, are_endless=False)
    )
    program = random_step(seed, kinds=())
    found = run(program.function, *program.args, pieces=2 + seed % 2)
    program.assert_accurate(found.results)
    if ON_GPU and not found.in_sequence:
        pytest.skip("it has no state, a while_loop, or too few steps")
    assert found.in_sequence and not any(differences)


# The choice


def strategy_of(step, init, *shape, wrap=lambda f: f):
    function = wrap(lambda xs: lax.scan(step, init, xs)[1].sum())
    return strategies(po.explain(function, cc=90)(like(*shape)))


@pytest.mark.uninterpreted
def test_auto_cuts_only_long_loops_that_leave_the_gpu_idle():
    assert strategy_of(follower, 0.0, 200_000) == ["thread in pieces"]
    assert strategy_of(follower, jnp.zeros(8), 200_000, 8) == ["thread in pieces"]
    assert strategy_of(follower, 0.0, 200_000, wrap=jax.grad) == [
        "thread in pieces",
        "thread in affine pieces",
    ]
    assert strategy_of(follower, 0.0, 2_000) == ["thread"]
    assert strategy_of(follower, jnp.zeros(8192), 20_000, 8192) == ["thread"]


@pytest.mark.uninterpreted
def test_auto_splits_a_loop_only_if_no_part_could_then_lose():
    def chaotic_pair(state, x):
        t, a, b = state
        return (t + 1e-3, logistic(a, t)[0], logistic(b, x)[0]), a + b

    assert strategy_of(chaotic_pair, (0.0, 0.3, 0.4), 200_000) == ["thread"]
    step = lambda state, x: (clocked(state, x)[0], state[2])
    assert strategy_of(step, (0.0, 0.0, jnp.ones(2)), 200_000) == [
        "thread",
        "thread in pieces",
        "thread in affine pieces",
    ]


def halved(h, x):
    return lax.while_loop(lambda it: it > 1, lambda it: it / 2, h + abs(x)), h


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("step", "init"),
    [
        (lambda t, x: (t + 1e-3, t * x), 0.0),
        (lambda total, x: (jnp.where(x > 0, total - x, total), total), 0.0),
        (lambda key, x: (jax.random.split(key)[0], jax.random.normal(key) + x), jax.random.key(0)),
        (halved, 0.0),
        (lambda h, x: (jnp.sin(h[::-1] + x), h), jnp.zeros(128)),
    ],
    ids=["counter", "sum", "keys", "while", "wide"],
)
def test_what_cannot_meet_or_may_not_guess_stays_in_sequence(step, init):
    assert "pieces" not in " ".join(strategy_of(step, init, 200_000))


@pytest.mark.uninterpreted
def test_a_layer_runs_in_pieces():
    weights = [like(48, 4), like(48, 16)]
    report = po.explain(lambda x, w: po.gru(x, None, w, False), cc=90)(like(100_000, 1, 4), weights)
    assert strategies(report) == ["warp in pieces"]


@pytest.mark.uninterpreted
def test_the_host_waits_for_no_pass(any_gpu):
    function = jax.grad(lambda xs: po.scan(follower, 0.0, xs)[1].sum())
    text = lower_for_cuda(function, like(200_003))
    assert lowered_kernels(text, "triton") == 4  # Both passes, and the affine form's other two.
    assert "stablehlo.while" not in text and "stablehlo.case" not in text
