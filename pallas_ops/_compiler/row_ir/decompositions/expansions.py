"""Finds the decomposition of an equation on whole arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax

from . import bits, control, elementwise, linalg, ordering, qr, reductions, special, tables, windows
from .decomposition import Decomposition, result_type

RULES: dict[str, Decomposition] = {
    **bits.RULES,
    **control.RULES,
    **elementwise.RULES,
    **linalg.RULES,
    **ordering.RULES,
    **qr.RULES,
    **reductions.RULES,
    **special.RULES,
    **tables.RULES,
    **windows.RULES,
}


def expansion(eqn: Any, *, is_core: bool = True) -> Callable[..., Sequence[Array]] | None:
    """A function from the equation's operands to the list of its results, if there is one.

    An equation that is not core, and so is off the path between carries, may be left to XLA.
    """
    rule = RULES.get(eqn.primitive.name)
    if rule is None or not rule.applies(eqn) or rule.why_too_large(eqn):
        return None
    if not is_core and rule.is_better_in_xla(eqn):
        return None

    def expand(*operands: Array) -> Sequence[Array]:
        if len(eqn.outvars) == 1 and 0 in result_type(eqn).shape:
            return [lax.full(result_type(eqn).shape, 0, result_type(eqn).dtype)]
        results = rule.expand(*operands, **eqn.params)
        return list(results) if isinstance(results, Sequence) else [results]

    return expand


def why_too_large(eqn: Any) -> str | None:
    """A phrase to follow an equation's name, if only its size prevents its expansion."""
    rule = RULES.get(eqn.primitive.name)
    return rule.why_too_large(eqn) if rule and rule.applies(eqn) else None
