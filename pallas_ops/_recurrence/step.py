"""Compiles a cell into the steps that kernels run: forward, forward for training, and backward."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from . import residuals
from .graph import BOOL, FLOAT32, Graph, Node, ancestors, is_float, multiply
from .loop import Cell, Signature, Stream, Values

type Slices = tuple[int, ...]  # the nodes that fill one stream


@dataclass(frozen=True)
class Step:
    """The body of a kernel's loop. Its arguments are numbered as `Values` lists them."""

    signature: Signature  # with only the matrices that it multiplies by, in that order
    weights: tuple[int, ...]  # which of the loop's those are
    nodes: tuple[Node, ...]
    carries: tuple[int, ...]
    outputs: tuple[Slices, ...]

    @property
    def output_streams(self) -> list[Stream]:
        return [Stream(self.nodes[slices[0]].dtype, len(slices)) for slices in self.outputs]


class Saved(NamedTuple):
    """A value at every step, as the backward pass finds it."""

    output: int  # of the forward step
    carry: int | None = None  # if set, the value is this carry, which the step before put out


@dataclass(frozen=True)
class Training:
    """A forward step that saves what the backward step reads, and that backward step.

    The backward step carries the cotangents of the floating-point carries, then running sums for
    the floating-point constants. Its weights are the loop's, transposed.
    """

    forward: Step
    backward: Step
    # The backward step's inputs: these forward inputs, these saved values, then the cotangents.
    inputs_read: tuple[int, ...]
    saved_read: tuple[Saved, ...]
    # For each of the backward step's weights: its operands, and which output is its cotangent.
    products: tuple[tuple[tuple[Saved, ...], int], ...]
    input_cotangents: tuple[int, ...]  # which outputs, for each floating-point input


@functools.lru_cache(maxsize=256)
def compile_forward(cell: Cell, signature: Signature) -> Step:
    graph = Graph()
    values = jax.tree.map(graph.argument, signature.dtypes)
    run = functools.partial(_run, cell, signature)
    carries, outputs = graph.trace(run, [values], [signature.dtypes])
    return _extract(graph, signature, values, carries, [(each,) for each in outputs])


@functools.lru_cache(maxsize=256)
def compile_training(cell: Cell, signature: Signature) -> Training:
    output_dtypes = [each.dtype for each in compile_forward(cell, signature).output_streams]
    moving = [list(filter(is_float, each)) for each in (signature.carries, output_dtypes)]
    graph = Graph()
    values: Values[int] = jax.tree.map(graph.argument, signature.dtypes)
    d_carries = [graph.cotangent(FLOAT32) for _ in moving[0]]
    sums = [graph.cotangent(FLOAT32) for each in signature.constants if is_float(each)]
    d_outputs = [graph.cotangent(dtype) for dtype in moving[1]]
    (carries, outputs), gradients = graph.trace(
        functools.partial(_with_gradients, cell, signature),
        (values, [d_carries, d_outputs]),
        (signature.dtypes, moving),
    )

    def converted(nodes: Iterable[int | None], dtype: np.dtype) -> Slices:
        return tuple(graph.convert(node, dtype) for node in nodes if node is not None)

    d_inputs = [
        converted(slices, stream.dtype)
        for slices, stream in zip(
            _group(gradients.inputs, signature), signature.inputs, strict=True
        )
        if is_float(stream.dtype)
    ]
    d_constants = converted(gradients.constants, FLOAT32)
    next_sums = [graph.add("add", pair, FLOAT32) for pair in zip(sums, d_constants, strict=True)]
    backward_carries = [*converted(gradients.carries, FLOAT32), *next_sums]
    forth, back = (
        {node.value: index for index, node in enumerate(graph.nodes) if node.op == op}
        for op in ("product", "product_back")
    )
    d_products = [graph.nodes[index].args for index in back.values()]
    backward_outputs = list(dict.fromkeys([*d_products, *d_inputs]))
    roots = [*backward_carries, *back.values(), *itertools.chain(*backward_outputs)]

    store = _Store(graph, signature, values, carries, outputs)
    operands = [tuple(map(store.save, graph.nodes[forth[i]].args)) for i in back]
    cut = store.cheapest_cut(roots, [*d_carries, *sums, *d_outputs])
    inputs = _group(values.inputs, signature)
    inputs_read = [i for i, slices in enumerate(inputs) if set(cut).intersection(slices)]
    at_hand = {*values.constants, *values.inputs, *values.flags}
    read = {node: store.save(node, may_round=True) for node in cut if node not in at_hand}

    backward_signature = Signature(
        matrices=tuple(each.transposed for each in signature.matrices),
        carries=(FLOAT32,) * len(backward_carries),
        constants=signature.constants,
        inputs=(
            *(signature.inputs[i] for i in inputs_read),
            *(Stream(graph.nodes[store.streams[each.output]].dtype, 1) for each in read.values()),
            *(Stream(dtype, 1) for dtype in moving[1]),
        ),
        flags=signature.flags,
    )
    streamed = [*(node for i in inputs_read for node in inputs[i]), *read, *d_outputs]
    backward_values = Values([*d_carries, *sums], values.constants, streamed, values.flags)
    return Training(
        _extract(graph, signature, values, carries, [(node,) for node in store.streams]),
        _extract(
            graph,
            backward_signature,
            backward_values,
            backward_carries,
            backward_outputs,
            back.values(),
        ),
        tuple(inputs_read),
        tuple(read.values()),
        tuple(zip(operands, map(backward_outputs.index, d_products), strict=True)),
        tuple(map(backward_outputs.index, d_inputs)),
    )


