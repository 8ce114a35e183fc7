"""The backends that can take a caller's loop. Each binds it as a primitive, to compile later."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from pallas_ops._compat import compat, compat_trace
from pallas_ops._compiler import lowering
from pallas_ops._compiler.autodiff import (
    transforms as transforms,  # Importing it registers the primitive's rules.
)
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.loop_ir.ops import asks_for_float32
from pallas_ops._compiler.lowering import choice as choosing
from pallas_ops._compiler.lowering import pipeline, primitive, xla
from pallas_ops._compiler.lowering.kernel import target_for
from pallas_ops._compiler.passes import carries
from pallas_ops._runtime import device as devices
from pallas_ops._runtime.backends import REFERENCE_SCOPE, Backend, Choice, label_of, log_choice
from pallas_ops._runtime.device import Device
from pallas_ops._runtime.failures import ObstacleError, bugs_as_obstacles
from pallas_ops._runtime.operator import Operator
from pallas_ops._runtime.purity import nested

from . import notes, reports
from .call import Analysis, ScanCall, analyse

_MOST_EQUATIONS = 20_000  # A longer step could not compile within a few times XLA's own time.


def operator(name: str, mosaic_first: bool = True) -> Operator[Analysis]:
    return Operator(name, _fastest_first(mosaic_first), lowering.__name__)


def run(
    call: ScanCall,
    backend: str,
    *operands: list[Array],
    keyed: Any = None,
    like: ScanCall | None = None,
) -> list[Array]:
    """Runs a call on the leaves of its consts, carries and xs, and returns last carries and ys.

    `like` is the same recurrence with other ys. It is already compiled, so the backend is chosen
    for it instead.
    """
    try:
        with bugs_as_obstacles(is_named=backend != "auto"):
            if backend == "auto" and (reason := why_too_long(len(list(nested(call.jaxpr.eqns))))):
                log_choice(call.operator, "reference", reason)
                raise ObstacleError(reason)
            reporting, scan = without_reports(call, backend), analyse(call)
            judged = analyse(like) if like else scan
            if not (reporting or is_decided_late(call, backend)):
                mosaic_first = backend == "auto" and _suits_mosaic(judged, devices.target())
                options: dict[str, Any] = {"step": scan.digest, "length": call.length}
    except ObstacleError as bug:
        reasons = bug.args
        with jax.named_scope(REFERENCE_SCOPE):
            return _on_xla(call, call.unroll or 1, operands, lambda: reasons)
    if reporting:
        seconds = _step_seconds(reporting.silent, backend)
        return reporting.run(seconds, lambda call, *given: run(call, backend, *given), *operands)
    compat.sparsify_in_place_of(primitive.loop_p, primitive.as_scan)
    # A custom rule may capture a tracer of the `jit` around it, which an inner one cannot take.
    is_inline = scan.has_rules and compat_trace.is_building_a_jaxpr()
    function = functools.partial(run_chosen if is_inline else _run_jitted, scan)
    if is_decided_late(call, backend):
        first = _first_choice(call)
        log_choice(
            call.operator, label_of(first), "unless its estimate says otherwise once it is lowered"
        )
        return function(first, *operands)
    chooser = operator(call.operator, mosaic_first)
    return chooser.run(backend, judged, function, *operands, keyed=keyed, **options)


def why_too_long(equations: int) -> str | None:
    is_long = equations > _MOST_EQUATIONS
    return f"a step of {equations} operations would take too long to compile" if is_long else None


def is_decided_late(call: ScanCall, backend: str) -> bool:
    """Whether the choice between kernels and XLA can wait until the loop is lowered.

    A `while_loop` is never timed and has no transpose, so nothing needs a decision sooner. JAX also
    traces many that it then drops, such as the primal of a custom derivative. The same goes for a
    scan around such loops, as in a sampler, whose unread results are gone by lowering.
    """
    return call.is_hidden or ((call.is_while or call.holds_only_whiles) and backend == "auto")


def _first_choice(call: ScanCall) -> Choice | None:
    present = (it for it in _fastest_first(False) if not it.unsupported(None, devices.target()))
    return next((Choice(call.operator, it, named=False, provisional=True) for it in present), None)


def without_reports(call: ScanCall, backend: str) -> reports.Reporting | None:
    """Separates the call's reports, or returns None unless they alone keep it out of a kernel."""
    reporting = reports.separated(call)
    return reporting if reporting and _step_seconds(reporting.silent, backend) else None


def _step_seconds(call: ScanCall, backend: str) -> float:
    """The estimated time of one step in kernels, or 0 if the loop has none."""
    scan = analyse(call)
    if not isinstance(target := first_able(scan, backend, devices.target()), Target):
        return 0

    def work_out() -> float:
        kernels, shards = choosing.kernels_of(_compiled(scan, target))
        return float(kernels.seconds(scan.loop, shards)) / call.length if kernels.plans else 0

    return scan.answer(("seconds", target), work_out)


def why_not_whole(call: ScanCall, backend: str, device: Device) -> list[str]:
    """The reasons, if any, to leave this loop to XLA and compile its inner loops instead."""
    scan = analyse(call)
    if not isinstance(target := first_able(scan, backend, device), Target):
        return target
    offer = primitive.offer_of(call.jaxpr, _layout(call), call.offer, device)
    question = "whole", target, backend, primitive.offer_setting(call.offer)
    return scan.answer(question, lambda: _why_not_whole(scan, target, backend, offer))


