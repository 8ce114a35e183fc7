"""One call of `scan`, and what can be known of it before a backend is chosen."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from pallas_ops._compat import compat
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.loop_ir.loop import loop_of
from pallas_ops._compiler.loop_ir.ops import CUSTOM_CALLS
from pallas_ops._compiler.lowering import once, xla
from pallas_ops._compiler.lowering.pipeline import Compiled, for_passes
from pallas_ops._compiler.passes import motion, products
from pallas_ops._compiler.passes.allowance import Allowance
from pallas_ops._compiler.passes.carries import without_unchanged
from pallas_ops._compiler.passes.decompose import decomposed
from pallas_ops._runtime.backends import SYMBOLIC_SHAPES, has_symbolic_shape
from pallas_ops._runtime.failures import ObstacleError
from pallas_ops._runtime.purity import nested

from .digest import digest


@dataclass(frozen=True)
class ScanCall:
    """The static part of a call, with no array values, so equal calls share analysis and code."""

    operator: str
    identity: int  # the id of the step's list of equations, which JAX's cache reuses
    jaxpr: Any = field(compare=False)  # from consts, carries and xs to carries and ys
    consts: int
    carries: int
    length: int
    reverse: bool
    unroll: int | None
    source: str
    saved_dtype: np.dtype | None  # see `residuals.choose`
    is_backward: bool = False  # see `Loop`
    is_while: bool = False  # Its one step is the caller's `while_loop`.
    holds_only_whiles: bool = False  # see `backends.is_decided_late`
    is_hidden: bool = False  # Its one step is a primitive that is lowered as loops.
    allowance: Allowance | None = None  # overrides the one derived from its xs and ys
    offer: Callable[[Any], Any] | None = None  # hands a step's inner loops to the compiler

    @classmethod
    def of(
        cls,
        operator: str,
        step: Callable[..., Any],
        init: Any,
        xs: Any,
        length: int,
        reverse: bool = False,
        unroll: int | None = None,
        source: str = "",
        saved_dtype: np.dtype | None = None,
    ) -> tuple["ScanCall", list[list[Any]]]:
        """Traces `step`, and returns the call with the leaves of its consts, carries and xs."""
        first = jax.tree.map(lambda x: compat.type_at_a_step(length, jax.typeof(x)), xs)
        traced = jax.make_jaxpr(step)(init, first)
        operands = [list(traced.consts), jax.tree.leaves(init), jax.tree.leaves(xs)]
        call = cls(
            operator=operator,
            identity=id(traced.eqns),
            jaxpr=compat.without_consts(traced),
            consts=len(operands[0]),
            carries=len(operands[1]),
            length=length,
            reverse=reverse,
            unroll=unroll,
            source=source,
            saved_dtype=saved_dtype,
        )
        return call, operands

    def parts(self, operands: Sequence[Any]) -> list[list[Any]]:
        """Splits flat operands into consts, carries and xs."""
        start, end = self.consts, self.consts + self.carries
        return [list(operands[:start]), list(operands[start:end]), list(operands[end:])]

    @property
    def steps(self) -> int | None:
        return None if self.is_while else self.length


class Analysis:
    """What the compiler knows of a call. The costly parts are computed on first use."""

    def __init__(self, call: ScanCall) -> None:
        self.call, self.jaxpr = call, call.jaxpr
        fields = {"length": call.length, "reverse": call.reverse, "is_backward": call.is_backward}
        self.loop, self.ends = loop_of(self.jaxpr, call.consts, call.carries, **fields)
        names = {eqn.primitive.name for eqn in nested(self.jaxpr.eqns)}
        self.has_rules = not names.isdisjoint(CUSTOM_CALLS)
        self.allowance = call.allowance or Allowance.of(self.loop, self.jaxpr)
        self._on_teams: dict[Target, Compiled] = {}  # Both emitters have the same teams.

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.jaxpr, self.call.consts, self.call.carries, self.loop)

    @functools.cached_property
    def has_large_products(self) -> bool:
        return has_large_products(nested(self.jaxpr.eqns))

    @functools.cached_property
    def has_weights(self) -> bool:
        """Whether its recurrence multiplies by weights that are large enough for tensor cores."""
        with for_passes(self.jaxpr):
            return bool(products.by_weights(decomposed(without_unchanged(self.loop))[0]))

    @property
    def unroll(self) -> int:
        return xla.unroll_for(self.loop) if self.call.unroll is None else self.call.unroll

    def compiled(self, target: Target) -> Compiled | ObstacleError:
        """Compiles the loop, or returns why not. Prefer `answer`, which later processes reuse."""
        reasons, either = list(self._impurities), replace(target, backend="")
        known = self._on_teams.get(either)
        # Mosaic has the faster tiles, so where teams beat those, they beat Triton's too.
        if known and known.target != target and (known.target.is_mosaic or not self.has_weights):
            return known
        try:
            with for_passes(self.jaxpr):
                found = once.compiled(self.loop, target, self.allowance.spare)
        except ObstacleError as error:
            return ObstacleError(*reasons, *error.args)
        if not (reasons or any(rows.loop.products for rows in found.kernels)):
            self._on_teams[either] = found
        return ObstacleError(*reasons) if reasons else found

    def answer[T](self, question: Sequence[Any], work_out: Callable[[], T]) -> T:
        """Caches the answer to a question about the compiled loop, by `once.answer`."""
        if self._impurities:  # The `Loop` omits them, so it is no key for this call.
            return work_out()
        return once.answer(self.loop, (*question, self.allowance.spare), work_out)

    def obstacles(self, target: Target) -> list[str]:
        def work_out() -> list[str]:
            found = self.compiled(target)
            return list(found.args) if isinstance(found, ObstacleError) else []

        return self.answer(("obstacles", target), work_out)

    @functools.cached_property
    def _impurities(self) -> list[str]:
        return list(motion.impurities(self.jaxpr))


analyse = functools.lru_cache(maxsize=64)(Analysis)


def has_large_products(equations: Iterable[Any]) -> bool:
    dots = (eqn for eqn in equations if eqn.primitive.name == "dot_general")
    return any(var.aval.size > products.SMALL_WEIGHTS for dot in dots for var in dot.invars)


def why_not_arrays(jaxpr: Any, length: Any) -> str | None:
    """Why some value of a step is not an array of a static shape, if one is not."""
    types = [*jaxpr.in_avals, *(var.aval for eqn in nested(jaxpr.eqns) for var in eqn.outvars)]
    if odd := [each for each in types if not isinstance(each, jax.core.ShapedArray)]:
        remedy = "In place of a jax.Ref, carry the array through the loop"
        return f"it has a value of {odd[0]}, which is not an array. {remedy}"
    is_symbolic = has_symbolic_shape(types) or jax.export.is_symbolic_dim(length)
    return SYMBOLIC_SHAPES if is_symbolic else None
