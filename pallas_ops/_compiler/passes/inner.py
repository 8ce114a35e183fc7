"""Edits inner loops, each of which is one operation of a step, and removes their dead code."""

from collections.abc import Mapping, Set
from dataclasses import replace

from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import Op, like


def with_body(
    op: Op, inner: Loop, more: Mapping[Var, Var] = {}, results: Mapping[Var, Var] = {}
) -> Op:
    """Returns the inner loop `op` with the body `inner`.

    `more` maps the body's new inputs to their operands, and `results` its new carries to results.
    """
    old: Loop = op.params["loop"]
    given = dict(zip(old.inputs, op.invars, strict=True)) | dict(more)
    last = dict(zip(old.carries, op.outvars, strict=False)) | dict(results)
    stacked = dict(zip(old.ys, op.outvars[len(old.carries) :], strict=True))
    outvars = [
        *(last.get(it) or like(it) for it in inner.carries),
        *map(stacked.__getitem__, inner.ys),
    ]
    return replace(
        op, invars=[given[it] for it in inner.inputs], outvars=outvars, params={"loop": inner}
    )


def pruned(loop: Loop) -> Loop:
    """Removes the dead carries and ys of inner loops. JAX leaves dead carries in a `while_loop`."""
    ops, wanted = [], set(loop.outputs)
    for op in reversed(loop.ops):
        if not wanted.isdisjoint(op.outvars):
            ops.append(_for_results(op, wanted) if op.name == "inner_loop" else op)
            wanted.update(ops[-1].invars)
    return loop.but(ops=ops[::-1])


def _for_results(op: Op, wanted: Set[Var]) -> Op:
    inner: Loop = op.params["loop"]
    kept = {var for var, result in zip(inner.carries, op.outvars, strict=False) if result in wanted}
    kept.update(list(inner.carries)[: inner.is_open])
    stacks = zip(inner.ys, op.outvars[len(inner.carries) :], strict=True)
    ys = [var for var, result in stacks if result in wanted]
    while True:
        carries = {var: after for var, after in inner.carries.items() if var in kept}
        trial = pruned(inner.but(carries=carries, ys=ys))
        if kept.issuperset(read := inner.carries.keys() & set(trial.consts)):
            return with_body(op, trial)
        kept |= read
