"""Loops that the tiles could get wrong in silence, or crash on."""

import functools
import itertools
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, PartitionSpec

import pallas_ops as po
from pallas_ops._compiler.frontend.scan.call import ScanCall, analyse
from pallas_ops._compiler.lowering import choice, primitive
from tests.rows_support import clip_gradient, like, plans, with_rule
from tests.scan_cells import CELLS, B, H, T, rows, weights
from tests.support import (
    MOSAIC,
    RECURRENT_KERNELS,
    assert_close,
    assert_equal,
    launches,
    lower_for_cuda,
    lowered_kernels,
    run,
    with_gradients,
)

each_kernel = pytest.mark.parametrize("backend", RECURRENT_KERNELS)
W, H0, XS = weights(0, H, H), rows(1), rows(2, T, B, H)


def check(function, *args, backend, kernels=2, tolerance=5e-3):
    with plans(rows=8) as launched:
        actual = run(function, *args, backend=backend, kernels=kernels)
    assert "tiles" in [plan.strategy for plan in launched]
    assert_close(actual, run(function, *args, backend="reference"), tolerance)
    return actual


def scanned(step):
    return lambda p, init, xs, backend: po.scan(
        functools.partial(step, p), init, xs, backend=backend
    )


def trace(step, init, x):
    return analyse(ScanCall.of("scan", step, init, x[None], 1)[0])


@pytest.fixture
def auto_has_kernels(any_gpu):
    if not po.scan.is_backend_supported("mosaic"):
        pytest.skip("needs Hopper")


@each_kernel
@pytest.mark.parametrize("unused", ["output", "carry"])
def test_a_result_that_the_loss_does_not_use_has_no_cotangent(backend, unused):
    def step(w, carry, x):
        h = jax.nn.relu(carry[0] @ w + x) * (x > 0)
        return (h, jnp.log(h) if unused == "carry" else carry[1]), (h, jnp.log(h))

    def gradients(w, xs, backend):
        def loss(w, xs):
            return scanned(step)(w, (H0, H0), xs, backend)[1][0].sum()

        return jax.grad(lambda *args: jax.vmap(loss, (None, 0))(*args).sum(), (0, 1))(w, xs)

    check(gradients, W, np.stack([XS, -XS]), backend=backend)


@each_kernel
def test_a_loss_on_one_last_carry(backend):
    def step(w, carry, x):
        low = jnp.tanh(carry[0] @ w[0] + x)
        return (low, jnp.sqrt(abs(carry[1] @ w[1]) * (low > 0))), low

    def gradients(w, init, backend):
        return jax.grad(lambda *args: scanned(step)(*args, XS, backend)[0][0].sum(), (0, 1))(
            w, init
        )

    check(gradients, (W, W.T), (H0, H0), backend=backend)


@each_kernel
@pytest.mark.parametrize("call", [lambda f: f, jax.jit, lambda f: lambda b: lax.map(f, b)])
def test_a_custom_vjp_on_a_fixed_value_acts_at_every_step(backend, call):
    def step(b, h, x):
        return h + x + h @ (0 * W) + call(clip_gradient)(b), None

    def gradient(b, backend):
        return jax.grad(lambda b: scanned(step)(b, H0, XS, backend)[0].sum())(b)

    actual = run(gradient, np.zeros(H, "float32"), backend=backend)
    np.testing.assert_allclose(actual, 0.1 * T, rtol=1e-6)


def through_weights(rule):
    return scanned(lambda w, h, x: (jnp.tanh(h @ rule(w) + x), h))


@each_kernel
def test_a_linear_rule_on_weights_keeps_its_kernels(backend):
    masked = with_rule(lambda w, g: jnp.where(w > 0, 2 * g, 0))
    check(with_gradients(through_weights(masked)), W, H0, XS, backend=backend)


@each_kernel
@pytest.mark.parametrize(
    "function",
    [
        through_weights(clip_gradient),
        through_weights(with_rule(lambda w, g: g + w)),
        scanned(lambda w, h, x: (with_rule(lambda _, g: g / abs(g).max(1)[:, None])(h @ w) + x, h)),
    ],
)
def test_a_rule_that_is_not_linear_acts_at_every_step(backend, function):
    """Clipping leaves the rounding of large terms beside small sums."""
    check(with_gradients(function), W, H0, XS, backend=backend, tolerance=1e-2)


