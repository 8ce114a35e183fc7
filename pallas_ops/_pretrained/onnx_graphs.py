"""Finds the nodes of an ONNX model at any depth, and evaluates their constant inputs."""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx.reference import ReferenceEvaluator

from .arrays import unwrapped

_RANDOM = ("Random", "Bernoulli", "Multinomial")


class NotConstantError(Exception):
    """Its text says what the value depends on."""


class Graph:
    """A graph can read the values of those around it."""

    def __init__(
        self, proto: onnx.GraphProto, opsets: dict[str, int], outer: "Graph | None" = None
    ) -> None:
        self._proto, self._opsets, self._outer = proto, opsets, outer
        self._initializers = {each.name: each for each in proto.initializer}
        self._makers = {name: node for node in proto.node for name in node.output}
        self._inputs = {each.name for each in proto.input}
        self._known: dict[str, Any] = {}

    def nodes(self) -> Iterator[tuple[onnx.NodeProto, "Graph"]]:
        """Each with the graph that holds it."""
        for node in self._proto.node:
            yield node, self
            for inner in _subgraphs(node):
                yield from Graph(inner, self._opsets, self).nodes()

    def maker(self, name: str) -> onnx.NodeProto | None:
        return self._owner(name)._makers.get(name)

    def constant(self, name: str) -> Any:
        return self._owner(name)._own_constant(name)

    def _owner(self, name: str) -> "Graph":
        is_own = name in self._initializers or name in self._makers or name in self._inputs
        return self if is_own or self._outer is None else self._outer._owner(name)

    def _own_constant(self, name: str) -> Any:
        if name in self._initializers:
            return unwrapped(repr(name), self._initializers[name])
        if name not in self._makers:
            kind = "the input" if name in self._inputs else "the sparse or undefined value"
            raise NotConstantError(f"{kind} {name!r}")
        if name not in self._known:
            node = self._makers[name]
            self._known.update(zip(node.output, self._evaluate(node), strict=False))
        return self._known[name]

    def _evaluate(self, node: onnx.NodeProto) -> list[Any]:
        described = f"the {node.op_type} node that makes {node.output[0]!r}"
        if _subgraphs(node) or node.op_type.startswith(_RANDOM):
            raise NotConstantError(described)
        for attribute in node.attribute:
            if attribute.HasField("t"):
                unwrapped(described, attribute.t)  # refuses external data before it is opened
        inputs = {name: self.constant(name) for name in node.input if name}
        untyped = onnx.helper.make_empty_tensor_value_info
        # Given a bare node, the evaluator would take the newest version of its operator.
        graph = onnx.helper.make_graph(
            [node], "constant", list(map(untyped, inputs)), list(map(untyped, node.output))
        )
        opsets = dict(self._opsets)
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            opsets[""] = max(opsets[""], 19)  # the first that onnx evaluates, and a superset
        try:
            return list(ReferenceEvaluator(graph, opsets).run(None, inputs))
        except Exception as error:  # an operator may raise anything
            raise NotConstantError(f"{described}, which onnx cannot evaluate: {error}") from error


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    single = [each.g for each in node.attribute if each.HasField("g")]
    return single + [graph for each in node.attribute for graph in each.graphs]
