"""Generated programs against `lax.scan`: after every pass, in the evaluator, and as kernels."""

import contextlib
import functools
import os
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import partial_eval as pe

import pallas_ops as po
from pallas_ops._compiler.frontend.scan import repeats
from pallas_ops._compiler.kernel_ir import branches
from pallas_ops._compiler.loop_ir import loop
from pallas_ops._compiler.lowering import kernel, once, pipeline, strategy
from pallas_ops._compiler.passes.strips import mining
from pallas_ops._compiler.row_ir import build
from pallas_ops._compiler.row_ir.evaluate import evaluate
from pallas_ops._runtime import device
from tests.accuracy import assert_accurate, run_in_float64
from tests.random_steps import REPORTS, random_step
from tests.rows_support import check, on_triton, plans, trained
from tests.support import ON_GPU, RECURRENT_KERNELS, launches, normal

# A soak run starts elsewhere and goes further: RANDOM_STEPS_FROM=5000 RANDOM_KERNELS=200.
FIRST = int(os.environ.get("RANDOM_STEPS_FROM", 0))
KERNELS = int(os.environ.get("RANDOM_KERNELS", 7))  # for each size of team
pytestmark = pytest.mark.quick  # so that all of it also runs on the newest JAX
TARGET = kernel.target_for("triton", device.target())
PASSES = pipeline.passes(TARGET)


@contextlib.contextmanager
def skipped_if_too_large():
    """A soak run meets a few programs that rightly get no kernel. Each of CI's must get one."""
    try:
        yield
    except po.UnsupportedError as error:
        causes = "for each row|too many to keep on chip|its weights change|too much work"
        if FIRST and re.search(causes, str(error)):
            pytest.skip(str(error))
        raise


def by_evaluator(inner, values):
    rows = strategy.rows_of(inner, TARGET)
    launch = functools.partial(evaluate, rows.program, inner.length, inner.reverse)
    return rows.run(lambda _, *arrays: launch(*arrays), values)


def watched(rewrite, number, changing):
    """Adds the pass's number to `changing` if it hands on another loop than it was given."""

    def outline(each):
        return list(each.ops), each.carries, *map(set, (each.xs, each.ys, each.sums))

    def watching(given, values, run):
        def handed_on(inner, values):
            changing.update([number] * (outline(inner) != outline(given)))
            return run(inner, values)

        return rewrite(given, values, handed_on)

    return watching


def compiled_by(run, planned):
    """Stands in for the compiler, with `run` in place of the passes and kernels."""

    def compile_loop(given, *_, **__):
        def function(*operands):
            values = dict(zip(given.inputs, operands, strict=True))
            return loop.arrays_of(given, run(given, values))

        planned.append(given)
        return pipeline.Compiled(
            jax.make_jaxpr(function)(*loop.operand_types(given)), [], 0, 1, TARGET
        )

    return mock.patch.object(once, "compiled", compile_loop)


def fused(program, backend="triton"):
    return functools.partial(program.function, functools.partial(po.scan, backend=backend))


def needs_its_loop(traced):
    """A gradient may not depend on the loop at all."""
    live, _ = pe.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    return "pallas_ops_loop" in str(live)


@pytest.mark.skipif(ON_GPU, reason="it builds no kernel")
@pytest.mark.parametrize("seed", range(FIRST, FIRST + 203))
@skipped_if_too_large()
def test_every_pass_keeps_the_result(seed):
    program, changing = random_step(seed, wide=seed % 4 == 0), set()
    step = jax.make_jaxpr(fused(program))(*program.args)

    def check(passes, run):
        planned, args = [], jax.tree.leaves(program.args)
        with compiled_by(loop.chain(passes, run), planned):
            leaves = jax.jit(functools.partial(jax.core.eval_jaxpr, step, step.consts))(*args)
        assert planned or not needs_its_loop(step), str(program)
        program.assert_accurate(leaves)

    def check_each_pass():
        for count in sorted(changing - {len(PASSES)}):
            check(PASSES[:count], loop.scan)

    try:
        check([watched(each, i, changing) for i, each in enumerate(PASSES, 1)], by_evaluator)
    except AssertionError:
        check_each_pass()  # to find the one at fault
        raise
    if seed % 17 == 0:  # a fault in one pass shows at the end, unless another undoes it
        check_each_pass()


