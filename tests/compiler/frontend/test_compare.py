"""`compare`. Its times are given by a stand-in wherever a test depends on them."""

import functools
import importlib
import math
import re
from dataclasses import replace
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.lowering import once
from tests.support import launches, normal

module = importlib.import_module("pallas_ops._compiler.frontend.fuse.compare")
H, XS = normal(0, (4, 3)), normal(1, (100, 4, 3))
NAN, INF = math.nan, math.inf


def smooth(h, xs):
    last, ys = lax.scan(lambda h, x: (jnp.tanh(h + x), h), h, xs)
    return {"last": last, "ys": ys}


@pytest.fixture
def clock(monkeypatch):
    """A call takes 1 ms with a kernel, and 5 without."""
    timer = lambda compiled, _: 1000 if launches(compiled, "triton") else 5000
    monkeypatch.setattr(module, "microseconds", timer)


def test_it_runs_a_kernel_beside_plain_jax(any_gpu, clock):
    report = po.compare(smooth)(H, XS)
    assert (report.seconds, report.xla_seconds) == (1e-3, 5e-3)
    assert min(report.compile_seconds, report.xla_compile_seconds) > 0
    assert report.error < 1e-5 and [each.backend for each in report.loops] == ["triton"]
    assert str(report).endswith(str(report.loops)) and "no GPU" not in str(report)

    report = replace(report, compile_seconds=2.01, xla_compile_seconds=1.0)
    assert str(report).splitlines()[:3] == [
        "With fuse:    1.0 ms a call, after 2.0 s to compile",
        "Without fuse: 5.0 ms a call, after 1.0 s to compile",
        "fuse is 5.00 times as fast, and has paid for its compilation after 253 calls.",
    ]
    assert "after 1 call." in str(replace(report, compile_seconds=0.5))
    assert "takes 2.00 times as long here, so it never pays" in str(replace(report, seconds=1e-2))
    assert "about as long" in str(replace(report, seconds=4.9e-3))


def test_its_report_compiles_no_loop_again(any_gpu, clock):
    with mock.patch.object(once, "compile_loop", wraps=once.compile_loop) as counted:
        assert po.compare(smooth)(H, XS).loops[0].seconds
    assert counted.call_count == 1


@pytest.mark.gpu
def test_it_times_both_programs_on_a_gpu():
    report = po.compare(smooth)(normal(0, (256, 3)), normal(1, (4000, 256, 3)))
    assert [each.backend for each in report.loops] == ["triton"] and report.error < 1e-4
    assert 0 < report.seconds != report.xla_seconds > 0
    assert re.match(r"With fuse: .* a call.*\nWithout fuse: .* a call", str(report))


def test_a_function_that_fuse_leaves_alone_has_no_speed_up(any_gpu, clock):
    text = str(po.compare(jnp.sin)(H))
    assert "same program" in text and "no loops" in text and "times as" not in text


@pytest.mark.uninterpreted
@pytest.mark.quick
def test_with_no_gpu_both_are_the_same_program(no_gpu):
    report = po.compare(smooth)(H, xs=XS)
    assert report.seconds == report.xla_seconds > 0 and report.error == 0
    first, second, *_ = str(report).splitlines()
    assert "no GPU" in first and "same program" in first and second == "The results are equal."
    assert "times as" not in str(report) and report.loops[0].strategy == "thread"


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("plain", "fused", "error"),
    [
        ([3.0, 4.0], [3.0, 4.5], 0.1),
        ([3e30, 4e30], [3e30, 4.5e30], 0.1),
        ([3e-30, 4e-30], [3e-30, 4.5e-30], 0.1),
        (np.array([3, 4], jnp.bfloat16), np.array([3, 4.5], jnp.bfloat16), 0.1),
        ([3j, 4], [3j, 4 + 0.5j], 0.1),
        ([2**30], [2**30 + 1], 2.0**-30),
        (np.uint8([3, 4]), np.uint8([2, 4]), 0.2),
        ([True, False], [True, True], 1),
        ([NAN, INF, 2.0], [NAN, INF, 3.0], 0.5),
        ([NAN, -INF], [NAN, -INF], 0),
        ([1.0, 1.0], [1.0, NAN], INF),
        ([1.0, NAN], [1.0, 1.0], INF),
        ([1.0, INF], [1.0, -INF], INF),
        ([0.0, 0.0], [0.0, -0.0], 0),
        ([0.0, 0.0], [0.0, 1e-9], INF),
        ([], [], 0),
    ],
)
def test_the_error_is_that_of_the_worst_result(plain, fused, error, clock):
    values = iter([plain, fused, fused])
    report = po.compare(lambda x: {"a": x, "b": ["text", jnp.asarray(next(values))]})(H)
    assert report.error == pytest.approx(error, rel=1e-5, abs=0)
    assert ("result['b'][1]" in str(report)) == (error > 0)


@pytest.mark.uninterpreted
def test_keys_static_arguments_and_donation(clock):
    @functools.partial(jax.jit, static_argnames=("mode", "size"), donate_argnums=0)
    def draw(x, key, *, mode, size):
        return x + 1, jax.random.split(key, size) if mode == "split" else None

    x, key = jnp.ones(3), jax.random.key(0)
    assert po.compare(draw)(x, key, mode="split", size=3).error == 0
    assert not x.is_deleted()
    seeds = iter([1, 2, 2])
    assert po.compare(lambda: jax.random.key(next(seeds)))().error == 1
    assert "no arrays" in str(po.compare(lambda x: None)(x))


@pytest.mark.uninterpreted
def test_a_module_is_not_updated_but_its_update_is_timed(clock):
    nnx = pytest.importorskip("flax.nnx")

    class Filter(nnx.Module):
        def __init__(self):
            self.gain, self.calls = nnx.Param(jnp.ones(3)), nnx.Variable(jnp.zeros((), int))

        def __call__(self, xs):
            self.calls[...] += 1
            gain = self.gain[...]
            return lax.scan(lambda h, x: (jnp.tanh(gain * h + x), None), xs[0], xs)[0].sum()

    def train(model, xs):
        loss, gradients = nnx.value_and_grad(lambda model: model(xs))(model)
        model.gain[...] -= gradients.gain[...]
        return loss

    model = Filter()
    report = po.compare(train)(model, XS)
    assert [each.is_derivative for each in report.loops] == [False, True]
    po.compare(model)(XS)
    assert model.calls[...] == 0 and (model.gain[...] == 1).all()


@pytest.mark.uninterpreted
def test_an_equinox_module_and_a_ref(clock):
    def accumulate(layer, total):
        total[...] += layer(jnp.ones(3))

    layer, total = eqx.nn.MLP(3, 3, 4, 1, key=jax.random.key(0)), jax.new_ref(jnp.zeros(3))
    assert "results are equal" in str(po.compare(accumulate)(layer, total))
    assert not total[...].any()


@pytest.mark.uninterpreted
def test_it_needs_a_function_and_values():
    with pytest.raises(TypeError, match="must be a function"):
        po.compare(None)
    with pytest.raises(TypeError, match=r"needs arrays with values.*po\.explain"):
        po.compare(jnp.sin)(jax.ShapeDtypeStruct((3,), "float32"))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(po.compare(jnp.sin))(H)
