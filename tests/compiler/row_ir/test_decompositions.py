"""Each decomposition, taken all the way down to core primitives, against what it replaces."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from jax import lax
from jax._src.lax.linalg import geqp3, geqrf
from jax._src.random import philox2x32, philox4x32, prng, threefry4x32
from jax.extend.core import Literal, jaxpr_as_fun
from jax.scipy import linalg, stats

from pallas_ops._compat import compat
from pallas_ops._compiler.row_ir.decompositions import (
    expansion,
    join,
    on_parts,
    part_dtypes,
    separate,
    why_too_large,
)

CORE = """
    add add_any sub mul div rem neg abs sign max min and or xor not shift_left shift_right_logical
    shift_right_arithmetic eq ne lt le gt ge select_n clamp convert_element_type
    bitcast_convert_type floor ceil round is_finite exp exp2 expm1 log log1p logistic sin cos tan
    asin acos atan atan2 sinh cosh tanh asinh acosh atanh sqrt rsqrt cbrt pow erf erfc lgamma
    nextafter clz population_count broadcast_in_dim reshape squeeze transpose slice pad concatenate
    rev split stack unstack iota reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or
    reduce_xor dot_general gather scatter scatter-add scatter-sub scatter-mul scatter-min
    scatter-max dynamic_slice dynamic_update_slice
"""
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
IDENTITIES = ("copy", "stop_gradient", "optimization_barrier")
ROWS = 23  # the batch axis: no other axis in these tests has this size
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]


def evaluate(jaxpr, operands):
    """Runs a jaxpr on lists of parts, with core primitives alone."""
    values = {
        var: separate(jnp.asarray(value))
        for var, value in zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)
    }
    values.update(zip(jaxpr.jaxpr.invars, operands, strict=True))

    def read(var):
        is_literal = isinstance(var, Literal)
        return separate(jnp.asarray(var.val, var.aval.dtype)) if is_literal else values[var]

    for eqn in jaxpr.jaxpr.eqns:
        results = evaluate_equation(eqn, [read(var) for var in eqn.invars])
        for var, parts in zip(eqn.outvars, results, strict=True):
            wanted = [(var.aval.shape, dtype) for dtype in part_dtypes(var.aval.dtype)]
            assert [(part.shape, part.dtype) for part in parts] == wanted, eqn
            values[var] = parts
    return [read(var) for var in jaxpr.jaxpr.outvars]


def evaluate_equation(eqn, operands):
    name = eqn.primitive.name
    if name in IDENTITIES:
        return operands
    if name in CALLS:
        return evaluate(eqn.params[CALLS[name]], operands)
    if name == "scan":
        return evaluate_scan(eqn, operands)
    if expand := expansion(eqn):
        return evaluate(jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars)), operands)
    if function := on_parts(eqn):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
        results = evaluate(jaxpr, [[part] for parts in operands for part in parts])
        return jax.tree.unflatten(jax.tree.structure(shapes), [part for (part,) in results])
    assert name in CORE.split(), eqn
    arrays = [array for (array,) in operands]
    results = eqn.primitive.bind(*arrays, **eqn.params)
    results = results if eqn.primitive.multiple_results else [results]
    if any(ROWS in array.shape for array in arrays):
        assert all(result.shape.count(ROWS) == 1 for result in results), f"{eqn} mixes rows"
    if name == "bitcast_convert_type":
        assert results[0].shape == arrays[0].shape
    if name == "pow":
        assert arrays[0].dtype == arrays[1].dtype
    return [[result] for result in results]


def evaluate_scan(eqn, operands):
    consts, carries, length, reverse, *_ = compat.scan_layout(eqn)

    def step(carry, x):
        results = evaluate(eqn.params["jaxpr"], [*operands[:consts], *carry, *x])
        return results[:carries], results[carries:]

    start, xs = operands[consts : consts + carries], operands[consts + carries :]
    last, stacked = lax.scan(step, start, xs, length, reverse)
    return [*last, *stacked]


def run_both(function, *args):
    """The results of a function, decomposed and as JAX computes them, by their path."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(shapes)]

    def decomposed(*args):
        results = evaluate(jaxpr, [separate(arg) for arg in args])
        return list(map(join, results, [aval.dtype for aval in jaxpr.out_avals]))

    def to_numpy(x):
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return np.asarray(jax.random.key_data(x))
        is_narrow = x.dtype in (jnp.bfloat16, jnp.float16)
        return np.asarray(x).astype(np.float32) if is_narrow else np.asarray(x)

    return [
        dict(zip(paths, map(to_numpy, jax.jit(each)(*args)), strict=True))
        for each in (decomposed, jaxpr_as_fun(jaxpr))
    ]


