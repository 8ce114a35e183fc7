"""A fused step as a graph of terms, each one tile, and the engine's cell that evaluates them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._recurrence.graph import BOOL, INT32
from .._recurrence.loop import Multiply, Values
from .body import Value
from .elementwise import Function
from .layout import Role


@dataclass(eq=False)
class Term:
    args: Sequence["Term"] = field(default=(), kw_only=True)


class Source(NamedTuple):
    """An array that enters the loop, and how it is cut into tiles."""

    value: Value
    roles: tuple[Role, ...]


@dataclass(eq=False)
class Given(Term):
    source: Source
    tile: int


@dataclass(eq=False)
class Literal(Term):
    value: np.ndarray


@dataclass(eq=False)
class Call(Term):
    function: Function


@dataclass(eq=False)
class Product(Term):
    """All that multiply the same operands. A block is weights and an order of their axes."""

    dtype: np.dtype
    blocks: list[tuple[Value, list[int]]] = field(default_factory=list)
    results: int = 0


@dataclass(eq=False)
class Result(Term):
    """One of a Call's or a Product's."""

    index: int


def in_order(roots: Iterable[Term]) -> list[Term]:
    """The roots and all that they depend on, each after its arguments."""
    done: dict[Term, None] = {}
    pending = list(roots)[::-1]
    while pending:
        if missing := [each for each in pending[-1].args if each not in done]:
            pending += missing[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """The engine keeps booleans only as flags."""
    return INT32 if dtype == BOOL else dtype


@dataclass(eq=False)
class Cell:
    terms: list[Term]
    positions: dict[tuple[Source, int], int]  # of each tile among the cell's arguments
    products: list[Product]
    carries: list[Term]
    outputs: list[Term]

    def __call__(self, values: Values[Array], multiply: Multiply) -> tuple[list[Array], ...]:
        arguments = [each for kind in values for each in kind]
        known: dict[Term, Any] = {}
        for term in self.terms:
            args = [known[each] for each in term.args]
            match term:
                case Given(source=source, tile=tile):
                    known[term] = arguments[self.positions[source, tile]].astype(source.value.dtype)
                case Literal(value=value):
                    known[term] = jnp.full_like(arguments[0], value, value.dtype)
                case Call(function=function):
                    known[term] = function(*args)
                case Product():
                    known[term] = multiply(self.products.index(term), args)
                case Result(index=index):
                    known[term] = args[0][index]
        return tuple(
            [known[each].astype(stored_dtype(known[each].dtype)) for each in part]
            for part in (self.carries, self.outputs)
        )
