"""Legalisation: the pass that leaves only real numbers, and the primitives of row programs.

It preserves values but not derivatives, so it runs after differentiation.
"""

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from pallas_ops._compat import compat
from pallas_ops._compiler.loop_ir.loop import (
    TYPICAL_TURNS,
    Ends,
    Kind,
    Loop,
    Results,
    Run,
    arrays_of,
    loop_of,
    results_of,
    scan,
    wide_dtype,
)
from pallas_ops._compiler.loop_ir.ops import (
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
from pallas_ops._compiler.row_ir import decompositions
from pallas_ops._compiler.row_ir.decompositions import join, part_dtypes, separate
from pallas_ops._compiler.row_ir.decompositions.expansions import RULES as DECOMPOSED
from pallas_ops._compiler.row_ir.rules import RULES, obstacles
from pallas_ops._runtime.backends import REFERENCE_SCOPE

from . import adjoints, foreign, masking, motion, products, traps, votes
from .inner import pruned

# These change a value's derivative, sharding or schedule, and nothing else.
_IDENTITIES = frozenset(
    {"copy", "stop_gradient", "name", "optimization_barrier", "pallas_ops_note"}
    | {"pvary", "reshard", "sharding_constraint", "mesh_cast", "layout_constraint"}
)
_MANY_STREAMS, _SUBSTEPS, _MOST_UNROLLED = 12, 16, 8000  # streams, steps and operations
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
    flag = None
    if traps.has_traps(real.ops):
        real, flag = traps.with_flag(real)
        given[flag] = jnp.bool(False)
    results = run(real, given)

    def joined(var: Var, arrays: Values, dtype: np.dtype) -> Any:
        return join([arrays[each] for each in parts[var]], dtype)

    whole = Results(
        {each: joined(each, given | results.last, dtype_of(each)) for each in loop.carries},
        {each: joined(each, results.stacked, dtype_of(each)) for each in loop.ys},
        {each: joined(each, results.summed, wide_dtype(dtype_of(each))) for each in loop.sums},
    )
    if flag is None:
        return whole
    with jax.named_scope(REFERENCE_SCOPE):
        redone = lambda: arrays_of(loop, scan(loop, values))  # noqa: E731
        return results_of(
            loop, lax.cond(results.last[flag], redone, lambda: arrays_of(loop, whole))
        )


def decomposed(loop: Loop) -> tuple[Loop, dict[Var, list[Var]]]:
    """Returns the decomposed loop, and the parts that replace each of the original variables."""
    real, parts = _walked(loop, set(loop.core))
    return pruned(replace(real, is_reproducible=any(adjoints.passes_in(loop.ops)))), parts


def _walked(loop: Loop, core: Container[Op]) -> tuple[Loop, dict[Var, list[Var]]]:
    walker = _Walker()
    for var in loop.inputs:
        walker.enter(var)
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
    return masking.without_selects(real), walker.parts


class _Walker:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.parts: dict[Var, list[Var]] = {}
        self.unstacked: dict[Var, list[Var]] = {}  # the steps of each unrolled scan's ys
        self.checks: dict[Var, Var] = {}  # maps an `unvmap_any`, or its cast, to the rows' flags

    def enter(self, var: Var) -> None:
        dtypes = part_dtypes(dtype_of(var))
        self.parts[var] = [var] if len(dtypes) == 1 else [like(var, dtype=each) for each in dtypes]
        for part in self.parts[var] * (not aval_of(var).size):
            empty = np.zeros(shape_of(part), dtype_of(part))
            self.ops.append(Op(CONSTANT, (), [part], {"value": empty}))

    def add(self, op: Op, is_core: bool) -> None:
        if op.name == "unvmap_any":
            self.checks[op.outvars[0]] = op.invars[0]
        elif op.name in ("convert_element_type", "stop_gradient") and op.invars[0] in self.checks:
            self.checks[op.outvars[0]] = self.checks[op.invars[0]]
        if op.outvars and not any(aval_of(each).size for each in op.outvars):
            for each in op.outvars:
                self.enter(each)
        elif op.name in _IDENTITIES or _is_idle_cast(op) or _is_idle_put(op):
            self._rename(op.outvars, op.invars)
        elif op.name == "select_n" and len({tuple(self.parts[it]) for it in op.invars[1:]}) == 1:
            self._rename(op.outvars, op.invars[1:2])
        elif op.name in (*CUSTOM_CALLS, "custom_vmap_call"):
            callee = called_jaxpr(op)
            site = op.source_info if compat.is_jax_own(callee) else None
            self._rename(op.outvars, self._inline(op, callee, op.invars, is_core, site, op.origin))
        elif op.name in ("scan", "pallas_ops_loop"):
            self._add_scan(op, is_core)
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
        """Hoists some loop-invariant work out of an inner loop, and returns what remains.

        Weights move, since tensor cores need them made before the outermost loop. So does a
        `while_loop`'s invariant lookup, such as `xs[t]`, which may then become a stream. So does
        what has no kernel, such as a complex constant, which would keep the whole loop out of one.
        """
        found, wanted = products.by_weights(inner), []
        if inner.is_open:
            lookups = (op for op in inner.ops if op.name in ("gather", "dynamic_slice"))
            wanted += [op.outvars[0] for op in lookups if inner.kind_of(op) == Kind.FIXED]
        if not inner.is_open or products.outgrow_teams(inner, found):
            wanted += map(
                functools.partial(products.weights_of, replace(inner, products=found)), found
            )
        fixed = (op for op in inner.ops if inner.kind_of(op) == Kind.FIXED)
        wanted += [op.outvars[0] for op in fixed if obstacles(op)]
        making = needed(inner.ops, wanted)
        is_harmless = all(map(motion.may_move, making)) and set(inner.open_loops).isdisjoint(making)
        if (inner.is_open or not inner.length) and not is_harmless:
            return inner  # The loop may take no turn, and then JAX runs none of its work.
        for op in making:
            results = list(map(like, op.outvars))
            self.ops.append(
                replace(op, invars=[given[each] for each in op.invars], outvars=results)
            )
            given.update(zip(op.outvars, results, strict=True))
        moved = set(making)
        return inner.but(ops=[op for op in inner.ops if op not in moved])

    def _add_cond(self, op: Op, is_core: bool) -> None:
        """If-conversion: every branch runs, and a select takes the results of one."""
        (index, *operands), branches, outcomes = op.invars, [], []
        for branch in op.params["branches"]:
            first = len(self.ops)
            results = self._inline(op, branch, operands, is_core, None, op.origin)
            outcomes.append([part for each in results for part in self.parts[each]])
            branches.append(self.ops[first:])
            del self.ops[first:]
        harmless = [all(map(motion.may_move, ops)) for ops in branches]
        if harmless == [True, False] and is_core and index in self.checks and not op.effects:
            made = list(map(like, outcomes[0]))
            flags = self.parts[self.checks[index]]
            self.ops += [*branches[0], Op(traps.TRAP, [*flags, *outcomes[0]], made, origin=op)]
        elif all(harmless):
            made = self._merged(op, branches, outcomes)
        else:
            return self._add_whole(op, is_core)
        remaining = iter(made)
        for var in op.outvars:
            self.parts[var] = [next(remaining) for _ in part_dtypes(dtype_of(var))]

    def _merged(self, op: Op, branches: list[list[Op]], outcomes: list[list[Var]]) -> list[Var]:
        """Adds all branches of a `cond`, and returns its results."""
        index, taken = op.invars[0], list[Var]()
        for number in range(len(branches)):
            (flag,) = self._trace(op, functools.partial(jnp.equal, number), [index], True)
            taken += self.parts[flag]
        cases = [list(each) for each in zip(*outcomes, strict=True)]
        shared = masking.in_turn(branches, cases, taken)
        for ops, flag in zip(branches, taken, strict=True):
            self.ops += motion.predicated(ops, flag)
        self.parts.update((part, [part]) for each in cases for part in each)
        cases = [[shared[i]] * len(each) if i in shared else each for i, each in enumerate(cases)]
        return [self.parts[each][0] for each in self._trace(op, _selected, [index, cases], True)]

    def _add_scan(self, op: Op, is_core: bool) -> None:
        consts, carries, length, reverse, *_ = op.params.get("layout") or compat.scan_layout(op)
        loop, ends = loop_of(op.params["jaxpr"], consts, carries, length=length, reverse=reverse)
        has_residuals = len(loop.xs) + len(loop.ys) >= _MANY_STREAMS
        if has_residuals and 0 < length * len(loop.ops) <= _MOST_UNROLLED and length <= _SUBSTEPS:
            return self._add_unrolled(op, loop, consts, is_core)
        self._add_loop(op, _walked(loop, set(loop.ops if is_core else loop.core)), ends)

    def _add_unrolled(self, op: Op, loop: Loop, consts: int, is_core: bool) -> None:
        """Unrolls a short inner scan, so that `partition` can treat each of its residuals apart."""
        count, times = len(loop.carries), range(loop.length)
        fixed, state, streams = (
            op.invars[:consts],
            op.invars[consts:][:count],
            op.invars[consts + count :],
        )
        xs = [
            self.unstacked.get(it) or self._trace(op, jnp.unstack, [it], is_core) for it in streams
        ]
        ys = {}
        for time in times[:: -1 if loop.reverse else 1]:
            args = [*fixed, *state, *(each[time] for each in xs)]
            results = self._inline(op, op.params["jaxpr"], args, is_core, None, op.origin)
            state, ys[time] = results[:count], results[count:]
        stacks = [[ys[time][i] for time in times] for i in range(len(op.outvars) - count)]
        self.unstacked.update(zip(op.outvars[count:], stacks, strict=True))
        stacked = [self._trace(op, jnp.stack, [each], is_core)[0] for each in stacks]
        self._rename(op.outvars, [*state, *stacked])

    def _add_while(self, op: Op, is_core: bool) -> None:
        """Adds an open loop whose first carry is the predicate, one for each row under `vmap`."""
        test, body = op.params["cond_jaxpr"], op.params["body_jaxpr"]
        first, second = op.params["cond_nconsts"], op.params["body_nconsts"]
        count = first + second
        (start,) = self._inline(
            op, test, [*op.invars[:first], *op.invars[count:]], is_core, None, op.origin
        )
        ops: list[Op] = []
        inputs, goes = list(map(like, op.invars)), like(start)
        nexts = inline(ops, body, inputs[first:])
        carries = dict(zip(inputs[count:], nexts, strict=True))
        step = Loop(ops, carries, (), (), TYPICAL_TURNS).but()
        step, parts = _walked(step, set(step.ops if is_core else step.core))
        if shape_of(goes):
            step = masking.where_going(step, goes, op.origin or op)

        # The predicate reads the masked carries, so it is decomposed after the step.
        walker = _Walker()
        for var in inputs[:first]:
            walker.enter(var)
        after = list(map(like, carries))
        walker.parts |= {
            new: [step.carries.get(it, it) for it in parts[old]]
            for new, old in zip(after, carries, strict=True)
        }
        (goes_on,) = walker._inline(op, test, [*inputs[:first], *after], is_core, None, op.origin)
        carries = {goes: walker.parts[goes_on][0]} | step.carries
        self._add_loop(
            replace(op, invars=[start, *op.invars], outvars=[like(start), *op.outvars]),
            (
                step.but(ops=[*step.ops, *walker.ops], carries=carries, is_open=True),
                walker.parts | parts | {goes: [goes]},
            ),
            Ends([goes, *inputs], [goes, *inputs[count:]], []),
        )

    def _add_loop(self, op: Op, walked: tuple[Loop, dict[Var, list[Var]]], ends: Ends) -> None:
        real, parts = walked
        given = {
            name: operand
            for var, source in zip(ends.inputs, op.invars, strict=True)
            for name, operand in zip(parts.get(var, ()), self.parts[source], strict=False)
        }
        moving = {var: after for var, after in real.carries.items() if var is not after}
        predicate = dict(list(real.carries.items())[: real.is_open])
        real = self._hoisted(real.but(carries=predicate | moving), given)
        last = {each: like(each) for each in real.carries}
        stacked = {
            each: Var(jax.core.ShapedArray((real.length, *shape_of(each)), dtype_of(each)))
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


def _selected(index: Any, cases: list[list[Any]]) -> list[Any]:
    return [lax.select_n(index, *each) for each in cases]


def _expansion(op: Op, is_core: bool) -> Callable[..., Any] | None:
    if op.name == "psum_invariant":  # It differs from `psum` only in types that are gone by now.
        return lambda *arrays: lax.psum(arrays, op.params["axes"])
    if op.name == "constant" or (op.name in RULES and op.name not in DECOMPOSED):
        return None
    own = decompositions.expansion(_unsharded(op, op.invars), is_core=is_core)
    return own or votes.as_votes(op) or foreign.expansion(op, is_core)


def _is_idle_cast(op: Op) -> bool:
    return op.name == "convert_element_type" and dtype_of(op.invars[0]) == dtype_of(op.outvars[0])


def _is_idle_put(op: Op) -> bool:
    """Whether `op` is a `device_put` with no device, as in `jax.scipy`'s solvers."""
    return op.name == "device_put" and all(each is None for each in op.params["devices"])


def _unsharded(op: Op, invars: Sequence[Var]) -> Op:
    params = {key: None if key in _SHARDING_PARAMS else each for key, each in op.params.items()}
    return replace(op, invars=invars, params=params, ctx=_Context.of(op))


class _Context(NamedTuple):
    """The one setting of an equation that its values depend on."""

    threefry_partitionable: bool

    @classmethod
    def of(cls, op: Op) -> "_Context":
        return _recorded(op.ctx) if op.ctx else cls(jax.config.jax_threefry_partitionable)

    @property
    def manager(self) -> Any:
        return jax.threefry_partitionable(self.threefry_partitionable)


@functools.lru_cache(maxsize=16)
def _recorded(context: Any) -> _Context:
    with context.manager:
        return _Context(jax.config.jax_threefry_partitionable)


def _on_whole(*parts: Any, whole: Op) -> list[Any]:
    remaining = iter(parts)
    dtypes = map(dtype_of, whole.invars)
    operands = [join([next(remaining) for _ in part_dtypes(each)], each) for each in dtypes]
    return [part for each in whole(*operands) for part in separate(jnp.asarray(each))]