def check(function, *args, rtol=0.0, atol=0.0):
    """With no tolerance, the signs of zeros must agree too."""
    results, wanted = run_both(function, *args)
    for path, result in results.items():
        if result.dtype.kind in "fc" and (rtol or atol):
            np.testing.assert_allclose(result, wanted[path], rtol, atol, err_msg=path)
            continue
        np.testing.assert_array_equal(result, wanted[path], err_msg=path)
        if result.dtype.kind == "f":
            assert (np.signbit(result) == np.signbit(wanted[path]))[result == 0].all(), path


def normal(*shape, dtype=np.float32, seed=0):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def awkward(*shape, dtype=np.float32, seed=0):
    """Few distinct values, so many ties, with NaNs in some rows."""
    odds = np.array([3, 3, 3, 3, 1, 1, 0.4, 0.4, 3])
    values = np.random.default_rng(seed).choice(
        [*SPECIAL, -np.nan, 2.5], shape, p=odds / odds.sum()
    )
    return values.astype(dtype)


def integers(*shape, dtype, seed=0):
    info = np.iinfo(dtype)
    values = np.random.default_rng(seed).integers(info.min, info.max, shape, dtype, endpoint=True)
    values.flat[:3] = info.min, info.max, 0
    return values


def equation(function, *args):
    return jax.make_jaxpr(function)(*args).eqns[-1]


def tolerance(dtype, units):
    return units * float(jnp.finfo(dtype).eps)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.mark.quick
def test_tiles_and_selects():
    def function(x, z):
        return {
            "tile": [jnp.tile(x, (1, 3)), jnp.tile(z, (2, 1, 2))],
            "frexp": jnp.frexp(x),
            "select": jnp.select([x > 1, x < 0], [x, -x], 5.0),
        }

    z = (normal(ROWS, 4, dtype=np.complex64) * 8).round()
    check(function, normal(ROWS, 4), z)


def test_a_choice_of_platform_takes_cuda_or_else_the_default():
    def function(x):
        return [
            lax.platform_dependent(x, cpu=jnp.sin, cuda=jnp.negative, default=jnp.cos),
            lax.platform_dependent(x, cpu=jnp.sin, default=jnp.negative),
        ]

    for (result,) in evaluate(jax.make_jaxpr(function)(2.0), [[jnp.float32(2)]]):
        assert result == -2
    assert expansion(equation(lambda x: lax.platform_dependent(x, cpu=jnp.sin), 2.0)) is None


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x: lax.linalg.lu(x[:33, :33]), "is larger than 32 x 32"),
        (lambda x: lax.linalg.qr(x[:33]), "is larger than 32 on its shorter side"),
        (lambda x: geqrf(jnp.tile(x[:, :9], (40, 1))), "is larger than 32,768 elements"),
        (lambda x: lax.linalg.ormqr(x, x[0, :33], x), "is larger than 32 on its shorter side"),
        (lax.sort, "orders more than 32 elements"),
        (lambda x: lax.top_k(x, 11), "picks more than 10 of 100 elements"),
        (
            lambda x: lax.reduce_window(x, 0.0, lax.add, (9, 9)),
            "has a window of more than 64 elements",
        ),
        (lambda x: lax.cond(True, lambda: jax.debug.print("effect"), lambda: None), None),
        (lambda x: lax.igamma(x, x), None),
        (lambda x: lax.pow(x, x), None),
        (lambda x: lax.bitcast_convert_type(x, np.int32), None),
        (lambda x: jax.random.split(jax.random.key(0, impl="rbg")), None),
    ],
)
def test_what_has_no_decomposition(function, why):
    eqn = equation(function, np.ones((100, 100), np.float32))
    assert (expansion(eqn), on_parts(eqn), why_too_large(eqn)) == (None, None, why)


