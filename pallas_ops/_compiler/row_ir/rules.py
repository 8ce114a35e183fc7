"""The one table of primitives that a row program takes. All others are decomposed into these."""

import functools
import math
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._compiler.loop_ir.ops import Op, dtype_of, is_exact, product_dtype, shape_of
from pallas_ops._compiler.loop_ir.points import COMBINERS

from . import decompositions, elementwise, indexing, points
from .builder import Builder
from .ir import Node, Product
from .maps import BOOL, DTYPES, MAPS
from .rule import AxisLabels, Rule, Signature, Site

_ALL, _DTYPES = slice(None), frozenset(DTYPES)


def _rank(op: Op) -> int:
    return len(shape_of(op.invars[0]))


def _labels(rank: int, mixed: Container[int] = ()) -> AxisLabels:
    return [None if axis in mixed else axis for axis in range(rank)]


def _along(mixed: Callable[[Op], Iterable[int]]) -> Callable[[Op], Signature]:
    """The signature of an operation that keeps the rank, and mixes elements along some axes."""

    def signature(op: Op) -> Signature:
        axes = set(mixed(op))
        sides = op.invars, op.outvars
        return Signature(*([_labels(len(shape_of(each)), axes) for each in side] for side in sides))

    return signature


def _move(signature: Any, arrange: Callable[..., Any], is_plural: bool = False) -> Rule:
    """The rule of a primitive that only moves elements.

    `arrange(site, *arrays)` is the primitive in NumPy.
    """

    def build(b: Builder, site: Site) -> Node | list[Node]:
        if not is_plural:
            return b.move(functools.partial(arrange, site), *site.args)
        count = len(site.shapes)
        return [b.move(lambda x, i=i: arrange(site, x)[i], *site.args) for i in range(count)]

    return Rule(signature, build, adds=_ALL, is_move=True)


def _broadcast(site: Site, x: np.ndarray) -> np.ndarray:
    sizes = dict(zip(site.params["broadcast_dimensions"], x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(site.shape))]), site.shape)


def _sliced_axes(op: Op) -> list[int]:
    sizes = zip(shape_of(op.invars[0]), shape_of(op.outvars[0]), strict=True)
    return [axis for axis, (before, after) in enumerate(sizes) if before != after]


def _slice(site: Site, x: np.ndarray) -> np.ndarray:
    params, axes = site.params, _sliced_axes(site.op)
    strides = params["strides"] or [1] * x.ndim
    slices = map(slice, params["start_indices"], params["limit_indices"], strides)
    return x[tuple(each if axis in axes else _ALL for axis, each in enumerate(slices))]


