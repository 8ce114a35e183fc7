"""Every kind of operation on the path between carries, in a kernel, against `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg

import pallas_ops as po
from pallas_ops._compiler.autodiff import residuals
from pallas_ops._compiler.loop_ir import sums
from tests.rows_support import (
    assert_matches,
    by_lax,
    check,
    compiled,
    like,
    on_rows,
    on_triton,
    trained,
)
from tests.support import (
    ON_GPU,
    RECURRENT_KERNELS,
    assert_equal,
    lower_for_cuda,
    lowered_kernels,
    normal,
)

_SIZES = [0, 1e-30, 1e-6, 0.1, 0.25, 0.49999997, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 7, 9, 30, 89, 100]
_SIZES += [2**23 - 0.5, 2**23 + 1, 2**31, 1e30, np.inf]
SPECIAL = np.array([*_SIZES, *-np.array(_SIZES), np.nan])

EXACT = ["abs", "ceil", "floor", "is_finite", "neg", "round", "sign", "square"]
CLOSE = ["acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "cos", "cosh", "erf", "erfc"]
CLOSE += ["erf_inv", "exp", "exp2", "expm1", "log", "log1p", "logistic", "rsqrt", "sin", "sinh"]
CLOSE += ["sqrt", "tan", "tanh"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge", "max", "min"]
ON_BITS = ["bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right_logical"]
ON_BITS += ["shift_right_arithmetic", "add", "sub", "mul", "div", "rem"]
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


def in_a_loop(function):
    """Each result feeds its operands' carry, so that no pass can take it out of the kernel."""

    def looped(scan, *arrays):
        def step(carry, is_late):
            given, last = carry
            results = function(*given)
            never = functools.reduce(
                jnp.logical_and, [each != each + each for each in jax.tree.leaves(last)], is_late
            )
            return ([jnp.where(never, each + each, each) for each in given], results), None

        init = list(arrays), jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays))
        return scan(step, init, jnp.zeros(1, bool))[0]

    return looped


@pytest.fixture(params=RECURRENT_KERNELS)
def both_ways(request):
    def run(function, *arrays):
        actual = on_rows(in_a_loop(function), *arrays, backend=request.param)[1]
        return actual, jax.jit(function)(*arrays)

    return run


def named(names):
    return lambda *arrays: {name: getattr(lax, name)(*arrays) for name in names}


def pairs(values):
    return (each.ravel() for each in np.meshgrid(values, values))


def assert_like_xla(actual, expected, rtol):
    for name, want in expected.items():
        got, want = np.float64(actual[name]), np.float64(want)
        tiny = 4 * jnp.finfo(actual[name].dtype).tiny if rtol else 0  # subnormals may be 0
        np.testing.assert_allclose(got, want, rtol, float(tiny), err_msg=name)


@pytest.mark.parametrize(
    ("dtype", "rtol"),
    [("float32", 4e-6), ("float64", 1e-13), ("bfloat16", 8e-3), ("float16", 1e-3)],
)
def test_functions_at_special_values_and_in_their_tails(both_ways, dtype, rtol):
    with jax.enable_x64(dtype == "float64"), np.errstate(over="ignore"):
        x = SPECIAL.astype(jnp.dtype(dtype))
        assert_like_xla(*both_ways(named(EXACT), x), 0)
        # In 16 bits XLA rounds inside some of its functions.
        actual, _ = both_ways(named(CLOSE), x)
        wide = jax.jit(named(CLOSE))(x.astype(jnp.promote_types(dtype, "float32")))
        assert_like_xla(actual, jax.tree.map(lambda each: each.astype(dtype), wide), rtol)
        assert_like_xla(*both_ways(named([*COMPARISONS, "add", "sub"]), *pairs(x)), 0)
        assert_like_xla(*both_ways(named(["mul", "div", "rem", "atan2", "pow"]), *pairs(x)), rtol)


