"""Follows a step's operations on tiles, under one guess at the layout."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._recurrence.graph import (
    BOOL,
    CUSTOM_CALLS,
    DTYPES,
    UnsupportedCellError,
    is_float,
    is_supported,
)
from . import elementwise
from .body import Body, Kind, Operation, Value
from .layout import (
    FEATURES,
    SHORT,
    Layout,
    MisfitError,
    Role,
    Shape,
    Tiles,
    common_roles,
    grid,
    tiles_of,
)
from .terms import Call, Given, Literal, Product, Result, Source, Term

# Repeating these inside the loop costs less than a pass over every step's values before it.
_CHEAP = {"convert_element_type", "add", "sub", "mul", "neg", "not", "pvary"}
_LONGEST_REPEATED = 32  # operations in a chain
_MOVES = {"broadcast_in_dim", "transpose", "reshape", "squeeze", "slice", "split", "unstack"}
_NAMES = elementwise.NAMES | _MOVES | {"dot_general", "concatenate", "stack", "tile"}


def has_rule(operation: Operation) -> bool:
    """Whether some layout might give it tiles."""
    if operation.name == "argmax":
        return operation.inputs[0].dtype == BOOL
    return operation.name in _NAMES and (
        operation.name != "rem" or is_supported(operation.equation)
    )


class Tiling:
    """The tiles of each value that depends on the carry, or why it has none."""

    def __init__(self, body: Body, layout: Layout) -> None:
        self.layout = layout
        self.tiles: dict[Value, Tiles] = {}
        self._misfits: dict[Value, MisfitError] = {}
        self._products: dict[tuple, Product] = {}
        self._adopted: dict[tuple, Tiles] = {}
        self._depth = 0  # of operations from outside the loop that are being brought in

        moving = [i for i, each in enumerate(body.carries) if each.kind == Kind.LOOPED]
        self.sources = {i: self._enter(body.carries[i]) for i in moving}
        self._recurrent = set(body.recurrent())
        for operation in body.needed([*body.next_carries, *body.ys]):
            if operation.kind == Kind.LOOPED:
                self._follow(operation)
        self.carries = {i: self._leave(body.next_carries[i], body.carries[i]) for i in moving}

    def _enter(self, carry: Value) -> Source:
        try:
            tiles = self.tiles[carry] = self._given(carry, [None] * len(carry.shape))
        except MisfitError as error:
            raise _of_carry(carry, error) from None
        return Source(carry, tiles.roles)

    def _leave(self, after: Value, before: Value) -> list[Term]:
        if after in self._misfits:
            raise self._misfits[after]
        roles, terms = self.tiles[before]
        try:
            tiles = self._operand(after, roles)
        except MisfitError as error:
            raise _of_carry(before, error) from None
        if any(role not in (None, own) for role, own in zip(tiles.roles, roles, strict=True)):
            problem = "mixes rows of the batch, or features"
            if after.maker:
                raise MisfitError(after.maker.describe(problem))
            raise _of_carry(before, MisfitError(problem))
        return list(np.broadcast_to(tiles.terms, terms.shape).flat)

    def _follow(self, operation: Operation) -> None:
        misfit = next(
            (self._misfits[each] for each in operation.inputs if each in self._misfits), None
        )
        if misfit is None:
            try:
                results = self._apply(operation, [None] * len(operation.outputs[0].shape))
                self.tiles.update(zip(operation.outputs, results, strict=True))
                return
            except MisfitError as error:
                misfit = MisfitError(operation.describe(str(error)), error.finer)
            except UnsupportedCellError as error:
                misfit = MisfitError(operation.describe(f"does not fuse: {error}"))
        self._misfits |= dict.fromkeys(operation.outputs, misfit)

    def _apply(self, operation: Operation, hints: Sequence[Role]) -> list[Tiles]:
        """`hints` are the roles that the result's axes are likely to have."""
        if not has_rule(operation):
            raise MisfitError("has no kernel")
        layout, params, first = self.layout, operation.params, operation.inputs[0]
        shape = operation.outputs[0].shape
        for each in operation.outputs:
            _check_type(each)
        match operation.name:
            case name if name in elementwise.NAMES:
                return self._map(operation, hints)
            case "dot_general":
                return [self._multiply(operation)]
            case "broadcast_in_dim":
                axes = params["broadcast_dimensions"]
                return [
                    self._operand(first, [hints[axis] for axis in axes]).placed(axes, len(shape))
                ]
            case "transpose":
                places = np.argsort(params["permutation"]).tolist()
                return [self.tiles[first].placed(places, len(shape))]
            case "reshape" | "squeeze" if operation.name == "squeeze" or not params["dimensions"]:
                return [layout.reshape(self.tiles[first], first.shape, shape)]
            case "slice" | "split" | "unstack":
                tiles = self._operand(first, hints if operation.name != "unstack" else ())
                parts = [layout.slice(tiles, first.shape, each) for each in _slices(operation)]
                if operation.name != "unstack":
                    return parts
                kept = tuple(1 if i == params["axis"] else n for i, n in enumerate(first.shape))
                return [layout.reshape(each, kept, shape) for each in parts]
            case "concatenate":
                parts = self._operands(operation.inputs, hints)
                shapes = [each.shape for each in operation.inputs]
                return [layout.concatenate(parts, shapes, params["dimension"])]
            case "stack":
                axis, parts = params["axis"], self._operands(operation.inputs, hints[1:])
                places = [i for i in range(len(shape)) if i != axis]
                parts = [each.placed(places, len(shape)) for each in parts]
                shapes = [(*shape[:axis], 1, *shape[axis + 1 :])] * len(parts)
                return [layout.concatenate(parts, shapes, axis)]
            case "tile":
                return [self._repeat(self.tiles[first], first.shape, params["reps"])]
            case "argmax":
                return [self._first_true(self.tiles[first], *params["axes"])]
        raise MisfitError("has no kernel")

    def _repeat(self, tiles: Tiles, shape: Shape, counts: Sequence[int]) -> Tiles:
        for axis, count in enumerate(counts):
            if count > 1 and tiles.roles[axis] is not None:
                tiles = self.layout.concatenate([tiles] * count, [shape] * count, axis)
        return tiles

    def _first_true(self, tiles: Tiles, axis: int) -> Tiles:
        if tiles.roles[axis] not in (SHORT, None):
            raise MisfitError("has no kernel along the features or the batch")
        terms = np.moveaxis(tiles.terms, axis, -1)
        rows = terms.reshape(-1, terms.shape[-1])
        calls = [Call(elementwise.first_true, args=tuple(each)) for each in rows]
        results = grid(terms.shape[:-1], [Result(0, args=[call]) for call in calls])
        return tiles_of(tiles.roles[:axis] + tiles.roles[axis + 1 :], results)

    def _map(self, operation: Operation, hints: Sequence[Role]) -> list[Tiles]:
        shape = operation.outputs[0].shape
        place = operation.place if operation.name in CUSTOM_CALLS else ""  # slow to find
        function = elementwise.function_of(operation.equation, place)
        if operation.name in CUSTOM_CALLS:
            _check_on_scalars(operation.equation, place)
            shapes = [each.shape for each in (*operation.inputs, *operation.outputs)]
            if {np.broadcast_shapes(*shapes)} != {each.shape for each in operation.outputs}:
                raise MisfitError("has results of several shapes")
        operands = self._operands(operation.inputs, hints)
        roles = common_roles([each.roles for each in operands], len(shape))
        grids = np.broadcast_arrays(*(each.terms for each in operands))
        if operation.name == "custom_vjp_call":
            # Its rule need not be linear, so it must see each element's whole cotangent.
            elements = grids[0].size * math.prod(self.layout.batch) * self.layout.hidden
            spans = len(set(roles) - {None, SHORT}) == len(self.layout.batch) + (
                self.layout.hidden > 1
            )
            if not spans or elements != math.prod(shape):
                raise MisfitError("acts on an array that rows or features share")
        calls = [
            Call(function, args=args) for args in zip(*(each.flat for each in grids), strict=True)
        ]
        return [
            tiles_of(roles, grid(grids[0].shape, [Result(i, args=[call]) for call in calls]))
            for i in range(len(operation.outputs))
        ]

    def _multiply(self, dot: Operation) -> Tiles:
        layout, (contracted, (batched, _)) = self.layout, dot.params["dimension_numbers"]
        side = int(dot.inputs[0].kind != Kind.LOOPED)
        state, weights, result = dot.inputs[side], dot.inputs[1 - side], dot.outputs[0]
        if dot not in self._recurrent:
            raise MisfitError("is better done after the loop")
        if weights.kind != Kind.FIXED or batched:
            raise MisfitError("has weights that differ by step or by row")
        if not all(is_float(each.dtype) for each in (state, weights, result)):
            raise MisfitError(f"multiplies {state.dtype} by {weights.dtype}")

        roles, terms = self.tiles[state]
        # Axes that pick a tile come first. The rest, varying or not, lie within one.
        summed = sorted(
            zip(contracted[side], contracted[1 - side], strict=True),
            key=lambda pair: (roles[pair[0]] != SHORT, roles[pair[0]] == FEATURES),
        )
        own = [pair[0] for pair in summed]
        kept = [i for i in range(len(roles)) if i not in contracted[side]]
        if rows := [role for axis in own if (role := roles[axis]) is not None and role >= 0]:
            raise layout.across_rows(rows[0])
        depth = math.prod(state.shape[axis] for axis in own)
        if (
            any(roles[axis] in (FEATURES, SHORT) for axis in kept)
            or terms.size * layout.hidden != depth
        ):
            raise layout.narrower(depth)
        free = [axis for axis in range(len(weights.shape)) if axis not in contracted[1 - side]]
        sizes = tuple(weights.shape[axis] for axis in free)
        if (sizes or (1,))[-1] % layout.hidden:
            raise layout.narrower((sizes or (1,))[-1])
        free_roles: list[Role] = [SHORT] * len(sizes)
        if layout.hidden > 1:
            free_roles[-1] = FEATURES

        operands = tuple(terms.transpose(own + kept).flat)
        dtype = np.dtype(jax.dtypes.result_type(state.dtype, weights.dtype))
        product = self._products.setdefault((operands, dtype), Product(dtype, args=operands))
        counts = layout.counts(free_roles, sizes)
        rounded = [
            Result(
                0, args=[Call(lambda x: [x.astype(result.dtype)], args=[Result(i, args=[product])])]
            )
            for i in range(product.results, product.results + math.prod(counts))
        ]
        parts = [([roles[axis] for axis in kept], [1] * len(kept)), (free_roles, counts)]
        (first_roles, first_counts), (last_roles, last_counts) = parts[:: -1 if side else 1]
        tiles = tiles_of(first_roles + last_roles, grid(first_counts + last_counts, rounded))
        product.blocks.append((weights, free + [pair[1] for pair in summed]))
        product.results += len(rounded)
        return tiles

    def _operands(self, values: Sequence[Value], hints: Sequence[Role]) -> list[Tiles]:
        """Aligned at their last axes. Those from outside the loop take the others' roles."""
        rank, found = len(hints), dict[Value, Tiles]()
        for value in sorted(values, key=lambda each: -each.kind):
            known = common_roles([each.roles for each in found.values()], rank)
            likely = [
                hint if role is None else role for role, hint in zip(known, hints, strict=True)
            ]
            found[value] = self._operand(value, likely[rank - len(value.shape) :]).raised(rank)
        return [found[each] for each in values]

    def _operand(self, value: Value, hints: Sequence[Role]) -> Tiles:
        if value.kind == Kind.LOOPED:
            return self.tiles[value]
        key = value, tuple(hints)
        if key not in self._adopted:
            self._adopted[key] = self._adopt(value, hints)
        return self._adopted[key]

    def _adopt(self, value: Value, hints: Sequence[Role]) -> Tiles:
        """Brings in a value from outside the loop, or the smaller one that it is made from."""
        _check_type(value)
        if value.literal is not None and not value.shape:
            return tiles_of((), grid((), [Literal(np.asarray(value.literal).astype(value.dtype))]))
        if value.maker and self._depth < _LONGEST_REPEATED and _is_better_inside(value.maker):
            self._depth += 1
            try:
                return self._apply(value.maker, hints)[value.maker.outputs.index(value)]
            except MisfitError:
                pass
            finally:
                self._depth -= 1
        return self._given(value, hints)

    def _given(self, value: Value, hints: Sequence[Role]) -> Tiles:
        _check_type(value)
        roles = tuple(self.layout.assign(value.shape, hints))
        for role, size in zip(roles, value.shape, strict=True):
            if role == FEATURES and size % self.layout.hidden:
                raise self.layout.narrower(size)
            if role is not None and role >= 0 and size != self.layout.batch[role]:
                raise self.layout.across_rows(role)
        counts = self.layout.counts(roles, value.shape)
        terms = [Given(Source(value, roles), i) for i in range(math.prod(counts))]
        return tiles_of(roles, grid(counts, terms))


