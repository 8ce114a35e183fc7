"""The choice between kernels and XLA sees a loop's sizes after `vmap` and sharding."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import pallas_ops as po
from pallas_ops._compiler.lowering import choice
from tests.rows_support import like, plans
from tests.scan_cells import H0, B, H, W, lstm_layer, rows, scanned, select_step
from tests.support import (
    assert_close,
    launches,
    lower_for_cuda,
    lowered_kernels,
    run,
    with_gradients,
)


@pytest.mark.uninterpreted
def test_the_choice_by_cost_sees_vmap(any_gpu):
    """Two steps on one row are not worth a kernel, but many rows wait on memory."""

    def kernels(rows):
        def one(h):
            return po.scan(lambda h, _: (jax.nn.softmax(h), None), h, length=2)[0]

        return lowered_kernels(lower_for_cuda(jax.vmap(one), like(rows, 8)), "triton")

    assert (kernels(1), kernels(2**20)) == (0, 1)


def _layer(x, w, backend="auto"):
    return po.rnn_tanh(x, None, [w, w], False, backend=backend)[0]


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("length", "batch", "mapped", "kernels"),
    [(64, 8, 1, 1), (64, 8, 4096, 0), (64, 32768, 1, 0), (4, 1, 1, 0)],
)
def test_the_choice_by_cost_sees_vmap_of_a_layer(auto_has_kernels, length, batch, mapped, kernels):
    def lowered(backend):
        mapping = jax.vmap(functools.partial(_layer, backend=backend), (0, None))
        x, w = (
            like(mapped, length, batch, 1024, dtype="bfloat16"),
            like(1024, 1024, dtype="bfloat16"),
        )
        return lowered_kernels(lower_for_cuda(mapping, x, w), "mosaic")

    assert lowered("auto") == kernels
    assert lowered("mosaic") == 1


def _slow_above(monkeypatch, rows):
    def is_faster(loop, plans, shards, *_):
        return min(each.aval.size for each in loop.carries) // H // shards > rows

    monkeypatch.setattr(choice, "xla_is_faster", is_faster)


@pytest.mark.parametrize("function", [lstm_layer, scanned(select_step)])
def test_xlas_loop_in_place_of_a_launch(auto_has_kernels, monkeypatch, function):
    def ensemble(w, h, xs, backend):
        return jax.vmap(lambda w: function(w, h, xs, backend))(w)

    _slow_above(monkeypatch, B)
    args = np.stack([W, W.T]), H0, rows(2, 12, B, H)
    lowered = jax.jit(functools.partial(with_gradients(ensemble), backend="auto")).lower(*args)
    compiled = lowered.compile()
    assert launches(compiled, "mosaic") == launches(compiled, "triton") == 0
    assert_close(compiled(*args), run(with_gradients(ensemble), *args, backend="reference"), 1e-2)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("axis", "most_rows", "kernels"), [("rows", 2, 2), ("rows", 1, 0), (None, 2, 0)]
)
def test_the_choice_by_cost_sees_sharding(
    auto_has_kernels, monkeypatch, kind, axis, most_rows, kernels
):
    _slow_above(monkeypatch, most_rows)
    function, x = with_gradients(_layer), rows(0, 12, 8, H)
    expected = run(function, x, W, backend="reference")
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (kind,))), plans(rows=8):
        x = jax.device_put(x, PartitionSpec(None, axis))
        compiled = jax.jit(function).lower(x, W).compile()
        assert launches(compiled, "mosaic") == kernels
        assert_close(compiled(x, W), expected, 5e-3)
