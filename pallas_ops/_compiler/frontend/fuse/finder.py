"""Intercepts the primitives that a function binds, and hands each loop to the loop compiler.

The function is not traced for this. It runs as it would anyway, so its arguments, its errors and
its side effects are its own. Only jaxprs that hold loops are traced again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core, source_info_util

from pallas_ops._compat import compat, compat_trace
from pallas_ops._compiler.frontend.scan import backends, notes
from pallas_ops._compiler.frontend.scan.call import ScanCall
from pallas_ops._compiler.frontend.scan.indices import with_known_indices
from pallas_ops._compiler.loop_ir.ops import CHECKPOINTS, CUSTOM_CALLS, PLAIN_CALLS, Op
from pallas_ops._compiler.passes import adjoints, foreign
from pallas_ops._runtime import device as devices
from pallas_ops._runtime import purity
from pallas_ops._runtime.backends import REFERENCE_SCOPE
from pallas_ops._runtime.failures import ObstacleError, bugs_as_obstacles

from . import maps, verdicts
from .found import LOOPS, Found, hidden_call
from .interning import interned
from .residuals import StackedResults
from .surroundings import Surroundings

# These are searched for loops. Others, such as `pallas_call`, hold jaxprs that XLA does not run.
_OPENED = PLAIN_CALLS | LOOPS | {"cond", "custom_linear_solve", "custom_vmap_call", "linear_call"}


class Finder(compat_trace.Relay):
    def __init__(self, around: Surroundings) -> None:
        super().__init__()
        self._around, self._residuals = around, StackedResults()

    def successor(self) -> Callable[[], "Finder"]:
        return functools.partial(Finder, self._around.here())

    def is_watched(self, equation: Any) -> bool:
        return _is_watched(equation)

    def process_primitive(self, primitive: Any, operands: Sequence[Any], params: Any, /) -> Any:
        if primitive.name in LOOPS or (primitive.name in _OPENED and _holds_loops(params)):
            around = self._around.here()
            with self.bypassed(), notes.found_at(around.origin):
                return self._process(primitive, operands, params, around)
        if not purity.is_known(primitive.name) or primitive.name in foreign.ITERATIVE:
            op = Op(primitive, [core.Var(jax.typeof(each)) for each in operands], (), params)
            if self._around.backend != "reference" and foreign.hides_loops(op):
                around = self._around.here()
                with self.bypassed(), notes.found_at(around.origin):
                    results = self._hidden(op, operands, around)
                return results if primitive.multiple_results else results[0]
        return super().process_primitive(primitive, operands, params)

    def _process(
        self, primitive: Any, operands: Sequence[Any], params: Any, around: Surroundings
    ) -> Any:
        if not compat_trace.is_building_a_jaxpr() and primitive.name != "jit":
            params = interned(params, ignores_rules=self.is_untransformed)
        if primitive.name == "scan" and around.backend != "reference":
            params = params | {"jaxpr": with_known_indices(Found(primitive, params), operands)}
        if primitive.name in LOOPS:
            scope = adjoints.scope_of(source_info_util.current_name_stack())
            return self._loop(Found(primitive, params, scope), operands, around)
        is_plain_jit = primitive.name == "jit" and compat_trace.is_plain_jit(params)
        if is_plain_jit and self.is_staging and around.is_differentiated:
            # Inline the call, so that a backward loop can find its forward loop's residuals.
            with source_info_util.extend_name_stack(f"jit({params['name']})"):
                return self._inside(around).stage(params["jaxpr"], *operands)
        around = around._replace(is_checkpointed=True) if primitive.name in CHECKPOINTS else around
        return primitive.bind(*operands, **_opened(params, around))

    def _inside(self, call: Surroundings) -> "Finder":
        """A finder for an inlined call, with the call's origin and this finder's residuals."""
        inner = Finder(self._around._replace(origin=call.origin))
        inner._residuals = self._residuals
        return inner

    def _hidden(self, op: Op, operands: Sequence[Any], around: Surroundings) -> list[Any]:
        if around.is_settled:
            return _evaluated(around.inside(), foreign.traced(op), *operands)
        call, xs = hidden_call(op, around), [lax.expand_dims(each, [0]) for each in operands]
        results = (
            lax.squeeze(each, [0]) for each in backends.run(call, around.backend, [], [], xs)
        )
        return list(map(compat_trace.with_weak_type_of, call.jaxpr.out_avals, results))

    def _loop(self, found: Found, operands: Sequence[Any], around: Surroundings) -> list[Any]:
        if around.is_settled:
            params = _opened(found.params, around.inside())
            return found.primitive.bind(*operands, **params)
        unroll, run = found.unroll, None
        try:
            with bugs_as_obstacles(is_named=around.backend not in ("auto", "reference")):
                unroll = unroll if around.backend == "reference" else found.best_unroll
                run = _as_rows(found, operands, around)
                short = found if around.backend == "reference" else found.rerolled()
                bound = functools.cache(lambda: self._as_call(short, operands, around))
                if not (run or (reasons := verdicts.obstacles(short, around, lambda: bound()[0]))):
                    run = self._prepared(*bound(), around)
        except ObstacleError as bug:
            reasons = list(bug.args)
        if run:
            return found.typed(run())

        params = found.params if found.adjoint_pass else _opened(found.params, around)
        with jax.named_scope(REFERENCE_SCOPE):
            results = found.primitive.bind(
                *operands, **params | ({"unroll": unroll} if "unroll" in params else {})
            )
        if devices.explained.value:
            return notes.noted(results, notes.of_xla(notes.source(), found.steps, unroll, reasons))
        return results

    def _as_call(
        self, found: Found, operands: Sequence[Any], around: Surroundings
    ) -> tuple[ScanCall, Sequence[Any]]:
        """The loop as it would be bound, and its operands."""
        operands = [it if hasattr(it, "shape") else jnp.asarray(it) for it in operands]
        call = found.call(around)
        if around.is_transposed and self._pairs_residuals(call, around):
            return self._residuals.leanest(call, operands, around)
        return call, operands

    def _prepared(
        self, call: ScanCall, operands: Sequence[Any], around: Surroundings
    ) -> Callable[[], Any]:
        """Returns a function to run the loop later, as its errors may be the caller's own."""
        if self._pairs_residuals(call, around):
            return self._residuals.prepared(call, operands, around)
        return functools.partial(backends.run, call, around.backend, *call.parts(operands))

    def _pairs_residuals(self, call: ScanCall, around: Surroundings) -> bool:
        is_pure = not compat.has_side_effects(call.jaxpr)
        return self.is_staging and around.is_differentiated and is_pure


