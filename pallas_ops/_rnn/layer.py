"""One layer of the reference's stack, with its loop over time given to the engine."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.backends import Choice
from .._recurrence import engine
from .._recurrence.loop import Arrays, Loop, Matrix, Multiply, Signature, Stream, Values
from ..reference import _rnn as definition
from ..reference._cells import Cell, State
from ..reference._rnn_arguments import Stack, Weights


@dataclass(frozen=True)
class _Step:
    cell: Cell
    has_lengths: bool
    has_resets: bool

    def __call__(self, values: Values[Array], multiply: Multiply) -> tuple[list[Array], ...]:
        state, output = definition.step(
            self.cell,
            lambda h: multiply(0, [h]),
            values.carries,
            values.inputs,
            values.constants,
            values.flags[0] if self.has_lengths else None,
            values.flags[-1] if self.has_resets else None,
        )
        return state, [output]


def describe(stack: Stack) -> Loop:
    cell, step = stack.cell, _Step(stack.cell, stack.lengths is not None, stack.resets is not None)
    biases = 0 if stack.layers[0][0].b_ih is None else cell.gates + cell.gated_bias
    signature = Signature(
        matrices=(Matrix(stack.dtype, cell.gates, 1),),
        carries=stack.state_dtypes,
        constants=(np.dtype("float32"),) * biases,
        inputs=(Stream(stack.dtype, cell.gates),),
        flags=step.has_lengths + step.has_resets,
        saved_dtype=stack.dtype,
    )
    length, batch = (*stack.x.shape[:-1], 1)[:2][:: -1 if stack.batch_first else 1]
    return Loop(step, signature, length, batch, stack.hidden_size, stack.precision)


def run_stack(loop: Loop, choice: Choice | None, stack: Stack) -> tuple[Array, Any]:
    is_empty = 0 in (loop.length, loop.batch, loop.hidden)
    run_layer = definition.scan_layer if choice is None or is_empty else _Runner(choice, loop)
    return definition.run_stack(stack, run_layer)


@dataclass(frozen=True)
class _Runner:
    """Equal runners share a compilation."""

    choice: Choice
    loop: Loop

    def __call__(self, layer: definition.Layer) -> list[tuple[Array, State]]:
        run = functools.partial(self._direction, layer)
        directions = [
            (layer.x, weights, state, jnp.bool(reverse))
            for reverse, (weights, state) in enumerate(
                zip(layer.weights, layer.states, strict=True)
            )
        ]
        if len(directions) == 1:
            return [run(*directions[0])]
        # With `x` stacked too, one batched GEMM writes both projections where they are read.
        both = jax.vmap(run)(*jax.tree.map(lambda *pair: jnp.stack(pair), *directions))
        return [jax.tree.map(lambda each, i=i: each[i], both) for i in range(2)]

    def _direction(
        self, layer: definition.Layer, x: Array, weights: Weights, state: State, reverse: Array
    ) -> tuple[Array, State]:
        arrays = Arrays(
            [weights.w_hh],
            state,
            definition.biases_of(layer.cell, weights),
            [jnp.dot(x, weights.w_ih.T, precision=layer.precision)],
            jax.tree.leaves([layer.valid, layer.resets]),
            reverse,
            None if layer.valid is None else layer.valid.sum(0, jnp.int32),
        )
        state, (output,) = engine.run(self.choice, self.loop, arrays)
        return output, state
