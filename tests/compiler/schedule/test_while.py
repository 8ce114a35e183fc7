"""`while_loop` in a kernel: alone, for each row of a `vmap`, and inside other loops."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.lowering import kernel
from pallas_ops._compiler.row_ir.evaluate import evaluate
from tests.rows_support import LANES, check, check_fused, like, plans, trained
from tests.support import MOSAIC, assert_close, lower_for_cuda, lowered_kernels, normal, run

each_backend = pytest.mark.parametrize("backend", [MOSAIC, "triton"])


def collatz(n):
    def step(state):
        n, count = state
        return jnp.where(n % 2, 3 * n + 1, n // 2), count + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


@pytest.mark.quick
@each_backend
@pytest.mark.parametrize("order", ["inside", "around"])
def test_each_row_stops_when_it_is_done(backend, order):
    def function(fuse, starts):
        return (fuse(jax.vmap(collatz)) if order == "inside" else jax.vmap(fuse(collatz)))(starts)

    counts = check_fused(function, np.arange(1, 41, dtype="int32"), kernels=1, backend=backend)
    assert (counts[0], counts[5], counts[26]) == (0, 8, 111)


def escape(c):
    def goes(state):
        return (abs(state[0]) < 2) & (state[1] < 12)

    return lax.while_loop(goes, lambda state: (state[0] ** 2 + c, state[1] + 1), (c, 0))[1]


def rejection(key):
    def draw(state):
        key, sub = jax.random.split(state[0])
        return key, jax.random.randint(sub, (), 0, 10)

    return lax.while_loop(lambda state: state[1] > 2, draw, (key, 9))


def nested(n):
    def outer(state):
        return state[0] - 1, state[1] + collatz(state[0])

    return lax.while_loop(lambda state: state[0] > 0, outer, (n, 0))[1]


def up_to(n, xs):
    def step(i, state):
        return state[0] * xs[i] + 1, state[1].at[i].set(state[0])

    return lax.fori_loop(0, n, step, (xs[0], jnp.zeros(6)))


@pytest.mark.parametrize(
    ("f", "args"),
    [
        (jax.vmap(jax.vmap(escape)), [normal(0, (5, 7)) + 1j * normal(1, (5, 7))]),
        (jax.vmap(rejection), [jax.random.split(jax.random.key(0), 9)]),
        (jax.vmap(nested), [np.int32([0, 4, 1, 6])]),
        (jax.vmap(up_to), [np.int32([0, 6, 3]), normal(0, (3, 6))]),
        (jax.vmap(up_to, (None, 0)), [np.int32(4), normal(0, (3, 6))]),
        (collatz, [np.int32(1)]),
    ],
)
def test_kinds_of_state(f, args):
    check_fused(lambda fuse, *args: fuse(f)(*args), *args, kernels=1)


def relaxed(y):
    """Its predicate and its step both mix a row's elements."""
    return lax.while_loop(lambda y: jnp.ptp(y) > 0.5, lambda y: (y + jnp.roll(y, 7)) / 2, y)


@each_backend
@pytest.mark.parametrize("strategy", LANES)
def test_each_team(backend, strategy):
    def function(scan, h, xs):
        return scan(lambda h, x: (jax.vmap(relaxed)(h + x), h.max(1)), h, xs)

    scales = np.float32([[0], [0.3], [0.1]])
    check(
        function,
        np.zeros((3, 70), "f"),
        normal(0, (3, 3, 70)) * scales,
        strategy=strategy,
        backend=backend,
    )


def root(a):
    return lax.while_loop(lambda x: abs(x * x - a) > 1e-5 * a, lambda x: (x + a / x) / 2, a)


def test_forward_derivatives():
    def function(fuse, a):
        return jax.jvp(fuse(jax.vmap(root)), (a,), (jnp.ones_like(a),))

    _, slopes = check_fused(function, np.float32([4, 9, 0.25]), kernels=1)
    np.testing.assert_allclose(slopes, [1 / 4, 1 / 6, 1], rtol=1e-3)