class _Store:
    """The forward step's outputs, and after them the values that it saves."""

    def __init__(
        self,
        graph: Graph,
        signature: Signature,
        values: Values[int],
        carries: list[int],
        outputs: list[int],
    ) -> None:
        self.graph, self.signature, self.values, self.carries = graph, signature, values, carries
        self.streams = list(outputs)
        self.saved = {node: Saved(outputs.index(node)) for node in outputs}
        for i, (before, after) in enumerate(zip(values.carries, carries, strict=True)):
            if after in outputs:
                self.saved.setdefault(before, Saved(outputs.index(after), carry=i))

    def save(self, node: int, may_round: bool = False) -> Saved:
        if node not in self.saved:
            dtype = self._dtype(node) if may_round else self.graph.nodes[node].dtype
            self.saved[node] = Saved(len(self.streams))
            self.streams.append(self.graph.convert(node, dtype))
        return self.saved[node]

    def cheapest_cut(self, roots: list[int], cotangents: list[int]) -> list[int]:
        """The values from which the backward step can compute `roots`."""
        nodes, backward = self.graph.nodes, set(cotangents)
        for index, node in enumerate(nodes):
            if node.op == "product_back" or backward.intersection(node.args):
                backward.add(index)
        primal = set(range(len(nodes))) - backward
        return residuals.choose(nodes, ancestors(nodes, roots, stop=primal) & primal, self._cost)

    def _cost(self, node: int) -> int:
        """In half bytes."""
        if node in {*self.saved, *self.values.constants, *self.values.flags}:
            return 0
        groups = zip(_group(self.values.inputs, self.signature), self.signature.inputs, strict=True)
        for slices, stream in groups:
            if node in slices:  # this keeps the whole input alive, but writes nothing
                return 2 * stream.dtype.itemsize * stream.slices - 1
        return 2 * self._dtype(node).itemsize

    def _dtype(self, node: int) -> np.dtype:
        dtype = self.graph.nodes[node].dtype
        if dtype == BOOL:  # a stream cannot hold booleans
            return np.dtype(jnp.bfloat16)
        if dtype == FLOAT32 and node not in (*self.values.carries, *self.carries):
            return self.signature.saved_dtype or dtype
        return dtype


def _run(
    cell: Cell, signature: Signature, values: Values[Array], weights: Array | float = 0.0
) -> tuple[list[Array], ...]:
    def product(index: int, operands: Sequence[Array]) -> list[Array]:
        return multiply(signature.matrices[index], index, weights, operands)

    return tuple(map(list, cell(values, product)))


def _with_gradients(
    cell: Cell, signature: Signature, values: Values[Array], cotangents: list[list[Array]]
) -> tuple[tuple[list[Array], ...], Values[Array | None]]:
    def differentiable(floats: Values[Array | None], weights: Array) -> tuple[list, tuple]:
        merged = jax.tree.map(lambda value, new: value if new is None else new, values, floats)
        results = _run(cell, signature, merged, weights)
        return [[each for each in part if is_float(each.dtype)] for part in results], results

    floats = jax.tree.map(lambda each: each if is_float(each.dtype) else None, values)
    _, pull, results = jax.vjp(differentiable, floats, jnp.float32(0), has_aux=True)
    return results, pull(cotangents)[0]


def _group[T](nodes: Sequence[T], signature: Signature) -> list[tuple[T, ...]]:
    remaining = iter(nodes)
    return [tuple(itertools.islice(remaining, stream.slices)) for stream in signature.inputs]


def _extract(
    graph: Graph,
    signature: Signature,
    arguments: Values[int],
    carries: Sequence[int],
    outputs: Sequence[Slices],
    products: Iterable[int] = (),
) -> Step:
    """The part of `graph` between the nodes that a step is given and those that it returns."""
    step, moved, weights = Graph(), {}, list[int]()
    given = zip(jax.tree.leaves(arguments), jax.tree.leaves(signature.dtypes), strict=True)
    leaves = [(index, step.argument(dtype)) for index, dtype in given]
    for index, leaf in leaves:
        moved[index] = step.convert(leaf, graph.nodes[index].dtype)
    roots = [*carries, *itertools.chain(*outputs), *products]
    for index in sorted(ancestors(graph.nodes, roots, stop=moved) - moved.keys()):
        node = graph.nodes[index]
        if node.op in ("product", "product_back"):
            weights.append(node.value)
            node = replace(node, op="product", value=len(weights) - 1)
        moved[index] = step.add(node.op, (moved[i] for i in node.args), node.dtype, node.value)
    return Step(
        replace(signature, matrices=tuple(signature.matrices[i] for i in weights)),
        tuple(weights),
        tuple(step.nodes),
        tuple(moved[index] for index in carries),
        tuple(tuple(moved[index] for index in slices) for slices in outputs),
    )
