"""Keeps a kernel's arrays at aligned addresses."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax


def aligned(launch: Callable[..., Any], *args: Any) -> Any:
    """`launch(*args)`, on arrays and into results that each have a buffer of their own.

    XLA would pass a slice in place if its size is a multiple of 256 bytes, wherever it starts.
    """
    return _apart(launch(*_apart(args)))


def _apart(tree: Any) -> Any:
    # XLA sees through a barrier around a tuple.
    return jax.tree.map(lambda x: lax.optimization_barrier(x) if isinstance(x, Array) else x, tree)
