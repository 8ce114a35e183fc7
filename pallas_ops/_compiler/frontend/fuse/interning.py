"""Interns equations' parameters by structure, so that repeated eager calls compile only once.

A library makes a new closure for each call of its scan, and JAX caches on the closure.
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from jax.extend import core

from pallas_ops._compiler.loop_ir.ops import CUSTOM_CALLS
from pallas_ops._compiler.lowering.content import structure
from pallas_ops._runtime.purity import nested


@dataclass(frozen=True)
class _Params:
    structure: Hashable
    functions: Hashable  # where each jaxpr's function is written, which errors quote
    values: dict[str, Any] = field(compare=False)


def interned(params: dict[str, Any], ignores_rules: bool) -> dict[str, Any]:
    """Returns the first parameters seen that have the same structure.

    Custom rules cannot be compared, so parameters with any are interned only if `ignores_rules`.
    """
    jaxprs = list(core.jaxprs_in_params(params))
    names = (eqn.primitive.name for jaxpr in jaxprs for eqn in nested(jaxpr.eqns))
    if not ignores_rules and not CUSTOM_CALLS.isdisjoint(names):
        return params
    functions = tuple(jaxpr.debug_info.func_src_info for jaxpr in jaxprs)
    return _first(_Params(structure(params), functions, params))


@functools.lru_cache(maxsize=256)
def _first(params: _Params) -> dict[str, Any]:
    return params.values