@pytest.mark.uninterpreted
def test_a_backward_step_that_does_not_fit(auto_has_kernels):
    spectral = with_rule(lambda _, g: jnp.fft.fft(g).real)
    function = scanned(lambda w, h, x: (spectral(h @ w) + x, h))
    args = W, H0, like(64, B, H)
    lower = lambda f, backend: lower_for_cuda(functools.partial(f, backend=backend), *args)
    assert lowered_kernels(lower(function, "mosaic"), "mosaic") == 1
    text = lower(with_gradients(function), "auto")
    assert lowered_kernels(text, "mosaic") + lowered_kernels(text, "triton") == 1
    with pytest.raises(po.UnsupportedError, match="fft at"):
        lower(with_gradients(function), "mosaic")


@each_kernel
def test_inference_traces_no_rule(backend):
    squash = jax.custom_jvp(lambda x: jnp.tanh(x))
    squash.defjvp(lambda *_: pytest.fail("the rule was traced"))
    check(scanned(lambda w, h, x: (squash(h @ w + x), h)), W, H0, XS, backend=backend, kernels=1)


def test_a_rule_that_captures_a_tracer(auto_has_kernels):
    def gradient(w, slope, backend):
        squash = jax.custom_jvp(lambda x: jnp.tanh(x))
        squash.defjvp(lambda x, dx: (jnp.tanh(x[0]), slope * dx[0]))
        function = scanned(lambda w, h, x: (squash(h @ w + x), h))
        return jax.grad(lambda w: function(w, H0, XS, backend)[1].sum())(w)

    compiled = jax.jit(gradient, static_argnums=2)
    for backend in "auto", "mosaic":
        assert_close(compiled(W, 0.5, backend), compiled(W, 0.5, "reference"), 5e-3)


@each_kernel
def test_a_custom_function_that_captures_a_tracer(backend):
    def gradient(w, gain, backend):
        squash = jax.custom_jvp(lambda x: gain * jnp.tanh(x))
        squash.defjvp(lambda x, dx: (jnp.tanh(x[0]), dx[0]))
        function = scanned(lambda w, h, x: (squash(h @ w + x), h))
        return jax.grad(lambda w: function(w, H0, XS, backend)[1].sum())(w)

    check(gradient, W, np.float32(1), backend=backend)


@pytest.mark.uninterpreted
@each_kernel
def test_a_gradient_leaks_no_tracer(backend):
    function = functools.partial(with_gradients(through_weights(lambda w: w)), backend=backend)
    with jax.checking_leaks():
        assert lowered_kernels(lower_for_cuda(function, W, H0, XS), backend) == 2


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda x: lax.rng_uniform(0.0, 1.0, x.shape), "rng_uniform at .* other numbers"),
        (
            lambda x: lax.map(lambda x: lax.rng_uniform(x, x + 1, ()), x[:, 0])[:, None],
            "other numbers",
        ),
        (
            lambda x: lax.rng_bit_generator(x[0, :4].astype("uint32"), x.shape)[1] * 1.0,
            "other numbers",
        ),
    ],
)
@pytest.mark.source_lines
def test_what_cannot_run_for_all_steps_at_once_is_refused(extra, reason):
    with pytest.raises(po.UnsupportedError, match=reason):
        po.scan(lambda h, x: (h @ W + extra(x), h), H0, XS, backend="mosaic")


def _pair_along_features(w, carry, x):
    h, a, b = carry
    pair = jnp.broadcast_to(jnp.stack([a, b], -1)[:, None], (B, H, 2))
    return (jnp.tanh(jnp.einsum("bhk,hkj->bj", pair, w) + h + x), b, a / 2), h


def _long_chain(w, h, x):
    for _ in range(300):
        x = x * 0.999 + 0.001
    return jnp.tanh(h @ w + x), h


