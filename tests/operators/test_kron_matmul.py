import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import pallas_ops as po
from tests.support import (
    FLOATS,
    assert_close,
    assert_equal,
    assert_same_types,
    lower_for_cuda,
    lowered_kernels,
    normal,
    run,
    tolerance,
    with_gradients,
)

every_backend = pytest.mark.parametrize("backend", ["triton", "reference"])
sides = st.integers(1, 5) | st.integers(1, 20) | st.sampled_from([16, 33, 70, 140])
factor_shapes = st.lists(st.tuples(sides, sides), min_size=1, max_size=4).filter(
    lambda shapes: all(math.prod(side) <= 2000 for side in zip(*shapes, strict=True))
)
column_shapes = st.sampled_from([(), (1,), (3,), (8,), (37,)])
# One trip for both, a trip each, a factor too large to hold, and many that are multiplied out.
EACH_KERNEL = [[(12, 16), (16, 9)], [(40, 33), (20, 50)], [(150, 3), (5, 200)], [(2, 2)] * 9]


def arrays(shapes, columns, dtype="float32", seed=0):
    factors = [
        normal(seed + i, shape, dtype, max(shape[1], 1) ** -0.5)
        for i, shape in enumerate(shapes, 1)
    ]
    return factors, normal(seed, (math.prod(shape[1] for shape in shapes), *columns), dtype)


def check(shapes, columns, dtype, seed=0, bound=None):
    function, args = with_gradients(po.kron_matmul), arrays(shapes, columns, dtype, seed)
    actual = run(function, *args, backend="triton")
    with jax.default_matmul_precision("highest"):
        expected = run(function, *jax.tree.map(np.float32, args), backend="reference")
    assert_same_types(
        actual, jax.eval_shape(functools.partial(function, backend="reference"), *args)
    )
    # A sum may nearly cancel, so its scale is at least the size that its terms would suggest.
    factors = [np.float32(each) for each in args[0]]
    usual_sizes = [
        math.prod(np.linalg.norm(each, axis=1).max() for each in factors),
        *(np.linalg.norm(expected[0]) / np.linalg.norm(each) for each in factors),
        math.prod(np.linalg.norm(each, axis=0).max() for each in factors),
    ]
    for got, want, usual in zip(
        *map(jax.tree.leaves, (actual, expected)), usual_sizes, strict=True
    ):
        error = np.abs(np.float32(got) - want).max()
        assert error <= (bound or 2 * tolerance(dtype)) * max(np.abs(want).max(), usual)


@given(factor_shapes, column_shapes)
def test_reference_matches_numpy(shapes, columns):
    factors, x = arrays(shapes, columns, "float64")
    with jax.enable_x64():
        assert_close(
            po.reference.kron_matmul(factors, x), functools.reduce(np.kron, factors) @ x, 1e-12
        )


@given(factor_shapes, column_shapes, st.sampled_from(FLOATS), st.integers(0, 99))
@example([(1, 2), (1, 2), (33, 2)], (1,), "bfloat16", 4)  # x's gradient nearly cancels
def test_values_and_gradients(shapes, columns, dtype, seed):
    check(shapes, columns, dtype, seed)


@pytest.mark.parametrize("shapes", EACH_KERNEL, ids=str)
@pytest.mark.parametrize(("columns", "dtype"), [((), "float32"), ((70,), "bfloat16")])
def test_each_kernel(shapes, columns, dtype):
    check(shapes, columns, dtype)


@pytest.mark.parametrize("shapes", [[(32, 32)] * 3, [(150, 150), (20, 20)]], ids=str)
def test_tf32_has_no_bias(shapes):
    """Truncation would leave each of these positive sums 0.07% low for every factor."""
    factors, x = jax.tree.map(np.abs, arrays(shapes, (2,)))

    def function(factors, x, backend):
        result, pull = jax.vjp(functools.partial(po.kron_matmul, backend=backend), factors, x)
        return result, pull(x)

    actual = run(function, factors, x, backend="triton")
    with jax.default_matmul_precision("highest"):
        expected = run(function, factors, x, backend="reference")
    for got, want in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert abs(np.mean(np.float64(got) / want) - 1) < 5e-5


def test_tf32_keeps_special_values_and_exact_ones():
    nans = np.uint32([0x7FFFFFFF, 0xFFFFFFFF]).view("float32")
    x = np.float32([[*nans, np.inf, -np.inf, 2047, -1.5, 0]])
    assert_equal(run(po.kron_matmul, [np.ones((1, 1), "float32")], x, backend="triton"), x)