@pytest.mark.parametrize(
    ("function", "is_left"),
    [
        (lambda x: lax.linalg.lu(x[:16, :16]), False),
        (lambda x: lax.linalg.lu(x[:17, :2]), True),
        (lax.linalg.cholesky_p.bind, True),
        (lambda x: lax.linalg.triangular_solve(x[:2, :2], x[:, :2]), False),
        (lambda x: lax.linalg.triangular_solve(x, x), True),
        (lambda x: lax.linalg.lu_pivots_to_permutation(x[0, :2].astype(int), 17), True),
        (lambda x: lax.linalg.qr(x[:2, :2]), True),
        (lambda x: lax.linalg.householder_product(x, x[0]), True),
        (lambda x: lax.conv(x[None], x[None, :, :3], (1,), "SAME"), True),
    ],
)
def test_what_is_left_to_xla_off_the_path_between_carries(function, is_left):
    eqn = equation(function, np.ones((17, 17), np.float32))
    assert expansion(eqn)
    assert (expansion(eqn, is_core=False) is None) == is_left


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_factorisations_and_triangular_solves(dtype):
    def function(a, definite, b):
        results = {
            "cholesky": lax.linalg.cholesky(definite, symmetrize_input=False),
            "lu": [lax.linalg.lu(part) for part in (a, a[:, :2], a[:, :, :2], a[:, :1, :1])],
        }
        names = ["left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"]
        for flags in itertools.product([False, True], repeat=5):
            if flags[3] == (dtype == np.complex64 and flags[0] != flags[4]):
                options = dict(zip(names, flags, strict=True))
                right = b if flags[0] else b.mT
                results[str(options)] = lax.linalg.triangular_solve(a[:, 1:, 1:], right, **options)
        return results

    a = normal(ROWS, 4, 4, dtype=dtype)
    definite = np.tril(a @ a.mT.conj() + np.eye(4, dtype=dtype))
    definite[0, 3, 3], definite[1] = -1, 0
    a[0, :, 0] = 0
    a[1, :, 0] = [1, -2, 2, -2]
    # cuBLAS takes other pivots than LAPACK where a matrix is singular or complex.
    with jax.default_device(jax.devices("cpu")[0]):
        check(function, a, definite, normal(ROWS, 3, 2, dtype=dtype), rtol=1e-4, atol=1e-5)


def test_the_largest_unrolled_matrices(x64):
    def function(a):
        return lax.linalg.lu(a), jnp.linalg.cholesky(a @ a.mT)

    check(function, normal(2, 16, 16, dtype=np.float64), atol=1e-10)


