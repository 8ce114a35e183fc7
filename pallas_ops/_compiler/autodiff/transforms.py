"""The loop primitive's rules for JVP, partial evaluation, transposition, `vmap` and dead code.

Each rule gives further loops, which are compiled like any other.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.extend.core import Var
from jax.interpreters import ad, batching, partial_eval

from pallas_ops._compat import compat
from pallas_ops._compiler.loop_ir.loop import Loop, chain
from pallas_ops._compiler.loop_ir.ops import Op, apply, dtype_of, flattened, inline, like, needed
from pallas_ops._compiler.lowering.pipeline import BEFORE_DERIVATIVES, with_dtypes_of
from pallas_ops._compiler.lowering.primitive import LoopForm, Request, as_scan, bind, loop_p
from pallas_ops._compiler.passes import chunks, motion, products
from pallas_ops._runtime.failures import DELIBERATE, ObstacleError, report_bug

from . import residuals
from .hoist import hoist

type Flags = list[bool]


def _settled[T](
    layout: LoopForm, flags: Flags, transform: Callable[[Flags, Flags], tuple[T, Sequence[bool]]]
) -> tuple[T, Flags, Flags]:
    """Iterates `transform` to a fixed point of the carries' flags, such as "has a tangent".

    `transform` takes the inputs' flags, and the carries whose outputs must be flagged. This returns
    its last result, with the flags of the inputs and of the outputs.
    """
    consts, carries, xs = layout.parts(flags)
    while True:
        result, outputs = transform([*consts, *carries, *xs], carries)
        if list(outputs[: layout.carries]) == carries:
            return result, [*consts, *carries, *xs], list(outputs)
        carries = list(outputs[: layout.carries])


def _forced(jaxpr: Any, carries: Flags) -> Flags:
    return carries + [False] * (len(jaxpr.outvars) - len(carries))


def _select[T](items: Sequence[T], flags: Sequence[bool], wanted: bool = True) -> list[T]:
    return [item for item, flag in zip(items, flags, strict=True) if flag == wanted]


def _opened(jaxpr: Any) -> tuple[list[Op], list[Var], list[Var]]:
    """Flattens a transformed step, checking that no custom rule has added an effect to it."""
    motion.require_pure(jaxpr)
    return flattened(jaxpr)


def _or_left_to_xla(plain: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Decorates a rule. Where it fails, `plain` transforms the loop as a `lax.scan` instead."""

    def attempt(rule: Callable[..., Any], *args: Any, **params: Any) -> Any:
        choice = params["request"].choice
        with with_dtypes_of(params["jaxpr"]):
            try:
                return rule(*args, **params)
            except ObstacleError as error:
                choice.give_up(f"once it is transformed, {error}")
                return plain(*args, **params)
            except DELIBERATE:
                raise
            except Exception as error:
                failure = error
            results = plain(*args, **params)  # If the error was the caller's, this raises it.
        choice.give_up(report_bug(failure, choice.named))
        return results

    return lambda rule: functools.partial(attempt, rule)


def _scan_jaxpr(types: Iterable[Any], **params: Any) -> Any:
    return jax.make_jaxpr(functools.partial(as_scan, **params))(*types)


def _part(layout: LoopForm, flags: Flags, wanted: bool) -> LoopForm:
    consts, carries, _ = layout.parts(flags)
    return layout._replace(consts=consts.count(wanted), carries=carries.count(wanted))


def _jvp_of(jaxpr: Any, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list, list]:
    moving = [not isinstance(each, ad.Zero) for each in tangents]
    derivative, moved = ad.jvp_jaxpr(jaxpr, moving, False)
    arrays = core.jaxpr_as_fun(derivative)(*primals, *_select(tangents, moving))
    return _with_zeros(arrays[: len(moved)], arrays[len(moved) :], moved)


