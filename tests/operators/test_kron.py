import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pallas_ops as po
from pallas_ops._runtime import triton_calls
from tests.support import (
    FLOATS,
    ON_GPU,
    assert_close,
    assert_equal,
    assert_same_types,
    lower_for_cuda,
    normal,
    run,
    tolerance,
    with_gradients,
)

BACKENDS = ["triton", "reference"]
DTYPES = [*FLOATS, "bool", "int8", "uint8", "int16", "int32", "uint32"]
shapes = st.one_of(
    st.lists(st.integers(1, 4), max_size=4),
    st.tuples(st.integers(1, 10), st.integers(1, 45)),
    st.tuples(st.integers(1, 200)),
).map(tuple)
more_examples = settings(max_examples=3 * settings().max_examples)


def sample(seed, shape, dtype):
    if dtype in FLOATS:
        return normal(seed, shape, dtype)
    return (
        np.random.default_rng(seed).integers(0, 2 if dtype == "bool" else 100, shape).astype(dtype)
    )


@more_examples
@given(shapes, shapes, st.integers(0, 99))
def test_reference_is_numpy_kron(a_shape, b_shape, seed):
    a, b = normal(seed, a_shape, "float64"), normal(seed + 1, b_shape, "float64")
    with jax.enable_x64():
        assert_equal(po.reference.kron(a, b), np.kron(a, b))


@more_examples
@given(shapes, shapes, st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.integers(0, 99))
def test_values(a_shape, b_shape, a_dtype, b_dtype, seed):
    a, b = sample(seed, a_shape, a_dtype), sample(seed + 1, b_shape, b_dtype)
    actual, expected = run(po.kron, a, b, backend="triton", kernels=1), po.reference.kron(a, b)
    assert actual.dtype == expected.dtype == jnp.result_type(a, b)
    assert_equal(actual, expected)


@more_examples
@given(shapes, shapes, st.sampled_from(FLOATS), st.integers(0, 99))
@example((3, 5), (7, 1), "float32", 0)
@example((3, 2, 3, 3), (3, 2, 3, 3), "float32", 0)  # see triton_calls.without_paired_adds
def test_gradients(a_shape, b_shape, dtype, seed):
    args = normal(seed, a_shape, dtype), normal(seed + 1, b_shape, dtype)
    actual = run(with_gradients(po.kron), *args, backend="triton", kernels=2)
    expected = run(with_gradients(po.kron), *args, backend="reference")
    assert_same_types(actual, expected)
    assert_close(actual, expected, tolerance(dtype))


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtype"),
    [
        ((6, 16), (5, 128), "bfloat16"),  # aligned rows, ragged blocks of them
        ((19, 23), (11, 47), "bfloat16"),  # every alignment of a row
        ((9, 301), (3, 3), "float32"),  # b is tiny
        ((2, 3), (9, 1301), "float16"),  # a is tiny, and b takes several programs
        ((3, 2, 27), (2, 3, 21), "float32"),
        ((5000,), (3,), "float32"),
    ],
)
def test_rows_longer_than_a_tile(a_shape, b_shape, dtype):
    args = normal(0, a_shape, dtype), normal(1, b_shape, dtype)
    actual = run(with_gradients(po.kron), *args, backend="triton", kernels=2)
    expected = run(with_gradients(po.kron), *args, backend="reference")
    assert_equal(actual[0], expected[0])
    assert_close(actual[1], expected[1], tolerance(dtype))


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_64_bit_dtypes(dtype):
    a, b = normal(0, (3, 25), dtype, 1e8), normal(1, (5, 23), dtype, 1e8)
    with jax.enable_x64():
        assert_equal(run(po.kron, a, b, backend="triton"), np.kron(a, b))
        if dtype == "float64":
            expected = run(with_gradients(po.kron), a, b, backend="reference")
            assert_close(run(with_gradients(po.kron), a, b, backend="triton"), expected, 1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
class TestCases:
    def test_empty(self, backend):
        product, gradients = with_gradients(po.kron)(
            jnp.ones((0, 3)), jnp.ones((2, 2)), backend=backend
        )
        assert product.shape == (0, 6)
        assert_equal(gradients[1], np.zeros((2, 2)))

    def test_booleans_are_and(self, backend):
        both = np.array([True, False])
        product = run(po.kron, both, both, backend=backend)
        assert product.dtype == bool
        assert_equal(product, [True, False, False, False])

    def test_boolean_with_integer(self, backend):
        product = run(po.kron, np.array([True]), np.array([5]), backend=backend)
        assert product.dtype == jnp.int32
        assert_equal(product, [5])

    def test_python_scalar_is_weakly_typed(self, backend):
        product = po.kron(2.0, jnp.ones(3, jnp.bfloat16), backend=backend)
        assert product.dtype == jnp.bfloat16
        assert_equal(product, [2, 2, 2])

    def test_infinities_stay_in_their_own_block(self, backend):
        a, b = np.float32([1, np.inf, 2]), np.float32([1, 2, 3])
        product, (_, d_b) = run(
            lambda a, b, backend: jax.value_and_grad(
                lambda *both: po.kron(*both, backend=backend).sum(), (0, 1)
            )(a, b),
            a,
            b,
            backend=backend,
        )
        assert product == np.inf
        assert_equal(d_b, [np.inf] * 3)

    @pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)])
    def test_vmap_is_one_launch(self, backend, in_axes):
        a, b = normal(0, (3, 2, 2)), normal(1, (3, 2, 2))
        args = [each if axis == 0 else each[0] for each, axis in zip((a, b), in_axes, strict=True)]

        def mapped(a, b, backend):
            return jax.vmap(lambda a, b: po.kron(a, b, backend=backend), in_axes)(a, b)

        expected = [np.kron(*pair) for pair in zip(*np.broadcast_arrays(*args), strict=True)]
        assert_equal(run(mapped, *args, backend=backend, kernels=1), expected)


