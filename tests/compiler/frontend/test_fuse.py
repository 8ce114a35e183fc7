"""`po.fuse`: which loops it reaches, which it leaves, and what it keeps."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import config
from jax.experimental import pallas as pl
from jax.sharding import AxisType, PartitionSpec

import pallas_ops as po
from pallas_ops._compat import compat_trace
from perf.corpus import CASES
from tests.compiler.test_corpus import full_size
from tests.rows_support import (
    assert_matches,
    check_fused,
    clip_gradient,
    like,
    plans,
    strategies,
    trained,
    untouched,
)
from tests.support import MOSAIC, launches, lowered_kernels, normal

H, XS = normal(0, (4, 3)), normal(1, (20, 4, 3))
on_triton = functools.partial(po.fuse, backend="triton")


def smooth(h, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h * x + 1), h * h), h, xs)[1].sum(0)


@jax.custom_vjp
def with_looping_vjp(h, xs):
    return h * 2


with_looping_vjp.defvjp(lambda h, xs: (smooth(h, xs), xs), lambda xs, g: (smooth(g, xs), None))


@jax.custom_jvp
def with_looping_jvp(h, xs):
    return h * 2


with_looping_jvp.defjvp(lambda given, changes: (given[0] * 2, smooth(*given) * changes[0]))


def in_a_while(h, xs):
    return lax.while_loop(lambda it: it[0] < 2, lambda it: (it[0] + 1, smooth(it[1], xs)), (0, h))


PLACES = {
    "plain": smooth,
    "jit": jax.jit(jax.jit(smooth)),
    "checkpoint": jax.checkpoint(smooth),
    "cond": lambda h, xs: lax.cond(h[0, 0] > 0, smooth, lambda h, xs: h, h, xs),
    "map": lambda h, xs: lax.map(functools.partial(smooth, h), jnp.stack([xs, -xs])),
    "scan": lambda h, xs: lax.scan(lambda h, _: (smooth(h, xs) / 9, h), h, length=2),
    "vmap": jax.vmap(smooth, (0, 1)),
    "fori_loop": lambda h, xs: lax.fori_loop(0, 20, lambda t, h: jnp.sin(h + xs[t]), h),
    "constants": jax.jit(lambda h, xs: jax.checkpoint(smooth)(h + H, xs * XS)),
}


@pytest.mark.parametrize("place", [pytest.param("jit", marks=pytest.mark.quick), *PLACES][:-1])
def test_it_reaches_a_loop_and_its_gradient_in_either_order(place):
    f, passes = PLACES[place], 2 + (place == "checkpoint")
    check_fused(trained(lambda fuse, *args: fuse(f)(*args)), H, XS, kernels=passes)
    gradient = functools.partial(trained(lambda _, *args: f(*args)), None)
    check_fused(lambda fuse, *args: fuse(gradient)(*args), H, XS, kernels=passes)


@pytest.mark.parametrize(
    "f",
    [
        in_a_while,
        PLACES["constants"],
        jax.custom_batching.sequential_vmap(smooth),
        lambda h, xs: lax.custom_linear_solve(lambda v: v, h, lambda _, b: smooth(b, xs)),
    ],
)
def test_it_reaches_other_places(f):
    check_fused(lambda fuse, *args: fuse(f)(*args), H, XS, kernels=1)


@pytest.mark.quick
@pytest.mark.parametrize("wrap", [untouched, jax.jit])
@pytest.mark.parametrize(("f", "kernels"), [(with_looping_vjp, 2), (with_looping_jvp, 1)])
def test_it_reaches_the_loops_of_custom_rules(f, kernels, wrap):
    check_fused(trained(lambda fuse, *args: fuse(wrap(f))(*args)), H, XS, kernels=kernels)


def test_a_rule_may_capture_a_value_of_the_function():
    def f(h, xs):
        scale = lax.stop_gradient(xs.mean())
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
        return scaled(lax.scan(lambda h, x: (clip_gradient(h * x), None), h, xs)[0])

    check_fused(trained(lambda fuse, *args: fuse(f)(*args)), H, XS, kernels=2)


def test_vmap_and_second_derivatives_around_it():
    def function(fuse, h, xs):
        return jax.vmap(jax.hessian(lambda h, xs: fuse(smooth)(h, xs).sum()), (0, 1))(h, xs)

    check_fused(function, H, XS, kernels=2, tolerance=1e-4)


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
        program = jax.jit(on_triton(gradient)).lower(*args).compile()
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
        results = on_triton(f)(H, "extra", steps=7, options={"marker": marker})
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
            np.testing.assert_allclose(on_triton(f)(H), f(H), atol=1e-5)
            assert len(launched) == compilations


def test_an_eager_gradient_sees_a_changed_rule():
    def gradient(scale):
        scaled = jax.custom_vjp(lambda x: x)
        scaled.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
        loss = on_triton(lambda h: lax.scan(lambda h, _: (scaled(h), None), h, length=2)[0])
        return jax.grad(loss)(1.0)

    assert [gradient(2), gradient(3)] == [4, 9]


def test_a_function_that_was_compiled_without_it():
    f = jax.jit(lambda h: smooth(h, XS))
    expected = f(H)
    with plans() as launched:
        np.testing.assert_allclose(on_triton(f)(H), expected, atol=1e-5)
    assert len(launched) == 1
    assert launches(f.lower(H).compile(), "triton") == 0


def test_it_still_donates():
    h = jnp.asarray(H)
    with plans() as launched:
        on_triton(jax.jit(lambda h: smooth(h, XS), donate_argnums=0))(h)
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
        lowered = jax.jit(on_triton(f)).trace(H, XS).lower(lowering_platforms=("cuda",))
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
        on_triton(f)(H)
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


def test_the_reference_is_respected():
    def f(h, xs):
        first = po.scan(lambda h, x: (h * x, None), h, xs, backend="reference")[0]
        second = po.rnn_tanh(xs, None, [jnp.eye(3)] * 2, False, backend="reference")[0]
        return smooth(first, second)

    check_fused(trained(lambda fuse, *args: fuse(jax.jit(f))(*args)), H, XS, kernels=2)
    program = jax.jit(on_triton(po.fuse(smooth, backend="reference"))).lower(H, XS).compile()
    assert launches(program, "triton") == 0


@pytest.mark.parametrize(("backend", "kernels"), [("reference", 0), ("triton", 1)])
def test_a_loop_around_po_scan_leaves_it_its_choice(backend, kernels):
    def f(h, xs):
        def inner(x):
            return po.scan(lambda h, _: (jnp.sin(h + x), None), h, length=3, backend=backend)[0]

        return lax.map(inner, xs)

    check_fused(lambda fuse, *args: fuse(f)(*args), H, XS, kernels=kernels)


@pytest.mark.uninterpreted
def test_with_no_gpu_it_only_calls_the_function(pretend_gpu, monkeypatch):
    pretend_gpu(None)
    monkeypatch.setattr(compat_trace.Relay, "call", None)
    assert str(jax.make_jaxpr(po.fuse(smooth))(H, XS)) == str(jax.make_jaxpr(smooth)(H, XS))


def transformer(layers, x):
    def layer(x, w):
        scores = jax.nn.softmax(jnp.einsum("bsd,btd->bst", x @ w[0], x @ w[1]))
        return x + jax.nn.gelu(scores @ x @ w[2]) @ w[3], None

    return lax.scan(layer, x, layers)[0].sum()


def with_a_callback(h, xs):
    return lax.scan(lambda h, x: (jax.debug.print("{}", x) or h + x, None), h, xs)[0]


def with_a_collective(h, xs):
    def f(h):
        return lax.scan(lambda h, x: (h + lax.psum(h, "i") * x, None), h, xs)[0]

    mesh = jax.make_mesh((1,), ("i",), (AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=PartitionSpec("i"), out_specs=PartitionSpec("i"))(h)


def with_a_token(h, xs):
    def step(h, x):
        return lax.optimization_barrier((h + x, lax.create_token()))[0], None

    return lax.scan(step, h, xs)[0]


def in_a_pallas_kernel(h, xs):
    def body(h, xs, out):
        out[...] = smooth(h[...], xs[...])

    return pl.pallas_call(body, like(*h.shape), interpret=True)(h, xs)


def accumulated(w, batches):
    def step(total, x):
        return total + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), None

    return lax.scan(step, 0 * w, batches)[0]


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("f", "args"),
    [
        (transformer, (like(24, 4, 256, 256), like(8, 128, 256))),
        (jax.grad(transformer), (like(24, 4, 256, 256), like(8, 128, 256))),
        (accumulated, (like(1024, 1024), like(8, 512, 1024))),
        (with_a_callback, (H, XS)),
        (with_a_collective, (H, XS)),
        (in_a_pallas_kernel, (H, XS)),
        (with_a_token, (H, XS)),
        (lambda h, xs: jnp.polyval(xs[:5], h), (H, XS)),
        (lambda h, xs: smooth(h, xs[:0]), (H, XS)),
    ],
)
def test_what_cannot_gain_is_the_same_program(any_gpu, f, args):
    def lowered(fuse):
        text = jax.jit(lambda *args: fuse(f)(*args)).lower(*args).as_text()
        return re.sub(r"index = \d+|backend_config = \S+", "", text)  # each callback has a number

    assert lowered(po.fuse) == lowered(untouched)


@pytest.mark.parametrize(("unroll", "expected"), [(1, 8), (2, 2)])
def test_a_small_loop_that_is_left_is_unrolled(any_gpu, unroll, expected):
    def f(h, xs):
        return lax.scan(lambda h, x: (jnp.fft.fft(h + x).real, h), h, xs, unroll=unroll)

    (scan,) = jax.make_jaxpr(po.fuse(f))(H, XS).eqns
    assert scan.params["unroll"] == expected


@pytest.mark.uninterpreted
@pytest.mark.parametrize("shapes", [("b, 3", "20, b, 3"), ("4, 3", "t, 4, 3")])
def test_symbolic_shapes_are_left_to_xla(any_gpu, shapes):
    types = jax.export.symbolic_args_specs((H, XS), shapes)
    exported = jax.export.export(jax.jit(po.fuse(smooth)))(*types)
    np.testing.assert_allclose(exported.call(H, XS), smooth(H, XS), atol=1e-5)


def test_a_long_function_is_traced_once(any_gpu, monkeypatch):
    def f(h, xs):
        for _ in range(50):
            h = jax.jit(lambda h: jax.nn.relu(h) + 1)(h)
        return smooth(h, xs)

    monkeypatch.setattr(compat_trace, "retraced", None)
    assert "pallas_ops_loop" in str(jax.make_jaxpr(po.fuse(f))(H, XS))


def learning(w, batches):
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h), xs[0], xs)[1].var()

    return lax.scan(lambda w, xs: (w - jax.grad(loss)(w, xs), None), w, batches)[0]


def layered(ws, xs):
    def layer(xs, w):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1], None

    return lax.scan(layer, xs, ws)[0]


def evolving(w, noise):
    def score(w):
        return lax.fori_loop(0, 200, lambda _, y: jnp.sin(y * w), w)

    return lax.scan(lambda w, z: (w + (z * score(w + z)).mean(), None), w, noise)[0]


@pytest.mark.parametrize(
    ("f", "args", "inner"),
    [
        (learning, (like(3, 3), like(1000, 100, 4, 3)), 2),
        (learning, (like(128, 128), like(9, 100, 32, 128)), 2),
        (layered, (like(4, 3, 3), like(120, 4, 3)), 1),
        (evolving, (like(), like(50, 16384)), 1),
    ],
)
def test_it_leaves_the_outer_loop_alone(f, args, inner):
    *loops, outer = po.explain(on_triton(f), cc=90)(*args)
    assert [each.backend for each in loops] == ["triton"] * inner
    assert (outer.backend, outer.strategy, outer.length) == (
        "reference",
        "loop",
        len(args[1 - (f is layered)]),
    )


@pytest.mark.parametrize(("length", "kernels"), [(6, 1), (70, 2)])
def test_training_inside_a_scan(length, kernels):
    args = normal(2, (3, 3), scale=0.3), normal(3, (2, length, 4, 3))
    check_fused(lambda fuse, *args: fuse(learning)(*args), *args, kernels=kernels, tolerance=1e-4)


def test_substeps_fuse_with_their_loop():
    def f(h, xs):
        def step(h, x):
            return lax.scan(lambda h, x: (jnp.sin(h + x), None), h, jnp.stack([x, -x, x]))[0], h

        return lax.scan(step, h, xs)

    assert [each.length for each in po.explain(f)(H, XS)] == [20]
    check_fused(trained(lambda fuse, *args: fuse(f)(*args)), H, XS, kernels=2)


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


def _orders(run):
    """`grad(fuse(f))`, and `fuse(grad(f))`."""
    gradient = functools.partial(trained(run), lax.scan)
    around = trained(lambda fuse, *args: fuse(functools.partial(run, lax.scan))(*args))
    return around, lambda fuse, *args: fuse(gradient)(*args)


@pytest.mark.parametrize(
    "name", ["kalman_filter", "viterbi", "mamba_selective", "stacked_lstm", "lstm_projection"]
)
def test_jaxs_own_gradients_of_the_corpus(name):
    run, args = CASES[name](True)
    program = jax.jit(functools.partial(_orders(run)[1], on_triton)).lower(*args).compile()
    assert launches(program, "triton") >= 2
    expected = jax.jit(functools.partial(_orders(run)[1], untouched))(*args)
    assert_matches(program(*args), expected, 5e-2 if name == "lstm_projection" else 1e-2)


@pytest.mark.parametrize("name", ["lorenz63_rk4", "crf_forward", "deltanet", "rl_gru_resets"])
def test_jaxs_own_residuals_are_shrunk(name):
    run, args = full_size(name)
    around, inside = (po.explain(functools.partial(f, po.fuse), cc=90)(*args) for f in _orders(run))
    assert strategies(inside) == strategies(around)