def test_values_that_cheap_formulas_miss(both_ways):
    def function(x):
        return jnp.floor(7.0 ** (x * 3)), jnp.cosh(89 * x), jnp.log(lax.erfc(4 * x))

    (power, cosh, tail), _ = both_ways(function, np.ones(1, "float32"))
    assert power == 343
    np.testing.assert_allclose([cosh[0], tail[0]], [2.2448064e38, -17.987778], rtol=1e-5)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(both_ways, dtype):
    limits = np.iinfo(dtype)
    ends = [0, 1, 2, 7, limits.bits - 1, limits.bits, 100, limits.max - 1, limits.max, limits.min]
    x = np.array([*ends, *[-1, -7, -100] * (limits.min < 0)], dtype)

    def function(x, y):
        results = named([*ON_BITS, *COMPARISONS])(x, y)
        results |= named(["neg", "sign", "clz", "population_count", "bitwise_not"])(x)
        results |= {"floor": x // y, "modulo": x % y, "cube": x**3, "abs": abs(x)}
        return results | {name: x.astype(name) for name in ["bool", "int8", "uint32", "float32"]}

    with jax.enable_x64(limits.bits == 64):
        jax.tree.map(assert_equal, *both_ways(function, *pairs(x)))


def test_floats_saturate_as_integers(both_ways):
    def function(x):
        return {name: x.astype(name) for name in ["bool", "float16", "bfloat16", *INTEGERS]}

    with jax.enable_x64():
        jax.tree.map(assert_equal, *both_ways(function, np.float32(SPECIAL)))


@pytest.mark.quick
@pytest.mark.uninterpreted
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_every_function_lowers(backend, dtype):
    def function(x):
        integers = named(ON_BITS)(x.astype("int16"), x.astype("int16") + 1)
        return (
            named(EXACT + CLOSE)(x),
            named(["rem", "atan2", "pow", "nextafter"])(x, x / 3),
            integers,
        )

    with jax.enable_x64(dtype == "float64"):
        lowered = lower_for_cuda(
            functools.partial(in_a_loop(function), functools.partial(po.scan, backend=backend)),
            jnp.ones(4, dtype),
        )
    assert lowered_kernels(lowered, backend) == 1


def _positive(m):
    return m @ m.T + jnp.eye(len(m))


def _square(h):
    return h[:9].reshape(3, 3)


def _spread(small, h):
    return jnp.resize(small, h.shape)


def _index(h):
    """Computed from the carry, and on both sides of the array's ends."""
    return h[:4].argmax() * (len(h) // 2) - 2


def _conv(h, **options):
    taps = np.float32([[[0.5, -0.25, 0.125]]])
    return lax.conv_general_dilated(h[None, None], taps, (1,), "SAME", **options)[0, 0]


def _counted(h):
    last, path = lax.scan(lambda a, b: (jnp.sin(a + b), a), h[0], h[:5])
    return h * last + path.sum()


# Each maps one row to another of its shape.
SHIFTS = {
    "roll": lambda h: jnp.roll(h, 3) - jnp.roll(h, -1) * h,
    "pad": lambda h: jnp.pad(h[1:-1], 1, constant_values=0.5) + jnp.pad(h, 1, "edge")[2:],
    "interior pad": lambda h: lax.pad(h[::2], 0.25, [(0, 1 - len(h) % 2, 1)]),
    "concatenate": lambda h: jnp.concatenate([h[4:] * 2, h[:3][::-1], h[:1]]),
    "difference": lambda h: jnp.diff(h, prepend=h[-1:]) * jnp.gradient(h),
    "cumulative": lambda h: jnp.cumsum(h) / 9 + lax.cummax(h, reverse=True) + lax.cumlogsumexp(h),
    "convolution": lambda h: _conv(h) + _conv(h, rhs_dilation=(2,)),
    "convolve": lambda h: jnp.convolve(h, h[:3], "same"),
    "pool": lambda h: lax.reduce_window(h, -jnp.inf, lax.max, (3,), (1,), "SAME"),
}
REDUCTIONS = {
    "statistics": lambda h: (h - h.mean()) / h.std() + h.max() * h.min() + (1 + h / 9).prod(),
    "softmax": lambda h: jax.nn.softmax(h) + jax.nn.logsumexp(h) - jax.nn.log_softmax(h),
    "any and all": lambda h: jnp.where((h > 1).any() ^ (h < 2).all(), h, -h) + (h > 0).sum() / 9,
    "matrix": lambda h: jax.nn.logsumexp(h[:, None] * h, 0) + (h[:, None] - jnp.roll(h, 2)).max(1),
    "all of a matrix": lambda h: h * jnp.sin(h[:, None] - 2 * h).mean(),
    "argmax": lambda h: h + jax.nn.one_hot(h.argmax(), len(h)) - h[h.argmin()],
}
INDEXING = {
    "fixed gather": lambda h: h[np.arange(len(h)) * 5 % len(h)],
    "computed gather": lambda h: h[(jnp.arange(len(h)) * 3 + _index(h)) % len(h)],
    "past the ends": lambda h: h * h[_index(h)] + h.at[_index(h)].get(mode="fill", fill_value=2),
    "dynamic slice": lambda h: _spread(lax.dynamic_slice(h, [_index(h)], [3]), h),
    "dynamic roll": lambda h: jnp.roll(h, _index(h)),
    "update": lambda h: lax.dynamic_update_slice(h, 2 * h[:3], [_index(h)]).at[1:3].mul(0.5),
    "scatter": lambda h: h.at[_index(h)].set(h[0]).at[_index(h) + 1].max(h[1]),
    "colliding scatter": lambda h: h.at[(h[:5] > 0) * 2 + _index(h)].add(h[3:8]),
}
SMALL = {
    "sort": lambda h: (
        h + _spread(jnp.sort(h[:5]) + h[jnp.argsort(h[:5])] * lax.top_k(h, 2)[0][1], h)
    ),
    "product": lambda h: _spread(_square(h) @ _square(h).T @ h[:3], h),
    "cholesky": lambda h: _spread(
        linalg.cho_solve(linalg.cho_factor(_positive(_square(h))), h[:3]), h
    ),
    "solve": lambda h: _spread(jnp.linalg.solve(_square(h) + 4 * jnp.eye(3)[::-1], h[:3]), h),
    "inverse": lambda h: _spread(jnp.linalg.inv(_positive(_square(h))), h),
    "determinant": lambda h: h * jnp.linalg.slogdet(_positive(jnp.resize(h, (4, 4))))[1] / 4,
    "complex": lambda h: abs(jnp.exp(1j * h) / (2 + h * 1j) + h.max()) + jnp.angle(3 + h * 1j),
    "inner scan": _counted,
    "long inner loop": lambda h: lax.fori_loop(
        0, 80, lambda i, x: x + jnp.sin(jnp.roll(x, 1) + i) / 99, h
    ),
}
ROWS = SHIFTS | REDUCTIONS | INDEXING | SMALL


def recurrence(row):
    def function(scan, h, xs):
        return scan(lambda h, x: (jnp.tanh(jax.vmap(row)(h)) / 2 + x, h), h, xs)

    return function


def check_row(name, size, gradients, **team):
    function, args = recurrence(ROWS[name]), (normal(0, (3, size)), normal(1, (2, 3, size)))
    if gradients and (ON_GPU or name != "long inner loop"):
        function = trained(function)
    check(function, *args, tolerance=2e-4, **team)


@pytest.mark.parametrize("name", ROWS)
def test_with_a_thread_for_each_row(name):
    check_row(name, 9, gradients=True, strategy="thread")


@pytest.mark.parametrize("name", ROWS)
def test_with_a_warp_for_each_row(name):
    check_row(name, 21, gradients=ON_GPU or name not in SMALL, strategy="warp", lanes=16)


@pytest.mark.parametrize("name", SHIFTS | REDUCTIONS | INDEXING)
def test_with_a_block_for_each_row(name):
    check_row(name, 70, gradients=ON_GPU, strategy="block")


@pytest.mark.parametrize(("size", "lanes", "stripe"), [(37, 8, 5), (250, 64, 4)])
@pytest.mark.parametrize("name", [*SHIFTS, "softmax", "computed gather"])
def test_with_neighbours_in_one_lane(name, size, lanes, stripe):
    check_row(name, size, gradients=ON_GPU, lanes=lanes, stripe=stripe)


@pytest.mark.parametrize("size", [4095, 4096])
@pytest.mark.parametrize("name", ["roll", "pad", "cumulative", "convolution", "softmax"])
def test_the_longest_vectors(name, size):
    check_row(name, size, gradients=ON_GPU, strategy="block", lanes=512, stripe=1)


@pytest.mark.parametrize("strategy", ["thread", "warp", "block"])
def test_argmax_with_ties_and_nans(strategy):
    def function(scan, h):
        def step(h, _):
            first, least = h.argmax(1), h.argmin(1)
            return jnp.where(jnp.arange(70) == first[:, None], h.min(), h), (first, least)

        return scan(step, h, length=3)[1]

    h = np.float32(np.random.default_rng(0).integers(-1, 2, (2, 70)))
    h[1, [40, 66]] = np.nan
    for row in (*h, np.full(70, -np.inf, "float32")):
        check(function, row[None], strategy=strategy)


@pytest.mark.parametrize("strategy", ["warp", "block"])
@pytest.mark.parametrize("least", [-np.inf, -1e30])
def test_padding_lanes_reach_no_value_or_gradient(strategy, least):
    def function(scan, transitions, emissions):
        def step(alpha, emission):
            alpha = jax.nn.logsumexp(alpha[:, None] + transitions, 0) + emission
            return alpha, (alpha.max(), jnp.log(jnp.exp(alpha - alpha.max()).sum()))

        return scan(step, jnp.full(37, least).at[0].set(-1e3), emissions)[1]

    transitions = np.where(np.eye(37, k=3), least, normal(0, (37, 37))).astype("float32")
    transitions[0, 3] = 0
    _, gradients = check(
        trained(function), transitions, normal(1, (3, 37)) - 500, strategy=strategy, tolerance=1e-3
    )
    assert all(np.isfinite(each).all() for each in gradients)


@pytest.mark.parametrize("size", [(5, 7), (33, 20), (128, 128)])
def test_a_matrix_state_that_is_read_along_both_axes(size):
    def function(scan, keys, values):
        def step(state, inputs):
            key, value = inputs
            error = value - jnp.einsum("bk,bkv->bv", key, state)
            back = jnp.einsum("bkv,bv->bk", state, value)
            return 0.9 * state + (key + jnp.tanh(back))[:, :, None] * error[:, None], error

        return scan(step, jnp.zeros((2, *size)), (keys, values))

    keys, values = (normal(n, (3, 2, n), scale=n**-0.5) for n in size)
    check(trained(function), keys, values, kernels=2)


def delta_rule(scan, queries, keys, values, reverse=False):
    def step(state, inputs):
        query, key, value = inputs
        error = value - jnp.einsum("bk,bkv->bv", key, state)
        state += key[:, :, None] * error[:, None]
        return state, (jnp.einsum("bk,bkv->bv", query, state), jnp.log(0 * error))

    _, rows, size = keys.shape
    last, (outputs, _) = scan(
        step, jnp.zeros((rows, size, size)), (queries, keys, values), reverse=reverse
    )
    return last, outputs


@pytest.mark.parametrize(("length", "reverse"), [(8, False), (11, True)])
def test_a_matrix_state_is_saved_only_now_and_then(monkeypatch, length, reverse):
    monkeypatch.setattr(residuals, "_CHECKPOINTS", 2)
    monkeypatch.setattr(residuals, "_LEAST_CHECKPOINTED", 0)
    args = [normal(seed, (length, 2, 16), scale=0.2) for seed in range(3)]
    check(trained(functools.partial(delta_rule, reverse=reverse)), *args, kernels=3, lanes=16)


def by_pairs(scan, w, xs):
    def step(h, x):
        return (jnp.tanh(x + (h[:, :, None] * w).sum(1)),) * 2

    return scan(step, xs[0], xs)


def synapses(scan, weights, xs):
    """A liquid time-constant cell, with a sigmoid for each pair of neurons."""
    gain, threshold, strength, rest = weights

    def step(v, x):
        open_ = strength**2 * jax.nn.sigmoid(gain * (v[..., None] - threshold))
        return ((v + x + (open_ * rest).sum(1)) / (2 + open_.sum(1)),) * 2

    return scan(step, xs[0], xs)


@pytest.mark.parametrize(("function", "shape"), [(by_pairs, (256, 256)), (synapses, (4, 64, 64))])
def test_gradients_too_large_for_a_row_are_summed_after_the_loop(function, shape):
    weights, xs = normal(0, shape, scale=0.1), normal(1, (3, 2, shape[-1]))
    check(trained(function), weights, xs, kernels=2)


@pytest.mark.uninterpreted
def test_a_broadcast_leaves_the_loop_before_it_is_repeated():
    gradient = jax.grad(lambda *args: by_pairs(on_triton, *args)[1].sum())
    w, xs = like(256, 256), like(64, 4, 256)
    _, backward = po.explain(gradient)(w, xs)
    assert backward.backend == "triton"
    assert backward.bytes < 32 * xs.size  # and not 256 floats for each


@pytest.mark.parametrize("is_cell", [False, True])
def test_only_a_cell_copies_its_states_from_its_outputs(is_cell):
    def loss(w, xs):
        def step(h, x):
            return (jnp.sin(x + h @ w if is_cell else x * h),) * 2

        return po.scan(step, xs[0], xs, backend="triton")[1].sum()

    program = jax.make_jaxpr(jax.grad(loss, (0, 1)))(like(32, 32), like(5, 4, 32))
    assert ("concatenate" in str(program)) == is_cell


@pytest.mark.gpu
@pytest.mark.parametrize("size", [24, 128])
def test_training_a_matrix_state_takes_no_more_memory_than_lax_scan(size):
    ours, theirs = (
        compiled(trained(delta_rule), scan, *[like(512, 32, size)] * 3).memory_analysis()
        for scan in (po.scan, lax.scan)
    )
    assert ours.temp_size_in_bytes <= theirs.temp_size_in_bytes


@pytest.mark.parametrize(
    "dtype", ["float64", "complex64", "complex128", "bfloat16", "int64", "uint8"]
)
@pytest.mark.parametrize("strategy", ["thread", "warp", "block"])
def test_every_width_of_type_crosses_lanes(dtype, strategy):
    def function(scan, h):
        return scan(
            lambda h, _: (jnp.roll(h, 1) - h[::-1] + (h[:40] - h[1:]).sum(dtype=dtype), h),
            h,
            length=2,
        )

    with jax.enable_x64("64" in dtype or "128" in dtype):
        h = np.random.default_rng(0).integers(0, 3, 41) * (2**40 + 1 if dtype == "int64" else 1)
        h = (h * (1 + 2j) if "complex" in dtype else h).astype(jnp.dtype(dtype))
        actual = on_rows(function, h, strategy=strategy)
        assert_matches(actual, by_lax(function, h), 0)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-7), ("float64", 1e-15)])
