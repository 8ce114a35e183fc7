"""Arrays that start in the middle of a buffer, as those that `ravel_pytree` gives back do."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jaxlib.mlir import ir

import pallas_ops as po

from .support import CUDNN, MOSAIC, assert_close, normal, run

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


@pytest.mark.uninterpreted
@cases()
def test_xla_cannot_pass_them_in_place(name, backend):
    function = jax.jit(functools.partial(on_slices, name, backend=backend))
    module = function.trace(FLAT).lower(lowering_platforms=("cuda",)).compiler_ir()
    neighbours = set()

    def visit(op):
        if op.name == "stablehlo.custom_call":
            neighbours.update(getattr(each.owner, "name", "an argument") for each in op.operands)
            neighbours.update(use.owner.name for each in op.results for use in each.uses)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    assert neighbours == {"stablehlo.optimization_barrier"}
