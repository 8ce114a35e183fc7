"""Reads one recurrent node of an `onnx.ModelProto`."""

import collections
import re
import warnings

import onnx

from . import onnx_functions, onnx_states, onnx_weights
from .arrays import as_weight
from .directions import KINDS, Direction, variant
from .entries import choose
from .onnx_constants import Constants, NotConstantError
from .onnx_graphs import STANDARD_DOMAINS, OnnxGraph, OnnxNode, OnnxValue

_INPUTS = "X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"
_BUDGET_FOR_WEIGHTS = 2**27


def read(model: onnx.ModelProto, prefix: str) -> list[Direction]:
    model = onnx_functions.inlined(model)
    found = _recurrent_nodes(model)
    if not found:
        raise ValueError(
            "the model must have an LSTM, GRU or RNN node, got none. A layer that was exported as "
            "separate products may keep PyTorch's names in {it.name: it for it in "
            "model.graph.initializer}"
        )
    chosen = choose(found, prefix)
    node, graph, name = found[chosen].proto, found[chosen].graph, f"node {chosen!r}"
    if node.op_type not in KINDS.values() or node.domain not in STANDARD_DOMAINS:
        raise variant(name, f"the operator {node.domain}.{node.op_type}")

    given = zip(_INPUTS, node.input, strict=False)
    inputs = {role: graph.value(each) for role, each in given if each}
    weights, constants = {}, Constants(model, _BUDGET_FOR_WEIGHTS)
    for role in filter(inputs.__contains__, onnx_weights.WEIGHTS):
        try:
            weights[role] = as_weight(f"{role} of {name}", constants.evaluate(inputs[role]))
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
        if role in inputs and (finding := _state_warning(model, inputs[role])):
            warnings.warn(f"{name} has an {role} that {finding}", stacklevel=4)
    return directions


def _recurrent_nodes(model: onnx.ModelProto) -> dict[str, OnnxNode]:
    """Returns the recurrent nodes by name, or else by first output. Equal names are numbered."""
    by_name = collections.defaultdict(list)
    for node in OnnxGraph(model.graph).nodes():
        if re.search("LSTM|GRU|RNN", node.proto.op_type):
            by_name[node.proto.name or node.first_output].append(node)
    return {
        f"{name}#{number}" if len(nodes) > 1 else name: each
        for name, nodes in by_name.items()
        for number, each in enumerate(nodes)
    }


def _state_warning(model: onnx.ModelProto, state: OnnxValue) -> str | None:
    advice = "It is no part of params: pass it to the layer in hx."
    try:
        is_stored = onnx_states.is_stored(model, state)
    except ValueError as error:
        return f"may not be 0, {state.name!r}. {advice} The check stopped at {error}"
    return f"is not 0, {state.name!r}. {advice}" if is_stored else None
