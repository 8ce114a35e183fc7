"""Grids whose steps have a bounded reach, in zones with margins."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.kernel_ir import ptx
from pallas_ops._compiler.schedule.grids import search, zoning
from tests import grid_steps
from tests.grid_steps import STENCILS, padded, rolled
from tests.rows_support import (
    check_grid,
    like,
    trained,
    without_block_barriers,
)
from tests.support import ON_GPU, each_kernel, normal

SHAPE = 35, 37
check = functools.partial(check_grid, "ghost zones", warps=4, points=4, steps=2)


def coefficients(*shape):
    return 0.15 + np.tanh(normal(9, shape)) / 20


def repeated(step, length=5):
    def run(u, k):
        return lax.scan(lambda u, _: (step(u, k), None), u, length=length)[0]

    return lambda fuse, *args: fuse(run)(*args)


@pytest.mark.parametrize("name", STENCILS)
def test_any_spelling_of_a_stencil(name):
    args = normal(0, SHAPE), coefficients(*SHAPE)
    check(
        trained(repeated(STENCILS[name], 3)),
        *args,
        kernels=2,
        points=8,
        steps=1 + (name not in ("wrap", "edge")),
    )


@pytest.mark.parametrize("name", ["interior", "walls"])
@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_gradient_that_jax_took_keeps_its_indices(name, is_jitted):
    def loss(u, k):
        return (repeated(STENCILS[name], 3)(jax.jit if is_jitted else lambda f: f, u, k) ** 2).sum()

    function = lambda fuse, *args: fuse(jax.grad(loss, (0, 1)))(*args)
    check(function, normal(0, SHAPE), coefficients(*SHAPE), kernels=2, points=8)


def test_a_walls_place_may_be_a_numpy_integer():
    def step(u, k):
        both = jnp.concatenate([padded(u)[:, :-1], -u[:, -1:]], 1)
        wall = lax.slice(both, np.array([0, SHAPE[1] - 1]), SHAPE)
        return u + k * jnp.concatenate([both[:, :-1], wall / 2], 1)

    check(repeated(step), normal(0, SHAPE), coefficients(*SHAPE), steps=1)


@each_kernel
@pytest.mark.parametrize(
    ("shape", "points", "steps", "length"),
    [
        ((32, 64), 8, 4, 8),
        ((33, 17), 1, 1, 2),
        ((9, 11), 16, 12, 13),  # It is smaller than its margin.
        ((41, 23), 4, 3, 7),
        ((40, 24), 2, 2, 37),  # Its launches are a loop.
        ((1001,), 2, 16, 21),
        ((9, 10, 19), 16, 2, 3),
    ],
)
def test_any_size_and_length(shape, points, steps, length, backend):
    def wave(u, k, forces):
        def step(carry, force):
            before, u = carry
            return (u, 2 * u - before + k * rolled(u) + force), u

        return lax.scan(step, (u, u), forces, reverse=length % 2)

    args = normal(0, shape), coefficients(*shape), normal(1, (length, *shape))
    function = lambda fuse, *args: fuse(wave)(*args)
    check(function, *args, points=points, steps=steps, backend=backend)


SAMPLES = {
    "a line": lambda u, places: u[3],
    "a column": lambda u, places: u[2:-2, -1],
    "every third": lambda u, places: u[1::3, ::2],
    "a point": lambda u, places: jnp.sin(u[4, 5]),
    "receivers": lambda u, places: u.at[places[0], places[1]].get(mode="fill", fill_value=7),
    "a window": lambda u, places: lax.dynamic_slice(u, places[:, 0], (3, 4)),
    "energy": lambda u, places: (u**2).sum() + abs(u).max(),
    "a spectrum": lambda u, places: abs(jnp.fft.rfft2(u))[:2],
}
SOURCES = {
    "a point": lambda u, places, x: u.at[2, 9].add(x[0]),
    "a line": lambda u, places, x: u.at[1, :5].set(x),
    "that collide or miss": lambda u, places, x: u.at[places[0], places[1]].add(x, mode="drop"),
    "a window": lambda u, places, x: lax.dynamic_update_slice(u, x[None], places[:, 0]),
    "that move": lambda u, places, x: u.at[(x[0] > 0) * 5, 3].add(x[1]),
}
PLACES = np.int32([[3, 34, 3, 99, 0], [4, 36, 4, 2, 0]])


def shot(source, sample):
    def run(u, k, xs, places):
        def step(u, x):
            u = source(u + k * padded(u), places, x)
            return u, sample(u, places)

        return lax.scan(step, u, xs)

    return run


def check_shot(run, *args, places=PLACES):
    def function(fuse, places, *args):
        return trained(lambda fuse, *args: fuse(run)(*args, places))(fuse, *args)

    check(function, places, *args, kernels=2, points=8)


@pytest.mark.parametrize("name", SAMPLES)
def test_receivers(name):
    run = shot(lambda u, *_: u, SAMPLES[name])
    check_shot(run, normal(0, SHAPE), coefficients(*SHAPE), normal(1, (3, 5)))


@pytest.mark.parametrize("name", SOURCES)
def test_sources(name):
    run = shot(SOURCES[name], SAMPLES["a line"])
    check_shot(run, normal(0, SHAPE), coefficients(*SHAPE), normal(1, (3, 5)))


@pytest.mark.quick
def test_a_batch_of_shots_shares_its_coefficients():
    run = jax.vmap(shot(SOURCES["that collide or miss"], SAMPLES["receivers"]), (0, None, 0, 0))
    args = normal(0, (3, *SHAPE)), coefficients(*SHAPE), normal(1, (3, 3, 5))
    check_shot(run, *args, places=np.stack([PLACES, PLACES // 2, PLACES[::-1]]))


def test_staggered_fields_with_a_clock_and_noise():
    def run(e, down, across, key):
        def step(carry, _):
            e, down, across, time, key = carry
            key, own = jax.random.split(key)
            down, across = down - jnp.diff(e, axis=0) / 2, across + jnp.diff(e, axis=1) / 2
            curl = jnp.diff(across[1:-1], axis=1) - jnp.diff(down[:, 1:-1], axis=0)
            e = e.at[1:-1, 1:-1].add(curl / 2) + jnp.sin(time) * jax.random.uniform(own, e.shape)
            return (e, down, across, time + 0.1, key), time

        return lax.scan(step, (e, down, across, 0.0, key), length=5)

    args = normal(0, (19, 22)), normal(1, (18, 22)), normal(2, (19, 21)), jax.random.key(0)
    check(lambda fuse, *args: fuse(run)(*args), *args, points=2)


@pytest.mark.parametrize("step", [grid_steps.streamed_in_turn, grid_steps.streamed_by_vmap])
def test_lattice_boltzmann(step):
    solid = normal(1, (20, 22)) > 1
    # Near equilibrium the rate's gradient is a sum that cancels to its rounding errors.
    f = grid_steps.WEIGHTS * (1 + normal(0, (20, 22, 9), scale=0.2))
    function = repeated(lambda f, rate: step(f, solid, rate), 3)
    check(trained(function), f, np.float32(1.2), kernels=2, points=2, tolerance=1e-3)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "float64", "complex64"])
def test_every_width_of_type(dtype):
    def step(u, _):
        count = sum(
            jnp.roll(u, it, (0, 1)).real.astype(int) for it in grid_steps.VELOCITIES.tolist()
        )
        return jnp.where(count % 2 == 0, jnp.roll(u, 1, 1), jnp.roll(u, -1, 0))

    with jax.enable_x64(dtype == "float64"):
        u = jnp.asarray((normal(0, (20, 21)) > 0) * (1 + 2j if "complex" in dtype else 1), dtype)
        check(repeated(step, 3), u, 0, tolerance=0)


def frames(substeps, u, k):
    frame = lambda u, _: (lax.fori_loop(0, substeps, lambda _, u: u + k * rolled(u), u),) * 2
    return lax.scan(frame, u, length=2)


def test_frames_are_kept_every_few_steps():
    function = lambda fuse, *args: fuse(functools.partial(frames, 3))(*args)
    check(function, normal(0, (20, 21)), coefficients(20, 21), points=16, steps=0)


@pytest.mark.uninterpreted
def test_many_steps_between_frames_are_a_loop_of_their_own():
    report = po.explain(functools.partial(frames, 100))(like(300, 300), like(300, 300))
    assert {each.length: each.strategy for each in report} == {100: "ghost zones", 2: "loop"}


@pytest.mark.parametrize("step", [grid_steps.walls, STENCILS["zeros"]])
@pytest.mark.quick
def test_walls_fold_away_in_aligned_patches(step):
    def run(u, k, xs):
        return lax.scan(lambda u, x: (step(u, k).at[5, 8].add(x), u[3, 4:]), u, xs)

    args = normal(0, (24, 40)), coefficients(24, 40), normal(1, (4,))
    with mock.patch.object(zoning, "_PATCHES", (4,)):
        check(trained(lambda fuse, *args: fuse(run)(*args)), *args, kernels=2, points=16, steps=4)


def test_a_wave_and_a_diffusion_follow_their_closed_forms():
    """A Fourier mode is an eigenvector of the discrete Laplacian."""
    y, x = np.indices((24, 40)) * 2 * np.pi / np.array([24, 40])[:, None, None]
    mode = np.float32(np.sin(2 * y + 3 * x))
    eigenvalue = 2 * np.cos(4 * np.pi / 24) + 2 * np.cos(6 * np.pi / 40) - 4
    frequency, steps = np.arccos(1 + 0.25 * eigenvalue / 2), 30

    def run(mode):
        def step(carry, _):
            heat, before, u = carry
            return (heat + 0.1 * rolled(heat), u, 2 * u - before + 0.25 * rolled(u)), None

        return lax.scan(step, (mode, np.float32(np.cos(frequency)) * mode, mode), length=steps)[0]

    heat, _, wave = check(lambda fuse, mode: fuse(run)(mode), mode, points=8, steps=4)
    np.testing.assert_allclose(heat, (1 + 0.1 * eigenvalue) ** steps * mode, atol=1e-5)
    np.testing.assert_allclose(wave, np.cos(steps * frequency) * mode, atol=1e-5)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "symptom"),
    [
        (ptx, "barrier", without_block_barriers, "races"),
        (zoning, "reach_of", lambda _: np.zeros((2, 2), int), "not equal"),
    ],
)
@pytest.mark.skipif(ON_GPU, reason="only the interpreter is sure to see a race")
def test_a_broken_kernel_fails(owner, name, broken, symptom):
    with (
        mock.patch.object(search, "best_plan", search.best_plan.__wrapped__),  # with no cache
        mock.patch.object(owner, name, broken),
        pytest.raises(Exception, match=symptom),
    ):
        check(repeated(STENCILS["roll"]), normal(0, SHAPE), coefficients(*SHAPE))


@pytest.mark.uninterpreted
@pytest.mark.parametrize("shape", [(128, 128), (2048, 2048), (128, 128, 128), (10**6,)])
def test_auto_takes_a_large_grid_and_its_gradient(shape):
    function = trained(repeated(STENCILS["roll"], 100))
    report = po.explain(functools.partial(function, lambda f: f))(like(*shape), like(*shape))
    assert [each.strategy for each in report] == ["ghost zones"] * 2
