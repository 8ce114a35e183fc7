"""Computes the work that was moved out of a loop, vectorised over all steps."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import sums, windows
from pallas_ops._compiler.loop_ir.loop import Kind, Loop, wide_dtype
from pallas_ops._compiler.loop_ir.ops import (
    Op,
    Values,
    aval_of,
    dtype_of,
    in_true_float32,
    is_exact,
    shape_of,
)
from pallas_ops._compiler.row_ir.elementwise import is_aligned
from pallas_ops._compiler.row_ir.rules import RULES, is_lossless, linear_in
from pallas_ops._runtime.backends import REFERENCE_SCOPE

from . import motion
from .products import SMALL_WEIGHTS, is_gemm

_ADDING_WRITES = ("scatter-add", "dynamic_update_slice")
_WIDE_RANGE = (jnp.bfloat16, jnp.float32, jnp.float64)


class Outside:
    """Evaluates a loop's variables on demand. Each that is not FIXED has a leading time axis."""

    def __init__(self, loop: Loop, values: Values) -> None:
        self.loop = loop
        self.known = {each: values[each] for each in (*loop.consts, *loop.xs)}
        self.totals: Values = {}

    def value(self, var: Var) -> Any:
        for op in self.loop.graph.needed([var], self.known.__contains__):
            for each, result in zip(op.outvars, self._apply(op), strict=True):
                self.known.setdefault(each, result)
        return jnp.asarray(self.known[var], dtype_of(var))

    def stacked(self, var: Var) -> Array:
        array = self.value(var)
        return lax.broadcast(array, [self.loop.length]) if self.loop.is_fixed(var) else array

    def _apply(self, op: Op) -> list[Array]:
        args = [self.known[each] for each in op.invars]
        moving = _moving(self.loop, op)
        if self.loop.kind_of(op) == Kind.FIXED or _takes_a_time_axis(op, moving):
            return op(*args)

        def at_a_step(op: Op, streams: list[Array]) -> list[Array]:
            return op(*(dict(enumerate(args)) | dict(zip(moving, streams, strict=True))).values())

        streams, length = [args[i] for i in moving], self.loop.length
        if motion.may_move(op):
            mapped = functools.partial(at_a_step, _for_all_steps(self.loop, op))
            with contextlib.suppress(NotImplementedError):  # It has no rule for `vmap`.
                return jax.vmap(mapped, axis_size=length)(streams)
        with jax.named_scope(REFERENCE_SCOPE):
            in_turn = lax.scan(
                lambda _, it: (_, at_a_step(op, it)), (), streams, length, self.loop.reverse
            )
        return in_turn[1]

    def total(self, var: Var) -> Array:
        """Sums a share of `var` over all steps: before linear operations if safe, to stack less."""
        loop, is_stored = self.loop, lambda each: each in self.totals or each in self.known
        for each in list(_linear_tree(loop, var, is_stored))[::-1]:
            if each not in self.totals:
                op = None if is_stored(each) else loop.makers[each]
                self.totals[each] = self._total(each, op)
        return self.totals[var]

    def _total(self, var: Var, op: Op | None) -> Array:
        dtype, share = wide_dtype(dtype_of(var)), self.loop.share_of(var)
        if self.loop.is_fixed(var):
            steps = jnp.asarray(self.loop.length * share).astype(dtype)
            return self.value(var).astype(dtype) * steps
        if op and (linear := linear_operands(self.loop, op)):
            if op.name in _ADDING_WRITES:
                streams = [
                    sums.scaled(self.stacked(each), self.loop.share_of(each))
                    for each in op.invars[1:]
                ]
                return windows.add_all(op, self.totals[op.invars[0]], streams)
            args = [
                self.totals[each] if i in linear else _widened(self.value(each))
                for i, each in enumerate(op.invars)
            ]
            widths = {
                key: dtype for key in ("new_dtype", "preferred_element_type") if key in op.params
            }
            return replace(op, params=op.params | widths)(*args)[op.outvars.index(var)]
        if op and _sums_over_time(self.loop, op):
            return self._product_over_time(_for_all_steps(self.loop, op), dtype, share)
        if self.loop.is_backward or not jnp.issubdtype(dtype, jnp.floating):
            return self.value(var).sum(0, dtype)
        self._hide_first_term(var)
        return sums.over_time(self.value(var), share).astype(dtype)

    def _hide_first_term(self, var: Var) -> None:
        """Keeps XLA from turning `a / 8 + b / 8` into `(a + b) / 8`, which may overflow.

        The user may have added those to a total one at a time. `nextafter(x, x)` is just `x`.
        """
        first = var
        while first not in self.known and (op := self.loop.makers[first]).name == "add":
            first = op.invars[0]
        if first is not var:
            value = self.value(first)
            self.known[first] = lax.nextafter(value, value)

    def _product_over_time(self, dot: Op, dtype: Any, share: float) -> Array:
        contracted, batched = (
            [[axis + 1 for axis in side] for side in pair]
            for pair in dot.params["dimension_numbers"]
        )
        numbers = ([0, *contracted[0]], [0, *contracted[1]]), (batched[0], batched[1])
        precision = dot.params["precision"] or lax.Precision.DEFAULT
        left, right = map(self.value, dot.invars)
        sharding = dot.params["out_sharding"]
        # Halving would round the small values of a narrow type, whose products cannot overflow.
        if share != 1 and left.dtype in _WIDE_RANGE:
            left, share = left * share, 1
        total = lax.dot_general(left, right, numbers, precision, dtype, out_sharding=sharding)
        return sums.scaled(total, share)


