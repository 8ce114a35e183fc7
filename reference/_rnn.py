"""Recurrent layers: one step, one direction of one layer, and the stack of layers."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from . import _checks as checks
from ._cells import GRU, GRU_RESET_BEFORE, LSTM, RELU, TANH, Cell, State
from ._precision import Precision, product
from ._rnn_arguments import Stack, Weights, check

# Each iteration of a GPU loop costs launches of its own, which unrolling amortises.
UNROLL = 8


def _definition(name: str, cell: Cell) -> Callable[..., tuple[Array, Any]]:
    def layers(
        x: ArrayLike,
        hx: Any,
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
        mask: ArrayLike | None = None,
        reverse: bool = False,
    ) -> tuple[Array, Any]:
        flags = has_biases, num_layers, dropout, train, bidirectional, batch_first
        stack = check(cell, x, hx, params, *flags, lengths, resets, key, precision, mask, reverse)
        return run_stack(stack, scan_layers)

    layers.__name__ = layers.__qualname__ = name
    layers.__module__, layers.__doc__ = __name__, f"The definition of `pallas_ops.{name}`."
    return layers


def either_gru[Result](
    after: Callable[..., Result], before: Callable[..., Result]
) -> Callable[..., Result]:
    """Combines both GRU variants into one function, which takes the keyword `reset_after`."""

    @functools.wraps(after)
    def gru(*args: Any, reset_after: bool = True, **kwargs: Any) -> Result:
        return (after if checks.as_flag("reset_after", reset_after) else before)(*args, **kwargs)

    shared = inspect.signature(after)
    keyword = inspect.signature(gru, follow_wrapped=False).parameters["reset_after"]
    parameters = list(shared.parameters.values())
    parameters.insert(list(shared.parameters).index("reverse") + 1, keyword)
    vars(gru)["__signature__"] = shared.replace(parameters=parameters)
    return gru


rnn_relu, rnn_tanh = _definition("rnn_relu", RELU), _definition("rnn_tanh", TANH)
gru = either_gru(_definition("gru", GRU), _definition("gru", GRU_RESET_BEFORE))
lstm = _definition("lstm", LSTM)


class Layer(NamedTuple):
    """One layer, for an input of (T, B, I) that is 0 outside `valid`."""

    cell: Cell
    weights: Sequence[Weights]  # by direction
    states: Sequence[State]  # by direction, each array (B, features)
    valid: Array | None  # (T, B): the step is within its row's length, and not masked
    resets: Array | None  # (T, B), false outside `valid`
    reverse: bool  # the only direction runs backward
    precision: Precision
    kept: Array | None  # (T, B, I): the elements of the input that dropout keeps
    dropout: float


type RunLayer = Callable[[Layer, Array], list[tuple[Array, State]]]
type RunLayers = Callable[[Sequence[Layer], Array], tuple[Array, list[State]]]


def step(
    cell: Cell,
    matrices: Sequence[Array],
    biases: Sequence[Array],
    precision: Precision,
    state: State,
    projected: Array,
    valid: Array | None,
    reset: Array | None,
) -> tuple[list[Array], Array]:
    """Returns the next state and the output. `projected` is `x[t] @ w_ih.T`, and flags are (B,)."""
    if reset is not None:
        state = [jnp.where(reset[:, None], 0, each) for each in state]
    wide = widened(projected.dtype)

    def times(matrix: Array, value: Array) -> Array:
        dot = functools.partial(jnp.dot, preferred_element_type=wide)
        return product(dot, value.astype(matrix.dtype), matrix.T, precision)

    first, *second = (functools.partial(times, each) for each in matrices)
    recurrent, driven = first(state[0]), projected.astype(wide)
    x, z = jnp.split(driven, cell.gates, 1), jnp.split(recurrent, cell.gates - cell.late_gate, 1)
    if biases:
        x = [each + bias for each, bias in zip(x, biases, strict=False)]
        z[-1] = z[-1] + biases[-1] if cell.gated_bias else z[-1]
    new = list(cell.update(state, x, z, *second))
    if valid is None:
        return new, new[0]
    valid = valid[:, None]
    kept = [jnp.where(valid, after, before) for after, before in zip(new, state, strict=True)]
    return kept, jnp.where(valid, new[0], 0)


def widened(dtype: np.dtype) -> np.dtype:
    """Promotes to at least float32. `jnp.promote_types` would raise under strict promotion."""
    return dtype if dtype.itemsize > 4 else np.dtype("float32")


def matrices_of(cell: Cell, w_hh: Array, w_hr: Array | None) -> list[Array]:
    """Returns a step's matrices: the one that gives `z`, then the cell's second one, if any."""
    if cell.late_gate:
        return jnp.split(w_hh, [(cell.gates - 1) * w_hh.shape[1]])
    return [w_hh] if w_hr is None else [w_hh, w_hr]


def biases_of(cell: Cell, weights: Weights) -> list[Array]:
    """Returns a summed (1, H) bias for each gate.

    With `gated_bias`, the last `b_hh` stays apart.
    """
    if weights.b_ih is None or weights.b_hh is None:
        return []
    b_ih, b_hh = (jnp.split(each[None], cell.gates, 1) for each in (weights.b_ih, weights.b_hh))
    sums = list(map(jnp.add, b_ih, b_hh))
    return [*sums[:-1], b_ih[-1], b_hh[-1]] if cell.gated_bias else sums


def one_by_one(run: RunLayer, layers: Sequence[Layer], x: Array) -> tuple[Array, list[State]]:
    """Runs the layers in order. Returns the last output, and every direction's last state."""
    last_states: list[State] = []
    for layer in layers:
        results = run(layer, dropped(x, layer.kept, layer.dropout))
        x = jnp.concatenate([output for output, _ in results], axis=-1)
        last_states += [state for _, state in results]
    return x, last_states


