"""Any call, as a function of its arrays alone, which `explain` and `compare` can trace."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_ops._compat import compat_trace
from pallas_ops._runtime.origins import Origin


class ArrayCall:
    """A call whose non-array leaves are static. Modules are copied, so the caller's stay intact."""

    def __init__(self, f: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        self._leaves, self._tree = jax.tree.flatten((f, args, kwargs))
        given = enumerate(it[...] if isinstance(it, jax.Ref) else it for it in self._leaves)
        self.arrays = {i: each for i, each in given if _is_array(each)}

    def function(self, wrap: Callable[[Any], Any]) -> Callable[[dict[int, Any]], dict[str, Any]]:
        """Returns a function that calls `wrap(f)`, and gives its results and updates by name.

        Without the updates, the backward pass of a step that trains a module would be dead code.
        """

        def call(arrays: dict[int, Any]) -> dict[str, Any]:
            leaves = [
                jax.new_ref(arrays[i]) if isinstance(each, jax.Ref) else arrays.get(i, each)
                for i, each in enumerate(self._leaves)
            ]
            f, args, kwargs = jax.tree.unflatten(self._tree, leaves)
            try:
                named = _named("result", wrap(f)(*args, **kwargs))
            except (TypeError, jax.errors.JAXIndexError) as error:
                if isinstance(error, _OF_TRACERS) or "Tracer" in str(error):
                    raise TypeError(_why_values_are_needed(error)) from error
                raise
            before = set(map(id, arrays.values()))
            after = _named("f", f) | _named("args", args) | _named("kwargs", kwargs)
            return named | {name: each for name, each in after.items() if id(each) not in before}

        return call


_OF_TRACERS = jax.errors.JAXTypeError, jax.errors.JAXIndexError


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU" and leaf.dtype != jax.dtypes.float0
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _named(root: str, tree: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree)
    values = ((path, it[...] if isinstance(it, jax.Ref) else it) for path, it in pairs)
    return {root + jax.tree_util.keystr(path): it for path, it in values if _is_array(it)}


def _why_values_are_needed(error: Exception) -> str:
    origin = Origin.of(compat_trace.frames_raising(error))
    remedy = (
        "NumPyro's progress bar does that, so pass progress_bar=False"
        if "numpyro" in origin.libraries
        else "If the value is a size or an option, pass a Python number. Or else turn off the "
        "print or progress bar that reads it, or pass only the function inside that JAX can jit"
    )
    return (
        f"f needs the value of an array at {origin}, but explain and compare trace f as jax.jit "
        f"does, with no values. {remedy}. po.fuse(f) itself can still be called without jit."
    )
