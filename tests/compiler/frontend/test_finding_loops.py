"""Which loops `po.fuse` reaches, and which it leaves to XLA."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import AxisType, PartitionSpec

import pallas_ops as po
from tests.rows_support import check_fused, fuse_on_triton, like, smooth, trained, untouched
from tests.support import launches, normal

H, XS = normal(0, (4, 3)), normal(1, (20, 4, 3))
PLACES = {
    "plain": smooth,
    "jit": jax.jit(jax.jit(smooth)),
    "checkpoint": jax.checkpoint(smooth),
    "cond": lambda h, xs: lax.cond(h[0, 0] > 0, smooth, lambda h, xs: h, h, xs),
    "map": lambda h, xs: lax.map(functools.partial(smooth, h), jnp.stack([xs, -xs])),
    "scan": lambda h, xs: lax.scan(lambda h, _: (smooth(h, xs) / 9, h), h, length=2),
    "vmap": jax.vmap(smooth, (0, 1)),
    "fori_loop": lambda h, xs: lax.fori_loop(0, 20, lambda t, h: jnp.sin(h + xs[t]), h),
    "constants": jax.jit(lambda h, xs: jax.checkpoint(smooth)(h + H, xs * XS)),
}


@pytest.mark.parametrize("place", [pytest.param("jit", marks=pytest.mark.quick), *PLACES][:-1])
def test_it_reaches_a_loop_and_its_gradient_in_either_order(place):
    f, passes = PLACES[place], 2 + (place == "checkpoint")
    check_fused(trained(lambda fuse, *args: fuse(f)(*args)), H, XS, kernels=passes)
    gradient = functools.partial(trained(lambda _, *args: f(*args)), None)
    check_fused(lambda fuse, *args: fuse(gradient)(*args), H, XS, kernels=passes)


def in_a_while(h, xs):
    return lax.while_loop(lambda it: it[0] < 2, lambda it: (it[0] + 1, smooth(it[1], xs)), (0, h))


@pytest.mark.parametrize(
    "f",
    [
        in_a_while,
        PLACES["constants"],
        jax.custom_batching.sequential_vmap(smooth),
        lambda h, xs: lax.custom_linear_solve(lambda v: v, h, lambda _, b: smooth(b, xs)),
    ],
)
def test_it_reaches_loops_in_a_while_a_custom_vmap_and_a_linear_solve(f):
    check_fused(lambda fuse, *args: fuse(f)(*args), H, XS, kernels=1)


@jax.custom_vjp
def with_looping_vjp(h, xs):
    return h * 2


with_looping_vjp.defvjp(lambda h, xs: (smooth(h, xs), xs), lambda xs, g: (smooth(g, xs), None))


@jax.custom_jvp
def with_looping_jvp(h, xs):
    return h * 2


with_looping_jvp.defjvp(lambda given, changes: (given[0] * 2, smooth(*given) * changes[0]))


@pytest.mark.quick
@pytest.mark.parametrize("wrap", [untouched, jax.jit])
@pytest.mark.parametrize(("f", "kernels"), [(with_looping_vjp, 2), (with_looping_jvp, 1)])
def test_it_reaches_the_loops_of_custom_rules(f, kernels, wrap):
    check_fused(trained(lambda fuse, *args: fuse(wrap(f))(*args)), H, XS, kernels=kernels)


def test_the_reference_is_respected():
    def f(h, xs):
        first = po.scan(lambda h, x: (h * x, None), h, xs, backend="reference")[0]
        second = po.rnn_tanh(xs, None, [jnp.eye(3)] * 2, False, backend="reference")[0]
        return smooth(first, second)

    check_fused(trained(lambda fuse, *args: fuse(jax.jit(f))(*args)), H, XS, kernels=2)
    program = jax.jit(fuse_on_triton(po.fuse(smooth, backend="reference"))).lower(H, XS).compile()
    assert launches(program, "triton") == 0


@pytest.mark.parametrize(("backend", "kernels"), [("reference", 0), ("triton", 1)])
def test_a_loop_around_po_scan_leaves_it_its_choice(backend, kernels):
    def f(h, xs):
        def inner(x):
            return po.scan(lambda h, _: (jnp.sin(h + x), None), h, length=3, backend=backend)[0]

        return lax.map(inner, xs)

    check_fused(lambda fuse, *args: fuse(f)(*args), H, XS, kernels=kernels)


def transformer(layers, x):
    def layer(x, w):
        scores = jax.nn.softmax(jnp.einsum("bsd,btd->bst", x @ w[0], x @ w[1]))
        return x + jax.nn.gelu(scores @ x @ w[2]) @ w[3], None

    return lax.scan(layer, x, layers)[0].sum()


def with_a_callback(h, xs):
    return lax.scan(lambda h, x: (jax.debug.print("{}", x) or h + x, None), h, xs)[0]


def with_a_collective(h, xs):
    def f(h):
        return lax.scan(lambda h, x: (h + lax.psum(h, "i") * x, None), h, xs)[0]

    mesh = jax.make_mesh((1,), ("i",), (AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=PartitionSpec("i"), out_specs=PartitionSpec("i"))(h)


def with_a_token(h, xs):
    def step(h, x):
        return lax.optimization_barrier((h + x, lax.create_token()))[0], None

    return lax.scan(step, h, xs)[0]


def in_a_pallas_kernel(h, xs):
    def body(h, xs, out):
        out[...] = smooth(h[...], xs[...])

    return pl.pallas_call(body, like(*h.shape), interpret=True)(h, xs)


def accumulated(w, batches):
    def step(total, x):
        return total + jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), None

    return lax.scan(step, 0 * w, batches)[0]


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("f", "args"),
    [
        (transformer, (like(24, 4, 256, 256), like(8, 128, 256))),
        (jax.grad(transformer), (like(24, 4, 256, 256), like(8, 128, 256))),
        (accumulated, (like(1024, 1024), like(8, 512, 1024))),
        (with_a_callback, (H, XS)),
        (with_a_collective, (H, XS)),
        (in_a_pallas_kernel, (H, XS)),
        (with_a_token, (H, XS)),
        (lambda h, xs: jnp.polyval(xs[:5], h), (H, XS)),
        (lambda h, xs: smooth(h, xs[:0]), (H, XS)),
    ],
)
def test_what_cannot_gain_is_the_same_program(any_gpu, f, args):
    def lowered(fuse):
        text = jax.jit(lambda *args: fuse(f)(*args)).lower(*args).as_text()
        return re.sub(r"index = \d+|backend_config = \S+", "", text)  # each callback has a number

    assert lowered(po.fuse) == lowered(untouched)


@pytest.mark.parametrize(("unroll", "expected"), [(1, 8), (2, 2)])
def test_a_small_loop_that_is_left_is_unrolled(any_gpu, unroll, expected):
    def f(h, xs):
        return lax.scan(lambda h, x: (jnp.fft.fft(h + x).real, h), h, xs, unroll=unroll)

    (scan,) = jax.make_jaxpr(po.fuse(f))(H, XS).eqns
    assert scan.params["unroll"] == expected


@pytest.mark.uninterpreted
@pytest.mark.parametrize("shapes", [("b, 3", "20, b, 3"), ("4, 3", "t, 4, 3")])
def test_symbolic_shapes_are_left_to_xla(any_gpu, shapes):
    types = jax.export.symbolic_args_specs((H, XS), shapes)
    exported = jax.export.export(jax.jit(po.fuse(smooth)))(*types)
    np.testing.assert_allclose(exported.call(H, XS), smooth(H, XS), atol=1e-5)


def learning(w, batches):
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h), xs[0], xs)[1].var()

    return lax.scan(lambda w, xs: (w - jax.grad(loss)(w, xs), None), w, batches)[0]


def layered(ws, xs):
    def layer(xs, w):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1], None

    return lax.scan(layer, xs, ws)[0]


def evolving(w, noise):
    def score(w):
        return lax.fori_loop(0, 200, lambda _, y: jnp.sin(y * w), w)

    return lax.scan(lambda w, z: (w + (z * score(w + z)).mean(), None), w, noise)[0]


@pytest.mark.parametrize(
    ("f", "args", "inner"),
    [
        (learning, (like(3, 3), like(1000, 100, 4, 3)), 2),
        (learning, (like(128, 128), like(9, 100, 32, 128)), 2),
        (layered, (like(4, 3, 3), like(120, 4, 3)), 1),
        (evolving, (like(), like(50, 16384)), 1),
    ],
)
def test_it_leaves_the_outer_loop_alone(f, args, inner):
    *loops, outer = po.explain(fuse_on_triton(f), cc=90)(*args)
    assert [each.backend for each in loops] == ["triton"] * inner
    assert (outer.backend, outer.strategy, outer.length) == (
        "reference",
        "loop",
        len(args[1 - (f is layered)]),
    )


@pytest.mark.parametrize(("length", "kernels"), [(6, 1), (70, 2)])
def test_training_inside_a_scan(length, kernels):
    args = normal(2, (3, 3), scale=0.3), normal(3, (2, length, 4, 3))
    check_fused(lambda fuse, *args: fuse(learning)(*args), *args, kernels=kernels, tolerance=1e-4)


def test_substeps_fuse_with_their_loop():
    def f(h, xs):
        def step(h, x):
            return lax.scan(lambda h, x: (jnp.sin(h + x), None), h, jnp.stack([x, -x, x]))[0], h

        return lax.scan(step, h, xs)

    assert [each.length for each in po.explain(f)(H, XS)] == [20]
    check_fused(trained(lambda fuse, *args: fuse(f)(*args)), H, XS, kernels=2)
