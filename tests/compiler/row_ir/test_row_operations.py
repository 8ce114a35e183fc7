"""Shifts, reductions, indexing and small solves within a row, on each size of team."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg

from tests.rows_support import check, trained
from tests.support import ON_GPU, normal


def _conv(h, **options):
    taps = np.float32([[[0.5, -0.25, 0.125]]])
    return lax.conv_general_dilated(h[None, None], taps, (1,), "SAME", **options)[0, 0]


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


def _spread(small, h):
    return jnp.resize(small, h.shape)


def _index(h):
    """An index that depends on the carry, and may fall outside the array at either end."""
    return h[:4].argmax() * (len(h) // 2) - 2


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


def _positive(m):
    return m @ m.T + jnp.eye(len(m))


def _square(h):
    return h[:9].reshape(3, 3)


def _counted(h):
    last, path = lax.scan(lambda a, b: (jnp.sin(a + b), a), h[0], h[:5])
    return h * last + path.sum()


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
