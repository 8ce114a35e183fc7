"""One layer of the reference's stack, with its loop over time given to the loop compiler."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._core.backends import Choice
from .._loops import backends, hints
from .._loops.call import Analysis, Call, analyse
from ..reference import _rnn as definition
from ..reference._cells import Cell, State
from ..reference._rnn_arguments import Stack, Weights


@dataclass(frozen=True)
class Recurrence:
    """The type of the loop that each layer of a stack runs in each direction."""

    operator: str
    cell: Cell
    length: int
    batch: int
    hidden: int
    dtype: np.dtype
    state_dtypes: tuple[np.dtype, ...]
    precision: lax.Precision
    has_biases: bool
    has_lengths: bool
    has_resets: bool
    source: str

    @classmethod
    def of(cls, operator: str, stack: Stack, source: str) -> "Recurrence":
        length, batch = (*stack.x.shape[:-1], 1)[:2][:: -1 if stack.batch_first else 1]
        return cls(
            operator=operator,
            cell=stack.cell,
            length=length,
            batch=batch,
            hidden=stack.hidden_size,
            dtype=stack.dtype,
            state_dtypes=stack.state_dtypes,
            precision=stack.precision,
            has_biases=stack.layers[0][0].b_ih is not None,
            has_lengths=stack.lengths is not None,
            has_resets=stack.resets is not None,
            source=source,
        )

    @property
    def true_float32(self) -> bool:
        return self.dtype == jnp.float32 and self.precision == lax.Precision.HIGHEST

    def traced(self, w_hh: Any, biases: Any, state: Any, xs: Any) -> tuple[Analysis, list[Any]]:
        """And the loop's operands. `xs` are the projected inputs, and the flags of each row."""
        step = functools.partial(self.step, w_hh, biases)
        call, operands = Call.of(
            self.operator,
            step,
            state,
            xs,
            len(xs[0]),
            False,
            definition.UNROLL,
            self.source,
            self.dtype,
        )
        return analyse(call), operands

    def step(self, w_hh: Array, biases: Any, state: State, now: Any) -> tuple[State, Array]:
        projected, valid, reset = now
        flags = None if valid is None else hints.active(valid), reset
        return definition.step(self.cell, w_hh, biases, self.precision, state, projected, *flags)


@functools.lru_cache(maxsize=64)
def analysis_of(loop: Recurrence) -> Analysis:
    """With no arrays at hand, and no empty axis."""
    length, batch, hidden = (max(size, 1) for size in (loop.length, loop.batch, loop.hidden))
    like, width, found = jax.ShapeDtypeStruct, loop.cell.gates * hidden, []
    wide = jnp.promote_types(loop.dtype, jnp.float32)
    biases = [like((1, hidden), wide)] * (loop.cell.gates + loop.cell.gated_bias) * loop.has_biases
    state = [like((batch, hidden), dtype) for dtype in loop.state_dtypes]
    flags = (
        like((length, batch), bool) if has else None for has in (loop.has_lengths, loop.has_resets)
    )
    xs = like((length, batch, width), loop.dtype), *flags
    jax.eval_shape(
        lambda *args: found.append(loop.traced(*args)[0]),
        like((width, hidden), loop.dtype),
        biases,
        state,
        xs,
    )
    return found[0]


def run_stack(loop: Recurrence, choice: Choice | None, stack: Stack) -> tuple[Array, Any]:
    is_empty = 0 in (loop.length, loop.batch, loop.hidden)
    run_layer = definition.scan_layer if choice is None or is_empty else _Runner(choice, loop)
    return definition.run_stack(stack, run_layer)


@dataclass(frozen=True)
class _Runner:
    """Equal runners share a compilation."""

    choice: Choice
    loop: Recurrence

    def __call__(self, layer: definition.Layer) -> list[tuple[Array, State]]:
        streams = layer.x, layer.valid, layer.resets
        if len(layer.weights) == 1:
            return [self._forward(layer.weights[0], layer.states[0], streams)]
        # The reverse direction runs forward over reversed streams, so one launch takes both.
        directions = layer.weights, layer.states, [streams, jax.tree.map(_reversed, streams)]
        stacked = [jax.tree.map(lambda *pair: jnp.stack(pair), *each) for each in directions]
        outputs, state = jax.vmap(self._forward)(*stacked)
        first, second = ([each[i] for each in state] for i in (0, 1))
        return [(outputs[0], first), (_reversed(outputs[1]), second)]

    def _forward(
        self, weights: Weights, state: State, streams: Sequence[Any]
    ) -> tuple[Array, State]:
        loop, (x, *flags) = self.loop, streams
        fixed = weights.w_hh, definition.biases_of(loop.cell, weights)
        xs = jnp.dot(x, weights.w_ih.T, precision=loop.precision), *flags
        step = functools.partial(loop.step, *fixed)
        scan, operands = loop.traced(*fixed, definition.typed_as_next(step, state, xs), xs)
        *state, outputs = backends.run_chosen(scan, self.choice, *operands)
        return outputs, state


def _reversed(array: Array) -> Array:
    return lax.rev(array, [0])
