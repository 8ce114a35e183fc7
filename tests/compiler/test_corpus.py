"""The corpus: how each case would run at full size, and its results at a small one."""

import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import pallas_ops as po
from perf.corpus import CASES
from perf.corpus.support import Draw
from tests.rows_support import (
    LANES,
    assert_matches,
    by_lax,
    check,
    compiled,
    on_triton,
    strategies,
    trained,
)
from tests.support import launches, lower_for_cuda, lowered_kernels

MB, GB = 2**20, 2**30
THREAD, SEVERAL, ANY = {"thread"}, {"warp", "block"}, set(LANES)

# The strategies that make sense for the forward pass. Between a warp and a block, cost decides.
BY_ROWS = {
    "gae": THREAD,
    "kalman_filter": THREAD,
    "lorenz63_rk4": THREAD,
    "lfilter": THREAD,
    "garch": THREAD,
    "hodgkin_huxley": THREAD,
    "heston_paths": THREAD,
    "lru_complex": THREAD,
    "mamba_selective": {"thread", "warp"},
    "linear_attention": SEVERAL,
    "hmm_forward": SEVERAL,
    "viterbi": ANY,  # following the pointers back takes only a thread
    "ctc_forward": SEVERAL,
    "crf_forward": SEVERAL,
    "soft_alignment": {"ghost zones"},
    "deltanet": SEVERAL,
    "cartpole_policy": SEVERAL,
    "lorenz96_stencil": SEVERAL,
    "burgers_stencil": {"ghost zones"},
}
ON_TILES = [
    "stacked_lstm",
    "neural_sde_key",
    "snn_recurrent_alif",
    "cfc",
    "rl_gru_resets",
    "eqx_gru_classifier",
    "slstm",
    "layernorm_lstm",
    "lstm_projection",
    "greedy_decode",
    "mlp_dynamics",
    "softmax_memory",
    "block_gru",
    "neural_cde",
    "sampled_decode",
    "deep_kalman",
]
# Even at the small size, these have an axis that lanes can share.
WITH_LANES = [
    "linear_attention",
    "hmm_forward",
    "viterbi",
    "ctc_forward",
    "crf_forward",
    "soft_alignment",
    "deltanet",
    "cartpole_policy",
    "lorenz96_stencil",
    "burgers_stencil",
]


@functools.cache
def full_size(name):
    """Returns `run(scan, *args)` and the types of `args`, with no large array ever made."""
    zeros = {
        "normal": lambda _, *shape, scale=1: jnp.zeros(shape),
        "uniform": lambda _, low, high, *shape: jnp.zeros(shape),
    }

    def build():
        with mock.patch.multiple(Draw, **zeros):
            return CASES[name](False)

    return lambda scan, *args: build()[0](scan, *args), jax.eval_shape(lambda: build()[1])


@functools.cache
def explained(name, is_trained):
    run, args = full_size(name)
    return po.explain(functools.partial(trained(run) if is_trained else run, po.scan), cc=90)(*args)


def size(types):
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(types))


@pytest.mark.parametrize("name", BY_ROWS)
def test_runs_by_rows_at_full_size(name):
    forward, both = explained(name, False), explained(name, True)
    assert {each.backend for each in (*forward, *both)} == {"triton"}, both
    assert not any(each.reasons for each in (*forward, *both))
    assert set(strategies(forward)) <= BY_ROWS[name]
    assert strategies(forward)[0] != "thread" or "thread" in BY_ROWS[name]
    assert set(strategies(both)) <= ANY | BY_ROWS[name]
    assert len(both) >= 2
    assert all("corpus" in each.source for each in both)


@pytest.mark.parametrize("name", ON_TILES)
def test_cells_keep_the_tiles_at_full_size(name):
    for passes in 1, 2:
        report = explained(name, passes == 2)
        assert {each.backend for each in report} == {"mosaic"}, report
        assert strategies(report).count("tiles") == passes * (2 if name == "stacked_lstm" else 1)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {*BY_ROWS, *ON_TILES}))
