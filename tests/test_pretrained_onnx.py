"""ONNX's LSTM, GRU and RNN, against ONNX Runtime's output."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po

from .support import ON_GPU, assert_close, assert_equal, normal

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
helper, from_array = onnx.helper, onnx.numpy_helper.from_array
make_node = helper.make_node

pytestmark = pytest.mark.uninterpreted
TOLERANCE = 3e-3 if ON_GPU else 1e-5
X, H, LENGTHS = normal(0, (5, 3, 4)), 6, np.int32([5, 2, 3])
OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]


def weights(kind="LSTM", sides=1):
    size = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * H
    shapes = {"W": (sides, size, 4), "R": (sides, size, H), "B": (sides, 2 * size)}
    return {name: normal(ord(name), shape, scale=0.4) for name, shape in shapes.items()}


def recurrent(kind="LSTM", inputs="X W R B", output="Y", **attributes):
    names = [each.strip("_") for each in inputs.split()]
    return make_node(kind, names, [output], **{"hidden_size": H} | attributes)


def graph_of(nodes, arrays=None, inputs=(), output="Y"):
    def floats(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)

    stored = [from_array(np.asarray(value), name) for name, value in (arrays or {}).items()]
    return helper.make_graph(nodes, "graph", list(map(floats, inputs)), [floats(output)], stored)


def model_of(nodes, arrays, inputs="X", opsets=OPSETS, **options):
    graph = graph_of(nodes, arrays, inputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **options)


def assert_runs_as(model, operator, params, **flags):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (expected,) = session.run(None, {"X": X})
    output, _ = getattr(po.reference, operator)(X, None, params, **flags)
    assert_close(output, expected.swapaxes(1, 2).reshape(5, 3, -1), TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "attributes", "operator", "flags"),
    [
        ("LSTM", {}, "lstm", {}),
        ("LSTM", {"direction": "bidirectional"}, "lstm", {"bidirectional": True}),
        ("GRU", {"direction": "reverse"}, "gru", {"reverse": True, "reset_after": False}),
        (
            "GRU",
            {"direction": "bidirectional", "linear_before_reset": 1},
            "gru",
            {"bidirectional": True},
        ),
        ("RNN", {}, "rnn_tanh", {}),
        ("RNN", {"activations": ["Relu"]}, "rnn_relu", {}),
    ],
    ids=str,
)
def test_node_and_mapping(kind, attributes, operator, flags, tmp_path):
    arrays = weights(kind, 1 + ("bidirectional" in flags))
    model = model_of([recurrent(kind, "X W R B L", **attributes)], arrays | {"L": LENGTHS})
    mapping = arrays | {"linear_before_reset": 0} | attributes
    np.savez(tmp_path / "node.npz", **mapping)
    for source in model, mapping, np.load(tmp_path / "node.npz"):
        params = po.rnn_params(source, reset_after=flags.get("reset_after", True))
        assert_runs_as(model, operator, params, lengths=LENGTHS, **flags)


def test_no_biases_and_peepholes_of_zero():
    arrays = weights() | {"P": np.zeros((1, 3 * H), np.float32)}
    del arrays["B"]
    model = model_of([recurrent(inputs="X W R _ _ _ _ P")], arrays)
    for params in po.rnn_params(model), po.rnn_params([arrays["W"], arrays["R"]], framework="onnx"):
        assert_runs_as(model, "lstm", params, has_biases=False)


def test_weights_that_the_graph_computes_from_outside_a_branch():
    """As exporters write them when they fold no constants, with an old operator set."""
    w, r, b = weights().values()
    outer = [
        make_node("Constant", [], ["half"], value=from_array(w[0].T.astype(np.float16))),
        make_node("Cast", ["half"], ["kernel"], to=onnx.TensorProto.FLOAT),
        make_node("DequantizeLinear", ["bytes", "scale"], ["R"]),
    ]
    inner = [
        make_node("Transpose", ["kernel"], ["matrix"]),
        make_node("Unsqueeze", ["matrix"], ["W"], axes=[0]),
        make_node("Split", ["b"], ["first", "second"], axis=1),
        make_node("Concat", ["second", "first"], ["B"], axis=1),
        recurrent(output="then"),
    ]
    branches = {
        "then_branch": graph_of(inner, output="then"),
        "else_branch": graph_of([make_node("Identity", ["X"], ["else"])], output="else"),
    }
    arrays = {"bytes": np.int8(50 * r), "scale": np.float32(0.02), "b": b, "yes": True}
    nodes = [*outer, make_node("If", ["yes"], ["Y"], **branches)]
    model = model_of(nodes, arrays, opsets=[helper.make_opsetid("", 11)])
    assert_runs_as(model, "lstm", po.rnn_params(model))


def test_node_in_a_function_takes_its_callers_attributes():
    node = recurrent("GRU", "x w r b", "y")
    node.attribute.append(helper.make_attribute_ref("linear_before_reset", onnx.AttributeProto.INT))
    function = helper.make_function(
        "local", "Encoder", "xwrb", "y", [node], OPSETS[:1], ["linear_before_reset"]
    )
    call = make_node("Encoder", "XWRB", "Y", domain="local", linear_before_reset=1)
    model = model_of([call], weights("GRU"), functions=[function])
    assert_runs_as(model, "gru", po.rnn_params(model))


def test_prefix_names_the_node():
    arrays = weights() | {"V": -weights()["W"]}
    nodes = [
        recurrent(name="/rnn/LSTM", output="first"),
        recurrent(inputs="X V R B", name="/rnn/LSTM_1"),
        recurrent(output="nameless"),
        *(recurrent(name="twin", output=each) for each in "ab"),
    ]
    model = model_of(nodes, arrays)
    with pytest.raises(ValueError, match="'/rnn/LSTM_1', 'nameless', 'twin#0', 'twin#1'"):
        po.rnn_params(model)
    first, second = (po.rnn_params(model, prefix=each) for each in ("/rnn/LSTM", "/rnn/LSTM_1"))
    assert_equal(first[0], -second[0])


def test_pytorch_export_gives_back_its_state_dict(tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, path = torch.nn.LSTM(4, H, bidirectional=True), str(tmp_path / "model.onnx")
    torch.onnx.export(module, torch.from_numpy(X), path, dynamo=False, do_constant_folding=False)
    jax.tree.map(assert_equal, po.rnn_params(onnx.load(path)), po.rnn_params(module.state_dict()))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_dtypes_are_kept(dtype):
    arrays = {name: each.astype(dtype) for name, each in weights("RNN").items()}
    model = model_of([recurrent("RNN")], arrays)
    for source in model, {each.name: each for each in model.graph.initializer}:
        params = po.rnn_params(source)
        assert {each.dtype for each in params} == {jnp.dtype(dtype)}
        assert_equal(params[1], arrays["R"][0])


def test_a_learned_initial_state_is_pointed_out():
    nodes = [
        make_node("Shape", ["X"], ["shape"]),
        make_node("Expand", ["learned", "shape"], ["h"]),
        recurrent(inputs="X W R B _ h zeros"),
    ]
    states = {"learned": normal(0, (1, 1, H)), "zeros": np.zeros((1, 3, H), np.float32)}
    with pytest.warns(UserWarning, match="initial_h that is not 0.*hx") as caught:
        po.rnn_params(model_of(nodes, weights() | states))
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("as_attribute", [False, True])
def test_external_data_is_not_opened(as_attribute, tmp_path, monkeypatch):
    arrays, nodes = weights(), [recurrent()]
    if as_attribute:
        nodes.insert(0, make_node("Constant", [], ["W"], value=from_array(arrays.pop("W"), "w")))
    monkeypatch.chdir(tmp_path)
    options = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model_of(nodes, arrays), "model.onnx", **options)
    with pytest.raises(ValueError, match="'W' is external data"):
        po.rnn_params(onnx.load("model.onnx", load_external_data=False))
    jax.tree.map(assert_equal, po.rnn_params(onnx.load("model.onnx")), po.rnn_params(weights()))


@pytest.mark.parametrize(
    ("kind", "attributes", "message"),
    [
        ("LSTM", {"clip": 3.0}, r"clip=3\.0.*po\.scan or po\.fuse"),
        ("LSTM", {"input_forget": 1}, "input_forget=1"),
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Tanh"]}, "activations=.*HardSigmoid"),
        ("RNN", {"activations": ["Sigmoid"]}, "activations=.*Sigmoid"),
        ("LSTM", {"hidden_size": 7}, "hidden_size=7, but R has H=6"),
        ("LSTM", {"direction": "bidirectional"}, "direction='bidirectional', but R has 1"),
        ("GRU", {"linear_before_reset": 0}, r"pass reset_after=False here and to po\.gru"),
    ],
)
def test_attribute_is_refused_in_a_node_and_in_a_mapping(kind, attributes, message):
    for source in (
        model_of([recurrent(kind, **attributes)], weights(kind)),
        weights(kind) | attributes,
    ):
        with pytest.raises(ValueError, match=message):
            po.rnn_params(source)


PEEPHOLES = weights() | {"P": normal(0, (1, 3 * H))}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (PEEPHOLES, r"peepholes \(P\).*po\.fuse"),
        (model_of([recurrent(inputs="X W R B _ _ _ P")], PEEPHOLES), r"node 'Y' has peepholes"),
        (weights("GRU"), "also has the node's 'linear_before_reset'"),
        (weights() | {"bias": 0}, "'bias' cannot be used"),
        (weights() | {"B": np.ones((1, 4 * H))}, r"B of source .*\(1, 48\), got \(1, 24\)"),
        ({name: each[0] for name, each in weights().items()}, r"R of source .*got \(24, 6\)"),
        (model_of([recurrent("RNN")], weights()), "gates of ONNX's RNN"),
        (model_of([recurrent(inputs="X V R B")], weights(), "XV"), "W of .*on the input 'V'"),
        (model_of([make_node("Relu", "X", "Y")], {}), "LSTM, GRU or RNN node, got none"),
        (
            model_of([recurrent("DynamicQuantizeLSTM", domain="com.microsoft")], weights()),
            r"operator com\.microsoft\.DynamicQuantizeLSTM",
        ),
        (
            model_of(
                [recurrent("RNN", direction="bidirectional", activations=["Tanh", "Relu"])],
                weights("RNN", 2),
            ),
            r"activations=\['Tanh', 'Relu'\]",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusal_names_its_cause(source, message):
    with pytest.raises(ValueError, match=message):
        po.rnn_params(source)
