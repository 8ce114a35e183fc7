"""One recurrent node of an `onnx.ModelProto`."""

import collections
import re
import warnings

import numpy as np
import onnx
import onnx.inliner

from . import onnx_weights
from .arrays import as_weight
from .directions import KINDS, Direction, variant
from .entries import choose
from .onnx_graphs import Graph, NotConstantError

_INPUTS = "X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"
# What exporters use to fit a stored state to the batch, or to a layer of the stack.
_REARRANGING = {"Cast", "Expand", "Identity", "Reshape", "Slice", "Split", "Tile", "Unsqueeze"}


def read(model: onnx.ModelProto, prefix: str) -> list[Direction]:
    found = _recurrent_nodes(model)
    if not found:
        raise ValueError(
            "the model must have an LSTM, GRU or RNN node, got none. A layer that was exported as "
            "separate products may keep PyTorch's names in {it.name: it for it in "
            "model.graph.initializer}"
        )
    chosen = choose(found, prefix)
    (node, graph), name = found[chosen], f"node {chosen!r}"
    if node.op_type not in KINDS.values() or node.domain not in ("", "ai.onnx"):
        raise variant(name, f"the operator {node.domain}.{node.op_type}")

    inputs = {role: value for role, value in zip(_INPUTS, node.input, strict=False) if value}
    weights = {}
    for role in filter(inputs.__contains__, onnx_weights.WEIGHTS):
        try:
            weights[role] = as_weight(f"{role} of {name}", graph.constant(inputs[role]))
        except NotConstantError as error:
            raise ValueError(
                f"{role} of {name} must be a constant, but depends on {error}. Pass a mapping of "
                "W, R, B and the node's attributes"
            ) from None
    attributes = {"direction": "forward", "linear_before_reset": 0}
    attributes |= {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    directions = onnx_weights.directions(name, weights, attributes)
    if KINDS[directions[0].gates] != node.op_type:
        raise ValueError(
            f"R of {name} must have the gates of ONNX's {node.op_type}, got {weights['R'].shape}"
        )
    for role in "initial_h", "initial_c":
        if role in inputs and _is_stored_state(graph, inputs[role]):
            warnings.warn(
                f"{name} has an {role} that is not 0, {inputs[role]!r}. It is no part of params: "
                "pass it to the layer in hx.",
                stacklevel=4,
            )
    return directions


def _recurrent_nodes(model: onnx.ModelProto) -> dict[str, tuple[onnx.NodeProto, Graph]]:
    """By name, or by first output for a node with none. Equal names are numbered."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    opsets = {each.domain: each.version for each in model.opset_import}
    opsets.setdefault("", opsets.get("ai.onnx", onnx.defs.onnx_opset_version()))
    by_name = collections.defaultdict(list)
    for node, graph in Graph(model.graph, opsets).nodes():
        if re.search("LSTM|GRU|RNN", node.op_type):
            by_name[node.name or next(filter(None, node.output), "")].append((node, graph))
    return {
        f"{name}#{number}" if len(nodes) > 1 else name: each
        for name, nodes in by_name.items()
        for number, each in enumerate(nodes)
    }


def _is_stored_state(graph: Graph, name: str) -> bool:
    try:
        return bool(np.any(graph.constant(name)))
    except NotConstantError:
        maker = graph.maker(name)
        if maker is None or maker.op_type not in _REARRANGING:
            return False
        return _is_stored_state(graph, maker.input[0])
