"""Each loop is compiled once, and a slow one is reported."""

import functools
import inspect
import logging
import threading

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.lowering import once, slow
from tests.support import lower_for_cuda

pytestmark = [pytest.mark.uninterpreted, pytest.mark.quick]
XS = jax.ShapeDtypeStruct((500, 64), "float32")


@pytest.fixture
def compilations(any_gpu, monkeypatch):
    """The loops that were compiled. A kernel is only a custom call named `kernel`."""
    loops, compile_loop = [], once.compile_loop

    def emit(_, kernel, operands, results):
        return jax.ffi.ffi_call("kernel", results)(*operands)

    monkeypatch.setattr(Target, "emit", emit)
    monkeypatch.setattr(once, "compile_loop", lambda *it: loops.append(it[0]) or compile_loop(*it))
    yield loops
    jax.clear_caches()


def filtered(xs, scan=lax.scan):
    return scan(lambda h, x: (jnp.sin(h) * x, h), xs[0], xs)[1]


def loss(xs):
    return jnp.sum(filtered(xs) ** 2)


def stacked(xs):
    for _ in range(5):
        xs = filtered(xs)
    return xs


def halved(xs):
    return lax.while_loop(lambda x: x > 1, lambda x: x / 2 + jnp.sin(x) / 4, xs[0, 0])


def sampled(xs):
    """Its second output is never read, so another loop is lowered than the one that is traced."""
    return lax.scan(lambda h, x: (halved((h + x)[None]) + x, (h, h * x)), xs[0], xs)[1][0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(po.fuse(filtered), 1, id="fuse"),
        pytest.param(po.fuse(filtered, backend="triton"), 1, id="named"),
        pytest.param(functools.partial(filtered, scan=po.scan), 1, id="scan"),
        pytest.param(po.fuse(halved), 1, id="while"),
        pytest.param(po.fuse(sampled), 1, id="scan of while"),
        pytest.param(po.fuse(stacked), 1, id="equal loops"),
        # In these the forward loop is also compiled as it was written, to see that it can fuse.
        pytest.param(jax.grad(po.fuse(loss)), 3, id="grad of fuse"),
        pytest.param(po.fuse(jax.grad(loss)), 3, id="fuse of grad"),
    ],
)
def test_no_loop_is_compiled_twice(compilations, function, expected):
    text = lower_for_cuda(function, XS)
    assert len(compilations) == expected
    assert "@kernel" in text and "stablehlo.while" not in text


def test_the_gradients_of_equal_loops_cost_no_more_than_two(compilations):
    """The last differs from the others in what it has to save."""

    def total(layers, xs):
        return functools.reduce(lambda xs, _: filtered(xs), range(layers), xs).sum()

    lower_for_cuda(jax.grad(po.fuse(functools.partial(total, 2))), XS)
    for_two = len(compilations)
    jax.clear_caches()
    lower_for_cuda(jax.grad(po.fuse(functools.partial(total, 6))), XS)
    assert len(compilations) == 2 * for_two


def test_loops_that_differ_in_a_constant_are_compiled_apart(compilations):
    def both(xs):
        steps = (lambda h, x, zero=zero: (jnp.sin(h) / zero + x, h) for zero in (0.0, -0.0))
        return [po.scan(step, xs[0], xs) for step in steps]

    lower_for_cuda(both, XS)
    assert len(compilations) == 2


def test_equal_loops_are_each_refused_with_their_own_line(compilations):
    first = lambda h, x: (jnp.fft.fft(h).real + x, h)
    second = lambda h, x: (jnp.fft.fft(h).real + x, h)
    for step in first, second:
        with pytest.raises(po.UnsupportedError, match=f"py:{step.__code__.co_firstlineno}\\b"):
            jax.eval_shape(lambda xs, step=step: po.scan(step, xs[0], xs, backend="triton"), XS)


@pytest.fixture
def reports(monkeypatch):
    """The warnings that are logged, and an event that each sets."""
    messages, arrived = [], threading.Event()
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage()) or arrived.set()
    monkeypatch.setattr(slow, "_reported", set())
    monkeypatch.setattr(slow.logger, "handlers", [handler])
    return messages, arrived


@pytest.mark.parametrize("stage", [(once, "compile_loop"), (Target, "emit")], ids=["plan", "emit"])
def test_a_slow_loop_is_reported_once_while_it_compiles(compilations, reports, monkeypatch, stage):
    (messages, arrived), work, timers = reports, getattr(*stage), []

    def timer(seconds, *args):
        assert 0 < seconds <= 10
        timers.append(start_timer(600, *args))
        return timers[-1]

    def slowly(*args):
        """Ten seconds pass."""
        assert timers[-1].is_alive() and not timers[-1].finished.is_set()
        timers[-1].function(*timers[-1].args)
        assert arrived.is_set()
        return work(*args)

    start_timer = threading.Timer
    monkeypatch.setattr(threading, "Timer", timer)
    monkeypatch.setattr(*stage, slowly)
    for length in 300, 400:
        lower_for_cuda(po.fuse(filtered), jax.ShapeDtypeStruct((length, 64), "float32"))
    (message,) = messages
    assert (
        f"{__file__}:{inspect.getsourcelines(filtered)[1] + 1}:" in message
        and "for 10 seconds" in message
    )
    assert all(each.finished.is_set() for each in timers)


def test_a_quick_loop_is_not_reported(compilations, reports):
    lower_for_cuda(po.fuse(filtered), XS)
    assert len(compilations) == 1 and not reports[0]
