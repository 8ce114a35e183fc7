"""Wavefront scheduling: runs stacked layers at once, each a chunk of time behind the one below."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops._compiler.schedule.tiles.plan import TilePlan
from pallas_ops._runtime import tuning
from pallas_ops._runtime.backends import REFERENCE_SCOPE
from pallas_ops._runtime.sizes import ceil_div
from pallas_ops.reference._cells import State
from pallas_ops.reference._precision import product
from pallas_ops.reference._rnn import Layer, dropped
from pallas_ops.reference._rnn_arguments import Weights

# From a layer's weights, its state, and its projected inputs and flags, to outputs and a state.
type Recur = Callable[[Weights, State, Sequence[Array | None]], tuple[Array, State]]

_by_layer = functools.partial(jnp.einsum, "ltbi,lgi->ltbg")


def chunk_length(plan: TilePlan, length: int, layers: int, copies: int) -> int | None:
    """Returns the fastest chunk length, or None unless it clearly beats one layer after another.

    `plan` is that of one layer.
    """
    if layers * copies * plan.occupancy > 1:
        return None
    settings = tuning.lookup(__package__, "wavefront")
    step = plan.seconds * settings["masked_slowness"]
    launch = plan.startup_seconds + settings["chunk_seconds"]
    chunks = max(round(math.sqrt((layers - 1) * length * step / launch)), 1)
    steps = ceil_div(length, chunks)
    together = (ceil_div(length, steps) + layers - 1) * (launch + steps * step)
    apart = layers * (plan.startup_seconds + length * plan.seconds)
    return steps if together * settings["least_gain"] < apart else None


def run(recur: Recur, steps: int, layers: Sequence[Layer], x: Array) -> tuple[Array, list[State]]:
    """Replaces `one_by_one`, for layers of one direction. A launch takes `steps` of each layer."""
    first, depth, length = layers[0], len(layers), len(x)
    turns = ceil_div(length, steps) + depth - 1

    def delayed(stream: Array, lag: int) -> Array:
        """Cuts a stream into chunks that start `lag` turns late. Zero padding masks the rest."""
        stream = stream[::-1] if first.reverse else stream
        ends = lag * steps, (turns - lag) * steps - length
        stream = jnp.pad(stream, [ends, *[(0, 0)] * (stream.ndim - 1)])
        return stream.reshape(turns, steps, *stream.shape[1:])

    def staggered(streams: Sequence[Any], lag: int = 0) -> Array | None:
        if streams[0] is None:
            return None
        return jnp.stack([delayed(each, i) for i, each in enumerate(streams, lag)], 1)

    def stacked(trees: Sequence[Any]) -> Any:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    w_ih = jnp.stack([layer.weights[0].w_ih for layer in layers[1:]])
    weights = stacked([layer.weights[0]._replace(w_ih=None) for layer in layers])  # type: ignore[arg-type]

    def turn(carry: tuple[State, Array], now: Sequence[Any]) -> tuple[tuple[State, Array], Array]:
        (states, below), (lowest, kept, *flags) = carry, now
        below = dropped(below, kept, first.dropout)
        upper = product(_by_layer, below, w_ih, first.precision)
        projected = jnp.concatenate([lowest[None], upper])
        outputs, states = jax.vmap(recur)(weights, states, (projected, *flags))
        return (states, outputs[:-1]), outputs[-1]

    valid = jnp.ones(x.shape[:2], bool) if first.valid is None else first.valid
    streams = (
        product(jnp.dot, delayed(x, 0), first.weights[0].w_ih.T, first.precision),
        staggered([layer.kept for layer in layers[1:]], 1),
        staggered([valid] * depth),
        staggered([first.resets] * depth),
    )
    states = stacked([layer.states[0] for layer in layers])
    nothing = jnp.zeros((depth - 1, steps, *states[0].shape[1:]), x.dtype)
    with jax.named_scope(REFERENCE_SCOPE):
        (states, _), outputs = lax.scan(turn, (states, nothing), streams)
    outputs = outputs[depth - 1 :].reshape(-1, *outputs.shape[2:])[:length]
    last: list[State] = [[each[layer] for each in states] for layer in range(depth)]
    return outputs[::-1] if first.reverse else outputs, last
