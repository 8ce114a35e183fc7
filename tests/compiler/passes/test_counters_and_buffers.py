"""Carries that only count or are only written to keep the values that `lax.scan` gives them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.rows_support import by_lax, check, on_rows
from tests.support import normal


def test_a_float_counter_rounds_at_every_step():
    def function(scan):
        return scan(lambda t, _: (t + 0.1, t), jnp.float32(1e6), length=40)

    np.testing.assert_array_equal(on_rows(function)[1], by_lax(function)[1])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_a_counter_wraps_around(dtype):
    def function(scan, xs):
        start = jnp.array(jnp.iinfo(dtype).max - 9, dtype)
        return scan(lambda c, x: ((c[0] + 7, c[1] / 2 + x * (c[0] % 5)), c), (start, 0.0), xs)

    check(function, normal(0, 300))


WRITES = {
    "a ring": lambda b, t, v: b.at[t % 19].set(v[:3]),
    "dropped": lambda b, t, v: b.at[3 * t - 9].set(v[:3], wrap_negative_indices=False),
    "overlapping": lambda b, t, v: lax.dynamic_update_slice(
        b, v.reshape(3, 2), (t * 7 % 23, t % 2)
    ),
    "for each row": lambda b, t, v: jax.vmap(lambda b, i, v: b.at[i].set(v), (1, 0, 0), 1)(
        b, (t * np.int32([1, 2, 0])) % 5, v[:3]
    ),
    "narrow indices": lambda b, t, v: b.at[(t * 20).astype("uint8")].set(v[:3], mode="clip"),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("reverse", [False, True])
def test_the_last_write_to_a_buffer_wins(write, reverse):
    def function(scan, buffer, vs):
        step = lambda b, now: (write(b, *now), None)
        return scan(step, buffer, (jnp.arange(len(vs)), vs), reverse=reverse)[0]

    check(function, normal(0, (20, 3)), normal(1, (30, 6)), kernels=0, tolerance=0)


@pytest.mark.parametrize("method", ["max", "min", "set", "add"])
def test_tied_writes_share_a_gradient_as_in_jax(method):
    def gradient(scan, buffer, vs):
        def step(buffer, now):
            return getattr(buffer.at[now[0]], method)(now[1]), None

        loss = lambda *args: scan(step, args[0], (np.int32([3, 3, 3, 5]), args[1]))[0].sum()
        return jax.grad(loss, (0, 1))(buffer, vs)

    check(gradient, np.ones(20, "float32"), np.ones(4, "float32"), kernels=0)
