"""A jaxpr as one flat list of operations on variables, with no calls and no literals."""

import contextlib
import functools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core, source_info_util
from jax.extend.core import Var

from pallas_ops._compat import compat, compat_trace
from pallas_ops._runtime import purity
from pallas_ops._runtime.failures import Reason
from pallas_ops._runtime.origins import Origin
from pallas_ops.reference._checks import as_precision

from .remedies import MOVED, remedy_for

type Values = dict[Var, Any]

CHECKPOINTS = frozenset({"checkpoint", "remat2"})
PLAIN_CALLS = frozenset({"jit", "closed_call", "core_call", "eval_jaxpr", *CHECKPOINTS})
ALIASES = frozenset({"reshape", "squeeze"})  # XLA can share the operand's buffer.
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})


class Pseudo(NamedTuple):
    """A stand-in for a primitive, in an operation that JAX never sees."""

    name: str
    bind: Callable[..., Any]
    multiple_results: bool = True
    is_harmless: bool = False  # whether it is known to end on any operands, with no effect

    def get_bind_params(self, params: dict[str, Any]) -> dict[str, Any]:
        return params


CONSTANT = Pseudo("constant", lambda value: [value])


@dataclass(frozen=True, eq=False)
class Op:
    """One operation. Its fields have the same names as those of a JAX equation."""

    primitive: Any
    invars: Sequence[Var]
    outvars: Sequence[Var]
    params: dict[str, Any] = field(default_factory=dict)
    effects: Any = frozenset()
    source_info: Any = None
    ctx: Any = None
    origin: "Op | None" = None  # the user's operation that this was expanded from, if any

    @functools.cached_property
    def name(self) -> str:
        return self.primitive.name

    @property
    def written(self) -> "Op":
        """The operation to name in a message, which is usually the one that the user wrote.

        If the user called a solver or an unknown primitive, it is the operation inside that failed.
        """
        whole = self.origin or self
        is_call = whole.name == "custom_linear_solve" or not purity.is_known(whole.name)
        return self.params.get("whole", self) if is_call else whole

    @property
    def where(self) -> str:
        """A phrase such as " at model.py:7:4 (in flax)", or as much of it as JAX recorded."""
        origin = Origin.of(compat_trace.recorded_frames((self.origin or self).source_info))
        return f"{' at' * bool(origin.line)} {origin._replace(jax_function='')}".rstrip()

    def describe(self, problem: str, remedy: str | None = None) -> Reason:
        """Reports `problem` with this operation. `remedy` defaults to the primitive's usual one."""
        op = self.written
        types = ", ".join(map(type_name, (op.invars or op.outvars)[:3]))
        usual = remedy_for(op.name, types, problem)
        remedy = (usual or MOVED) if remedy is None else remedy
        subject = f"{op.name}{self.where} on {types}" if types else f"{op.name}{self.where}"
        text = f"{subject} {problem}. {remedy}" if remedy else f"{subject} {problem}"
        return Reason(text, cause=usual or f"{op.name} {problem}")

    def __call__(self, *args: Any) -> list[Array]:
        with contextlib.ExitStack() as contexts:
            if self.source_info:
                traceback, names = self.source_info.traceback, self.source_info.name_stack
                names = source_info_util.current_name_stack() + names
                contexts.enter_context(source_info_util.user_context(traceback, name_stack=names))
            if self.ctx:
                contexts.enter_context(self.ctx.manager)
            results = self.primitive.bind(*args, **self.primitive.get_bind_params(self.params))
        return list(results) if self.primitive.multiple_results else [results]


def shape_of(var: Var) -> tuple[int, ...]:
    return aval_of(var).shape


def dtype_of(var: Var) -> np.dtype:
    return aval_of(var).dtype


def bytes_of(var: Var) -> int:
    return aval_of(var).size * dtype_of(var).itemsize


def aval_of(var: Var) -> Any:
    return var.aval


def like(var: Var, **changes: Any) -> Var:
    return Var(aval_of(var).update(**changes) if changes else var.aval)


def plain_type(var: Var) -> jax.ShapeDtypeStruct:
    """The variable's shape and dtype, without its sharding."""
    return jax.ShapeDtypeStruct(shape_of(var), dtype_of(var))


def type_name(var: Var) -> str:
    return f"{dtype_of(var)}[{','.join(map(str, shape_of(var)))}]"


def product_dtype(dot: Op) -> np.dtype:
    """The dtype in which tensor cores would take the product's two operands."""
    left, right = map(dtype_of, dot.invars)
    return left if left == right else np.dtype("float32")


def asks_for_float32(dot: Op) -> bool:
    """Whether the product is in float32, at a precision above TF32."""
    precision = dot.params["precision"]
    if product_dtype(dot) != np.float32 or not precision:
        return False
    if isinstance(precision, lax.DotAlgorithm):
        types = precision.lhs_precision_type, precision.rhs_precision_type
        is_wide = any(jnp.dtype(each).itemsize > 2 for each in types)
        return is_wide or precision.num_primitive_operations > 1
    return as_precision(precision) != lax.Precision.DEFAULT


def is_exact(dot: Op) -> bool:
    """Whether XLA runs the product in true float32, as it does a matrix-vector product."""
    depth = math.prod(shape_of(dot.invars[0])[i] for i in dot.params["dimension_numbers"][0][0])
    sides = (math.prod(shape_of(dot.invars[i])[it] for it in free_axes(dot, i)) for i in (0, 1))
    return asks_for_float32(dot) or (_xla_chooses_precision(dot) and 1 in (depth, *sides))


