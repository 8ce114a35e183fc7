"""Generated steps against `lax.scan`, and `leaky_rnn` against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import pallas_ops as po
from tests.rows_support import plans
from tests.scan_cells import spike
from tests.support import (
    FLOATS,
    ON_GPU,
    RECURRENT_KERNELS,
    assert_close,
    assert_equal,
    assert_same_types,
    normal,
    run,
    tolerance,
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


@st.composite
def leaky_calls(draw):
    length, batch = draw(st.integers(1, 20 if ON_GPU else 4)), draw(st.integers(1, 10))
    hidden, dtype = draw(st.integers(1, 256)), draw(st.sampled_from(FLOATS))
    arrays = [
        normal(0, (length, batch, 3), dtype),
        normal(1, (hidden, 3), dtype, 0.5),
        normal(2, (hidden, hidden), dtype, 0.5 * hidden**-0.5),
        normal(3, (hidden,), dtype, 0.3) if draw(st.booleans()) else 0.5,
        [normal(4, (batch, hidden)), normal(5, (batch, hidden), dtype)]
        if draw(st.booleans())
        else None,
    ]
    lengths = np.arange(batch) - 1 if draw(st.booleans()) else None
    if lengths is not None:
        arrays[0][np.arange(length)[:, None] >= lengths] = np.nan
    return arrays, {"reverse": draw(st.booleans()), "lengths": lengths}


@given(leaky_calls())
def test_leaky_reference_matches_numpy(call):
    (x, w_ih, w_hh, decay, init), options = jax.tree.map(np.float64, call[0]), call[1]
    first, second = init or np.zeros((2, x.shape[1], len(w_hh)))
    lengths, outputs = options["lengths"], np.zeros((*x.shape[:2], len(w_hh)))
    for t in range(len(x))[:: -1 if options["reverse"] else 1]:
        valid = True if lengths is None else t < lengths[:, None]
        first = np.where(valid, x[t] @ w_ih.T + second @ w_hh.T + decay * first, first)
        second = np.where(valid, np.tanh(first), second)
        outputs[t] = np.where(valid, second, 0)
    with jax.enable_x64():
        actual = po.reference.leaky_rnn(x, w_ih, w_hh, decay, init=init, **options)
        assert_close(actual, (outputs, (first, second)), 1e-12)


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@settings(max_examples=settings().max_examples // 2)
@given(leaky_calls())
def test_leaky_values_and_gradients(backend, call):
    arrays, options = call

    def function(x, w_ih, w_hh, decay, init, backend):
        return po.leaky_rnn(x, w_ih, w_hh, decay, init=init, backend=backend, **options)

    actual = run(with_gradients(function), *arrays, backend=backend, kernels=2)
    expected = run(with_gradients(function), *arrays, backend="reference")
    assert_same_types(actual, expected)
    if np.ndim(arrays[3]) == 0:  # a sum that may cancel, so it takes the scale of w_hh's gradient
        for _, gradients in actual, expected:
            gradients[3] = np.append(np.float32(gradients[2]), gradients[3])
    assert_close(actual, expected, 2 * tolerance(arrays[0].dtype))


@pytest.mark.parametrize("backend", [*RECURRENT_KERNELS, "reference"])
def test_leaky_respects_a_custom_derivative(backend):
    def gradient(x, backend):
        one = jnp.ones((1, 1))
        return jax.grad(
            lambda x: po.leaky_rnn(x, one, 0 * one, 0.5, spike, backend=backend)[0].sum()
        )(x)

    assert_equal(run(gradient, np.float32([[[0]], [[1]]]), backend=backend).ravel(), [0.75, 1])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((4, 3))}, ValueError, r"x must have shape \(T, B, I\), got \(4, 3\)"),
        ({"w_ih": np.ones((3, 5))}, ValueError, r"w_ih must have shape .*\(5, 3\), got \(3, 5\)"),
        ({"w_hh": np.ones((5, 4))}, ValueError, r"w_hh must have shape \(H, H\)"),
        ({"decay": np.ones(2)}, ValueError, r"decay must have shape .*\(5,\), got \(2,\)"),
        ({"activation": "relu"}, TypeError, "activation must be a function"),
        ({"activation": jnp.sum}, ValueError, "activation must be elementwise"),
        ({"init": np.ones((2, 5))}, TypeError, "init must be None or a pair"),
        ({"init": [np.ones(5)] * 2}, ValueError, r"init\[0\] must have shape \(B, H\)"),
        ({"lengths": np.ones(3, int)}, ValueError, "lengths must have shape"),
    ],
)
def test_leaky_bad_argument(changes, error, message):
    arguments = {
        "x": np.ones((4, 2, 3)),
        "w_ih": np.ones((5, 3)),
        "w_hh": np.ones((5, 5)),
        "decay": 1,
    }
    with pytest.raises(error, match=message):
        po.leaky_rnn(**arguments | changes)
