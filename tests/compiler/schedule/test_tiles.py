"""Each kind of step with weights, on tiles, in one block and across a cluster."""

import functools
import os
import re
import subprocess
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.emit.mosaic import launch as mosaic_emitter
from pallas_ops._compiler.emit.mosaic.writer import write
from pallas_ops._compiler.emit.triton import launch as triton_emitter
from pallas_ops._compiler.kernel_ir import ptx
from pallas_ops._compiler.lowering import strategy
from pallas_ops._compiler.schedule.tiles import buffers, sync, weights
from pallas_ops._compiler.schedule.tiles.arrangement import Arrangement
from pallas_ops._runtime.device import Device
from perf.corpus import CASES
from tests import exchanges
from tests.compiler.test_corpus import full_size
from tests.rnn_support import Call
from tests.rows_support import assert_matches, by_lax, like, plans, trained, without_block_barriers
from tests.support import (
    MOSAIC,
    ON_GPU,
    launches,
    lower_for_cuda,
    lowered_kernels,
    normal,
    ptx_of,
    with_gradients,
)

T, B = 3, 9
STEPS = {}


def step_of(width, *shapes):
    """Registers `function(h, *weights) -> h`, for a state of (B, width)."""

    def register(function):
        STEPS[function.__name__] = function, width, shapes
        return function

    return register


def _norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-3)


@step_of(3, (3, 70), (70, 90), (90, 3))
def narrow_state_under_an_mlp(h, w1, w2, w3):
    return jnp.stack([h[:, 1], jnp.sin(h[:, 0]), h[:, 2]], 1) + jnp.tanh(jnp.tanh(h @ w1) @ w2) @ w3


@step_of(20, (20, 300), (300, 20))
def projection(h, up, down):
    return jax.nn.silu(h @ up) @ down


@step_of(130, (130, 130), (130, 6), (6, 130))
def low_rank_beside_full(h, w, down, up):
    return jnp.tanh(h @ w + (h @ down) @ up)


@step_of(40, (40, 72), (72, 40))
def weights_used_four_times(h, up, down):
    return functools.reduce(lambda y, _: h + jnp.tanh(y @ up) @ down / 2, range(4), h)


@step_of(72, (72, 72))
def weights_in_an_inner_loop(h, w):
    return lax.fori_loop(0, 3, lambda _, y: y + (_norm(y @ w.T) - y) / 4, h)


@step_of(72, (72, 72))
def row_numbers_in_an_inner_loop(h, w):
    return lax.fori_loop(0, 2, lambda _, y: jnp.tanh(y @ w + jnp.arange(B)[:, None] / B), h)


@step_of(72, (72, 72))
def weights_and_their_transpose(h, w):
    return jnp.tanh(h @ w) @ w.T


@step_of(75, (75, 150))
def layer_norm_of_odd_gates(h, w):
    gate, new = jnp.split(_norm(h @ w), 2, -1)
    return _norm(jax.nn.sigmoid(gate) * new)


@step_of(96, (96, 192))
def interleaved_gates(h, w):
    z = (h @ w).reshape(B, 96, 2)
    return jax.nn.sigmoid(z[..., 0]) * jnp.tanh(z[..., 1])


@step_of(120, (120, 120))
def softmax_in_groups(h, w):
    return 3 * jax.nn.softmax((h @ w).reshape(B, 10, 12)).reshape(B, 120)


@step_of(144, (144, 144))
def norm_for_each_head(h, w):
    return _norm((h @ w).reshape(B, 3, 48)).reshape(B, 144)


@step_of(96, (3, 32, 32))
def heads_that_never_meet(h, w):
    return jnp.tanh(jnp.einsum("bhd,hed->bhe", h.reshape(B, 3, 32), w)).reshape(B, 96)


@step_of(128, (4, 32, 32))
def heads_under_one_norm(h, w):
    return _norm(jax.vmap(jnp.matmul, (1, 0), 1)(h.reshape(B, 4, 32), w).reshape(B, 128))


@step_of(60, (20, 3, 20))
def odd_heads_that_are_mixed(h, w):
    return jnp.tanh(jnp.einsum("bhd,dhe->beh", h.reshape(B, 3, 20), w)).reshape(B, 60)


@step_of(120, (40, 40))
def several_vectors_for_each_row(h, w):
    z = jnp.tanh(h.reshape(B, 3, 40) @ w)
    return (z - z.mean(1, keepdims=True) / 2).reshape(B, 120)


