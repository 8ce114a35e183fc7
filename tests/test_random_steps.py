"""Generated programs against `lax.scan`: after every pass, in the evaluator, and as kernels."""

import functools
import os
from unittest import mock

import jax
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._core import device
from pallas_ops._loops import kernel, loop, passes, primitive
from pallas_ops._rows.evaluate import evaluate

from .random_steps import assert_same_result, random_step
from .rows_support import teams
from .support import ON_GPU, launches

# A soak run starts elsewhere, as in RANDOM_STEPS_FROM=5000.
FIRST = int(os.environ.get("RANDOM_STEPS_FROM", 0))
PASSES = passes.passes(device.target())


def by_evaluator(inner, values):
    rows = kernel.rows_of(inner, device.target())
    launch = functools.partial(evaluate, rows.program, inner.length, inner.reverse)
    return rows.run(lambda _, *arrays: launch(*arrays), values)


def compiled_by(run, planned):
    """Stands in for the compiler, with `run` in place of the passes and kernels."""

    def compile_loop(given, *_, **__):
        def function(*operands):
            values = dict(zip(given.inputs, operands, strict=True))
            return loop.arrays_of(given, run(given, values))

        planned.append(given)
        return passes.Compiled(jax.make_jaxpr(function)(*loop.operand_types(given)), [], 0, 1)

    return mock.patch.object(primitive, "compile_loop", compile_loop)


def expected(program):
    return jax.jit(functools.partial(program.function, lax.scan))(*program.args)


def fused(program):
    return functools.partial(program.function, functools.partial(po.scan, backend="triton"))


@pytest.mark.skipif(ON_GPU, reason="it builds no kernel")
@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "wide"])
@pytest.mark.parametrize("seed", range(FIRST, FIRST + 105))
def test_every_pass_keeps_the_result(seed, wide):
    program, seen = random_step(seed, wide), set()
    want, step = expected(program), jax.make_jaxpr(fused(program))(*program.args)
    runs = [loop.chain(PASSES[:count], loop.scan) for count in range(1, len(PASSES))]
    for run in [*runs, loop.chain(PASSES, by_evaluator)]:
        planned = []
        function = functools.partial(jax.core.eval_jaxpr, step, step.consts)
        with compiled_by(run, planned):
            lowered = jax.jit(function).lower(*jax.tree.leaves(program.args))
        assert planned or "recurrence" in str(step) or "pallas_ops" in str(step), str(program)
        # A pass that changed nothing needs no compilation.
        if (text := lowered.as_text()) not in seen:
            seen.add(text)
            leaves = lowered.compile()(*jax.tree.leaves(program.args))
            assert_same_result(jax.tree.unflatten(jax.tree.structure(want), leaves), want, program)


@pytest.mark.parametrize(
    ("wide", "lanes", "stripe"),
    [(False, 1, 1), (False, 4, 1), (True, 16, 1), (True, 32, 2), (True, 64, 1)],
)
@pytest.mark.parametrize("seed", range(FIRST + 1000, FIRST + 1000 + 7))
def test_kernels_keep_the_result(seed, wide, lanes, stripe):
    program = random_step(seed + 100 * lanes, wide)
    with teams(lanes, stripe):
        compiled = jax.jit(fused(program)).lower(*program.args).compile()
    assert launches(compiled, "triton"), str(program)
    assert_same_result(compiled(*program.args), expected(program), program)