@pytest.mark.parametrize("shapes", EACH_KERNEL[::2], ids=str)
def test_true_float32(shapes):
    with jax.default_matmul_precision("highest"):
        check(shapes, (5,), "float32", bound=1e-5)


@pytest.mark.uninterpreted
@pytest.mark.parametrize("shapes", EACH_KERNEL, ids=str)
def test_each_kernel_lowers(shapes):
    function = functools.partial(with_gradients(po.kron_matmul), backend="triton")
    assert (
        lowered_kernels(lower_for_cuda(function, *arrays(shapes, (70,), "bfloat16")), "triton") >= 3
    )


@pytest.mark.parametrize(
    ("sides", "trips"), [((16, 16), 1), ((2,) * 6, 1), ((16, 16, 16), 2), ((64, 64), 2)]
)
def test_trips_through_memory(sides, trips):
    args = arrays([(side, side) for side in sides], (8,), "bfloat16")
    expected = run(po.kron_matmul, *args, backend="reference")
    assert_close(run(po.kron_matmul, *args, backend="triton", kernels=trips), expected, 4e-2)


@every_backend
@pytest.mark.parametrize(
    "shapes", [[(500, 2), (2, 500)], [(2, 500), (500, 2)], [(70, 70)] * 3], ids=str
)
def test_memory_is_a_small_multiple_of_x(backend, shapes):
    factors, x = arrays(shapes, (1000 * 343 // math.prod(shape[1] for shape in shapes) * 16,))

    def gradients(factors, x, cotangent):
        return jax.vjp(functools.partial(po.kron_matmul, backend=backend), factors, x)[1](cotangent)

    forward = (
        jax.jit(functools.partial(po.kron_matmul, backend=backend)).lower(factors, x).compile()
    )
    # XLA's own products may take cuBLAS's workspace.
    assert forward.memory_analysis().temp_size_in_bytes <= 2.1 * x.nbytes + 2**25 * (
        backend == "reference"
    )
    if backend == "triton":
        backward = jax.jit(gradients).lower(factors, x, x).compile()
        assert backward.memory_analysis().temp_size_in_bytes <= 4 * x.nbytes


@every_backend
@pytest.mark.parametrize(
    ("shapes", "columns"), [([(2, 0), (3, 4)], (2,)), ([(0, 2), (3, 4)], ()), ([(2, 2)], (0,))]
)
def test_empty(backend, shapes, columns):
    factors, x = arrays(shapes, columns)
    assert_equal(
        po.kron_matmul(factors, x, backend=backend), functools.reduce(np.kron, factors) @ x
    )


@pytest.mark.uninterpreted
def test_integers_take_the_reference():
    assert_equal(po.kron_matmul([[[1, 2]], [[1, 10]]], [1, 1, 1, 1]), [33])
    with pytest.raises(po.UnsupportedError, match="got int32"):
        po.kron_matmul([[[1, 2]]], [1, 1], backend="triton")


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    def last_column(factors, column, backend):
        x = jnp.zeros((256, 2**23 + 8), jnp.bfloat16).at[:, -1].set(column)
        return po.kron_matmul(factors, x, backend=backend)[:, -1]

    factors, column = arrays([(16, 16)] * 2, (), "bfloat16")
    expected = po.reference.kron_matmul(factors, column)
    assert_close(run(last_column, factors, column, backend="triton"), expected, 2e-2)


@pytest.mark.parametrize("backend", ["auto", "triton", "reference"])
@pytest.mark.parametrize(
    ("factors", "x", "error", "message"),
    [
        ([], np.ones(1), ValueError, "at least one matrix"),
        (np.ones((2, 2)), np.ones(2), TypeError, "factors must be a list of matrices, got ndarray"),
        (
            [np.ones((2, 2)), np.ones(2)],
            np.ones(4),
            ValueError,
            r"factors\[1\] must be a matrix.*\(2,\)",
        ),
        ([np.ones((2, 3))] * 2, np.ones(4), ValueError, r"n = 9 .* got \(4,\)"),
        ([np.ones((2, 3))], np.ones((3, 1, 1)), ValueError, r"x must have shape.* got \(3, 1, 1\)"),
        ([np.ones((2, 3))], "x", TypeError, "x must be a numeric array"),
    ],
)
def test_bad_argument(backend, factors, x, error, message):
    with pytest.raises(error, match=message):
        po.kron_matmul(factors, x, backend=backend)
