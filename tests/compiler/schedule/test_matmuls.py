"""Loops whose weights change at every step, on teams with tensor cores."""

import functools
import itertools
import os
import random
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.kernel_ir import ptx
from pallas_ops._compiler.lowering import kernel
from tests import exchanges
from tests.rows_support import (
    assert_matches,
    compiled,
    like,
    plans,
    trained,
    untouched,
    without_block_barriers,
)
from tests.support import ON_GPU, each_kernel, launches, normal

optax = pytest.importorskip("optax")

FIRST = int(os.environ.get("RANDOM_STEPS_FROM", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("RANDOM_MATMULS", 8)))


def on_tensor_cores(function, *args, kernels=1, lanes=128, backend="triton", precision="highest"):
    """`function` takes `fuse` first. Proves that so many kernels ran with matmuls."""
    with (
        plans(lanes=lanes),
        mock.patch.object(kernel, "launch", side_effect=kernel.launch) as launch,
        jax.default_matmul_precision(precision),
    ):
        fused = functools.partial(function, functools.partial(po.fuse, backend=backend))
        program = jax.jit(fused).lower(*args).compile()
    assert sum(bool(call.args[1].matmuls) for call in launch.call_args_list) == kernels
    assert launches(program, backend) >= kernels
    return program(*args)


def check(function, *args, tolerance=5e-5, **options):
    actual = on_tensor_cores(function, *args, **options)
    assert_matches(actual, compiled(function, untouched, *args)(*args), tolerance)


def fusing(run):
    return lambda fuse, *args: fuse(run)(*args)


def layers(*sizes):
    shapes = enumerate(itertools.pairwise(sizes))
    return [(normal(i, it, scale=it[0] ** -0.5), normal(i, it[1:], scale=0.1)) for i, it in shapes]


def mlp(params, x):
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def squared_error(params, x):
    return jnp.mean((mlp(params, x)[:, 0] - jnp.sin(2 * x.sum(1))) ** 2)


def learning(optimiser, loss=squared_error):
    def step(carry, batch):
        value, gradients = jax.value_and_grad(loss)(carry[0], batch)
        updates, state = optimiser.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    return step


def training(optimiser, loss=squared_error):
    step = learning(optimiser, loss)
    return lambda params, batches: lax.scan(step, (params, optimiser.init(params)), batches)


OPTIMISERS = {
    "momentum": optax.sgd(0.05, 0.9),
    # With a tiny epsilon, Adam's first step is the sign of a gradient that may be only rounding.
    "clipped, decayed and scheduled": optax.chain(
        optax.clip_by_global_norm(0.1),
        optax.adamw(optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 1, 5), eps=1e-3),
    ),
}


@each_kernel
@pytest.mark.parametrize("name", OPTIMISERS)
def test_first_steps_agree_element_by_element(name, backend):
    run = fusing(training(OPTIMISERS[name]))
    check(run, layers(3, 32, 32, 1), normal(9, (3, 64, 3)), backend=backend)


@pytest.mark.parametrize(
    ("batch", "sizes", "lanes"),
    [(37, (21, 45, 19, 2), 128), (10, (9, 70, 41, 1), 256), (150, (2, 12, 10, 1), 512)],
)
def test_odd_sizes(batch, sizes, lanes):
    run = fusing(training(optax.sgd(0.05)))
    check(run, layers(*sizes), normal(9, (2, batch, sizes[0])), lanes=lanes)


def test_a_whole_run_learns_as_well_in_tf32():
    run = fusing(training(optax.adam(2e-2)))
    args = layers(1, 24, 24, 1), normal(9, (1000 if ON_GPU else 60, 32, 1), scale=0.6)
    ours = on_tensor_cores(run, *args, precision="default")[1]
    theirs = compiled(run, untouched, *args)(*args)[1]
    np.testing.assert_allclose(ours[:5], theirs[:5], rtol=1e-2)
    assert np.median(ours[-20:]) < min(2 * np.median(theirs[-20:]) + 1e-3, ours[0] / 10)


def chained(a, xs):
    """Without the reversal, each row of `a` would be a row of the loop."""
    return lax.scan(lambda a, x: ((a @ x)[::-1], None), a, xs)[0]


