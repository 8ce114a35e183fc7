"""Inverts the operations that sample a field, so that each point can write its own samples.

An element's *slot* is its place in the flattened sample, or -1 if it has none.
"""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.ops import Op, apply, aval_of, like, shape_of

from .spelling import numbered, padded


def is_listed(sampler: Op) -> bool:
    """Whether a sampling operation's slots have no simple formula, so that XLA must list them."""
    return sampler.name != "slice" or max(sampler.params["strides"] or [1]) > 1


def slots_of(ops: list[Op], y: Var, sampler: Op | None, source: Var) -> Var:
    """The slots of a y's source. They are a new const, or else `ops` now compute them."""
    if sampler and is_listed(sampler):
        return like(source, dtype=np.dtype("int32"), weak_type=False)
    shape = shape_of(y)
    starts = sampler.params["start_indices"] if sampler else [0] * len(shape)
    ends = np.subtract(shape_of(source), np.add(starts, shape)).tolist()

    def formula() -> Array:
        axes = range(len(shape))
        terms = (
            lax.broadcasted_iota(np.int32, shape, it) * math.prod(shape[it + 1 :]) for it in axes
        )
        config = [(*widths, 0) for widths in zip(starts, ends, strict=True)]
        return padded(config, sum(terms, jnp.int32(0)), jnp.int32(-1))

    return apply(ops, formula)[0]


class Listed:
    def __init__(self, sampler: Op, *indices: Array) -> None:
        """Finds the slots, by sampling the numbers of the field's own elements."""
        field, self._fill = aval_of(sampler.invars[0]), sampler.params.get("fill_value")
        params = sampler.params | ({} if self._fill is None else {"fill_value": -1})
        (self._sources,) = replace(sampler, params=params)(numbered(field.shape), *indices)
        slots = jnp.full(field.size, -1, np.int32).at[self._sources]
        numbers = numbered(self._sources.shape)
        self.slots = slots.max(numbers, mode="drop", wrap_negative_indices=False).reshape(
            field.shape
        )

    def finished(self, stacked: Array) -> Array:
        """Completes all steps' samples. Of those that read one element, only one is written."""
        written = self.slots.ravel().at[self._sources].get(mode="clip")
        found = stacked.at[:, written].get(mode="clip")
        if self._fill is None:
            return found
        return jnp.where(self._sources < 0, jnp.array(self._fill, stacked.dtype), found)
