"""Computes what is done outside a loop, for all steps at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Var

from .._rows.rules import RULES, linear_in
from . import windows
from .loop import Kind, Loop, ObstacleError, wide_dtype
from .ops import Op, Values, dtype_of, needed, shape_of
from .products import is_gemm

_ADDING_WRITES = ("scatter-add", "dynamic_update_slice")


class Outside:
    """Every value that is not FIXED has a leading time axis."""

    def __init__(self, loop: Loop, values: Values) -> None:
        self.loop = loop
        self.known = {each: values[each] for each in (*loop.consts, *loop.xs)}
        self.totals: Values = {}

    def value(self, var: Var) -> Any:
        for op in needed(self.loop.ops, [var], self.known):
            for each, result in zip(op.outvars, self._apply(op), strict=True):
                self.known.setdefault(each, result)
        return jnp.asarray(self.known[var], dtype_of(var))

    def stacked(self, var: Var) -> Array:
        array = self.value(var)
        return lax.broadcast(array, [self.loop.length]) if self._is_fixed(var) else array

    def _is_fixed(self, var: Var) -> bool:
        return self.loop.kinds[var] == Kind.FIXED

    def _apply(self, op: Op) -> list[Array]:
        args = [self.known[each] for each in op.invars]
        axes = [None if self._is_fixed(each) else 0 for each in op.invars]
        if 0 not in axes:
            return op(*args)
        try:
            return jax.vmap(self._exact_if_small(op), axes)(*args)
        except Exception as error:  # each primitive has its own way to refuse
            raise ObstacleError(op.describe("cannot run for all steps at once")) from error

    def _exact_if_small(self, op: Op) -> Op:
        """Over all steps, XLA would take tensor cores where for one step it does not."""
        if op.name != "dot_general" or op.params["precision"] or is_gemm(self.loop, op):
            return op
        return replace(op, params=op.params | {"precision": (lax.Precision.HIGHEST,) * 2})

    def total(self, var: Var) -> Array:
        """The sum over all steps. It goes through linear operations, so that few are stacked."""
        loop, is_stored = self.loop, lambda each: each in self.totals or each in self.known
        for each in list(_linear_tree(loop, var, is_stored))[::-1]:
            if each not in self.totals:
                op = None if is_stored(each) else loop.makers[each]
                self.totals[each] = self._total(each, op)
        return self.totals[var]

    def _total(self, var: Var, op: Op | None) -> Array:
        dtype = wide_dtype(dtype_of(var))
        if self._is_fixed(var):
            return self.value(var).astype(dtype) * jnp.asarray(self.loop.length).astype(dtype)
        if op and (linear := linear_operands(self.loop, op)):
            if op.name in _ADDING_WRITES:
                streams = [self.stacked(each) for each in op.invars[1:]]
                return windows.add_all(op, self.totals[op.invars[0]], streams)
            args = [
                self.totals[each] if i in linear else _widened(self.value(each))
                for i, each in enumerate(op.invars)
            ]
            widths = {
                key: dtype for key in ("new_dtype", "preferred_element_type") if key in op.params
            }
            return replace(op, params=op.params | widths)(*args)[op.outvars.index(var)]
        if op and op.name == "dot_general" and not any(map(self._is_fixed, op.invars)):
            return self._product_over_time(self._exact_if_small(op), dtype)
        return self.value(var).sum(0, dtype)

    def _product_over_time(self, dot: Op, dtype: Any) -> Array:
        contracted, batched = (
            [[axis + 1 for axis in side] for side in pair]
            for pair in dot.params["dimension_numbers"]
        )
        numbers = ([0, *contracted[0]], [0, *contracted[1]]), (batched[0], batched[1])
        precision = dot.params["precision"] or lax.Precision.DEFAULT
        left, right = map(self.value, dot.invars)
        sharding = dot.params["out_sharding"]
        return lax.dot_general(left, right, numbers, precision, dtype, out_sharding=sharding)


def _widened(array: Array) -> Array:
    return array.astype(wide_dtype(array.dtype))


def linear_operands(loop: Loop, op: Op) -> Sequence[int]:
    """The operands whose totals give the total of its results, if there are such."""
    if op.name == "psum":
        return range(len(op.invars))
    if op.name in _ADDING_WRITES:
        return [0] if op.name == "scatter-add" or _is_zeros(loop, op.invars[0]) else ()
    if op.name not in RULES or not jnp.issubdtype(dtype_of(op.outvars[0]), jnp.floating):
        return ()
    return linear_in(op, [i for i, each in enumerate(op.invars) if loop.kinds[each] != Kind.FIXED])


def _is_zeros(loop: Loop, var: Var) -> bool:
    while (op := loop.makers.get(var)) and op.name == "broadcast_in_dim":
        var = op.invars[0]
    return bool(op and op.name == "constant" and not shape_of(var) and op.params["value"] == 0)


def _linear_tree(loop: Loop, root: Var, is_leaf: Callable[[Var], bool]) -> Iterator[Var]:
    """The values whose totals give the root's, each before those that it is made from."""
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
