"""Constant folding for ONNX: evaluates what depends only on stored tensors, within a budget."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from .arrays import unwrapped
from .onnx_graphs import OnnxNode, OnnxValue, ancestry, sources_first

_RANDOM = ("Random", "Bernoulli", "Multinomial")
# The budget counts elements. It grows with each stored one, so that large models are read too.
_BUDGET_PER_STORED_ELEMENT = 16
_LEAST_COST_OF_A_NODE = 2**10
_MAX_SHAPE_OPERAND = 64  # A longer operand is data, which shape inference need not see.


class NotConstantError(ValueError):
    """A value cannot be folded. The message says what it depends on."""


class Constants:
    def __init__(self, model: onnx.ModelProto, budget: int) -> None:
        self._opsets = {each.domain: each.version for each in model.opset_import}
        self._opsets.setdefault("", self._opsets.get("ai.onnx", onnx.defs.onnx_opset_version()))
        self._budget = budget
        self._results: dict[OnnxValue, Any] = {}
        self._outputs: dict[OnnxNode, dict[str, Any]] = {}

    def evaluate(self, value: OnnxValue) -> Any:
        for each in sources_first(ancestry(value, self._sources)):
            if each not in self._results:
                try:
                    self._results[each] = self._compute(each)
                except ValueError as error:  # It is raised later, unless its branch is not taken.
                    self._results[each] = error
        return self._result(value)

    def _result(self, value: OnnxValue) -> Any:
        if isinstance(result := self._results[value], ValueError):
            raise result
        return result

    def _sources(self, value: OnnxValue) -> list[OnnxValue]:
        if not (node := value.maker):
            return []
        return node.operands + (_branch_results(node, value) if _is_if(node) else [])

    def _compute(self, value: OnnxValue) -> Any:
        if value.name in value.graph.initializers:
            return self._load(repr(value.name), value.graph.initializers[value.name])
        if not (node := value.maker):
            kind = "the input" if value.is_input else "the sparse or undefined value"
            raise NotConstantError(f"{kind} {value.name!r}")
        if _is_if(node):
            condition, if_true, if_false = self._sources(value)
            return self._result(if_true if self._result(condition) else if_false)
        if node not in self._outputs:
            self._outputs[node] = self._run(node, self._operands(node))
        return self._outputs[node][value.name]

    def _operands(self, node: OnnxNode) -> dict[str, Any]:
        return {each.name: self._result(each) for each in node.operands}

    def _load(self, label: str, tensor: onnx.TensorProto) -> np.ndarray:
        array = unwrapped(label, tensor)
        self._budget += _BUDGET_PER_STORED_ELEMENT * array.size
        return array

    def _spend(self, node: OnnxNode, elements: int) -> None:
        if (cost := max(elements, _LEAST_COST_OF_A_NODE)) > self._budget:
            raise NotConstantError(f"{node}, which is too costly to evaluate")
        self._budget -= cost

    def _run(self, node: OnnxNode, operands: Mapping[str, Any]) -> dict[str, Any]:
        if node.subgraphs or node.proto.op_type.startswith(_RANDOM):
            raise NotConstantError(str(node))
        for attribute in node.proto.attribute:
            if attribute.HasField("t"):
                self._load(str(node), attribute.t)  # This raises for external data.
        try:
            model = self._model_of(node.proto, operands)
            inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.output
            sizes = [math.prod(guessed_shape(each.type)) for each in inferred]
            # A size that only the data decides is taken to be that of the operands.
            is_known = all(_has_static_shape(each.type) for each in inferred)
            self._spend(node, sum(sizes) + (0 if is_known else size_of(list(operands.values()))))
            with np.errstate(all="ignore"):
                outputs = ReferenceEvaluator(model).run(None, dict(operands))
        except NotConstantError:
            raise
        except Exception as error:  # An operator may raise anything.
            raise NotConstantError(f"{node}, which onnx cannot evaluate: {error}") from error
        return {each.name: output for each, output in zip(inferred, outputs, strict=True)}

    def _model_of(self, node: onnx.NodeProto, operands: Mapping[str, Any]) -> onnx.ModelProto:
        """Wraps a node in a model, or the evaluator would use its operator's newest version."""
        inputs = [helper.make_value_info(name, _type_of(each)) for name, each in operands.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        shapes = [
            numpy_helper.from_array(np.asarray(each), name)
            for name, each in operands.items()
            if not isinstance(each, list) and each.size <= _MAX_SHAPE_OPERAND
        ]
        opsets = dict(self._opsets)
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            opsets[""] = max(opsets[""], 19)  # the first that onnx evaluates, and a superset
        return helper.make_model(
            helper.make_graph([node], "constant", inputs, outputs, shapes),
            opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
        )


def guessed_shape(declared: onnx.TypeProto) -> list[int]:
    """Guesses a shape. An unknown size is 1, and an unknown rank is 3, as a recurrent node's X."""
    if not declared.tensor_type.HasField("shape"):
        return [1, 1, 1]
    return [max(each.dim_value, 1) for each in declared.tensor_type.shape.dim]


def size_of(result: Any) -> int:
    """Counts the elements of a tensor, or of all tensors in an ONNX sequence, which is a list."""
    return sum(map(size_of, result)) if isinstance(result, list) else np.size(result)


def _has_static_shape(declared: onnx.TypeProto) -> bool:
    tensor = declared.tensor_type
    return tensor.HasField("shape") and all(each.HasField("dim_value") for each in tensor.shape.dim)


def _type_of(operand: Any) -> onnx.TypeProto:
    if not isinstance(operand, list):
        element = helper.np_dtype_to_tensor_dtype(operand.dtype)
        return helper.make_tensor_type_proto(element, operand.shape)
    element = helper.np_dtype_to_tensor_dtype(operand[0].dtype if operand else np.dtype("float32"))
    return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))


def _is_if(node: OnnxNode) -> bool:
    return node.subgraphs.keys() == {"then_branch", "else_branch"}


def _branch_results(node: OnnxNode, value: OnnxValue) -> list[OnnxValue]:
    position = list(node.proto.output).index(value.name)
    branches = node.subgraphs["then_branch"], node.subgraphs["else_branch"]
    return [
        graph.value(each.name)
        for graph in branches
        for each in graph.proto.output[position : position + 1]
    ]
