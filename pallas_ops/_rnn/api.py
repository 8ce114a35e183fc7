"""`rnn_relu`: the reference's stack of layers, with the loop over time given to the engine."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._core.backends import Choice
from .._core.operator import Operator
from .._recurrence import engine
from .._recurrence.loop import Arrays, Loop, Signature, Stream, Values
from ..reference import _rnn as definition
from ..reference._rnn_arguments import Stack, check

_OPERATOR = Operator[Loop]("rnn_relu", engine.BACKENDS, engine.__package__)


@_OPERATOR.publish
def rnn_relu(
    x: ArrayLike,
    hx: ArrayLike | None,
    params: Sequence[ArrayLike],
    has_biases: bool = True,
    num_layers: int = 1,
    dropout: float = 0.0,
    train: bool = True,
    bidirectional: bool = False,
    batch_first: bool = False,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    key: Array | None = None,
    precision: lax.PrecisionLike = None,
    backend: str = "auto",
) -> tuple[Array, Array]:
    """A stack of layers `h[t] = relu(x[t] @ w_ih.T + b_ih + h[t-1] @ w_hh.T + b_hh)`.

    Arguments and layouts are those of `torch.rnn_relu`.

        output, h_n = po.rnn_relu(x, None, [w_ih, w_hh, b_ih, b_hh])

    Args:
        x: (T, B, I); (B, T, I) with `batch_first`; or (T, I), unbatched.
        hx: The initial state, (layers * directions, B, H), with no B if unbatched. None is zeros.
        params: `w_ih, w_hh[, b_ih, b_hh]` for each layer, forward then reverse, in one flat list.
        dropout: The rate between layers when `train`. It then needs `key`.
        lengths: (B,) integers. Past its length a row's output is 0 and its state stays.
        resets: Booleans shaped like `x` less its last axis. Zeroes every state before that step.
        precision: Of float32 products. None follows `jax.default_matmul_precision`.
        backend: "auto", "mosaic", "triton" or "reference".

    Returns:
        The last layer's output at every step, with directions * H features, and the last states.
    """
    flags = has_biases, num_layers, dropout, train, bidirectional, batch_first
    stack = check(x, hx, params, *flags, lengths, resets, key, precision)
    loop = _describe(stack)
    run = lambda choice, stack: definition.run_stack(stack, _Sweeper(choice, loop) if choice else definition.scan_relu)
    return _OPERATOR.run(backend, loop, run, stack)


@dataclass(frozen=True)
class _ReluCell:
    has_lengths: bool
    has_resets: bool

    def __call__(self, values: Values[Array]) -> tuple[list[Array], list[Array]]:
        (product,), (h,), (projected,) = values.products, values.carries, values.inputs
        # The product is added last, since the next step waits for it and for nothing else.
        drive = sum(values.constants, start=projected.astype(jnp.float32))
        state = output = definition.relu(product + drive, h.dtype)
        if self.has_lengths:
            valid = values.flags[0]
            state, output = jnp.where(valid, state, h), jnp.where(valid, output, 0)
        if self.has_resets:
            state = jnp.where(values.flags[-1], 0, state)
        return [state], [output]


def _describe(stack: Stack) -> Loop:
    cell = _ReluCell(stack.lengths is not None, stack.resets is not None)
    signature = Signature(
        products=1,
        operands=1,
        carries=(stack.dtype,),
        constants=() if stack.layers[0][0].b_ih is None else (np.dtype("float32"),),
        inputs=(Stream(stack.dtype, 1),),
        flags=cell.has_lengths + cell.has_resets,
    )
    return Loop(cell, signature, stack.hidden_size, stack.precision)


@dataclass(frozen=True)
class _Sweeper:
    """Runs one direction of one layer. Equal sweepers share a compilation."""

    choice: Choice
    loop: Loop

    def __call__(self, sweep: definition.Sweep) -> tuple[Array, Array]:
        if sweep.projected.size == 0:
            return definition.scan_relu(sweep)
        state, flags = sweep.state, [] if sweep.valid is None else [sweep.valid]
        if sweep.resets is not None:
            # The product comes before the cell, so a state is zeroed at the end of the step before.
            state = jnp.where(sweep.resets[0, :, None], 0, state)
            flags.append(jnp.pad(sweep.resets[1:], ((0, 1), (0, 0))))
        # Adding to zeros, where broadcasting would do, gives the bias the batch's sharding.
        zeros = jnp.zeros_like(sweep.projected[0], jnp.float32)
        constants = [] if sweep.bias is None else [zeros + sweep.bias[None]]
        arrays = Arrays(sweep.w_hh, [state], constants, [sweep.projected], flags)
        (state,), (output,) = engine.run(self.choice, self.loop, arrays, sweep.reverse)
        return output, state
