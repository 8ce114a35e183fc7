import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from tests.scan_cells import CELLS, B, H, I, T, rows, spike, weights
from tests.support import (
    ON_GPU,
    RECURRENT_KERNELS,
    assert_close,
    assert_equal,
    assert_same_types,
    lower_for_cuda,
    lowered_kernels,
    run,
    with_gradients,
)

each_kernel = pytest.mark.parametrize("backend", RECURRENT_KERNELS)
each_quick_kernel = pytest.mark.parametrize("backend", RECURRENT_KERNELS if ON_GPU else ["triton"])


def scanned(step, length=T, reverse=False):
    def function(params, init, xs, backend):
        return po.scan(functools.partial(step, params), init, xs, length, reverse, backend=backend)

    return function


def check(function, *args, backend, tolerance=5e-3):
    actual = run(with_gradients(function), *args, backend=backend, kernels=2)
    expected = run(with_gradients(function), *args, backend="reference")
    assert_same_types(actual, expected)
    assert_close(actual, expected, tolerance)


@each_kernel
@pytest.mark.parametrize("name", CELLS)
def test_cell_fuses_and_matches_lax_scan(backend, name):
    step, *args = CELLS[name]()
    function = scanned(step, reverse=len(name) % 2)
    check(function, *args, backend=backend, tolerance=2e-2 if "bfloat16" in name else 5e-3)


@pytest.mark.uninterpreted
@each_kernel
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.quick] * ("masks" in name)) for name in list(CELLS)[:4]],
)
def test_cell_lowers(backend, name):
    step, *args = CELLS[name]()
    text = lower_for_cuda(functools.partial(with_gradients(scanned(step)), backend=backend), *args)
    assert lowered_kernels(text, backend) == 2


@pytest.mark.parametrize("name", ["lstm_on_a_concatenation", "custom_vjp_that_is_not_linear"])
def test_under_vmap_and_second_derivatives(name):
    step, params, init, xs = CELLS[name]()

    def loss(params, xs, backend):
        return sum(
            (each**2).sum() for each in jax.tree.leaves(scanned(step)(params, init, xs, backend))
        )

    def function(params, xs, backend):
        mapped = jax.vmap(functools.partial(loss, backend=backend), (None, 0))
        gradient = jax.grad(lambda params: mapped(params, jnp.stack([xs, -xs])).sum())
        return jax.jvp(gradient, [params], [params]) if "lstm" in name else gradient(params)

    actual = run(function, params, xs, backend="triton")
    assert_close(actual, run(function, params, xs, backend="reference"), 1e-2)


FUNCTIONS = [
    *(
        getattr(jax.nn, name)
        for name in ["celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_tanh"]
    ),
    *(
        getattr(jax.nn, name)
        for name in ["leaky_relu", "log_sigmoid", "mish", "relu", "relu6", "selu"]
    ),
    *(getattr(jax.nn, name) for name in ["sigmoid", "silu", "soft_sign", "softplus", "squareplus"]),
    *(
        getattr(jnp, name)
        for name in ["arctan", "ceil", "cos", "cosh", "exp", "exp2", "expm1", "floor", "round"]
    ),
    *(jnp.sign, jnp.sin, jnp.sinh, jnp.square, jnp.tanh, lax.erf, lax.round),
    lambda x: jax.nn.gelu(x, approximate=False),
    lambda x: jnp.log1p(abs(x)) + jnp.sqrt(1 + x**2) + lax.rsqrt(2 + x**4) + (3 + abs(x)) ** -2,
    lambda x: (1 + abs(x)) ** 1.5 + 2.0**x + x ** jnp.float32(3),
    lambda x: jnp.where(jnp.isfinite(x) & ((x > 1) ^ (x <= 2)) | (x == 0), x, jnp.clip(x, -1, 1)),
    lambda x: x * (x.astype(jnp.int32) // 2 % 3 - ~x.astype(jnp.int32)),
]


@each_kernel
@pytest.mark.parametrize("part", range(3))
def test_functions_are_accurate_in_float32(backend, part):
    def step(_, carry, x):
        return -carry, [function(x * carry) for function in FUNCTIONS[part::3]]

    sizes = np.concatenate([np.geomspace(1e-6, 12, 250), [0.125, 0.25, 0.5, 1.5, 2.5, 3.5]])
    xs = np.float32([sizes, sizes]).reshape(2, 8, 32)
    function = with_gradients(scanned(step, 2))
    (_, actual), gradients = run(function, (), jnp.ones((8, 32)), xs, backend=backend, kernels=2)
    (_, expected), wanted = run(function, (), jnp.ones((8, 32)), xs, backend="reference")
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6 * np.minimum(xs, 3).max())
        np.testing.assert_allclose(got[:, 0], want[:, 0], rtol=1e-5)
    np.testing.assert_allclose(gradients[1], wanted[1], rtol=1e-4, atol=1e-4)


@pytest.mark.quick
@pytest.mark.uninterpreted
@each_kernel
def test_every_function_lowers(backend):
    def step(_, carry, x):
        return sum(function(x * carry) for function in FUNCTIONS), None

    function = functools.partial(scanned(step), backend=backend)
    assert lowered_kernels(lower_for_cuda(function, (), rows(0), rows(1, T, B, H)), backend) == 1


