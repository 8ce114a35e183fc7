"""Runs the reference's stack of layers, and gives their loops over time to the loop compiler."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_ops._compat import compat
from pallas_ops._compiler.frontend.scan import backends
from pallas_ops._compiler.frontend.scan.call import Analysis, ScanCall, analyse
from pallas_ops._compiler.loop_ir import hints
from pallas_ops._compiler.lowering.kernel import target_for
from pallas_ops._compiler.lowering.pipeline import Compiled
from pallas_ops._compiler.lowering.strategy import plan_of
from pallas_ops._compiler.schedule.tiles.plan import TilePlan
from pallas_ops._runtime import device as devices
from pallas_ops._runtime import sharding
from pallas_ops._runtime.backends import Choice
from pallas_ops.reference import _rnn as definition
from pallas_ops.reference._cells import PROJECTED_LSTM, Cell, State
from pallas_ops.reference._checks import as_precision
from pallas_ops.reference._rnn_arguments import Stack, Weights

from . import wavefront


@dataclass(frozen=True)
class Recurrence:
    """The type of the loop that each layer of a stack runs in each direction."""

    operator: str
    cell: Cell
    length: int
    batch: int
    state_sizes: tuple[int, ...]
    dtype: np.dtype
    state_dtypes: tuple[np.dtype, ...]
    precision: lax.Precision
    has_biases: bool
    has_valid: bool  # from lengths or a mask
    has_resets: bool
    reverse: bool
    source: str

    @classmethod
    def of(cls, operator: str, stack: Stack, source: str) -> "Recurrence":
        length, batch = (*stack.x.shape[:-1], 1)[:2][:: -1 if stack.batch_first else 1]
        return cls(
            operator=operator,
            cell=stack.cell,
            length=length,
            batch=batch,
            state_sizes=stack.state_sizes,
            dtype=stack.dtype,
            state_dtypes=stack.state_dtypes,
            precision=as_precision(stack.precision),
            has_biases=stack.layers[0][0].b_ih is not None,
            has_valid=stack.lengths is not None or stack.mask is not None,
            has_resets=stack.resets is not None,
            reverse=stack.reverse,
            source=source,
        )

    @property
    def true_float32(self) -> bool:
        return self.dtype == jnp.float32 and self.precision == lax.Precision.HIGHEST

    def traced(self, matrices: Any, biases: Any, state: Any, xs: Any) -> tuple[Analysis, list[Any]]:
        """Returns the loop's analysis and operands. `xs` are the projected inputs and the flags."""
        step = functools.partial(self.step, matrices, biases)
        call, operands = ScanCall.of(
            self.operator,
            step,
            state,
            xs,
            len(xs[0]),
            self.reverse,
            definition.UNROLL,
            self.source,
            self.dtype,
        )
        return analyse(call), operands

    def step(self, matrices: Any, biases: Any, state: State, now: Any) -> tuple[State, Array]:
        projected, valid, reset = now
        flags = None if valid is None else hints.active(valid), reset
        return definition.step(
            self.cell, matrices, biases, self.precision, state, projected, *flags
        )


@functools.lru_cache(maxsize=64)
def analysis_of(loop: Recurrence) -> Analysis:
    """Analyses the loop from its types alone. An empty axis counts as size 1."""
    length, batch, *sizes = (max(size, 1) for size in (loop.length, loop.batch, *loop.state_sizes))
    outputs, hidden = sizes[0], sizes[-1]
    like, width, found = jax.ShapeDtypeStruct, loop.cell.gates * hidden, []
    wide = definition.widened(loop.dtype)
    w_hh = like((width, outputs), loop.dtype)
    w_hr = like((outputs, hidden), loop.dtype) if loop.cell is PROJECTED_LSTM else None
    biases = [like((1, hidden), wide)] * (loop.cell.gates + loop.cell.gated_bias) * loop.has_biases
    state = [like((batch, size), it) for size, it in zip(sizes, loop.state_dtypes, strict=True)]
    flags = (
        like((length, batch), bool) if has else None for has in (loop.has_valid, loop.has_resets)
    )
    xs = like((length, batch, width), loop.dtype), *flags

    def trace(w_hh: Array, w_hr: Array | None, *rest: Any) -> None:
        found.append(loop.traced(definition.matrices_of(loop.cell, w_hh, w_hr), *rest)[0])

    jax.eval_shape(trace, w_hh, w_hr, biases, state, xs)
    return found[0]


