"""A step's jaxpr as one flat list of operations, each known by how often its results change."""

import enum
import functools
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core, source_info_util

from .._core import compat
from .._recurrence.graph import PLAIN_CALLS, called_jaxpr


@dataclass(frozen=True)
class Traced:
    """A jaxpr without the values that it captured. JAX's cache reuses its list of equations."""

    identity: int
    carries: int
    eqns: Sequence[Any] = field(compare=False)
    constvars: Sequence[Any] = field(compare=False)
    invars: Sequence[Any] = field(compare=False)
    outvars: Sequence[Any] = field(compare=False)
    debug_info: Any = field(default=None, compare=False)

    @classmethod
    def of(cls, jaxpr: Any, carries: int) -> "Traced":
        parts = jaxpr.eqns, jaxpr.constvars, jaxpr.invars, jaxpr.outvars, jaxpr.debug_info
        return cls(id(jaxpr.eqns), carries, *parts)


class Kind(enum.IntEnum):
    FIXED = 0  # the same at every step
    STEPPED = 1  # known for every step before the loop
    LOOPED = 2  # depends on the carry


@dataclass(eq=False)
class Value:
    aval: Any
    kind: Kind
    maker: "Operation | None" = None
    literal: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype


@dataclass(eq=False)
class Operation:
    equation: Any
    inputs: list[Value]
    outputs: list[Value]
    source_info: Any
    kind: Kind = Kind.FIXED  # that of its outputs

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @functools.cached_property
    def place(self) -> str:
        return source_info_util.summarize(self.source_info)

    def describe(self, problem: str) -> str:
        shapes = " and ".join(dict.fromkeys(str(each.shape) for each in self.inputs if each.shape))
        return f"{self.name} at {self.place}{shapes and f', on {shapes},'} {problem}"

    @functools.cached_property
    def names(self) -> set[str]:
        """Of its primitive, and of all that it calls."""
        return {each.primitive.name for each in nested([self.equation])}

    @property
    def has_custom_vjp(self) -> bool:
        return "custom_vjp_call" in self.names


def nested(equations: Iterable[Any]) -> Iterator[Any]:
    for equation in equations:
        yield equation
        for jaxpr in core.jaxprs_in_params(equation.params):
            yield from nested(jaxpr.eqns)


