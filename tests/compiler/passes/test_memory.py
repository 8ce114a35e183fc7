"""Long loops are compiled and never run, and XLA's count of their temporaries is held to a bound.

With no GPU, XLA's GPU compiler is used if it is installed (`tests/offline.py`). Otherwise its CPU
compiler stands in, and sees each kernel as a custom call with the same operands and results.
"""

import functools
import os

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import pallas_ops as po
from tests import offline
from tests.grid_steps import rolled
from tests.random_steps import random_step
from tests.rows_support import like
from tests.support import ON_GPU, TARGETS, launches

MB, GB = 10**6, 10**9
FIRST = int(os.environ.get("RANDOM_STEPS_FROM", 0))
PROGRAMS = 3 * int(os.environ.get("RANDOM_KERNELS", 7))
pytestmark = [
    pytest.mark.usefixtures("kernels_win"),
    *[pytest.mark.uninterpreted] * offline.IS_AVAILABLE,
]


def compiled(function, args):
    # This pass evaluates a slice's index at every step, which takes minutes for the plain loops.
    options = {"xla_disable_hlo_passes": "dynamic-slice-annotator"}
    if offline.IS_AVAILABLE:
        return offline.compiled(function, args, options)
    return jax.jit(function).lower(*args).compile(options)


def has_kernel(program):
    if offline.IS_AVAILABLE:
        return any(f'target="{each}"' in program.as_text() for each in TARGETS.values())
    return any(launches(program, each) for each in ("mosaic", "triton"))


def size(tree):
    return sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(tree))


def is_inexact(array):
    return jnp.issubdtype(array.dtype, jnp.inexact)


def with_pullback(function, args):
    """Its cotangents are arguments and all its results are returned, so none is a temporary."""

    def both(args, cotangents):
        def of_floats(floats):
            given = iter(floats)
            results = function(*(next(given) if is_inexact(each) else each for each in args))
            return list(filter(is_inexact, jax.tree.leaves(results)))

        results, pull = jax.vjp(of_floats, list(filter(is_inexact, args)))
        return results, pull(cotangents)

    return both, (args, list(filter(is_inexact, jax.tree.leaves(jax.eval_shape(function, *args)))))


def check_memory(function, args, wrap, is_checkpointed=False, must_fuse=True, may_copy=False):
    """`wrap` says where a gradient is taken, if one is: "inside" `fuse`, or "outside" it."""
    streamed = 0 if is_checkpointed else size([args, jax.eval_shape(function, *args)])
    plain, ours = function, po.fuse(function)
    if wrap != "forward":
        (ours, _), (plain, args) = (with_pullback(each, args) for each in (ours, function))
        ours = po.fuse(plain) if wrap == "inside" else ours
    programs = [compiled(each, args) for each in (ours, plain)]
    held, theirs = (each.memory_analysis().temp_size_in_bytes for each in programs)
    report = po.explain(ours)(*args)
    estimate = max((each.bytes for each in report), default=0)
    print(f"{held / MB:.0f} MB, estimated {estimate / MB:.0f}, plain {theirs / MB:.0f}\n{report}")

    assert held <= max(1.25 * theirs + 300 * MB, min(8 * streamed, theirs + 4 * GB))
    is_fused = not any(each.reasons for each in report)
    if must_fuse:
        assert is_fused
        has_kernels = any(each.backend != "reference" for each in report)
        assert has_kernels == has_kernel(programs[0])
    # The CPU's compiler stores a scatter's operands, which the GPU's computes as it reads them.
    if is_fused and (function is not histogram or ON_GPU or offline.IS_AVAILABLE):
        # XLA may copy an argument or a result, and those are not what `bytes` counts.
        ends = [*jax.tree.leaves(args), *jax.tree.leaves(jax.eval_shape(plain, *args))]
        copies = size(ends) if may_copy else 0
        assert held <= 2 * sum(each.bytes for each in report) + copies + 20 * MB
        assert estimate <= 2 * held + copies + 20 * MB


def ring(h):
    def step(carry, t):
        h, ring = carry
        return (jnp.sin(h), ring.at[t % 32].set(h)), None

    return lax.scan(step, (h, jnp.zeros((32, *h.shape))), jnp.arange(100_000))[0]


def outputs_in_a_carry(h):
    def step(t, carry):
        return jnp.sin(carry[0]), lax.dynamic_update_index_in_dim(carry[1], carry[0], t, 0)

    return lax.fori_loop(0, 50_000, step, (h, jnp.zeros((50_000, *h.shape))))