def _jvp_of_scan(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple:
    return _jvp_of(_scan_jaxpr(map(jax.typeof, primals), **params), primals, tangents)


def _simplified(*operands: Array, jaxpr: Any, layout: LoopForm, request: Request) -> list[Array]:
    loop, ends = layout.loop(jaxpr)
    run = functools.partial(bind, replace(request, is_simplified=True))
    return ends.leaves(chain(BEFORE_DERIVATIVES, run)(loop, ends.values(operands)))


@_or_left_to_xla(_jvp_of_scan)
def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    jaxpr: Any,
    layout: LoopForm,
    request: Request,
) -> tuple[list[Array], list[Any]]:
    """Binds one loop for both primals and tangents, which partial evaluation may later split."""
    differentiated = functools.partial(
        _settled,
        layout,
        [not isinstance(each, ad.Zero) for each in tangents],
        lambda flags, carries: ad.jvp_jaxpr(jaxpr, flags, _forced(jaxpr, carries)),
    )
    if not request.is_simplified:
        # Simplifying inlines the step's checkpoints, which XLA needs if an effect sends it there.
        if request.allowance.is_checkpointed:
            motion.require_pure(differentiated()[0])
        simpler = functools.partial(_simplified, jaxpr=jaxpr, layout=layout, request=request)
        return _jvp_of(jax.make_jaxpr(simpler)(*map(jax.typeof, primals)), primals, tangents)
    joint, moving, moved = differentiated()
    ops, inputs, outputs = _opened(joint)
    sides = [
        (layout, inputs[: len(primals)], outputs[: len(moved)]),
        (_part(layout, moving, True), inputs[len(primals) :], outputs[len(moved) :]),
    ]
    carries = [
        pair for side, ins, outs in sides for pair in zip(side.parts(ins)[1], outs, strict=False)
    ]
    xs = [each for side, ins, _ in sides for each in side.parts(ins)[2]]
    ys = [each for side, _, outs in sides for each in outs[side.carries :]]
    loop = Loop(ops, dict(carries), xs, ys, layout.length, layout.reverse, (), layout.is_backward)
    given = [*primals, *map(ad.instantiate_zeros, _select(tangents, moving))]
    values = dict(zip(inputs, given, strict=True))
    last, stacked, _ = hoist(loop.but(), values, functools.partial(bind, request))
    results, changes = (
        [
            *map(last.__getitem__, side.parts(ins)[1]),
            *map(stacked.__getitem__, outs[side.carries :]),
        ]
        for side, ins, outs in sides
    )
    return _with_zeros(results, changes, moved)


def _with_zeros(results: list[Array], changes: Sequence[Array], moved: Flags) -> tuple[list, list]:
    remaining = iter(changes)
    return results, [
        next(remaining) if is_moved else ad.Zero(jax.typeof(each).to_tangent_aval())
        for each, is_moved in zip(results, moved, strict=True)
    ]


def _unzipped(jaxpr: Any, layout: LoopForm, unknown: Flags) -> tuple[tuple[Any, Any], Flags, Flags]:
    def unzip(flags: Flags, carries: Flags) -> tuple[tuple[Any, Any], Flags]:
        parts = partial_eval.partial_eval_jaxpr_nounits(jaxpr, flags, _forced(jaxpr, carries))
        return parts[:2], parts[2]

    return _settled(layout, unknown, unzip)


def _partial_eval_of_scan(trace: Any, *tracers: Any, **params: Any) -> list:
    with core.set_current_trace(trace):
        return as_scan(*tracers, **params)


@_or_left_to_xla(_partial_eval_of_scan)
def _partial_eval(
    trace: Any, *tracers: Any, jaxpr: Any, layout: LoopForm, request: Request
) -> list:
    """Splits the loop into a known one, which saves few bytes, and one that recomputes the rest."""
    (known, rest), unknown, late = _unzipped(
        jaxpr, layout, [not each.is_known() for each in tracers]
    )
    first, ends = _part(layout, unknown, False).loop(known)
    values = ends.values(each.pval.get_known() for each in _select(tracers, unknown, False))
    count = late[layout.carries :].count(False)
    ys, wanted = ends.ys[:count], ends.ys[count:]
    is_checkpointed = request.allowance.is_checkpointed
    if not is_checkpointed and (steps := residuals.checkpoint_interval(first, ys, wanted)):
        with core.set_current_trace(trace):
            return _checkpointed(steps, tracers, jaxpr, layout, request)
    saved = residuals.choose(first, ys, wanted, request.saved_dtype, is_checkpointed)
    sizes = (residuals.stacked_bytes(first, each, besides=ys) for each in (wanted, saved))
    request = replace(request, allowance=request.allowance.with_residuals(*sizes))
    shifted = [each for each in residuals.among_outputs(first, ys) if each in saved]
    saving, restoring, stored = list(first.ops), list[Op](), {}
    for var in (each for each in saved if each not in (*first.xs, *shifted)):
        stored[var] = var
        if saved[var] != dtype_of(var):
            (stored[var],) = apply(saving, functools.partial(_converted, saved[var]), var)
            restoring.append(
                replace(
                    saving[-1],
                    invars=[stored[var]],
                    outvars=[var],
                    params=saving[-1].params | {"new_dtype": dtype_of(var)},
                )
            )
    results = bind(request, first.but(ops=saving, ys=[*ys, *stored.values()]), values)
    early = iter(ends._replace(ys=ys).leaves(results))

    side, inputs = _part(layout, unknown, True), [like(each) for each in rest.invars[len(wanted) :]]
    ops = [*restoring, *needed(first.ops, wanted, saved)]
    outputs = inline(ops, rest, [*wanted, *inputs])
    _, carries, xs = side.parts(inputs)
    second = first.but(
        ops=ops,
        carries=dict(zip(carries, outputs, strict=False)),
        xs=[*xs, *(stored.get(each, each) for each in saved)],
        ys=outputs[side.carries :],
    )

    def postponed(array: Any) -> Any:
        return trace.instantiate_const(trace.to_jaxpr_tracer(array))

    def bind_again(*operands: Any, **params: Any) -> list:
        return trace.default_process_primitive(loop_p, list(map(postponed, operands)), params)

    with core.set_current_trace(trace):  # so that no copy is kept until the backward pass
        for carry in shifted:
            start, nexts = map(postponed, (values[carry], results.stacked[first.carries[carry]]))
            values[carry] = residuals.one_step_earlier(start, nexts, first.reverse)
    values |= {each: results.stacked[each] for each in stored.values()}
    values |= zip(inputs, _select(tracers, unknown), strict=True)

    last, stacked, _ = bind(request, second, values, bind_again)
    later = iter([*map(last.get, carries), *map(stacked.get, outputs[side.carries :])])
    return [next(later if is_late else early) for is_late in late]


