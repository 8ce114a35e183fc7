"""The pass that leaves only real numbers, and the few primitives that row programs know.

It preserves values alone, so it runs after differentiation.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from .._core import compat, compat_math
from .._rows import decompositions
from .._rows.decompositions import join, part_dtypes, separate
from .._rows.rules import obstacles
from . import motion, products
from .loop import (
    TYPICAL_TURNS,
    Ends,
    Kind,
    Loop,
    Results,
    Run,
    arrays_of,
    loop_of,
    scan,
    wide_dtype,
)
from .ops import (
    CONSTANT,
    CUSTOM_CALLS,
    Op,
    Pseudo,
    Values,
    aval_of,
    called_jaxpr,
    dtype_of,
    inline,
    like,
    needed,
    plain_type,
    shape_of,
)

# These change a value's derivative, sharding or schedule, and nothing else.
_IDENTITIES = frozenset(
    {"copy", "stop_gradient", "name", "optimization_barrier", "pallas_ops_note"}
    | {"pvary", "reshard", "sharding_constraint", "mesh_cast", "layout_constraint"}
)
_SHARDING_PARAMS = ("sharding", "out_sharding")


def _run_inner(*operands: Any, loop: Loop) -> list[Any]:
    values = dict(zip(loop.inputs, operands, strict=True))
    return arrays_of(loop, scan(motion.safe_to_map(loop), values))


# A loop in a step. Its operands are the loop's inputs, and its results the loop's outputs.
INNER_LOOP = Pseudo("inner_loop", _run_inner)


def decompose(loop: Loop, values: Values, run: Run) -> Results:
    real, parts = decomposed(loop)
    given: Values = {}
    for var in loop.inputs:
        given.update(zip(parts[var], separate(jnp.asarray(values[var])), strict=True))
    results = run(real, given)

    def joined(var: Var, arrays: Values, dtype: np.dtype) -> Any:
        return join([arrays[each] for each in parts[var]], dtype)

    return Results(
        {each: joined(each, given | results.last, dtype_of(each)) for each in loop.carries},
        {each: joined(each, results.stacked, dtype_of(each)) for each in loop.ys},
        {each: joined(each, results.summed, wide_dtype(dtype_of(each))) for each in loop.sums},
    )


def decomposed(loop: Loop) -> tuple[Loop, dict[Var, list[Var]]]:
    """And the parts that stand for each of the loop's variables."""
    walker = _Walker()
    for var in loop.inputs:
        walker.enter(var)
    core = set(loop.core)
    for op in loop.ops:
        walker.add(op, op in core)

    def flat(variables: Any) -> list[Var]:
        return [part for each in variables for part in walker.parts[each]]

    moving = [each for each in loop.carries if aval_of(each).size]
    real = loop.but(
        ops=walker.ops,
        carries=dict(zip(flat(moving), flat(map(loop.carries.get, moving)), strict=True)),
        xs=flat(each for each in loop.xs if aval_of(each).size),
        ys=flat(loop.ys),
        sums=flat(loop.sums),
    )
    return real, walker.parts


