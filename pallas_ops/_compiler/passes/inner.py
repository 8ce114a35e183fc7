"""Edits inner loops, each of which is one operation of a step, to hoist or remove their work."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace

from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.loop import Loop, Results, Run
from pallas_ops._compiler.loop_ir.ops import Op, Values, is_exact, like, needed, product_dtype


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


def hoist_products(loop: Loop, values: Values, run: Run) -> Results:
    """Takes the TF32 products that never change out of inner loops, so that XLA computes them.

    Code after the loop may compute the same product, as Sinkhorn's gradient does its costs. If a
    kernel had more exact ones, the two would not fit together.
    """
    ops = loop.ops if loop.is_reproducible else hoisted(loop.ops, set(loop.consts), _is_in_tf32)
    return run(loop if ops == list(loop.ops) else loop.but(ops=ops), values)


def _is_in_tf32(op: Op) -> bool:
    return op.name == "dot_general" and product_dtype(op) == "float32" and not is_exact(op)


def hoisted(ops: Sequence[Op], fixed: set[Var], is_wanted: Callable[[Op], bool]) -> list[Op]:
    """Moves wanted operations out of the inner loops in `ops`, if they read only `fixed` inputs."""
    result: list[Op] = []
    for op in ops:
        for each in _without(op, fixed, is_wanted) if op.name == "inner_loop" else [op]:
            result.append(each)
            fixed.update(each.outvars if fixed.issuperset(each.invars) else ())
    return result


def _without(op: Op, outer_fixed: Set[Var], is_wanted: Callable[[Op], bool]) -> list[Op]:
    """Returns the inner loop `op`, after the operations that now come before it."""
    inner: Loop = op.params["loop"]
    names = dict(zip(inner.consts, op.invars, strict=False))
    fixed = {name for name, var in names.items() if var in outer_fixed}
    ops = hoisted(inner.ops, fixed, is_wanted)
    made = [it.outvars[0] for it in ops if it.outvars[0] in fixed and is_wanted(it)]
    # The loop may take no turn, and a `while_loop` that JAX then never reaches might not end.
    made = [it for it in made if all(each.name != "inner_loop" for each in needed(ops, [it]))]
    if not made:
        return [op]
    before: list[Op] = []
    for each in needed(ops, made):
        new = replace(each, invars=[names[it] for it in each.invars])
        alike = (it for it in before if _are_alike(it, new))
        if not (first := next(alike, None)):
            before.append(first := replace(new, outvars=list(map(like, each.outvars))))
        names.update(zip(each.outvars, first.outvars, strict=True))
    kept = [each for each in ops if each.outvars[0] not in made]
    return [*before, with_body(op, inner.but(ops=kept), {it: names[it] for it in made})]


def _are_alike(first: Op, second: Op) -> bool:
    are_dots = first.name == second.name == "dot_general"
    return are_dots and first.invars == second.invars and first.params == second.params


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
