"""Splits a step into what comes before the loop, the engine's loop, and what comes after it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from .._core import transforms
from .._core.backends import Choice
from .._recurrence import engine, limits
from .._recurrence.graph import BOOL, CUSTOM_CALLS, UnsupportedCellError
from .._recurrence.loop import Arrays, Loop, Matrix, Signature, Stream
from . import footprint, outside
from .arrays import cut, join
from .body import Body, Kind, Traced, Value, bind
from .digest import precision_of
from .layout import FEATURES, Layout, MisfitError, first_guesses
from .terms import Cell, Given, Product, Source, in_order, stored_dtype
from .tiling import Tiling, has_rule, why_no_tile

_LEAST_FLAGGED_WIDTH = 32  # a narrower loop is better laid out anew, which flags prevent


@functools.lru_cache(maxsize=64)
def fuse(traced: Traced, length: int) -> "Fusion | str":
    """Or why the step does not fuse, which is as well worth remembering."""
    try:
        body = Body(traced)
        outside.check_pure(body)
        opens_conds = any(each.name == "cond" for each in body.recurrent())
        body = Body(traced, opens_conds=True) if opens_conds else body
        fusion = _fit(traced, body, length)
        if isinstance(fusion, str) and any(map(outside.is_rule_on_fixed, body.operations)):
            # Weights must stay the same. The rule is checked if a derivative is asked for.
            body = Body(traced, hoists_rules=True, opens_conds=opens_conds)
            fusion = _fit(traced, body, length)
        return fusion
    except UnsupportedCellError as error:
        return str(error)
    except Exception as error:  # the step is valid, and `lax.scan` can still run it
        return f"the step cannot be cut into tiles: {type(error).__name__}: {error}"


def _largest_carry(body: Body) -> tuple[int, ...]:
    return max((each.shape for each in body.carries if each.kind == Kind.LOOPED), key=math.prod)


def _fit(traced: Traced, body: Body, length: int) -> "Fusion | str":
    if all(each.kind == Kind.FIXED for each in body.carries):
        return "no carry changes, so jax.vmap would do"
    if reason := _why_no_layout(body):
        return reason
    reasons = []
    for guess in first_guesses(_largest_carry(body)):
        layout: Layout | None = guess
        misfits = []
        while layout:
            try:
                return Fusion(traced, body, Tiling(body, layout), length)
            except MisfitError as error:
                misfits.append(str(error))
                layout = error.finer
        # The first made the tiles narrower, and the last is what then did not fit.
        reasons.append(", and then ".join(dict.fromkeys([misfits[0], misfits[-1]])))
    return reasons[0]


def _why_no_layout(body: Body) -> str | None:
    """What can be told before any is tried, which takes far longer."""
    for carry in body.carries:
        if carry.kind == Kind.LOOPED and (problem := why_no_tile(carry)):
            return f"a carry {problem}"
    for operation in body.recurrent():
        problems = map(why_no_tile, operation.outputs) if has_rule(operation) else ["has no kernel"]
        if problem := next(filter(None, problems), None):
            return operation.describe(problem)
    return None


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
        before = body.needed(each.value for each in stepped)
        outside.check_mappable([*before, *after], length)
        self.layout = self.layout._replace(leading=_sharded_axis(sources))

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
        weights = dict.fromkeys(
            str(value.shape) for each in self.products for value, _ in each.blocks
        )
        shapes = f"a carry of {_largest_carry(body)}"
        shapes += f" with weights of {' and '.join(weights)}" * bool(weights)
        self.loop = Loop(cell, signature, *sizes, precision_of(body), shapes=shapes)
        streams = [(each.value, self._count(each)) for each in self.inputs]
        streams += [(each, tiling.tiles[each].terms.size) for each in self.emitted]
        # Beyond `xs` and `ys`, in a forward pass that saves nothing.
        self.bytes_per_step = footprint.bytes_per_step(body, self.loop, streams, [*before, *after])
        self.has_rules = any(each.names & CUSTOM_CALLS for each in body.operations)

    def why_no_backward(self, backend: str) -> str | None:
        return outside.why_not_hoisted(self.body) or limits.why_no_backward(backend, self.loop)

    def _count(self, source: Source) -> int:
        return math.prod(self.layout.counts(source.roles, source.value.shape))

    def _is_flag(self, source: Source) -> bool:
        by_row = FEATURES not in source.roles and self._count(source) == 1
        return by_row and source.value.dtype == BOOL and self.layout.hidden >= _LEAST_FLAGGED_WIDTH

    def run(self, choice: Choice, reverse: bool, consts: list, init: list, xs: list) -> list[Array]:
        body, layout, length = self.body, self.layout, self.loop.length
        known = dict(
            zip([*body.consts, *body.carries, *body.xs], [*consts, *init, *xs], strict=True)
        )

        def tiles(source: Source) -> Array:
            (array,) = body.evaluate([source.value], known, length)
            array = array.astype(stored_dtype(array.dtype))
            array = cut(layout, source.roles, array, is_constant=source in self.constants)
            if array.shape[-1] == layout.hidden or source in self.flags:
                return array
            return jnp.repeat(array, layout.hidden, -1)

        def matrix(product: Product) -> Array:
            weights = body.evaluate([value for value, _ in product.blocks], known, length)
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
        ys = zip(body.ys, body.evaluate(body.ys, known, length), strict=True)
        return last + [
            lax.broadcast(y, [length]) if value.kind == Kind.FIXED else y for value, y in ys
        ]


def _sharded_axis(sources: Sequence[Source]) -> int:
    """Which of the batch's axes is split over an Explicit mesh. 0 if none is."""
    split = {
        role
        for each in sources
        for role, axes in zip(each.roles, each.value.aval.sharding.spec, strict=False)
        if axes is not None and role is not None and role >= 0
    }
    if len(split) > 1:
        raise UnsupportedCellError("the batch is sharded along more than one of its axes")
    return min(split, default=0)