def _pad(site: Site, x: np.ndarray, padding: np.ndarray) -> np.ndarray:
    for axis, (low, _, interior) in enumerate(site.params["padding_config"]):
        source, is_between = np.divmod(np.arange(site.shape[axis]) - low, interior + 1)
        is_outside = (is_between != 0) | (source < 0) | (source >= x.shape[axis])
        border = np.broadcast_to(padding, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.concatenate([x, border], axis).take(np.where(is_outside, -1, source), axis)
    return x


def _stack_signature(op: Op) -> Signature:
    stacked = shape_of(op.outvars[0] if op.name == "stack" else op.invars[0])
    whole = _labels(len(stacked), [op.params["axis"]])
    part = [each for each in whole if each is not None]
    if op.name == "stack":
        return Signature([part] * len(op.invars), [whole])
    return Signature([whole], [part] * len(op.outvars))


def _reduction_signature(op: Op) -> Signature:
    axes = op.params["axes"]
    kept = [axis for axis in range(_rank(op)) if axis not in axes]
    if op.name == "reduce_sum":
        return Signature([range(_rank(op))], [kept], axes)
    return Signature([_labels(_rank(op), axes)], [kept])


def _reduce(b: Builder, combiner: str, x: Node, axes: Sequence[int], dtype: np.dtype) -> Node:
    combiner = elementwise.ON_BOOLEANS.get(combiner, combiner) if x.dtype == BOOL else combiner
    return b.convert(b.reduce(combiner, b.widened(x), axes), dtype)


def _reduction(combiner: str) -> Rule:
    return Rule(
        _reduction_signature,
        lambda b, site: _reduce(b, combiner, site.args[0], site.params["axes"], site.dtype),
        adds=slice(combiner == "add"),
    )


def _vote(b: Builder, site: Site) -> Node:
    (flags,) = site.args
    own = b.reduce("or", flags, range(len(flags.shape)))
    return (
        own
        if flags.size == math.prod(shape_of(site.op.invars[0])) and site.params["matters"]
        else b.map("vote", own)
    )


def dot_signature(op: Op) -> Signature:
    contracted, batched = op.params["dimension_numbers"]
    sides = []
    for side, operand in enumerate(op.invars):
        labels = {axis: ("sum", i) for i, axis in enumerate(contracted[side])}
        labels |= {axis: ("batch", i) for i, axis in enumerate(batched[side])}
        sides.append([labels.get(i, (f"side {side}", i)) for i in range(len(shape_of(operand)))])
    result = [("batch", i) for i in range(len(batched[0]))]
    result += [label for side in sides for label in side if label[0].startswith("side")]
    return Signature(sides, [result], [("sum", i) for i in range(len(contracted[0]))])


def _aligned(order: AxisLabels, labels: AxisLabels, x: np.ndarray) -> np.ndarray:
    """Puts an array's axes in this order, with a size of 1 for those that it lacks."""
    x = x.transpose([labels.index(each) for each in order if each in labels])
    return np.expand_dims(x, tuple(i for i, each in enumerate(order) if each not in labels))


def _dot(b: Builder, site: Site) -> Node:
    operands, (result,), summed = dot_signature(site.op)
    order = [*result, *summed]

    dtype = site.dtype
    if jnp.issubdtype(dtype, jnp.floating):
        dtype = max(
            [
                np.dtype("float32"),
                dtype,
                *(each.dtype for each in site.args if each.dtype.kind == "f"),
            ],
            key=lambda each: each.itemsize,
        )
    factors = [
        b.move(functools.partial(_aligned, order, labels), elementwise.cast(b, each, dtype))
        for labels, each in zip(operands, site.args, strict=True)
    ]
    products = elementwise.combine(b, "mul", *factors)
    return _reduce(b, "add", products, range(len(result), len(order)), site.dtype)


def tensor_product(b: Builder, site: Site, side: int) -> Node:
    """Builds a `dot_general` for tensor cores. Its operand number `side` is a const's weights."""
    labels, (result,), summed = dot_signature(site.op)
    vectors, weights = site.args[1 - side], site.args[side]
    heads = [label for label in result if label in labels[0] and label in labels[1]]
    counted, made = (
        [label for label in labels[each] if label not in (*heads, *summed)]
        for each in (1 - side, side)
    )
    sizes = dict(
        zip([*labels[1 - side], *labels[side]], (*vectors.shape, *weights.shape), strict=True)
    )
    shape = [math.prod(sizes[label] for label in part) for part in (counted, heads, summed)]
    order = [labels[1 - side].index(label) for label in (*counted, *heads, *summed)]
    dtype = product_dtype(site.op)
    vectors = b.move(lambda x: x.transpose(order).reshape(shape), b.convert(vectors, dtype))
    axes = tuple(labels[side].index(label) for label in (*heads, *made, *summed))
    product = b.product(vectors, weights, Product(axes, is_exact(site.op)))
    own = [*counted, *heads, *made]

    def arranged(x: np.ndarray) -> np.ndarray:
        return x.reshape([sizes[each] for each in own]).transpose(list(map(own.index, result)))

    return b.convert(b.move(arranged, product), site.dtype)


def matmul(b: Builder, site: Site) -> Node:
    """Builds a `dot_general` for a team's tensor cores. Its matrices take the longest axes."""
    labels, (result,), summed = dot_signature(site.op)
    sizes = dict(
        zip([*labels[0], *labels[1]], site.args[0].shape + site.args[1].shape, strict=True)
    )
    free = ([it for it in labels[side] if it not in labels[1 - side]] for side in (0, 1))
    *sides, depth = (max(part, key=sizes.__getitem__) for part in (*free, summed))
    stack, terms = [it for it in result if it not in sides], [it for it in summed if it != depth]

    def operand(side: int, x: np.ndarray) -> np.ndarray:
        order = [*stack, *terms, sides[side], depth]
        x = np.broadcast_to(_aligned(order, labels[side], x), [sizes[it] for it in order])
        return x.reshape(math.prod(x.shape[: len(stack)]), -1, *x.shape[-2:])

    def arranged(x: np.ndarray) -> np.ndarray:
        return _aligned(result, [*stack, *sides], x.reshape([sizes[it] for it in (*stack, *sides)]))

    left, right = (
        b.move(functools.partial(operand, side), b.widened(site.args[side])) for side in (0, 1)
    )
    return b.convert(b.move(arranged, b.matmul(left, right, is_exact(site.op))), site.dtype)


def _iota(b: Builder, site: Site) -> Node:
    counts = np.indices(site.shape, sparse=True)[site.params["dimension"]]
    return b.constant(np.broadcast_to(counts, site.shape), site.dtype)


def _constant(b: Builder, site: Site) -> Node:
    return b.constant(np.asarray(site.params["value"]).reshape(site.shape), site.dtype)


def _own_axes(op: Op) -> Signature:
    return Signature([], [_labels(len(shape_of(op.outvars[0])))])


RULES: dict[str, Rule] = {
    **elementwise.RULES,
    **indexing.RULES,
    **points.RULES,
    **{name: _reduction(combiner) for name, combiner in COMBINERS.items()},
    "vote": Rule(lambda op: Signature([range(_rank(op))], [()]), _vote),
    "dot_general": Rule(dot_signature, _dot, scales=_ALL),
    "constant": Rule(_own_axes, _constant, is_move=True),
    "iota": Rule(_own_axes, _iota, is_move=True),
    "broadcast_in_dim": _move(
        lambda op: Signature([op.params["broadcast_dimensions"]], _own_axes(op).results),
        _broadcast,
    ),
    "reshape": _move(
        None,
        lambda site, x: x.transpose(site.params["dimensions"] or range(x.ndim)).reshape(site.shape),
    ),
    "squeeze": _move(None, lambda site, x: x.reshape(site.shape)),
    "transpose": _move(
        lambda op: Signature([range(_rank(op))], [op.params["permutation"]]),
        lambda site, x: x.transpose(site.params["permutation"]),
    ),
    "slice": _move(_along(_sliced_axes), _slice),
    "pad": _move(
        _along(lambda op: (i for i, each in enumerate(op.params["padding_config"]) if any(each))),
        _pad,
    ),
    "rev": _move(
        _along(lambda op: op.params["dimensions"]),
        lambda site, x: np.flip(x, tuple(site.params["dimensions"])),
    ),
    "concatenate": _move(
        _along(lambda op: [op.params["dimension"]]),
        lambda site, *parts: np.concatenate(parts, site.params["dimension"]),
    ),
    "split": _move(
        _along(lambda op: [op.params["axis"]]),
        lambda site, x: np.split(x, np.cumsum(site.params["sizes"]), site.params["axis"]),
        is_plural=True,
    ),
    "stack": _move(_stack_signature, lambda site, *parts: np.stack(parts, site.params["axis"])),
    "unstack": _move(
        _stack_signature, lambda site, x: np.moveaxis(x, site.params["axis"], 0), is_plural=True
    ),
}


def instructions(op: Op) -> float:
    """Roughly how many instructions an operation takes for each element."""
    if op.name == "inner_loop":
        return op.params["loop"].length * sum(map(instructions, op.params["loop"].ops))
    if op.name in RULES and RULES[op.name].is_move:
        return 0
    return MAPS[op.name].instructions if op.name in MAPS else 1


def linear_in(op: Op, operands: Collection[int]) -> Sequence[int]:
    """If `op` is linear in these operands, all in which it is then jointly linear, or else ()."""
    rule, positions = RULES[op.name], range(len(op.invars))
    is_scaled = len(operands) == 1 and set(operands) <= set(positions[rule.scales])
    linear = list(operands) if is_scaled else positions[rule.adds]
    dtypes = {dtype_of(each) for each in (*op.outvars, *(op.invars[i] for i in linear))}
    are_floats = all(jnp.issubdtype(each, jnp.floating) for each in dtypes)
    fill = op.params.get("fill_value")
    is_affine = op.name == "gather" and not (fill is None or fill == 0 or fill != fill)
    # Integers are left out: a division truncates, and a lookup out of range gives INT_MIN.
    is_whole = are_floats and not is_affine and not obstacles(op)
    return linear if is_whole and set(operands) <= set(linear) else ()


def is_lossless(op: Op) -> bool:
    """Whether `op` only moves, negates or widens elements, and so neither rounds nor overflows."""
    if op.name == "convert_element_type":
        return dtype_of(op.invars[0]).itemsize < dtype_of(op.outvars[0]).itemsize
    return RULES[op.name].is_move or op.name in ("neg", "select_n", "gather", "dynamic_slice")


def obstacles(op: Op) -> list[str]:
    """Why an operation cannot be in a row program."""
    if op.name == "inner_loop":
        return [reason for each in op.params["loop"].ops for reason in obstacles(each)]
    if op.name == "trap":  # It is removed before any row program is built.
        return []
    if op.name.startswith("cond"):
        return [op.describe("guards a callback or another library's operation")]
    if op.name not in RULES:
        return [op.describe(decompositions.why_too_large(op.written) or "has no kernel")]
    if strange := [
        each for each in map(dtype_of, (*op.invars, *op.outvars)) if each not in _DTYPES
    ]:
        return [op.describe(f"needs {strange[0]}, which kernels lack")]
    if op.name == "scatter" and op.params["update_jaxpr"] is not None:
        return [op.describe("applies a function to what it writes")]
    if op.name == "gather" and op.params["mode"] == lax.GatherScatterMode.ONE_HOT:
        return [op.describe("has no kernel in one-hot mode")]
    return []
