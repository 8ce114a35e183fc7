"""A layer of leaky integrators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from . import _checks as checks
from ._cells import State
from ._rnn import UNROLL, valid_steps
from ._rnn_arguments import check_lengths


def leaky_rnn(
    x: ArrayLike,
    w_ih: ArrayLike,
    w_hh: ArrayLike,
    decay: ArrayLike,
    activation: Callable[[Array], Array] = jnp.tanh,
    init: Sequence[ArrayLike] | None = None,
    *,
    reverse: bool = False,
    lengths: ArrayLike | None = None,
) -> tuple[Array, tuple[Array, Array]]:
    """The definition of `pallas_ops.leaky_rnn`."""
    layer = prepare(x, w_ih, w_hh, decay, activation, init, reverse, lengths)
    advance = functools.partial(step, activation, layer.w_hh, layer.decay)
    xs = layer.projected, layer.valid
    state, outputs = lax.scan(advance, layer.state, xs, reverse=layer.reverse, unroll=UNROLL)
    return layer.results(outputs, state)


def step(
    activation: Callable[[Array], Array],
    w_hh: Array,
    decay: Array,
    state: State,
    now: tuple[Array, Array | None],
) -> tuple[State, Array]:
    (before1, before2), (projected, valid) = state, now
    product = jnp.dot(before2, w_hh.T, preferred_element_type=before1.dtype)
    carry1 = product + (projected.astype(before1.dtype) + decay * before1)
    carry2 = output = activation(carry1).astype(before2.dtype)
    if valid is not None:
        carry1 = jnp.where(valid[:, None], carry1, before1)
        carry2 = jnp.where(valid[:, None], carry2, before2)
        output = jnp.where(valid[:, None], output, 0)
    return [carry1, carry2], output


class Layer(NamedTuple):
    """The checked and projected inputs of the loop over time."""

    projected: Array  # (T, B, H)
    valid: Array | None  # (T, B)
    w_hh: Array
    decay: Array  # (1, H) or (1, 1)
    state: State
    reverse: bool
    carry1_dtype: np.dtype  # outside the loop

    def results(self, outputs: Array, state: State) -> tuple[Array, tuple[Array, Array]]:
        return outputs, (state[0].astype(self.carry1_dtype), state[1])


def prepare(
    x: Any,
    w_ih: Any,
    w_hh: Any,
    decay: Any,
    activation: Any,
    init: Any,
    reverse: Any,
    lengths: Any,
) -> Layer:
    x, w_ih, w_hh, decay, init = _check(x, w_ih, w_hh, decay, activation, init)
    dtype = jnp.result_type(x, w_ih, w_hh, decay, *(init or ())[1:])
    with jax.numpy_dtype_promotion("standard"):  # strict promotion would refuse this widening
        wide = jnp.result_type(dtype, jnp.float32, *(init or ())[:1])
    valid = valid_steps(check_lengths(lengths, x.shape[1:2]), x.shape[0])
    x = x if valid is None else jnp.where(valid[..., None], x, 0)

    projected = x.astype(dtype) @ w_ih.astype(dtype).T
    # Adding to zeros gives the state the batch's sharding.
    zeros = jnp.zeros_like(projected.sum(0))
    first = init or (zeros, zeros)
    state = [
        zeros.astype(to) + each.astype(to) for each, to in zip(first, (wide, dtype), strict=True)
    ]
    decay, reverse = (
        lax.broadcast_to_rank(decay.astype(wide), 2),
        checks.as_flag("reverse", reverse),
    )
    return Layer(projected, valid, w_hh.astype(dtype), decay, state, reverse, first[0].dtype)


def _check(x: Any, w_ih: Any, w_hh: Any, decay: Any, activation: Any, init: Any) -> tuple:
    named = {"x": x, "w_ih": w_ih, "w_hh": w_hh}
    x, w_ih, w_hh = (checks.as_float_array(*each) for each in named.items())
    decay = checks.as_float_array("decay", float(decay) if isinstance(decay, int) else decay)
    if x.ndim != 3:
        raise ValueError(f"x must have shape (T, B, I), got {x.shape}")
    if w_hh.ndim != 2 or w_hh.shape[0] != w_hh.shape[1]:
        raise ValueError(f"w_hh must have shape (H, H), got {w_hh.shape}")
    state_shape = x.shape[1], w_hh.shape[0]
    checks.check_shape("w_ih", w_ih, (state_shape[1], x.shape[2]), "(H, I)")
    if decay.ndim:
        checks.check_shape("decay", decay, state_shape[1:], "() or (H,)")
    if not callable(activation):
        raise TypeError(f"activation must be a function such as jnp.tanh, got {activation!r}")
    result = jax.eval_shape(
        lambda each: activation(each), jax.ShapeDtypeStruct(state_shape, x.dtype)
    )
    if (shape := getattr(result, "shape", None)) != state_shape:
        raise ValueError(f"activation must be elementwise, got shape {shape} from {state_shape}")
    if init is not None:
        if not isinstance(init, Sequence) or len(init) != 2:
            raise TypeError(
                f"init must be None or a pair (carry1, carry2), got {type(init).__name__}"
            )
        init = [checks.as_float_array(f"init[{i}]", each) for i, each in enumerate(init)]
        for i, each in enumerate(init):
            checks.check_shape(f"init[{i}]", each, state_shape, "(B, H)")
    return x, w_ih, w_hh, decay, init