def run(
    fusion: Fusion,
    reverse: bool,
    unroll: int,
    choice: Choice,
    consts: list,
    init: list,
    xs: list,
) -> list[Array]:
    """The leaves of the last carry and of the outputs."""
    # A custom rule may capture a tracer of the `jit` around it, which an inner one cannot take.
    is_inline = fusion.has_rules and isinstance(lax.iota("int32", 1), jax.core.Tracer)
    return (_run if is_inline else _run_jitted)(fusion, reverse, unroll, choice, consts, init, xs)


def _run(
    fusion: Fusion, reverse: bool, unroll: int, choice: Choice, *operands: list
) -> list[Array]:
    flat, tree = jax.tree.flatten(operands)

    def plain(*flat: Array) -> list[Array]:
        return _as_lax_scan(fusion, reverse, unroll, *jax.tree.unflatten(tree, flat))

    def kernel(*flat: Array) -> list[Array]:
        return fusion.run(choice, reverse, *jax.tree.unflatten(tree, flat))

    # The engine's reference has the rules on tiles too, so only the step itself can stand in.
    def jvp(flat: Sequence[Array], tangents: Sequence[Any]) -> tuple:
        if reason := fusion.why_no_backward(choice.backend.name):
            transforms.without_backward(choice, reason)
        sparse = [None if isinstance(each, SymbolicZero) else each for each in tangents]
        return transforms.jvp_of(plain if reason else kernel)(flat, sparse)

    if not fusion.has_rules:
        return kernel(*flat)
    guarded = jax.custom_jvp(kernel)
    guarded.defjvp(jvp, symbolic_zeros=True)
    return guarded(*flat)


_run_jitted = jax.jit(_run, static_argnums=(0, 1, 2, 3))


def _as_lax_scan(
    fusion: Fusion, reverse: bool, unroll: int, consts: list, init: list, xs: list
) -> list[Array]:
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