@step_of(20, (20, 400))
def a_matrix_for_each_row(h, w):
    return jnp.einsum("bij,bj->bi", jnp.tanh(h @ w).reshape(B, 20, 20), h) / 4


def _winner(h, head):
    """With a clear margin, so that TF32 cannot tip it."""
    return (h @ head / 1000 + jnp.sin(np.arange(B)[:, None] + np.arange(head.shape[1]))).argmax(-1)


@step_of(80, (100, 80), (80, 25), (25, 20))
def embedding_of_the_argmax(h, w, head, table):
    return jnp.tanh(jnp.concatenate([table[_winner(h, head)], h], -1) @ w)


@step_of(80, (80, 80), (50, 80))
def tied_embedding(h, w, table):
    return jnp.tanh(h @ w + table[_winner(h, table.T)])


@step_of(80, (80, 80), (80, 50))
def lookup_in_the_state(h, w, head):
    return jnp.tanh(h @ w + jnp.take_along_axis(h, _winner(h, head)[:, None], 1))


@step_of(70, (70, 70), (70, 4))
def solve_and_sort_beside_weights(h, w, out):
    small = (h @ out).reshape(B, 2, 2)
    solved = jnp.linalg.solve(small @ small.mT + jnp.eye(2), h[:, :2, None])[..., 0]
    return jnp.tanh(h @ w + jnp.sort(solved + jnp.array([9, 0]))[:, :1])


def looped(name):
    function, width, shapes = STEPS[name]

    def run(scan, params, h, xs):
        return scan(lambda h, x: (function(h + x, *params),) * 2, h, xs)

    params = [
        normal(i, shape, scale=0.8 * max(shape[-2:]) ** -0.5) for i, shape in enumerate(shapes)
    ]
    return run, (params, normal(7, (B, width)), normal(8, (T, B, width), scale=0.5))


def on_tiles(run, args, backend="mosaic", **wishes):
    """Returns the results, and the plans on tiles."""
    with plans(**wishes) as launched:
        scan = functools.partial(po.scan, backend=backend)
        compiled = jax.jit(functools.partial(run, scan)).lower(*args).compile()
    assert launches(compiled, backend)
    return compiled(*args), [plan for plan in launched if "tiles" in plan.strategy]


@pytest.mark.parametrize(
    ("backend", "blocks"), [pytest.param("mosaic", 3, marks=MOSAIC.marks), ("triton", 1)]
)
@pytest.mark.parametrize("name", STEPS)
def test_values_and_gradients(name, backend, blocks, monkeypatch):
    monkeypatch.setattr(
        "pallas_ops._compiler.row_ir.build._MOST_UNROLLED", 0
    )  # so a short loop stays one
    run, args = looped(name)
    actual, launched = on_tiles(
        trained(run), args, backend, blocks=blocks, rows=8 * blocks % 16 + 8
    )
    assert len(launched) == 2
    assert_matches(actual, by_lax(trained(run), *args), 1e-2)


@pytest.mark.parametrize("backend", [MOSAIC])
@pytest.mark.parametrize(
    "name",
    ["slstm", "layernorm_lstm", "greedy_decode", "block_gru", "neural_cde"],
)
def test_the_plans_of_the_benchmark(name, backend):
    """At full size, clusters and all, but for the number of steps."""
    run, args = CASES[name](False)

    def shortened(scan, *args):
        def first_steps(step, init, xs, length=None):
            return scan(step, init, jax.tree.map(lambda x: x[:2], xs), length=2)

        return run(first_steps, *args)

    actual, launched = on_tiles(shortened, args, rows=8)
    assert launched[0].arrangement.blocks > 1
    expected = by_lax(shortened, *args)
    if name == "greedy_decode":  # TF32 may tip a near tie, and a row then goes its own way
        second, best = np.moveaxis(np.sort(expected[1])[..., -2:], -1, 0)
        is_clear = (best - second > 0.02).all(0)
        assert is_clear.mean() > 0.5
        actual, expected = jax.tree.map(lambda each: each[:, is_clear], (actual, expected))
    assert_matches(actual, expected, 5e-3)


@pytest.mark.parametrize("backend", [MOSAIC])
def test_a_norm_across_the_largest_cluster(backend):
    def run(scan, w, h, xs):
        return scan(lambda h, x: (_norm(h @ w + x),) * 2, h, xs)

    args = normal(0, (512, 512), scale=0.04), normal(1, (3, 512)), normal(2, (T, 3, 512))
    actual, launched = on_tiles(trained(run), args, blocks=16)
    assert [plan.arrangement.blocks for plan in launched] == [16, 16]
    assert_matches(actual, by_lax(trained(run), *args), 1e-2)


