"""For tests of the row kernels. Functions here take `scan` first, as the corpus's do."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops as po
from pallas_ops._loops import kernel, routes
from pallas_ops._rows.lanes import Team

from .support import assert_same_types, launches

LANES = {"thread": 1, "warp": 8, "block": 64}
on_triton = functools.partial(po.scan, backend="triton")


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def with_rule(rule):
    """The identity, whose cotangent becomes `rule(x, cotangent)`."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return identity


clip_gradient = with_rule(lambda _, g: jnp.clip(g, -0.1, 0.1))


def strategies(report):
    return [part for record in report for part in record.strategy.split(" + ")]


def compiled(function, scan, *args):
    """With true float32 products, in XLA's part too."""
    with jax.default_matmul_precision("highest"):
        return jax.jit(functools.partial(function, scan)).lower(*args).compile()


def by_lax(function, *args):
    return compiled(function, lax.scan, *args)(*args)


@contextlib.contextmanager
def teams(lanes=None, stripe=0):
    """Asks for this team, if any, and yields a list of the plans that are launched."""
    launch, launched = kernel._run_triton, []

    def record(program, plan, *rest):
        launched.append(plan)
        return launch(program, plan, *rest)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(kernel, "_run_triton", record))
        if lanes:
            patches.enter_context(
                mock.patch.object(kernel, "wanted_team", lambda: Team(lanes, stripe))
            )
        routes._run_jitted.clear_cache()
        yield launched


def on_rows(function, *args, strategy=None, lanes=None, stripe=0, scan=on_triton, kernels=1):
    """Proves that every loop ran by rows, in that many kernels or more, and on this strategy."""
    lanes = lanes or LANES.get(strategy)
    with teams(lanes, stripe) as launched:
        program = compiled(function, scan, *args)
    assert launches(program, "triton") >= kernels
    assert len(launched) >= min(kernels, 1)
    assert strategy is None or strategy in [plan.strategy for plan in launched]
    assert not stripe or stripe in [plan.team.stripe for plan in launched]
    return program(*args)


def check(function, *args, tolerance=2e-5, **options):
    actual = on_rows(function, *args, **options)
    assert_matches(actual, by_lax(function, *args), tolerance)
    return actual


def assert_matches(actual, expected, tolerance=2e-5):
    """Integers, keys, NaN and infinities exactly. Floats relative to the largest in their array."""
    assert_same_types(actual, expected)
    leaves = jax.tree.leaves_with_path(actual)
    for (path, got), want in zip(leaves, jax.tree.leaves(expected), strict=True):
        name = jax.tree_util.keystr(path)
        if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
            got, want = jax.random.key_data(got), jax.random.key_data(want)
        if not jnp.issubdtype(want.dtype, jnp.inexact):
            np.testing.assert_array_equal(got, want, err_msg=name)
            continue
        got, want = (np.asarray(each, np.result_type(float, want.dtype)) for each in (got, want))
        bound = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=bound, err_msg=name)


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