@pytest.fixture
def lapack(x64):
    """A GPU's libraries take other pivots, and treat zeros and NaNs otherwise."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize(("size", "dtype"), [(17, np.complex128), (32, np.float64)])
def test_larger_factorisations(size, dtype, lapack):
    def function(a, definite):
        parts = [a, a[:, :, :2], a[:, :9]] if size == 17 else [a]
        return {
            "cholesky": lax.linalg.cholesky(definite, symmetrize_input=False),
            "lu": [lax.linalg.lu(part) for part in parts],
        }

    a = normal(ROWS, size, size, dtype=dtype)
    unread = np.triu(np.full((size, size), np.nan), 1)
    definite = a @ a.mT.conj() + np.eye(size) + unread
    definite[0, 12, 12], definite[1] = -1, 0
    a[0, :, 0], a[1] = 0, 0
    # The first swap moves row 0 below row 2, which then wins their tie.
    a[2, :, :2] = 0
    a[2, 5, 0], a[2, 0, 1], a[2, 2, 1] = 1, 2, -2
    check(function, a, definite, atol=1e-9)


def test_longer_permutations():
    pivots = np.random.default_rng(0).integers(np.arange(9), 20, (ROWS, 9), np.int32)
    check(lambda pivots: lax.linalg.lu_pivots_to_permutation(pivots, 20), pivots)


@pytest.mark.parametrize("lower", [False, True])
def test_larger_triangular_solves(lower, lapack):
    def function(a, b):
        options = {"left_side": lower, "transpose_a": not lower, "unit_diagonal": lower}
        return lax.linalg.triangular_solve(a, b if lower else b.mT, lower=lower, **options)

    a = np.tril(normal(ROWS, 18, 18, dtype=float) / 4 + 2 * np.eye(18))
    a += np.triu(np.full((18, 18), np.nan), 0 if lower else 1)
    check(function, a if lower else a.mT, normal(ROWS, 18, 9, dtype=float), atol=1e-12)


@pytest.mark.parametrize(
    ("height", "length", "dtype"),
    [
        pytest.param(5, 2, np.float32, marks=pytest.mark.quick),
        (2, 4, np.complex64),
        (1, 1, np.complex64),
        (40, 9, np.complex128),
        (9, 12, np.float64),
        (1024, 32, np.float64),
    ],
)
def test_qr(height, length, dtype, lapack):
    def function(a):
        return geqrf(a), lax.linalg.qr(a, full_matrices=height < 100)

    a = normal(ROWS if height < 100 else 4, height, length, dtype=dtype)
    a[0], a[1], a[2, :, 0], a[3, 0, 0] = 0, np.triu(a[1]), 0, -0.0
    check(function, a, atol=tolerance(dtype, 1000))


@pytest.mark.parametrize(("height", "length", "dtype"), [(7, 4, np.complex128), (3, 6, np.float64)])
def test_qr_with_pivots(height, length, dtype, lapack):
    a = normal(ROWS, height, length, dtype=dtype)
    a[0], a[1], a[2, :, 0] = 0, np.eye(height, length), 0
    a[3, :, 1] *= 1e-200
    leading = np.zeros((ROWS, length), np.int32)
    leading[4, 2] = leading[5, [0, 3]] = leading[6, 1:3] = 1
    check(geqp3, a, leading, atol=1e-12)


@pytest.mark.parametrize(("count", "dtype"), [(2, np.complex128), (9, np.complex128), (0, float)])
def test_products_of_reflections(count, dtype, lapack):
    def function(a, taus, c):
        return lax.linalg.householder_product(a, taus), [
            lax.linalg.ormqr(a, taus, c if left else c.mT, left=left, transpose=transpose)
            for left, transpose in itertools.product([False, True], repeat=2)
        ]

    a, c = normal(ROWS, 11, 10, dtype=dtype) / 3, normal(ROWS, 11, 2, dtype=dtype, seed=1)
    check(function, a, normal(ROWS, count, dtype=dtype, seed=2), c, atol=1e-10)


@pytest.mark.parametrize(("length", "pivoting"), [(2, False), (9, False), (3, True)])
def test_qr_at_extremes(length, pivoting):
    """SciPy in float64 is the judge, since no square overflows there."""
    a = normal(7, 12, length)
    a[0] *= 1e30
    a[1] *= 1e-30
    a[2] *= np.geomspace(1e-30, 1e30, length)
    a[3, 1:, 0] *= 1e-30  # It is still reflected, which changes its sign.
    a[4, 0, 0] = 3e38
    a[5, :, 1] = a[5, :, 0]
    a[6, 3, 0] = np.nan
    results, _ = run_both(functools.partial(linalg.qr, mode="economic", pivoting=pivoting), a)
    q, r, *_ = results.values()
    for row in range(5):
        wanted = scipy.linalg.qr(a[row].astype(float), mode="economic", pivoting=pivoting)
        sizes = np.linalg.norm(wanted[1], axis=0)
        np.testing.assert_allclose(q[row], wanted[0], atol=1e-5)
        np.testing.assert_allclose(r[row] / sizes, wanted[1] / sizes, atol=1e-5)
    # Rounding decides where a dependent column points, so only the identities hold.
    order = results["[2]"][5] if pivoting else slice(None)
    np.testing.assert_allclose(q[5] @ r[5], a[5][:, order], atol=1e-5)
    np.testing.assert_allclose(q[5].T @ q[5], np.eye(length), atol=1e-5)
    assert np.isnan(r[6, 0, 0])


def test_what_is_built_on_qr(lapack):
    def function(a, b):
        return {
            "modes": [jnp.linalg.qr(a, mode) for mode in ("r", "raw")],
            "multiply": [linalg.qr_multiply(a, b, pivoting=each) for each in (False, True)],
            "gradient": jax.grad(lambda a: b @ jnp.linalg.qr(a)[0].sum(1))(a),
        }

    check(jax.vmap(function), normal(ROWS, 3, 2), normal(ROWS, 3), rtol=1e-4, atol=1e-5)


@pytest.mark.quick
def test_what_is_built_on_factorisations():
    def function(a, b):
        definite = a @ a.T + jnp.eye(4)
        return {
            "solve": jax.value_and_grad(lambda a: jnp.linalg.solve(a, b).sum())(definite),
            "inv": jnp.linalg.inv(definite),
            "det": (jnp.linalg.det(a), tuple(jnp.linalg.slogdet(a))),
            "cho_solve": linalg.cho_solve(linalg.cho_factor(definite), b),
            "logpdf": jax.value_and_grad(stats.multivariate_normal.logpdf, 2)(b, -b, definite),
        }

    check(jax.vmap(function), normal(ROWS, 4, 4), normal(ROWS, 4), rtol=1e-4, atol=1e-5)


@pytest.mark.quick
def test_argmax_with_ties_and_nans():
    def function(*arrays):
        return [
            search(x, axis, np.int32)
            for x in arrays
            for search in (lax.argmax, lax.argmin)
            for axis in range(1, x.ndim)
        ]

    x = awkward(ROWS, 5, 3)
    check(function, x, x.astype(jnp.bfloat16), x > 0, integers(ROWS, 128, dtype=np.uint8))


def test_cumulative_reductions():
    def function(*arrays):
        scans = [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp]
        return [
            [scan(x, 1, reverse) for scan in scans[: 5 if x.dtype == np.float32 else 2]]
            for x in arrays
            for reverse in (False, True)
        ]

    arrays = [awkward(ROWS, 5), normal(ROWS, 19, 2), normal(ROWS, 3, dtype=np.complex64)]
    check(function, *arrays, integers(2, 4096, dtype=np.int32), rtol=1e-5, atol=1e-5)


@pytest.mark.quick
def test_sorts_and_top_k():
    def function(x, small, z):
        return {
            "float": lax.sort(x),
            "keys": lax.sort((small[:, :5] > 0, x[:, :5].astype(jnp.bfloat16), z), num_keys=2),
            "complex": lax.sort(z[:, :3]),
            "one": lax.sort(x[:, :1]),
            "axis": lax.sort(small[:, :6].reshape(ROWS, 3, 2), 1),
            "top_k": [lax.top_k(y, k) for y in (x, small[:, :7]) for k in (0, 3, 6)],
            "long": lax.top_k(small, 5),
        }

    small = np.where(normal(ROWS, 40) > 1.2, integers(ROWS, 40, dtype=np.int8), np.int8(-128))
    check(function, awkward(ROWS, 7), small, normal(ROWS, 5, dtype=np.complex64).round())


def test_the_sorting_network_at_other_sizes():
    x = integers(200, 32, dtype=np.int32)
    for size in (2, 8, 13, 17, 32):
        (result,) = jax.jit(expansion(equation(lax.sort, x[:, :size])))(x[:, :size])
        np.testing.assert_array_equal(result, np.sort(x[:, :size]))


def test_reductions_by_any_function():
    def function(x, y):
        def combine(left, right):
            return left[0] + right[0], lax.max(left[1], right[1])

        initial = (np.int32(0), np.float32(-np.inf))
        return [
            lax.reduce((x, y), initial, combine, (1, 2)),
            lax.reduce((x[:, :0], y[:, :0]), initial, combine, (1,)),
            lax.reduce_window((x, y), initial, combine, (1, 2, 2), (1, 2, 1), "SAME"),
        ]

    check(function, integers(ROWS, 7, 2, dtype=np.int32), awkward(ROWS, 7, 2))


def with_gradients(function, *args):
    result, pullback = jax.vjp(function, *args)
    return result, pullback(jnp.round(result + 1))


@pytest.mark.quick
def test_convolutions_and_their_transposes():
    def function(x, kernel):
        def convolve(inputs, strides, padding, *dilations, **groups):
            numbers = ("NHWC", "HWIO", "NCHW")
            apply = lambda x, kernel: lax.conv_general_dilated(
                x, kernel, strides, padding, *dilations, dimension_numbers=numbers, **groups
            )
            return with_gradients(apply, x, kernel[:, :, :inputs])

        return [
            convolve(4, (1, 1), "SAME"),
            convolve(2, (2, 1), [(2, -1), (0, 3)], (1, 2), (2, 1), feature_group_count=2),
            convolve(1, (1, 3), "VALID", feature_group_count=4),
            convolve(4, (1, 2), "SAME", batch_group_count=2),
        ]

    check(function, normal(2, 6, 5, 4).round(), normal(3, 2, 4, 4).round(), atol=1e-6)
    signal = normal(ROWS, 1, 300)
    check(lambda x, w: lax.conv(x, w, (1,), "SAME"), signal, normal(1, 1, 5), atol=1e-5)


def test_pooling_and_its_derivatives():
    def function(x, distinct, small):
        results = []
        for initial, combine in [(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)]:
            pool = functools.partial(
                lax.reduce_window,
                init_value=initial,
                computation=combine,
                window_dimensions=(1, 3, 2),
                window_strides=(1, 2, 1),
                padding=[(0, 0), (1, 1), (0, 1)],
            )
            # XLA breaks ties in a fixed order for cotangents alone.
            results += [with_gradients(pool, x), jax.jvp(pool, [distinct], [x])]
            results.append(pool(x, base_dilation=(1, 2, 1), window_dilation=(1, 1, 2)))
        return results, lax.reduce_window(small, np.int8(-128), lax.max, (1, 3), (1, 1), "SAME")

    x = normal(ROWS, 6, 4)
    check(function, (x * 2).round(), x, integers(ROWS, 5, dtype=np.int8), atol=1e-6)


@pytest.mark.quick
def test_operations_on_bits(x64):
    def function(*arrays):
        results = {}
        for x in arrays:
            found = results[x.dtype.name] = [lax.bitcast_convert_type(x, np.uint8)]
            pairs = x.reshape(ROWS, -1, 2)
            if x.dtype.itemsize < 8:
                found.append(lax.bitcast_convert_type(pairs, f"int{16 * x.dtype.itemsize}"))
            if jnp.issubdtype(x.dtype, jnp.integer):
                found += [lax.mulhi(x, x[:, ::-1]), lax.integer_pow(x, 11), lax.square(x)]
                continue
            found += [lax.reduce_precision(x, *bits) for bits in [(5, 10), (8, 7), (4, 1), (2, 60)]]
            # With no mantissa, XLA's emitters disagree on a NaN.
            found.append(lax.reduce_precision(jnp.where(x == x, x, 0), 4, 0))
            found += [
                order.bind(x, x[:, ::-1]) for order in (lax.lt_to_p, lax.le_to_p, lax.eq_to_p)
            ]
        return results

    whole = [integers(ROWS, 8, dtype=dtype) for dtype in ("int8", "uint16", "int32", "uint64")]
    scaled = normal(ROWS, 8) * 10 ** normal(ROWS, 8, seed=1)
    floats = np.concatenate([awkward(ROWS, 8), scaled, (scaled * 4).round()], axis=1)
    check(function, *whole, *(floats.astype(dtype) for dtype in ("float16", "float32", "float64")))


def spread_of_floats(dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 61), np.linspace(0.03, 25, 400)])
    with np.errstate(over="ignore"):
        x = np.concatenate([sizes, -sizes, SPECIAL, 1 - np.geomspace(1e-15, 0.1, 30)]).astype(dtype)
    return x[~(abs(x) < jnp.finfo(dtype).tiny) | (x == 0)]


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
def test_elementwise_functions(dtype, x64):
    names = "erf_inv bessel_i0e bessel_i1e square log2 one_minus_square"
    newer = "sinpi cospi tanpi asinpi acospi atanpi exp2m1 log2p1"

    def function(x):
        known = [name for name in f"{names} {newer}".split() if hasattr(lax, name)]
        results = {name: getattr(lax, name)(x) for name in known}
        results["integer_pow"] = [lax.integer_pow(x, y) for y in (0, 1, 3, -2, 6)]
        results["pow"] = lax.pow(x, jnp.arange(len(x), dtype=np.int32) % 5 - 2)
        if hasattr(lax, "fma"):
            results["atan2pi"] = lax.atan2pi(x, x[::-1])
            results["fmuladd"] = lax.fmuladd(x, x, abs(x))
            results["polynomial"] = lax.polynomial(abs(x), [1.0, abs(x), 0.5])
        return results

    units = 4 if dtype == jnp.bfloat16 else 16
    check(function, spread_of_floats(dtype), rtol=tolerance(dtype, units))


@pytest.mark.quick
@pytest.mark.skipif(not hasattr(lax, "fma"), reason="came with JAX 0.12")
def test_fma_does_not_round_its_product():
    x, y = normal(2, 500)
    eqn = equation(lax.fma, x, y, y)
    for addend in (-x * y, normal(500, seed=1)):
        (result,) = jax.jit(expansion(eqn))(x, y, addend)
        np.testing.assert_array_equal(result, (x.astype(float) * y + addend).astype(np.float32))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_gamma_family(dtype, x64):
    """SciPy is the judge of ordinary values, since XLA loses digits near roots and poles."""

    def function(x, order):
        return lax.digamma(x), lax.polygamma(order, x), lax.zeta(order + 1.5, x)

    x = np.concatenate([np.geomspace(1e-3, 1e6, 200), np.linspace(1.4, 1.5, 41)]).astype(dtype)
    order = (np.arange(len(x)) % 4).astype(dtype)
    edges = np.array([*SPECIAL, -2, -2.5, -0.3], dtype)
    edge, edge_order = (grid.ravel() for grid in np.meshgrid(edges, [0, 1, 2, -1, 0.5, -0.5]))
    args = np.concatenate([x, edge]), np.concatenate([order, edge_order.astype(dtype)])
    x, order = x.astype(float), order.astype(int)
    truths = scipy.special.psi(x), scipy.special.polygamma(order, x)
    truths += (scipy.special.zeta(order + 1.5, x),)
    results, by_xla = run_both(function, *args)
    for (path, result), truth in zip(results.items(), truths, strict=True):
        np.testing.assert_allclose(result[: len(x)], truth, tolerance(dtype, 16), err_msg=path)
        # XLA's series is NaN at infinity, where the limit is zero.
        rest, wanted = (each[len(x) :][edge != np.inf] for each in (result, by_xla[path]))
        np.testing.assert_allclose(rest, wanted, 1e-4, err_msg=path)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions(dtype, x64):
    anywhere = "abs sign sqrt rsqrt log log1p asin acos atan asinh acosh atanh tanh tan neg conj"
    moderate = "exp expm1 cos cosh square"

    def function(z, wide):
        results = {name: getattr(lax, name)(wide) for name in anywhere.split()}
        results |= {name: getattr(lax, name)(z) for name in moderate.split()}
        results["div"] = wide / (wide * z)
        return results

    def with_more_rounding(z, w):
        binary = [lax.pow, lax.atan2, lax.mul, lax.max, lax.min]
        unary = [
            lax.sin,
            lax.sinh,
            lax.exp2,
            lax.logistic,
            jnp.log2,
            lambda z: z**-3,
            lambda z: 2 / z,
        ]
        return [each(z, w) for each in binary], [each(z) for each in unary]

    z = normal(ROWS, 20, dtype=dtype)
    wide = (normal(ROWS, 20, dtype=dtype, seed=1) * np.geomspace(1e-25, 1e25, 20)).astype(dtype)
    wide[:, 0] = z[:, 0]
    wide[:, 1] = np.exp(1j * z[:, 1].real)
    z[:, 2] *= 1e-6
    check(function, z, wide, rtol=tolerance(dtype, 16))
    check(with_more_rounding, z[:, 3:], z[:, :2:-1], rtol=tolerance(dtype, 100))


def test_complex_functions_on_axes_and_at_extremes():
    """NumPy is the judge, since it follows C99 on branch cuts."""
    names = "abs sqrt log exp arcsin arccos arcsinh arccosh arctanh tanh sinh cosh"
    reals = [0.0, -0.0, 0.5, -1.0, 1.0, 2.0, -2.0]
    z = np.array([complex(re, im) for re in reals for im in reals] + [88.9 + 0.8j], np.complex64)
    extreme = np.array([2e38 + 2e38j, 1e-30j, np.inf, -np.inf, complex(1, np.inf)], np.complex64)

    def function(library, z, extreme):
        results = {name: getattr(library, name)(z) for name in names.split()}
        return results, [getattr(library, name)(extreme) for name in names.split()[:3]]

    results, _ = run_both(functools.partial(function, jnp), z, extreme)
    with np.errstate(all="ignore"):
        truths = jax.tree.leaves(function(np, z, extreme))
    for (path, result), truth in zip(results.items(), truths, strict=True):
        for part in (np.real, np.imag):
            np.testing.assert_allclose(part(result), part(truth), 2e-6, 1e-37, err_msg=path)


def rearrangements(x, indices):
    return {
        "shape": [x[:, None, ::-1].mT, x.reshape(ROWS, 2, 2), jnp.roll(x, 1, 1), x[:, 1]],
        "pieces": [jnp.split(x, 2, 1), jnp.stack([x, x], 1), jnp.unstack(x, axis=1)],
        "gather": [x[:, indices], x.at[:, indices].get(mode="fill")],
        "scatter": x.at[:, indices].set(x[:, :3]),
        "dynamic": lax.dynamic_update_slice_in_dim(
            x, lax.dynamic_slice_in_dim(x, indices[0], 2, 1), indices[1], 1
        ),
        "select": jnp.where(indices[0] > 0, x, x[:, ::-1]),
        "compare": [x == x[:, ::-1], x != x[:, :1]],
    }


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:Casting .*complex")
def test_complex_arrays():
    def function(z, matrix, indices):
        return rearrangements(z, indices) | {
            "add": [z.at[:, indices].add(1j), z.at[:, indices].subtract(z[:, 1:]), z - z[:, :1]],
            "pad": jnp.pad(z, [(0, 0), (1, 2)], constant_values=1 + 2j),
            "casts": [z.astype(bool), z.astype(np.int32), z.real.astype(z.dtype), lax.conj(z.imag)],
            "made": [lax.complex(z.imag, np.float32(1)), lax.iota(z.dtype, 3)],
            "reduce": [z.sum(1), z.prod(1), z.max(1), z.min(1)],
            "dot": [z @ matrix, jnp.einsum("bi,ij->bj", z.real, matrix)],
        }

    z, matrix = (normal(size, 4, dtype=np.complex64).round() for size in (ROWS, 4))
    check(function, z, matrix, np.array([2, 0, 9]), atol=1e-6)


def test_complex_products_keep_their_precision():
    z = normal(2, 2, dtype=np.complex64)
    eqn = equation(functools.partial(lax.dot, precision="highest"), z, z)
    eqns = jax.make_jaxpr(on_parts(eqn))(separate(z), separate(z)).eqns
    precisions = [each.params["precision"] for each in eqns if each.primitive is lax.dot_general_p]
    assert precisions == [eqn.params["precision"]] * 4


@pytest.mark.quick
def test_arrays_of_keys():
    keys = jax.random.split(jax.random.key(0), (ROWS, 4))
    check(rearrangements, keys, np.array([2, 0, 9]))
    assert (join(separate(keys), keys.dtype) == keys).all()
    other = jax.random.key(0, impl="rbg")
    assert part_dtypes(other.dtype) == (other.dtype,)


@pytest.mark.quick
@pytest.mark.parametrize("partitionable", [True, False])
def test_random_bits(partitionable, x64):
    def draws(key, seed):
        return {
            "bits": [jax.random.bits(key, (3, 3), f"uint{bits}") for bits in (8, 16, 32, 64)],
            "scalar": jax.random.bits(key, (), np.uint32),
            "split": jax.random.key_data(jax.random.split(jax.random.clone(key), (3, 1))),
            "fold_in": jax.random.fold_in(jax.random.key_data(key), seed),
            "seed": [jax.random.key(seed.astype(dtype)) for dtype in ("int8", "int32", "int64")],
        }

    def function(keys, seeds, key):
        return jax.vmap(draws)(keys, seeds), jax.random.bits(key, (ROWS, 2), np.uint32)

    with jax.threefry_partitionable(partitionable):
        key = jax.random.key(1)
        check(function, jax.random.split(key, ROWS), integers(ROWS, dtype=np.int64), key)


@pytest.mark.skipif(not hasattr(prng, "raw_bits"), reason="came with JAX 0.12")
@pytest.mark.quick
@pytest.mark.parametrize("partitionable", [True, False])
def test_several_streams_of_bits(partitionable, x64):
    def function(key):
        draws = [prng.random_bits(key, bits, (3,), count) for bits, count in [(8, 2), (64, 2)]]
        return draws, prng.raw_bits(key, (2, 3))

    with jax.threefry_partitionable(partitionable):
        check(function, jax.random.key(0))


def test_other_hashes():
    def function(*words):
        return [
            philox2x32.philox2x32_p.bind(*words[:3]),
            philox4x32.philox4x32_p.bind(*words[:6]),
            threefry4x32.threefry4x32_p.bind(*words),
        ]

    check(function, *integers(8, ROWS, dtype=np.uint32))


def test_the_layout_of_bits_is_the_one_at_trace_time():
    key = jax.random.key(0)
    with jax.threefry_partitionable(False):
        jaxpr, wanted = jax.make_jaxpr(jax.random.split)(key), jax.random.split(key)
    (parts,) = jax.jit(lambda key: evaluate(jaxpr, [separate(key)]))(key)
    assert (join(parts, key.dtype) == wanted).all()


@pytest.mark.quick
def test_distributions():
    def function(key, logits):
        return [
            jax.random.normal(key, (ROWS, 2)),
            jax.random.categorical(key, logits),
            jax.random.randint(key, (ROWS,), 0, 10),
            jax.random.permutation(key, 4),
        ]

    check(function, jax.random.key(0), normal(ROWS, 5), rtol=1e-5)