@pytest.mark.parametrize("backend", [MOSAIC])
@pytest.mark.parametrize("name", exchanges.KINDS)
@pytest.mark.parametrize("rows", exchanges.ROWS)
def test_each_exchange(name, rows, backend):
    exchanges.check(name, rows)


@pytest.mark.parametrize("name", exchanges.GRIDS)
def test_each_kind_of_exchange_on_a_grid(name):
    exchanges.check_grid(name)


def test_weights_are_held_once_however_often_they_are_used():
    _, (plan,) = on_tiles(*looped("weights_used_four_times"), "triton", rows=8)
    assert len(plan.step.weights) == 2


def test_a_product_of_a_lookup_is_a_lookup_of_products():
    _, (plan,) = on_tiles(*looped("embedding_of_the_argmax"), "triton", rows=8)
    assert [product.args[0].size for product in plan.step.program.products] == [80]


def test_an_infinity_stays_in_its_own_head():
    run, (params, h, xs) = looped("odd_heads_that_are_mixed")
    h[0, 0] = np.nan
    (_, actual), _ = on_tiles(run, (params, h, xs), "triton", rows=8)
    assert np.isnan(actual[0]).sum() == 20


@pytest.mark.parametrize("backend", [MOSAIC, "triton"])
@pytest.mark.parametrize("reverse", [False, True])
def test_leaky_rnn_stops_at_the_longest_row(backend, reverse):
    """Its activation has no slope at 0, which is what a skipped step saves."""
    lengths, w = np.int32([2] * 8 + [0] * 8 + [5]), normal(1, (64, 64), scale=0.05)

    def function(x, w, backend):
        activation = lambda x: jnp.sqrt(1 + x) + 0 * jnp.sqrt(abs(x))
        options = {"reverse": reverse, "lengths": lengths, "backend": backend}
        return po.leaky_rnn(x, w, w / 4, 0.1, activation, **options)

    args = normal(0, (7, 17, 64), scale=0.2), w
    with plans(rows=8) as launched:
        actual = jax.jit(functools.partial(with_gradients(function), backend=backend))(*args)
    assert [plan.step.program.active is not None for plan in launched] == [True, True]
    assert_matches(actual, with_gradients(function)(*args, backend="reference"), 5e-3)


def _nothing(*_):
    pass


def _in_the_other_order(offsets):
    return lambda self, positions: offsets(self, positions ^ 4)


@pytest.mark.skipif(ON_GPU, reason="a broken kernel could hang")
@pytest.mark.parametrize(
    ("owner", "name", "broken", "symptom"),
    [
        (ptx, "receive", _nothing, "has not been awaited"),
        (ptx, "barrier", without_block_barriers, "races"),
        (ptx, "await_copies", _nothing, "has not been awaited"),
        (ptx, "expect", _nothing, "would never end"),
        (sync.Sync, "half", lambda self, *_: self.code.constant(0), "races"),
        (buffers.Format, "offsets", _in_the_other_order(buffers.Format.offsets), "not equal"),
        (weights, "_compact", lambda table: table // 2 * 2, "not equal"),
    ],
)
def test_a_broken_kernel_fails(owner, name, broken, symptom):
    def run(scan, w, h, xs):
        return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, h, xs)

    args = normal(0, (128, 128), scale=0.1), normal(1, (2, 128)), normal(2, (4, 2, 128))
    expected = by_lax(run, *args)
    with (
        mock.patch.object(strategy, "_searched", strategy._searched.__wrapped__),  # with no cache
        mock.patch.object(owner, name, broken),
        pytest.raises(Exception, match=symptom),
    ):
        assert_matches(jax.block_until_ready(on_tiles(run, args, blocks=2)[0]), expected, 5e-3)
    assert_matches(on_tiles(run, args, blocks=2)[0], expected, 5e-3)


def _layer(cell, hidden, dtype="bfloat16"):
    call = Call(64, 64, hidden=hidden, cell=cell, dtype=dtype, state=False)
    x, _, params, *_ = jax.tree.map(lambda x: like(*x.shape, dtype=x.dtype), call.arrays())
    return lambda _, x, params: call.function()(x, None, params, None, None, "mosaic"), (x, params)


