"""Calls of `po.fuse`: its arguments and errors, and what it keeps of the function that it wraps."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import config
from jax.sharding import AxisType, PartitionSpec

import pallas_ops as po
from pallas_ops._compat import compat_trace
from tests.rows_support import check_fused, fuse_on_triton, plans, smooth
from tests.support import MOSAIC, launches, lowered_kernels, normal

H, XS = normal(0, (4, 3)), normal(1, (20, 4, 3))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_it_keeps_sharding(kind):
    rows, steps = PartitionSpec("rows"), PartitionSpec(None, "rows")
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto if kind == "Auto" else AxisType.Explicit,))
    f = smooth
    if kind == "Manual":
        f = jax.shard_map(f, in_specs=(rows, steps), out_specs=rows)
    expected = jax.grad(lambda *args: smooth(*args).sum())(H, XS)
    with jax.set_mesh(mesh):
        args = jax.device_put((H, XS), (rows, steps))
        gradient = jax.grad(lambda *args: jax.jit(f)(*args).sum())
        program = jax.jit(fuse_on_triton(gradient)).lower(*args).compile()
        actual = program(*args)
    assert launches(program, "triton") == 2
    assert not re.search("all-gather|all-reduce|all-to-all", program.as_text())
    assert actual.sharding.spec[0] == "rows"
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_arguments_and_results_that_are_not_arrays_pass_through():
    marker = object()

    def f(h, name, *, steps, options):
        assert type(steps) is int and options["marker"] is marker
        return {"y": smooth(h, XS[:steps]), name: marker}

    with plans() as launched:
        results = fuse_on_triton(f)(H, "extra", steps=7, options={"marker": marker})
    assert results["extra"] is marker and len(launched) == 1
    np.testing.assert_allclose(results["y"], smooth(H, XS[:7]), atol=1e-5)


def test_a_weak_type_stays_weak():
    def f(xs):
        return lax.scan(lambda t, _: (t * 0.5 + 1, t), 0.0, xs)[0] * jnp.ones(2, "bfloat16")

    assert check_fused(lambda fuse, xs: fuse(f)(xs), XS, kernels=1).dtype == jnp.bfloat16


def test_an_eager_call_compiles_once_and_sees_a_changed_closure():
    settings = {"decay": 0.5, "shift": jnp.zeros(3)}

    def f(h):
        def step(h, x):
            return jax.nn.relu(h * settings["decay"] + x + settings["shift"]), None

        return lax.scan(step, h, XS)[0]

    with plans() as launched:
        for change, compilations in ({}, 1), ({"shift": jnp.ones(3)}, 1), ({"decay": 0.25}, 2):
            settings |= change
            np.testing.assert_allclose(fuse_on_triton(f)(H), f(H), atol=1e-5)
            assert len(launched) == compilations


def test_a_function_that_was_compiled_without_it():
    f = jax.jit(lambda h: smooth(h, XS))
    expected = f(H)
    with plans() as launched:
        np.testing.assert_allclose(fuse_on_triton(f)(H), expected, atol=1e-5)
    assert len(launched) == 1
    assert launches(f.lower(H).compile(), "triton") == 0


def test_it_still_donates():
    h = jnp.asarray(H)
    with plans() as launched:
        fuse_on_triton(jax.jit(lambda h: smooth(h, XS), donate_argnums=0))(h)
    assert h.is_deleted() and len(launched) == 1


def test_effects_happen_once_and_in_order(any_gpu):
    traces, digits = [], jax.new_ref(jnp.zeros((), int))

    def noisy(h, x):
        digits[...] = 10 * digits[...] + x
        return smooth(h, XS), None

    def f(h):
        traces.append(h)
        return lax.scan(noisy, h, jnp.arange(1, 4))[0]

    with plans() as launched:
        jax.jit(po.fuse(f))(H)
    assert (len(launched), len(traces), digits[...]) == (1, 1, 123)


@pytest.mark.uninterpreted
def test_it_keeps_named_scopes_and_source_lines():
    def step(h, x):
        with jax.named_scope("drive"):
            x = jnp.fft.fft(x).real
        return jnp.tanh(h + x), None

    f = jax.jit(jax.named_scope("encoder")(lambda h, xs: lax.scan(step, h, xs)))
    with config.traceback_in_locations_limit(10):
        lowered = jax.jit(fuse_on_triton(f)).trace(H, XS).lower(lowering_platforms=("cuda",))
    text = lowered.as_text(debug_info=True)
    assert lowered_kernels(text, "triton") == 1
    assert "encoder" in text and "drive" in text
    assert f'test_fuse.py":{step.__code__.co_firstlineno + 2}:' in text


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda h: {}["missing"], KeyError),
        (lambda h: lax.scan(lambda h, _: (h[0], None), h, length=2), TypeError),
        (jax.jit(lambda h: 1 if h.sum() > 0 else 2), jax.errors.TracerBoolConversionError),
    ],
)
def test_errors_surface_as_they_do_without_it(f, error):
    with pytest.raises(error) as plain:
        f(H)
    with pytest.raises(error) as fused:
        fuse_on_triton(f)(H)
    assert str(fused.value) == str(plain.value)
    assert jax.jit(jnp.sin)(1.0) > 0


def test_bad_arguments():
    with pytest.raises(TypeError, match="f must be a function"):
        po.fuse(H)
    with pytest.raises(ValueError, match="backend must be one of"):
        po.fuse(smooth, backend="cuda")
    with pytest.raises(po.UnsupportedError, match="no such kernel"):
        po.fuse(smooth, backend="cudnn")


def spectral(h, xs):
    return lax.scan(lambda h, x: (jnp.fft.fft(h + x).real, h), h, xs)[0]


@pytest.mark.parametrize("backend", [MOSAIC, "triton"])
@pytest.mark.source_lines
def test_a_named_backend_raises_for_an_innermost_loop_alone(backend):
    with pytest.raises(po.UnsupportedError, match=r"fuse: .*fft at .*test_fuse"):
        jax.eval_shape(po.fuse(jax.jit(spectral), backend=backend), H, XS)

    def outer(h, xs):
        return lax.fori_loop(0, 2, lambda _, h: jnp.fft.fft(smooth(h, xs)).real / 99, h)

    check_fused(lambda fuse, *args: fuse(outer)(*args), H, XS, kernels=1, backend=backend)


@pytest.mark.uninterpreted
def test_with_no_gpu_it_only_calls_the_function(pretend_gpu, monkeypatch):
    pretend_gpu(None)
    monkeypatch.setattr(compat_trace.Relay, "call", None)
    assert str(jax.make_jaxpr(po.fuse(smooth))(H, XS)) == str(jax.make_jaxpr(smooth)(H, XS))


def test_a_long_function_is_traced_once(any_gpu, monkeypatch):
    def f(h, xs):
        for _ in range(50):
            h = jax.jit(lambda h: jax.nn.relu(h) + 1)(h)
        return smooth(h, xs)

    monkeypatch.setattr(compat_trace, "retraced", None)
    assert "pallas_ops_loop" in str(jax.make_jaxpr(po.fuse(f))(H, XS))


@pytest.mark.source_lines
def test_explain_names_each_loop_once():
    def f(h, xs):
        return (
            smooth(spectral(h, xs), xs) + po.scan(lambda h, x: (jnp.fft.fft(h).real, h), h, xs)[0]
        )

    for function in f, po.fuse(f), jax.jit(f):
        report = po.explain(function)(H, XS)
        assert [each.backend for each in report] == ["reference", "triton", "reference"]
        assert f"test_fuse.py:{spectral.__code__.co_firstlineno + 1}:" in report[0].source
