"""Calls of a recurrent layer for hypothesis to draw, and the layer in NumPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import pallas_ops as po

from .support import FLOATS, run

GATES = {"rnn_relu": 1, "rnn_tanh": 1, "gru": 3, "lstm": 4}


@dataclass(frozen=True)
class Call:
    length: int = 5
    batch: int | None = 3  # None is unbatched
    inputs: int = 4
    hidden: int = 8
    layers: int = 1
    bidirectional: bool = False
    batch_first: bool = False
    biases: bool = True
    state: bool = True
    lengths: bool = False
    resets: bool = False
    dtype: str = "float32"
    # Small integers are exact in every dtype, so that no rounding can flip a ReLU's slope.
    integers: bool = False
    seed: int = 0
    cell: str = "rnn_relu"

    @property
    def directions(self):
        return 1 + self.bidirectional

    def arrays(self):
        """(x, hx, params, lengths, resets). Padding is NaN."""
        rng, dtype = np.random.default_rng(self.seed), jnp.dtype(self.dtype)
        size, integers = GATES[self.cell] * self.hidden, self.integers and self.cell == "rnn_relu"

        def values(*shape):
            return (rng.integers(-2, 3, shape) if integers else rng.normal(size=shape)).astype(
                dtype
            )

        def weights(columns):
            shape = size, columns
            if integers:
                return (rng.choice([-1, 1], shape) * (rng.random(shape) * columns < 1.5)).astype(
                    dtype
                )
            return (rng.normal(size=shape) / np.sqrt(max(columns, 1))).astype(dtype)

        params = []
        for layer in range(self.layers):
            for _ in range(self.directions):
                params += [weights(self.directions * self.hidden if layer else self.inputs)]
                params += [weights(self.hidden)]
                params += [values(size) for _ in range(2 * self.biases)]
        batch = () if self.batch is None else (self.batch,)
        x = values(self.length, *batch, self.inputs)
        hx = values(self.layers * self.directions, *batch, self.hidden) if self.state else None
        if self.state and self.cell == "lstm":
            hx = hx, values(*hx.shape)
        lengths = rng.integers(-1, self.length + 2, batch, np.int32) if self.lengths else None
        if self.lengths:
            x[np.arange(self.length).reshape(-1, *[1] * len(batch)) >= lengths] = np.nan
        if self.batch_first and batch:
            x = x.swapaxes(0, 1)
        resets = rng.random(x.shape[:-1]) < 0.25 if self.resets else None
        return x, hx, params, lengths, resets

    def function(self, **options):
        def layer(x, hx, params, lengths, resets, backend):
            return getattr(po, self.cell)(
                x,
                hx,
                params,
                self.biases,
                self.layers,
                bidirectional=self.bidirectional,
                batch_first=self.batch_first,
                lengths=lengths,
                resets=resets,
                backend=backend,
                **options,
            )

        return layer


def unit(x, w_hh=1.0, state=None, *, backend, bidirectional=False, **options):
    """A ReLU layer with one input, one unit and weights of 1.

    `x` is (T,) or (T, B). The results have no axes of size 1.
    """
    x, directions = x.reshape(len(x), -1, 1), 1 + bidirectional
    params = [jnp.ones((1, 1)), jnp.full((1, 1), w_hh)] * directions
    hx = None if state is None else jnp.full((directions, x.shape[1], 1), state)
    output, h_n = po.rnn_relu(
        x, hx, params, False, bidirectional=bidirectional, backend=backend, **options
    )
    return output.squeeze().T, h_n.squeeze()


def run_unit(x, backend, **options):
    return run(
        lambda x, backend: unit(x, backend=backend, **options), np.float32(x), backend=backend
    )


@st.composite
def calls(draw, dtypes=FLOATS, most_layers=2, longest=20, widest=256):
    bidirectional = draw(st.booleans())
    return Call(
        length=draw(st.integers(1, longest)),
        batch=draw(st.integers(1, 20) | st.none()),
        inputs=draw(st.integers(1, 40)),
        hidden=draw(st.integers(1, widest) | st.sampled_from([64, widest // 2, widest])),
        layers=draw(st.integers(1, most_layers)),
        bidirectional=bidirectional,
        batch_first=draw(st.booleans()),
        biases=draw(st.booleans()),
        state=draw(st.booleans()),
        lengths=draw(st.booleans()),
        resets=not bidirectional and draw(st.booleans()),
        dtype=draw(st.sampled_from(dtypes)),
        seed=draw(st.integers(0, 999)),
        cell=draw(st.sampled_from(list(GATES))),
    )


def numpy_rnn(call, x, hx, params, lengths, resets):
    """One row at a time, over that row's own steps."""
    if call.batch is None:
        return _numpy_row(call, x, hx, params, lengths, resets)
    axis = 0 if call.batch_first else 1

    def take(tree, row, axis):
        return jax.tree.map(lambda each: np.take(each, row, axis), tree)

    rows = [
        _numpy_row(
            call,
            take(x, i, axis),
            take(hx, i, 1),
            params,
            take(lengths, i, 0),
            take(resets, i, axis),
        )
        for i in range(call.batch)
    ]
    outputs, states = zip(*rows, strict=True)
    return np.stack(outputs, axis), jax.tree.map(lambda *each: np.stack(each, 1), *states)


def _numpy_row(call, x, hx, params, length, resets):
    steps = range(len(x) if length is None else np.clip(length, 0, len(x)))
    remaining, states, zeros = iter(params), [], np.zeros(call.hidden)
    h_0, c_0 = hx if isinstance(hx, tuple) else (hx, None)
    for _ in range(call.layers):
        output = np.zeros((len(x), call.directions, call.hidden))
        for direction in range(call.directions):
            w_ih, w_hh = next(remaining), next(remaining)
            b_ih, b_hh = (next(remaining), next(remaining)) if call.biases else (0, 0)
            h, c = (zeros if each is None else each[len(states)] for each in (h_0, c_0))
            for t in reversed(steps) if direction else steps:
                if resets is not None and resets[t]:
                    h = c = zeros
                h, c = _numpy_cell(call.cell, w_ih @ x[t] + b_ih, w_hh @ h + b_hh, h, c)
                output[t, direction] = h
            states.append((h, c))
        x = output.reshape(len(x), -1)
    h_n, c_n = map(np.stack, zip(*states, strict=True))
    return x, (h_n, c_n) if call.cell == "lstm" else h_n


def _numpy_cell(cell, from_x, from_h, h, c):
    total = from_x + from_h
    gates = np.split(1 / (1 + np.exp(-total)), GATES[cell])
    if cell == "gru":
        new = np.tanh(np.split(from_x, 3)[2] + gates[0] * np.split(from_h, 3)[2])
        return new + gates[1] * (h - new), c
    if cell == "lstm":
        c = gates[1] * c + gates[0] * np.tanh(np.split(total, 4)[2])
        return gates[3] * np.tanh(c), c
    return np.tanh(total) if cell == "rnn_tanh" else np.maximum(total, 0), c
