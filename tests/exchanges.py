"""Runs each kind of exchange once, for compute-sanitizer: `python -m tests.exchanges [word]`.

Its `racecheck` tool may crash on a program that also calls cuBLAS, so NumPy is the oracle.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops as po

from .rows_support import plans
from .support import normal

ROWS = 3, 7  # a cluster sends a small batch in another way


def _norm(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def _lookup(xp, h):
    """Its index has a clear margin, so that TF32 cannot tip it."""
    index = (h / 1000 + np.sin(np.arange(h.shape[1]), dtype="f")).argmax(-1)
    return h + xp.take_along_axis(h, index[:, None], 1) / 2


def _relaxed(h):
    def step(state):
        return state[0] - 1, (state[1] + jnp.roll(state[1], 7, 1)) / 2

    return jax.lax.while_loop(lambda state: state[0] > 0, step, (2, h))[1]


def _twice(xp, h, w):
    if xp is np:
        return np.tanh(np.tanh(h @ w) @ w)
    step = lambda state: (state[0] - 1, jnp.tanh(state[1] @ w))
    return jax.lax.while_loop(lambda state: state[0] > 0, step, (2, h))[1]


def _sometimes_smoothed(xp, h):
    """Its smoothing is costly enough to be a branch."""
    smoothed = h
    for turn in range(30):
        smoothed = xp.sin(smoothed if turn % 10 else smoothed + xp.roll(smoothed, 37, 1))
    return xp.where(h[:, :1] > 1, smoothed, h)


# The backend, the plan, the width and the weights' shapes, and `step(xp, h, *weights)`.
KINDS = {
    "vectors and a norm in one block": (
        *("triton", {"warps": 4}, 96, [(96, 96)]),
        lambda xp, h, w: _norm(h @ w),
    ),
    "vectors, a norm and a lookup across a cluster": (
        *("mosaic", {"blocks": 4}, 256, [(256, 256)]),
        lambda xp, h, w: _lookup(xp, _norm(h @ w)),
    ),
    "partial sums across a cluster": (
        *("mosaic", {"blocks": 8}, 32, [(32, 1024), (1024, 32)]),
        lambda xp, h, up, down: xp.tanh(h @ up) @ down,
    ),
    "the largest cluster": (
        *("mosaic", {"blocks": 16}, 512, [(512, 512)]),
        lambda xp, h, w: _norm(h @ w),
    ),
    "vectors and a norm through a mailbox": (
        *("mosaic", {"spread": True, "blocks": 16}, 256, [(256, 256)]),
        lambda xp, h, w: _norm(h @ w),
    ),
    "partial sums through a mailbox": (
        *("triton", {"spread": True, "blocks": 8}, 128, [(128, 1024), (1024, 128)]),
        lambda xp, h, up, down: xp.tanh(h @ up) @ down,
    ),
    "a team's cells, in a while_loop": (
        *("triton", {"lanes": 64}, 70, []),
        lambda xp, h: (
            _relaxed(h) if xp is jnp else (h + 2 * np.roll(h, 7, 1) + np.roll(h, 14, 1)) / 4
        ),
    ),
    "a team's cells, in a branch": ("triton", {"lanes": 64}, 130, [], _sometimes_smoothed),
    "a team's cells, in a long sort": ("triton", {"lanes": 64}, 70, [], lambda xp, h: xp.sort(h)),
    "a branch across a cluster": (
        *("mosaic", {"blocks": 4}, 256, [(256, 256)]),
        lambda xp, h, w: _sometimes_smoothed(xp, h @ w),
    ),
    "a while_loop across a cluster": ("mosaic", {"blocks": 4}, 256, [(256, 256)], _twice),
}


def _diffused(xp, u):
    return u + (xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)) / 8


# The same for grids, which have no weights and no rows.
GRIDS = {
    "a grid's ghost zones": ("triton", {"spread": False, "steps": 2}, (45, 50), _diffused),
    "a grid's neighbours and totals": (
        *("triton", {"spread": True}, (25, 30)),
        lambda xp, u: _diffused(xp, u) - u.mean(),
    ),
    "a grid's pairs": (
        *("mosaic", {"spread": True, "lanes": 16}, (70, 3)),
        lambda xp, x: xp.tanh(x[:, None] - x).mean(1) + x,
    ),
}


def check_grid(name):
    backend, wishes, shape, step = GRIDS[name]
    u, xs = normal(7, shape), normal(8, (5, *shape))

    def run(u, xs):
        return po.scan(lambda u, x: (step(jnp, u + x), u[2]), u, xs, backend=backend)

    with plans(points=2, **wishes) as launched:
        last, lines = jax.jit(run)(u, xs)
    assert [plan.strategy for plan in launched] == [
        "spread grid" if wishes["spread"] else "ghost zones"
    ]
    for x, line in zip(xs, lines, strict=True):
        np.testing.assert_allclose(line, u[2], atol=1e-3)
        u = step(np, u + x)
    np.testing.assert_allclose(last, u, atol=1e-3)


def check_matmuls():
    """Writes panels both ways round, of sizes that leave padding."""
    w, xs = normal(7, (45, 40), scale=0.15), normal(8, (4, 37, 45))
    step = lambda xp, w, x: w - x.T @ xp.tanh(x @ w - w.mean(0)) / 200
    run = lambda w, xs: po.scan(
        lambda w, x: (step(jnp, w, x)[:, ::-1], None), w, xs, backend="triton"
    )
    with plans(lanes=256) as launched:
        last, _ = jax.jit(run)(w, xs)
    assert [plan.has_matmuls for plan in launched] == [True]
    for x in xs:
        w = step(np, w, x)[:, ::-1]
    np.testing.assert_allclose(last, w, atol=1e-3)


def check_table():
    """Each step reads, backwards, the entry that the one before wrote. One place is too large."""
    w, h, table = normal(6, (256, 256), scale=1 / 16), normal(7, (3, 256)), normal(8, (300, 3, 256))
    places = np.int32([[0, 299], [299, 1], [1, 300], [1, 0]])

    def step(state, at):
        h = jnp.tanh(state[0] @ w + state[1][at[0], :, ::-1])
        return (h, state[1].at[at[1]].set(h)), None

    with plans(blocks=4) as launched:
        last = jax.jit(lambda *it: po.scan(step, it, places, backend="mosaic")[0])(h, table)
    assert [plan.step.program.global_arrays != [] for plan in launched] == [True]
    table = np.array(table)
    for read, written in places:
        h = table[written : written + 1] = np.tanh(h @ w + table[read, :, ::-1])
    np.testing.assert_allclose(last[1], table, atol=3e-2)


def check_strips(is_spread):
    """Its data leave a remainder beside the strips."""
    w, x = normal(7, (45, 40), scale=0.15), normal(8, (151, 45))
    step = lambda xp, w: w - x.T @ xp.tanh(x @ w) / 800
    run = lambda w: po.scan(lambda w, _: (step(jnp, w), None), w, length=4, backend="triton")
    with plans(strip=2048, spread=is_spread) as launched:
        last, _ = jax.jit(run)(w)
    assert [plan.strategy == "spread grid" for plan in launched] == [is_spread]
    for _ in range(4):
        w = step(np, w)
    np.testing.assert_allclose(last, w, atol=1e-3)


def check(name, rows):
    backend, wishes, width, shapes, step = KINDS[name]
    weights = [normal(i, shape, scale=shape[0] ** -0.5) for i, shape in enumerate(shapes)]
    h, xs = normal(7, (rows, width)), normal(8, (4, rows, width))

    def run(weights, h, xs):
        advance = functools.partial(step, jnp)
        return po.scan(lambda h, x: (advance(h + x, *weights), None), h, xs, backend=backend)[0]

    with plans(**wishes) as launched:
        actual = jax.jit(run)(weights, h, xs)
    (plan,) = launched
    made = getattr(plan, "arrangement", plan)
    assert all(getattr(made, it.replace("spread", "is_spread")) == wishes[it] for it in wishes)
    for x in xs:
        h = step(np, h + x, *weights)
    np.testing.assert_allclose(actual, h, atol=3e-2)


OTHERS = {
    "a team's panels": check_matmuls,
    "a table across a cluster": check_table,
    "strips in turn": functools.partial(check_strips, False),
    "strips side by side": functools.partial(check_strips, True),
}

if __name__ == "__main__":
    word = " ".join(sys.argv[1:])
    names = [name for name in (*KINDS, *OTHERS, *GRIDS) if word in name]
    for each in names or sys.exit(f"no kind has {word!r}"):
        if each in GRIDS:
            check_grid(each)
        if each in OTHERS:
            OTHERS[each]()
        for rows in ROWS if each in KINDS else ():
            check(each, rows)
        print(f"ran {each}", flush=True)