def bind(equation: Any, *args: Any) -> list[Array]:
    primitive = equation.primitive
    results = primitive.bind(*args, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def for_all_steps(operation: Operation, length: int, *args: Any) -> list[Array]:
    function = functools.partial(bind, operation.equation)
    if operation.kind == Kind.FIXED:
        return function(*args)
    axes = [None if each.kind == Kind.FIXED else 0 for each in operation.inputs]
    # `vmap` would give a rule the sum of the steps' cotangents, for a result that it does not map.
    is_mapped = 0 in axes and operation.name == "custom_vjp_call" and len(operation.outputs) == 1
    if operation.has_custom_vjp and not is_mapped:
        pairs = zip(args, axes, strict=True)
        args = tuple(
            lax.broadcast(each, [length]) if axis is None else each for each, axis in pairs
        )
        axes = [0] * len(axes)
    return jax.vmap(function, tuple(axes), axis_size=length)(*args)


class Body:
    """One step.

    A `custom_vjp` acts on each step's cotangent, so it is FIXED only with `hoists_rules`.
    With `opens_conds`, a `cond` on the carry becomes all its branches and a choice of results.
    """

    def __init__(
        self, traced: Traced, hoists_rules: bool = False, opens_conds: bool = False
    ) -> None:
        self.hoists_rules, self.opens_conds = hoists_rules, opens_conds
        self.operations: list[Operation] = []
        ends = zip(traced.invars[: traced.carries], traced.outvars, strict=False)
        kinds = [Kind.FIXED if before is after else Kind.LOOPED for before, after in ends]
        self.consts = [Value(each.aval, Kind.FIXED) for each in traced.constvars]
        self.carries = [
            Value(each.aval, kind) for each, kind in zip(traced.invars, kinds, strict=False)
        ]
        self.xs = [Value(each.aval, Kind.STEPPED) for each in traced.invars[traced.carries :]]
        results = self._inline(traced, self.consts, [*self.carries, *self.xs], None)
        self.next_carries, self.ys = results[: traced.carries], results[traced.carries :]

    def needed(self, wanted: Iterable[Value], known: Container[Value] = ()) -> list[Operation]:
        """The operations between `known` and `wanted`, in order."""
        missing, found = {each for each in wanted if each not in known}, []
        for operation in reversed(self.operations):
            if missing.intersection(operation.outputs):
                found.append(operation)
                missing.update(each for each in operation.inputs if each not in known)
        return found[::-1]

    def recurrent(self) -> list[Operation]:
        """The operations on a path from one step's carry to the next one's."""
        return [each for each in self.needed(self.next_carries) if each.kind == Kind.LOOPED]

    def evaluate(
        self, wanted: Sequence[Value], known: dict[Value, Array], length: int
    ) -> list[Array]:
        """For all steps at once: every value that is not FIXED has a leading time axis."""

        def read(value: Value) -> Any:
            return known[value] if value.literal is None else value.literal

        for operation in self.needed(wanted, known):
            results = for_all_steps(operation, length, *map(read, operation.inputs))
            known.update(zip(operation.outputs, results, strict=True))
        return [jnp.asarray(read(each), each.dtype) for each in wanted]

    def _inline(
        self, jaxpr: Any, consts: list[Value], args: list[Value], source_info: Any
    ) -> list[Value]:
        """`source_info` is that of the call, if the jaxpr is a library's."""
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(atom: Any) -> Value:
            return _literal(atom.val, atom.aval) if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            inputs = [read(atom) for atom in equation.invars]
            place = source_info or equation.source_info
            results = self._add(Operation(equation, inputs, [], place))
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _call(self, jaxpr: Any, args: list[Value], source_info: Any) -> list[Value]:
        pairs = zip(jaxpr.consts, jaxpr.constvars, strict=True)
        return self._inline(
            jaxpr, [_literal(value, var.aval) for value, var in pairs], args, source_info
        )

    def _add(self, operation: Operation) -> list[Value]:
        equation, inputs = operation.equation, operation.inputs
        if operation.name in PLAIN_CALLS:
            # A cached jaxpr of JAX's own remembers where it was first called, not this call.
            jaxpr = called_jaxpr(equation)
            return self._call(
                jaxpr, inputs, operation.source_info if compat.is_jax_own(jaxpr) else None
            )
        is_cast = operation.name == "convert_element_type"
        if is_cast and inputs[0].literal is not None and not inputs[0].shape:
            aval = equation.outvars[0].aval
            return [_literal(np.asarray(inputs[0].literal).astype(aval.dtype), aval)]
        if operation.name == "dot_general" and (parts := self._multiply_in_parts(operation)):
            return parts
        kind = max((each.kind for each in inputs), default=Kind.FIXED)
        if operation.name == "cond" and kind == Kind.LOOPED and self._opens(operation):
            function = functools.partial(_every_branch, operation.params["branches"])
            jaxpr = jax.make_jaxpr(function)(*(each.aval for each in inputs))
            return self._call(jaxpr, inputs, operation.source_info)
        if kind == Kind.FIXED and not self.hoists_rules and operation.has_custom_vjp:
            kind = Kind.STEPPED
        operation.kind = kind
        operation.outputs = [Value(each.aval, kind, operation) for each in equation.outvars]
        self.operations.append(operation)
        return operation.outputs

    def _opens(self, cond: Operation) -> bool:
        """Not a choice by platform, nor a branch that might never end if it runs out of turn."""
        by_platform = cond.params.get("branches_platforms") is not None
        return self.opens_conds and not by_platform and not cond.names & {"while", "pure_callback"}

    def _multiply_in_parts(self, dot: Operation) -> list[Value] | None:
        """Splits `concatenate([x, h]) @ w`, so that the part with `x` can leave the loop."""
        contracted, (batched, _) = dot.params["dimension_numbers"]
        side = int(dot.inputs[1].kind == Kind.LOOPED)
        joined, weights = dot.inputs[side], dot.inputs[1 - side]
        maker = joined.maker
        if batched or maker is None or maker.name != "concatenate" or joined.kind != Kind.LOOPED:
            return None
        axis = maker.params["dimension"]
        if axis not in contracted[side] or all(each.kind == Kind.LOOPED for each in maker.inputs):
            return None

        def in_parts(weights: Array, *parts: Array) -> Array:
            sizes = [each.shape[axis] for each in parts]
            blocks = lax.split(weights, sizes, contracted[1 - side][contracted[side].index(axis)])
            dtype = dot.equation.outvars[0].aval.dtype
            multiply = functools.partial(
                lax.dot_general,
                dimension_numbers=dot.params["dimension_numbers"],
                precision=dot.params["precision"] or lax.Precision.DEFAULT,
                preferred_element_type=jnp.promote_types(dtype, jnp.float32),
            )
            pairs = zip(*(parts, blocks)[:: -1 if side else 1], strict=True)
            return functools.reduce(lax.add, itertools.starmap(multiply, pairs)).astype(dtype)

        if not jnp.issubdtype(joined.dtype, jnp.floating):
            return None
        args = [weights, *maker.inputs]
        return self._call(
            jax.make_jaxpr(in_parts)(*(each.aval for each in args)), args, dot.source_info
        )


def _every_branch(branches: Sequence[Any], index: Array, *args: Array) -> list[Array]:
    def guarded(taken: Array, arg: Array) -> Array:
        """A branch that is not taken may have a NaN for its slope."""
        is_float = jnp.issubdtype(arg.dtype, jnp.inexact)
        return jnp.where(taken, arg, lax.stop_gradient(arg)) if is_float else arg

    results: list[Array] = []
    for i, branch in enumerate(branches):
        taken = index == i
        own = core.jaxpr_as_fun(branch)(*(guarded(taken, each) for each in args))
        results = [lax.select(taken, *pair) for pair in zip(own, results or own, strict=True)]
    return results


def _literal(value: Any, aval: Any) -> Value:
    return Value(aval, Kind.FIXED, literal=value)
