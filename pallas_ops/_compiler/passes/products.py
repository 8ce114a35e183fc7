"""Finds the matrix products that suit tensor cores, and has the passes that reshape them."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.extend.core import Var

from pallas_ops._compat import compat_trace
from pallas_ops._compiler.loop_ir.loop import Kind, Loop, Results, Run, nested_products
from pallas_ops._compiler.loop_ir.ops import (
    Op,
    Values,
    apply,
    aval_of,
    dtype_of,
    free_axes,
    in_true_float32,
    is_exact,
    needed,
    shape_of,
)
from pallas_ops._compiler.row_ir.maps import BFLOAT16, FLOAT32, HALVES

SMALL_WEIGHTS, _SHORT_SIDE = 256, 8
_HELD_BY_A_TEAM = 32 * 1024  # This many weights take half of a multiprocessor's registers.
_TABLE_ROWS = 4096  # A longer table's product with the weights might not stay in L2.


def is_gemm(loop: Loop, op: Op) -> bool:
    """Whether `op` suits tensor cores: a product by large weights, or the gradient of those."""
    if op.name != "dot_general":
        return False
    contracted, batched = op.params["dimension_numbers"]
    depth = math.prod(shape_of(op.invars[0])[axis] for axis in contracted[0])
    free = [math.prod(shape_of(op.invars[i])[axis] for axis in free_axes(op, i)) for i in (0, 1)]
    fixed = [n for n, var in zip(free, op.invars, strict=True) if loop.is_fixed(var)]
    sides = (fixed[0], depth) if fixed else free
    if not fixed and depth == 1 and batched[0]:
        return False  # an outer product for each row
    return math.prod(sides) > SMALL_WEIGHTS and min(sides) >= _SHORT_SIDE


def by_weights(loop: Loop) -> dict[Op, int]:
    """Maps each GEMM on the recurrent path, at any depth, to the operand index of its weights."""
    found = dict(_by_weights(loop, loop.core, enters_while=True))
    if not loop.open_loops or outgrow_teams(loop, found):
        return found
    return dict(_by_weights(loop, loop.core))


def outgrow_teams(loop: Loop, found: Mapping[Op, int]) -> bool:
    """Whether these products of a loop with a `while_loop` should be offered to tensor cores.

    A team holds smaller weights in its registers. And only teams vote, and add in a fixed order.
    """
    weights = {op.invars[side] for op, side in found.items()}
    is_large = sum(aval_of(each).size for each in weights) > _HELD_BY_A_TEAM
    return is_large and not (loop.is_reproducible or _has_votes(loop))


def _has_votes(loop: Loop) -> bool:
    inner = (op.params["loop"] for op in loop.ops if op.name == "inner_loop")
    return any(op.name == "vote" for op in loop.ops) or any(map(_has_votes, inner))


def _by_weights(
    loop: Loop, ops: Sequence[Op], enters_while: bool = False
) -> Iterator[tuple[Op, int]]:
    for body, op, fixed in nested_products(loop, ops, loop.is_fixed, enters_while):
        dtypes = {dtype_of(var) for var in (*op.invars, *op.outvars)}
        if sum(fixed) == 1 and is_gemm(body, op) and dtypes <= {FLOAT32, *HALVES}:
            yield op, int(fixed[1])


def weights_of(loop: Loop, product: Op) -> Var:
    """The weights of one of `loop.products`, as a variable of the outermost loop."""

    def outermost(ops: Sequence[Op]) -> Var | None:
        for op in ops:
            if op is product:
                return op.invars[loop.products[product]]
            if op.name == "inner_loop" and (name := outermost(op.params["loop"].ops)):
                return op.invars[op.params["loop"].inputs.index(name)]
        return None

    return outermost(loop.ops) or product.invars[loop.products[product]]


def _reshapeable(loop: Loop) -> dict[Op, int]:
    """The products that feed a carry, and whose weights may be cut or joined."""
    feeding = needed(loop.ops, loop.carries.values())
    found = _by_weights(loop, feeding)
    return {
        op: side
        for op, side in found
        if op.outvars[0] in loop.makers and not any(aval_of(op.invars[side]).sharding.spec)
    }


def _replaced(loop: Loop, made: dict[Op, list[Op]]) -> Loop:
    ops = [new for op in loop.ops for new in made.get(op, [op])]
    return loop.but(ops=ops) if made else loop


def _defining(results: Sequence[Var], function: Callable[..., object], *args: Var) -> list[Op]:
    ops: list[Op] = []
    found = zip(apply(ops, function, *args), results, strict=True)
    return [*ops, *(Op(lax.copy_p, [var], [result]) for var, result in found)]


def in_parts(loop: Loop, values: Values, run: Run) -> Results:
    """Splits `concatenate([x, h]) @ w`, so that the part with `x` or a lookup can be hoisted."""
    made = {}
    for dot, side in _reshapeable(loop).items():
        joining, summed = loop.makers.get(dot.invars[1 - side]), dot.params["dimension_numbers"][0]
        if (
            joining
            and joining.name == "concatenate"
            and joining.params["dimension"] in summed[1 - side]
        ):
            stays = {
                loop.kinds[it] == Kind.LOOPED and not _lookup_of(loop, it) for it in joining.invars
            }
            if stays == {True, False}:
                function = functools.partial(_sum_of_parts, dot, side, joining.params["dimension"])
                made[dot] = _defining(dot.outvars, function, dot.invars[side], *joining.invars)
    return run(_replaced(loop, made), values)


def _sum_of_parts(dot: Op, side: int, axis: int, weights: Array, *parts: Array) -> Array:
    summed = dot.params["dimension_numbers"][0]
    sizes, own = [part.shape[axis] for part in parts], summed[side][summed[1 - side].index(axis)]
    wide = replace(dot, params=dot.params | {"preferred_element_type": FLOAT32})
    pairs = zip(*(parts, lax.split(weights, sizes, own))[:: 1 if side else -1], strict=True)
    terms = (term for (term,) in itertools.starmap(wide, pairs))
    return functools.reduce(lax.add, terms).astype(dtype_of(dot.outvars[0]))


def _lookup_of(loop: Loop, vectors: Var) -> Op | None:
    """The gather that reads `vectors` as whole rows of a fixed table, or None.

    The table must be short, and no larger than all steps' lookups together.
    """
    op = loop.makers.get(vectors)
    while op and (op.name == "squeeze" or (op.name == "reshape" and not op.params["dimensions"])):
        op = loop.makers.get(op.invars[0])
    if not op or op.name != "gather" or loop.kinds[op.invars[0]] != Kind.FIXED:
        return None
    table, width = aval_of(op.invars[0]), shape_of(vectors)[-1]
    numbers, fill = op.params["dimension_numbers"], op.params["fill_value"]
    is_whole = table.shape[1:] == (width,) and op.params["slice_sizes"] == (1, width)
    is_last = numbers.offset_dims[-1:] == (aval_of(op.outvars[0]).ndim - 1,)
    is_plain = not numbers.operand_batching_dims and (not fill or fill != fill)
    is_short = table.size <= loop.length * aval_of(vectors).size and table.shape[0] <= _TABLE_ROWS
    return op if is_whole and is_last and is_plain and is_short else None


def looked_up(loop: Loop, values: Values, run: Run) -> Results:
    """Rewrites `table[token] @ w` as `(table @ w)[token]`, which needs no product in the loop."""
    made = {}
    for dot, side in by_weights(loop).items():
        vectors, weights = dot.invars[1 - side], dot.invars[side]
        summed, batched = dot.params["dimension_numbers"]
        is_plain = aval_of(weights).ndim == 2 and not batched[0]
        is_last = tuple(summed[1 - side]) == (aval_of(vectors).ndim - 1,)
        if is_plain and is_last and (gather := _lookup_of(loop, vectors)):
            function = functools.partial(_of_products, dot, side, gather)
            made[dot] = _defining(dot.outvars, function, weights, *gather.invars)
    return run(_replaced(loop, made), values)


def _of_products(
    dot: Op, side: int, gather: Op, weights: Array, table: Array, index: Array
) -> Array:
    numbers = ((1,), dot.params["dimension_numbers"][0][side]), ((), ())
    dot = in_true_float32(dot) if is_exact(dot) else dot
    (products,) = replace(dot, params=dot.params | {"dimension_numbers": numbers})(table, weights)
    wider = replace(gather, params=gather.params | {"slice_sizes": (1, products.shape[1])})
    found = wider(products, index)[0].reshape(*shape_of(dot.invars[1 - side])[:-1], -1)
    return found if side else jnp.moveaxis(found, -1, 0)


def joined(loop: Loop, values: Values, run: Run) -> Results:
    """Horizontal fusion: merges the products that share their vectors, such as a cell's gates."""
    groups: dict[Hashable, list[Op]] = {}
    sides = _reshapeable(loop)
    for dot, side in sides.items():
        weights, axis = aval_of(dot.invars[side]), free_axes(dot, side)[-1]
        others = weights.shape[:axis], weights.shape[axis + 1 :], weights.dtype
        groups.setdefault((dot.invars[1 - side], side, others, *dot.params.items()), []).append(dot)
    made: dict[Op, list[Op]] = {}
    for first, *rest in (group for group in groups.values() if len(group) > 1):
        dots, side = [first, *rest], sides[first]
        args = first.invars[1 - side], *(dot.invars[side] for dot in dots)
        results = [dot.outvars[0] for dot in dots]
        made |= {first: _defining(results, functools.partial(_all_at_once, first, side), *args)}
        made |= {dot: [] for dot in rest}
    fixed_first = sorted(loop.ops, key=lambda op: loop.kind_of(op) != Kind.FIXED)
    return run(_replaced(replace(loop, ops=fixed_first), made) if made else loop, values)


