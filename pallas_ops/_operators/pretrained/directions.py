"""Defines what every reader returns: one direction of a layer, in PyTorch's layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_ops.reference import _checks as checks

KINDS = {1: "RNN", 3: "GRU", 4: "LSTM"}  # by the number of gates


@dataclass(frozen=True)
class Direction:
    name: str  # in the source's terms, for errors
    w_ih: Array
    w_hh: Array
    b_ih: Array | None = None
    b_hh: Array | None = None
    w_hr: Array | None = None
    reset_after: bool | None = None  # a GRU's variant, if the source shows it

    @property
    def gates(self) -> int:
        return len(self.w_hh) // (self.w_hh if self.w_hr is None else self.w_hr).shape[1]

    def with_gates(self, ours: str, theirs: str) -> "Direction":
        """Reorders the gates from `theirs` to `ours`, which have one letter for each gate."""

        def reordered(array: Array) -> Array:
            gates = dict(zip(theirs, jnp.split(array, len(theirs)), strict=True))
            return jnp.concatenate([gates[letter] for letter in ours])

        arrays = {name: getattr(self, name) for name in ("w_ih", "w_hh", "b_ih", "b_hh")}
        changes: dict[str, Any] = {k: reordered(v) for k, v in arrays.items() if v is not None}
        return replace(self, **changes)


def from_kernels(name: str, inputs: Array, hidden: Array, **others: Any) -> Direction:
    """Builds a direction from matrices that multiply on the right, as in Keras, Flax and Haiku."""
    for kernel in inputs, hidden:
        if kernel.ndim > 3:
            raise variant(name, f"a convolution's kernel of shape {kernel.shape}")
    if hidden.ndim != 2 or not hidden.size or hidden.shape[1] / len(hidden) not in KINDS:
        raise ValueError(
            f"the recurrent kernel of {name} must have shape (H, H), (H, 3H) or (H, 4H), "
            f"got {hidden.shape}"
        )
    size = hidden.shape[1]
    expected = (inputs.shape[0] if inputs.ndim else 1, size)
    checks.check_shape(f"the input kernel of {name}", inputs, expected, "(inputs, gates * H)")
    for bias in others.get("b_ih"), others.get("b_hh"):
        if bias is not None:
            checks.check_shape(f"the bias of {name}", bias, (size,), "(gates * H,)")
    return Direction(name, inputs.T, hidden.T, **others)


def variant(name: str, feature: str) -> ValueError:
    return ValueError(
        f"{name} has {feature}, which the layers do not compute: run it with po.scan or po.fuse"
    )


def refuse_overrides(name: str, layer: Any, library: str, *methods: str) -> None:
    """Raises if a class outside `library` overrides one of the methods that compute the layer."""
    for method in methods:
        owner = next((each for each in type(layer).__mro__ if method in vars(each)), None)
        if owner and owner.__module__.partition(".")[0] != library:
            raise variant(name, f"its own {owner.__name__}.{method}")


def check_stack(directions: list[Direction], *allowed_sides: int) -> list[Direction]:
    """Returns the directions, or raises if one call cannot run them as a stack.

    `allowed_sides` lists how many directions a layer may have.
    """
    first = directions[0]
    for each in directions:
        if each.w_hh.shape != first.w_hh.shape or each.gates != first.gates:
            raise ValueError(
                f"{_summary(first)} and {_summary(each)} must be of one kind and size to share "
                "a call: read and run each by itself"
            )
    actual = [each.w_ih.shape[1] for each in directions]
    options = [
        actual[:1] * sides + [sides * first.w_hh.shape[1]] * (len(actual) // sides - 1) * sides
        for sides in allowed_sides
    ]
    if actual not in options:
        raise ValueError(
            f"{', '.join(each.name for each in directions)} must take "
            f"{' or '.join(map(str, options))} inputs to share a call, got {actual}"
        )
    return directions


def _summary(direction: Direction) -> str:
    gates = direction.gates
    return f"{direction.name} ({KINDS[gates]}, H={len(direction.w_hh) // gates})"


def flat_params(directions: Sequence[Direction], reset_after: bool) -> list[Array]:
    """Returns the flat `params` list. If any bias is present, the missing ones become zeros."""
    has_biases = any(each.b_ih is not None or each.b_hh is not None for each in directions)
    params: list[Array] = []
    for each in directions:
        if each.gates == 3 and each.reset_after not in (None, reset_after):
            raise ValueError(
                f"{each.name} is a GRU that resets {'after' if each.reset_after else 'before'} its "
                f"product: pass reset_after={each.reset_after} here and to po.gru"
            )
        params += each.w_ih, each.w_hh
        if has_biases:
            zeros = jnp.zeros_like(each.w_hh[:, 0])
            params += (zeros if bias is None else bias for bias in (each.b_ih, each.b_hh))
        if each.w_hr is not None:
            params.append(each.w_hr)
    return params
