"""A `scan` or a `while` that `fuse` has found, and its conversion to a `ScanCall`."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core

from pallas_ops._compat import compat, compat_trace
from pallas_ops._compiler.frontend.scan import notes, repeats
from pallas_ops._compiler.frontend.scan.call import (
    ScanCall,
    analyse,
    has_large_products,
    why_not_arrays,
)
from pallas_ops._compiler.loop_ir import matmuls
from pallas_ops._compiler.loop_ir.loop import Kind, Loop, loop_of
from pallas_ops._compiler.loop_ir.ops import Op, aval_of
from pallas_ops._compiler.lowering import xla
from pallas_ops._compiler.lowering.pipeline import for_passes
from pallas_ops._compiler.lowering.primitive import loop_p
from pallas_ops._compiler.passes import foreign, products
from pallas_ops._compiler.passes.decompose import decomposed
from pallas_ops._compiler.row_ir.rules import RULES, linear_in
from pallas_ops._runtime.backends import REFERENCE_SCOPE
from pallas_ops._runtime.purity import nested

from .surroundings import InnerFinder, Surroundings

LOOPS = frozenset({"scan", "while"})
_LEAST_UNROLLED = 16  # steps. A shorter loop is more often over layers than over time.
_TINY_STEP = 60  # equations, as in a binary search. Such a step is unrolled at any length.


@dataclass(frozen=True, eq=False)
class Found:
    primitive: Any
    params: dict[str, Any]
    # Which pass of Equinox's adjoint this loop is, if any. Its inner loops then cannot fuse alone.
    adjoint_pass: str | None = None

    @property
    def is_while(self) -> bool:
        return self.primitive.name == "while"

    @property
    def body(self) -> Any:
        return self.params["body_jaxpr" if self.is_while else "jaxpr"]

    @property
    def steps(self) -> int | None:
        return self.params.get("length")

    @property
    def unroll(self) -> int:
        """The caller's unroll factor, with JAX's 0 read as all the steps."""
        return self.params.get("unroll", 1) or self.params["length"]

    @property
    def is_unrolled(self) -> bool:
        """Whether the scan is fully unrolled, and so is no longer a loop."""
        return isinstance(self.steps, int) and self.unroll >= self.steps

    @functools.cached_property
    def equations(self) -> list[Any]:
        """The loop's equations, at every depth."""
        return [eqn for jaxpr in core.jaxprs_in_params(self.params) for eqn in nested(jaxpr.eqns)]

    @functools.cached_property
    def inner_loops(self) -> list["Found"]:
        loops = (
            Found(it.primitive, it.params) for it in self.equations if it.primitive.name in LOOPS
        )
        return [each for each in loops if not each.is_unrolled]

    @property
    def holds_settled_loops(self) -> bool:
        """Whether it holds loops for which this package has already chosen a backend."""
        return any(
            eqn.primitive is loop_p or REFERENCE_SCOPE in str(eqn.source_info.name_stack)
            for eqn in self.equations
        )

    @functools.cached_property
    def why_not_arrays(self) -> str | None:
        found = (why_not_arrays(it, self.steps or 0) for it in core.jaxprs_in_params(self.params))
        return next(filter(None, found), None)

    @property
    def has_streams(self) -> bool:
        if self.is_while:
            return False
        jaxpr, (consts, carries, *_) = self.body, compat.scan_layout(self)
        return len(jaxpr.invars) > consts + carries or len(jaxpr.outvars) > carries

    @property
    def best_unroll(self) -> int:
        """The unroll factor to use if the loop is left to XLA."""
        if self.is_while or self.unroll != 1 or self.why_not_arrays:
            return self.unroll
        is_plain = not (self.body.effects or self.inner_loops or self.holds_settled_loops)
        is_small = len(self.equations) <= xla.most_unrolled_operations()
        is_tiny = len(self.equations) <= _TINY_STEP and not self.has_streams
        is_short = self.params["length"] < _LEAST_UNROLLED and not is_tiny
        if is_short or not (is_plain and is_small):
            return 1
        loop = self._scanned
        dots = [op for op in loop.core if op.name == "dot_general"]
        has_layers = any(
            loop.kinds[var] == Kind.STEPPED and aval_of(var).size > products.SMALL_WEIGHTS
            for dot in dots
            for var in dot.invars
        )
        return 1 if has_layers else xla.unroll_for(loop)

    @property
    def trains(self) -> bool:
        """Whether it is a scan that multiplies by weights which change."""
        return not (self.is_while or self.why_not_arrays) and matmuls.changes_weights(self._scanned)

    @functools.cached_property
    def _scanned(self) -> Loop:
        consts, carries, length, _ = compat.scan_layout(self)
        return loop_of(self.body, consts, carries, length=length)[0]

    def rerolled(self) -> "Found":
        """The same loop, with the repeated calls of a long step as inner scans."""
        body = self.body if self.why_not_arrays else repeats.rerolled(self.body)
        name = "body_jaxpr" if self.is_while else "jaxpr"
        return self if body is self.body else replace(self, params=self.params | {name: body})

    def call(self, around: Surroundings) -> ScanCall:
        holds_loops = self.inner_loops or any(map(foreign.hides_loops, self.equations))
        if self.is_while:
            jaxpr = _as_step(self.body, tuple(self.params.items()), self.adjoint_pass)
            consts = self.params["cond_nconsts"] + self.params["body_nconsts"]
            carries, length, reverse = len(jaxpr.outvars), 1, False
        else:
            jaxpr, (consts, carries, length, reverse) = self.body, compat.scan_layout(self)
        call = ScanCall(
            operator="fuse",
            identity=id(jaxpr.eqns),
            jaxpr=jaxpr,
            consts=consts,
            carries=carries,
            length=length,
            reverse=reverse,
            unroll=self.best_unroll,
            source=notes.source(),
            saved_dtype=None,
            is_backward=around.is_transposed and self._is_linear,
            is_while=self.is_while,
            holds_only_whiles=not around.is_differentiated and self._holds_only_whiles,
            offer=InnerFinder(around._replace(is_settled=self.is_while))
            if holds_loops and not self.adjoint_pass
            else None,
        )
        if not around.is_checkpointed:
            return call
        return replace(call, allowance=replace(analyse(call).allowance, is_checkpointed=True))

    @functools.cached_property
    def _holds_only_whiles(self) -> bool:
        """Whether it has inner loops, all `while_loop`s, and nothing to decide at trace time.

        A custom VJP, reports, or large products (which choose the emitter) need such a decision.
        """
        if not self.inner_loops or not all(each.is_while for each in self.inner_loops):
            return False
        has_rule = any(eqn.primitive.name == "custom_vjp_call" for eqn in self.equations)
        return not (has_rule or self.body.effects or has_large_products(self.equations))

    @functools.cached_property
    def _is_linear(self) -> bool:
        """Whether the step is linear in its carries.

        A transposed scan is; a loop in a custom VJP may not be.
        """
        with for_passes(self.body):
            return not self.is_while and _is_linear(decomposed(self._scanned)[0])

    def typed(self, results: Sequence[Array]) -> list[Array]:
        """Restores the results' weak types, on which later type promotion may depend."""
        return list(map(compat_trace.with_weak_type_of, self.body.out_avals, results))


