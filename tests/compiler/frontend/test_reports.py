"""A step that prints or reports: the same calls, with the same values, in the same order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import pallas_ops as po
from pallas_ops._compiler.frontend.scan import reports
from pallas_ops._compiler.lowering import kernel
from tests.rows_support import assert_matches, compiled, like, plans, untouched
from tests.support import ON_GPU, normal

pytestmark = pytest.mark.usefixtures("kernels_win")
H0, XS = normal(0, (3, 4)), normal(1, (11, 3, 4))
CALLS = []


def note(*values, label="note"):
    jax.debug.callback(lambda *it: CALLS.append((label, *map(np.array, it))), *values, ordered=True)


def with_result(t, h):
    return lax.cond(t % 4 == 1, lambda: (note(t), h / 2)[1], lambda: h)


def twice(t, h):
    for k in 2, 3:
        lax.cond(t % k == 0, functools.partial(note, t, label=k), lambda: None)


REPORTS = {
    "every step": lambda t, h: note(t, h.sum()),
    "a constant": lambda t, h: note(7),
    "some steps": lambda t, h: lax.cond(t % 4 == 0, lambda: note(h.mean()), lambda: None),
    "no step": lambda t, h: lax.cond(t < 0, lambda: note(h), lambda: None),
    "by the state": lambda t, h: lax.cond(h.sum() > 0, lambda: None, lambda: note(t)),
    "two in order": twice,
    "a switch": lambda t, h: lax.switch(t % 3, [lambda: note(t), lambda: None, lambda: note(h)]),
    "in a jit": jax.jit(lambda t, h: note(t, XS[0])),
    "with a result": with_result,
    "io_callback": lambda t, h: io_callback(
        lambda t: CALLS.append(("io", np.array(t))), None, t, ordered=True
    ),
}


def reporting(report, reverse=False):
    def step(h, now):
        changed = report(now[0], h)
        return (jnp.sin((h if changed is None else changed) / 2 + now[1]),) * 2

    return lambda h, xs: lax.scan(step, h, (jnp.arange(len(xs)), xs), reverse=reverse)


def check(function, kernels=1):
    def observed(fuse):
        with plans() as launched:
            program = compiled(function, fuse, H0, XS)
        CALLS.clear()
        results = jax.block_until_ready(program(H0, XS))
        jax.effects_barrier()
        return results, list(CALLS), len(launched)

    (actual, calls, launched), (expected, wanted, _) = map(observed, (po.fuse, untouched))
    assert launched == kernels
    assert_matches(actual, expected)
    assert [each[0] for each in calls] == [each[0] for each in wanted]
    assert_matches([each[1:] for each in calls], [each[1:] for each in wanted], 1e-4)
    return calls


@pytest.mark.parametrize("name", REPORTS)
def test_the_calls_are_jaxs(name):
    calls = check(lambda fuse, *args: fuse(reporting(REPORTS[name]))(*args))
    assert bool(calls) == (name != "no step")


def test_the_replay_visits_only_the_steps_that_report(monkeypatch):
    visited = []

    def watched(flags):
        jax.debug.callback(lambda it: visited.extend(np.flatnonzero(it)), flags)
        return flags

    monkeypatch.setattr(reports, "_unless_mapped", watched)
    check(lambda fuse, *args: fuse(reporting(REPORTS["some steps"]))(*args))
    assert visited == [0, 4, 8]


@pytest.mark.parametrize("reverse", [False, True])
def test_in_chunks_and_in_reverse(monkeypatch, reverse):
    monkeypatch.setattr(reports, "_CHUNK_BYTES", 200)
    check(lambda fuse, *args: fuse(reporting(REPORTS["some steps"], reverse))(*args), kernels=2)


@pytest.mark.parametrize("name", ["every step", "some steps"])
@pytest.mark.parametrize("order", ["inside", "around", "checkpointed"])
def test_with_gradients(name, order):
    def loss(*args):
        return (reporting(REPORTS[name])(*args)[1] ** 2).sum()

    def function(fuse, *args):
        inner = jax.checkpoint(fuse(loss)) if order == "checkpointed" else fuse(loss)
        return (fuse(jax.grad(loss)) if order == "around" else jax.grad(inner))(*args)

    check(function, kernels=2 + (order == "checkpointed"))


@pytest.mark.parametrize("name", ["some steps", "by the state"])
def test_under_vmap(name):
    check(lambda fuse, *args: jax.vmap(fuse(reporting(REPORTS[name])), (0, 1))(*args))


def test_a_print(capfd):
    function = reporting(lambda t, h: jax.debug.print("step {t}", t=t, ordered=True))
    check(lambda fuse, *args: fuse(function)(*args))
    assert capfd.readouterr().out.splitlines() == [f"step {t}" for t in range(11)] * 2


@pytest.mark.skipif(ON_GPU, reason="it watches the interpreter")
def test_reports_come_while_the_loop_runs(monkeypatch):
    def launch(*args, original=kernel.launch):
        results = original(*args)
        jax.debug.callback(lambda _: CALLS.append(("kernel",)), results[0])
        return results

    launch.clear_cache = kernel.launch.clear_cache
    monkeypatch.setattr(reports, "_CHUNK_SECONDS", 4e-6)
    monkeypatch.setattr(kernel, "launch", launch)
    CALLS.clear()
    jax.block_until_ready(jax.jit(po.fuse(reporting(REPORTS["every step"])))(H0, XS[:8]))
    jax.effects_barrier()
    labels = [each[0] for each in CALLS]
    assert "kernel" in labels[labels.index("note") :]


def test_the_operands_of_a_long_loops_reports_are_held_a_chunk_at_a_time():
    def function(h):
        step = lambda t, h: (lax.cond(t % 999 == 0, lambda: note(h), lambda: None), jnp.sin(h))[1]
        return lax.fori_loop(0, 100_000, step, h)

    program = jax.jit(po.fuse(function)).lower(like(16384)).compile()
    assert po.explain(function)(like(16384))[0].backend == "triton"
    assert program.memory_analysis().temp_size_in_bytes < 300e6
