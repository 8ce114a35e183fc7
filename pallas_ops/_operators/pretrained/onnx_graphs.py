"""The nodes of an ONNX graph at any depth, and the values that connect them."""

import collections
import graphlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx

STANDARD_DOMAINS = "", "ai.onnx"


class OnnxGraph:
    """A graph or subgraph. A subgraph can also read the values of the graphs around it."""

    def __init__(self, proto: onnx.GraphProto, holder: "OnnxNode | None" = None) -> None:
        self.proto, self.holder = proto, holder
        self.initializers = {each.name: each for each in proto.initializer}
        self.inputs = [each.name for each in proto.input]
        self._nodes = [OnnxNode(each, self) for each in proto.node]
        self.makers = {name: node for node in self._nodes for name in node.proto.output}

    def nodes(self) -> Iterator["OnnxNode"]:
        for node in self._nodes:
            yield node
            for inner in node.subgraphs.values():
                yield from inner.nodes()

    def value(self, name: str) -> "OnnxValue":
        is_own = name in self.initializers or name in self.makers or name in self.inputs
        return OnnxValue(self, name) if is_own or not self.holder else self.holder.graph.value(name)


class OnnxNode:
    def __init__(self, proto: onnx.NodeProto, graph: OnnxGraph) -> None:
        self.proto, self.graph = proto, graph
        self.subgraphs = {name: OnnxGraph(each, self) for name, each in subgraphs(proto).items()}

    def __str__(self) -> str:
        return f"the {self.proto.op_type} node that makes {self.first_output!r}"

    @property
    def first_output(self) -> str:
        return next(filter(None, self.proto.output), "")

    @property
    def operands(self) -> list["OnnxValue"]:
        return [self.graph.value(name) for name in self.proto.input if name]


class OnnxValue(NamedTuple):
    graph: OnnxGraph
    name: str

    @property
    def maker(self) -> OnnxNode | None:
        return self.graph.makers.get(self.name)

    @property
    def is_input(self) -> bool:
        """Whether the value is an input of its graph, with no stored default."""
        return self.name in self.graph.inputs and self.name not in self.graph.initializers


def subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    """Returns a node's subgraphs, by the names of their attributes."""
    single = {each.name: each.g for each in node.attribute if each.HasField("g")}
    return single | {
        f"{each.name}[{number}]": graph
        for each in node.attribute
        for number, graph in enumerate(each.graphs)
    }


def ancestry(
    value: OnnxValue, sources: Callable[[OnnxValue], list[OnnxValue]]
) -> dict[OnnxValue, list[OnnxValue]]:
    """Returns the sources of a value and of each of its ancestors, with the nearest first."""
    found, pending = {}, collections.deque([value])
    while pending:
        if (each := pending.popleft()) not in found:
            found[each] = sources(each)
            pending += found[each]
    return found


def sources_first(ancestors: dict[OnnxValue, list[OnnxValue]]) -> list[OnnxValue]:
    try:
        return list(graphlib.TopologicalSorter(ancestors).static_order())
    except graphlib.CycleError as error:
        name = error.args[1][0].name
        raise ValueError(f"the model is not valid ONNX: {name!r} is computed from itself") from None
