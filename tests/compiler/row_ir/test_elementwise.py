"""Elementwise functions and casts in a kernel, against XLA at special values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from tests.rows_support import on_rows
from tests.support import RECURRENT_KERNELS, assert_equal, lower_for_cuda, lowered_kernels

_SIZES = [0, 1e-30, 1e-6, 0.1, 0.25, 0.49999997, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 7, 9, 30, 89, 100]
_SIZES += [2**23 - 0.5, 2**23 + 1, 2**31, 1e30, np.inf]
SPECIAL = np.array([*_SIZES, *-np.array(_SIZES), np.nan])
EXACT = ["abs", "ceil", "floor", "is_finite", "neg", "round", "sign", "square"]
CLOSE = ["acos", "acosh", "asin", "asinh", "atan", "atanh", "cbrt", "cos", "cosh", "erf", "erfc"]
CLOSE += ["erf_inv", "exp", "exp2", "expm1", "log", "log1p", "logistic", "rsqrt", "sin", "sinh"]
CLOSE += ["sqrt", "tan", "tanh"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge", "max", "min"]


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


ON_BITS = ["bitwise_and", "bitwise_or", "bitwise_xor", "shift_left", "shift_right_logical"]
ON_BITS += ["shift_right_arithmetic", "add", "sub", "mul", "div", "rem"]
INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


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