def in_true_float32(dot: Op) -> Op:
    """Pins the product's precision, so that XLA avoids TF32 even if it later gains rows."""
    if not _xla_chooses_precision(dot):
        return dot
    return replace(dot, params=dot.params | {"precision": (lax.Precision.HIGHEST,) * 2})


def _xla_chooses_precision(dot: Op) -> bool:
    names_algorithm = isinstance(dot.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
    is_default = dot.params["precision"] is lax.DotAlgorithmPreset.DEFAULT
    return product_dtype(dot) == np.float32 and (is_default or not names_algorithm)


def free_axes(dot: Op, side: int) -> list[int]:
    contracted, batched = dot.params["dimension_numbers"]
    rank = len(shape_of(dot.invars[side]))
    return [axis for axis in range(rank) if axis not in (*contracted[side], *batched[side])]


def called_jaxpr(equation: Any) -> Any:
    params = equation.params
    return params.get("jaxpr") or params.get("call") or params["call_jaxpr"]


def inline(
    ops: list[Op],
    jaxpr: Any,
    args: Sequence[Var],
    site: Any = None,
    origin: Op | None = None,
    calls: Container[str] = PLAIN_CALLS,
) -> list[Var]:
    """Appends the jaxpr's operations to `ops`, inlining its `calls`, and returns its results.

    `site`, if given, replaces their source locations.
    """

    def constant(value: Any, aval: Any) -> Var:
        ops.append(Op(CONSTANT, (), [Var(aval)], {"value": value}, source_info=site, origin=origin))
        return ops[-1].outvars[0]

    def read(atom: Any) -> Var:
        return constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

    known = dict(zip(jaxpr.invars, args, strict=True))
    for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        known[var] = constant(value, var.aval)
    for eqn in jaxpr.eqns:
        inputs, place = [read(atom) for atom in eqn.invars], site or eqn.source_info
        if eqn.primitive.name in calls:
            # A cached jaxpr of JAX's own remembers where it was first called, not this call.
            callee = called_jaxpr(eqn)
            results = inline(
                ops, callee, inputs, place if compat.is_jax_own(callee) else site, origin, calls
            )
        else:
            results = [like(each) for each in eqn.outvars]
            params = {name: _with_python_ints(value) for name, value in eqn.params.items()}
            fields = params, eqn.effects, place, eqn.ctx, origin
            ops.append(Op(eqn.primitive, inputs, results, *fields))
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _with_python_ints(param: Any) -> Any:
    """Replaces NumPy's integers in nested tuples by Python's, which is what the passes test for."""
    if type(param) is not tuple:
        return param
    return tuple(int(it) if isinstance(it, np.integer) else _with_python_ints(it) for it in param)


def flattened(
    jaxpr: Any, calls: Container[str] = PLAIN_CALLS
) -> tuple[list[Op], list[Var], list[Var]]:
    """Returns a jaxpr's operations, inputs and results, all on new variables."""
    ops: list[Op] = []
    inputs = [like(each) for each in jaxpr.invars]
    return ops, inputs, inline(ops, jaxpr, inputs, calls=calls)


def apply(
    ops: list[Op], function: Callable[..., Any], *args: Var, origin: Op | None = None
) -> list[Var]:
    """Appends the operations of `function(*args)`, and returns the leaves of its result."""
    jaxpr = jax.make_jaxpr(function)(*(each.aval for each in args))
    return inline(ops, jaxpr, args, origin and origin.source_info, origin)


def needed(ops: Sequence[Op], wanted: Iterable[Var], known: Container[Var] = ()) -> list[Op]:
    """The operations that compute `wanted` from `known`, in order: a backward slice."""
    missing, found = {each for each in wanted if each not in known}, []
    for op in reversed(ops):
        if not missing:
            break
        if not missing.isdisjoint(op.outvars):
            found.append(op)
            for each in op.invars:
                if each not in known:
                    missing.add(each)
    return found[::-1]


class Graph:
    """An index for backward slices, each found in time that grows only with its own size."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._ops = ops
        self._makers = {each: number for number, op in enumerate(ops) for each in op.outvars}

    def needed(self, wanted: Iterable[Var], is_known: Callable[[Var], bool]) -> list[Op]:
        """The operations that compute `wanted` from the known values, in order."""
        pending, found = list(wanted), set()
        while pending:
            number = None if is_known(var := pending.pop()) else self._makers.get(var)
            if number is not None and number not in found:
                found.add(number)
                pending += self._ops[number].invars
        return [self._ops[number] for number in sorted(found)]


def free_variables(ops: Sequence[Op], results: Iterable[Var] = ()) -> list[Var]:
    made = {each for op in ops for each in op.outvars}
    read = [each for op in ops for each in op.invars if each not in made]
    return list(dict.fromkeys([*read, *(each for each in results if each not in made)]))


def evaluate(ops: Sequence[Op], wanted: Sequence[Var], known: Values) -> list[Any]:
    """Computes and returns the values of `wanted`, and adds all that it computes to `known`."""
    for op in needed(ops, wanted, known):
        results = op(*(known[each] for each in op.invars))
        for var, value in zip(op.outvars, results, strict=True):
            known.setdefault(var, value)
    return [known[each] for each in wanted]