def _takes_a_time_axis(op: Op, moving: Sequence[int]) -> bool:
    """Whether `op` can be bound directly to stacked operands, which traces faster than `vmap`."""
    if not is_aligned(op) or op.params.get("sharding") or op.params.get("out_sharding"):
        return False
    shape = shape_of(op.outvars[0])
    takes_scalars = len(op.invars) == 2 and op.name not in ("select_n", "add_any")
    return all(
        shape_of(each) == shape if i in moving else takes_scalars and not shape_of(each)
        for i, each in enumerate(op.invars)
    )


def _widened(array: Array) -> Array:
    return array.astype(wide_dtype(array.dtype))


def _for_all_steps(loop: Loop, op: Op) -> Op:
    """Keeps true float32 for each product that XLA would not give to tensor cores in one step."""
    if op.name == "inner_loop":
        inner = op.params["loop"]
        ops = [_for_all_steps(inner, each) for each in inner.ops]
        return replace(op, params={"loop": replace(inner, ops=ops)})
    is_small = op.name == "dot_general" and (is_exact(op) or not is_gemm(loop, op))
    return in_true_float32(op) if is_small else op


def _sums_over_time(loop: Loop, op: Op) -> bool:
    """Whether the sum of `op` over time is one product, with time among the contracted axes."""
    is_product = op.name == "dot_general" and Kind.FIXED not in map(loop.kinds.get, op.invars)
    return is_product and (loop.is_backward or is_gemm(loop, op))


def linear_operands(loop: Loop, op: Op) -> Sequence[int]:
    """The indices of the operands that may be summed over time before `op`, in place of after.

    A total is far larger than its terms. So arithmetic on it can overflow, or lose a difference
    that each step had exactly. Only a gradient may do that, and only after a large product, which
    has already rounded at the size of its terms and would be too large to stack.
    """
    if op.name == "psum" and loop.is_backward:
        return range(len(op.invars))
    if op.name in _ADDING_WRITES:
        is_added = op.name == "scatter-add" and _follows_a_product(loop, op.invars[0])
        return [0] if is_added or _is_zeros(loop, op.invars[0]) else ()
    if op.name not in RULES:
        return ()
    regroups = loop.is_backward and op.name in ("convert_element_type", "dot_general", "reduce_sum")
    if not (is_lossless(op) or regroups or _follows_a_product(loop, op.outvars[0])):
        return ()
    return linear_in(op, _moving(loop, op))


def _moving(loop: Loop, op: Op) -> list[int]:
    return [i for i, each in enumerate(op.invars) if loop.kinds[each] != Kind.FIXED]


def _follows_a_product(loop: Loop, var: Var) -> bool:
    return loop.is_backward and var in _after_products(loop)


@functools.lru_cache(maxsize=16)
def _after_products(loop: Loop) -> set[Var]:
    """The values that are linear in a weight's or a table's gradient."""
    found: set[Var] = set()
    for op in (each for each in loop.ops if loop.kind_of(each) != Kind.FIXED):
        is_first = op.name in _ADDING_WRITES or _has_large_result(loop, op)
        is_linear = op.name == "psum" or (op.name in RULES and linear_in(op, _moving(loop, op)))
        if is_first or (is_linear and not found.isdisjoint(op.invars)):
            found.update(op.outvars)
    return found


def _has_large_result(loop: Loop, op: Op) -> bool:
    is_product = op.name == "dot_general" and aval_of(op.outvars[0]).size > SMALL_WEIGHTS
    return is_product or is_gemm(loop, op)


def _is_zeros(loop: Loop, var: Var) -> bool:
    while (op := loop.makers.get(var)) and op.name == "broadcast_in_dim":
        var = op.invars[0]
    return bool(op and op.name == "constant" and not shape_of(var) and op.params["value"] == 0)


def _linear_tree(loop: Loop, root: Var, is_leaf: Callable[[Var], bool]) -> Iterator[Var]:
    """Yields the values whose totals give the root's total, each before its own operands."""
    pending = {root}
    for op in reversed(loop.ops):
        for var in (each for each in op.outvars if each in pending):
            pending.remove(var)
            yield var
            if not is_leaf(var) and loop.kinds[var] != Kind.FIXED:
                pending.update(op.invars[i] for i in linear_operands(loop, op))
    yield from (each for each in loop.inputs if each in pending)


def terms_of(loop: Loop, root: Var, is_leaf: Callable[[Var], bool]) -> tuple[list[Var], list[Var]]:
    """The leaves whose totals `Outside.total` needs, and the values that it needs at every step."""
    totals, stacked = [], list[Var]()
    for var in _linear_tree(loop, root, is_leaf):
        op = loop.makers.get(var)
        if is_leaf(var):
            totals.append(var)
        elif op and (op.name in _ADDING_WRITES or not linear_operands(loop, op)):
            stacked += op.invars[bool(linear_operands(loop, op)) :]
    return totals, stacked
