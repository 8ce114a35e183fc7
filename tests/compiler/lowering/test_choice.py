"""The choice between kernels and XLA, for whole nests of loops. Nothing here is timed or run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from perf.loops import gradients, on_host
from perf.workloads.registry import WORKLOADS
from tests.rows_support import assert_matches, check_auto, like, plans, untouched
from tests.support import lower_for_cuda, lowered_kernels, normal

pytestmark = pytest.mark.usefixtures("any_gpu")


def choices(function, *args, **options):
    report = po.explain(function, **options)(*args)
    return [(record.length, record.backend != "reference") for record in report]


def of_workload(name, grad=False):
    run, args = on_host(WORKLOADS[name].build, False)
    function = (
        functools.partial(gradients(run), po.fuse) if grad else functools.partial(run, untouched)
    )
    return po.explain(function)(*args)


def leapfrogs(x, q, draws=500):
    force = jax.grad(lambda q: jax.nn.softplus(x @ q).sum())
    return lax.scan(
        lambda q, _: (lax.fori_loop(0, 16, lambda _, q: q - force(q) / 99, q), q), q, length=draws
    )


def test_an_inner_loop_counts_with_its_body():
    assert choices(leapfrogs, like(1000, 25), like(25)) == [(500, True)]


def annealed(h):
    """Its mean makes one row of what the inner loop alone takes as many."""
    settle = lambda h: lax.fori_loop(0, 5000, lambda _, h: jnp.sin(h), h)
    return lax.scan(lambda h, _: (settle(h) - h.mean(), None), h, length=20)[0]


def test_a_nest_is_cut_where_that_is_fastest():
    assert choices(annealed, like(8)) == [(20, True)]
    assert choices(annealed, like(16384)) == [(20, True)]  # Its elements are spread as points.
    assert choices(annealed, like(10**7)) == [(5000, True), (20, False)]


def spectral(x):
    def turn(state):
        count, h = state
        return count + 1, jnp.fft.fft(
            lax.fori_loop(0, 50, lambda _, h: jnp.sin(h) + 0.1, h)
        ).real / 9

    return lax.while_loop(lambda it: it[0] < 3, turn, (0, x))[1]


def test_a_loop_that_is_refused_when_it_is_lowered_offers_its_inner_loops():
    assert choices(spectral, like(8)) == [(50, True), (None, False)]
    check_auto(lambda fuse, x: fuse(spectral)(x), normal(0, (8,)))


def test_so_does_one_that_vmap_makes_too_slow():
    def function(w, h):
        step = lambda h, _: (lax.fori_loop(0, 30, lambda _, h: jnp.sin(h), jnp.tanh(h @ w)), None)
        return lax.scan(step, h, length=50)[0]

    w = like(1024, 1024, dtype="bfloat16")
    assert choices(function, w, like(8, 1024, dtype="bfloat16")) == [(50, True)]
    mapped = jax.vmap(po.fuse(function), (None, 0))
    assert choices(mapped, w, like(4096, 8, 1024, dtype="bfloat16")) == [(30, True), (50, False)]


def test_an_outer_loop_does_not_defer_to_an_inner_one_that_gains_nothing():
    def resample(weights, _):
        places = jnp.searchsorted(jnp.cumsum(weights), jnp.linspace(0, 1, 1000))
        return jax.nn.softmax(weights[places]), None

    assert choices(lambda it: lax.scan(resample, it, length=500), like(1000)) == [(500, True)]


@pytest.mark.parametrize("order", ["inside", "around"])
def test_substeps_fuse_in_both_passes_and_either_order(order):
    def loss(h, xs):
        def step(h, x):
            substep = lambda h, _: (h + jnp.sin(h * x) * jnp.cos(h[::-1]) / 9, None)
            return (lax.scan(substep, h, length=5)[0],) * 2

        return lax.scan(step, h, xs)[1].sum()

    function = jax.grad(po.fuse(loss)) if order == "inside" else jax.grad(loss)
    assert choices(function, like(6, 64), like(12, 6, 64)) == [(12, True)] * 2


def test_substeps_beside_weights_fuse_with_gradients():
    assert [(it.length, it.strategy) for it in of_workload("quadrotor_bptt", True)] == [
        (100, "tiles")
    ] * 2


def test_a_step_that_would_lose_is_neither_fused_nor_unrolled():
    assert [record.strategy for record in of_workload("neural_ca")] == ["loop"]


def test_a_lone_block_leaves_its_keys_to_a_loop_of_their_own():
    assert of_workload("numpyro_svi")[-1].strategy == "thread + block"


@pytest.mark.parametrize(("size", "is_taken"), [(4, True), (500, False)])
def test_every_branch_of_a_cond_counts(size, is_taken):
    def function(w, xs):
        rare = lambda x: jnp.linalg.matrix_power(w * x, 4096).sum()
        return lax.map(lambda x: lax.cond(x > 3, rare, jnp.sin, x), xs)

    (record,) = po.explain(function)(like(size, size), like(10_000))
    assert (not record.reasons) == is_taken


@pytest.mark.parametrize(("cc", "is_fused"), [(90, True), (89, False)])
def test_float64_is_as_slow_as_the_card_makes_it(cc, is_fused):
    def forward(transitions, emissions):
        step = lambda it, e: (jax.nn.logsumexp(it[:, None] + transitions, 0) + e, None)
        return lax.scan(step, emissions[0], emissions)[0]

    with jax.enable_x64(True):
        args = like(64, 64, dtype="float64"), like(1000, 64, dtype="float64")
        assert choices(forward, *args, cc=cc) == [(1000, is_fused)]


def reservoirs(w, series):
    step = lambda h, x: (jnp.tanh(w @ h + x),) * 2
    return lax.map(lambda xs: lax.scan(step, jnp.zeros(len(w)), xs)[1], series)


@pytest.mark.parametrize("order", ["forward", "inside", "around"])
def test_the_steps_of_a_map_become_rows_and_keep_true_float32(kernels_win, order):
    loss = lambda *args: (reservoirs(*args) ** 2).sum()
    function = {
        "forward": lambda fuse: fuse(reservoirs),
        "inside": lambda fuse: jax.grad(fuse(loss)),
        "around": lambda fuse: fuse(jax.grad(loss)),
    }[order]
    args = normal(0, (40, 40), scale=0.15), normal(1, (9, 20, 40))
    with plans(warps=4) as launched:
        actual = jax.jit(function(po.fuse))(*args)
    assert [plan.strategy for plan in launched] == ["tiles"] * (1 + (order != "forward"))
    assert {plan.arrangement.rows for plan in launched} <= {8, 16}
    assert_matches(actual, jax.jit(function(untouched))(*args), 1e-5)


@pytest.mark.uninterpreted
def test_a_map_that_bounds_memory_still_does():
    def function(series):
        total = lambda x: jnp.sort(lax.scan(lambda h, _: (jnp.sin(h),) * 2, x, length=5000)[1], 0)[
            7
        ]
        return lax.map(total, series)

    small, large = (lower_for_cuda(po.fuse(function), like(12, size)) for size in (8, 20_000))
    assert lowered_kernels(small, "triton") == lowered_kernels(large, "triton") == 1
    assert ("stablehlo.while" in small, "stablehlo.while" in large) == (False, True)


def test_a_map_keeps_a_guard_on_its_while_loop(kernels_win):
    def halvings(n):
        odd_part = lambda n: lax.while_loop(lambda it: it % 2 == 0, lambda it: it // 2, n)
        return lax.cond(n > 0, odd_part, lambda n: n, n)

    assert jax.jit(po.fuse(lambda it: lax.map(halvings, it)))(np.int32([12, 0, 7])).tolist() == [
        3,
        0,
        7,
    ]


@pytest.mark.parametrize("reverse", [False, True])
def test_fields_that_no_step_reads_come_from_the_last_step(kernels_win, reverse):
    """With their unrelated axes, each would otherwise be a loop of its own."""

    def step(state, x):
        h = jnp.sin(state[0] + x)
        return (h, [jnp.ones(n) * (state[0] * h * x).sum() for n in range(5, 20)]), h

    def function(fuse, h, xs):
        return fuse(lax.scan)(step, (h, [jnp.zeros(n) for n in range(5, 20)]), xs, reverse=reverse)

    check_auto(function, normal(0, (3,)), normal(1, (6, 3)))
