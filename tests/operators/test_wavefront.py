"""Stacked layers that run side by side."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops._operators.rnn import layer
from tests.rnn_support import Call, numpy_rnn
from tests.rows_support import like
from tests.support import (
    MOSAIC,
    RECURRENT_KERNELS,
    assert_close,
    assert_same_types,
    lower_for_cuda,
    lowered_kernels,
    normal,
    run,
    tolerance,
    with_gradients,
)

on_mosaic = pytest.mark.parametrize("backend", [MOSAIC])


@pytest.fixture
def chunks_of_three(monkeypatch):
    monkeypatch.setattr(layer, "_overlap", lambda *_: 3)


def check(function, *arrays, backend, dtype="float32"):
    """All layers are one kernel, and their gradients another."""
    function = with_gradients(function)
    actual = run(function, *arrays, backend=backend, kernels=2)
    expected = run(function, *arrays, backend="reference")
    assert_same_types(actual, expected)
    assert_close(actual, expected, 2 * tolerance(dtype))
    return actual[0]


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@pytest.mark.parametrize(
    "call",
    [
        Call(7, 3, hidden=32, layers=3, cell="lstm", lengths=True, resets=True),
        Call(6, None, hidden=24, layers=2, cell="gru", state=False, dtype="bfloat16"),
        Call(2, 9, hidden=40, layers=4, integers=True, batch_first=True, biases=False),
    ],
    ids=repr,
)
def test_matches_layers_in_turn(chunks_of_three, backend, call):
    arrays = call.arrays()
    results = check(call.function(), *arrays, backend=backend, dtype=call.dtype)
    wide = jax.tree.map(lambda each: each.astype("float64"), arrays[:3])
    assert_close(results, numpy_rnn(call, *wide, *arrays[3:]), 2 * tolerance(call.dtype))


@on_mosaic
@pytest.mark.parametrize("rate", [0.4, 1.0])
def test_reversed_masked_and_dropped(chunks_of_three, backend, rate):
    call = Call(8, 5, hidden=24, layers=3, cell="gru", lengths=True, resets=True)
    mask, key = normal(1, (8, 5)) > -0.5, jax.random.key(2)
    options = {"reverse": True, "mask": mask, "dropout": rate, "key": key, "reset_after": False}
    with jax.default_matmul_precision("highest"):  # On a GPU, the reference would round to TF32.
        check(call.function(**options), *call.arrays(), backend=backend)


@on_mosaic
def test_an_ensemble_with_projections(chunks_of_three, backend):
    shapes = [(128, 5), (128, 16), (16, 32), (128, 16), (128, 16), (16, 32)]
    params = [normal(seed, (2, *shape), scale=0.2) for seed, shape in enumerate(shapes)]

    def ensemble(x, params, backend):
        return jax.vmap(lambda it: po.lstm(x, None, it, False, 2, backend=backend))(params)

    check(ensemble, normal(9, (4, 3, 5)), params, backend=backend)


@on_mosaic
def test_a_layer_that_waits_cannot_overflow(chunks_of_three, backend):
    """The upper one would grow by 1e15 at each step, from its bias alone."""
    one, x = np.eye(24, dtype="float32"), np.ones((2, 1, 24), "float32")
    params = [one, 0 * one, 0 * one[0], 0 * one[0], one, 1e15 * one, one[0], one[0]]
    check(
        lambda *args, backend: po.rnn_relu(args[0], None, args[1], True, 2, backend=backend),
        x,
        params,
        backend=backend,
    )


def stack_of_lstms(x, params, **options):
    return po.lstm(x, None, params, False, len(params) // 2, **options)[0]


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("length", "batch", "copies", "kernels"),
    [(2000, 4, 1, 1), (20, 4, 1, 3), (2000, 512, 1, 3), (2000, 4, 64, 3)],
)
def test_they_overlap_if_long_and_the_gpu_has_room(pretend_gpu, length, batch, copies, kernels):
    pretend_gpu(90)
    x, w = like(copies, length, batch, 256, dtype="bfloat16"), like(1024, 256, dtype="bfloat16")
    report = po.explain(jax.vmap(stack_of_lstms, (0, None)))(x, [w] * 6)
    assert [record.backend for record in report] == ["mosaic"] * kernels
    assert (report[0].length < length) == (kernels == 1)


@pytest.mark.uninterpreted
def test_clusters_of_sixteen_lower_side_by_side(pretend_gpu):
    pretend_gpu(90)
    gradients = jax.grad(lambda *args: jnp.sum(po.fuse(stack_of_lstms)(*args) ** 2), (0, 1))
    text = lower_for_cuda(gradients, like(750, 4, 512), [like(2048, 512)] * 4)
    assert lowered_kernels(text, "mosaic") == 2
    assert text.count("stablehlo.while") == 2


@pytest.mark.uninterpreted
def test_not_on_a_mesh(pretend_gpu):
    pretend_gpu(90)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        explained = po.explain(functools.partial(stack_of_lstms, backend="mosaic"))
        report = explained(like(2000, 4, 256), [like(1024, 256)] * 4)
    assert [record.length for record in report] == [2000, 2000]