def test_tf32_is_rounded_to_nearest():
    """Truncation would leave both operands at 1."""
    ones = np.full((1, 32, 32), 1 + 0.75 * 2**-10, "float32")
    result = on_tensor_cores(fusing(chained), ones[0] / 32, ones, precision="default")
    np.testing.assert_allclose(result, (1 + 2**-10) ** 2, rtol=1e-6)


def test_second_derivatives_on_a_fixed_batch():
    def loss(params, x):
        curvature = jax.vmap(jax.grad(jax.grad(lambda x: mlp(params, x[None])[0])))(x)
        return jnp.mean((curvature + jnp.sin(x)) ** 2)

    def run(params, x):
        step = learning(optimiser := optax.sgd(0.01), loss)
        return lax.scan(lambda it, _: step(it, x), (params, optimiser.init(params)), length=2)

    check(fusing(run), layers(1, 24, 24, 1), normal(9, (32,)))


def test_minibatches_by_indices_that_the_step_draws():
    def run(params, data, key):
        def step(carry, _):
            key, own = jax.random.split(carry[1])
            learner, loss = learn(carry[0], data[jax.random.randint(own, (32,), 0, len(data))])
            return (learner, key), loss

        learn = learning(optimiser := optax.sgd(0.05))
        return lax.scan(step, ((params, optimiser.init(params)), key), length=3)

    check(fusing(run), layers(20, 32, 1), normal(9, (500, 20)), jax.random.key(0))


def test_epochs_of_minibatches_are_one_kernel():
    def run(params, data):
        epoch = lambda learner, scale: lax.scan(learn, learner, scale * data)
        learn = learning(optimiser := optax.sgd(0.05, 0.5))
        return lax.scan(epoch, (params, optimiser.init(params)), jnp.linspace(0.5, 1, 16))

    check(fusing(run), layers(24, 24, 1), normal(9, (3, 48, 24), scale=0.2))


def test_training_until_the_loss_is_small():
    def run(params, x):
        learn = learning(optimiser := optax.sgd(0.05))
        start = (params, optimiser.init(params)), jnp.inf
        return lax.while_loop(lambda it: it[1] > 0.3, lambda it: learn(it[0], x), start)

    check(fusing(run), layers(24, 24, 24, 1), normal(9, (32, 24)))


def test_seeds_run_side_by_side():
    params = jax.tree.map(lambda it: np.stack([it, -it, it / 2]), layers(24, 32, 1))
    run = jax.vmap(training(optax.sgd(0.05)), (0, None))
    check(fusing(run), params, normal(9, (2, 32, 24)))


def test_dropout_and_a_choice_of_updates():
    def loss(w, x, key):
        hidden = jax.nn.gelu(x @ w) * jax.random.bernoulli(key, 0.7, x.shape)
        return -jax.nn.log_softmax(hidden @ w.T)[jnp.arange(40), jnp.arange(40) % 32].mean()

    def step(carry, x):
        w, (key, own) = carry[0], jax.random.split(carry[1])
        gradient = jax.grad(loss)(w, x, own)
        return (lax.cond(x[0, 0] > 0, lambda: w, lambda: w @ w) - gradient, key), gradient.argmax()

    run = fusing(lambda w, key, xs: lax.scan(step, (w, key), xs))
    check(run, normal(0, (32, 32), scale=0.2), jax.random.key(1), normal(2, (4, 40, 32)))


def test_a_long_table_is_updated_in_place_beside_matmuls():
    def step(carry, x):
        w, table = carry
        table = table.at[w.argmax()].add(w[1, :3])
        return (jnp.tanh(w @ x + table[w.argmin(), 0]).T, table), None

    run = fusing(lambda w, table, xs: lax.scan(step, (w, table), xs))
    w, xs = normal(0, (32, 32), scale=0.2), normal(2, (3, 32, 32), scale=0.2)
    check(run, w, normal(1, (2000, 3)), xs)


@pytest.mark.uninterpreted
def test_a_long_series_with_matmuls_is_not_cut_into_pieces():
    step = lambda h, x: (((x * h) @ x.T).mean(0) + h / 2, h)
    (record,) = po.explain(lambda *args: lax.scan(step, *args))(like(32), like(50_000, 32, 32))
    assert record.strategy == "block"