def spilled_bytes(run, args, folder, **wishes):
    """Mosaic compiles only beside a GPU, so Triton writes the same thread programs as PTX."""
    from triton.backends import nvidia

    with mock.patch.object(mosaic_emitter, "run", triton_emitter.run), plans(**wishes):
        text = ptx_of(functools.partial(run, functools.partial(po.scan, backend="mosaic")), *args)
    (folder / "kernel.ptx").write_text(re.sub(r"\.version \S+", ".version 8.7", text))
    ptxas = os.path.join(nvidia.__path__[0], "bin", "ptxas")
    command = [ptxas, "-v", "-arch=sm_90a", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return int(re.search(r"(\d+) bytes spill stores", report.stderr)[1])


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    "problem",
    [lambda: _layer("lstm", 512), lambda: _layer("gru", 256), lambda: full_size("slstm")],
)
def test_no_register_spills(problem, tmp_path):
    assert spilled_bytes(*problem(), tmp_path) == 0


@pytest.mark.uninterpreted
def test_true_float32_does_not_hold_shared_weights_between_its_products(tmp_path):
    with jax.default_matmul_precision("highest"):
        problem = _layer("lstm", 256, "float32")
        assert spilled_bytes(*problem, tmp_path, blocks=8, spread=False) < 200


@pytest.mark.uninterpreted
def test_true_float32_is_spread_before_it_crowds_a_cluster():
    run, args = _layer("lstm", 256, "float32")
    with jax.default_matmul_precision("highest"), plans() as launched:
        lower_for_cuda(functools.partial(run, None), *args)
    assert [plan.strategy for plan in launched] == ["spread tiles"]


def test_no_more_clusters_are_counted_on_than_fit():
    # These are `cudaOccupancyMaxActiveClusters` on an H100 80GB, for 1 to 16 blocks that fill it.
    measured = [132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7]
    for blocks, most in enumerate(measured, 1):
        assert 0.9 * most <= Arrangement(blocks, 4).tiles_at_once(Device(90)) <= most


def _stack(x, weights):
    return po.rnn_tanh(x, None, weights, False, len(weights) // 2, backend="mosaic")[0]


def _scans(x, weights):
    for w, v in zip(weights[::2], weights[1::2], strict=True):
        x = lax.scan(lambda h, x, w=w, v=v: (jnp.tanh(x @ w + h @ v),) * 2, x[0], x)[1]
    return x


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("layers", "copies"), [(_stack, 1), (po.fuse(_scans, backend="mosaic"), 4)]
)
def test_equal_layers_are_planned_and_written_once(layers, copies):
    """The layers of a stack also share the function that holds each kernel."""
    gradients = jax.grad(lambda *args: layers(*args).sum(), (0, 1))
    with plans() as launched, mock.patch.object(mosaic_emitter, "write", wraps=write) as written:
        text = lower_for_cuda(gradients, like(5, 24, 72), [like(72, 72)] * 8)
    assert lowered_kernels(text, "mosaic") == 2 * copies
    assert len(set(launched)) == written.call_count == 2


def test_layers_that_differ_in_a_constant_or_an_order_share_nothing():
    def run(scan, w, h, xs):
        def layer(gain, shift):
            step = lambda h, x: (jnp.tanh(jnp.roll(h @ w, shift, 1) + gain * x), None)
            return scan(step, h, xs)[0]

        return [layer(2.0, 1), layer(3.0, 1), layer(2.0, 2)]

    args = normal(0, (32, 32), scale=0.1), normal(1, (2, 32)), normal(2, (2, 2, 32), scale=0.2)
    assert_matches(on_tiles(run, args)[0], by_lax(run, *args), 5e-3)


@pytest.mark.parametrize("backend", [MOSAIC])
@pytest.mark.parametrize(
    ("batch", "blocks", "dtype"),
    [
        (1, 4, "float32"),
        (2, 5, "float32"),
        (3, 3, "float32"),
        (4, 2, "bfloat16"),
        (1, 2, "float16"),
    ],
)
def test_a_small_batch_sends_each_row_once(batch, blocks, dtype, backend):
    def run(scan, w, h, xs):
        return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, h, xs)

    width = 200 if dtype == "float32" else 256
    shapes = (width, width), (batch, width), (T + 1, batch, width)
    args = [normal(i, shape, dtype, 1 if i else 0.05) for i, shape in enumerate(shapes)]
    actual, launched = on_tiles(trained(run), args, blocks=blocks, warps=4)
    for plan in launched:
        assert any(it.op == "publish" and it.detail.is_folded for it in plan.step.values)
    assert_matches(actual, by_lax(trained(run), *args), 5e-3 if dtype == "float32" else 3e-2)
