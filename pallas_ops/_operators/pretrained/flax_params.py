"""Reads Flax's cells from linen's parameters or NNX's state."""

import re
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from pallas_ops.reference import _checks as checks

from .directions import Direction, check_stack, from_kernels, variant
from .entries import SCOPE, Entries, choose_directions, refuse_strays

ROOTS = ("params.",)
# For each cell: its dense layers on the input, those on the state, and those that need a bias.
_CELLS = [
    ("ii if ig io", "hi hf hg ho", "hi hf hg ho"),
    ("ir iz in", "hr hz hn", "ir iz in hn"),
    ("i", "h", "i"),
    ("dense_i", "dense_h", ""),
]
_VARIANTS = {"if in hf hn": "the gates of an MGUCell", "ih hh": "the kernels of a ConvLSTMCell"}
_KERNEL = SCOPE + r"((?:dense_)?[ih][ifgorznh]?)_?[./]kernel(?:[./]value)?"


def find(entries: Entries, prefix: str) -> set[str]:
    """Returns the scopes that have a dense layer on the input and one on the state."""
    sides: dict[str, set[str]] = {}
    for match in entries.matches(_KERNEL):
        sides.setdefault(match[1], set()).add(match[2].removeprefix("dense_")[0])
    return {scope for scope, found in sides.items() if len(found) == 2}


def read(entries: Entries, prefix: str) -> list[Direction]:
    scopes = choose_directions(find(entries, prefix), prefix, ROOTS)
    return check_stack([_read_cell(entries, scope) for scope in scopes], len(scopes))


def _read_cell(entries: Entries, scope: str) -> Direction:
    # NNX spells `if` as `if_`, keeps a key for the first carry, and ends saved names in `value`.
    own = {
        re.sub(r"^if_\.", "if.", name.removesuffix(".value")): full
        for name, full in entries.under(scope).items()
        if not name.startswith("rngs")
    }
    label, dense = repr(scope) if scope else "source", {name.split(".")[0] for name in own}
    for names, feature in _VARIANTS.items():
        if dense == set(names.split()):
            raise variant(label, feature)
    cells = ([names.split() for names in cell] for cell in _CELLS)
    inputs, hidden, biased = max(cells, key=lambda cell: len(dense & {*cell[0], *cell[1]}))
    known = {f"{name}.{part}" for name in inputs + hidden for part in ("kernel", "bias")}
    refuse_strays(entries, (full for name, full in own.items() if name not in known))

    def layer(name: str) -> tuple[Array, Array | None]:
        kernel, bias = f"{name}.kernel", f"{name}.bias"
        needed = [kernel, bias] if name in biased or bias in own else [kernel]
        first, *rest = (entries.weight(own.get(each, scope + each)) for each in needed)
        return first, next(iter(rest), None)

    return direction(label, *({name: layer(name) for name in side} for side in (inputs, hidden)))


def direction(label: str, *sides: dict[str, tuple[Array, Array | None]]) -> Direction:
    """Builds a direction from the named (kernel, bias) pairs on the input, then on the state."""
    (w_ih, b_ih), (w_hh, b_hh) = (_joined(label, side) for side in sides)
    return from_kernels(label, w_ih, w_hh, b_ih=b_ih, b_hh=b_hh, reset_after=True)


def _joined(label: str, layers: dict[str, tuple[Array, Array | None]]) -> Sequence[Array]:
    kernels, biases = [kernel for kernel, _ in layers.values()], []
    for name, (kernel, bias) in layers.items():
        if kernel.ndim != 2:
            raise ValueError(f"{name}.kernel of {label} must be a matrix, got shape {kernel.shape}")
        checks.check_shape(f"{name}.kernel of {label}", kernel, kernels[0].shape, "of the others")
        biases.append(jnp.zeros_like(kernel[0]) if bias is None else bias)
        checks.check_shape(f"{name}.bias of {label}", biases[-1], kernel.shape[1:], "(features,)")
    return jnp.concatenate(kernels, 1), jnp.concatenate(biases)
