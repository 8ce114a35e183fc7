"""Recurrent layers: the cell, one direction of one layer, and the stack of layers."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from ._rnn_arguments import Stack, check

# Each iteration of a GPU loop costs launches of its own, which unrolling spreads.
UNROLL = 8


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
) -> tuple[Array, Array]:
    """The definition of `pallas_ops.rnn_relu`."""
    flags = has_biases, num_layers, dropout, train, bidirectional, batch_first
    return run_stack(check(x, hx, params, *flags, lengths, resets, key, precision), scan_relu)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def relu(value: Array, dtype: DTypeLike) -> Array:
    """ReLU, rounded to `dtype`. It passes NaN on."""
    return jnp.maximum(value, 0).astype(dtype)


@relu.defjvp
def _relu_jvp(dtype: DTypeLike, primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    # The slope is read from the result, so a backward pass needs nothing but the layer's output.
    result = relu(*primals, dtype)
    return result, jnp.where(result > 0, *tangents, 0).astype(dtype)


class Sweep(NamedTuple):
    """What one direction of one layer runs over."""

    projected: Array  # (T, B, H): x @ w_ih.T, rounded to the output dtype
    state: Array  # (B, H)
    w_hh: Array
    bias: Array | None  # b_ih + b_hh, in float32 or wider
    valid: Array | None  # (T, B): the step is within its row's length
    resets: Array | None  # (T, B), false outside `valid`
    reverse: bool
    precision: lax.Precision


def scan_relu(sweep: Sweep) -> tuple[Array, Array]:
    """Returns every step's output, and the last state."""
    dtype = sweep.state.dtype
    wide = jnp.promote_types(dtype, jnp.float32)

    def step(h: Array, inputs: tuple[Array, Array | None, Array | None]) -> tuple[Array, Array]:
        projected, valid, reset = inputs
        if reset is not None:
            h = jnp.where(reset[:, None], 0, h)
        drive = projected.astype(wide)
        if sweep.bias is not None:
            drive += sweep.bias[None]
        product = jnp.dot(h, sweep.w_hh.T, precision=sweep.precision, preferred_element_type=wide)
        new = relu(product + drive, dtype)
        if valid is None:
            return new, new
        return jnp.where(valid[:, None], new, h), jnp.where(valid[:, None], new, 0)

    inputs = sweep.projected, sweep.valid, sweep.resets
    state, outputs = scan_from(step, sweep.state, inputs, sweep.reverse)
    return outputs, state


def scan_from[Carry, X, Y](
    step: Callable[[Carry, X], tuple[Carry, Y]], init: Carry, xs: X, reverse: bool
) -> tuple[Carry, Y]:
    """`lax.scan`, for an `init` that may be replicated where the other operands are sharded."""
    # Only the type of this trial step is used.
    typical, _ = step(init, jax.tree.map(lambda x: x.sum(0, dtype=x.dtype), xs))
    init = jax.tree.map(lambda start, like: start + jnp.zeros_like(like), init, typical)
    return lax.scan(step, init, xs, reverse=reverse, unroll=UNROLL)


@functools.partial(jax.jit, static_argnames="run_sweep")
def run_stack(
    stack: Stack, run_sweep: Callable[[Sweep], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """Everything around the loop over time, which is `run_sweep`."""
    dtype, batched = stack.dtype, stack.x.ndim == 3
    wide = jnp.promote_types(dtype, jnp.float32)

    def time_major(array: Array) -> Array:
        if not batched:
            return array[:, None]
        return array.swapaxes(0, 1) if stack.batch_first else array

    x = time_major(stack.x).astype(dtype)
    resets = None if stack.resets is None else time_major(stack.resets)
    valid = None
    if stack.lengths is not None:
        valid = jnp.arange(x.shape[0], dtype=jnp.uint32)[:, None] < _clip(stack.lengths)
        x = jnp.where(valid[..., None], x, 0)
        resets = None if resets is None else resets & valid

    last_states: list[Array] = []
    for index, layer in enumerate(stack.layers):
        if index and stack.key is not None:
            x = _dropout(x, stack.dropout, jax.random.fold_in(stack.key, index))
        outputs = []
        for direction, (w_ih, w_hh, b_ih, b_hh) in enumerate(layer):
            projected = jnp.dot(x, w_ih.astype(dtype).T, precision=stack.precision)
            if stack.hx is None:
                state = jnp.zeros_like(projected.sum(0))
            else:
                state = stack.hx[len(last_states)].astype(dtype)
                state = state if batched else state[None]
            bias = None if b_ih is None or b_hh is None else b_ih.astype(wide) + b_hh.astype(wide)
            reverse = direction == 1
            sweep = Sweep(
                projected, state, w_hh.astype(dtype), bias, valid, resets, reverse, stack.precision
            )
            output, state = run_sweep(sweep)
            outputs.append(output)
            last_states.append(state)
        x = jnp.concatenate(outputs, axis=-1)

    h_n = jnp.stack(last_states)
    if not batched:
        return x[:, 0], h_n[:, 0]
    return (x.swapaxes(0, 1) if stack.batch_first else x), h_n


def _clip(lengths: Array) -> Array:
    """Lengths of any integer dtype as one row of uint32."""
    lengths = jnp.maximum(lengths, 0)
    if lengths.dtype.itemsize > 4:
        lengths = jnp.minimum(lengths, jnp.iinfo(jnp.int32).max)
    return lengths.astype(jnp.uint32).reshape(1, -1)


def _dropout(x: Array, rate: float, key: Array) -> Array:
    if rate == 1:
        return jnp.zeros_like(x)
    wide = jnp.promote_types(x.dtype, jnp.float32)
    scaled = (x.astype(wide) / (1 - rate)).astype(x.dtype)
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), scaled, 0)
