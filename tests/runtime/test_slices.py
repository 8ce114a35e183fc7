"""Arrays that start in the middle of a buffer, as those that `ravel_pytree` gives back do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib.mlir import ir

import pallas_ops as po
from pallas_ops._compiler.passes import chunks
from tests.support import CUDNN, MOSAIC, RECURRENT_KERNELS, assert_close, assert_equal, normal, run

SIDE = 64
FLAT = normal(0, 3 * SIDE * SIDE, "bfloat16", 0.25)


def _loop(a, b, backend):
    return po.scan(lambda h, x: (jnp.maximum(h, x),) * 2, a[0], b, backend=backend)[1]


OPERATORS = {
    "kron": lambda a, b, backend: po.kron(a, b, backend=backend),
    "kron_matmul": lambda a, b, backend: po.kron_matmul([a, b], a.reshape(-1, 1), backend=backend),
    "dropout": lambda a, _, backend: po.feature_dropout(a, key=jax.random.key(0), backend=backend),
    "mm": lambda a, b, backend: po.mm_bf16(a, b, backend=backend),
    "scan": _loop,
}


def cases(*others):
    kernels = [("mm", MOSAIC), ("scan", MOSAIC), *others]
    return pytest.mark.parametrize(
        ("name", "backend"),
        [(name, "triton") for name in OPERATORS]
        + [pytest.param(name, *each.values, marks=each.marks) for name, each in kernels],
    )


def on_slices(name, flat, backend):
    """Its results also go to odd places, in a loop."""
    a, b = (flat[start : start + SIDE * SIDE].reshape(SIDE, SIDE) for start in (1, SIDE * SIDE + 3))
    operator = functools.partial(OPERATORS[name], backend=backend)
    first = operator(a, b).ravel()

    def write(number, results):
        window = lax.dynamic_slice_in_dim(flat, 3 * number + 1, SIDE * SIDE)
        result = operator(window.reshape(SIDE, SIDE), b).ravel()
        return lax.dynamic_update_slice_in_dim(results, result, 5 * number + 1, 0)

    return first, lax.fori_loop(0, 3, write, jnp.zeros(len(first) + 16, first.dtype))


@pytest.mark.gpu
@cases(("mm", CUDNN))
def test_values(name, backend):
    function = functools.partial(on_slices, name)
    with jax.disable_jit():  # or XLA would hand such slices to cuBLAS too
        expected = function(jnp.asarray(FLAT), "reference")
    assert_close(run(function, FLAT, backend=backend), expected, 2e-2)


def copies(function, *args):
    """For each kernel, whether each operand, and then each use of a result, is behind a barrier."""
    module = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).compiler_ir()
    found = []

    def visit(op):
        if op.name == "stablehlo.custom_call":
            neighbours = [each.owner for each in op.operands]
            neighbours += [use.owner for each in op.results for use in each.uses]
            names = (getattr(each, "name", "an argument") for each in neighbours)
            found.append([name == "stablehlo.optimization_barrier" for name in names])
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


@pytest.mark.uninterpreted
@cases()
def test_xla_cannot_pass_them_in_place(name, backend):
    found = copies(functools.partial(on_slices, name, backend=backend), FLAT)
    assert found and all(map(all, found))


@pytest.fixture
def chunks_of_four(monkeypatch):
    monkeypatch.setattr(chunks, "chunk_length", lambda length, *_: min(length, 4))


def on_bytes(length, data, backend):
    """Its floats start at an odd address."""
    xs = data[1 : 1 + 4 * length * SIDE].view(jnp.float32).reshape(length, SIDE)
    return _loop(jnp.zeros((1, SIDE)), xs, backend)


BYTES = np.insert(normal(1, 12 * SIDE).view(np.uint8), 0, 0)


@pytest.mark.uninterpreted
@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@pytest.mark.parametrize(("length", "in_place"), [(4, [0]), (7, [0, 0]), (11, [0, 0]), (12, [1])])
def test_only_a_loops_own_chunks_are_read_in_place(chunks_of_four, backend, length, in_place):
    found = copies(functools.partial(on_bytes, length, backend=backend), BYTES)
    assert sorted(each.count(False) for each in found) == in_place


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@pytest.mark.parametrize("length", [4, 7, 11])
def test_chunks_of_a_slice(chunks_of_four, backend, length):
    xs = BYTES[1:].view(np.float32).reshape(-1, SIDE)[:length]
    actual = run(functools.partial(on_bytes, length), BYTES, backend=backend)
    assert_equal(actual, np.maximum.accumulate(xs).clip(0))
