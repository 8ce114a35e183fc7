"""Splits a step into what comes before the loop, the engine's loop, and what comes after it."""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from .._core.backends import Choice
from .._recurrence import engine
from .._recurrence.graph import BOOL, UnsupportedCellError
from .._recurrence.loop import Arrays, Loop, Matrix, Signature, Stream
from .arrays import cut, join
from .body import Body, Kind, Traced, Value, bind
from .layout import FEATURES, Layout, MisfitError, first_guesses
from .terms import Cell, Given, Product, Source, in_order, stored_dtype
from .tiling import Tiling

_MOST_GROWTH = 16  # of an array held for every step, over the largest that `lax.scan` would touch
_LEAST_FLAGGED_WIDTH = 32  # a narrower loop is better laid out anew, which flags prevent


@functools.lru_cache(maxsize=64)
def fuse(traced: Traced, length: int) -> "Fusion | str":
    """Or why the step does not fuse, which is as well worth remembering."""
    try:
        return _fuse(traced, length)
    except UnsupportedCellError as error:
        return str(error)


def _fuse(traced: Traced, length: int) -> "Fusion":
    body = Body(traced)
    shapes = [each.shape for each in body.carries if each.kind == Kind.LOOPED]
    if not shapes:
        raise UnsupportedCellError("no carry changes, so jax.vmap would do")
    reasons = []
    for guess in first_guesses(max(shapes, key=math.prod)):
        layout: Layout | None = guess
        while layout:
            try:
                return Fusion(traced, body, Tiling(body, layout), length)
            except MisfitError as error:
                reasons.append(str(error))
                layout = error.finer
    named = [each for each in reasons if " at " in each]
    raise UnsupportedCellError(named[0] if named else f"a carry {reasons[0]}")


