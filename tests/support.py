"""What the tests share. Those that run a kernel go through `run`, which proves that it ran."""

import contextlib
import functools
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops._runtime import device, triton_calls, tuning

from .interpreters import host

ROOT = Path(__file__).parent.parent
GPU = device.local_gpu()
ON_GPU = GPU is not None
TARGETS = {
    "mosaic": "mosaic_gpu_v2",
    "triton": "triton_kernel_call_ffi",
    "cudnn": "xla_buffer_python_gpu_callback",
}
FLOATS = ["bfloat16", "float16", "float32"]

MOSAIC = pytest.param(
    "mosaic", marks=pytest.mark.skipif(ON_GPU and GPU.cc != 90, reason="needs Hopper")
)
CUDNN = pytest.param(
    "cudnn",
    marks=pytest.mark.skipif(
        not po.mm_bf16.is_backend_supported("cudnn"), reason="needs a GPU and the cudnn extra"
    ),
)
RECURRENT_KERNELS = [MOSAIC, "triton"]
each_kernel = pytest.mark.parametrize("backend", RECURRENT_KERNELS)
every_backend = pytest.mark.parametrize("backend", [*RECURRENT_KERNELS, "reference"])


def output_of(*command, cwd=ROOT, **variables):
    command = list(map(str, command))
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def launches(compiled, backend):
    target = TARGETS[backend] if ON_GPU else host.TARGET
    return compiled.as_text().count(f'custom_call_target="{target}"')


def run(function, *args, backend, kernels=None):
    """`function(*args, backend=backend)` under jit, with that many kernels in it, or any."""
    compiled = jax.jit(functools.partial(function, backend=backend)).lower(*args).compile()
    if backend != "reference":
        count = launches(compiled, backend)
        assert count > 0 if kernels is None else count == kernels
    return compiled(*args)


@contextlib.contextmanager
def forced(settings):
    """Launches kernels with this tactic."""
    using, tactic = tuning.using, tuning.as_tactic(settings)
    jax.clear_caches()
    with mock.patch.object(tuning, "using", lambda _: using(tactic)):
        yield
    jax.clear_caches()


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def ptx_of(function, *args):
    """That of its one Triton kernel, which must not have been compiled before."""
    programs, finish = [], triton_calls._with_shared_memory

    def record(compiled):
        programs.append(finish(compiled))
        return programs[-1]

    with mock.patch.object(triton_calls, "_with_shared_memory", record):
        lower_for_cuda(function, *args)
    (program,) = programs
    return program.binary


def lowered_kernels(text, backend):
    return len(re.findall(rf"custom_call @{TARGETS[backend]}\b", text))


def with_gradients(function):
    """Also returns the gradients of the floating-point arguments, for a fixed cotangent."""

    def both(*args, **kwargs):
        results, pull = jax.vjp(functools.partial(function, **kwargs), *args)
        gradients = jax.tree.leaves(pull(jax.tree.map(_cotangent, results)))
        return results, [each for each in gradients if each.dtype != jax.dtypes.float0]

    return both


def _cotangent(result):
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return np.zeros(result.shape, jax.dtypes.float0)
    values = np.random.default_rng(result.size).integers(-2, 3, result.shape)
    return jnp.asarray(values.astype(result.dtype))


def normal(seed, shape, dtype="float32", scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(jnp.dtype(dtype))


def tolerance(dtype):
    """For sums of products. That of float32 allows for TF32."""
    return {"bfloat16": 2e-2, "float16": 3e-3, "float32": 3e-3, "float64": 1e-12}[
        jnp.dtype(dtype).name
    ]


def scales(expected):
    """For each element, the size of the terms that fed it, as far as its neighbours tell.

    That is four times the largest element of its step, its row or its column, whichever is least.
    So a small step, row or column is not excused by a large one elsewhere.
    """
    sizes = np.where(np.isfinite(expected), abs(expected), 0)
    if sizes.size < 2:
        return sizes
    long = [axis for axis in range(sizes.ndim) if sizes.size // sizes.shape[axis] >= 8]
    others = [tuple(np.delete(range(sizes.ndim), axis)) for axis in long] or [None]
    slices = functools.reduce(np.minimum, (sizes.max(axes, keepdims=True) for axes in others))
    return np.broadcast_to(np.minimum(4 * slices, sizes.max()), sizes.shape)


def assert_within(got, want, tolerance, name=""):
    """Each element is within `tolerance` of its own `scales`. NaN and infinities must be equal."""
    assert got.shape == want.shape, name
    wide = np.complex128 if np.iscomplexobj(want) else np.float64
    got, want = np.asarray(got, wide), np.asarray(want, wide)
    with np.errstate(invalid="ignore"):
        is_near = abs(got - want) <= tolerance * scales(want)
    np.testing.assert_array_equal(np.where(is_near, want, got), want, err_msg=name)


def assert_close(actual, expected, tolerance):
    """As `assert_within` for each array, but NaN never passes."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert not np.isnan(np.asarray(got, complex)).any()
        assert_within(got, want, tolerance)


def assert_same_types(actual, expected):
    def types(tree):
        return jax.tree.map(lambda each: (each.shape, each.dtype), tree)

    assert types(actual) == types(expected)


def assert_equal(actual, expected):
    """Exactly, with NaN equal to NaN."""
    actual = np.asarray(actual)
    if jnp.issubdtype(actual.dtype, jnp.floating):
        actual, expected = actual.astype(np.float64), np.asarray(expected, np.float64)
    assert actual.shape == np.shape(expected)
    np.testing.assert_array_equal(actual, expected)