class _Walker:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.parts: dict[Var, list[Var]] = {}

    def enter(self, var: Var) -> None:
        dtypes = part_dtypes(dtype_of(var))
        self.parts[var] = [var] if len(dtypes) == 1 else [like(var, dtype=each) for each in dtypes]
        for part in self.parts[var] * (not aval_of(var).size):
            empty = np.zeros(shape_of(part), dtype_of(part))
            self.ops.append(Op(CONSTANT, (), [part], {"value": empty}))

    def add(self, op: Op, is_core: bool) -> None:
        if op.outvars and not any(aval_of(each).size for each in op.outvars):
            for each in op.outvars:
                self.enter(each)
        elif op.name in _IDENTITIES or _is_idle_cast(op):
            self._rename(op.outvars, op.invars)
        elif op.name in (*CUSTOM_CALLS, "custom_vmap_call"):
            callee = called_jaxpr(op)
            site = op.source_info if compat.is_jax_own(callee) else None
            self._rename(op.outvars, self._inline(op, callee, op.invars, is_core, site, op.origin))
        elif op.name in ("scan", "pallas_ops_loop"):
            self._add_scan(op)
        elif op.name == "while":
            self._add_while(op, is_core)
        elif op.name == "cond" and not op.params.get("branches_platforms"):
            self._add_cond(op, is_core)
        elif expansion := _expansion(op, is_core):
            self._rename(op.outvars, self._trace(op, expansion, op.invars, is_core))
        else:
            self._add_whole(op, is_core)

    def _add_whole(self, op: Op, is_core: bool) -> None:
        if any(len(part_dtypes(dtype_of(each))) > 1 for each in (*op.invars, *op.outvars)):
            self._add_in_parts(op, is_core)
        else:
            self.ops.append(_unsharded(op, [self.parts[each][0] for each in op.invars]))
            self.parts.update((each, [each]) for each in op.outvars)

    def _rename(self, variables: Sequence[Var], sources: Sequence[Var]) -> None:
        self.parts.update(zip(variables, [self.parts[each] for each in sources], strict=True))

    def _inline(
        self, op: Op, jaxpr: Any, args: Sequence[Var], is_core: bool, site: Any, origin: Op | None
    ) -> list[Var]:
        ops: list[Op] = []
        results = inline(ops, jaxpr, args, site, origin)
        for each in ops:
            self.add(each, is_core)
        return results

    def _trace(
        self, op: Op, function: Callable[..., Any], args: Sequence[Any], is_core: bool
    ) -> list[Var]:
        with _Context.of(op).manager:
            jaxpr = jax.make_jaxpr(function)(*jax.tree.map(plain_type, list(args)))
        leaves = jax.tree.leaves(list(args))
        return self._inline(op, jaxpr, leaves, is_core, op.source_info, op.origin or op)

    def _add_in_parts(self, op: Op, is_core: bool) -> None:
        operands = [self.parts[each] for each in op.invars]
        flat = [each for parts in operands for each in parts]
        self.parts.update((each, [each]) for each in flat)
        plain = _unsharded(op, op.invars)
        with _Context.of(op).manager:
            function = None if op.name == "constant" else decompositions.on_parts(plain)
        if function:
            made = [self.parts[each][0] for each in self._trace(op, function, operands, is_core)]
        else:
            dtypes = [dtype_of(each) for each in op.outvars]
            made = [
                like(var, dtype=each)
                for var, dtype in zip(op.outvars, dtypes, strict=True)
                for each in part_dtypes(dtype)
            ]
            whole, params = Pseudo(f"{op.name} in parts", _on_whole), {"whole": plain}
            self.ops.append(Op(whole, flat, made, params, op.effects, origin=op.origin or op))
        remaining = iter(made)
        for var in op.outvars:
            self.parts[var] = [next(remaining) for _ in part_dtypes(dtype_of(var))]

    def _hoisted(self, inner: Loop, given: dict[Var, Var]) -> Loop:
        """Tensor cores take only weights that are made before the outermost loop.

        And a lookup that is fixed in a `while_loop`, such as `xs[t]`, may then become a stream.
        What has no kernel, such as a complex constant, would keep the whole loop out of one.
        """
        if inner.is_open:
            lookups = (op for op in inner.ops if op.name in ("gather", "dynamic_slice"))
            wanted = [op.outvars[0] for op in lookups if inner.kind_of(op) == Kind.FIXED]
        else:
            weights = (op.invars[side] for op, side in products.by_weights(inner).items())
            wanted = [each for each in weights if each in inner.kinds]
        fixed = (op for op in inner.ops if inner.kind_of(op) == Kind.FIXED)
        wanted += [op.outvars[0] for op in fixed if obstacles(op)]
        making = needed(inner.ops, wanted)
        is_harmless = all(map(motion.may_move, making)) and set(inner.open_loops).isdisjoint(making)
        if (inner.is_open or not inner.length) and not is_harmless:
            return inner  # It may take no turn, and then JAX runs none of its work.
        for op in making:
            results = list(map(like, op.outvars))
            self.ops.append(
                replace(op, invars=[given[each] for each in op.invars], outvars=results)
            )
            given.update(zip(op.outvars, results, strict=True))
        return inner.but(ops=[op for op in inner.ops if op not in making])

    def _add_cond(self, op: Op, is_core: bool) -> None:
        """If-conversion: every branch runs, and a select takes the results of one."""
        (index, *operands), start, outcomes = op.invars, len(self.ops), []
        for number, branch in enumerate(op.params["branches"]):
            first = len(self.ops)
            outcomes.append(self._inline(op, branch, operands, is_core, None, op.origin))
            added, self.ops[first:] = self.ops[first:], []
            if not all(map(motion.may_move, added)):
                del self.ops[start:]
                return self._add_whole(op, is_core)
            (is_taken,) = self._trace(op, functools.partial(jnp.equal, number), [index], is_core)
            self.ops += motion.predicated(added, *self.parts[is_taken])
        self._rename(op.outvars, self._trace(op, _selected, [index, outcomes], is_core))

    def _add_scan(self, op: Op) -> None:
        consts, carries, length, reverse, *_ = op.params.get("layout") or compat.scan_layout(op)
        loop, ends = loop_of(op.params["jaxpr"], consts, carries, length=length, reverse=reverse)
        self._add_loop(op, loop, ends)

    def _add_while(self, op: Op, is_core: bool) -> None:
        """Its predicate becomes its first carry. Under `vmap` there is one for each row."""
        test, body = op.params["cond_jaxpr"], op.params["body_jaxpr"]
        first, second = op.params["cond_nconsts"], op.params["body_nconsts"]
        count, site = first + second, op.source_info
        (start,) = self._inline(
            op, test, [*op.invars[:first], *op.invars[count:]], is_core, None, op.origin
        )
        ops: list[Op] = []
        inputs, goes = list(map(like, op.invars)), like(start)
        nexts = inline(ops, body, inputs[first:])
        if shape_of(goes):
            args = [goes, nexts, inputs[count:]]
            choice = jax.make_jaxpr(_where_going)(*jax.tree.map(plain_type, args))
            nexts = inline(ops, choice, jax.tree.leaves(args), site, op.origin or op)
        nexts = [*inline(ops, test, [*inputs[:first], *nexts]), *nexts]
        carries = dict(zip([goes, *inputs[count:]], nexts, strict=True))
        self._add_loop(
            replace(op, invars=[start, *op.invars], outvars=[like(start), *op.outvars]),
            Loop(ops, carries, (), (), TYPICAL_TURNS, is_open=True).but(),
            Ends([goes, *inputs], list(carries), []),
        )

    def _add_loop(self, op: Op, loop: Loop, ends: Ends) -> None:
        real, parts = decomposed(loop)
        given = {
            name: operand
            for var, source in zip(ends.inputs, op.invars, strict=True)
            for name, operand in zip(parts.get(var, ()), self.parts[source], strict=False)
        }
        real = self._hoisted(real, given)
        last = {each: like(each) for each in real.carries}
        stacked = {
            each: Var(jax.core.ShapedArray((loop.length, *shape_of(each)), dtype_of(each)))
            for each in real.ys
        }
        params = {"loop": real}
        operands = [given[each] for each in real.inputs]
        results = [*last.values(), *stacked.values()]
        self.ops.append(
            Op(INNER_LOOP, operands, results, params, op.effects, origin=op.origin or op)
        )
        tables = [given | last] * len(ends.carries) + [stacked] * len(ends.ys)
        for var, inner, table in zip(op.outvars, [*ends.carries, *ends.ys], tables, strict=True):
            self.parts[var] = [table[each] for each in parts[inner]]


