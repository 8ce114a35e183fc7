"""Steps in which it is hard to tell the parallel axes from the local ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.rows_support import H0, XS, B, H, check, looped, trained
from tests.support import normal


def test_a_pair_that_is_broadcast_along_the_features():
    def function(scan, w, a, b):
        def step(carry, _):
            a, b = carry
            pair = jnp.broadcast_to(jnp.stack([a, b], -1)[:, None], (B, 4, 2))
            out = jnp.tanh(jnp.einsum("bhk,hkj->bj", pair, w))
            return (out[:, 0], out[:, 3]), out

        return scan(step, (a, b), length=4)

    check(trained(function), normal(0, (4, 2, 4)), normal(1, B), normal(2, B), kernels=2)


def _twice(body, h):
    return lax.while_loop(lambda it: it[0] < 2, lambda it: (it[0] + 1, body(*it)), (0, h))[1]


POSITIONS = {
    "feature": lambda _: jnp.arange(H),
    "row": lambda _: lax.broadcasted_iota("float32", (B, H), 0),
    "both": lambda _: jnp.arange(B * H).reshape(B, H),
    "noise": lambda turn: jax.random.normal(jax.random.key(turn), (B, H)),
}


@pytest.mark.parametrize("position", POSITIONS.values(), ids=POSITIONS)
@pytest.mark.parametrize("repeat", [functools.partial(lax.fori_loop, 0, 2), _twice])
def test_an_inner_loop_knows_where_its_row_is(repeat, position):
    def step(h, x):
        return repeat(lambda turn, h: jnp.sin(h + position(turn)), h + x), h

    check(looped(step), H0, XS)


def test_noise_on_axes_that_only_work_before_the_loop_mixes():
    def function(scan, h, xs, counts, key):
        def step(carry, x):
            key, draw = jax.random.split(carry[0])
            offset = ((counts - counts[:1, :1]) % 5).astype(jnp.complex64) / 4
            noise = (jax.random.bits(draw, (3, 3)) % 5).astype(jnp.float32) / 4
            h = ((((carry[1] + x) / 2 + offset) / 2).imag + noise) / 2
            return (key, h.astype(jnp.complex64) * (0.6 + 0.8j)), None

        return scan(step, (key, h), xs)[0][1]

    h, xs = (normal(i, shape).astype(np.complex64) for i, shape in enumerate([(3, 3), (2, 3, 3)]))
    check(function, h, xs, np.arange(9, dtype=np.uint8).reshape(3, 3), jax.random.key(0))
