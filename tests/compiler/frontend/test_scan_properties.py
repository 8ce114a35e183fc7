"""Generated steps against `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import pallas_ops as po
from tests.rows_support import plans
from tests.support import (
    ON_GPU,
    RECURRENT_KERNELS,
    assert_close,
    assert_same_types,
    normal,
    run,
    with_gradients,
)

# Each takes a value that depends on the carry, any other value, and the step's own arrays.
# All are smooth and contract, so that TF32's rounding stays small.
FUSABLE = {
    "add": lambda a, b, s: (a + b) / 2,
    "gate": lambda a, b, s: jax.nn.sigmoid(a) * b,
    "tanh": lambda a, b, s: jax.jit(jnp.tanh)(a - b),
    "softplus": lambda a, b, s: jax.nn.softplus(a) - 1,
    "decay": lambda a, b, s: s["decay"] * a + s["rate"] * b,
    "mask": lambda a, b, s: jnp.where(s["mask"][..., None], a, a * b / 4),
    "matmul": lambda a, b, s: a @ s["w"][0] + b / 2,
    "transposed": lambda a, b, s: jnp.dot(a, s["w"][1].T),
    "einsum": lambda a, b, s: jnp.multiply(*jnp.tanh(jnp.einsum("...h,gkh->g...k", a, s["w"]))),
    "joined": lambda a, b, s: jnp.concatenate([b, a], -1) @ s["w"].reshape(-1, a.shape[-1]) / 2,
    "split": lambda a, b, s: jnp.subtract(*jnp.split(a @ jnp.hstack(list(s["w"])), 2, -1)) / 2,
}
ACROSS_FEATURES = {
    "norm": lambda a, b, s: a * lax.rsqrt(1 + a.var(-1, keepdims=True)) - a.mean(-1, keepdims=True),
    "softmax": lambda a, b, s: jax.nn.softmax(a) * 2 + b / 2,
    "roll": lambda a, b, s: jnp.roll(a, 1, -1) @ s["w"][0] + b[..., ::-1] / 2,
    "cumsum": lambda a, b, s: jnp.cumsum(a, -1) / a.shape[-1],
}


@st.composite
def programs(draw):
    """Every line reads the one before, so each of them feeds the carry."""
    names = draw(st.lists(st.sampled_from(list(FUSABLE)), min_size=1, max_size=4))
    if draw(st.booleans()):
        names.insert(draw(st.integers(0, len(names))), draw(st.sampled_from(list(ACROSS_FEATURES))))
    lines = [(name, draw(st.integers(0, 2 + i))) for i, name in enumerate(names)]
    batch = draw(st.sampled_from([(), (3,), (9,), (2, 5)]))
    hidden = draw(st.integers(2, 200 if ON_GPU else 100))
    return lines, (draw(st.integers(1, 20 if ON_GPU else 3)), *batch, hidden), draw(st.booleans())


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@given(programs())
def test_generated_steps(backend, program):
    lines, shape, reverse = program
    hidden = shape[-1]

    def function(params, init, xs, backend):
        def step(carry, now):
            values = [now["x"], *carry]
            for name, other in lines:
                values.append(
                    (FUSABLE | ACROSS_FEATURES)[name](values[-1], values[other], params | now)
                )
            return (carry[1], jnp.tanh(values[-1])), values[-2]

        scan = lax.scan if backend == "reference" else functools.partial(po.scan, backend=backend)
        return scan(step, init, xs, reverse=reverse)

    params = {
        "w": normal(0, (2, hidden, hidden), scale=0.7 * hidden**-0.5),
        "decay": normal(1, hidden, scale=0.3),
        "rate": np.float32(0.5),
    }
    args = (
        params,
        (normal(2, shape[1:]), normal(3, shape[1:])),
        {"x": normal(4, shape), "mask": normal(5, shape[:-1]) > 0},
    )
    expected = run(with_gradients(function), *args, backend="reference")
    with plans(rows=8):
        actual = run(with_gradients(function), *args, backend=backend)
    assert_same_types(actual, expected)
    # One scale for all, since a scalar's gradient is a sum that may cancel.
    for got, want in zip(actual, expected, strict=True):
        flat = [
            np.concatenate([np.ravel(x) for x in jax.tree.leaves(each)]) for each in (got, want)
        ]
        assert_close(*flat, 1e-2)
