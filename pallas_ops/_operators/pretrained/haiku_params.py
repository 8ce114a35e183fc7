"""Reads the parameters of Haiku's LSTM, GRU and VanillaRNN."""

import re
from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from .directions import Direction, from_kernels, variant
from .entries import SCOPE, Entries, choose, is_named, refuse_strays

ROOTS = ()


def find(entries: Entries, prefix: str) -> set[str]:
    """Returns the cells' scopes. LSTM and VanillaRNN hold only `hk.Linear`s, so go by name."""
    found = {match[1] for match in entries.matches(SCOPE + r"(?:w_h|hidden_to_hidden[./]w)")}
    linear = unnamed(entries)
    found |= {each for each in linear if _is_called("lstm|vanilla_?rnn", each)}
    found |= {each for each in linear if is_named(each, prefix)}
    # A module that contains a cell is not itself a cell, whatever its name.
    return {
        scope
        for scope in found
        if scope not in linear or not any(it != scope and it.startswith(scope) for it in found)
    }


def unnamed(entries: Entries) -> set[str]:
    """Returns the modules that could be an LSTM or a VanillaRNN under another name."""
    return {match[1] for match in entries.matches(r"(.+/)linear[./]w")}


def _is_called(word: str, scope: str) -> bool:
    return bool(re.search(word, scope.removesuffix("/").rpartition("/")[2], re.IGNORECASE))


def read(entries: Entries, prefix: str) -> list[Direction]:
    scope = choose(find(entries, prefix), prefix)
    own, label = entries.under(scope), repr(scope) if scope else "source"
    if "hidden_to_hidden.w" in own:
        raise variant(label, "the kernels of a convolutional LSTM")
    names: tuple[str, ...]
    convert: Callable[..., Direction]
    if "w_h" in own:
        names, convert = ("w_i", "w_h", "b"), _gru
    elif "linear_1.w" in own and not _is_called("lstm", scope):
        names, convert = ("linear.w", "linear.b", "linear_1.w", "linear_1.b"), _vanilla
    else:
        names, convert = ("linear.w", "linear.b"), _lstm
    refuse_strays(entries, (full for name, full in own.items() if name not in names))
    needed = (name for name in names if name in own or name != "linear_1.b")
    arrays = [entries.weight(own.get(name, scope + name)) for name in needed]
    return [convert(label, *arrays)]


def _gru(label: str, w_i: Array, w_h: Array, b: Array) -> Direction:
    found = from_kernels(label, w_i, w_h, b_ih=b, reset_after=False)
    if found.gates != 3:
        raise ValueError(f"w_h of {label} must have a GRU's shape, (H, 3H), got {w_h.shape}")

    def with_z_negated(array: Array) -> Array:
        """Flips z, which weighs Haiku's new state but our old: 1 - sigmoid(a) = sigmoid(-a)."""
        return jnp.concatenate([-array[: len(w_h)], array[len(w_h) :]])

    w_ih, w_hh, b_ih = map(with_z_negated, (found.w_ih, found.w_hh, b))
    return replace(found, w_ih=w_ih, w_hh=w_hh, b_ih=b_ih).with_gates("rzn", "zrn")


def _lstm(label: str, w: Array, b: Array) -> Direction:
    if w.ndim != 2 or w.shape[1] % 4 or not 0 < w.shape[1] // 4 < len(w):
        raise ValueError(
            f"linear/w of {label} must have an LSTM's shape, (inputs + H, 4H), got {w.shape}"
        )
    hidden = w.shape[1] // 4
    # Haiku adds 1 to the forget gate. Keeping that as a separate bias avoids rounding in 16 bits.
    one = jnp.repeat(jnp.array([0, 0, 1, 0], b.dtype), hidden)
    found = from_kernels(label, w[:-hidden], w[-hidden:], b_ih=b, b_hh=one)
    return found.with_gates("ifgo", "igfo")


def _vanilla(label: str, w_i: Array, b_i: Array, w_h: Array, b_h: Array | None = None) -> Direction:
    found = from_kernels(label, w_i, w_h, b_ih=b_i, b_hh=b_h)
    if found.gates != 1:
        raise ValueError(f"linear_1/w of {label} must have shape (H, H), got {w_h.shape}")
    return found
