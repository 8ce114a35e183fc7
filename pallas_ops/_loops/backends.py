"""The backends that can take a caller's loop. Each makes it a primitive, to be compiled later."""

import functools
from collections.abc import Sequence

import jax
from jax import Array

from .._core import autotuning, compat_trace
from .._core import device as devices
from .._core.backends import Backend, Choice
from .._core.device import Device
from .._core.operator import Operator
from . import carries, notes, passes, primitive, xla
from . import transforms as transforms  # importing it registers the primitive's rules
from .call import Analysis, Call, analyse
from .kernel import target_for
from .loop import ObstacleError, chain, loops_from


def operator(name: str, has_tiles: bool = True) -> Operator[Analysis]:
    return Operator(name, _fastest_first(has_tiles), __package__)


def run(call: Call, backend: str, *operands: list[Array]) -> list[Array]:
    """From the leaves of consts, carries and xs, to those of the last carries and the ys."""
    scan = analyse(call)
    # A custom rule may capture a tracer of the `jit` around it, which an inner one cannot take.
    is_inline = scan.has_rules and compat_trace.is_building_a_jaxpr()
    function = functools.partial(run_chosen if is_inline else _run_jitted, scan)
    chooser = operator(call.operator, backend == "auto" and _has_tiles(scan, devices.target()))
    with autotuning.unless(scan.has_while):  # on random input it might never end
        return chooser.run(backend, scan, function, *operands, step=scan.digest, length=call.length)


def _has_tiles(scan: Analysis, device: Device) -> bool:
    target = target_for("mosaic", device)
    if target.why_absent() or not scan.has_weights:
        return False
    found = scan.compiled(target)
    return isinstance(found, ObstacleError) or any(rows.loop.products for rows in found.kernels)


def compiled(scan: Analysis, backend: str, device: Device) -> passes.Compiled | list[str]:
    """For the first backend that can take the loop, or else why none can."""
    names = [each.name for each in _fastest_first(_has_tiles(scan, device))]
    targets = [target_for(name, device) for name in names if backend in ("auto", name)]
    reasons: list[str] = []
    for target in (each for each in targets if not each.why_absent()):
        if isinstance(found := scan.compiled(target), passes.Compiled):
            return found
        reasons = reasons or list(dict.fromkeys(found.args))
    return reasons or [reason for each in targets if (reason := each.why_absent())]


def obstacles(call: Call, device: Device) -> list[str]:
    """Why no kernel can take it, if none can."""
    found = compiled(analyse(call), "auto", device)
    return [] if isinstance(found, passes.Compiled) else found


def run_chosen(scan: Analysis, choice: Choice | None, *operands: list[Array]) -> list[Array]:
    if choice:
        return choice.backend.run(scan, choice, jax.tree.leaves(operands))
    call = scan.call
    layout = primitive.Layout(call.consts, call.carries, call.length, call.reverse, False)
    results = primitive.scan_of(scan.jaxpr, layout, scan.unroll, jax.tree.leaves(operands))
    if not devices.explained.value:
        return results
    reasons = obstacles(call, devices.target()) or ["it was the fastest when timed"]
    return notes.noted(results, notes.of_xla(call.source, call.steps, scan.unroll, reasons))


_run_jitted = jax.jit(run_chosen, static_argnums=(0, 1))


def _unsupported(name: str, scan: Analysis | None, device: Device) -> str | None:
    target = target_for(name, device)
    if (reason := target.why_absent()) or scan is None:
        return reason
    found = scan.compiled(target)
    return str(found) if isinstance(found, ObstacleError) else None


def _too_slow(name: str, scan: Analysis, device: Device) -> str | None:
    target = target_for(name, device)
    found = scan.compiled(target)
    assert isinstance(found, passes.Compiled)
    return xla.why_slower(carries.without_unchanged(scan.loop), found, target)


def _bind(scan: Analysis, choice: Choice, operands: Sequence[Array]) -> list[Array]:
    call, chosen = scan.call, passes.BEFORE_DERIVATIVES
    if choice.named and not any(loop.carries for loop in loops_from(chosen, scan.loop)):
        chosen = []  # a backend that was named launches a kernel, even for a counter
    request = primitive.Request(
        choice, call.unroll, scan.streamed, call.source, call.steps, call.saved_dtype
    )
    bind = chain(chosen, functools.partial(primitive.bind, request))
    return scan.ends.leaves(bind(scan.loop, scan.ends.values(operands)))


@functools.cache
def _fastest_first(has_tiles: bool) -> Sequence[Backend[Analysis]]:
    """Only Mosaic has clusters, and only Triton blocks of a single warp."""
    return [
        Backend[Analysis](
            name,
            _bind,
            functools.partial(_unsupported, name),
            functools.partial(_too_slow, name),
            exportable=name == "mosaic",
            decides_late=True,
        )
        for name in ("mosaic", "triton")[:: 1 if has_tiles else -1]
    ]
