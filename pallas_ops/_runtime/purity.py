"""Effect analysis: decides whether an operation is safe to speculate, batch or repeat.

Every transformation that does so asks here. An operation is unsafe unless it is known to be safe.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from pallas_ops._compat import compat

# `rng_uniform` has hidden state, and `rng_bit_generator` draws other bits under `vmap`.
_DRAWS_BY_CALL = frozenset({"rng_uniform", "rng_bit_generator"})
_PUBLIC = frozenset(
    each.name
    for module in (primitives, lax, lax.linalg)
    for each in vars(module).values()
    if isinstance(each, core.Primitive)
)
# JAX's primitives that it does not export, and this package's own.
_PRIVATE = (
    *("bcoo_", "bcsr_", "call_hi_primitive", "composite", "custom_jvp_call", "empty", "geq"),
    *("layout_constraint", "linear_call", "philox", "platform_index", "psum_invariant", "pvary"),
    *("ragged_dot", "random_", "raw_bits", "reshard", "threefry", "pallas_ops", "constant"),
)
_OWN = frozenset({"trap", "vote"})


def nested(equations: Iterable[Any]) -> Iterator[Any]:
    """Yields each equation, and those of every jaxpr that it holds."""
    for equation in equations:
        yield equation
        for jaxpr in core.jaxprs_in_params(equation.params):
            yield from nested(jaxpr.eqns)


def why_impure(equation: Any) -> str | None:
    """Says why an equation must run in JAX's own loop, as a phrase to follow its name, if so."""
    if compat.has_side_effects(equation):
        return "has an effect"
    has_rbg_key = any(_is_rbg_key(getattr(var.aval, "dtype", "")) for var in equation.invars)
    if equation.primitive.name in _DRAWS_BY_CALL or has_rbg_key:
        return "would draw other numbers outside XLA's loop"
    return None


@functools.cache
def _is_rbg_key(dtype: Any) -> bool:
    return "rbg" in str(dtype)  # NumPy takes microseconds to name a dtype.


def is_harmless(equation: Any) -> bool:
    """Whether an equation always terminates, has no effect, and means the same under `vmap`.

    A `while` may never end. A callback, or a primitive of another library, may do anything.
    """
    names = (each.primitive.name for each in nested([equation]))
    is_plain = all(name != "while" and is_known(name) for name in names)
    return is_plain and not any(map(why_impure, nested([equation])))


def is_known(name: str) -> bool:
    """Whether a primitive is JAX's or this package's, and is no callback."""
    return name in _PUBLIC or name in _OWN or name.startswith(_PRIVATE)
