"""Generated steps on grids. `RANDOM_GRIDS=500` runs that many, from `RANDOM_STEPS_FROM`."""

import functools
import os
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.rows_support import check_grid, trained
from tests.support import normal

FIRST = int(os.environ.get("RANDOM_STEPS_FROM", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("RANDOM_GRIDS", 20)))


def window(rng, shape, sizes=None):
    """Slices of a window near the walls: nearly all of each axis, or a thin layer of it."""
    sizes = sizes or [rng.choice([n, n - 1, n - 2, n - 3, 1, 2]) for n in shape]
    starts = [rng.randint(0, min(n - size, 2)) for n, size in zip(shape, sizes, strict=True)]
    return sizes, starts


def overwritten(rng, shape):
    (sizes, source), name = window(rng, shape), rng.choice(["set", "add", "multiply", "max"])
    target, flips = window(rng, shape, sizes)[1], [rng.random() < 0.5 for _ in shape]

    def at(starts):
        placed = zip(shape, sizes, starts, flips, strict=True)
        firsts = (n - size - start if flip else start for n, size, start, flip in placed)
        return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))

    options = {"unique_indices": True} if name == "multiply" else {}
    return lambda u, v: getattr(u.at[at(target)], name)(jnp.cos(v[at(source)]), **options)


def shifted(rng, shape):
    mode = rng.choice(["constant", "wrap", "edge", "reflect", "symmetric"])
    widths = [(rng.randint(0, 1), rng.randint(0, 1)) for _ in shape]
    starts = [rng.randint(0, sum(each)) for each in widths]
    return lambda u, v: lax.dynamic_slice(jnp.sin(jnp.pad(u, widths, mode)), starts, shape) + v / 2


def rolled(rng, shape):
    shifts = [rng.randint(-1, 1) for _ in shape]
    return lambda u, v: jnp.roll(u, shifts, range(len(shape))) * jnp.cos(v)


def differenced(rng, shape):
    axis, end = rng.randrange(len(shape)), rng.choice(["prepend", "append"])
    return lambda u, v: jnp.diff(u * v, axis=axis, **{end: 0.5}) / 2


def masked(rng, shape):
    axis, bound = rng.randrange(len(shape)), rng.randint(1, 9)
    return lambda u, v: jnp.where(lax.broadcasted_iota(int, shape, axis) % bound == 0, u, v)


def stacked(rng, shape):
    axis = rng.randint(0, len(shape))
    return lambda u, v: jnp.tanh(jnp.flip(jnp.stack([u, v, u * v], axis), axis).cumsum(axis)).sum(
        axis
    )


def summed(rng, shape):
    sizes, starts = window(rng, shape)
    reduce = rng.choice([jnp.mean, jax.nn.logsumexp, jnp.std])
    return lambda u, v: u - jnp.tanh(reduce(lax.dynamic_slice(v, starts, sizes) + u.mean())) / 2


def far(rng, shape):
    axis, index = rng.randrange(len(shape)), rng.randint(0, 8)
    return lambda u, v: jnp.flip(u, axis) / 2 + jnp.sin(lax.index_in_dim(v, index, axis))


NEAR = overwritten, overwritten, shifted, rolled, differenced, masked, stacked


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_grid(seed):
    rng = random.Random(seed)
    is_spread, length = rng.random() < 0.3, rng.randint(1, 5)
    shape = rng.choice([[(200, 700)], [(18, 30)] * 2, [(18, 30)] * 2])
    shape = tuple(rng.choice([rng.randint(*it), 4 * (rng.randint(*it) // 4 + 1)]) for it in shape)
    kinds = [rng.choice(NEAR) for _ in range(3)] + [rng.choice([summed, far])] * is_spread
    pieces = [
        (kind(rng, shape), rng.randrange(i + 2), rng.randrange(i + 3))
        for i, kind in enumerate(kinds)
    ]
    sizes, starts = window(rng, shape)

    def run(u, v, k, xs):
        def step(carry, x):
            values = [*carry, k * x]
            for piece, first, second in pieces:
                values.append(piece(values[-1] if first > 1 else values[first], values[second]))
            u = jnp.roll(carry[1], 1, range(len(shape))) / 2 + sum(values[3:]) / 4
            return (u, carry[0]), lax.dynamic_slice(u, starts, sizes)

        return lax.scan(step, (u, v), xs, reverse=bool(seed % 2))

    args = [normal(i, shape) for i in range(3)] + [
        normal(3, rng.choice([(length,), (length, *shape)]))
    ]
    if rng.random() < 0.3:
        run, args[0] = jax.vmap(run, (0, None, None, None)), normal(4, (2, *shape))
    function = lambda fuse, *args: fuse(run)(*args)
    has_gradients = rng.random() < 0.5
    wishes = {"points": rng.choice([2, 4] if is_spread else [8, 16]), "steps": rng.randint(1, 2)}
    check = functools.partial(check_grid, "spread grid" if is_spread else "ghost zones", **wishes)
    check(
        trained(function) if has_gradients else function,
        *args,
        kernels=1 + has_gradients,
        tolerance=2e-4,
    )
