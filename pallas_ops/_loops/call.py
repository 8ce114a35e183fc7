"""One call of `scan`, and what can be known of it before a backend is chosen."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core

from .._core import compat
from .._threads.target import Target
from . import chunks, products, xla
from .carries import without_unchanged
from .decompose import decomposed
from .digest import digest
from .loop import ObstacleError, loop_of
from .ops import CUSTOM_CALLS, Op, nested
from .passes import Compiled, compile_loop

_GUARDED = frozenset({"while", "pure_callback"})  # the one might not end, and the other might raise
_DRAWS_BY_CALL = ("rng_uniform", "rng_bit_generator")


@dataclass(frozen=True)
class Call:
    """Without the values of its arrays, so equal calls share their analysis and their code."""

    operator: str
    identity: int  # of the step's list of equations, which JAX's cache reuses
    jaxpr: Any = field(compare=False)  # from consts, carries and xs to carries and ys
    consts: int
    carries: int
    length: int
    reverse: bool
    unroll: int | None
    source: str
    saved_dtype: np.dtype | None  # see `residuals.choose`
    is_backward: bool = False  # see `Loop`
    is_while: bool = False  # its one step is the caller's `while_loop`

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
    ) -> tuple["Call", list[list[Any]]]:
        """And the leaves of its consts, carries and xs."""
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
        """Its consts, carries and xs."""
        start, end = self.consts, self.consts + self.carries
        return [list(operands[:start]), list(operands[start:end]), list(operands[end:])]

    @property
    def steps(self) -> int | None:
        return None if self.is_while else self.length


class Analysis:
    """Each part is worked out when it is first asked for."""

    def __init__(self, call: Call) -> None:
        self.call, self.jaxpr = call, call.jaxpr
        fields = {"length": call.length, "reverse": call.reverse, "is_backward": call.is_backward}
        self.loop, self.ends = loop_of(self.jaxpr, call.consts, call.carries, **fields)
        names = {eqn.primitive.name for eqn in nested(self.jaxpr.eqns)}
        self.has_rules, self.has_while = not names.isdisjoint(CUSTOM_CALLS), "while" in names
        self.streamed = chunks.streamed_bytes(self.loop)
        self._compiled: dict[Target, Compiled | ObstacleError] = {}

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.jaxpr, self.call.consts, self.call.carries, self.loop)

    @functools.cached_property
    def has_weights(self) -> bool:
        """Whether its recurrence multiplies by weights that are large enough for tensor cores."""
        dots = (eqn for eqn in nested(self.jaxpr.eqns) if eqn.primitive.name == "dot_general")
        if all(var.aval.size <= products.SMALL_WEIGHTS for dot in dots for var in dot.invars):
            return False
        try:
            return bool(products.by_weights(decomposed(without_unchanged(self.loop))[0]))
        except Exception:  # compiling it will say why
            return False

    @property
    def unroll(self) -> int:
        return xla.unroll_for(self.loop) if self.call.unroll is None else self.call.unroll

    def compiled(self, target: Target) -> Compiled | ObstacleError:
        if target not in self._compiled:
            reasons = list(_impurities(self.jaxpr))
            try:
                self._compiled[target] = compile_loop(self.loop, target, self.streamed, False)
            except ObstacleError as error:
                reasons += error.args
            if reasons:
                self._compiled[target] = ObstacleError(*reasons)
        return self._compiled[target]


analyse = functools.lru_cache(maxsize=64)(Analysis)


def _impurities(jaxpr: Any) -> Iterator[str]:
    """What must happen once at each step, in order, and only if the step asks for it."""
    for eqn in nested(jaxpr.eqns):
        op = Op(eqn.primitive, eqn.invars, eqn.outvars, source_info=eqn.source_info)
        if op.name == "cond" and not eqn.params.get("branches_platforms"):
            names = {each.primitive.name for each in nested([eqn])}
            for name in sorted(names & _GUARDED):
                yield op.describe(f"guards a {name}, which may not run where it is not taken")
        if any(core.jaxprs_in_params(eqn.params)):
            continue
        if eqn.effects:
            yield op.describe("has an effect")
        elif op.name in _DRAWS_BY_CALL or any("rbg" in str(var.aval) for var in eqn.invars):
            yield op.describe("would draw other numbers outside XLA's loop")
