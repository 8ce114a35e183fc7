"""A sequential scan."""

from collections.abc import Callable
from typing import Any

from jax import lax


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool | None = None,
) -> tuple[Any, Any]:
    """The definition of `pallas_ops.scan`."""
    return lax.scan(f, init, xs, length, reverse, 1 if unroll is None else unroll)
