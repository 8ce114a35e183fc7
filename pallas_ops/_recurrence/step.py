"""Compiles a cell into the steps that kernels run: forward, forward for training, and backward."""

import functools
import itertools
import threading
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


def compile_training(
    cell: Cell, signature: Signature, used: Sequence[bool] | None = None
) -> Training:
    """`used` says which floating-point carries and outputs have a cotangent. None is all.

    The forward step does not depend on it, since that runs before the loss is known.
    """
    derivative = _derivative(cell, signature)
    return derivative.training(derivative.whole if used is None else derivative.of_part(used))


class _Gradients(NamedTuple):
    """The nodes that one choice of cotangents leads to."""

    live: tuple[bool, ...]  # which floating-point carries and outputs have one
    carries: Slices  # of the backward step
    inputs: tuple[Slices, ...]
    products: tuple[int, ...]  # with transposed weights, in order


class _Derivative:
    """One graph of a cell and its gradients, and the values that pass from one to the other."""

    def __init__(self, cell: Cell, signature: Signature) -> None:
        self.cell, self.signature, self.graph = cell, signature, Graph()
        graph, streams = self.graph, compile_forward(cell, signature).output_streams
        self.carry_dtypes = list(filter(is_float, signature.carries))
        self.output_dtypes = [each.dtype for each in streams if is_float(each.dtype)]
        self.values: Values[int] = jax.tree.map(graph.argument, signature.dtypes)
        self.d_carries = [graph.cotangent(FLOAT32) for _ in self.carry_dtypes]
        self.sums = [graph.cotangent(FLOAT32) for each in signature.constants if is_float(each)]
        self.d_outputs = [graph.cotangent(dtype) for dtype in self.output_dtypes]
        self.cotangents = [*self.d_carries, *self.d_outputs]
        (self.carries, outputs), self.whole = self._trace((True,) * len(self.cotangents))
        self._parts = {self.whole.live: self.whole}

        store = self.store = _Store(graph, signature, self.values, self.carries, outputs)
        self.operands = {}
        for weights in (graph.nodes[each].value for each in self.whole.products):
            product = graph.nodes[graph.products["product", weights]]
            self.operands[weights] = tuple(map(store.save, product.args))
        self.cut = store.cheapest_cut(_roots(self.whole), [*self.cotangents, *self.sums])
        at_hand = {*self.values.constants, *self.values.inputs, *self.values.flags}
        self.saved = {
            node: store.save(node, may_round=True) for node in self.cut if node not in at_hand
        }
        self.forward = _extract(
            graph, signature, self.values, self.carries, [(node,) for node in store.streams]
        )
        self.training = functools.cache(self._training)

    def of_part(self, used: Sequence[bool]) -> _Gradients:
        """A carry that the loss does not use still has a cotangent if a live result reads it."""
        nodes, cotangents = self.graph.nodes, set(self.cotangents)
        live = set(itertools.compress(self.cotangents, used))
        sources = {}
        for carry, gradient in zip(self.d_carries, self.whole.carries, strict=False):
            sources[carry] = ancestors(nodes, [gradient]) & cotangents
            # A custom rule may ignore its cotangent.
            if not sources[carry] and nodes[gradient] != Node("constant", (), FLOAT32):
                live.add(carry)
        while reached := {each for each in sources.keys() - live if sources[each] & live}:
            live |= reached
        key = tuple(each in live for each in self.cotangents)
        with _TRACING:
            if key not in self._parts:
                self._parts[key] = self._trace(key)[1]
        return self._parts[key]

    def _trace(self, live: tuple[bool, ...]) -> tuple[tuple[list[int], ...], _Gradients]:
        graph, signature = self.graph, self.signature
        dtypes = list(itertools.compress([*self.carry_dtypes, *self.output_dtypes], live))
        graph.products.clear()
        results, gradients = graph.trace(
            functools.partial(_with_gradients, self.cell, signature, live),
            (self.values, list(itertools.compress(self.cotangents, live))),
            (signature.dtypes, dtypes),
        )

        def converted(nodes: Iterable[int | None], dtype: np.dtype) -> Slices:
            return tuple(graph.convert(node, dtype) for node in nodes if node is not None)

        streams = zip(_group(gradients.inputs, signature), signature.inputs, strict=True)
        inputs = [converted(slices, each.dtype) for slices, each in streams if is_float(each.dtype)]
        pairs = zip(self.sums, converted(gradients.constants, FLOAT32), strict=True)
        sums = [graph.add("add", pair, FLOAT32) for pair in pairs]
        carries = *converted(gradients.carries, FLOAT32), *sums
        products = sorted(node for (op, _), node in graph.products.items() if op == "product_back")
        return results, _Gradients(live, carries, tuple(inputs), tuple(products))

    def _training(self, gradients: _Gradients) -> Training:
        nodes, signature, values = self.graph.nodes, self.signature, self.values
        reads = ancestors(nodes, _roots(gradients), stop=self.cut).intersection(self.cut)
        inputs = _group(values.inputs, signature)
        inputs_read = [i for i, slices in enumerate(inputs) if reads.intersection(slices)]
        saved = {node: each for node, each in self.saved.items() if node in reads}
        d_outputs = list(itertools.compress(self.d_outputs, gradients.live[len(self.d_carries) :]))
        stored = [self.store.streams[each.output] for each in saved.values()]
        backward_signature = Signature(
            matrices=tuple(each.transposed for each in signature.matrices),
            carries=(FLOAT32,) * len(gradients.carries),
            constants=signature.constants,
            inputs=(
                *(signature.inputs[i] for i in inputs_read),
                *(Stream(nodes[each].dtype, 1) for each in (*stored, *d_outputs)),
            ),
            flags=signature.flags,
        )
        streamed = [*(node for i in inputs_read for node in inputs[i]), *saved, *d_outputs]
        arguments = Values([*self.d_carries, *self.sums], values.constants, streamed, values.flags)
        products = [nodes[each] for each in gradients.products]
        outputs = list(dict.fromkeys([*(each.args for each in products), *gradients.inputs]))
        backward = _extract(
            self.graph,
            backward_signature,
            arguments,
            gradients.carries,
            outputs,
            gradients.products,
        )
        return Training(
            self.forward,
            backward,
            tuple(inputs_read),
            tuple(saved.values()),
            tuple((self.operands[each.value], outputs.index(each.args)) for each in products),
            tuple(map(outputs.index, gradients.inputs)),
        )


_derivative = functools.lru_cache(maxsize=256)(_Derivative)
_TRACING = threading.Lock()  # threads share a cached graph, to which tracing adds


def _roots(gradients: _Gradients) -> list[int]:
    return [*gradients.carries, *gradients.products, *itertools.chain(*gradients.inputs)]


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
    cell: Cell,
    signature: Signature,
    live: Sequence[bool],
    values: Values[Array],
    cotangents: list[Array],
) -> tuple[tuple[list[Array], ...], Values[Array | None]]:
    def differentiable(floats: Values[Array | None], weights: Array) -> tuple[list, tuple]:
        merged = jax.tree.map(lambda value, new: value if new is None else new, values, floats)
        results = _run(cell, signature, merged, weights)
        moving = [each for part in results for each in part if is_float(each.dtype)]
        return list(itertools.compress(moving, live)), results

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