def _all_at_once(dot: Op, side: int, vectors: Array, *weights: Array) -> Sequence[Array]:
    axis = free_axes(dot, side)[-1]
    (result,) = dot(*(vectors, jnp.concatenate(weights, axis))[:: 1 if side else -1])
    place = result.ndim - 1 - (0 if side else len(free_axes(dot, 1)))
    return lax.split(result, [each.shape[axis] for each in weights], place)


def narrowed(loop: Loop, values: Values, run: Run) -> Results:
    """Multiplies cotangents by 16-bit operands in 16 bits, where they cannot overflow.

    Duplicate casts and concatenations are merged, since each would be stacked for a GEMM.
    """
    return _without_repeats(with_narrow_cotangents(loop, BFLOAT16), values, run)


def with_narrow_cotangents(loop: Loop, in_range: np.dtype) -> Loop:
    """Rounds the float32 cotangents of the 16-bit products whose results are rounded anyway.

    The cotangents are known to lie within the range of the dtype `in_range`. They are rounded to
    the other 16-bit dtype only if they were widened from it.
    """
    made = {}
    for dot in (op for op in loop.ops if loop.is_backward and is_gemm(loop, op)):
        wide, narrow = sorted(dot.invars, key=lambda var: dtype_of(var) != FLOAT32)
        half = dtype_of(narrow)
        is_mixed = dtype_of(wide) == FLOAT32 and half in HALVES
        fits = is_mixed and (half == in_range or _is_widened(loop, wide, half))
        if fits and _is_rounded(loop, dot.outvars[0], half):
            ops: list[Op] = []
            args = [apply(ops, lambda x, to=half: x.astype(to), var)[0] for var in dot.invars]
            made[dot] = [*ops, replace(dot, invars=args)]
    return _replaced(loop, made)


