"""A sequential scan, and the leaky RNN on top of it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from . import _checks as checks
from ._activation import Activation, trace_activation
from ._rnn import UNROLL, valid_steps
from ._rnn_arguments import check_lengths


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool | None = None,
) -> tuple[Any, Any]:
    """The definition of `pallas_ops.scan`."""
    return lax.scan(f, init, xs, length, reverse, 1 if unroll is None else unroll)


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
    return leaky_rnn_on(scan, x, w_ih, w_hh, decay, activation, init, reverse, lengths)


def leaky_rnn_on(
    scan: Callable[..., tuple[Any, Any]],
    x: Any,
    w_ih: Any,
    w_hh: Any,
    decay: Any,
    activation: Any,
    init: Any,
    reverse: Any,
    lengths: Any,
) -> tuple[Array, tuple[Array, Array]]:
    x, w_ih, w_hh, decay, init = _check(x, w_ih, w_hh, decay, activation, init)
    dtype = jnp.result_type(x, w_ih, w_hh, decay, *(init or ())[1:])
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
    # Arrays ride in the carry, so that equal activations share a compilation.
    traced, captured = trace_activation(activation, state[0], (projected, w_hh, decay))
    carry = captured, state, w_hh.astype(dtype), lax.broadcast_to_rank(decay.astype(wide), 2)
    step = _shared(_LeakyStep(traced)) if traced.is_reusable else _LeakyStep(traced)
    reverse = checks.as_flag("reverse", reverse)
    (_, (carry1, carry2), *_), outputs = scan(
        step, carry, (projected, valid), None, reverse, UNROLL
    )
    return outputs, (carry1.astype(first[0].dtype), carry2)


@dataclass(frozen=True)
class _LeakyStep:
    activation: Activation

    def __call__(self, carry: tuple, now: tuple[Array, Array | None]) -> tuple[tuple, Array]:
        (captured, (before1, before2), w_hh, decay), (projected, valid) = carry, now
        product = jnp.dot(before2, w_hh.T, preferred_element_type=before1.dtype)
        carry1 = product + (projected.astype(before1.dtype) + decay * before1)
        carry2 = output = self.activation(captured, carry1).astype(before2.dtype)
        if valid is not None:
            carry1 = jnp.where(valid[:, None], carry1, before1)
            carry2 = jnp.where(valid[:, None], carry2, before2)
            output = jnp.where(valid[:, None], output, 0)
        return (captured, [carry1, carry2], w_hh, decay), output


@functools.lru_cache(maxsize=64)
def _shared(step: _LeakyStep) -> _LeakyStep:
    return step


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