@compat_trace.cached_by_jaxpr
def _as_step(body: Any, items: tuple[tuple[str, Any], ...], scope: str | None) -> Any:
    """Wraps a `while` as a loop's only step, under the name of its adjoint pass if it has one."""
    params = dict(items)
    types = [*params["cond_jaxpr"].in_avals[: params["cond_nconsts"]], *body.in_avals]
    bind = functools.partial(lax.while_p.bind, **params)
    return jax.make_jaxpr(jax.named_call(bind, name=scope) if scope else bind)(*types)


def hidden_call(equation: Any, around: Surroundings) -> ScanCall:
    """Wraps a primitive that lowers to loops as a loop's only step, with its operands as the xs.

    JAX's own rules then transform it, and it is expanded only when it is lowered.
    """
    types = tuple(each.aval for each in equation.invars)
    jaxpr = _as_lone_step(equation.primitive, types, tuple(equation.params.items()))
    offer, source = InnerFinder(around._replace(is_settled=True)), notes.source()
    return ScanCall(
        "fuse", id(jaxpr.eqns), jaxpr, 0, 0, 1, False, 1, source, None, is_hidden=True, offer=offer
    )


@functools.lru_cache(maxsize=64)
def _as_lone_step(
    primitive: Any, types: tuple[Any, ...], items: tuple[tuple[str, Any], ...]
) -> Any:
    return jax.make_jaxpr(functools.partial(primitive.bind, **dict(items)))(*types)


def _is_linear(loop: Loop) -> bool:
    def holds_for(op: Op) -> bool:
        if op.name == "inner_loop":
            return _is_linear(op.params["loop"])
        looped = [i for i, var in enumerate(op.invars) if loop.kinds[var] == Kind.LOOPED]
        return op.name in RULES and bool(linear_in(op, looped))

    return not loop.is_open and all(map(holds_for, loop.core))
