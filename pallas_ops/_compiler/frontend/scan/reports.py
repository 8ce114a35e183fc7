"""Takes the prints and progress reports out of a step, and replays them after each chunk of time.

A callback with no results cannot change the loop. So the loop stacks its operands, and a second
loop makes the same calls in the same order. That one visits only the steps that have any.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend import core
from jax.interpreters import partial_eval

from pallas_ops._compat import compat
from pallas_ops._compiler.loop_ir.ops import CHECKPOINTS, PLAIN_CALLS, Op, bytes_of, called_jaxpr
from pallas_ops._compiler.lowering.pipeline import with_dtypes_of
from pallas_ops._compiler.passes import chunks
from pallas_ops._runtime.backends import REFERENCE_SCOPE

from .call import ScanCall

_CALLBACKS = frozenset({"debug_callback", "debug_print", "io_callback"})
_CHUNK_SECONDS, _CHUNK_BYTES = 0.1, 50 * 10**6

type _Note = Callable[[Any, list[Any]], None]  # takes an equation that reports, and its operands


@dataclass(frozen=True, eq=False)
class Reporting:
    silent: ScanCall  # Its last ys are the operands of the reports.
    ys: int  # the number of the caller's own ys, which come first
    replay: Any  # a jaxpr that makes one step's reports, from the consts and those operands
    is_sparse: bool  # Only some steps report, and the last y flags them.

    def run(
        self, step_seconds: float, run: Callable[..., list[Array]], *operands: list[Array]
    ) -> list[Array]:
        """Runs and reports chunk by chunk. `run(call, consts, carries, xs)` runs a silent loop."""
        call, (consts, init, xs) = self.silent, operands
        count = call.carries + self.ys

        def advance(length: int, init: list[Array], xs: list[Array]) -> list[Array]:
            results = run(replace(call, length=length), consts, init, xs)
            with jax.named_scope(REFERENCE_SCOPE):
                self._replay(length, *lax.stop_gradient((consts, results[count:])))
            return results[:count]

        size = compat.mapped_copies() * sum(map(bytes_of, call.jaxpr.outvars[count:]))
        most = min(int(_CHUNK_SECONDS / step_seconds), _CHUNK_BYTES // max(size, 1), call.length)
        steps = chunks.equal_chunks(call.length, most)
        return chunks.run(steps, call.length, call.reverse, advance, init, xs)

    def _replay(self, length: int, consts: list[Array], streams: list[Array]) -> None:
        def report(_: None, now: list[Array]) -> tuple[None, None]:
            core.jaxpr_as_fun(self.replay)(*consts, *now)
            return None, None

        if not self.is_sparse:
            lax.scan(report, None, streams, length, self.silent.reverse)
            return
        flags = _unless_mapped(streams[-1][::-1] if self.silent.reverse else streams[-1])
        (turns,) = jnp.nonzero(flags, size=length)
        times = length - 1 - turns if self.silent.reverse else turns
        lax.fori_loop(
            0, flags.sum(), lambda i, _: report(_, [it[times[i]] for it in streams])[0], None
        )


@custom_vmap
def _unless_mapped(flags: Array) -> Array:
    """Returns `flags`, or all true if they are mapped, as a mapped `cond` reports at every step."""
    return flags


@_unless_mapped.def_vmap
def _every_step(size: int, mapped: Sequence[bool], flags: Array) -> tuple[Array, bool]:
    return jnp.ones(flags.shape[1:], bool) if mapped[0] else flags, False


@functools.lru_cache(maxsize=64)
def separated(call: ScanCall) -> Reporting | None:
    """Splits off the step's reports. Returns None unless it has effects, all of them reports."""
    if call.is_while or not (compat.has_side_effects(call.jaxpr) and _only_reports(call.jaxpr)):
        return None
    # Each report, with where its operands are among the consts and the streams.
    found: list[tuple[Any, list[int]]] = []

    def step(*inputs: Array) -> list[Array]:
        given, flags = list(inputs[: call.consts]), []

        def note(eqn: Any, operands: list[Any]) -> None:
            flags.append(_happens(eqn, operands))
            jaxpr, read = _effects_of(eqn)
            operands = [each for each, is_read in zip(operands, read, strict=True) if is_read]
            given.extend(it for it in operands if id(it) not in map(id, given))
            found.append((jaxpr, [list(map(id, given)).index(id(it)) for it in operands]))

        results = _silently(call.jaxpr, note, *inputs)
        sparse.append(not any(flag is True for flag in flags))
        return [
            *results,
            *given[call.consts :],
            *[functools.reduce(jnp.logical_or, flags)] * sparse[0],
        ]

    def replay(*given: Array) -> None:
        for jaxpr, places in found:
            core.jaxpr_as_fun(jaxpr)(*(given[place] for place in places))

    sparse: list[bool] = []
    with with_dtypes_of(call.jaxpr):
        traced = jax.make_jaxpr(step)(*call.jaxpr.in_avals)
        count = len(call.jaxpr.outvars)
        replayed = jax.make_jaxpr(replay)(
            *traced.in_avals[: call.consts], *traced.out_avals[count:]
        )
    silent = replace(call, identity=id(traced.eqns), jaxpr=traced)
    return Reporting(silent, count - call.carries, replayed, sparse[0])


def _only_reports(jaxpr: Any) -> bool:
    """Whether every effect in the jaxpr is a report that can be replayed.

    None under a checkpoint can be, since that repeats its effects. Nor can those of an inner loop,
    which cannot be counted beforehand.
    """

    def holds_for(eqn: Any) -> bool:
        name = eqn.primitive.name
        if name == "cond" or name in PLAIN_CALLS - CHECKPOINTS:
            return all(map(_only_reports, core.jaxprs_in_params(eqn.params)))
        return name in _CALLBACKS and not eqn.outvars

    return all(map(holds_for, filter(compat.has_side_effects, jaxpr.eqns)))


def _silently(jaxpr: Any, note: _Note, *args: Any) -> list[Any]:
    """Evaluates a jaxpr without its effects."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known[atom]

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if not compat.has_side_effects(eqn):
            results = _as_op(eqn)(*operands)
        elif eqn.primitive.name in PLAIN_CALLS:
            results = _silently(called_jaxpr(eqn), note, *operands)
        else:
            note(eqn, operands)
            branches = (
                functools.partial(_silently, it, lambda *_: None)
                for it in eqn.params.get("branches", ())
            )
            results = lax.switch(operands[0], list(branches), *operands[1:]) if eqn.outvars else []
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _as_op(eqn: Any) -> Op:
    return Op(
        eqn.primitive, eqn.invars, eqn.outvars, eqn.params, eqn.effects, eqn.source_info, eqn.ctx
    )


def _effects_of(eqn: Any) -> tuple[Any, list[bool]]:
    """A jaxpr with the equation's effects alone, and which of its operands that reads."""
    traced = jax.make_jaxpr(_as_op(eqn))(*(each.aval for each in eqn.invars))
    return partial_eval.dce_jaxpr(traced, [False] * len(traced.outvars))


def _happens(eqn: Any, operands: list[Any]) -> Any:
    if eqn.primitive.name != "cond":
        return True
    # JAX gives each branch the effects of all branches, so look at its equations instead.
    branches = enumerate(eqn.params["branches"])
    noisy = [i for i, it in branches if any(map(compat.has_side_effects, it.eqns))]
    return jnp.array([operands[0] == i for i in noisy], bool).any()