def histogram(h):
    def step(carry, _):
        h, bins = carry
        return (jnp.sin(h), bins.at[(99 * h).astype("int32")].add(h)), None

    return lax.scan(step, (h, jnp.zeros(100)), length=100_000)[0]


def spectra(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h + abs(jnp.fft.fft(jnp.sin(w * x))).max()), h), 0.0, xs)


def medians(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h + x), jnp.median(jnp.sin(w * h))), 0.0, xs)


def counted(x):
    return lax.fori_loop(0, 10**9, lambda i, x: jnp.sin(x + i), x)


def transposed_streams(h, xs):
    return lax.scan(lambda h, x: (jnp.roll(h, 1, 1) / 2 + x,) * 2, h, xs)


def network(w, v, h):
    step = jax.checkpoint(lambda h, _: (jnp.tanh(jnp.tanh(h @ w) @ v), None))
    return lax.scan(step, h, length=2000)[0]


def wide_readout(head, h, xs):
    step = lambda h, x: (jnp.tanh(h + x), jax.nn.logsumexp(h @ head, -1))
    return jax.checkpoint(lambda h, xs: lax.scan(step, h, xs))(h, xs)


def wave(u, k, sources):
    def step(carry, source):
        before, u = carry
        after = (2 * u - before + k * rolled(u)).at[7, 9].add(source)
        return (u, after), after[5, ::10]

    return lax.scan(step, (u, u), sources)[1]


def atoms(x):
    step = lambda x, _: (x + jnp.tanh(x[:, None] - x).mean(1), None)
    return lax.scan(step, x, length=2000)[0]


WAVE = like(1000, 1000), like(1000, 1000), like(1003)
MLP = like(128, 2048), like(2048, 128), like(64, 128)
CASES = [
    (ring, [like(16384)], "forward"),
    (outputs_in_a_carry, [like(8192)], "forward"),
    (histogram, [like(16384)], "forward"),
    (spectra, [like(16384), like(50_000)], "forward"),
    (medians, [like(4096), like(50_021)], "forward"),
    (counted, [like()], "forward"),
    (transposed_streams, [like(2**17, 8), like(1009, 2**17, 8)], "forward"),
    (wide_readout, [like(64, 8192), like(32, 64), like(20_011, 32, 64)], "forward"),
    (network, MLP, "outside"),
    (network, MLP, "inside"),
    (wave, WAVE, "forward"),
    (wave, WAVE, "outside"),
    (wave, WAVE, "inside"),
    (atoms, [like(500, 3)], "outside"),
]


@pytest.mark.parametrize(("function", "args", "wrap"), CASES)
def test_a_long_loop(function, args, wrap):
    check_memory(function, args, wrap, is_checkpointed=function in (network, wide_readout))


@pytest.mark.parametrize("wrap", ["outside", "inside"])
def test_the_gradient_of_a_ring(wrap):
    linear = lambda h: lax.fori_loop(
        0,
        100_000,
        lambda t, it: (0.9 * it[0], it[1].at[t % 32].set(it[0])),
        (h, jnp.zeros((32, *h.shape))),
    )
    check_memory(linear, [like(16384)], wrap)


def test_a_loop_that_is_left_to_xla_copies_no_stream():
    def function(h, xs):
        return lax.scan(lambda h, x: (jnp.fft.fft(h).real + x, h), h, xs)

    check_memory(function, [like(8192), like(50_021, 8192)], "forward", True, must_fuse=False)


@pytest.mark.parametrize("seed", range(FIRST + 4000, FIRST + 4000 + PROGRAMS))
def test_a_generated_program(seed):
    length = 1_000_003 if seed % 4 == 0 else 10**6
    program = random_step(seed, wide=seed % 2 == 0, length=length)
    print(program)
    if offline.IS_AVAILABLE and "guarded_callback" in program.features:
        pytest.skip("a program with a callback cannot be compiled without its GPU")
    wrap = ("forward", "outside", "inside")[seed % 3]
    if wrap == "inside" and "buffer" in program.features:
        wrap = "outside"  # JAX's own backward loop would carry the whole buffer.
    is_checkpointed = not program.features.isdisjoint({"checkpointed step", "rematerialised"})
    loop = functools.partial(program.loop, lax.scan)
    must_fuse = "guarded_while" not in program.features
    check_memory(loop, program.args, wrap, is_checkpointed, must_fuse, may_copy=True)
