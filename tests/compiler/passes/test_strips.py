"""Reductions along a long axis, cut into strips that run in turn or side by side."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.lowering import kernel
from pallas_ops._compiler.passes.strips import mining
from pallas_ops._compiler.row_ir.ir import nested
from pallas_ops._runtime import tuning
from tests import exchanges
from tests.rows_support import (
    assert_matches,
    by_lax,
    compiled,
    fuse_on_triton,
    like,
    on_triton,
    plans,
    trained,
)
from tests.support import each_kernel, launches, lower_for_cuda, normal

STEPS, FEATURES = 3, 6


def largest_in(program):
    return max(node.size for node in nested(program.nodes))


def check(function, *args, strip, kernels=1, backend="triton", lanes=32, tolerance=3e-5):
    """Compares with `lax.scan`, and proves that so many kernels kept every value within a strip."""
    with (
        plans(strip=strip, lanes=lanes),
        mock.patch.object(kernel, "launch", side_effect=kernel.launch) as launch,
    ):
        program = compiled(function, functools.partial(po.scan, backend=backend), *args)
    programs = [call.args[1] for call in launch.call_args_list]
    stripped = [it for it in programs if any(node.op == "loop" for node in it.nodes)]
    assert len(stripped) == kernels and max(map(largest_in, stripped)) <= strip
    assert launches(program, backend) >= kernels
    assert_matches(program(*args), by_lax(function, *args), tolerance)


def check_spread(function, *args, blocks, kernels=1, backend="triton", lanes=128, tolerance=3e-5):
    """Proves that so many kernels gave each strip one of that many blocks."""
    with plans(strip=1, spread=True, lanes=lanes) as launched:
        program = compiled(function, functools.partial(po.scan, backend=backend), *args)
    spread = [plan for plan in launched if plan.strategy == "spread grid"]
    assert [(it.blocks, it.program.points.are_strips) for it in spread] == [
        (blocks, True)
    ] * kernels
    assert launches(program, backend) >= kernels
    assert_matches(program(*args), by_lax(function, *args), tolerance)
    return spread


def data(count, features=FEATURES):
    return normal(0, (count, features)), normal(1, (count,))


def descending(loss):
    def function(scan, w, *arrays):
        def step(w, _):
            value, gradient = jax.value_and_grad(loss)(w, *arrays)
            return jax.tree.map(lambda w, g: w - 0.1 * g, w, gradient), value

        return scan(step, w, None, STEPS)

    return function


@descending
def regression(w, x, y):
    return jax.nn.softplus(y * (x @ w[:, None])[:, 0]).mean()


@each_kernel
@pytest.mark.parametrize("count", [256, 240, 257, 211])
def test_a_likelihood_of_many_data(count, backend):
    check(regression, normal(2, (FEATURES,)), *data(count), strip=400, backend=backend)


@each_kernel
@pytest.mark.parametrize(("count", "blocks"), [(256, 8), (211, 6)])
def test_each_strip_may_have_a_block(count, blocks, backend):
    check_spread(regression, normal(2, (FEATURES,)), *data(count), blocks=blocks, backend=backend)


@pytest.mark.parametrize("lanes", [1, 8, 64])
def test_rows_with_data_of_their_own_and_shared_data(lanes):
    def function(scan, w, x, y):
        return jax.vmap(functools.partial(regression, scan), (0, None, 0))(w, x, y)

    args = normal(2, (3, FEATURES)), normal(0, (150, FEATURES)), normal(1, (3, 150))
    check(function, *args, strip=200, lanes=lanes)
    if lanes == 64:
        check_spread(function, *args, blocks=3)


def test_gradients_for_the_start_and_the_data():
    args = trained(regression), normal(2, (FEATURES,)), *data(200)
    check(*args, strip=400, kernels=2)
    check_spread(*args, blocks=5, kernels=2)


def test_a_reduction_that_reads_an_earlier_one():
    def function(scan, w, x):
        def step(w, _):
            scores = x @ w
            weights = jax.nn.softmax(scores / scores.std())
            return w + weights @ x, ((scores > 0).any(), scores.min())

        return scan(step, w, None, STEPS)

    check(function, normal(2, (FEATURES,)), data(203)[0], strip=400)
    check_spread(function, normal(2, (FEATURES,)), data(203)[0], blocks=6)


def test_a_maximum_that_is_compared_with_its_terms_stays_whole():
    function = descending(lambda w, x: jnp.sin(x @ w).max())
    args = normal(2, (FEATURES,)), data(200)[0]
    with mock.patch.object(mining, "Strips", side_effect=mining.Strips) as made, plans(strip=200):
        actual = compiled(function, on_triton, *args)(*args)
    assert not made.called
    assert_matches(actual, by_lax(function, *args))


def test_integers_products_and_flags():
    def function(scan, state, x):
        def step(state, _):
            count, scale = state
            mixed = x * (count + 1)
            count = (mixed % 7).sum() + lax.reduce_xor(mixed, [0]) % 5 + (mixed != 3).all()
            return (count % 100, scale * (1 + 1e-3 * jnp.sin(mixed * scale)).prod()), None

        return scan(step, state, None, STEPS)[0]

    args = (np.int32(1), np.float32(0.1)), np.arange(300, dtype="int32") % 17
    check(function, *args, strip=64)
    check_spread(function, *args, blocks=6)


def test_all_pairs_of_a_carried_vector():
    def function(scan, x):
        return scan(lambda x, _: (x + jnp.sin(x[:, None] - x).mean(1), None), x, None, STEPS)[0]

    check(function, normal(0, (70,)), strip=70 * 32)


def test_a_minibatch_from_xs_and_one_that_is_drawn():
    def function(scan, w, batches, table, key):
        def step(state, batch):
            w, key = state
            key = jax.random.fold_in(key, (w[0] > 0).astype("int32"))
            drawn = table[jax.random.randint(key, (len(batch),), 0, len(table))]
            return (w - jnp.tanh(batch @ w) @ drawn / len(batch), key), None

        return scan(step, (w, key), batches)[0]

    arrays = normal(2, (FEATURES,)), normal(0, (STEPS, 100, FEATURES)), normal(1, (9, FEATURES))
    check(function, *arrays, jax.random.key(0), strip=200)
    check_spread(function, *arrays, jax.random.key(0), blocks=2)


def test_xs_are_cut_for_all_steps_at_once():
    def function(w, batches):
        return on_triton(lambda w, x: (w - jnp.tanh(x @ w) @ x / 100, None), w, batches)[0]

    with plans(strip=200):
        assert "stablehlo.while" not in lower_for_cuda(
            function, like(FEATURES), like(50, 100, FEATURES)
        )


def test_data_that_a_while_loop_closes_over():
    def function(scan, w, x):
        def solve(w, _):
            def turn(state):
                return state[0] + 1, state[1] - jnp.tanh((2 * x) @ state[1]) @ x / len(x)

            return lax.while_loop(lambda it: it[0] < 1 + (it[1][0] > 0), turn, (0, w))[1], None

        return scan(solve, w, None, STEPS)[0]

    check(function, normal(2, (FEATURES,)), data(150)[0], strip=200)
    check_spread(function, normal(2, (FEATURES,)), data(150)[0], blocks=3)


def test_a_sum_in_bfloat16_is_rounded_once():
    def function(scan, w, x):
        def step(w, _):
            return jnp.dot(x, x * w, preferred_element_type="bfloat16") / 4096, w

        return scan(step, w, None, STEPS)

    # Past 256, adding a strip's 32 to a bfloat16 total would soon be lost.
    check(function, jnp.bfloat16(1 + 2**-7), jnp.ones(4096, "bfloat16"), strip=32, tolerance=0)


def test_an_output_for_each_datum_is_computed_after_the_loop():
    def function(scan, w, x):
        def step(w, _):
            scores = jnp.tanh(x @ w)
            return w - scores @ x / len(x), scores

        return scan(step, w, None, STEPS)

    check(function, normal(2, (FEATURES,)), data(300)[0], strip=200)


@pytest.mark.parametrize(("count", "blocks"), [(128, 4), (151, 4)])
def test_a_network_trains_on_tensor_cores_in_strips(count, blocks):
    @descending
    def function(w, x):
        return (jnp.tanh(jnp.tanh(x @ w[0] + w[1]) @ w[2]) ** 2).mean()

    weights = normal(0, (16, 32)) / 4, normal(1, (32,)), normal(2, (32, 16)) / 4
    check(function, weights, normal(3, (count, 16)), strip=2048, lanes=128)
    (plan,) = check_spread(function, weights, normal(3, (count, 16)), blocks=blocks)
    assert plan.program.matmuls


def test_blocks_send_one_gradient_for_weights_that_are_used_twice():
    @descending
    def function(w, x):
        return (jnp.tanh(jnp.tanh(x @ w) @ w) ** 2).mean() + (w**2).sum() / 100

    (plan,) = check_spread(
        function, normal(0, (32, 32)) / 6, normal(1, (128, 32)), blocks=4, lanes=256
    )
    assert sum(it.size for it in plan.program.nodes if it.op == "gathered") == 4 * (32 * 32 + 1)


def test_a_wait_that_gives_up_leaves_the_steps_to_xla(monkeypatch):
    lookup = tuning.lookup
    impatient = lambda *names: lookup(*names) | ({"patience": 0} if names[-1] == "spread" else {})
    monkeypatch.setattr(tuning, "lookup", impatient)
    check_spread(regression, normal(2, (FEATURES,)), *data(130), blocks=4)


def test_a_kernel_is_as_long_for_four_times_the_data():
    def scalars(count):
        with plans() as launched:
            args = like(128, 5), like(128, count, 5), like(128, count)
            lower_for_cuda(jax.vmap(functools.partial(regression, on_triton)), *args)
        (plan,) = launched
        return plan.scalars

    assert scalars(128 * 1024) == scalars(32 * 1024)


def test_a_value_that_the_next_step_needs_whole_is_still_refused():
    def function(x):
        return lax.scan(lambda x, _: (jnp.tanh(x @ x.sum(0)[:, None] + x), None), x, None, 100)[0]

    with pytest.raises(po.UnsupportedError, match=r"too (many|large) to keep on chip"):
        lower_for_cuda(fuse_on_triton(function), like(2_000_003, 6))


@pytest.mark.parametrize("is_spread", [False, True])
def test_the_sanitizers_cases_agree_with_numpy(is_spread):
    exchanges.check_strips(is_spread)
