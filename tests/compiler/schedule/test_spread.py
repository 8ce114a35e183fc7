"""Tiles whose blocks are spread over the GPU, and XLA's loop that stands behind them."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

from pallas_ops._compiler.kernel_ir import ptx
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.lowering import strategy
from pallas_ops._compiler.schedule.tiles import launch, mail, plan, search
from pallas_ops._runtime.autotuning import relative_error
from tests.operators.test_rnn_wide import check, shapes
from tests.rnn_support import Call
from tests.rows_support import assert_matches, by_lax, plans, trained, without_block_barriers
from tests.support import (
    GPU,
    ON_GPU,
    RECURRENT_KERNELS,
    lower_for_cuda,
    lowered_kernels,
    normal,
    output_of,
    run,
    with_gradients,
)

from .test_tiles import STEPS, looped, on_tiles

each_kernel = pytest.mark.parametrize("backend", RECURRENT_KERNELS)
FASTEST = "triton" if ON_GPU and GPU.cc != 90 else "mosaic"


def tanh_layer(scan, w, h, xs):
    return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, h, xs)


def arrays_of(width, dtype="float32"):
    w = normal(0, (width, width), dtype, width**-0.5)
    return w, normal(1, (2, width), dtype), normal(2, (4, 2, width), dtype)


@pytest.fixture
def kernel_alone(monkeypatch):
    """A launch that gives up returns NaN, since XLA's loop would hide a kernel that always did."""

    def marked(program, length, reverse, has_failed, operands, results):
        return [jnp.where(has_failed, jnp.nan, each).astype(each.dtype) for each in results]

    monkeypatch.setattr(launch, "redone", marked)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(plan.TilePlan, "patience", lambda *_: 0)


# Its groups are too few to fill more than one block.
@pytest.mark.parametrize("name", [name for name in STEPS if name != "softmax_in_groups"])
def test_values_and_gradients(name, kernel_alone, monkeypatch):
    monkeypatch.setattr(
        "pallas_ops._compiler.row_ir.build._MOST_UNROLLED", 0
    )  # so a short loop stays one
    (function, args), number = looped(name), list(STEPS).index(name)
    backend, rows = FASTEST if number % 2 else "triton", 16 if number % 3 else 8
    actual, launched = on_tiles(trained(function), args, backend, spread=True, blocks=3, rows=rows)
    assert [each.arrangement.is_spread for each in launched] == [True, True]
    assert_matches(actual, by_lax(trained(function), *args), 1e-2)


@each_kernel
def test_rows_that_stop_early_in_both_directions(backend, kernel_alone):
    call = Call(5, 19, hidden=100, cell="lstm", dtype="bfloat16", lengths=True, bidirectional=True)
    with plans(spread=True, blocks=7, warps=8, rows=8) as launched:
        check(with_gradients(call.function()), call.arrays(), backend, call.dtype)
    assert {each.arrangement[:4] for each in launched} == {(7, 8, 1, True)}


@pytest.mark.parametrize(
    ("call", "fewest_blocks"),
    [
        (Call(3, 1, hidden=1024, cell="lstm"), 17),
        (Call(9, 33, hidden=1536, cell="lstm", dtype="bfloat16", lengths=True), 17),
        (Call(9, 200, hidden=999, cell="gru", resets=True), 16),  # its many tiles share the GPU
        (Call(9, 7, hidden=2048, cell="rnn_tanh"), 17),
    ][: None if ON_GPU else 1],
    ids=repr,
)
def test_the_widest_layers(call, fewest_blocks, kernel_alone):
    function = with_gradients(call.function())
    with plans(spread=True) as launched:
        check(function, call.arrays(), FASTEST, call.dtype)
    assert [each.arrangement.is_spread for each in launched] == [True, True]
    assert all(each.arrangement.blocks >= fewest_blocks for each in launched)


@pytest.mark.uninterpreted
@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize(
    ("hidden", "is_spread"), [(128, False), pytest.param(1024, True, marks=pytest.mark.quick)]
)
def test_only_wide_weights_are_spread(backend, hidden, is_spread):
    call = Call(100, 32, hidden=hidden, cell="lstm", dtype="bfloat16")
    function = functools.partial(with_gradients(call.function()), backend=backend)
    with plans() as launched:
        text = lower_for_cuda(function, *shapes(call))
    assert [each.arrangement.is_spread for each in launched] == [is_spread] * 2
    assert (lowered_kernels(text, backend), "stablehlo.while" in text) == (2, is_spread)


@pytest.mark.uninterpreted
@pytest.mark.parametrize(("backend", "batch"), [("auto", 24), ("mosaic", 1000)])
def test_a_first_call_unrolls_few_steps_and_each_once(backend, batch, auto_has_kernels):
    """For the large batch, dozens of arrangements are about as good."""
    call = Call(200, batch, hidden=1000, cell="lstm", dtype="bfloat16")
    with mock.patch.object(search, "TileStep", wraps=search.TileStep) as unrolled:
        text = lower_for_cuda(functools.partial(call.function(), backend=backend), *shapes(call))
    arrangements = [each.args[1] for each in unrolled.call_args_list]
    assert lowered_kernels(text, "mosaic") == 1
    assert 0 < len(set(arrangements)) == len(arrangements) <= 14


@each_kernel
def test_a_wait_that_gives_up_is_noticed(backend, impatient, kernel_alone):
    actual, _ = on_tiles(tanh_layer, arrays_of(64), backend, spread=True)
    assert all(np.isnan(each).all() for each in actual)