def test_a_tables_gradient_is_exact_in_any_order(dtype, rtol):
    def total(places, terms):
        numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
        return sums.scatter_add(jnp.zeros((6, 3), dtype), places[:, None], terms, numbers, "drop")

    places = np.arange(3000) % 5 * 3 // 2  # so one place gets nothing, and one is out of range
    terms = abs(normal(0, (3000, 3), dtype)) * np.array([1e-30, 1, 1e30], dtype)
    terms[[0, 1, 2, 7], 1] = np.inf, np.nan, np.inf, -np.inf
    expected = np.zeros((7, 3), np.longdouble)
    with jax.enable_x64(dtype == "float64"), np.errstate(invalid="ignore"):
        np.add.at(expected, places, terms)
        actual = jax.jit(total)(places, terms)
        assert_equal(jax.jit(total)(places[::-1], terms[::-1]), actual)
    np.testing.assert_allclose(actual, np.float64(expected[:6]), rtol)


def test_gradients_of_shared_parameters_are_the_same_at_every_run():
    def function(scan, table, w, tokens):
        def step(h, token):
            return jax.nn.logsumexp(h[:, :, None] + w, 1) + table[token], None

        return scan(step, jnp.zeros((rows, 12)), tokens.astype(int))[0]

    rows, steps = (512, 64) if ON_GPU else (5, 3)
    tokens = np.float32(np.random.default_rng(0).integers(0, 7, (steps, rows)))
    args = normal(0, (7, 12)), normal(1, (12, 12)), tokens
    program = jax.jit(functools.partial(trained(function), on_triton))
    first = on_rows(trained(function), *args, kernels=2)
    assert_matches(first, by_lax(trained(function), *args), 1e-3)
    first = program(*args)
    for _ in range(20 if ON_GPU else 1):
        jax.tree.map(assert_equal, program(*args), first)