def _algorithm(w, h, x):
    exact = lax.DotAlgorithm(jnp.float32, jnp.float32, jnp.float32)
    return jnp.tanh(jnp.dot(h, w, precision=exact) + x), h


def _select(w, h, x):
    z = h @ w + x
    return jnp.select([x > 1, x > 0, h > 9], [jnp.tanh(z), z / 2, -z], 0.25), h


def _switch(w, h, x):
    def row(z, x):
        return lax.switch((x[0] > 0) + (x[1] > 0).astype(int), [jnp.tanh, jnp.sin, jnp.cos], z)

    return jax.vmap(row)(h @ w, x), h


def _tile(w, h, x):
    a, b = jnp.split(jnp.tanh(h @ w + jnp.tile(h, (1, 2))), 2, -1)
    return a * b + x, h


def _cond(w, h, x):
    z = h @ w
    return lax.cond(
        x[0, 0] > 0, jnp.tanh, lambda z: jnp.tanh(z) * jnp.sqrt(-x[0, 0] + 0 * z), z
    ) + x, h


STEPS = {
    "long chain": (_long_chain, W, H0),
    "select": (_select, W, H0),
    "switch": (_switch, W, H0),
    "tile": (_tile, weights(3, H, 2 * H), H0),
    "cond": (_cond, W, H0),
}


@each_kernel
@pytest.mark.parametrize("name", STEPS)
def test_step_fuses(backend, name):
    step, params, init = STEPS[name]
    check(with_gradients(scanned(step)), params, init, XS, backend=backend)


@each_kernel
def test_a_pair_along_the_features(backend):
    """The pair is a loop of its own, and its product a GEMM between the two."""
    function = with_gradients(scanned(_pair_along_features))
    args = weights(3, H, 2, H), (H0, rows(4, B), rows(5, B)), XS
    actual = run(function, *args, backend=backend)
    assert_close(actual, run(function, *args, backend="reference"), 5e-3)


@each_kernel
def test_a_dot_algorithm_is_a_precision(backend):
    actual = run(with_gradients(scanned(_algorithm)), W, H0, XS, backend=backend, kernels=2)
    with jax.default_matmul_precision("highest"):  # XLA has no such algorithm on a CPU
        expected = run(with_gradients(through_weights(lambda w: w)), W, H0, XS, backend="reference")
    assert_close(actual, expected, 1e-5)


def _leaky_readout(p, carry, x):
    h = jnp.tanh(carry[0] @ p[0] + x)
    out = p[2] * carry[1] + h @ p[1]
    return (h, out), (jax.nn.softmax(out), h)


@each_kernel
@pytest.mark.parametrize("width", [7, 20])
def test_a_readout_does_not_narrow_the_tiles(backend, width):
    params, init = (W, weights(3, H, width), rows(4, width) / 2), (H0, rows(5, B, width))
    with plans(rows=8):
        (record,) = po.explain(scanned(_leaky_readout), cc=90)(params, init, XS, backend)
    assert record.strategy.startswith("tiles + ")
    check(with_gradients(scanned(_leaky_readout)), params, init, XS, backend=backend, kernels=4)


@each_kernel
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_stacked_carry_with_the_batch_on_an_explicit_mesh(backend):
    def step(w, h, x):
        h = jnp.tanh(h @ w + x)
        return h, h

    function, init, xs = with_gradients(scanned(step)), rows(0, 2, 8, H), rows(1, T, 8, H)
    expected = run(function, W, init, xs, backend="reference")
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (AxisType.Explicit,))):
        init, xs = jax.device_put((init, xs), PartitionSpec(None, "rows"))
        assert_close(run(function, W, init, xs, backend=backend, kernels=2), expected, 5e-3)


class _Sloped:
    """With state in an array, in a number, and in its derivative."""

    def __init__(self):
        self.slope, self.gain, self.surrogate = jnp.full(H, 0.1), 1.0, 1.0

    def __call__(self, x):
        scaled = with_rule(lambda _, g: g * self.surrogate)(x)
        return self.gain * jnp.where(x > 0, scaled, self.slope[None] * scaled)