def check_kernels(program, scan, **wishes):
    with plans(**wishes) as launched:
        traced = jax.jit(functools.partial(program.function, scan)).trace(*program.args)
        lowered = traced.lower()
    if FIRST and not needs_its_loop(traced.jaxpr):
        pytest.skip("no result depends on its loop")
    if FIRST and any(plan.scalars > TARGET.wishes.quick_scalars for plan in launched):
        pytest.skip('on so few lanes it compiles for minutes, so "auto" would not take it')
    compiled = lowered.compile()
    assert launches(compiled, "triton"), str(program)
    program.assert_accurate(compiled(*program.args))


@pytest.mark.parametrize(
    ("wide", "lanes", "stripe"),
    [(False, 1, 1), (False, 4, 1), (True, 32, 2), (True, 64, 1)],
)
@pytest.mark.parametrize("seed", range(FIRST + 999, FIRST + 999 + KERNELS))
@skipped_if_too_large()
def test_kernels_keep_the_result(seed, wide, lanes, stripe):
    check_kernels(random_step(seed + 100 * lanes, wide), on_triton, lanes=lanes, stripe=stripe)


def in_pairs(scan):
    """The same loop, with its steps in an inner one: two at a time, if their number is even."""

    def nested(step, init, xs, length, reverse):
        inner = 2 - length % 2
        last, ys = scan(
            lambda carry, x: lax.scan(step, carry, x, inner, reverse),
            init,
            jax.tree.map(lambda x: x.reshape(length // inner, inner, *x.shape[1:]), xs),
            length=length // inner,
            reverse=reverse,
        )
        return last, jax.tree.map(lambda y: y.reshape(length, *y.shape[2:]), ys)

    return nested


def in_a_while_loop(scan):
    """The same loop, with each step in a `while_loop` that takes one turn."""

    def nested(step, init, xs, **options):
        def once(carry, x):
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, carry, x)[1])
            state = True, (carry, blank)
            return lax.while_loop(lambda it: it[0], lambda it: (False, step(it[1][0], x)), state)[1]

        return scan(once, init, xs, **options)

    return nested


@pytest.mark.parametrize("seed", range(FIRST + 2000, FIRST + 2000 + 4 * KERNELS))
@skipped_if_too_large()
def test_any_step_may_be_in_an_inner_loop(seed, monkeypatch):
    program = random_step(seed, wide=seed % 5 == 0, kinds=())
    nested = in_pairs if "grad" in program.wrapper or seed % 3 == 0 else in_a_while_loop
    if seed % 2:
        monkeypatch.setattr(build, "_MOST_UNROLLED", 0)
    check_kernels(program, nested(on_triton))