@pytest.mark.uninterpreted
def test_complex_takes_the_reference():
    a, b = np.complex64([1 + 2j, 3j]), np.complex64([[2, 1j]])
    assert_equal(po.kron(a, b), np.kron(a, b))
    with pytest.raises(po.UnsupportedError, match=r"complex64.*'reference'"):
        po.kron(a, b, backend="triton")


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "text", "b must be a numeric array"),
        (lambda: None, "b must be a numeric array"),
        (lambda: jax.random.key(0), "b must have a numeric or boolean dtype"),
        (lambda: jax.new_ref(jnp.ones(2)), r"b must be an array.*b\[\.\.\.\]"),
        (lambda: jnp.ones(2, jnp.float8_e4m3fn), "float32 and float8_e4m3fn"),
    ],
)
def test_bad_operand(backend, make, message):
    with pytest.raises(TypeError, match=message):
        po.kron(jnp.ones(2), make(), backend=backend)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    a, b = jnp.ones(65536, jnp.int8), jnp.ones(32769, jnp.int8).at[-1].set(3)
    product = run(po.kron, a.at[-1].set(2), b, backend="triton")
    assert product.size == 65536 * 32769
    last = jax.jit(lambda each: jax.lax.slice(each, (each.size - 2,), (each.size,)))
    assert_equal(last(product), [2, 6])
    del product
    product = run(po.kron, a, jnp.ones_like(b), backend="triton")
    assert product.min() == product.max() == 1


@pytest.mark.gpu
def test_gradient_offsets_past_2_to_the_31():
    def gradients(a, b, backend):
        cotangent = po.kron(a, b, backend=backend)
        return jax.vjp(lambda a, b: po.kron(a, b, backend=backend), a, b)[1](cotangent)

    a, b = normal(0, (257, 256), "bfloat16"), normal(1, (128, 257), "bfloat16")
    exact_a, exact_b = a.astype(float), b.astype(float)
    expected = exact_a * (exact_b**2).sum(), exact_b * (exact_a**2).sum()
    assert_close(run(gradients, a, b, backend="triton", kernels=2), expected, 1e-2)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((128, 128), (64, 128)),
        ((2048, 2048), (4, 4)),
        ((4, 4), (2048, 2048)),
        ((127, 131), (113, 109)),
    ],
)
def test_no_temporary_the_size_of_the_output(a_shape, b_shape):
    def vjp(a, b, cotangent):
        product, pull = jax.vjp(lambda a, b: po.kron(a, b, backend="triton"), a, b)
        return product, pull(cotangent)

    a, b = normal(0, a_shape), normal(1, b_shape)
    product = jax.eval_shape(po.kron, a, b)
    compiled = jax.jit(vjp).lower(a, b, product).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * product.size / 8
    if ON_GPU:
        cotangent = jax.random.normal(jax.random.key(0), product.shape)
        first, second = (compiled(a, b, cotangent)[1] for _ in range(2))
        jax.tree.map(assert_equal, first, second)  # deterministic


@pytest.mark.uninterpreted
def test_ptx_has_no_addition_that_ptxas_miscompiles(monkeypatch):
    split, programs = triton_calls.without_paired_adds, []
    monkeypatch.setattr(
        triton_calls,
        "without_paired_adds",
        lambda ptx: programs.append(split(ptx)) or programs[-1],
    )
    a = normal(0, (5, 2, 3, 3))
    lower_for_cuda(lambda a, b: po.kron(a, b, backend="triton"), a, a[:3])
    (ptx,) = programs
    assert "16x2" not in ptx
    assert "add.s16 x0, x0, y0;" in split("add.s16x2 \t%r94, %r92, %r93;")
