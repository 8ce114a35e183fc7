"""`scan`."""

import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import source_info_util

from .._core import device as devices
from .._core.backends import (
    REFERENCE_SCOPE,
    SYMBOLIC_SHAPES,
    has_symbolic_shape,
    log_choice,
    logger,
)
from .._core.operator import Operator, check_name
from ..reference import _scan as definition
from . import backends, notes
from .call import Analysis, Call

_SCAN = backends.operator("scan")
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

    That is where the state of one row of the batch fits on chip, with any weights beside it.
    Any other `f` runs as `lax.scan`, and `explain` says why.

        def step(h, x):
            h = jnp.tanh(x @ w_ih + h @ w_hh)
            return h, h

        h_n, outputs = po.scan(step, h_0, xs)

    Args:
        f: The step, from a carry and one slice of `xs` to the next carry and an output.
        init: The first carry, as any tree of arrays.
        xs: A tree of arrays with time as their first axis, or None.
        length: The number of steps. Needed only where `xs` holds no array.
        reverse: Runs from the last step to the first. Outputs keep the order of `xs`.
        unroll: Applies where the loop runs as `lax.scan`. None unrolls it where that pays.
        backend: "auto", "mosaic", "triton" or "reference".

    Returns:
        The last carry, and the outputs of all steps, stacked.
    """
    return run_scan(_SCAN, backend, f, init, xs, length, reverse, unroll)


def run_scan(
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
        with jax.named_scope(REFERENCE_SCOPE) if reason else contextlib.nullcontext():
            results = definition.scan(f, init, xs, length, reverse, unroll)
        if reason and devices.explained.value:
            record = notes.of_xla(notes.source(), _length(xs, length), unroll or 1, [reason])
            return notes.noted(results, record)
        return results

    check_name(backend)
    if backend == "reference":
        return plain("named by the caller")
    if backend == "auto" and jax.config.jax_disable_jit:
        return plain("jit is disabled")
    has_no_gpu = backend == "auto" and not devices.local_gpu()
    if has_no_gpu and not logger.isEnabledFor(logging.DEBUG):
        return plain()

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
        unroll = max(int(steps), 1) if unroll is True else 1 if unroll is False else unroll
        call, operands = Call.of(
            operator.name, f, start, arrays, int(steps), bool(reverse), unroll, notes.source()
        )
        if has_symbolic_shape(operands):
            return plain(SYMBOLIC_SHAPES)
        if has_no_gpu:
            reasons = ["there is no CUDA GPU", *backends.obstacles(call, devices.target())]
            log_choice(operator.name, "reference", "; ".join(reasons))
            return plain()
        return jax.tree.unflatten(jax.tree.structure(types), backends.run(call, backend, *operands))


def _length(xs: Any, length: int | None) -> Any:
    return next((jnp.shape(each)[0] for each in jax.tree.leaves(xs)), length)


def _with_dtype(value: Any, like: Any) -> Array:
    value = jnp.asarray(value)
    return value if value.dtype == like.dtype else value.astype(like.dtype)