def written_out(scan):
    """The same loop, with several steps written one after another, as by a Python `for`."""

    def unrolled(step, init, xs, length, reverse):
        count = next(each for each in (4, 3, 2, length) if length % each == 0)
        order = slice(None, None, -1 if reverse else 1)

        def several(carry, parts):
            ys = []
            for x in parts[order]:
                carry, y = step(carry, x)
                ys.append(y)
            return carry, jax.tree.map(lambda *each: jnp.stack(each), *ys[order])

        parts = [jax.tree.map(lambda x, i=i: x[i::count], xs) for i in range(count)]
        last, ys = scan(several, init, parts, length=length // count, reverse=reverse)
        return last, jax.tree.map(lambda y: y.reshape(length, *y.shape[2:]), ys)

    return unrolled


def changes_by(monkeypatch, module, name):
    """Returns a list that gains an entry whenever this rewrite changes something."""
    rewrite, changes = getattr(module, name), []

    def watching(given, *others):
        result = rewrite(given, *others)
        changes.extend([name] * (result not in (None, given)))
        return result

    monkeypatch.setattr(module, name, watching)
    return changes


def check_until(changes, seed, check):
    """Checks programs from this seed on, until a rewrite has changed one."""
    for each in range(seed, seed + 40_000, 1000):
        check(each)
        if changes:
            return
    pytest.fail("the rewrite never applied")


@pytest.mark.parametrize("seed", range(FIRST + 7000, FIRST + 7000 + KERNELS))
@skipped_if_too_large()
def test_any_step_may_be_repeated(seed, monkeypatch):
    monkeypatch.setattr(repeats, "LONG_STEP", 10)
    check = lambda seed: check_kernels(random_step(seed, kinds=()), written_out(on_triton))
    check_until(changes_by(monkeypatch, repeats, "_rolled"), seed, check)


@pytest.mark.parametrize("seed", range(FIRST + 8000, FIRST + 8000 + KERNELS))
@skipped_if_too_large()
def test_any_reduction_may_be_in_strips(seed, monkeypatch):
    monkeypatch.setattr(mining, "_SHORTEST", 1)
    monkeypatch.setattr(mining, "_THIN", 1000)
    monkeypatch.setattr(mining, "_MOST_BLOCKS", 3)
    is_wide, is_spread = seed % 2 == 0, seed % 3 == 0

    def check(seed):
        program = random_step(seed, wide=is_wide, kinds=())
        # The wish to spread also moves products to tensor cores, whose TF32 a CPU's oracle lacks.
        with jax.default_matmul_precision("highest" if is_spread else None):
            check_kernels(program, on_triton, strip=32 if is_wide else 3, spread=is_spread or None)

    rewrite = (strategy, "side_by_side") if is_spread else (mining, "in_strips")
    check_until(changes_by(monkeypatch, *rewrite), seed, check)


def in_branches(scan):
    """The same loop, whose even and odd steps are taken by the two branches of a `cond`."""

    def nested(step, init, xs, **options):
        def either(state, x):
            carry, y = lax.cond(state[0], step, lambda *args: step(*args), state[1], x)
            return (~state[0], carry), y

        (_, last), ys = scan(either, (jnp.bool(True), init), xs, **options)
        return last, ys

    return nested


@pytest.mark.parametrize("seed", range(FIRST + 6000, FIRST + 6000 + 2 * KERNELS))
@skipped_if_too_large()
def test_any_step_may_be_in_a_branch(seed, monkeypatch):
    monkeypatch.setattr(branches, "LEAST_SKIPPED", 1)
    lanes = (1, 4, 32, 64)[seed // 2 % 4]
    check_kernels(random_step(seed, wide=lanes > 4, kinds=()), in_branches(on_triton), lanes=lanes)


@pytest.mark.parametrize("seed", range(FIRST + 3000, FIRST + 3000 + 2 * KERNELS))
def test_effects_happen_as_in_jax(seed, kernels_win):
    program = random_step(seed, kinds=("effect",))

    def results_and_reports(scan):
        REPORTS.clear()
        results = jax.jit(functools.partial(program.function, scan))(*program.args)
        jax.effects_barrier()
        return results, list(REPORTS)

    (actual, reports), (_, expected) = map(results_and_reports, (po.scan, lax.scan))
    if "@jax.checkpoint" in str(program) and any(where == "vmap" for where, _ in expected):
        # A gradient has chosen what to recompute before `vmap` runs the rule that reports.
        reports, expected = (list(dict.fromkeys(each)) for each in (reports, expected))
    assert reports == expected, str(program)
    program.assert_accurate(actual)


@pytest.mark.parametrize("fault", ["cancellation", "a small element"])
def test_the_oracle_sees_what_a_bound_by_the_largest_element_would_miss(fault):
    def function(a, b):
        return [lax.scan(lambda s, it: (s + (it[0] - it[1]), None), a[0] * 0, (a, b))[0]]

    b = np.float32([[1e6, 0, 0]] * 5)
    a = b + np.float32([0.0625, 1e-3, 1e5])
    traced = jax.jit(function).trace(a, b)
    expected, exact = function(a, b), run_in_float64(traced.jaxpr, (a, b))
    assert_accurate(expected, expected, exact)
    wrong = a.sum(0) - b.sum(0) if fault == "cancellation" else expected[0].at[1].mul(1 + 1e-5)
    with pytest.raises(AssertionError, match="bound"):
        assert_accurate([wrong], expected, exact)


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
def test_a_kernel_may_be_given_an_empty_array(backend):
    """A roll or a pad by nothing leaves one."""

    def function(scan, h, xs):
        return scan(lambda h, x: (jnp.sin(jnp.concatenate([x[0], h], 1)) + x[1], h), h, xs)

    xs = normal(1, (4, 3, 0)), normal(2, (4, 3, 9))
    with mock.patch.object(kernel, "bind", wraps=kernel.bind) as bind:
        check(trained(function), normal(0, (3, 9)), xs, backend=backend)
    assert any(not array.size for call in bind.call_args_list for array in call.args[3:])