def _scan_layer(layer: Layer, x: Array) -> list[tuple[Array, State]]:
    """Returns every step's output and the last state, for each direction."""
    return [_scan_direction(layer, x, direction) for direction in range(len(layer.weights))]


scan_layers = functools.partial(one_by_one, _scan_layer)


def _scan_direction(layer: Layer, x: Array, direction: int) -> tuple[Array, State]:
    weights, precision = layer.weights[direction], layer.precision
    matrices = matrices_of(layer.cell, weights.w_hh, weights.w_hr)
    biases = biases_of(layer.cell, weights)

    def advance(state: State, now: tuple) -> tuple[State, Array]:
        return step(layer.cell, matrices, biases, precision, state, *now)

    xs = product(jnp.dot, x, weights.w_ih.T, precision), layer.valid, layer.resets
    init = typed_as_next(advance, layer.states[direction], xs)
    reverse = layer.reverse or direction == 1
    state, outputs = lax.scan(advance, init, xs, reverse=reverse, unroll=UNROLL)
    return outputs, state


def typed_as_next(step: Callable[[State, Any], tuple[State, Array]], init: State, xs: Any) -> State:
    """Gives `init` the sharding of a step's result, since a carry's type must not change."""
    # Only the type of this trial step is used.
    typical, _ = step(init, jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), xs))
    return jax.tree.map(lambda start, like: start + jnp.zeros_like(like), init, typical)


@functools.partial(jax.jit, static_argnames="run_layers")
def run_stack(stack: Stack, run_layers: RunLayers) -> tuple[Array, Any]:
    """Prepares the inputs, calls `run_layers`, and returns its results in the caller's layout."""
    dtype, batched = stack.dtype, stack.x.ndim == 3
    wide = widened(dtype)

    def time_major(array: Array) -> Array:
        if not batched:
            return array[:, None]
        return array.swapaxes(0, 1) if stack.batch_first else array

    def initial_state(index: int) -> list[Array]:
        if stack.hx is None:
            rows = jnp.zeros_like(x.sum((0, 2)))[:, None]
            types = zip(stack.state_sizes, stack.state_dtypes, strict=True)
            return [(rows + jnp.zeros((1, size), dtype)).astype(inside) for size, inside in types]
        pairs = zip(stack.hx, stack.state_dtypes, strict=True)
        return [lax.broadcast_to_rank(each[index], 2).astype(inside) for each, inside in pairs]

    def cast(weights: Weights) -> Weights:
        return jax.tree.map(lambda each: each.astype(dtype if each.ndim == 2 else wide), weights)

    x = time_major(stack.x).astype(dtype)
    resets = None if stack.resets is None else time_major(stack.resets)
    valid = valid_steps(stack.lengths, x.shape[0])
    if stack.mask is not None:
        valid = time_major(stack.mask) if valid is None else time_major(stack.mask) & valid
    if valid is not None:
        x = jnp.where(valid[..., None], x, 0)
        resets = None if resets is None else resets & valid

    def layer(index: int, directions: Sequence[Weights]) -> Layer:
        count, kept = len(directions), None
        if index and stack.key is not None:
            shape = *x.shape[:2], directions[0].w_ih.shape[1]
            kept = jax.random.bernoulli(
                jax.random.fold_in(stack.key, index), 1 - stack.dropout, shape
            )
        return Layer(
            cell=stack.cell,
            weights=list(map(cast, directions)),
            states=[initial_state(index * count + i) for i in range(count)],
            valid=valid,
            resets=resets,
            reverse=stack.reverse,
            precision=stack.precision,
            kept=kept,
            dropout=stack.dropout,
        )

    x, last_states = run_layers([layer(*each) for each in enumerate(stack.layers)], x)
    h_n, *c_n = (jnp.stack(each) for each in zip(*last_states, strict=True))
    if c_n and stack.hx is not None:
        c_n = [c_n[0].astype(stack.hx[1].dtype)]
    state = (h_n, *c_n) if c_n else h_n
    if not batched:
        return jax.tree.map(lambda each: each[:, 0], (x, state))
    return (x.swapaxes(0, 1) if stack.batch_first else x), state


def valid_steps(lengths: Array | None, length: int) -> Array | None:
    """Returns a (T, B) mask of the steps within each row's length, of any integer dtype."""
    if lengths is None:
        return None
    lengths = jnp.maximum(lengths, 0)
    if lengths.dtype.itemsize > 4:
        lengths = jnp.minimum(lengths, jnp.iinfo(jnp.int32).max)
    return jnp.arange(length, dtype=jnp.uint32)[:, None] < lengths.astype(jnp.uint32).reshape(1, -1)


def dropped(x: Array, kept: Array | None, rate: float) -> Array:
    if kept is None:
        return x
    if rate == 1:
        return jnp.zeros_like(x)
    return jnp.where(kept, (x.astype(widened(x.dtype)) / (1 - rate)).astype(x.dtype), 0)
