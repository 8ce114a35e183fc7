"""`scan` and `leaky_rnn`."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from .._core import device as devices
from .._core.backends import SYMBOLIC_SHAPES, Choice, has_symbolic_shape, logger
from .._core.operator import Operator, check_name
from .._recurrence import engine
from .._recurrence.loop import Loop
from ..reference import _scan as definition
from . import fused
from .body import Traced

_SCAN, _LEAKY_RNN = (
    Operator[Loop](name, engine.BACKENDS, engine.__package__) for name in ("scan", "leaky_rnn")
)


@_SCAN.publish
def scan[Carry, X, Y](
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    backend: str = "auto",
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, with the whole loop in one kernel where it can be.

    That is where `f` is elementwise in its carry, but for products with weights that stay the same
    from step to step. Any other `f` runs as `lax.scan`, and the debug log says why.

        def step(h, x):
            h = jnp.tanh(x @ w_ih + h @ w_hh)
            return h, h

        h_n, outputs = po.scan(step, h_0, xs)

    Args:
        unroll: Applies where the loop runs as `lax.scan`.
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
    operator: Operator[Loop],
    backend: str,
    f: Callable[..., Any],
    init: Any,
    xs: Any,
    length: int | None,
    reverse: bool,
    unroll: int | bool,
) -> tuple[Any, Any]:
    def plain(init: Any, xs: Any) -> tuple[Any, Any]:
        return lax.scan(f, init, xs, length, reverse, unroll)

    check_name(backend)
    is_moot = backend == "auto" and not (devices.local_gpu() or logger.isEnabledFor(logging.DEBUG))
    if backend == "reference" or is_moot:
        operator.without_kernels(backend, "named by the caller")
        return plain(init, xs)

    # This raises whatever `lax.scan` would, and settles the dtypes of a weakly typed carry.
    types = jax.eval_shape(lambda: plain(init, xs))
    if any(isinstance(each, jax.Ref) for each in jax.tree.leaves(xs)):
        operator.without_kernels(backend, "xs holds a jax.Ref")
        return plain(init, xs)
    xs = jax.tree.map(jnp.asarray, xs)
    steps: Any = jax.tree.leaves(xs)[0].shape[0] if jax.tree.leaves(xs) else length
    if has_symbolic_shape([types, xs]) or jax.export.is_symbolic_dim(steps):
        operator.without_kernels(backend, SYMBOLIC_SHAPES)
        return plain(init, xs)
    if not steps or not all(each.size for each in jax.tree.leaves(types[0])):
        return plain(init, xs)

    init = jax.tree.map(_with_dtype, init, types[0])
    jaxpr = jax.make_jaxpr(f)(init, jax.eval_shape(_first, xs))
    operands = jaxpr.consts, jax.tree.leaves(init), jax.tree.leaves(xs)
    fusion = fused.fuse(Traced.of(jaxpr, len(operands[1])), int(steps))
    if isinstance(fusion, str):
        operator.without_kernels(backend, fusion)
        return plain(init, xs)

    def run(choice: Choice | None, consts: list, init: list, xs: list) -> list[Array]:
        return fused.run(fusion, bool(reverse), unroll, choice, consts, init, xs)

    leaves = operator.run(
        backend, fusion.loop, run, *operands, step=fusion.digest, length=int(steps)
    )
    return jax.tree.unflatten(jax.tree.structure(types), leaves)


def _with_dtype(value: Any, like: Any) -> Array:
    value = jnp.asarray(value)
    return value if value.dtype == like.dtype else value.astype(like.dtype)


def _first(xs: Any) -> Any:
    return jax.tree.map(lambda each: each[0], xs)