def _selected(index: Any, outcomes: list[list[Any]]) -> list[Any]:
    return [lax.select_n(index, *cases) for cases in zip(*outcomes, strict=True)]


def _where_going(goes: Any, after: list[Any], before: list[Any]) -> list[Any]:
    return [
        lax.select(lax.broadcast_in_dim(goes, new.shape, range(goes.ndim)), new, old)
        for new, old in zip(after, before, strict=True)
    ]


def _expansion(op: Op, is_core: bool) -> Callable[..., Any] | None:
    if op.name == "psum_invariant":  # by now, no type says over which devices a value varies
        return lambda *arrays: lax.psum(arrays, op.params["axes"])
    if op.name == "constant" or (op.name == "conv_general_dilated" and not is_core):
        return None  # outside the loop, cuDNN does better than shifted slices
    return decompositions.expansion(_unsharded(op, op.invars))


def _is_idle_cast(op: Op) -> bool:
    return op.name == "convert_element_type" and dtype_of(op.invars[0]) == dtype_of(op.outvars[0])


def _unsharded(op: Op, invars: Sequence[Var]) -> Op:
    params = {key: None if key in _SHARDING_PARAMS else each for key, each in op.params.items()}
    return replace(op, invars=invars, params=params, ctx=_Context.of(op))


class _Context(NamedTuple):
    """The one setting of an equation that its values depend on."""

    threefry_partitionable: bool

    @classmethod
    def of(cls, op: Op) -> "_Context":
        return cls(compat_math.is_threefry_partitionable(op))

    @property
    def manager(self) -> Any:
        return jax.threefry_partitionable(self.threefry_partitionable)


def _on_whole(*parts: Any, whole: Op) -> list[Any]:
    remaining = iter(parts)
    dtypes = map(dtype_of, whole.invars)
    operands = [join([next(remaining) for _ in part_dtypes(each)], each) for each in dtypes]
    return [part for each in whole(*operands) for part in separate(jnp.asarray(each))]