def test_the_rest_fuse_or_say_why_not(name):
    report = explained(name, True)
    assert report
    for each in report:
        assert bool(each.reasons) == (each.backend == "reference"), report


def streams_and_residuals(run, args):
    """The bytes of xs and ys, and of what else `lax.scan` keeps for all steps of a gradient."""

    def stacked(function):
        jaxpr = jax.make_jaxpr(functools.partial(function, lax.scan))(*args)
        loops = [each for each in jaxpr.eqns if each.primitive.name == "scan"]
        return size(
            [
                outer.aval
                for eqn in loops
                for body in [eqn.params["jaxpr"]]
                for outer, inner in zip(
                    [*eqn.invars, *eqn.outvars], [*body.in_avals, *body.out_avals], strict=True
                )
                if outer.aval.ndim > inner.ndim
            ]
        )

    forward = stacked(run)
    return forward, max(stacked(trained(run)) // 2 - forward, 0)  # each is written, then read


@pytest.mark.parametrize("name", CASES)
def test_memory_at_full_size(name):
    run, args = full_size(name)
    streams, residuals = streams_and_residuals(run, args)
    for is_trained, of_lax in (False, 0), (True, residuals):
        bound = max(1.25 * of_lax + 256 * MB, min(8 * streams, of_lax + 4 * GB))
        assert max(each.bytes for each in explained(name, is_trained)) <= bound


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("mamba_selective", 4 * 1024 * 16),
        ("linear_attention", 8 * 16 * 128**2),
        ("deltanet", 4 * 8 * 64**2),
    ],
)
def test_large_states_stay_on_chip_in_inference(name, state):
    (record,) = explained(name, False)
    assert record.bytes <= 4 * state * 2


@pytest.mark.uninterpreted
@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize(
    ("name", "never"),
    [
        pytest.param("kalman_filter", None, marks=pytest.mark.quick),
        ("ctc_forward", None),
        ("mamba_selective", 512 * 4 * 1024 * 16),
        ("linear_attention", 4096 * 8 * 16 * 128 * 128),
    ],
)
def test_lowers_at_full_size(name, never):
    run, args = full_size(name)
    text = lower_for_cuda(functools.partial(run, po.scan), *args)
    assert lowered_kernels(text, "triton") == 1
    assert "stablehlo.while" not in text
    if never:
        shapes = re.findall(r"tensor<([\dx]+)xf32>", text)
        assert max(math.prod(map(int, each.split("x"))) for each in shapes) <= never // 8
    text = lower_for_cuda(functools.partial(trained(run), po.scan), *args)
    assert lowered_kernels(text, "triton") >= 2


@pytest.mark.parametrize(
    ("name", "strategy"),
    [*((name, "thread") for name in BY_ROWS), *((name, "warp") for name in WITH_LANES)],
)
def test_values_and_gradients_by_rows(name, strategy):
    run, args = CASES[name](True)
    check(trained(run), *args, strategy=strategy, kernels=2, tolerance=2e-4)


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize("name", sorted(CASES.keys() - BY_ROWS.keys()))
def test_values_and_gradients_of_cells_under_auto(name):
    run, args = CASES[name](True)
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(functools.partial(trained(run), po.scan))(*args)
    is_16_bit = name in ("lstm_projection", "dreamer_rssm")
    assert_matches(actual, by_lax(trained(run), *args), 5e-2 if is_16_bit else 2e-4)


@pytest.mark.parametrize("name", ["stacked_lstm", "neural_sde_key", "snn_recurrent_alif"])
def test_values_and_gradients_of_loops_that_split(name):
    """At this size "auto" leaves them to XLA."""
    run, args = CASES[name](True)
    program = compiled(trained(run), on_triton, *args)
    assert launches(program, "triton") >= 2
    assert_matches(program(*args), by_lax(trained(run), *args), 2e-4)
