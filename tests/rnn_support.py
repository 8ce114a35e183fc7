"""Calls of a recurrent layer for hypothesis to draw, and the layer in NumPy."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import pallas_ops as po

from .support import FLOATS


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

    @property
    def directions(self):
        return 1 + self.bidirectional

    def arrays(self):
        """(x, hx, params, lengths, resets). Padding is NaN."""
        rng, dtype = np.random.default_rng(self.seed), jnp.dtype(self.dtype)

        def values(*shape):
            return (rng.integers(-2, 3, shape) if self.integers else rng.normal(size=shape)).astype(
                dtype
            )

        def weights(columns):
            shape = self.hidden, columns
            if self.integers:
                return (rng.choice([-1, 1], shape) * (rng.random(shape) * columns < 1.5)).astype(
                    dtype
                )
            return (rng.normal(size=shape) / np.sqrt(max(columns, 1))).astype(dtype)

        params = []
        for layer in range(self.layers):
            for _ in range(self.directions):
                params += [weights(self.directions * self.hidden if layer else self.inputs)]
                params += [weights(self.hidden)]
                params += [values(self.hidden) for _ in range(2 * self.biases)]
        batch = () if self.batch is None else (self.batch,)
        x = values(self.length, *batch, self.inputs)
        hx = values(self.layers * self.directions, *batch, self.hidden) if self.state else None
        lengths = rng.integers(-1, self.length + 2, batch, np.int32) if self.lengths else None
        if self.lengths:
            x[np.arange(self.length).reshape(-1, *[1] * len(batch)) >= lengths] = np.nan
        if self.batch_first and batch:
            x = x.swapaxes(0, 1)
        resets = rng.random(x.shape[:-1]) < 0.25 if self.resets else None
        return x, hx, params, lengths, resets

    def function(self, **options):
        def layer(x, hx, params, lengths, resets, backend):
            return po.rnn_relu(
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


@st.composite
def calls(draw, dtypes=FLOATS, most_layers=2, longest=20):
    bidirectional = draw(st.booleans())
    return Call(
        length=draw(st.integers(1, longest)),
        batch=draw(st.integers(1, 20) | st.none()),
        inputs=draw(st.integers(1, 40)),
        hidden=draw(st.integers(1, 256) | st.sampled_from([64, 128, 256])),
        layers=draw(st.integers(1, most_layers)),
        bidirectional=bidirectional,
        batch_first=draw(st.booleans()),
        biases=draw(st.booleans()),
        state=draw(st.booleans()),
        lengths=draw(st.booleans()),
        resets=not bidirectional and draw(st.booleans()),
        dtype=draw(st.sampled_from(dtypes)),
        seed=draw(st.integers(0, 999)),
    )


def numpy_rnn(call, x, hx, params, lengths, resets):
    """One row at a time, over that row's own steps."""
    if call.batch is None:
        return _numpy_row(call, x, hx, params, lengths, resets)
    axis = 0 if call.batch_first else 1

    def take(array, row, axis):
        return None if array is None else np.take(array, row, axis)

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
    return np.stack([output for output, _ in rows], axis), np.stack([h_n for _, h_n in rows], 1)


def _numpy_row(call, x, hx, params, length, resets):
    steps = range(len(x) if length is None else np.clip(length, 0, len(x)))
    remaining, h_n = iter(params), []
    for _ in range(call.layers):
        output = np.zeros((len(x), call.directions, call.hidden))
        for direction in range(call.directions):
            w_ih, w_hh = next(remaining), next(remaining)
            bias = next(remaining) + next(remaining) if call.biases else 0
            h = np.zeros(call.hidden) if hx is None else hx[len(h_n)]
            for t in reversed(steps) if direction else steps:
                if resets is not None and resets[t]:
                    h = np.zeros(call.hidden)
                h = output[t, direction] = np.maximum(w_ih @ x[t] + w_hh @ h + bias, 0)
            h_n.append(h)
        x = output.reshape(len(x), -1)
    return x, np.stack(h_n)