def test_reverse_derivatives_are_refused_as_by_jax():
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(po.fuse(root, backend="triton"))(2.0)


def test_a_gradient_passes_beside_it():
    def function(scan, h, xs):
        def step(h, x):
            return h / jax.vmap(root)(lax.stop_gradient(1 + h * h)) + x, h

        return scan(step, h, xs)

    check(trained(function), normal(0, (5,)), normal(1, (4, 5)), kernels=2)


def test_the_row_programs_own_meaning():
    def launch(target, program, plan, length, reverse, in_place, *arrays):
        assert "loop while" in str(program)
        return evaluate(program, length, reverse, *arrays)

    with plans(), mock.patch.object(kernel, "launch", launch):
        check_fused(lambda fuse, n: fuse(jax.vmap(nested))(n), np.int32([5, 0, 2]), kernels=0)


def test_tensor_cores_keep_a_while_that_is_off_their_path_outside():
    def function(w, h, keys):
        def step(h, keys):
            return jnp.tanh(h @ w + jax.vmap(rejection)(keys)[1][:, None]), h

        return po.scan(step, h, keys)

    w, h, keys = like(512, 512), like(8, 512), like(99, 8, dtype=jax.random.key(0).dtype)
    assert po.explain(function, cc=90)(w, h, keys)[0].strategy == "tiles"


def test_a_solver_of_jax_scipy_joins_the_loop_around_it():
    def function(h, backend):
        solve = lambda h: jax.scipy.sparse.linalg.cg(lambda x: 2 * x + h * (h @ x), h)[0]
        return po.scan(lambda h, _: (1 + solve(h), h), h, length=3, backend=backend)

    h = jnp.arange(4.0)
    assert_close(*(run(function, h, backend=it, kernels=1) for it in ("triton", "reference")), 1e-4)


def test_explain():
    (record,) = report = po.explain(jax.vmap(root))(like(1000))
    assert (record.length, record.backend, record.strategy) == (None, "triton", "thread")
    assert str(report).splitlines()[1].split()[1] == "while"


@pytest.mark.parametrize(("shape", "strategy"), [((8, 64), "block"), ((1024, 32), "spread grid")])
def test_one_block_takes_a_sampler_only_if_it_is_small(shape, strategy):
    def arrivals(rate):
        def wait(state):
            key, time = state
            key, drawn = jax.random.split(key)
            return key, time - jnp.log(jax.random.uniform(drawn, shape)) / rate

        return lax.while_loop(lambda it: (it[1] < 1).any(), wait, (jax.random.key(0), 0 * rate))[1]

    (record,) = po.explain(arrivals)(like(*shape))
    assert record.strategy == strategy


def test_a_reason_inside_jax_has_no_empty_place():
    report = po.explain(jax.random.poisson)(jax.random.key(0), like(2048, 2048))
    assert "(in JAX's poisson)" in report[0].reasons[0] and " at  " not in str(report)


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_it_is_never_tuned_on_random_input(any_gpu, log, backend):
    with po.autotune():
        jax.eval_shape(po.fuse(jax.vmap(collatz), backend=backend), like(64, dtype="int32"))
    assert backend == "auto" or "not tuned" in log()[0]
    assert log()[-1].startswith("fuse: using triton") and "measured" not in log()[-1]


@pytest.mark.quick
@pytest.mark.uninterpreted
@each_backend
@pytest.mark.parametrize("lanes", [1, 64])
def test_it_lowers(backend, lanes):
    with plans(lanes=lanes):
        fused = functools.partial(po.fuse, backend=backend)(jax.vmap(relaxed))
        text = lower_for_cuda(fused, like(9, 70))
    assert lowered_kernels(text, backend) == 1
    assert "stablehlo.while" not in text
