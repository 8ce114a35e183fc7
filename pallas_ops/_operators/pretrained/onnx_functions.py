"""Replaces the calls of an ONNX model's own functions by their bodies."""

from collections.abc import Iterable, Iterator, Mapping

import onnx
import onnx.inliner

from .onnx_graphs import subgraphs

_MAX_CALLS = 20_000  # Calls that nest can multiply without limit, even in a small file.


def inlined(original: onnx.ModelProto) -> onnx.ModelProto:
    """Inlines all calls. onnx's inliner ignores default attributes, so they are filled in first."""
    if not original.functions:
        return original
    model = onnx.ModelProto()
    model.CopyFrom(original)
    del model.functions[:]
    functions = {(each.domain, each.name, each.overload): each for each in original.functions}
    pending: list[tuple[onnx.NodeProto, tuple]] = [(node, ()) for node in _walk(model.graph.node)]
    while pending:
        call, callers = pending.pop()
        if (key := (call.domain, call.op_type, call.overload)) not in functions:
            continue
        if key in callers:
            raise ValueError(f"the model is not valid ONNX: function {call.op_type!r} calls itself")
        if len(model.functions) == _MAX_CALLS:
            raise ValueError(f"the model must make at most {_MAX_CALLS} calls of its functions")
        body = model.functions.add()
        body.CopyFrom(functions[key])
        body.overload = call.overload = f"{call.overload}#{len(model.functions)}"
        _move_opsets(body, model)
        arguments = {each.name: each for each in (*functions[key].attribute_proto, *call.attribute)}
        for node in _walk(body.node):
            _resolve_references(node, arguments)
            pending.append((node, (*callers, key)))
    try:
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the model's functions cannot be inlined: {error}") from None


def _walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node).values():
            yield from _walk(graph.node)


def _move_opsets(function: onnx.FunctionProto, model: onnx.ModelProto) -> None:
    """Moves a function's opsets to the model.

    The inliner skips a function whose versions differ, though ONNX requires that they agree.
    """
    imported = {each.domain for each in model.opset_import}
    model.opset_import.extend(each for each in function.opset_import if each.domain not in imported)
    del function.opset_import[:]


def _resolve_references(node: onnx.NodeProto, arguments: Mapping[str, onnx.AttributeProto]) -> None:
    """Fills in attribute references. An unset one is removed, so the operator's default applies."""
    for attribute in [each for each in node.attribute if each.ref_attr_name]:
        if attribute.ref_attr_name in arguments:
            name = attribute.name
            attribute.CopyFrom(arguments[attribute.ref_attr_name])
            attribute.name = name
        else:
            node.attribute.remove(attribute)