@pytest.mark.parametrize("backend", [*RECURRENT_KERNELS, "reference"])
def test_eager_leaky_rnn_sees_its_activation_change(backend):
    def call(activation, backend=backend):
        return lambda x: po.leaky_rnn(x, W, W, 0.5, activation, backend=backend)[0]

    def fresh(x):
        return activation(x)

    activation = _Sloped()
    call(activation)(XS)
    for name, value in ("slope", jnp.full(H, 0.7)), ("gain", 0.5):
        setattr(activation, name, value)
        assert_close(call(activation)(XS), call(lambda x: fresh(x), "reference")(XS), 5e-3)
    for activation.surrogate in 1.0, 0.25:
        actual = with_gradients(call(activation))(XS)
    assert_close(actual, with_gradients(call(lambda x: fresh(x), "reference"))(XS), 5e-3)


def test_a_new_array_in_an_activation_compiles_nothing():
    activation, events = _Sloped(), []

    def listen(event, *_, **__):
        events.append("backend_compile" in event)

    po.leaky_rnn(XS, W, W, 0.5, activation, backend="triton")
    activation.slope = jnp.full(H, 0.3)
    jax.monitoring.register_event_duration_secs_listener(listen)
    po.leaky_rnn(XS, W, W, 0.5, activation, backend="triton")
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not any(events)


_SIZES = [0, 1e-30, 1e-6, 0.1, 0.125, 0.25, 0.49999997, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 7, 9, 15]
_SIZES += [16, 30, 49, 80, 89, 100, 2**23 - 0.5, 2**23 + 1, 2**31, 1e30, np.inf]
SPECIAL = np.float32([*_SIZES, *(-np.float32(_SIZES)), np.nan])
EXACT = {
    "ceil": lax.ceil,
    "floor": lax.floor,
    "is_finite": lambda x: lax.is_finite(x) * 1.0,
    "round": lax.round,
    "round to even": jnp.round,
    "sign": lax.sign,
    "square": lax.square,
    "clamp": lambda x: lax.clamp(-1.0, x, 2.0),
}
CLOSE = {
    **{
        name: getattr(lax, name)
        for name in ["atan", "cosh", "erf", "erfc", "exp2", "expm1", "log1p", "logistic", "sinh"]
    },
    "tanh": lax.tanh,
    "integer_pow": lambda x: x**3,
    "inverse": lambda x: x**-1,
    "inverse square": lambda x: x**-2,
}


