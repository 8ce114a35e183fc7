"""Reads Equinox's cells. They have our layout, with one bias, and another for a GRU's new gate."""

from typing import Any

import jax.numpy as jnp

from .directions import Direction, refuse_overrides


def read(cell: Any) -> list[Direction]:
    refuse_overrides("the cell", cell, "equinox", "__call__")
    b_hh = None
    if (bias_n := getattr(cell, "bias_n", None)) is not None:
        b_hh = jnp.pad(bias_n, (2 * len(bias_n), 0))
    weights = cell.weight_ih, cell.weight_hh, cell.bias, b_hh
    return [Direction("the cell", *weights, reset_after=True)]