def run_stack(loop: Recurrence, choice: Choice | None, stack: Stack) -> tuple[Array, Any]:
    if choice is None or 0 in (loop.length, loop.batch, *loop.state_sizes):
        return definition.run_stack(stack, definition.scan_layers)
    return definition.run_stack(stack, _Runner(choice, loop, _overlap(loop, choice, stack)))


def _overlap(loop: Recurrence, choice: Choice, stack: Stack) -> int | None:
    """Returns the chunk length if the layers should run as a wavefront, or else None."""
    if len(stack.layers) == 1 or len(stack.layers[0]) > 1:
        return None
    if not sharding.mesh_of(list(map(jax.typeof, jax.tree.leaves(stack)))).empty:
        return None  # every chunk would add up the weights' gradients among the devices
    device = devices.target()
    target = target_for(choice.backend.name, device, choice.tactic)
    scan, layers, copies = analysis_of(loop), len(stack.layers), compat.mapped_copies()

    def work_out() -> int | None:
        compiled = scan.compiled(target)
        if not isinstance(compiled, Compiled) or choice.backend.too_slow(loop, device):
            return None
        match [plan_of(rows, target) for rows in compiled.kernels]:
            case [TilePlan() as plan]:
                return wavefront.chunk_length(plan, loop.length, layers, copies)
        return None

    return scan.answer(("overlap", target, layers, copies), work_out)


@dataclass(frozen=True)
class _Runner:
    """Runs a stack's layers on a chosen backend. Equal runners share a compilation."""

    choice: Choice
    loop: Recurrence
    chunk_length: int | None

    def __call__(self, layers: Sequence[definition.Layer], x: Array) -> tuple[Array, list[State]]:
        if self.chunk_length is None:
            return definition.one_by_one(self._layer, layers, x)
        forward = replace(self, loop=replace(self.loop, reverse=False))
        return wavefront.run(forward._recur, self.chunk_length, layers, x)

    def _layer(self, layer: definition.Layer, x: Array) -> list[tuple[Array, State]]:
        return self._directions(layer.weights, layer.states, (x, layer.valid, layer.resets))

    @functools.partial(jax.jit, static_argnums=0)
    def _directions(
        self, weights: Sequence[Weights], states: Sequence[State], streams: Sequence[Any]
    ) -> list[tuple[Array, State]]:
        """Runs one layer. It is jitted, so equal layers are traced and lowered only once."""
        if len(weights) == 1:
            return [self._direction(weights[0], states[0], streams)]
        # The reverse direction runs forward over reversed streams, so one launch takes both.
        directions = weights, states, [streams, jax.tree.map(_reversed, streams)]
        stacked = [jax.tree.map(lambda *pair: jnp.stack(pair), *each) for each in directions]
        outputs, state = jax.vmap(self._direction)(*stacked)
        first, second = ([each[i] for each in state] for i in (0, 1))
        return [(outputs[0], first), (_reversed(outputs[1]), second)]

    def _direction(
        self, weights: Weights, state: State, streams: Sequence[Any]
    ) -> tuple[Array, State]:
        x, *flags = streams
        projected = jnp.dot(x, weights.w_ih.T, precision=self.loop.precision)
        return self._recur(weights, state, (projected, *flags))

    def _recur(self, weights: Weights, state: State, xs: Sequence[Any]) -> tuple[Array, State]:
        loop = self.loop
        matrices = definition.matrices_of(loop.cell, weights.w_hh, weights.w_hr)
        fixed = matrices, definition.biases_of(loop.cell, weights)
        step = functools.partial(loop.step, *fixed)
        scan, operands = loop.traced(*fixed, definition.typed_as_next(step, state, xs), xs)
        *state, outputs = backends.run_chosen(scan, self.choice, *operands)
        return outputs, state


def _reversed(array: Array) -> Array:
    return lax.rev(array, [0])
