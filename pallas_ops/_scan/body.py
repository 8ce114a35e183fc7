"""A step's jaxpr as one flat list of operations, each known by how often its results change."""

import enum
import functools
import itertools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core, source_info_util

from .._core import compat
from .._recurrence.graph import PLAIN_CALLS, UnsupportedCellError, called_jaxpr


@dataclass(frozen=True)
class Traced:
    """A jaxpr without the values that it captured. JAX's cache reuses its list of equations."""

    identity: int
    carries: int
    eqns: Sequence[Any] = field(compare=False)
    constvars: Sequence[Any] = field(compare=False)
    invars: Sequence[Any] = field(compare=False)
    outvars: Sequence[Any] = field(compare=False)

    @classmethod
    def of(cls, jaxpr: Any, carries: int) -> "Traced":
        return cls(
            id(jaxpr.eqns), carries, jaxpr.eqns, jaxpr.constvars, jaxpr.invars, jaxpr.outvars
        )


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

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def place(self) -> str:
        return source_info_util.summarize(self.source_info)

    def describe(self, problem: str) -> str:
        return f"{self.name} at {self.place} {problem}"


def bind(equation: Any, *args: Any) -> list[Array]:
    primitive = equation.primitive
    results = primitive.bind(*args, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


class Body:
    def __init__(self, traced: Traced) -> None:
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

    def evaluate(self, wanted: Sequence[Value], known: dict[Value, Array]) -> list[Array]:
        """For all steps at once: every value that is not FIXED has a leading time axis."""

        def read(value: Value) -> Any:
            return known[value] if value.literal is None else value.literal

        for operation in self.needed(wanted, known):
            axes = [None if each.kind == Kind.FIXED else 0 for each in operation.inputs]
            function = functools.partial(bind, operation.equation)
            function = jax.vmap(function, axes) if 0 in axes else function
            known.update(
                zip(operation.outputs, function(*map(read, operation.inputs)), strict=True)
            )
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
        if equation.effects:
            raise UnsupportedCellError(operation.describe("has an effect"))
        is_cast = operation.name == "convert_element_type"
        if is_cast and inputs[0].literal is not None and not inputs[0].shape:
            aval = equation.outvars[0].aval
            return [_literal(np.asarray(inputs[0].literal).astype(aval.dtype), aval)]
        if operation.name == "dot_general" and (parts := self._multiply_in_parts(operation)):
            return parts
        kind = max((each.kind for each in inputs), default=Kind.FIXED)
        operation.outputs = [Value(each.aval, kind, operation) for each in equation.outvars]
        self.operations.append(operation)
        return operation.outputs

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


def _literal(value: Any, aval: Any) -> Value:
    return Value(aval, Kind.FIXED, literal=value)
