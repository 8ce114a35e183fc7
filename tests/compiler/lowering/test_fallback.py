"""Loops that have kernels, but that "auto" leaves to XLA."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType

import pallas_ops as po
from pallas_ops._compiler.lowering import choice
from pallas_ops._compiler.passes import chunks
from tests.rnn_support import GATES, Call
from tests.support import assert_close, launches, normal, run, tolerance, with_gradients

T, B, H = 11, 24, 16


@pytest.fixture(autouse=True)
def xla_is_faster(any_gpu, monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(choice, "xla_is_faster", lambda *_: True)
    yield
    jax.clear_caches()


def on_xla(function, *args, steps=T):
    """Proves that no step multiplies over the batch, and that a GEMM over that many steps does."""
    lowered = jax.jit(functools.partial(function, backend="auto")).lower(*args)
    products = re.findall(
        r"dot_general.*contracting_dims = \[(.*?)\].*: \((.*?),", lowered.as_text()
    )
    summed = [
        [int(shape.removeprefix("tensor<").split("x")[int(axis)]) for axis in axes.split(",")]
        for axes, shape in products
    ]
    assert any(sizes[0] == steps and len(sizes) > 1 for sizes in summed)
    assert [B] not in summed
    compiled = lowered.compile()
    assert launches(compiled, "mosaic") == launches(compiled, "triton") == 0
    return compiled(*args)


def cell(p, h, xs, backend, reverse=False):
    """Its first weights are used twice, and scaled."""

    def step(h, x):
        hidden = jnp.tanh(h @ (p["w"] * p["gain"]) + x)
        h = jnp.tanh(hidden @ p["w"] - jnp.einsum("oi,bi->bo", p["v"], h))
        return h, h * p["gain"]

    return po.scan(step, h, xs, reverse=reverse, backend=backend)


def cell_arrays():
    p = {"w": normal(0, (2 * H, 2 * H), scale=0.1), "v": normal(1, (2 * H, 2 * H), scale=0.1)}
    return p | {"gain": normal(2, (2 * H,))}, normal(3, (B, 2 * H)), normal(4, (T, B, 2 * H))


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layers_weights_get_their_gradient_from_one_gemm(name, dtype):
    call = Call(T, B, hidden=2 * H, cell=name, dtype=dtype, lengths=True, integers=True)
    function, arrays = with_gradients(call.function()), call.arrays()
    expected = run(function, *arrays, backend="reference")
    assert_close(on_xla(function, *arrays), expected, 2 * tolerance(dtype))


@pytest.mark.parametrize("reverse", [False, True])
def test_so_do_those_of_a_users_cell(reverse):
    function = with_gradients(functools.partial(cell, reverse=reverse))
    expected = run(function, *cell_arrays(), backend="reference")
    assert_close(on_xla(function, *cell_arrays()), expected, tolerance("float32"))


@pytest.mark.parametrize("reverse", [False, True])
def test_the_gemms_operands_are_stacked_a_chunk_at_a_time(monkeypatch, reverse):
    monkeypatch.setattr(chunks, "chunk_length", lambda length, *_: min(length, 4))
    function = with_gradients(functools.partial(cell, reverse=reverse))
    expected = run(function, *cell_arrays(), backend="reference")
    assert_close(on_xla(function, *cell_arrays(), steps=4), expected, tolerance("float32"))


def test_an_ensemble():
    def ensemble(p, h, xs, backend):
        p = jax.tree.map(lambda each: jnp.stack([each, -each / 2]), p)
        return jax.vmap(lambda p: cell(p, h, xs, backend))(p)

    expected = run(with_gradients(ensemble), *cell_arrays(), backend="reference")
    assert_close(on_xla(with_gradients(ensemble), *cell_arrays()), expected, tolerance("float32"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_a_sharded_batch(kind):
    is_manual = kind == AxisType.Manual
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (AxisType.Auto if is_manual else kind,))
    specs = jax.P(), jax.P("data"), jax.P(None, "data")

    def gradients(p, h, xs, backend):
        function = functools.partial(cell, backend=backend)
        if is_manual:
            function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[1:])
        return jax.grad(lambda p: lax.square(function(p, h, xs)[1]).sum())(p)

    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        arrays = jax.device_put(cell_arrays(), tuple(jax.NamedSharding(mesh, it) for it in specs))
        expected = run(gradients, *arrays, backend="reference")
        assert_close(on_xla(gradients, *arrays), expected, tolerance("float32"))
