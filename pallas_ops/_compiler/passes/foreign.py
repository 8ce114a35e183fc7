"""Expands a primitive that kernels do not know, where its lowering is itself plain JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from pallas_ops._compat import compat
from pallas_ops._runtime import purity

# JAX lowers these primitives as `while_loop`s. Its others have rules here, or better ones in XLA.
ITERATIVE = frozenset(
    {
        "random_gamma",
        "random_gamma_grad",
        "random_poisson",
        "igamma",
        "igammac",
        "igamma_grad_a",
        "regularized_incomplete_beta",
    }
)


def expansion(equation: Any, is_core: bool = True) -> Callable[..., Any] | None:
    """The JAX function that the equation lowers to, or None. It keeps values, not derivatives."""
    if (equation.primitive.name in ITERATIVE and not is_core) or not traced(equation):
        return None
    function = compat.lowered_function(equation.primitive)
    return functools.partial(function, **equation.params) if function else None


def traced(equation: Any) -> Any:
    """The expansion as a jaxpr, or None if it has none that is pure."""
    name = equation.primitive.name
    if equation.effects or (purity.is_known(name) and name not in ITERATIVE):
        return None
    if not (function := compat.lowered_function(equation.primitive)):
        return None
    types = tuple(each.aval for each in equation.invars)
    try:
        jaxpr = _traced(function, types, tuple(equation.params.items()))
    except Exception:  # This is another library's code. JAX will raise the error when lowering.
        return None
    return None if jaxpr.effects else jaxpr


@functools.lru_cache(maxsize=256)
def _traced(function: Any, types: tuple[Any, ...], params: tuple[tuple[str, Any], ...]) -> Any:
    with compat.with_dtypes_of(getattr(each, "dtype", None) for each in types):
        return jax.make_jaxpr(functools.partial(function, **dict(params)))(*types)


def hides_loops(equation: Any) -> bool:
    """Whether the equation lowers to a loop, as a sampler or an iterative solve does."""
    inside = purity.nested(jaxpr.eqns) if (jaxpr := traced(equation)) else ()
    return any(each.primitive.name in ("scan", "while") or hides_loops(each) for each in inside)
