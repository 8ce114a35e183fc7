"""Compiles a cell into the steps that kernels run: forward, forward for training, and backward."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax import Array

from .graph import BOOL, FLOAT32, Graph, Node
from .loop import Cell, Signature, Stream, Values

type Slices = tuple[int, ...]  # the nodes that fill one stream


@dataclass(frozen=True)
class Step:
    """The body of a kernel's loop. Its arguments are numbered as `Values` lists them."""

    signature: Signature
    nodes: tuple[Node, ...]
    carries: tuple[int, ...]
    outputs: tuple[Slices, ...]

    @property
    def output_streams(self) -> list[Stream]:
        return [Stream(self.nodes[slices[0]].dtype, len(slices)) for slices in self.outputs]


@dataclass(frozen=True)
class Training:
    """A forward step that saves what the backward step reads, and that backward step.

    The backward step carries the products' cotangents, which its own product takes through the
    transposed weights, then the carries' cotangents, then the constants' running sums.
    """

    forward: Step
    backward: Step
    # The backward step's inputs: these forward inputs, these forward outputs, then the cotangents.
    inputs_read: tuple[int, ...]
    outputs_read: tuple[int, ...]
    # For each operand, the forward output that has its history, and whether as after each step.
    histories: tuple[tuple[int, bool], ...]
    # Which backward outputs are the cotangents of the products and of each input.
    product_cotangent: int
    input_cotangents: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def compile_forward(cell: Cell, signature: Signature) -> Step:
    graph = Graph()
    values = jax.tree.map(graph.argument, signature.dtypes)
    carries, outputs = graph.trace(cell, [values], [signature.dtypes])
    return _extract(graph, signature, values, carries, [(each,) for each in outputs])


@functools.lru_cache(maxsize=256)
def compile_training(cell: Cell, signature: Signature) -> Training:
    output_dtypes = [each.dtype for each in compile_forward(cell, signature).output_streams]
    graph = Graph()
    values: Values[int] = jax.tree.map(graph.argument, signature.dtypes)
    returned = [graph.cotangent(FLOAT32) for _ in range(signature.operands)]
    incoming = [graph.cotangent(signature.operand_dtype) for _ in values.products]
    d_carries = [graph.cotangent(FLOAT32) for _ in values.carries]
    sums = [graph.cotangent(FLOAT32) for _ in values.constants]
    d_outputs = [graph.cotangent(dtype) for dtype in output_dtypes]
    totals = [graph.add("add", pair, FLOAT32) for pair in zip(returned, d_carries, strict=False)]
    (carries, outputs), gradients = graph.trace(
        functools.partial(_with_gradients, cell),
        (values, totals + d_carries[len(totals) :], d_outputs),
        (signature.dtypes, list(signature.carries), output_dtypes),
    )

    def converted(nodes: Iterable[int], dtype: np.dtype) -> Slices:
        return tuple(graph.convert(node, dtype) for node in nodes)

    d_products = converted(gradients.products, signature.operand_dtype)
    d_inputs = [
        converted(slices, stream.dtype)
        for slices, stream in zip(
            _group(gradients.inputs, signature), signature.inputs, strict=True
        )
    ]
    d_constants = converted(gradients.constants, FLOAT32)
    next_sums = [graph.add("add", pair, FLOAT32) for pair in zip(sums, d_constants, strict=True)]
    backward_carries = [*d_products, *converted(gradients.carries, FLOAT32), *next_sums]
    backward_outputs = list(dict.fromkeys([d_products, *d_inputs]))
    roots = [*backward_carries, *itertools.chain(*backward_outputs)]

    stored, histories = list(outputs), []
    for before, after in zip(values.carries[: signature.operands], carries, strict=False):
        if after not in stored:
            stored.append(before)
        histories.append((stored.index(after if after in stored else before), after in stored))
    primal = graph.ancestors([*carries, *outputs]) | set(jax.tree.leaves(values))
    stored += _choose_residuals(
        graph, roots, primal, [*stored, *values.constants, *values.inputs, *values.flags]
    )
    # A stream cannot hold booleans, so a comparison is stored as 0 or 1.
    streams = [
        graph.convert(node, signature.operand_dtype) if graph.nodes[node].dtype == BOOL else node
        for node in stored
    ]

    needed = graph.ancestors(roots, stop=stored)
    inputs = _group(values.inputs, signature)
    inputs_read = [i for i, slices in enumerate(inputs) if needed.intersection(slices)]
    outputs_read = [i for i, node in enumerate(stored) if node in needed]
    backward_signature = Signature(
        products=signature.operands,
        operands=signature.products,
        carries=tuple(graph.nodes[node].dtype for node in backward_carries),
        constants=signature.constants,
        inputs=(
            *(signature.inputs[i] for i in inputs_read),
            *(Stream(graph.nodes[streams[i]].dtype, 1) for i in outputs_read),
            *(Stream(dtype, 1) for dtype in output_dtypes),
        ),
        flags=signature.flags,
    )
    read = [*(node for i in inputs_read for node in inputs[i]), *(stored[i] for i in outputs_read)]
    backward_values = Values(
        returned, [*incoming, *d_carries, *sums], values.constants, read + d_outputs, values.flags
    )
    return Training(
        _extract(graph, signature, values, carries, [(node,) for node in streams]),
        _extract(graph, backward_signature, backward_values, backward_carries, backward_outputs),
        tuple(inputs_read),
        tuple(outputs_read),
        tuple(histories),
        backward_outputs.index(d_products),
        tuple(map(backward_outputs.index, d_inputs)),
    )


