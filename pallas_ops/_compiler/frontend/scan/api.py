"""The public `scan`, which traces `lax.scan` once and hands its equation to the loop compiler."""

import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import Var

from pallas_ops._compat import compat, compat_trace
from pallas_ops._compiler.loop_ir.ops import Op, Values, aval_of, flattened, plain_type
from pallas_ops._runtime import device as devices
from pallas_ops._runtime.backends import REFERENCE_SCOPE, log_choice, logger
from pallas_ops._runtime.failures import PACKAGE
from pallas_ops._runtime.operator import Operator, check_name
from pallas_ops.reference import _scan as definition

from . import backends, notes
from .call import Analysis, ScanCall, why_not_arrays
from .indices import with_known_indices
from .repeats import rerolled

_SCAN = backends.operator("scan")
# This makes messages name the caller's lines, and not this package's.
source_info_util.register_exclusion(PACKAGE + os.sep)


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
        return _noted(results, _length(xs, length), unroll, reason) if reason else results

    check_name(backend)
    if backend == "reference":
        return plain("named by the caller")
    if backend == "auto" and jax.config.jax_disable_jit:
        return plain("jit is disabled")
    if backend == "auto" and not devices.local_gpu() and not logger.isEnabledFor(logging.DEBUG):
        return plain()

    with jax.disable_jit(False):
        # This is the only trace of `f`, so it raises and repeats just what `lax.scan` would.
        traced, types = jax.make_jaxpr(lambda: plain(), return_shape=True)()
        ops, _, results = flattened(traced)
        known: Values = {}
        for op in ops:
            args = [known[var] for var in op.invars]
            if op.name == "scan":
                carries = results[: len(jax.tree.leaves(types[0]))]
                made = _run(operator, backend, op, args, carries, has_unroll=unroll is not None)
            else:
                made = op(*args)
            known.update(zip(op.outvars, made, strict=True))
    arrays = (it if isinstance(it, Array) else jnp.asarray(it) for it in map(known.get, results))
    return jax.tree.unflatten(jax.tree.structure(types), arrays)


def _run(
    operator: Operator[Analysis],
    backend: str,
    op: Op,
    operands: list[Any],
    carries: list[Var],
    has_unroll: bool,
) -> list[Array]:
    """Runs JAX's scan equation as a kernel if it can. `carries` are the caller's final carries."""
    jaxpr, (consts, count, length, reverse) = op.params["jaxpr"], compat.scan_layout(op)
    if reason := why_not_arrays(jaxpr, length):
        operator.without_kernels(backend, reason)
        with jax.named_scope(REFERENCE_SCOPE):
            return _noted(op(*operands), length, op.params["unroll"], reason)
    sizes = [aval_of(each).size for each in carries]
    if not length or (sizes and not any(sizes)):
        return op(*operands)

    jaxpr = rerolled(with_known_indices(op, operands))
    unroll = (op.params["unroll"] or length) if has_unroll else None
    call = ScanCall(
        operator.name,
        id(jaxpr.eqns),
        jaxpr,
        consts,
        count,
        length,
        bool(reverse),
        unroll,
        notes.source(),
        None,
    )
    if backend == "auto" and not devices.local_gpu():
        reasons = ["there is no CUDA GPU", *backends.obstacles(call, devices.target())]
        log_choice(operator.name, "reference", "; ".join(reasons))
        return op(*operands)
    parts = call.parts([it if isinstance(it, Array) else jnp.asarray(it) for it in operands])
    # JAX turns unchanged carries into leading consts, but the tuning key counts them as carries.
    keyed = parts[0][len(carries) - count :], list(map(plain_type, carries)), parts[2]
    arrays = backends.run(call, backend, *parts, keyed=keyed)
    return list(map(compat_trace.with_weak_type_of, map(aval_of, op.outvars), arrays))


def _noted[Results](results: Results, length: Any, unroll: int | None, reason: str) -> Results:
    if not devices.explained.value:
        return results
    return notes.noted(results, notes.of_xla(notes.source(), length, unroll or 1, [reason]))


def _length(xs: Any, length: int | None) -> Any:
    return next((jnp.shape(each)[0] for each in jax.tree.leaves(xs)), length)