def _as_rows(
    found: Found, operands: Sequence[Any], around: Surroundings
) -> Callable[[], Any] | None:
    if around.backend == "reference" or not maps.may_be_mapped(found, around.is_transposed):
        return None
    run = maps.side_by_side(found.call(around), operands)
    return run and functools.partial(run, functools.partial(_evaluated, around))


def _evaluated(around: Surroundings, jaxpr: Any, *operands: Any) -> list[Any]:
    return core.jaxpr_as_fun(with_loops_fused(jaxpr, around))(*operands)


def _jaxprs_in(value: Any) -> list[Any]:
    return [it for it in (value if isinstance(value, tuple) else [value]) if _is_jaxpr(it)]


def _is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr)


def _holds_loops(params: dict[str, Any]) -> bool:
    return any(_may_loop(jaxpr) for value in params.values() for jaxpr in _jaxprs_in(value))


@functools.partial(compat_trace.cached_by_jaxpr, trace_context_in_key=False)
def _may_loop(jaxpr: Any) -> bool:
    return any(map(_is_watched, jaxpr.eqns))


def _is_watched(eqn: Any) -> bool:
    """Whether the equation is, or may hold, a loop.

    A custom rule is traced only once it is needed, so any but JAX's own may hold one.
    """
    name = eqn.primitive.name
    if name in LOOPS or (name in CUSTOM_CALLS and not compat.is_jax_own(eqn.params["call_jaxpr"])):
        return True
    if foreign.hides_loops(eqn):
        return True
    return (name in _OPENED or name in (*CUSTOM_CALLS, "shard_map")) and _holds_loops(eqn.params)


def _opened(params: dict[str, Any], around: Surroundings) -> dict[str, Any]:
    """Returns `params` with the loops in their jaxprs fused."""

    def opened(value: Any) -> Any:
        if not any(map(_may_loop, _jaxprs_in(value))):
            return value
        return jax.tree.map(lambda it: with_loops_fused(it, around) if _may_loop(it) else it, value)

    return {name: opened(value) for name, value in params.items()}


@compat_trace.cached_by_jaxpr
def with_loops_fused(jaxpr: Any, around: Surroundings) -> Any:
    return compat_trace.retraced(jaxpr, functools.partial(Finder, around))