def _with_gradients(
    cell: Cell, values: Values[Array], d_carries: list[Array], d_outputs: list[Array]
) -> tuple[tuple[list[Array], ...], Values[Array]]:
    def differentiable(floats: Values[Array]) -> tuple[list[Array], ...]:
        return tuple(map(list, cell(floats._replace(flags=values.flags))))

    results, pull = jax.vjp(differentiable, values._replace(flags=()))
    return results, pull((d_carries, d_outputs))[0]


def _group(nodes: Sequence[int], signature: Signature) -> list[Slices]:
    remaining = iter(nodes)
    return [tuple(itertools.islice(remaining, stream.slices)) for stream in signature.inputs]


def _choose_residuals(
    graph: Graph, roots: list[int], primal: set[int], free: list[int]
) -> list[int]:
    """The forward values that the backward step reads and cannot recompute from `free` ones."""
    wanted = graph.ancestors(roots, stop=primal) & primal
    available, residuals = set(free), []
    for index in sorted(primal):
        node = graph.nodes[index]
        if node.op != "argument" and available.issuperset(node.args):
            available.add(index)
        elif index in wanted and index not in available:
            widened = node.op == "convert" and node.dtype == FLOAT32
            residuals.append(node.args[0] if widened else index)
            available |= {index, residuals[-1]}
    return residuals


def _extract(
    graph: Graph,
    signature: Signature,
    arguments: Values[int],
    carries: Sequence[int],
    outputs: Sequence[Slices],
) -> Step:
    """The part of `graph` between the nodes that a step is given and those that it returns."""
    step, moved = Graph(), {}
    given = zip(jax.tree.leaves(arguments), jax.tree.leaves(signature.dtypes), strict=True)
    leaves = [(index, step.argument(dtype)) for index, dtype in given]
    for index, leaf in leaves:
        moved[index] = step.convert(leaf, graph.nodes[index].dtype)
    for index in sorted(graph.ancestors([*carries, *itertools.chain(*outputs)], stop=moved)):
        if index not in moved:
            node = replace(
                graph.nodes[index], args=tuple(moved[i] for i in graph.nodes[index].args)
            )
            moved[index] = step.add(node.op, node.args, node.dtype, node.value)
    return Step(
        signature,
        tuple(step.nodes),
        tuple(moved[index] for index in carries),
        tuple(tuple(moved[index] for index in slices) for slices in outputs),
    )
