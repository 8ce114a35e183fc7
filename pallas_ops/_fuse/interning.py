"""Recognises an equation that was seen before, so that an eager call compiles it only once.

A library makes a new closure for each call of its scan, and JAX caches on the closure.
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.extend import core

from .._core import compat_trace
from .._core.purity import nested
from .._loops.ops import CUSTOM_CALLS


@dataclass(frozen=True)
class _Params:
    structure: Hashable
    values: dict[str, Any] = field(compare=False)  # which keeps alive all that is known by its id


def interned(params: dict[str, Any], ignores_rules: bool) -> dict[str, Any]:
    """The first parameters that meant the same. Only running custom rules would tell them apart."""
    jaxprs = core.jaxprs_in_params(params)
    names = (eqn.primitive.name for jaxpr in jaxprs for eqn in nested(jaxpr.eqns))
    if not ignores_rules and not CUSTOM_CALLS.isdisjoint(names):
        return params
    return _first(_Params(_structure(params), params))


@functools.lru_cache(maxsize=256)
def _first(params: _Params) -> dict[str, Any]:
    return params.values


def _structure(value: Any) -> Any:
    if isinstance(value, core.Jaxpr):
        return _of_jaxpr(value)
    if isinstance(value, dict):
        return tuple((name, _structure(each)) for name, each in value.items())
    if isinstance(value, tuple | list):
        return type(value), *map(_structure, value)
    if isinstance(value, float | complex | np.generic | np.ndarray):  # since 0.0 == -0.0
        return type(value), np.shape(value), np.asarray(value).dtype, np.asarray(value).tobytes()
    try:
        return type(value), hash(value), value
    except TypeError:
        return id(value)


@functools.partial(compat_trace.cached_by_jaxpr, trace_context_in_key=False)
def _of_jaxpr(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def atoms(variables: Any) -> Hashable:
        return tuple(
            (var.aval, _structure(var.val))
            if isinstance(var, core.Literal)
            else (var.aval, numbers.setdefault(var, len(numbers)))
            for var in variables
        )

    def own(eqn: Any) -> dict[str, Any]:
        if eqn.primitive.name not in CUSTOM_CALLS:
            return eqn.params
        return {name: eqn.params[name] for name in ("call_jaxpr", "num_consts")}

    inputs = atoms([*jaxpr.constvars, *jaxpr.invars])
    equations = tuple(
        (eqn.primitive, atoms(eqn.invars), atoms(eqn.outvars), _structure(own(eqn)), eqn.ctx)
        for eqn in jaxpr.eqns
    )
    return (
        jaxpr.debug_info.func_src_info,
        _structure(jaxpr.consts),
        inputs,
        equations,
        atoms(jaxpr.outvars),
    )