def _converted(dtype: Any, array: Array) -> Array:
    return lax.convert_element_type(array, dtype)


def _checkpointed(
    steps: int, operands: Sequence[Any], jaxpr: Any, layout: LoopForm, request: Request
) -> list[Array]:
    """Gradient checkpointing: saves the carries only between chunks, and recomputes each chunk."""
    consts, init, xs = layout.parts(operands)

    @functools.partial(jax.checkpoint, static_argnums=0, prevent_cse=False)
    def advance(length: int, init: list[Array], xs: list[Array]) -> list[Array]:
        part = layout._replace(length=length)
        return loop_p.bind(*consts, *init, *xs, jaxpr=jaxpr, layout=part, request=request)

    return chunks.run(steps, layout.length, layout.reverse, advance, init, xs)


def _rematerialised(
    saveable: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: Any
) -> tuple:
    """The rule under `jax.checkpoint`: the known part runs now, and the whole loop again later."""
    request = eqn.params["request"]
    allowance = replace(request.allowance, is_checkpointed=True)
    params = eqn.params | {"request": replace(request, allowance=allowance)}
    (known, _), unknown, late = _unzipped(params["jaxpr"], params["layout"], list(unknown))
    count = late.count(False)
    wanted = [True] * count + [False] * (len(known.outvars) - count)
    known, _ = partial_eval.dce_jaxpr(known, wanted, instantiate=True)
    first = eqn.replace(
        invars=_select(eqn.invars, unknown, False),
        outvars=_select(eqn.outvars, late, False),
        params=params | {"jaxpr": known, "layout": _part(params["layout"], unknown, False)},
        effects=known.effects,
    )
    inputs = [each for each in _select(eqn.invars, at_hand, False) if isinstance(each, Var)]
    return first if count else None, eqn.replace(params=params), late, [True] * len(late), inputs


