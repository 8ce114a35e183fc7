"""The primitive that stands for a whole loop, and is compiled into kernels when it is lowered.

By then it has been differentiated and mapped, so the passes see its real sizes and need to
preserve nothing but values.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, mlir

from pallas_ops._compat import compat
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.loop_ir.loop import Ends, Loop, Results, loop_of, results_of
from pallas_ops._compiler.loop_ir.ops import Op, Values, aval_of
from pallas_ops._compiler.passes import adjoints, motion, products
from pallas_ops._compiler.passes.allowance import Allowance
from pallas_ops._runtime import autotuning, backends, sharding
from pallas_ops._runtime import device as devices
from pallas_ops._runtime.backends import Choice
from pallas_ops._runtime.device import Device
from pallas_ops._runtime.failures import ObstacleError, bugs_as_obstacles

from . import choice, fallback, once, xla
from .kernel import target_for
from .pipeline import Compiled, for_passes, with_dtypes_of

loop_p = Primitive("pallas_ops_loop")
loop_p.multiple_results = True


class LoopForm(NamedTuple):
    """A loop's static form. Its jaxpr takes consts, carries and xs, and returns carries and ys."""

    consts: int
    carries: int
    length: int
    reverse: bool
    is_backward: bool

    def loop(self, jaxpr: Any) -> tuple[Loop, Ends]:
        fields = {"length": self.length, "reverse": self.reverse, "is_backward": self.is_backward}
        return loop_of(jaxpr, self.consts, self.carries, **fields)

    def parts[T](self, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        start, end = self.consts, self.consts + self.carries
        return list(operands[:start]), list(operands[start:end]), list(operands[end:])


@dataclass(frozen=True)
class Request:
    """What the caller asked for. Every loop that is derived from the caller's keeps it."""

    choice: Choice
    unroll: int | None
    allowance: Allowance
    source: str
    length: int | None  # None for a `while_loop`
    saved_dtype: np.dtype | None
    is_simplified: bool = False  # whether the passes in `BEFORE_DERIVATIVES` have run
    offer: Callable[[Any], Any] | None = None  # see `ScanCall`
    is_hidden: bool = False  # Its one step is a primitive that holds loops once it is lowered.

    def offered(self, jaxpr: Any) -> Any:
        return self.offer(jaxpr) if self.offer else jaxpr

    def target(self, layout: LoopForm, device: Device) -> Target:
        chosen = self.choice
        tactic = chosen.backward_tactic if layout.is_backward else chosen.tactic
        return target_for(chosen.backend.name, device, tactic, chosen.provisional)

    def unroll_for(self, loop: Loop) -> int:
        return xla.unroll_for(loop) if self.unroll is None else self.unroll


def bind(
    request: Request, loop: Loop, values: Values, apply: Callable[..., Any] = loop_p.bind
) -> Results:
    """Binds a `Loop` as the primitive. Sums become carries of their own dtype, as in `lax.scan`."""
    count = len(loop.consts) + len(loop.carries)

    def step(*args: Array) -> list[Array]:
        outputs = loop.step(*args[:count], *args[count + len(loop.sums) :])
        last, ys = len(loop.carries), len(loop.carries) + len(loop.ys)
        return [*outputs[:last], *map(lax.add, args[count:], outputs[ys:]), *outputs[last:ys]]

    if not loop.outputs:
        return Results({}, {}, {})
    types = [each.aval for each in (*loop.consts, *loop.carries, *loop.sums, *loop.xs)]
    jaxpr = jax.make_jaxpr(step)(*types)
    consts = [*jaxpr.consts, *(values[each] for each in loop.consts)]
    init = [
        *(values[each] for each in loop.carries),
        *(ad.zeros_like_aval(each.aval) for each in loop.sums),
    ]
    layout = LoopForm(len(consts), len(init), loop.length, loop.reverse, loop.is_backward)
    params = {"jaxpr": compat.without_consts(jaxpr), "layout": layout, "request": request}
    arrays = apply(*consts, *init, *(values[each] for each in loop.xs), **params)
    last, sums = len(loop.carries), len(init)
    return results_of(loop, [*arrays[:last], *arrays[sums:], *arrays[last:sums]])


def as_scan(*operands: Array, jaxpr: Any, layout: LoopForm, request: Request) -> list[Array]:
    if request.length is None and layout.length == 1 and not layout.parts(operands)[2]:
        # A `while_loop` is its only step, and needs no loop around it.
        results = jaxpr_as_fun(jaxpr)(*operands)
        return [*results[: layout.carries], *(it[None] for it in results[layout.carries :])]
    return scan_of(jaxpr, layout, request.unroll_for(layout.loop(jaxpr)[0]), operands)


def scan_of(jaxpr: Any, layout: LoopForm, unroll: int, operands: Sequence[Array]) -> list[Array]:
    consts, init, xs = layout.parts(operands)

    def step(carries: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        outputs = jaxpr_as_fun(jaxpr)(*consts, *carries, *xs)
        return outputs[: layout.carries], outputs[layout.carries :]

    last, ys = lax.scan(step, init, xs, layout.length, layout.reverse, unroll)
    return [*last, *ys]


def plan(
    jaxpr: Any, layout: LoopForm, request: Request, target: Target, devices: int = 1
) -> tuple[Loop, Ends, Compiled]:
    """Compiles the loop, or raises an ObstacleError if it is to be left to XLA."""
    loop, ends, target = decide(jaxpr, layout, request, target, devices)
    with bugs_as_obstacles(request.choice.named), for_passes(jaxpr):
        return loop, ends, once.compiled(loop, target, request.allowance.spare)


def decide(
    jaxpr: Any, layout: LoopForm, request: Request, target: Target, devices: int
) -> tuple[Loop, Ends, Target]:
    """Raises an ObstacleError if the loop is to be left to XLA.

    Unlike `plan`, it compiles nothing if an earlier process took the same decision.
    """
    chosen, allowance = request.choice, request.allowance
    pact, is_backward = (None, False) if chosen.named else adjoints.pact_of(jaxpr)
    is_bound = bool(pact and is_backward and pact.is_fused is not None)
    if pact and is_bound and not pact.is_fused:
        raise ObstacleError("its forward pass is left to XLA, and both must round alike")
    if binds := bool(pact and not is_bound):
        assert pact
        pact.is_fused = False
    # Only a launch on several devices can decline. Clearing the flag on one device lets the loop
    # reuse an earlier compilation.
    target = replace(target, may_decline=target.may_decline and devices > 1)
    is_timed = chosen.provisional and not is_bound

    def objections() -> list[str]:
        try:
            with for_passes(jaxpr):
                compiled = once.compiled(loop, target, allowance.spare)
                reason = None if chosen.named else choice.why_larger(loop, compiled, allowance)
                reason = reason or (choice.why_no_adjoint(compiled) if binds else None)
            if is_timed and not reason:
                offer = offer_of(jaxpr, layout, request.offer, target.device)
                reason = choice.why_slower(loop, compiled, devices, offer)
        except ObstacleError as error:
            return list(error.args)
        return [reason] if reason else []

    with bugs_as_obstacles(chosen.named), with_dtypes_of(jaxpr):
        motion.require_pure(jaxpr)
        loop, ends = layout.loop(jaxpr)
        facts = target, allowance, devices, chosen.named, binds, is_timed
        reasons = once.answer(loop, ("fused", facts, offer_setting(request.offer)), objections)
    if reasons:
        raise ObstacleError(*reasons)
    if pact:
        pact.is_fused = True
    return loop, ends, target


def offer_setting(offer: Callable[[Any], Any] | None) -> Any:
    """What the inner loops' cost depends on beside the step, including any tuning results."""
    return offer and (offer, autotuning.MEASUREMENTS)


def offer_of(
    jaxpr: Any, layout: LoopForm, offer: Callable[[Any], Any] | None, device: Device
) -> choice.InnerLoops | None:
    if not offer:
        return None
    return choice.InnerLoops(
        lambda: layout.loop(offer(jaxpr))[0], functools.partial(_priced, device)
    )


def _priced(device: Device, op: Op) -> float | None:
    return _best_seconds(**op.params, device=device) if op.primitive is loop_p else None


@functools.lru_cache(maxsize=64)
def _best_seconds(jaxpr: Any, layout: LoopForm, request: Request, device: Device) -> float:
    target = request.target(layout, device)
    with contextlib.suppress(ObstacleError):
        if not request.is_hidden:
            loop, _, compiled = plan(jaxpr, layout, request, target)
            kernels, shards = choice.kernels_of(compiled)
            return kernels.seconds(loop, shards)
    model = xla.Model(device.card, functools.partial(_priced, device))
    return model.loop(layout.loop(request.offered(jaxpr))[0])


def _result_types(*_: Any, jaxpr: Any, layout: LoopForm, request: Request) -> tuple[list, Any]:
    last, ys = jaxpr.out_avals[: layout.carries], jaxpr.out_avals[layout.carries :]
    return [*last, *(compat.stacked_type(layout.length, each) for each in ys)], jaxpr.effects


def _run_eagerly(*operands: Array, **params: Any) -> Sequence[Array]:
    return _jitted(**params)(*operands)


@functools.lru_cache(maxsize=64)
def _jitted(**params: Any) -> Callable[..., Sequence[Array]]:
    return compat.jitted(loop_p, **params)


def _fall_back(reason: str, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    params["request"].choice.give_up(reason)
    return _lower_on_xla(ctx, *operands, **params)


def _lower_on_xla(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    types: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    with with_dtypes_of(params["jaxpr"]):
        pact, is_backward = adjoints.pact_of(params["jaxpr"])
        if pact and is_backward and pact.is_fused:  # A team multiplied in true float32.
            params["jaxpr"] = products.with_true_float32(params["jaxpr"], is_for_all=True)
        params["jaxpr"] = params["request"].offered(params["jaxpr"])
        if params["layout"].is_backward and not backends.has_symbolic_shape(types):
            with contextlib.suppress(ObstacleError), bugs_as_obstacles(is_named=False):
                motion.require_pure(params["jaxpr"])
                with compat.undone_on_error(ctx):
                    return mlir.lower_fun(_as_backward_scan)(ctx, *operands, **params)
        return mlir.lower_fun(as_scan)(ctx, *operands, **params)


def _as_backward_scan(
    *operands: Array, jaxpr: Any, layout: LoopForm, request: Request
) -> list[Array]:
    loop, ends = layout.loop(jaxpr)
    unroll, spare = request.unroll_for(loop), request.allowance.spare
    return ends.leaves(fallback.run(loop, ends.values(operands), unroll, spare))


def lower_elsewhere(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    platforms = " and ".join(ctx.platforms or ctx.module_context.platforms)
    params["request"].choice.give_up(
        f"kernels need a CUDA GPU, and this program is for {platforms}"
    )
    with with_dtypes_of(params["jaxpr"]):
        return mlir.lower_fun(as_scan)(ctx, *operands, **params)


def lower_kernels(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    if params["request"].is_hidden:
        return _lower_on_xla(ctx, *operands, **params)
    chosen, mesh = params["request"].choice, sharding.mesh_of(ctx.avals_in)
    count = 1 if mesh.explicit_axes else compat.device_count(ctx)
    try:
        for target in _targets(ctx, params["request"], params["layout"], count):
            with devices.building_for(target.device):
                decided = decide(**params, target=target, devices=count)
                try:
                    with compat.undone_on_error(ctx), for_passes(params["jaxpr"]):
                        return _lower_loop(*decided, params["request"], ctx, *operands)
                except Exception as error:
                    reason = chosen.failed_to_build(target.backend, error)
    except ObstacleError as error:
        reason = str(error)
    return _fall_back(reason, ctx, *operands, **params)


def _targets(
    ctx: mlir.LoweringRuleContext, request: Request, layout: LoopForm, count: int
) -> list[Target]:
    """The emitters to try in turn, for `count` devices. Raises an ObstacleError if none can run."""
    types: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    if backends.has_symbolic_shape(types):
        raise ObstacleError(backends.SYMBOLIC_SHAPES)
    chosen = request.target(layout, devices.of_program(compat.assigned_devices(ctx)))
    other = replace(chosen, backend="triton" if chosen.is_mosaic else "mosaic")
    targets, preface = [chosen] if request.choice.named else [chosen, other], ""
    if not request.choice.named and sharding.has_hidden_split(sharding.mesh_of(types)):
        raise ObstacleError(sharding.HIDDEN_SPLIT)
    if not request.choice.named and compat.is_for_export(ctx):
        if count > 1:
            raise ObstacleError(sharding.UNEXPORTED_SPLIT)
        targets = [each for each in targets if each.is_mosaic]
        preface = "JAX refuses to export a triton call, and as for mosaic, "
    if all(each.why_absent() for each in targets):
        raise ObstacleError(f"{preface}{targets[0].why_absent()}")
    return [each for each in targets if not each.why_absent()]


def _lower_loop(
    loop: Loop,
    ends: Ends,
    target: Target,
    request: Request,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
) -> Any:
    given, types = ends.values(operands), ends.values(ctx.avals_in)
    stacked = [compat.stacked_type(loop.length, each.aval) for each in loop.ys]
    ctx = ctx.replace(
        avals_in=_plain(map(types.get, loop.inputs)),
        avals_out=_plain([*map(aval_of, loop.carries.values()), *stacked]),
    )
    outputs = once.lowered(loop, target, request.allowance.spare, ctx, *map(given.get, loop.inputs))
    return ends.leaves(results_of(loop, outputs))


def _plain(types: Iterable[Any]) -> list[Any]:
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in types]


def _checked(*operands: Array, **params: Any) -> Any:
    return jax.make_jaxpr(functools.partial(as_scan, **params))(*operands)


loop_p.def_impl(_run_eagerly)
loop_p.def_effectful_abstract_eval(_result_types)
mlir.register_lowering(loop_p, lower_elsewhere)
mlir.register_lowering(loop_p, lower_kernels, platform="cuda")
compat.require_devices_for_lowering(loop_p)
compat.check_in_place_of(loop_p, _checked)
compat.lower_high_level_steps_itself(loop_p)
