"""Structural equality for jaxprs and loops: a hashable value that equal traces share."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from pallas_ops._compat import compat, compat_trace
from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import CUSTOM_CALLS
from pallas_ops._runtime.purity import nested


class Equation(NamedTuple):
    primitive: Any
    inputs: Sequence[tuple[Any, Hashable]]  # each with its type, and its number or its value
    outputs: Sequence[tuple[Any, Hashable]]
    params: Sequence[tuple[str, Hashable]]
    ctx: Any


class BindingSite(NamedTuple):
    """Where an operation was bound. Passes recognise libraries by this, and messages quote it."""

    names: str
    lines: Sequence[tuple[str, int]]
    calls_jax: Sequence[bool]  # whether each jaxpr that it holds is JAX's own


class Itself:
    """Wraps an unhashable object, so that it is hashed and compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Itself) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@dataclass(frozen=True)
class Content:
    """Two loops have equal contents if they have the same operations, from the same lines."""

    structure: Hashable
    sites: Sequence[BindingSite]


@functools.partial(compat_trace.cached_by_jaxpr, trace_context_in_key=False)
def content_of(loop: Loop) -> Content:
    variables = "ops", "carries", "xs", "ys", "sums"
    rest = {it.name: getattr(loop, it.name) for it in fields(loop) if it.name not in variables}
    counts = tuple(map(len, (*loop.parts, loop.ys, loop.sums)))
    program = _of_program(loop.inputs, loop.ops, loop.outputs)
    return Content((program, counts, structure(rest)), tuple(map(_site, nested(loop.ops))))


def structure(value: Any) -> Any:
    """Converts a parameter to hashable nested tuples, leaving out custom derivative rules."""
    if isinstance(value, core.Jaxpr):
        return _of_jaxpr(value)
    if isinstance(value, dict):
        return dict, *((name, structure(each)) for name, each in value.items())
    if isinstance(value, tuple | list):
        return type(value), *map(structure, value)
    if isinstance(value, float | complex | np.generic | np.ndarray):  # by bits, as 0.0 == -0.0
        return type(value), np.shape(value), np.asarray(value).dtype, np.asarray(value).tobytes()
    try:
        hash(value)
    except TypeError:
        return Itself(value)
    return type(value), value


def parameters(eqn: Any) -> Sequence[tuple[str, Hashable]]:
    """Returns the structure of each of an equation's parameters, but not its derivative rules."""
    is_custom = eqn.primitive.name in CUSTOM_CALLS
    names = ("call_jaxpr", "num_consts") if is_custom else sorted(eqn.params)
    return tuple((name, structure(eqn.params[name])) for name in names)


@functools.partial(compat_trace.cached_by_jaxpr, trace_context_in_key=False)
def _of_jaxpr(jaxpr: Any) -> Hashable:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    return structure(list(jaxpr.consts)), _of_program(inputs, jaxpr.eqns, jaxpr.outvars)


def _of_program(inputs: Iterable[Any], equations: Iterable[Any], results: Iterable[Any]) -> Any:
    numbers: dict[Any, int] = {}

    def atoms(variables: Any) -> Sequence[tuple[Any, Hashable]]:
        return tuple(
            (var.aval, structure(var.val))
            if isinstance(var, core.Literal)
            else (var.aval, numbers.setdefault(var, len(numbers)))
            for var in variables
        )

    def of(eqn: Any) -> Equation:
        return Equation(
            eqn.primitive, atoms(eqn.invars), atoms(eqn.outvars), parameters(eqn), eqn.ctx
        )

    return atoms(inputs), tuple(map(of, equations)), atoms(results)


def _site(eqn: Any) -> BindingSite:
    names = str(eqn.source_info.name_stack) if eqn.source_info else ""
    calls_jax = tuple(map(compat.is_jax_own, core.jaxprs_in_params(eqn.params)))
    return BindingSite(names, compat_trace.lines_calling(eqn.source_info), calls_jax)
