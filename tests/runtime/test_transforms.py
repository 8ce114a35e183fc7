"""Every operator under every transform: the reference's values, from a program with the kernels."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.sparse.linalg import gmres

import pallas_ops as po
from tests.subjects import GRU, KERNELS, KRON, LINEAR_IN_ROWS, SUBJECTS, THOROUGH, TRITON_KERNELS
from tests.support import (
    ON_GPU,
    assert_close,
    assert_same_types,
    launches,
    lower_for_cuda,
    lowered_kernels,
    run,
)


def loss(f):
    return lambda *args: (f(*args) ** 3).sum()


def grad(f):
    return jax.value_and_grad(loss(f), (0, 1))


def jvp(f):
    return lambda *args: jax.jvp(f, args, args)


def scanned(f):
    def twice(rows, weights):
        return lax.scan(lambda rows, _: (rows / 2, f(rows, weights)), rows, length=2)[1]

    return twice


def transposed_linearization(f):
    def function(*args):
        result, linear = jax.linearize(f, *args)
        return jax.linear_transpose(linear, *args)(result)

    return function


def over_rows(f):
    return jax.vmap(f, (0, None))


def over_weights(f):
    return jax.vmap(f, (None, 0))


# name: (transform, the fewest kernels in the program, extra axes of the rows and of the weights)
TRANSFORMS = {
    "jit": (jax.jit, 1),
    "grad": (grad, 2),
    "grad_of_rows": (lambda f: jax.value_and_grad(loss(f)), 2),
    "jvp": (jvp, 1),
    "jacrev": (lambda f: jax.jacrev(lambda *args: (f(*args)[0] ** 2).sum(0), (0, 1)), 2),
    "hessian": (lambda f: jax.hessian(loss(f), 1), 1),
    "grad_of_grad": (lambda f: grad(lambda *args: grad(f)(*args)[1][1]), 1),
    "grad_of_jvp": (lambda f: grad(lambda *args: jnp.add(*jvp(f)(*args))), 2),
    "linear_transpose": (transposed_linearization, 2),
    "checkpoint": (lambda f: grad(jax.checkpoint(f)), 2),
    "scan": (lambda f: grad(scanned(f)), 2),
    "scan_of_checkpoint": (lambda f: grad(scanned(jax.checkpoint(f))), 2),
    "hessian_of_scan": (lambda f: jax.hessian(loss(scanned(f)), 1), 1),
    "vmap_of_grad": (lambda f: over_rows(grad(f)), 2, (3,)),
    "grad_of_vmap": (lambda f: grad(over_rows(f)), 2, (3,)),
    "vmap_of_weights": (lambda f: grad(over_weights(f)), 2, (), (2,)),
    "vmap_of_each": (lambda f: grad(over_weights(over_rows(f))), 2, (3,), (2,)),
    "vmap_of_inner_axis": (lambda f: grad(over_rows(jax.vmap(f, (1, None)))), 2, (2, 3)),
    "vmap_of_nothing": (lambda f: grad(over_rows(f)), 0, (0,)),
}
QUICK = ["grad", "hessian", "vmap_of_each"]
# Transforms reach a kernel only through its group and batch axes, so these are all it can meet.
SHAPING = ["jacrev", "grad_of_vmap", "vmap_of_each"]


def cases(wanted):
    return pytest.mark.parametrize(
        ("subject", "backend", "name"),
        [
            pytest.param(
                *each.values, name, id=f"{each.id}-{name}", marks=[*each.marks, *quick(each, name)]
            )
            for each in KERNELS
            for name in TRANSFORMS
            if wanted(*each.values, name)
        ],
    )


def quick(kernel, name):
    return [pytest.mark.quick] * (
        name == "vmap_of_each" and kernel.values[0].is_primary and "triton" in kernel.values
    )


def is_run(subject, backend, name):
    if backend == "mosaic":  # its interpreter is slow
        return name in SHAPING or (ON_GPU and name in QUICK)
    return (
        subject in THOROUGH
        or name in QUICK + SHAPING[1:] + ["jvp", "scan_of_checkpoint"] * subject.is_primary
    )


def prepare(subject, name):
    transform, kernels, *axes = TRANSFORMS[name]

    def function(*args, backend):
        return transform(functools.partial(subject.function, backend=backend))(*args)

    return function, subject.arrays(*axes), kernels


@cases(is_run)
def test_values(subject, backend, name):
    function, args, kernels = prepare(subject, name)
    actual = run(function, *args, backend=backend, kernels=None if kernels else 0)
    expected = run(function, *args, backend="reference")
    assert_same_types(actual, expected)
    assert_close(actual, expected, subject.tolerance)


@pytest.mark.uninterpreted
@cases(
    lambda subject, backend, name: (
        name == "vmap_of_each" or (name == "scan_of_checkpoint" and subject in THOROUGH)
    )
)
def test_kernels_are_in_the_cuda_program(subject, backend, name):
    function, args, kernels = prepare(subject, name)
    text = lower_for_cuda(functools.partial(function, backend=backend), *args)
    assert lowered_kernels(text, backend) >= kernels if kernels else "custom_call" not in text


@pytest.mark.parametrize(("subject", "backend"), KERNELS if ON_GPU else TRITON_KERNELS[:5])
def test_eager(subject, backend):
    function, args, _ = prepare(subject, "grad")
    assert_close(
        function(*args, backend=backend), function(*args, backend="reference"), subject.tolerance
    )


@pytest.mark.parametrize(("subject", "backend"), KERNELS[:1])
def test_with_jit_disabled(subject, backend):
    function, args, _ = prepare(subject, "grad")
    expected = function(*args, backend="reference")
    with jax.disable_jit():
        assert_close(function(*args, backend=backend), expected, subject.tolerance)


@pytest.mark.uninterpreted
@pytest.mark.parametrize(("subject", "backend"), KERNELS)
def test_strict_promotion_and_64_bit_mode(subject, backend):
    function, args, _ = prepare(subject, "grad")
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64():
        text = lower_for_cuda(functools.partial(function, backend=backend), *args)
    assert lowered_kernels(text, backend) >= 2


def each_of(subjects):
    return pytest.mark.parametrize("subject", subjects, ids=lambda each: each.name)


@each_of([*SUBJECTS, GRU])
def test_strict_promotion_in_16_bits(subject):
    args = [jnp.bfloat16(each) for each in subject.arrays()]
    for backend in "triton", "reference":
        function = grad(functools.partial(subject.function, backend=backend))
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            assert_same_types(jax.eval_shape(function, *args)[1], tuple(args))


@each_of(SUBJECTS)
def test_no_tracer_leaks(subject):
    function, args, _ = prepare(subject, "grad")
    with jax.checking_leaks():
        jaxpr = jax.make_jaxpr(functools.partial(function, backend="triton"))(*args)
    assert len(re.findall(r"= pallas_ops(_loop)?\[", str(jaxpr))) >= 2


@each_of([each for each in SUBJECTS if each.is_primary])
def test_debug_nans(subject):
    function = jax.jit(functools.partial(subject.function, backend="triton"))
    rows, weights = subject.arrays()
    with jax.debug_nans():
        assert np.isfinite(function(rows, weights)).all()
        with pytest.raises(FloatingPointError):
            function(np.full_like(rows, np.nan), weights)


@pytest.mark.parametrize("name", ["pallas_ops", "pallas_ops_loop"])
def test_debug_nans_names_the_kernel_that_made_one(name):
    functions = {
        "pallas_ops": lambda x: po.kron(x, x, backend="triton"),
        "pallas_ops_loop": lambda x: po.scan(lambda h, x: (h * x, h), 1.0, x, backend="triton"),
    }
    with jax.debug_nans(), pytest.raises(FloatingPointError, match=f"encountered in {name}\\b"):
        functions[name](np.float32([0, np.inf]))


def transposed(f):
    def function(rows, weights):
        return jax.linear_transpose(lambda rows: f(rows, weights), rows)(f(rows, weights))

    return function


def transposed_pullback(f):
    def function(rows, weights):
        result, pull = jax.vjp(f, rows, weights)
        return result, jax.linear_transpose(pull, result)((rows, weights))

    return function


@pytest.mark.parametrize(
    ("transform", "weight_axes", "kernels"),
    [
        (transposed, (), 2),
        (lambda f: transposed(over_weights(f)), (2,), 2),
        (transposed_pullback, (), 1),
    ],
    ids=["plain", "of_vmap", "of_pullback"],
)
@each_of(LINEAR_IN_ROWS)
def test_linear_transpose(subject, transform, weight_axes, kernels):
    def function(*args, backend):
        return transform(functools.partial(subject.function, backend=backend))(*args)

    args = subject.arrays((), weight_axes)
    compiled = jax.jit(functools.partial(function, backend="triton")).lower(*args).compile()
    assert launches(compiled, "triton") >= kernels
    assert_close(compiled(*args), run(function, *args, backend="reference"), subject.tolerance)


def test_what_is_not_linear_has_no_transpose():
    rows, _ = KRON.arrays()
    square = jax.linear_transpose(lambda a: po.kron(a, a, backend="triton"), rows)
    with pytest.raises((AssertionError, NotImplementedError, TypeError)):
        square(np.kron(rows, rows))


def test_gmres_and_its_gradient():
    factors = [np.float32([[2, 1], [0, 1]]), np.float32([[1, 0], [0.5, 2]])]

    def solve(b, backend):
        multiply = functools.partial(po.kron_matmul, factors, backend=backend)
        return jax.value_and_grad(lambda b: gmres(multiply, b, maxiter=1)[0].sum())(b)

    inverse, b = np.linalg.inv(np.kron(*factors)), np.float32([1, 2, 3, 4])
    assert_close(run(solve, b, backend="triton"), ((inverse @ b).sum(), inverse.sum(0)), 1e-2)
