"""Helpers for tests of loops. A function under test takes the `scan` to use first."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.frontend.scan import backends
from pallas_ops._compiler.kernel_ir.instructions import Barrier, Scope
from pallas_ops._compiler.lowering import grids, kernel, once, primitive
from pallas_ops._runtime import tuning
from pallas_ops.reference._rnn import run_stack

from .support import assert_same_types, assert_within, launches, normal

LANES = {"thread": 1, "warp": 8, "block": 64}
T, B, H = 12, 3, 6
H0, XS = normal(0, (B, H)), normal(1, (T, B, H))
on_triton = functools.partial(po.scan, backend="triton")
fuse_on_triton = functools.partial(po.fuse, backend="triton")


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def with_rule(rule):
    """The identity, whose cotangent becomes `rule(x, cotangent)`."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return identity


clip_gradient = with_rule(lambda _, g: jnp.clip(g, -0.1, 0.1))


def looped(step):
    return lambda scan, init, xs: scan(step, init, xs)


def smooth(h, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h * x + 1), h * h), h, xs)[1].sum(0)


def strategies(report):
    return [part for record in report for part in record.strategy.split(" + ")]


def compiled(function, scan, *args):
    """With true float32 products, in XLA's part too."""
    with jax.default_matmul_precision("highest"):
        return jax.jit(functools.partial(function, scan)).lower(*args).compile()


def by_lax(function, *args):
    return compiled(function, lax.scan, *args)(*args)


def under_auto(function, *args):
    return jax.block_until_ready(compiled(function, po.scan, *args)(*args))


@contextlib.contextmanager
def plans(**wishes):
    """Asks for a plan as a tactic would, and yields a list of those that are launched."""
    launch, launched = kernel.launch, []

    def record(target, program, plan, *rest):
        launched.append(plan)
        return launch(target, program, plan, *rest)

    def target_for(backend, device, _, may_decline):
        return kernel.target_for(backend, device, tuning.as_tactic({"wishes": wishes}), may_decline)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(kernel, "launch", record))
        if "spread" in wishes or any(wishes.values()):
            patches.enter_context(mock.patch.object(primitive, "target_for", target_for))
        once._compilation.cache_clear()
        for cached in backends._run_jitted, run_stack, launch:
            cached.clear_cache()
            patches.callback(cached.clear_cache)
        yield launched


def on_rows(
    function, *args, strategy=None, lanes=0, stripe=0, scan=None, kernels=1, backend="triton"
):
    """Runs the function, and proves that at least that many kernels ran, on this strategy."""
    with plans(lanes=lanes or LANES.get(strategy, 0), stripe=stripe) as launched:
        program = compiled(function, scan or functools.partial(po.scan, backend=backend), *args)
    assert launches(program, backend) >= kernels
    assert len(launched) >= min(kernels, 1)
    assert strategy is None or strategy in [plan.strategy for plan in launched]
    assert not stripe or stripe in [plan.team.stripe for plan in launched]
    return program(*args)


def check(function, *args, tolerance=2e-5, **options):
    """Compares `function(scan, *args)` in kernels with `lax.scan`, both in true float32."""
    actual = on_rows(function, *args, **options)
    assert_matches(actual, by_lax(function, *args), tolerance)
    return actual


def assert_matches(actual, expected, tolerance=2e-5):
    """Integers, keys, NaN and infinities exactly. Other floats as by `assert_within`."""
    assert_same_types(actual, expected)
    leaves = jax.tree.leaves_with_path(actual)
    for (path, got), want in zip(leaves, jax.tree.leaves(expected), strict=True):
        name = jax.tree_util.keystr(path)
        if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
            got, want = jax.random.key_data(got), jax.random.key_data(want)
        if not jnp.issubdtype(want.dtype, jnp.inexact):
            np.testing.assert_array_equal(got, want, err_msg=name)
            continue
        assert_within(got, want, tolerance, name)


def trained(function):
    """Also returns every argument's gradient, for a loss that weights elements unequally."""

    def loss(scan, *args):
        results = function(scan, *args)
        floats = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, jnp.floating)]
        return sum(
            (x * jnp.cos(1.0 + jnp.arange(x.size)).reshape(x.shape)).sum() for x in floats
        ), results

    def both(scan, *args):
        gradients, results = jax.grad(lambda args: loss(scan, *args), has_aux=True)(args)
        return results, gradients

    return both


def untouched(f):
    """Stands where `po.fuse` would."""
    return f


def check_fused(function, *args, kernels, backend="triton", tolerance=2e-5):
    """`function` takes `fuse` first. Proves that it launches just that many kernels."""
    program = compiled(function, functools.partial(po.fuse, backend=backend), *args)
    assert launches(program, "triton" if backend == "auto" else backend) == kernels
    actual = program(*args)
    assert_matches(actual, compiled(function, untouched, *args)(*args), tolerance)
    return actual


def run_fused(function, *args, kernels=1):
    """Runs `function(po.fuse, *args)`, and proves that it has just that many different kernels."""
    with plans() as launched:
        program = compiled(function, po.fuse, *args)
    assert launched and len(launched) == kernels
    return program(*args)


def check_auto(function, *args, kernels=1, tolerance=2e-5):
    actual = run_fused(function, *args, kernels=kernels)
    assert_matches(actual, compiled(function, untouched, *args)(*args), tolerance)
    return actual


def check_grid(strategy, function, *args, kernels=1, backend="triton", tolerance=2e-5, **wishes):
    """`function` takes `fuse` first. Proves that just so many loops ran, all on this strategy."""
    is_sensible = mock.patch.object(grids, "_is_sensible", lambda *_: True)  # however small it is
    with plans(spread=strategy == "spread grid", **wishes) as launched, is_sensible:
        program = compiled(function, functools.partial(po.fuse, backend=backend), *args)
    assert [plan.strategy for plan in launched] == [strategy] * kernels
    assert launches(program, backend) >= kernels
    actual = program(*args)
    assert_matches(actual, compiled(function, untouched, *args)(*args), tolerance)
    return actual


def without_block_barriers(code, scope):
    """Stands in for `ptx.barrier`, to break a kernel."""
    if scope != Scope.BLOCK:
        code.effect(Barrier(scope))