def fast_weights(w, queries, keys):
    def step(w, now):
        centred = lambda y: y - y.mean(-1, keepdims=True)
        w -= jax.grad(lambda w: jnp.mean(centred(jnp.sin(now[1] @ w)) ** 2))(w)
        return w, now[0] @ w

    return lax.scan(step, w, (queries, keys))


def test_gradients_through_test_time_training():
    run = jax.vmap(fast_weights, (None, 0, 0))
    args = normal(0, (40, 40), scale=0.2), normal(1, (2, 3, 16, 40)), normal(2, (2, 3, 16, 40))
    check(trained(fusing(run)), *args, kernels=2)


def test_gradients_through_adaptation_as_in_maml():
    def run(params, tasks):
        adapted = lambda batches: training(optax.sgd(0.1))(params, batches)[0][0]
        return jax.vmap(lambda it: squared_error(adapted(it), it[0]))(tasks)

    check(trained(fusing(run)), layers(1, 32, 32, 1), normal(9, (2, 2, 16, 1)), kernels=2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_operands(dtype):
    args = (
        jnp.asarray(normal(i, it, scale=0.2), dtype) for i, it in enumerate([(32, 32), (2, 32, 32)])
    )
    check(fusing(chained), *args, tolerance=1e-2)


def test_an_infinity_stays_in_its_row_and_out_of_the_padding():
    a, xs = abs(normal(0, (30, 27))), abs(normal(1, (2, 27, 27)))
    a[29, 26] = np.inf
    check(fusing(chained), a, xs)


PRODUCTS = [
    lambda h, w, s: h @ w,
    lambda h, w, s: (w @ h.T).T,
    lambda h, w, s: h @ (h.T @ h) / len(h),
    lambda h, w, s: jax.nn.softmax(h @ h.T / 4) @ h,
    lambda h, w, s: jnp.einsum("sbk,skn->bn", jnp.stack([h, -h / 2]), s),
    lambda h, w, s: jnp.einsum("bk,snk->sbn", h, s).max(0),
]
AROUND = [
    lambda h: h / (1 + abs(h)),
    lambda h: jnp.tanh(h - h.mean(0) / 2),
    lambda h: jax.nn.sigmoid(h - h.min(1, keepdims=True) / 9),
    lambda h: jnp.roll(h, 3, 0)[:, ::-1] / jnp.linalg.norm(h) * 9,
    lambda h: jnp.tanh(h + (h[:, :, None] * jnp.arange(2)).mean((0, 2))),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_step(seed):
    rng = random.Random(seed)
    batch, width = rng.randint(26, 70), rng.randint(26, 50)
    parts = [(rng.choice(PRODUCTS), rng.choice(AROUND)) for _ in range(rng.randint(1, 2))]

    def step(carry, stack):
        h, w = carry[0] @ carry[1], carry[1]
        for product, around in parts:
            h = around(product(h, w, stack))
        return (h, w - h.T @ jnp.cos(h) / batch / 9), h[:, 0]

    w, stacks = (normal(i, (*it, width, width), scale=0.15) for i, it in enumerate([(), (2, 2)]))
    run = fusing(lambda h, w, stacks: lax.scan(step, (h, w), stacks))
    lanes = rng.choice([128, 256, 512])
    check(run, normal(2, (batch, width)), w, stacks, lanes=lanes, tolerance=2e-4)


def test_the_program_that_the_sanitizer_runs():
    exchanges.check_matmuls()


@pytest.mark.skipif(ON_GPU, reason="only the interpreter is sure to see a race")
def test_a_kernel_without_its_barriers_fails():
    with (
        mock.patch.object(ptx, "barrier", without_block_barriers),
        pytest.raises(Exception, match="races"),
    ):
        check(fusing(fast_weights), normal(0, (40, 40)), *[normal(1, (2, 16, 40))] * 2)


@pytest.mark.uninterpreted
@pytest.mark.parametrize(("width", "strategy"), [(64, "block"), (512, "loop")])
def test_auto_takes_a_small_model_and_says_how_small(width, strategy):
    params = jax.eval_shape(lambda: layers(8, width, width, 1))
    (record,) = po.explain(training(optax.adam(1e-3)))(params, like(1000, 64, 8))
    assert record.strategy == strategy
    said = re.search(r"as in training.*float32\[512,512\].*about 15,000", str(record.reasons))
    assert bool(said) == (strategy == "loop")
