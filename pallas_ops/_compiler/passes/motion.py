"""The rules of code motion: which work may leave its step, its branch or its inner loop.

Work that moves can run on values that JAX would never give it. That is safe for what
`purity.is_harmless` accepts. It is safe for a `while_loop` too once that is predicated, so that it
takes no turn where JAX would not have reached it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import Op, Pseudo, apply, like
from pallas_ops._runtime import purity
from pallas_ops._runtime.failures import ObstacleError, distinct

from .inner import with_body


def impurities(jaxpr: Any) -> list[str]:
    """Describes the operations that must run once at every step, in order, in JAX's own loop."""
    return distinct(
        Op(eqn.primitive, eqn.invars, eqn.outvars, source_info=eqn.source_info).describe(problem)
        for eqn in purity.nested(jaxpr.eqns)
        if not any(core.jaxprs_in_params(eqn.params)) and (problem := purity.why_impure(eqn))
    )


def require_pure(jaxpr: Any) -> None:
    """Raises an ObstacleError for an impure step. Call it first, as a `Loop` keeps only values."""
    if reasons := impurities(jaxpr):
        raise ObstacleError(*reasons)


def may_move(op: Op) -> bool:
    """Whether `op` may run for all steps at once, or speculatively once it is `predicated`."""
    if op.name == "inner_loop":
        return all(map(may_move, op.params["loop"].ops))
    is_own = isinstance(op.primitive, Pseudo) and op.primitive.is_harmless
    return is_own or purity.is_harmless(op.params.get("whole", op))


def predicated(ops: Sequence[Op], is_reached: Var) -> list[Op]:
    """Predicates the `while_loop`s and traps in `ops`, so they do nothing unless `is_reached`."""
    result: list[Op] = []
    for op in ops:
        if op.name == "trap":
            (flags,) = apply(result, jnp.logical_and, op.invars[0], is_reached)
            op = replace(op, invars=[flags, *op.invars[1:]])
        elif op.name == "inner_loop" and op.params["loop"].is_open:
            inner: Loop = op.params["loop"]
            (starts,) = apply(result, jnp.logical_and, op.invars[len(inner.consts)], is_reached)
            op = with_body(op, inner, {next(iter(inner.carries)): starts})
        elif op.name == "inner_loop":
            inner, flag = op.params["loop"], like(is_reached)
            op = with_body(op, inner.but(ops=predicated(inner.ops, flag)), {flag: is_reached})
        result.append(op)
    return result


def safe_to_map(loop: Loop) -> Loop:
    """Predicates the `while_loop`s in an open loop, whose finished steps `vmap` keeps running."""
    if not (loop.is_open and loop.open_loops):
        return loop
    ops: list[Op] = []
    (goes,) = apply(ops, jnp.any, next(iter(loop.carries)))
    return loop.but(ops=[*ops, *predicated(loop.ops, goes)])