def _is_widened(loop: Loop, var: Var, dtype: np.dtype) -> bool:
    op = loop.makers.get(var)
    if op and op.name in ("concatenate", "copy", "reshape", "transpose"):
        return all(_is_widened(loop, each, dtype) for each in op.invars)
    return bool(op and op.name == "convert_element_type" and dtype_of(op.invars[0]) == dtype)


def _is_rounded(loop: Loop, var: Var, dtype: np.dtype) -> bool:
    (reader, *others) = loop.readers[var]
    if others or reader is None:
        return False
    if reader.name in ("copy", "transpose"):
        return _is_rounded(loop, reader.outvars[0], dtype)
    return reader.name == "convert_element_type" and dtype_of(reader.outvars[0]) == dtype


def _without_repeats(loop: Loop, values: Values, run: Run) -> Results:
    first: dict[Hashable, Var] = {}
    same: dict[Var, Var] = {}

    def renamed(variables: Sequence[Var]) -> list[Var]:
        return [same.get(var, var) for var in variables]

    ops = []
    for op in loop.ops:
        ops.append(replace(op, invars=renamed(op.invars)))
        if op.name in ("concatenate", "convert_element_type"):
            key = op.name, *ops[-1].invars, op.params.get("dimension"), dtype_of(op.outvars[0])
            same[op.outvars[0]] = first.setdefault(key, op.outvars[0])
    if len(same) == len(first):
        return run(loop, values)
    nexts = dict(zip(loop.carries, renamed(list(loop.carries.values())), strict=True))
    last, stacked, summed = run(
        loop.but(ops=ops, carries=nexts, ys=renamed(loop.ys), sums=renamed(loop.sums)), values
    )
    return Results(
        last,
        {var: stacked[same.get(var, var)] for var in loop.ys},
        {var: summed[same.get(var, var)] for var in loop.sums},
    )


@compat_trace.cached_by_jaxpr
def with_true_float32(jaxpr: Any, is_for_all: bool = False) -> Any:
    """Keeps off TF32 the products that XLA runs in true float32, or all if `is_for_all`."""

    def pinned(value: Any) -> Any:
        if isinstance(value, tuple) and any(isinstance(each, core.Jaxpr) for each in value):
            return jax.tree.map(pinned, value)
        return with_true_float32(value, is_for_all) if isinstance(value, core.Jaxpr) else value

    def of_equation(eqn: Any) -> Any:
        op = Op(eqn.primitive, eqn.invars, eqn.outvars, eqn.params)
        op = (
            in_true_float32(op) if op.name == "dot_general" and (is_for_all or is_exact(op)) else op
        )
        return eqn.replace(params={name: pinned(value) for name, value in op.params.items()})

    return jaxpr.replace(eqns=list(map(of_equation, jaxpr.eqns)))