def _transpose_of_scan(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    types = (it.aval if ad.is_undefined_primal(it) else jax.typeof(it) for it in operands)
    plain = _scan_jaxpr(types, **params)
    return ad.backward_pass(plain, False, plain.consts, operands, cotangents)


@_or_left_to_xla(_transpose_of_scan)
def _transpose(
    cotangents: Sequence[Any], *operands: Any, jaxpr: Any, layout: LoopForm, request: Request
) -> list[Any]:
    """Binds the transposed loop, which runs in reverse. Zero cotangents of ys stay symbolic."""
    consts, _, xs = layout.parts([ad.is_undefined_primal(each) for each in operands])
    linear = [*consts, *[True] * layout.carries, *xs]
    used = [True] * layout.carries + [
        not isinstance(each, ad.Zero) for each in cotangents[layout.carries :]
    ]
    types = [each.to_ct_aval() for each in jaxpr.out_avals]
    reached: Flags = []

    def pull(known: list[Array], given: list[Array]) -> list[Array]:
        knowns, givens = iter(known), iter(given)
        primals = [
            ad.UndefinedPrimal(each) if is_linear else next(knowns)
            for each, is_linear in zip(jaxpr.in_avals, linear, strict=True)
        ]
        seeds = [
            next(givens) if flag else ad.Zero(each) for each, flag in zip(types, used, strict=True)
        ]
        found = ad.backward_pass(jaxpr, False, jaxpr.consts, primals, seeds)
        parts = layout.parts([each is not None and not isinstance(each, ad.Zero) for each in found])
        reached[:] = map(bool.__and__, linear, [*parts[0], *[True] * layout.carries, *parts[2]])
        return list(map(ad.instantiate_zeros, _select(found, reached)))

    pulled = jax.make_jaxpr(pull)(_select(jaxpr.in_avals, linear, False), _select(types, used))
    ops, inputs, outputs = _opened(pulled)
    count = linear.count(False)
    sums, nexts, ys = _part(layout, reached, True).parts(outputs)
    carries = inputs[count : count + layout.carries]
    streams = [*inputs[consts.count(False) : count], *inputs[count + layout.carries :]]
    loop = Loop(
        ops,
        dict(zip(carries, nexts, strict=True)),
        streams,
        ys,
        layout.length,
        not layout.reverse,
        sums,
        True,
    )
    given = [
        *_select(operands, linear, False),
        *map(ad.instantiate_zeros, _select(cotangents, used)),
    ]
    if request.saved_dtype:  # A layer's inputs get these cotangents in that dtype, so they fit it.
        loop = products.with_narrow_cotangents(loop.but(), request.saved_dtype)
    last, stacked, summed = bind(request, loop.but(), dict(zip(inputs, given, strict=True)))
    found = iter([*map(summed.get, sums), *map(last.get, carries), *map(stacked.get, ys)])
    gradients = [next(found) if each else None for each in reached]
    pairs = zip(gradients, operands, strict=True)
    return [gradient if ad.is_undefined_primal(operand) else None for gradient, operand in pairs]


def _batch_of_scan(
    axis: Any, operands: Sequence[Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[Array], list[int | None]]:
    pairs = list(zip(operands, dims, strict=True))
    leading = [it if dim is None else jnp.moveaxis(it, dim, 0) for it, dim in pairs]
    types = (
        jax.typeof(it) if dim is None else compat.type_at_a_step(axis.size, jax.typeof(it))
        for it, dim in zip(leading, dims, strict=True)
    )
    plain = _scan_jaxpr(types, **params)
    mapped = [dim is not None for dim in dims]
    batched, outputs = compat.batch_jaxpr(plain, axis, mapped, [False] * len(plain.outvars))
    return core.jaxpr_as_fun(batched)(*leading), [0 if each else None for each in outputs]


@_or_left_to_xla(_batch_of_scan)
def _batch(
    axis: Any,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    jaxpr: Any,
    layout: LoopForm,
    request: Request,
) -> tuple[list[Array], list[int | None]]:
    batched, mapped, outputs = _settled(
        layout,
        [each is not None for each in dims],
        lambda flags, carries: compat.batch_jaxpr(jaxpr, axis, flags, _forced(jaxpr, carries)),
    )
    motion.require_pure(batched)

    def placed(number: int, array: Array) -> Array:
        if (dim := dims[number]) is None:
            return (
                batching.broadcast(array, axis.size, 0, axis.explicit_mesh_axis)
                if mapped[number]
                else array
            )
        return jnp.moveaxis(array, dim, int(number >= layout.consts + layout.carries))

    if any(mapped) and isinstance(axis.size, int):
        request = replace(request, allowance=request.allowance.times(axis.size))
    results = loop_p.bind(
        *batched.consts,
        *itertools.starmap(placed, enumerate(operands)),
        jaxpr=compat.without_consts(batched),
        layout=layout._replace(consts=layout.consts + len(batched.consts)),
        request=request,
    )
    return results, [int(i >= layout.carries) if each else None for i, each in enumerate(outputs)]


def _without_dead_code(used: Flags, eqn: Any) -> tuple[Flags, Any]:
    jaxpr, layout = eqn.params["jaxpr"], eqn.params["layout"]
    if not any(used):
        return [False] * len(eqn.invars), None
    carries, ys = used[: layout.carries], used[layout.carries :]
    while True:
        kept = [*[False] * layout.consts, *carries]
        kept += [False] * (len(eqn.invars) - len(kept))
        pruned, read = partial_eval.dce_jaxpr(jaxpr, [*carries, *ys], kept)
        if layout.parts(read)[1] == carries:
            break
        carries = layout.parts(read)[1]
    return read, eqn.replace(
        invars=_select(eqn.invars, read),
        outvars=_select(eqn.outvars, [*carries, *ys]),
        params=eqn.params | {"jaxpr": pruned, "layout": _part(layout, read, True)},
        effects=pruned.effects,
    )


ad.primitive_jvps[loop_p] = _jvp
ad.primitive_transposes[loop_p] = _transpose
batching.fancy_primitive_batchers[loop_p] = _batch
partial_eval.custom_partial_eval_rules[loop_p] = _partial_eval
partial_eval.partial_eval_jaxpr_custom_rules[loop_p] = _rematerialised
compat.prune_by(loop_p, _without_dead_code)
