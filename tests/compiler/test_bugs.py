"""A bug in the compiler warns once and falls back under "auto", and is no limitation."""

import functools
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.frontend.scan import call
from pallas_ops._operators.rnn import layer
from pallas_ops._runtime import failures
from tests.rows_support import assert_matches, like
from tests.support import normal

ARGS = normal(0, (20, 20), scale=0.2), normal(1, (2, 20)), normal(2, (40, 2, 20))


def loss(scan, w, h, xs):
    return scan(lambda h, x: (jnp.tanh(h @ w + x), h), h, xs)[1].sum()


def through_scan(backend):
    function = jax.grad(functools.partial(loss, functools.partial(po.scan, backend=backend)))
    return lambda w, *rest: jax.vmap(lambda w: function(w, *rest))(w[None])[0]


def through_fuse(backend):
    return po.fuse(jax.grad(functools.partial(loss, lax.scan)), backend=backend)


def through_a_layer(backend):
    def total(w, h, xs):
        return po.rnn_tanh(xs, h[None], [jnp.eye(20), w.T], False, backend=backend)[0].sum()

    return jax.grad(total)


SITES = [
    (through_scan, "_compiler.frontend.scan.call.digest"),
    (through_scan, "_compiler.frontend.scan.call.decomposed"),
    (through_scan, "_compiler.passes.carries.running_sums"),
    (through_scan, "_compiler.passes.outside.Outside.total"),
    (through_scan, "_compiler.lowering.choice.why_larger"),
    (through_scan, "_compiler.autodiff.transforms.hoist"),
    (through_scan, "_compiler.autodiff.residuals.choose"),
    (through_scan, "_compiler.autodiff.transforms._part"),
    (through_scan, "_compiler.passes.allowance.Allowance.times"),
    (through_fuse, "_compiler.passes.carries.running_sums"),
    (through_fuse, "_compiler.autodiff.residuals.choose"),
    (through_fuse, "_compiler.frontend.fuse.found._is_linear"),
    (through_a_layer, "_compiler.passes.carries.running_sums"),
]


@pytest.fixture
def plant(any_gpu, monkeypatch):
    def broken(*_, **__):
        raise KeyError("planted")

    def forget():
        jax.clear_caches()
        call.analyse.cache_clear()
        layer.analysis_of.cache_clear()

    forget()
    monkeypatch.setattr(failures, "_reported", set())
    yield lambda site: monkeypatch.setattr(f"pallas_ops.{site}", broken)
    forget()


@pytest.mark.parametrize(("route", "site"), SITES)
def test_auto_warns_once_and_gives_jaxs_result(plant, route, site):
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(route("reference"))(*ARGS)
        plant(site)
        with warnings.catch_warnings(record=True, action="always") as caught:
            actual = [jax.jit(route("auto"))(*ARGS) for _ in range(2)]
    assert_matches(actual, [expected] * 2, 1e-4)
    assert len(caught) == 1, [str(each.message) for each in caught]
    (warning,) = caught
    assert warning.category is failures.CompilerBugWarning
    assert "KeyError" in str(warning.message) and "report" in str(warning.message)


@pytest.mark.parametrize(("route", "site"), SITES)
def test_the_tests_fail_on_it(plant, route, site):
    plant(site)
    with pytest.raises(failures.CompilerBugWarning, match="planted"):
        jax.jit(route("auto")).lower(*ARGS)


@pytest.mark.parametrize("route", [through_scan, through_fuse, through_a_layer])
def test_a_named_backend_raises_it_as_a_bug(plant, route):
    plant("_compiler.passes.carries.running_sums")
    with pytest.raises(failures.CompilerBugError, match="planted"):
        jax.jit(route("triton")).lower(*ARGS)


def test_a_limitation_is_no_bug():
    with pytest.raises(po.UnsupportedError, match="fft") as caught:
        po.scan(lambda h, _: (jnp.fft.fft(h).real, h), jnp.ones(8), length=9, backend="triton")
    assert not isinstance(caught.value, failures.CompilerBugError)


def test_nor_is_an_error_in_the_callers_rule(any_gpu):
    wrong = jax.custom_jvp(jnp.sin)
    wrong.defjvp(lambda *_: {}["the caller's"])
    function = jax.grad(lambda h: po.scan(lambda h, _: (wrong(h), None), h, length=99)[0])
    with pytest.raises(KeyError, match="the caller's"):
        jax.eval_shape(function, like())
