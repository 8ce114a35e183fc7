"""Traces `leaky_rnn`'s activation, so that calls share a compilation only if it is unchanged."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core

_CUSTOM_CALLS = "custom_jvp_call", "custom_vjp_call"


@dataclass(frozen=True)
class Activation:
    """A traced activation, which takes its captured arrays explicitly and compares by structure."""

    structure: Hashable
    function: Callable[[Sequence[Array], Array], Array] = field(compare=False)
    source: Any = field(compare=False)  # keeps alive the objects whose ids are in `structure`
    is_reusable: bool = True

    def __call__(self, captured: Sequence[Array], x: Array) -> Array:
        return self.function(captured, x)


def trace_activation(
    activation: Callable[[Array], Array], x: Array, others: Sequence[Array]
) -> tuple[Activation, list[Array]]:
    """Returns the traced activation and its captures. `others` are the loop's other operands."""
    # A fresh lambda keeps JAX from reusing an earlier trace.
    jaxpr = jax.make_jaxpr(lambda x: activation(x))(x)
    if jaxpr.effects:
        return Activation(object(), lambda _, x: activation(x), None, is_reusable=False), []
    captured = list(jaxpr.consts)
    opened = jax.make_jaxpr(lambda captured, x: jax.core.eval_jaxpr(jaxpr, captured, x))(
        captured, x
    )

    def function(captured: Sequence[Array], x: Array) -> Array:
        return core.jaxpr_as_fun(opened)(*captured, x)[0]

    structure: list[Hashable] = [id(activation), _structure(opened)]
    is_traced = any(isinstance(each, jax.core.Tracer) for each in (x, *others, *captured))
    if not _has_rule(opened):
        return Activation(tuple(structure), function, activation), captured
    # A custom derivative may capture state too, which JAX reads once, at the first derivative.
    rule = _derivative(activation, x) if is_traced else None
    if is_traced and rule is None:
        return Activation(object(), function, None, is_reusable=False), captured
    structure.append(rule and _structure(rule))
    return Activation(tuple(structure), function, (activation, rule)), captured


def _derivative(activation: Callable[[Array], Array], x: Array) -> Any:
    """Returns the VJP's jaxpr, or None on failure or inside `jit`, which has its own cache."""
    if isinstance(jax.lax.iota("int32", 1), jax.core.Tracer):
        return None

    def pulled(x: Array) -> Any:
        y, pull = jax.vjp(lambda x: activation(x), x)
        return pull(y)

    try:
        jaxpr = jax.make_jaxpr(pulled)(x)
    except Exception:  # it is raised again if the derivative is ever taken
        return None
    return None if any(isinstance(each, jax.core.Tracer) for each in jaxpr.consts) else jaxpr


def _has_rule(jaxpr: Any) -> bool:
    return any(
        each.primitive.name in _CUSTOM_CALLS
        or any(map(_has_rule, core.jaxprs_in_params(each.params)))
        for each in jaxpr.eqns
    )


def _structure(jaxpr: Any) -> Hashable:
    """Returns a key that is equal only for jaxprs that compute the same values."""
    numbers: dict[Any, int] = {}

    def atoms(items: Sequence[Any]) -> tuple[Hashable, ...]:
        return tuple(
            (
                each.aval,
                _value(each.val)
                if isinstance(each, core.Literal)
                else numbers.setdefault(each, len(numbers)),
            )
            for each in items
        )

    def parameters(equation: Any) -> Hashable:
        if equation.primitive.name in _CUSTOM_CALLS:  # whose rules are new objects each time
            return _structure(equation.params["call_jaxpr"])
        return tuple((name, _parameter(each)) for name, each in equation.params.items())

    inputs = atoms([*jaxpr.constvars, *jaxpr.invars])
    equations = tuple(
        (each.primitive, parameters(each), atoms(each.invars), atoms(each.outvars))
        for each in jaxpr.eqns
    )
    return tuple(map(_value, jaxpr.consts)), inputs, equations, atoms(jaxpr.outvars)


def _parameter(value: Any) -> Hashable:
    if isinstance(value, core.Jaxpr):
        return _structure(value)
    if isinstance(value, tuple | list):
        return tuple(map(_parameter, value))
    return value if isinstance(value, Hashable) else id(value)


def _value(value: Any) -> Hashable:
    """Returns a key for a constant: a JAX array's id, or the bytes of a mutable NumPy array."""
    return id(value) if isinstance(value, jax.Array) else np.asarray(value).tobytes()