class Fusion:
    def __init__(self, traced: Traced, body: Body, tiling: Tiling, length: int) -> None:
        self.traced, self.body, self.tiling, self.layout = traced, body, tiling, tiling.layout
        after = body.needed(body.ys, tiling.tiles)
        read = [*body.ys, *(each for operation in after for each in operation.inputs)]
        self.emitted = [each for each in dict.fromkeys(read) if each in tiling.tiles]
        outputs = [term for each in self.emitted for term in tiling.tiles[each].terms.flat]
        self.outputs = list(dict.fromkeys(outputs))
        carries = [term for terms in tiling.carries.values() for term in terms]
        terms = in_order([*carries, *self.outputs])

        sources = list(dict.fromkeys(each.source for each in terms if isinstance(each, Given)))
        self.constants = [each for each in sources if each.value.kind == Kind.FIXED]
        stepped = [each for each in sources if each.value.kind == Kind.STEPPED]
        self.flags = [each for each in stepped if self._is_flag(each)]
        self.inputs = [each for each in stepped if each not in self.flags]
        self.products = [each for each in terms if isinstance(each, Product)]
        self._check_outside([*body.needed(each.value for each in stepped), *after])

        def tiles(sources: Any) -> list[tuple[Source, int]]:
            return [(each, i) for each in sources for i in range(self._count(each))]

        def dtypes(sources: Any) -> tuple:
            return tuple(stored_dtype(each.value.dtype) for each, _ in tiles(sources))

        arguments = tiles([*tiling.sources.values(), *self.constants, *self.inputs, *self.flags])
        positions = {each: i for i, each in enumerate(arguments)}
        signature = Signature(
            tuple(Matrix(each.dtype, each.results, len(each.args)) for each in self.products),
            dtypes(tiling.sources.values()),
            dtypes(self.constants),
            tuple(
                Stream(stored_dtype(each.value.dtype), self._count(each)) for each in self.inputs
            ),
            len(self.flags),
        )
        cell = Cell(terms, positions, self.products, carries, self.outputs)
        sizes = length, math.prod(self.layout.batch), self.layout.hidden
        self.loop = Loop(cell, signature, *sizes, tiling.precision)
        names = " ".join(each.name for each in body.operations)
        self.digest = hashlib.sha256(f"{names} {tiling.precision.name}".encode()).hexdigest()[:16]

    def _count(self, source: Source) -> int:
        return math.prod(self.layout.counts(source.roles, source.value.shape))

    def _is_flag(self, source: Source) -> bool:
        by_row = FEATURES not in source.roles and self._count(source) == 1
        return by_row and source.value.dtype == BOOL and self.layout.hidden >= _LEAST_FLAGGED_WIDTH

    def _check_outside(self, operations: Sequence[Any]) -> None:
        """These run for all steps at once, under `vmap`."""
        body = self.body
        moving = [each for each in (*body.carries, *body.xs, *body.ys) if each.kind != Kind.FIXED]
        most = _MOST_GROWTH * max(each.aval.size for each in moving)
        for operation in operations:
            if operation.outputs[0].kind == Kind.FIXED:
                continue
            if any(each.aval.size > max(most, 2**16) for each in operation.outputs):
                raise UnsupportedCellError(
                    operation.describe("is too large to hold for every step")
                )
            if any("rbg" in str(each.dtype) for each in operation.inputs):
                raise UnsupportedCellError(
                    operation.describe("would draw other numbers under vmap")
                )

    def run(self, choice: Choice, reverse: bool, consts: list, init: list, xs: list) -> list[Array]:
        body, layout, length = self.body, self.layout, self.loop.length
        known = dict(
            zip([*body.consts, *body.carries, *body.xs], [*consts, *init, *xs], strict=True)
        )

        def tiles(source: Source) -> Array:
            (array,) = body.evaluate([source.value], known)
            array = array.astype(stored_dtype(array.dtype))
            array = cut(layout, source.roles, array, is_constant=source in self.constants)
            if array.shape[-1] == layout.hidden or source in self.flags:
                return array
            return jnp.repeat(array, layout.hidden, -1)

        def matrix(product: Product) -> Array:
            weights = body.evaluate([value for value, _ in product.blocks], known)
            blocks = [
                each.astype(product.dtype)
                .transpose(axes)
                .reshape(-1, len(product.args) * layout.hidden)
                for each, (_, axes) in zip(weights, product.blocks, strict=True)
            ]
            return jnp.concatenate(blocks)

        arrays = Arrays(
            list(map(matrix, self.products)),
            [
                tile
                for each in self.tiling.sources.values()
                for tile in jnp.unstack(tiles(each), axis=1)
            ],
            [tile for each in self.constants for tile in jnp.unstack(tiles(each), axis=1)],
            [lax.collapse(tiles(each), -2) for each in self.inputs],
            [tiles(each)[:, :, 0, 0] != 0 for each in self.flags],
            jnp.bool(reverse),
        )
        carries, outputs = engine.run(choice, self.loop, arrays)

        def assemble(value: Value, pieces: Sequence[Array]) -> Array:
            roles = self.tiling.tiles[value].roles
            return join(layout, roles, value.shape, pieces).astype(value.dtype)

        last, remaining = list(init), iter(carries)
        for i, terms in self.tiling.carries.items():
            last[i] = assemble(body.carries[i], [next(remaining) for _ in terms])
        streams = dict(zip(self.outputs, outputs, strict=True))
        for value in self.emitted:
            known[value] = assemble(
                value, [streams[each] for each in self.tiling.tiles[value].terms.flat]
            )
        ys = zip(body.ys, body.evaluate(body.ys, known), strict=True)
        return last + [
            lax.broadcast(y, [length]) if value.kind == Kind.FIXED else y for value, y in ys
        ]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def run(
    fusion: Fusion,
    reverse: bool,
    unroll: int,
    choice: Choice | None,
    consts: list,
    init: list,
    xs: list,
) -> list[Array]:
    """The leaves of the last carry and of the outputs."""
    if choice:
        return fusion.run(choice, reverse, consts, init, xs)
    traced = fusion.traced

    def step(carry: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
        known = dict(zip([*traced.constvars, *traced.invars], [*consts, *carry, *x], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for equation in traced.eqns:
            known.update(
                zip(equation.outvars, bind(equation, *map(read, equation.invars)), strict=True)
            )
        results = list(map(read, traced.outvars))
        return results[: len(carry)], results[len(carry) :]

    return jax.tree.leaves(lax.scan(step, init, xs, fusion.loop.length, reverse, unroll))