@pytest.mark.parametrize("backend", [*RECURRENT_KERNELS, "reference"])
def test_surrogate_gradient(backend):
    def step(v, x):
        v = 0.5 * v + x
        return v - spike(v), spike(v)

    def spikes(x, backend):
        fired, pull = jax.vjp(lambda x: po.scan(step, 0.0, x, backend=backend)[1], x)
        return fired, *pull(jnp.ones(3))

    fired, gradient = run(spikes, np.float32([0.5, 0.75, 0.5]), backend=backend, kernels=2)
    assert_equal(fired, [0, 1, 0])
    np.testing.assert_allclose(gradient, [0.7222, 1, 0.4444], atol=1e-4)


@each_quick_kernel
@pytest.mark.parametrize("kind", ["LSTMCell", "OptimizedLSTMCell", "GRUCell"])
def test_flax_cells(backend, kind):
    from flax import nnx  # here, since this file's quick tests run without Flax

    cell = getattr(nnx, kind)(I, H, rngs=nnx.Rngs(0))
    definition, params, rest = nnx.split(cell, nnx.Param, ...)

    def function(params, init, xs, backend):
        return po.scan(nnx.merge(definition, params, rest, copy=True), init, xs, backend=backend)

    init = rows(0) if kind == "GRUCell" else (rows(0), rows(1))
    check(function, params, init, rows(2, T, B, I), backend=backend)


@each_quick_kernel
@pytest.mark.parametrize("kind", [eqx.nn.LSTMCell, eqx.nn.GRUCell])
def test_equinox_cells_under_vmap(backend, kind):
    def function(cell, init, xs, backend):
        def one_row(init, xs):
            return po.scan(lambda state, x: (cell(x, state),) * 2, init, xs, backend=backend)

        return jax.vmap(one_row)(init, xs)

    init = rows(0) if kind is eqx.nn.GRUCell else (rows(0), rows(1))
    check(function, kind(I, H, key=jax.random.key(0)), init, rows(2, B, T, I), backend=backend)


UNFUSABLE = {
    "sort": lambda h, x: jnp.sort(jnp.tile(h + x, 16_384 // H + 1))[:, :H],
    "fft": lambda h, x: jnp.fft.fft(h).real / H + x,
    "svd": lambda h, x: h / jnp.linalg.norm(h, 2) + x,
    "pure_callback": lambda h, x: jax.pure_callback(np.sin, h, jax.lax.stop_gradient(h)) + h + x,
}


@pytest.mark.uninterpreted
@pytest.mark.parametrize("primitive", UNFUSABLE)
def test_other_steps_run_as_lax_scan_and_say_why(primitive, pretend_gpu, log):
    pretend_gpu(90)
    function = with_gradients(scanned(lambda _, h, x: (UNFUSABLE[primitive](h, x), h)))
    args, place = ((), rows(0, 6, H), rows(1, T, 6, H)), rf"{primitive} at .*test_scan\.py:\d+"
    assert_close(function(*args, backend="auto"), function(*args, backend="reference"), 1e-5)
    assert any(re.match(f"scan: using reference: .*{place}", each) for each in log())
    with pytest.raises(po.UnsupportedError, match=place):
        function(*args, backend="triton")


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(
    "arguments",
    [
        (lambda c, x: (c[:1], x), rows(0), rows(1, T)),
        (lambda c, x: (c.astype(jnp.bfloat16), x), rows(0), rows(1, T)),
        (lambda c, x: c, rows(0), rows(1, T)),
        (lambda c, x: (c, x), 0.0, (rows(0, 2), rows(1, 3))),
        (lambda c, x: (c, x), 0.0, rows(0, 2), 3),
        (lambda c, x: (c, x), 0.0),
        (lambda c, x: (c, x), 0.0, 1.0),
        (lambda c, x: (c, x), 0.0, rows(0, 2), None, False, -1),
        (None, 0.0, rows(0, 2)),
    ],
)
def test_errors_are_those_of_lax_scan(backend, arguments, log):
    with pytest.raises((TypeError, ValueError)) as expected:
        lax.scan(*arguments)
    with pytest.raises(expected.type) as actual:
        po.scan(*arguments, backend=backend)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty(shape):
    results = po.scan(
        lambda c, x: (c + x, c), jnp.ones(shape[1]), jnp.ones(shape), backend="triton"
    )
    assert_equal(results[0], np.ones(shape[1]))
    assert results[1].shape == shape


def test_eager_calls_compile_once():
    def step(h, x):
        return jnp.tanh(h @ w + x), h

    w, args, compilations = jnp.asarray(weights(0, H, H)), (rows(1), rows(2, T, B, H)), []

    def both():
        po.scan(step, *args, backend="triton")
        po.leaky_rnn(args[1], w, w, 0.5, backend="triton")

    def listen(event, *_, **__):
        compilations.append("backend_compile" in event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    both()
    first = sum(compilations)
    both()
    jax.monitoring.unregister_event_duration_listener(listen)
    assert sum(compilations) == first > 0
