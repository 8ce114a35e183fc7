"""Reads a record for each loop out of a program that `fuse` has traced."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jax.extend import core, source_info_util

from pallas_ops._compat import compat, compat_trace
from pallas_ops._compiler.frontend.scan import notes
from pallas_ops._compiler.frontend.scan.call import why_not_arrays
from pallas_ops._compiler.frontend.scan.notes import Record
from pallas_ops._compiler.loop_ir.loop import TYPICAL_TURNS
from pallas_ops._compiler.loop_ir.ops import (
    CONSTANT,
    PLAIN_CALLS,
    Op,
    bytes_of,
    called_jaxpr,
    flattened,
    shape_of,
)
from pallas_ops._compiler.lowering import choice, primitive, xla
from pallas_ops._compiler.lowering.pipeline import with_dtypes_of
from pallas_ops._runtime import sharding
from pallas_ops._runtime.backends import REFERENCE_SCOPE
from pallas_ops._runtime.device import Device
from pallas_ops._runtime.failures import ObstacleError

from .found import LOOPS

_LINE = re.compile(r":\d+:\d+")


class _Scope(NamedTuple):
    """What the name stacks of an equation, and of the calls around it, say about it."""

    is_derivative: bool = False
    is_left_to_xla: bool = False


def records_of(jaxpr: Any, device: Device, is_derivative: bool = False) -> Iterator[Record]:
    ops, _, results = flattened(jaxpr)
    ops = [op for op in ops if op.primitive is not CONSTANT]
    scopes = dict(zip(ops, _scopes(jaxpr, _Scope(is_derivative)), strict=True))
    backward = (
        op for op in ops if op.primitive is primitive.loop_p and op.params["layout"].is_backward
    )
    residuals = {var for op in backward for var in op.invars}.difference(results)
    noted = _noted_loops(scopes)
    forward = [noted[op].params["record"] for op in noted if not scopes[op].is_derivative]
    for op, (is_derived, is_left_to_xla) in scopes.items():
        own, inner = None, list[Record]()
        if op.primitive is primitive.loop_p:
            is_derived |= op.params["layout"].is_backward
            own, inner = _with_inner_records(op, device, residuals, is_derived)
        elif op.name in ("rnn_fwd", "rnn_bwd"):
            own = _of_cudnn(op)
        elif op.primitive is notes.note_p:
            own = noted[op].params["record"] if op in noted else None
        else:
            with compat.inside_of(op):
                inner = [it for body in _run_by(op) for it in records_of(body, device, is_derived)]
            # This package's own loops, over chunks of time, follow no loop of the user's.
            is_over_chunks = inner and op.params.get("length") not in (it.length for it in forward)
            if op in noted:
                own = _timed(noted[op].params["record"], op, device)
            elif op.name == "scan" and is_derived and is_left_to_xla and not is_over_chunks:
                own = _timed(_of_derivative(op, forward), op, device)
        yield from inner
        if own:
            own = _beside_inner_loops(own, inner)
            reasons = tuple(_located(reason, own.source) for reason in own.reasons)
            yield replace(own, is_derivative=is_derived, reasons=reasons)


def _scopes(jaxpr: Any, outer: _Scope) -> Iterator[_Scope]:
    """Yields the scope of each equation that `flattened` keeps."""
    for eqn in jaxpr.eqns:
        scope = outer
        if eqn.primitive is notes.note_p or _run_by(eqn):
            names = str(eqn.source_info.name_stack)
            is_tangent = notes.TANGENT_SCOPE in names or compat_trace.is_tangent(eqn.source_info)
            scope = _Scope(
                outer.is_derivative or is_tangent or "transpose(" in names,
                outer.is_left_to_xla or REFERENCE_SCOPE in names,
            )
        if eqn.primitive.name in PLAIN_CALLS:
            yield from _scopes(called_jaxpr(eqn), scope)
        else:
            yield scope._replace(is_derivative=True) if eqn.primitive.name == "rnn_bwd" else scope


def _noted_loops(scopes: dict[Op, _Scope]) -> dict[Op, Op]:
    """Maps each of XLA's loops to the note that follows it. A note with no loop maps to itself."""
    noted: dict[Op, Op] = {}
    loops: list[Op] = []
    for op in scopes:
        if op.name in LOOPS:
            loops.append(op)
        elif op.primitive is notes.note_p:
            free = [each for each in loops if each not in noted]
            marked = [each for each in free if not set(each.outvars).isdisjoint(op.invars)]
            # A layer's note follows some work on the results, and an unused note has no operands.
            alike = [
                each
                for each in free
                if each.params.get("length") == op.params["record"].length
                and scopes[each].is_derivative == scopes[op].is_derivative
            ]
            if found := marked or alike or [op] * bool(op.invars):
                noted[found[-1]] = op
    return noted


