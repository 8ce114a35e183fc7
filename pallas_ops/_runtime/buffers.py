"""Keeps a kernel's arrays at aligned addresses."""

from collections.abc import Callable, Container
from typing import Any

import jax
from jax import Array, lax


def aligned(launch: Callable[..., Any], *args: Any, in_place: Container[int] = ()) -> Any:
    """Calls `launch(*args)`, with a buffer of its own for each array and result.

    XLA would otherwise pass a slice in place if its size is a multiple of 256 bytes, wherever it
    starts. It still may for the arguments numbered in `in_place`, which are known to be aligned.
    """
    return _apart(launch(*(it if i in in_place else _apart(it) for i, it in enumerate(args))))


def _apart(tree: Any) -> Any:
    # XLA sees through a barrier around a tuple.
    return jax.tree.map(lambda x: lax.optimization_barrier(x) if isinstance(x, Array) else x, tree)
