"""Shrinks the residuals of loops that JAX has already differentiated, by rematerialisation.

JAX's forward scan stacks all that its backward scan reads. Here the forward loop also offers the
fewest bytes from which those can be recomputed, and the backward loop takes the offer. What is
then unused is dead code.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend import core
from jax.extend.core import Var

from pallas_ops._compat import compat
from pallas_ops._compiler.autodiff import residuals
from pallas_ops._compiler.frontend.scan import backends
from pallas_ops._compiler.frontend.scan.call import ScanCall, analyse
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import (
    Values,
    aval_of,
    bytes_of,
    evaluate,
    free_variables,
    needed,
)
from pallas_ops._compiler.lowering.pipeline import with_dtypes_of
from pallas_ops._runtime import device as devices

from .surroundings import Surroundings


@dataclass(frozen=True, eq=False)
class _Forward:
    """A forward loop's offer: the values from which its residuals can be recomputed."""

    loop: Loop
    saved: Values  # the arrays that hold every step of these values
    consts: Values

    def sources(self, wanted: Sequence[Var]) -> list[Var]:
        return free_variables(needed(self.loop.ops, wanted, self.saved), wanted)


class _Source(NamedTuple):
    array: Array  # kept so that its id is not reused
    offer: _Forward
    var: Var


class StackedResults:
    """The stacked results of the loops in one jaxpr."""

    def __init__(self) -> None:
        self._origins: dict[int, _Source] = {}  # by the array's id

    def prepared(
        self, call: ScanCall, operands: Sequence[Any], around: Surroundings
    ) -> Callable[[], list[Array]]:
        """Returns a function that runs the loop, and records its offer if it is a forward scan."""
        is_last = call.is_backward or call.is_while
        offering = None if is_last else self._offering(call, operands, around)
        return offering or functools.partial(
            backends.run, call, around.backend, *call.parts(operands)
        )

    def leanest(
        self, call: ScanCall, operands: Sequence[Any], around: Surroundings
    ) -> tuple[ScanCall, Sequence[Any]]:
        """Rewrites a backward loop to read the fewest residuals. Also returns its operands."""
        xs, allowance = call.parts(operands)[2], analyse(call).allowance
        origins = [origin for x in xs if (origin := self._origins.get(id(x)))]
        theirs = sum(origin.array.size * origin.array.dtype.itemsize for origin in origins)
        before = _streamed(call)
        for offer in dict.fromkeys(origin.offer for origin in origins):
            leaner, given = self._taking(offer, call, operands)
            if leaner is not call:
                own = replace(allowance, streamed=allowance.streamed - theirs)
                saved = theirs - (before - _streamed(leaner))
                leaner = replace(leaner, allowance=own.with_residuals(theirs, saved))
                if _can_run(leaner, around):
                    call, operands = leaner, given
        return call, operands

    def _offering(
        self, call: ScanCall, operands: Sequence[Any], around: Surroundings
    ) -> Callable[[], list[Array]] | None:
        scan = analyse(call)
        loop, ends, allowance = scan.loop, scan.ends, scan.allowance
        saved = residuals.choose(loop, (), loop.ys, None, allowance.is_checkpointed)
        ys = [*ends.ys, *(var for var in saved if var not in (*loop.xs, *loop.ys))]

        def step(*inputs: Array) -> list[Array]:
            return evaluate(loop.ops, [*loop.carries.values(), *ys], ends.values(inputs))

        wider, captured = _with_step(call, call.consts, step, call.jaxpr.in_avals)
        # Nothing shows here whether the step had a checkpoint, so its streams allow it nothing.
        sizes = (residuals.stacked_bytes(loop, each) for each in (loop.ys, saved))
        own = replace(allowance, streamed=0)
        wider = replace(wider, allowance=own.with_residuals(*sizes))

        def run() -> list[Array]:
            parts = wider.parts([*captured, *operands])
            results = backends.run(wider, around.backend, *parts, like=call)
            values = ends.values(operands)
            stacked = values | dict(zip(ys, results[call.carries :], strict=True))
            offer = _Forward(loop, {var: stacked[var] for var in saved}, values)
            for var, array in zip(ends.ys, results[call.carries :], strict=False):
                self._origins[id(array)] = _Source(array, offer, var)
            return results[: len(call.jaxpr.outvars)]

        return run if _can_run(call, around) else None

    def _taking(
        self, offer: _Forward, call: ScanCall, operands: Sequence[Any]
    ) -> tuple[ScanCall, list[Any]]:
        """Rewrites the loop to recompute its xs from `offer`, if that reads fewer bytes."""
        wanted = {
            i: origin.var
            for i, array in enumerate(operands)
            if i >= call.consts + call.carries
            if (origin := self._origins.get(id(array))) and origin.offer is offer
        }
        sources = offer.sources(list(wanted.values()))
        xs, consts = (
            [var for var in sources if (var in offer.saved) == it] for it in (True, False)
        )
        # The forward loop's own xs take no more memory, though they are read again.
        size = sum(bytes_of(var) / (1 + (var in offer.loop.xs)) for var in xs)
        if size >= sum(map(bytes_of, set(wanted.values()))):
            return call, list(operands)
        kept = [i for i in range(len(operands)) if i not in wanted]

        def step(fixed: list[Array], own: list[Array], now: list[Array]) -> list[Array]:
            known = dict(zip([*consts, *xs], [*fixed, *now], strict=True))
            recomputed = evaluate(offer.loop.ops, list(wanted.values()), known)
            inputs = dict(zip([*kept, *wanted], [*own, *recomputed], strict=True))
            return core.jaxpr_as_fun(call.jaxpr)(*map(inputs.get, range(len(operands))))

        types = [
            [*map(aval_of, consts)],
            [call.jaxpr.in_avals[i] for i in kept],
            [*map(aval_of, xs)],
        ]
        leaner, captured = _with_step(call, len(consts) + call.consts, step, types)
        fixed, stacked = map(offer.consts.get, consts), map(offer.saved.get, xs)
        return leaner, [*captured, *fixed, *(operands[i] for i in kept), *stacked]


def _with_step(
    call: ScanCall, consts: int, step: Callable[..., list[Array]], types: Sequence[Any]
) -> tuple[ScanCall, list[Any]]:
    """Returns the call with a new step, and what that step captured, which leads its consts."""
    with with_dtypes_of(call.jaxpr):
        traced = jax.make_jaxpr(step)(*types)
    jaxpr, count = compat.without_consts(traced), len(traced.consts) + consts
    return replace(call, identity=id(jaxpr.eqns), jaxpr=jaxpr, consts=count), list(traced.consts)


def _streamed(call: ScanCall) -> int:
    return call.length * sum(map(bytes_of, call.parts(call.jaxpr.invars)[2]))


def _can_run(call: ScanCall, around: Surroundings) -> bool:
    return isinstance(backends.first_able(analyse(call), around.backend, devices.target()), Target)