@each_kernel
@pytest.mark.parametrize("reverse", [False, True])
def test_xla_then_does_the_work(backend, reverse, impatient):
    """For each member of an ensemble, forward and backward, and with steps that are skipped."""
    call = Call(4, 9, hidden=64, cell="lstm", lengths=True, resets=True)
    x, hx, params, *flags = call.arrays()

    def ensemble(x, hx, params, backend):
        layer = call.function(reverse=reverse)
        return jax.vmap(lambda params: layer(x, hx, params, *flags, backend))(params)

    params = [np.stack([each, -each]) for each in params]
    with plans(spread=True) as launched:
        check(with_gradients(ensemble), (x, hx, params), backend, call.dtype)
    assert [each.arrangement.is_spread for each in launched] == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("is_redone", [False, True])
def test_more_blocks_than_the_gpu_holds(is_redone, monkeypatch, request):
    def emit(target, kernel, *rest, emit=Target.emit):
        """With so much shared memory, a multiprocessor holds one block."""
        return emit(target, replace(kernel, shared_bytes=max(kernel.shared_bytes, 2**17)), *rest)

    monkeypatch.setattr(Target, "emit", emit)
    if not is_redone:
        request.getfixturevalue("kernel_alone")
    args = arrays_of(16 * (GPU.cores + 4), "bfloat16")
    actual, _ = on_tiles(tanh_layer, args, FASTEST, spread=True, blocks=GPU.cores + 4)
    if is_redone:
        assert_matches(actual, by_lax(tanh_layer, *args), 3e-2)
    else:
        assert np.isnan(np.float32(actual[0])).all()


def worst_of_repeats(times, backend, batch):
    """The largest errors from the first result, and of that from the reference."""
    call = Call(20, batch, hidden=1024, cell="lstm", dtype="bfloat16", lengths=True)
    arrays, function = jax.device_put(call.arrays()), with_gradients(call.function())
    with plans(spread=True):
        ours = jax.jit(functools.partial(function, backend=backend))
        first, worst = ours(*arrays), jnp.float32(0)
    for _ in range(times):
        worst = jnp.maximum(worst, relative_error(ours(*arrays), first))
    return float(worst), float(relative_error(first, run(function, *arrays, backend="reference")))


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "batch"), [(FASTEST, 32), ("triton", 75)])
def test_the_same_bits_a_thousand_times(backend, batch, kernel_alone):
    """The larger batch has tiles that must wait for others to end."""
    drift, error = worst_of_repeats(1000 if batch == 32 else 300, backend, batch)
    assert drift == 0
    assert error < 0.06


@pytest.mark.gpu
def test_two_processes_share_the_card():
    program = f"from {__name__} import *; print(*worst_of_repeats(500, '{FASTEST}', 32))"
    with ThreadPoolExecutor() as pool:
        printed = list(pool.map(lambda _: output_of(sys.executable, "-c", program), range(2)))
    assert all(float(error) < 0.06 for each in printed for error in each.split())


def _nothing(*_):
    pass


def _one_short(await_count):
    return lambda code, box, offset, count, *rest: await_count(
        code, box, offset, code.op("sub", count, by=1), *rest
    )


@pytest.mark.skipif(ON_GPU, reason="a GPU shows a race only now and then")
@pytest.mark.parametrize(
    ("owner", "name", "broken", "symptom"),
    [
        (ptx, "await_count", _nothing, "a read races with a write"),
        (ptx, "await_count", _one_short(ptx.await_count), "the wrong count"),
        (ptx, "count_in", _nothing, "the wrong count"),
        (ptx, "barrier", without_block_barriers, "races"),
        (
            mail.Mail,
            "_in_half",
            lambda self, own, _: ptx.advanced(self.code, self._box, own, 1),
            "a write races with a read",
        ),
    ],
)
def test_a_broken_kernel_fails(owner, name, broken, symptom):
    with (
        mock.patch.object(strategy, "_searched", strategy._searched.__wrapped__),  # with no cache
        mock.patch.object(owner, name, broken),
        pytest.raises(Exception, match=symptom),
    ):
        jax.block_until_ready(on_tiles(tanh_layer, arrays_of(64), spread=True)[0])


def test_true_float32_is_spread_sooner(kernel_alone):
    """It holds each weight in two parts, and Triton has no clusters."""
    args = arrays_of(384)
    with jax.default_matmul_precision("highest"):
        actual, (launched,) = on_tiles(tanh_layer, args, "triton", rows=8)
        assert_matches(actual, by_lax(tanh_layer, *args), 1e-5)
    assert launched.arrangement.is_spread


def test_true_float32_reads_weights_from_registers_shared_memory_and_the_cache():
    args = arrays_of(384)
    with jax.default_matmul_precision("highest"):
        actual, (launched,) = on_tiles(tanh_layer, args, "triton", spread=False, rows=8)
        assert_matches(actual, by_lax(tanh_layer, *args), 1e-5)
    weights = launched.step.weights[0]  # the leading parts, which are read twice
    held, shared, _ = launched.memory.residences[weights]
    assert 0 < held < held + shared < weights.fragments


@pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_of_a_mesh_redoes_its_own_rows(kind, impatient):
    args, mesh = arrays_of(64), jax.make_mesh((2,), ("data",), axis_types=(kind,))
    specs = PartitionSpec(), PartitionSpec("data"), PartitionSpec(None, "data")
    with jax.set_mesh(mesh):
        split = list(map(jax.device_put, args, specs))
        actual, launched = on_tiles(tanh_layer, split, "triton", spread=True)
    assert {each.arrangement.is_spread for each in launched} == {True}
    assert_matches(actual, by_lax(tanh_layer, *args), 5e-3)