def in_a_kernel(function, backend, *arrays):
    """`function` of the carries, which feeds a carry so that it cannot leave the loop."""
    size = len(arrays[0])
    arrays = [np.resize(each, (-(-size // H), H)) for each in arrays]

    def apply(arrays, backend):
        def step(carry, _):
            h, given, _ = carry
            results, never = function(*given), h == 7
            h = functools.reduce(
                lambda h, y: jnp.where(never, y, h), jax.tree.leaves(results), h @ W
            )
            return (h, [jnp.where(never, h, each) for each in given], results), None

        init = jnp.ones_like(arrays[0]), arrays, jax.tree.map(jnp.zeros_like, function(*arrays))
        return po.scan(step, init, length=1, backend=backend)[0][2]

    with plans(rows=8) as launched:
        results = run(apply, arrays, backend=backend, kernels=1), jax.jit(function)(*arrays)
    assert [plan.strategy for plan in launched] == ["tiles"]
    return jax.tree.map(lambda x: np.asarray(x).ravel()[:size], results)


def assert_like_xla(actual, expected, rtol, name=""):
    # Results that float32 holds only as subnormals may be 0.
    np.testing.assert_allclose(actual, expected, rtol, 3e-38 * bool(rtol), err_msg=name)
    assert_equal(*(np.signbit(each) & ~np.isnan(each) for each in (actual, expected)))


@each_kernel
def test_functions_at_special_values_and_in_their_tails(backend):
    def every(x):
        return {name: function(x) for name, function in (EXACT | CLOSE).items()}

    actual, expected = in_a_kernel(every, backend, SPECIAL)
    for name in actual:
        assert_like_xla(actual[name], expected[name], 0 if name in EXACT else 1e-5, name)


@each_kernel
def test_powers(backend):
    x, y = np.float32(list(itertools.product(SPECIAL, repeat=2))).T
    actual, expected = in_a_kernel(lax.pow, backend, x, y)
    assert_like_xla(actual, expected, 1e-5)
    for base, power in (7, 3), (3, 15), (2, 100), (4, -30), (49, 0.5), (16, 1.5), (-3, 7):
        assert actual[(x == base) & (y == power)] == float(base) ** power


@each_kernel
def test_checkify_sees_inside_a_kernel(backend):
    function = scanned(lambda w, h, x: (jnp.log(1 + x * x.clip(0) + h @ w / 99), h))

    def errors(h, backend):
        plain = functools.partial(function, backend=backend)
        checked = checkify.checkify(with_gradients(plain), checkify.nan_checks)
        return checked(W, h, XS), checkify.checkify(plain, checkify.nan_checks)(W, h, XS)

    for (error, _), (wrong, _) in zip(
        *(run(errors, h, backend=backend) for h in (H0, 1e4 * H0)), strict=True
    ):
        assert error.get() is None
        assert "nan generated by primitive: log" in wrong.get()


def _lstm(w, h, xs, backend):
    params = [jnp.tile(w, (4, 1)), jnp.tile(w.T, (4, 1))]
    lengths = np.arange(B) + T - 2
    return po.lstm(xs, (h[None],) * 2, params, False, lengths=lengths, backend=backend)


@pytest.mark.parametrize("function", [_lstm, scanned(_select)])
def test_a_forward_pass_that_falls_back_saves_true_residuals(auto_has_kernels, function, log):
    def forward(*args):
        return jax.vjp(functools.partial(function, backend="auto"), *args)

    args = W, H0, rows(2, 12, B, H)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            primitive, "choice", mock.Mock(wraps=choice, why_slower=lambda *_: "this test says so")
        )
        results, pull = jax.jit(forward)(*args)
    assert any("this test says so" in each for each in log())
    backward = jax.jit(lambda pull, results: pull(results)).lower(pull, results).compile()
    assert max(launches(backward, each) for each in ("mosaic", "triton")) == 1
    expected, pull_expected = jax.vjp(functools.partial(function, backend="reference"), *args)
    assert_close(backward(pull, results), pull_expected(expected), 1e-2)


def _layer(x, w, backend="auto"):
    return po.rnn_tanh(x, None, [w, w], False, backend=backend)[0]


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("length", "batch", "mapped", "kernels"),
    [(64, 8, 1, 1), (64, 8, 4096, 0), (64, 32768, 1, 0), (4, 1, 1, 0)],
)
def test_the_choice_by_cost_sees_vmap(auto_has_kernels, length, batch, mapped, kernels):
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


@pytest.mark.parametrize("function", [_lstm, scanned(_select)])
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


@pytest.mark.uninterpreted
@pytest.mark.parametrize("backend", [MOSAIC, "triton"])
def test_a_refusal_names_the_callers_shapes(backend):
    def step(w, h, x):
        return jnp.concatenate(jnp.split(jnp.tanh(h @ w), 4, -1)[::-1], -1), None

    with pytest.raises(po.UnsupportedError, match=r"dot_general at .*\[8,4096\].*\[4096,4096\]"):
        function = functools.partial(scanned(step), backend=backend)
        jax.eval_shape(function, like(4096, 4096), like(8, 4096), XS)


@pytest.mark.source_lines
def test_a_large_step_is_refused_quickly():
    def step(h, x):
        for _ in range(300):
            h = jax.nn.softplus(h) + x
        return jnp.sort(h), None

    start = time.process_time()
    with pytest.raises(po.UnsupportedError, match="sort at"):
        po.scan(step, H0, XS, backend="mosaic")
    assert time.process_time() - start < 10


def test_digests_are_a_stored_format():
    step, params, init, xs = CELLS["lstm_on_a_concatenation"]()
    traced = trace(functools.partial(step, params), init, xs[0])
    assert traced.digest == "80e94b03d7d20a4d"
    assert len(trace(lambda h, x: (jax.debug.print("") or h + x, h), H0, XS[0]).digest) == 16
