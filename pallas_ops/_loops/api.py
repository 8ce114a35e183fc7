"""`scan` and `leaky_rnn`."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import source_info_util
from jax.typing import ArrayLike

from .._core import compat
from .._core import device as devices
from .._core.backends import SYMBOLIC_SHAPES, has_symbolic_shape, log_choice, logger
from .._core.operator import Operator, check_name
from .._tiles.body import Traced
from ..reference import _scan as definition
from . import notes, routes
from .call import Analysis, Call

_SCAN, _LEAKY_RNN = map(routes.operator, ("scan", "leaky_rnn"))
# So that reasons name the caller's lines, and not this package's.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)


@_SCAN.publish
def scan[Carry, X, Y](
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool | None = None,
    *,
    backend: str = "auto",
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, with the whole loop in one kernel where it can be.

    That is where the state of one row of the batch fits on chip, or `f` is a cell with weights.
    Any other `f` runs as `lax.scan`, and `explain` says why.

        def step(h, x):
            h = jnp.tanh(x @ w_ih + h @ w_hh)
            return h, h

        h_n, outputs = po.scan(step, h_0, xs)

    Args:
        unroll: Applies where the loop runs as `lax.scan`. None unrolls it where that pays.
        backend: "auto", "mosaic", "triton" or "reference".
    """
    return _scan(_SCAN, backend, f, init, xs, length, reverse, unroll)


@_LEAKY_RNN.publish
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
    backend: str = "auto",
) -> tuple[Array, tuple[Array, Array]]:
    """A layer of leaky integrators.

        carry1[t] = x[t] @ w_ih.T + carry2[t-1] @ w_hh.T + decay * carry1[t-1]
        carry2[t] = activation(carry1[t])

    Args:
        x: (T, B, I).
        w_ih: (H, I).
        w_hh: (H, H).
        decay: A scalar, or (H,).
        activation: Any elementwise function. Its custom derivative is respected.
        init: (carry1, carry2), each (B, H). None is zeros. `carry1` is float32 or wider inside,
            and comes back in the dtype that it was given in.
        lengths: (B,) integers. Past its length a row's output is 0 and its state stays.
        backend: "auto", "mosaic", "triton" or "reference".

    Returns:
        `carry2` at every step, and the last (carry1, carry2).
    """
    run = functools.partial(_scan, _LEAKY_RNN, backend)
    return definition.leaky_rnn_on(run, x, w_ih, w_hh, decay, activation, init, reverse, lengths)


def _scan(
    operator: Operator[Analysis],
    backend: str,
    f: Callable[..., Any],
    init: Any,
    xs: Any,
    length: int | None,
    reverse: bool,
    unroll: int | bool | None,
) -> tuple[Any, Any]:
    def plain(reason: str | None = None) -> tuple[Any, Any]:
        if reason:
            operator.without_kernels(backend, reason)
        results = definition.scan(f, init, xs, length, reverse, unroll)
        if reason and devices.explained.value:
            record = notes.of_xla(notes.caller(), _length(xs, length), unroll or 1, [reason])
            return notes.noted(results, lambda copies: record)
        return results

    check_name(backend)
    if backend == "reference":
        return plain("named by the caller")
    if backend == "auto" and jax.config.jax_disable_jit:
        return plain("jit is disabled")
    has_no_gpu = backend == "auto" and not devices.local_gpu()
    if has_no_gpu and not logger.isEnabledFor(logging.DEBUG):
        return plain()

    around = compat.surroundings()
    with jax.disable_jit(False):
        # This raises whatever `lax.scan` would, and settles the dtypes of a weakly typed carry.
        types = jax.eval_shape(lambda: plain())
        steps = _length(xs, length)
        if any(isinstance(each, jax.Ref) for each in jax.tree.leaves(xs)):
            return plain("xs holds a jax.Ref")
        arrays = jax.tree.map(jnp.asarray, xs)
        if has_symbolic_shape([types, arrays]) or jax.export.is_symbolic_dim(steps):
            return plain(SYMBOLIC_SHAPES)
        sizes = [each.size for each in jax.tree.leaves(types[0])]
        if not steps or (sizes and not any(sizes)):
            return plain()

        start = jax.tree.map(_with_dtype, init, types[0])
        jaxpr = jax.make_jaxpr(f)(start, jax.eval_shape(_first, arrays))
        operands = list(jaxpr.consts), jax.tree.leaves(start), jax.tree.leaves(arrays)
        if has_symbolic_shape(operands):
            return plain(SYMBOLIC_SHAPES)
        # The same loop on another line is not compiled again.
        traced, source = (
            Traced.of(jaxpr, len(sizes)),
            notes.caller() if devices.explained.value else "",
        )
        unroll = max(int(steps), 1) if unroll is True else 1 if unroll is False else unroll
        call = Call(operator.name, traced, int(steps), bool(reverse), unroll, source, around)
        if has_no_gpu:
            reasons = ["there is no CUDA GPU", *routes.obstacles(call, devices.target())]
            log_choice(operator.name, "reference", "; ".join(reasons))
            return plain()
        return jax.tree.unflatten(jax.tree.structure(types), routes.run(call, backend, *operands))


def _length(xs: Any, length: int | None) -> Any:
    return next((jnp.shape(each)[0] for each in jax.tree.leaves(xs)), length)


def _with_dtype(value: Any, like: Any) -> Array:
    value = jnp.asarray(value)
    return value if value.dtype == like.dtype else value.astype(like.dtype)


def _first(xs: Any) -> Any:
    return jax.tree.map(lambda each: each[0], xs)