@functools.lru_cache(maxsize=256)
def _check_on_scalars(equation: Any, place: str) -> None:
    """Traces a custom function's body, once for all layouts. Its rule is left for later."""
    scalars = [jax.ShapeDtypeStruct((), each.aval.dtype) for each in equation.invars]
    jax.eval_shape(elementwise.function_of(equation, place), *scalars)


def _of_carry(carry: Value, error: MisfitError) -> MisfitError:
    return MisfitError(f"a carry {error} (its shape is {carry.shape})", error.finer)


def why_no_tile(value: Value) -> str | None:
    if 0 in value.shape:
        return "has an empty array"
    if value.dtype not in DTYPES:
        return f"needs {value.dtype}, and kernels have {', '.join(map(str, DTYPES))}"
    return None


def _check_type(value: Value) -> None:
    if problem := why_no_tile(value):
        raise MisfitError(problem)


def _is_better_inside(operation: Operation) -> bool:
    stepped = [each for each in operation.inputs if each.kind == Kind.STEPPED]
    if operation.name == "broadcast_in_dim":
        return True
    if len(stepped) != 1:
        return False
    # A GEMM's own epilogue does such arithmetic for nothing.
    follows_gemm = stepped[0].maker is not None and stepped[0].maker.name == "dot_general"
    return operation.name in ("slice", "split") or (operation.name in _CHEAP and not follows_gemm)


def _slices(operation: Operation) -> list[list[slice]]:
    params, shape = operation.params, operation.inputs[0].shape
    if operation.name == "slice":
        strides = params["strides"] or [1] * len(shape)
        return [list(map(slice, params["start_indices"], params["limit_indices"], strides))]
    sizes = params.get("sizes") or [1] * shape[params["axis"]]
    return [
        [slice(*bounds) if axis == params["axis"] else slice(None) for axis in range(len(shape))]
        for bounds in itertools.pairwise([0, *itertools.accumulate(map(int, sizes))])
    ]