def _why_not_whole(
    scan: Analysis, target: Target, backend: str, offer: choosing.InnerLoops | None
) -> list[str]:
    found = _compiled(scan, target)
    if backend == "auto":
        is_settled_later = found.kernels and not offer
        reason = None if is_settled_later else choosing.why_slower(scan.loop, found, offer=offer)
        return [reason] if reason else []
    if offer and choosing.xla_is_faster(scan.loop, *choosing.kernels_of(found), offer):
        return [choosing.HOLDS_A_LOOP]
    loops = (eqn for eqn in nested(found.jaxpr.eqns) if eqn.primitive.name in ("scan", "while"))
    has_traps = any(eqn.primitive.name == "cond" for eqn in found.jaxpr.eqns)
    return [] if has_traps or all(map(xla.holds_kernels, loops)) else [choosing.HOLDS_A_LOOP]


def _suits_mosaic(scan: Analysis, device: Device) -> bool:
    target = target_for("mosaic", device)

    def work_out() -> bool:
        if not scan.has_weights:
            return False
        if isinstance(found := scan.compiled(target), ObstacleError):
            return True
        # At the highest precision Triton is up to 1.5 times as fast. It uses spread tiles sooner.
        products = [op for rows in found.kernels for op in rows.loop.products]
        return bool(products) and not any(map(asks_for_float32, products))

    is_possible = scan.has_large_products and not target.why_absent()
    return is_possible and scan.answer(("suits", target), work_out)


def first_able(scan: Analysis, backend: str, device: Device) -> Target | list[str]:
    """The first emitter that can take the loop, or else why none can."""
    names = [
        each.name for each in _fastest_first(backend == "auto" and _suits_mosaic(scan, device))
    ]
    targets = [target_for(name, device) for name in names if backend in ("auto", name)]
    reasons: list[str] = []
    for target in (each for each in targets if not each.why_absent()):
        if not (found := scan.obstacles(target)):
            return target
        reasons = reasons or list(dict.fromkeys(found))
    return reasons or [reason for each in targets if (reason := each.why_absent())]


def _compiled(scan: Analysis, target: Target) -> pipeline.Compiled:
    found = scan.compiled(target)
    assert isinstance(found, pipeline.Compiled)
    return found


def obstacles(call: ScanCall, device: Device) -> list[str]:
    """The reasons why no kernel can take the loop, or an empty list if one can."""
    try:
        with bugs_as_obstacles(is_named=False):
            found = first_able(analyse(call), "auto", device)
    except ObstacleError as bug:
        return list(bug.args)
    return [] if isinstance(found, Target) else found


def run_chosen(scan: Analysis, choice: Choice | None, *operands: list[Array]) -> list[Array]:
    if choice:
        return choice.backend.run(scan, choice, jax.tree.leaves(operands))
    return _on_xla(scan.call, scan.unroll, operands, lambda: obstacles(scan.call, devices.target()))


def _on_xla(
    call: ScanCall, unroll: int, operands: Any, why: Callable[[], Sequence[str]]
) -> list[Array]:
    results = primitive.scan_of(call.jaxpr, _layout(call), unroll, jax.tree.leaves(operands))
    if not devices.explained.value:
        return results
    reasons = why() or ["it was the fastest when timed"]
    return notes.noted(results, notes.of_xla(call.source, call.steps, unroll, reasons))


def _layout(call: ScanCall) -> primitive.LoopForm:
    return primitive.LoopForm(
        call.consts, call.carries, call.length, call.reverse, call.is_backward
    )


_run_jitted = jax.jit(run_chosen, static_argnums=(0, 1))


def _unsupported(name: str, scan: Analysis | None, device: Device) -> str | None:
    target = target_for(name, device)
    if (reason := target.why_absent()) or scan is None:
        return reason
    return "; ".join(scan.obstacles(target)) or None


def _too_slow(name: str, scan: Analysis, device: Device) -> str | None:
    target = target_for(name, device)

    def work_out() -> str | None:
        return choosing.why_slower(carries.without_unchanged(scan.loop), _compiled(scan, target))

    return scan.answer(("slower", target), work_out)


def _bind(scan: Analysis, choice: Choice, operands: Sequence[Array]) -> list[Array]:
    call = scan.call
    request = primitive.Request(
        choice,
        call.unroll,
        scan.allowance,
        call.source,
        call.steps,
        call.saved_dtype,
        offer=call.offer,
        is_hidden=call.is_hidden,
    )
    return primitive.loop_p.bind(*operands, jaxpr=scan.jaxpr, layout=_layout(call), request=request)


@functools.cache
def _fastest_first(mosaic_first: bool) -> Sequence[Backend[Analysis]]:
    """Both emitters as backends. Only Mosaic has clusters, and only Triton one-warp blocks."""
    return [
        Backend[Analysis](
            name,
            _bind,
            functools.partial(_unsupported, name),
            functools.partial(_too_slow, name),
            exportable=name == "mosaic",
            decides_late=True,
        )
        for name in ("mosaic", "triton")[:: 1 if mosaic_first else -1]
    ]