def _run_by(equation: Any) -> list[Any]:
    """The jaxprs that the equation runs. A linear solve holds others only for its derivatives."""
    if equation.primitive.name == "custom_linear_solve":
        return [equation.params["jaxprs"].solve]
    return list(core.jaxprs_in_params(equation.params))


def _located(reason: str, source: str) -> str:
    """Makes a reason name the user's line and the library, so that it can be read alone."""
    library = source.partition(" (in ")[2].removesuffix(")")
    is_complete = _LINE.search(reason) and (not library or f"(in {library})" in reason)
    is_own_choice = reason == "named by the caller"
    return reason if is_complete or is_own_choice else f"{reason}. This loop is at {source}"


def _beside_inner_loops(record: Record, inner: Sequence[Record]) -> Record:
    """Corrects the reason of a loop that gave way to inner loops, if none of those then fused."""
    if choice.HOLDS_A_LOOP not in record.reasons or not inner:
        return record
    if any(each.backend != "reference" for each in inner):
        return record
    reason = f"it would gain only with the loop in it at {inner[0].source}, which is left to XLA"
    return replace(record, reasons=(reason,))


def _timed(record: Record, loop: Op, device: Device) -> Record:
    if any(why_not_arrays(body, record.length or 0) for body in _run_by(loop)):
        return record
    with with_dtypes_of(_run_by(loop)[-1]):
        seconds = xla.Model(device.card).control_flow(loop)
    return replace(record, xla_seconds=_per_turn(seconds, record.length))


def _of_derivative(scan: Op, forward: list[Record]) -> Record:
    """The record of a scan that JAX derived from a loop left to XLA.

    JAX records no line for the scan, so this pops that loop's record from `forward` and takes its
    line. Backward passes run in the reverse order of their loops.
    """
    length, reasons = scan.params["length"], ["it is the derivative of a loop that is left to XLA"]
    last = next((i for i in reversed(range(len(forward))) if forward[i].length == length), None)
    source = notes.source() if last is None else forward.pop(last).source
    return notes.of_xla(source, length, scan.params["unroll"], reasons)


def _per_turn(seconds: float, length: int | None) -> float:
    return seconds / TYPICAL_TURNS if length is None else seconds


def _of_cudnn(op: Op) -> Record:
    with source_info_util.user_context(op.source_info.traceback):
        source = notes.source()
    reason = (
        "it is a call of cuDNN, and has no loop to fuse. Keras's LSTM makes that call on a GPU "
        "unless it is given use_cudnn=False"
    )
    return Record(source, shape_of(op.outvars[0])[1], "cudnn", "library", reasons=(reason,))


def _with_inner_records(
    op: Op, device: Device, residuals: set[core.Var], is_derivative: bool
) -> tuple[Record | None, list[Record]]:
    request = op.params["request"]
    with op.ctx.manager:
        own = None if request.is_hidden else _of_primitive(op, device, residuals)
        if own and not own.reasons:
            return own, []
        inner = list(records_of(request.offered(op.params["jaxpr"]), device, is_derivative))
    return own, inner


def _of_primitive(op: Op, device: Device, residuals: set[core.Var]) -> Record:
    request, layout = op.params["request"], op.params["layout"]
    chosen, (loop, _) = request.choice, layout.loop(op.params["jaxpr"])
    mesh = sharding.mesh_of([each.aval for each in op.invars])
    target = request.target(layout, device)
    with with_dtypes_of(op.params["jaxpr"]):
        xla_seconds = _per_turn(xla.Model(device.card).loop(loop), request.length)
    try:
        if not chosen.named and sharding.has_hidden_split(mesh):
            raise ObstacleError(sharding.HIDDEN_SPLIT)
        loop, _, compiled = primitive.plan(**op.params, target=target)
    except ObstacleError as error:
        record = notes.of_xla(request.source, request.length, request.unroll_for(loop), error.args)
        return replace(record, xla_seconds=xla_seconds)
    kernels, shards = choice.kernels_of(compiled)
    with with_dtypes_of(op.params["jaxpr"]):
        seconds = _per_turn(kernels.seconds(loop, shards, is_hopeful=True), request.length)
    has_residuals = request.allowance.theirs and not layout.is_backward
    streamed = loop.length * sum(map(bytes_of, [*loop.xs, *loop.ys]))
    own = max(request.allowance.streamed, loop.length * sum(map(bytes_of, loop.xs)))
    saved = max(streamed - own, 0) if has_residuals else 0
    saved = max(saved, sum(map(bytes_of, residuals.intersection(op.outvars))))
    return Record(
        request.source,
        request.length,
        backend=chosen.backend.name if kernels.plans else "reference",
        strategy=" + ".join(plan.strategy for plan in kernels.plans) or "no loop",
        bytes=compiled.held + saved,
        seconds=seconds if kernels.plans else None,
        xla_seconds=xla_seconds,
    )
