"""Finds out whether an ONNX model stores an initial state, by evaluating it on made-up inputs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from .onnx_constants import Constants, NotConstantError, guessed_shape, size_of
from .onnx_graphs import OnnxGraph, OnnxNode, OnnxValue, ancestry, sources_first

_BUDGET = 2**24
# Among values that depend on the inputs, only small ones near the state are computed.
_MAX_TRACED_VALUES, _MAX_TRACED_SIZE = 256, 2**16
_INPUT_SCALES = 0, 1, -1, 1000, -1000  # The large ones cross thresholds, and 0 saturates nothing.
# These operators read only the shape or the dtype of their last operand.
_READ_ONLY_A_TYPE = "Shape", "Size", "CastLike", "EyeLike"


def is_stored(model: onnx.ModelProto, state: OnnxValue) -> bool:
    """Returns whether some element of the state is not 0, and is the same for every input."""
    types = functools.cache(lambda: _inferred_types(model))
    first, is_fixed = None, np.True_
    for scale in _INPUT_SCALES:
        trial = _Probe(model, state, scale, types)
        result = np.asarray(trial.evaluate(state))
        if not trial.varies(state):
            return bool(np.any(result != 0))
        first = result if first is None else first
        if result.shape != first.shape or result.size > _MAX_TRACED_SIZE:
            return False
        is_fixed = is_fixed & (result != 0) & (result == first)
        if not is_fixed.any():
            return False
    return True


class _Probe(Constants):
    """An evaluator that makes up the inputs, and any value that depends on them and is costly."""

    def __init__(
        self,
        model: onnx.ModelProto,
        state: OnnxValue,
        scale: int,
        types: Callable[[], dict[str, onnx.TypeProto]],
    ) -> None:
        super().__init__(model, _BUDGET)
        self._scale, self._types = scale, types
        self._random = np.random.default_rng(0)
        self._varying: dict[OnnxValue, bool] = {}
        nearest = [each for each in ancestry(state, _influences) if self.varies(each)]
        self._traced = set(nearest[:_MAX_TRACED_VALUES])

    def varies(self, value: OnnxValue) -> bool:
        """Whether a value depends on the contents of the model's inputs, not just their shapes."""
        if value not in self._varying:
            ancestors = ancestry(value, lambda it: [] if it in self._varying else _influences(it))
            for each in sources_first(ancestors):
                is_fed = each.is_input and not each.graph.holder
                varies = is_fed or any(self._varying[source] for source in ancestors[each])
                self._varying.setdefault(each, varies)
        return self._varying[value]

    def _sources(self, value: OnnxValue) -> list[OnnxValue]:
        if self.varies(value) and value not in self._traced:
            return []
        if value.is_input:
            return _influences(value)
        unread = self._unread_operand(value.maker) if value.maker else None
        return [each for each in super()._sources(value) if each != unread]

    def _compute(self, value: OnnxValue) -> Any:
        if not self.varies(value):
            return self._first_value(value)
        if value in self._traced:
            with contextlib.suppress(ValueError):
                return self._first_value(value)
        return self._made_up(value)

    def _first_value(self, value: OnnxValue) -> Any:
        """Computes a value. One that a loop carries takes its value in the first iteration."""
        if value.is_input and _is_carried(value) and (sources := _influences(value)):
            return self._result(sources[0])
        return super()._compute(value)

    def _unread_operand(self, node: OnnxNode) -> OnnxValue | None:
        """Returns a varying operand of which only the type is read, so it need not be computed."""
        read = _read_operands(node)
        return next((it for it in node.operands if it not in read and self.varies(it)), None)

    def _operands(self, node: OnnxNode) -> dict[str, Any]:
        unread = self._unread_operand(node)
        return {
            each.name: self._blank(each) if each == unread else self._result(each)
            for each in node.operands
        }

    def _spend(self, node: OnnxNode, elements: int) -> None:
        read = _read_operands(node)
        if not any(map(self.varies, read)):
            super()._spend(node, elements)
        elif max(elements, *(size_of(self._result(each)) for each in read)) > _MAX_TRACED_SIZE:
            raise NotConstantError(str(node))

    def _blank(self, value: OnnxValue) -> np.ndarray:
        """Returns zeros of the value's type, which take no memory."""
        declared = self._types().get(value.name, onnx.TypeProto())
        element = declared.tensor_type.elem_type or onnx.TensorProto.FLOAT
        zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(element))
        return np.broadcast_to(zero, guessed_shape(declared))

    def _made_up(self, value: OnnxValue) -> np.ndarray:
        blank = self._blank(value)
        # Integers stay within 1 of 0, since they may be indices.
        if blank.size > _MAX_TRACED_SIZE or blank.dtype.kind in "biu":
            return np.broadcast_to(np.array(np.sign(self._scale)).astype(blank.dtype), blank.shape)
        return np.array(self._scale * self._random.normal(size=blank.shape)).astype(blank.dtype)


def _read_operands(node: OnnxNode) -> list[OnnxValue]:
    return node.operands[:-1] if node.proto.op_type in _READ_ONLY_A_TYPE else node.operands


def _influences(value: OnnxValue) -> list[OnnxValue]:
    """Returns the values whose elements go directly into this one."""
    if node := value.maker:
        graphs = node.subgraphs.values()
        results = [graph.value(each.name) for graph in graphs for each in graph.proto.output]
        return _read_operands(node) + results
    if value.is_input and (loop := value.graph.holder):
        given = dict(zip(value.graph.inputs[::-1], loop.proto.input[::-1], strict=False))
        return [loop.graph.value(name)] if (name := given.get(value.name)) else []
    return []


def _is_carried(body_input: OnnxValue) -> bool:
    if not (loop := body_input.graph.holder):
        return False
    names = body_input.graph.inputs
    scanned = sum(each.i for each in loop.proto.attribute if each.name == "num_scan_inputs")
    carried = {"Loop": names[1:], "Scan": names[: len(names) - scanned]}
    return body_input.name in carried.get(loop.proto.op_type, [])


def _inferred_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    # The declared types must do for a model that is inconsistent, or too large to serialise.
    with contextlib.suppress(Exception):
        model = onnx.shape_inference.infer_shapes(model)
    main = OnnxGraph(model.graph)
    graphs = [main, *(inner for node in main.nodes() for inner in node.subgraphs.values())]
    return {
        each.name: each.type
        for graph in graphs
        for each in (*graph.proto.output, *graph.proto.value_info, *graph.proto.input)
    }
