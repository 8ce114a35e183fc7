"""ONNX's LSTM, GRU and RNN, against ONNX Runtime's output."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.support import ON_GPU, assert_close, assert_equal, normal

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


def referring(node, **references):
    kinds = {"direction": "STRING", "activations": "STRINGS", "clip": "FLOAT"}
    for name, target in references.items():
        kind = getattr(onnx.AttributeProto, kinds.get(name, "INT"))
        node.attribute.add(name=name, ref_attr_name=target, type=kind)
    return node


def function(name, nodes, overload="", opsets=OPSETS, **defaults):
    """A default of None declares an attribute that has no default."""
    required = [key for key, value in defaults.items() if value is None]
    optional = [helper.make_attribute(k, v) for k, v in defaults.items() if v is not None]
    return helper.make_function(
        "local", name, "XWRB", "Y", nodes, opsets, required, optional, overload=overload
    )


def call(name, output="Y", **attributes):
    return make_node(name, "XWRB", [output], domain="local", **attributes)


def gru_function(default, **options):
    node = referring(recurrent("GRU"), linear_before_reset="after")
    return function("Inner", [node], after=default, **options)


def outer_function(default):
    return function("Outer", [referring(call("Inner"), after="kind")], kind=default)


def branching(make_branch, output="Y"):
    """Returns an `If` whose branches each hold the node that makes the given name."""
    branches = {f"{it}_branch": graph_of([make_branch(it)], output=it) for it in ("then", "else")}
    return [
        make_node("Constant", [], ["yes"], value=from_array(np.array(True))),
        make_node("If", ["yes"], [output], **branches),
    ]


@pytest.mark.parametrize(
    ("node", "functions", "reset_after"),
    [
        (call("Inner"), [gru_function(1)], True),
        (call("Inner", after=0), [gru_function(1)], False),
        (call("Inner", after=1), [gru_function(None)], True),
        (call("Inner"), [gru_function(None)], False),
        (call("Outer"), [gru_function(0), outer_function(1)], True),
        (call("Outer"), [gru_function(1), outer_function(0)], False),
        (call("Outer"), [gru_function(1), outer_function(None)], True),
        (call("Inner", overload="b"), [gru_function(1, overload="b"), gru_function(0)], True),
        (call("Inner"), [gru_function(1, overload="b"), gru_function(0)], False),
        (call("Inner"), [gru_function(1, opsets=[helper.make_opsetid("", 16)])], True),
    ],
)
def test_node_in_a_function_takes_its_callers_attribute_or_the_default(
    node, functions, reset_after
):
    model = model_of([node], weights("GRU"), functions=functions)
    before = model.SerializeToString()
    params = po.rnn_params(model, reset_after=reset_after)
    assert_runs_as(model, "gru", params, reset_after=reset_after)
    assert model.SerializeToString() == before


def test_defaults_reach_into_subgraphs():
    inner = branching(lambda it: referring(recurrent("GRU", output=it), linear_before_reset="a"))
    outer = branching(lambda it: call("Inner", it))
    model = model_of(outer, weights("GRU"), functions=[function("Inner", inner, a=1)])
    assert_runs_as(model, "gru", po.rnn_params(model, prefix="then__2"))


def test_each_call_has_its_own_attributes():
    nodes = [call("Inner", "first", after=0), call("Inner")]
    model = model_of(nodes, weights("GRU"), functions=[gru_function(1)])
    assert_runs_as(model, "gru", po.rnn_params(model, prefix="Y"))
    with pytest.raises(ValueError, match="pass reset_after=False"):
        po.rnn_params(model, prefix="first")


@pytest.mark.parametrize(
    ("name", "value"), [("clip", 3.0), ("input_forget", 1), ("activations", ["Relu"] * 3)]
)
def test_a_default_that_makes_a_variant_is_refused(name, value):
    body = function("Inner", [referring(recurrent(), **{name: "setting"})], setting=value)
    with pytest.raises(ValueError, match=f"has {name}="):
        po.rnn_params(model_of([call("Inner")], weights(), functions=[body]))


def test_calls_that_never_end_are_refused():
    with pytest.raises(ValueError, match="'F' calls itself"):
        po.rnn_params(model_of([call("F")], {}, functions=[function("F", [call("F")])]))
    doubling = [function(f"F{i}", [call(f"F{i + 1}", it) for it in "aY"]) for i in range(40)]
    with pytest.raises(ValueError, match=r"at most \d+ calls"):
        po.rnn_params(model_of([call("F0")], {}, functions=doubling))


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


def parsed(text):
    return list(onnx.parser.parse_graph(f"graph () => () {{ {text} }}").node)


def with_state(text, role="initial_h"):
    """The text computes the state `h` from these tensors, `X`, its batch size, and `given`."""
    tensors = {
        "learned": normal(1, (1, 1, H)),
        "zero": np.zeros((1, 1, H), np.float32),
        "none": np.float32(0),
        "one": np.int64([1]),
        "huge": np.int64([1, 10**10, 1]),
        "three": np.int64(3),
        "yes": True,
    }
    sizes = "batch = Shape<start=1, end=2>(X) repeats = Concat<axis=0>(one, batch, one)"
    node = recurrent(inputs="X W R B _ h" if role == "initial_h" else "X W R B _ _ h")
    model = model_of([*parsed(f"{sizes} {text}"), node], weights() | tensors, inputs=())
    shapes = {"X": ["T", "batch", 4], "given": [1, 1, H]}
    model.graph.input.extend(helper.make_tensor_value_info(k, 1, v) for k, v in shapes.items())
    return model


def warnings_of(model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        params = po.rnn_params(model, **options)
    return params, [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize(
    ("text", "is_stored"),
    [
        ("h = Concat<axis=1>(zero, learned, zero)", True),
        ("a = Tanh(learned) h = Tile(a, repeats)", True),
        ("a = Expand(zero, repeats) h = Add(a, learned)", True),
        ("a = Expand(zero, repeats) h = Cos(a)", True),
        ("SHAPE h = ConstantOfShape<value=float[1] {2}>(a)", True),
        ("a = CastLike(learned, X) h = Expand(a, repeats)", True),
        ("a = Mul(X, none) b = ReduceSum<keepdims=0>(a) c = Add(b, learned) EXPAND", True),
        ("a = SequenceConstruct(zero, zero, learned) h = ConcatFromSequence<axis=1>(a)", True),
        (
            "c = If(yes) <then_branch = t () => (float[1,1,6] a) { a = Neg(learned) },"
            "else_branch = e () => (float[1,1,6] b) { b = Neg(given) }> EXPAND",
            True,
        ),
        ("h = Expand(zero, repeats)", False),
        ("SHAPE h = ConstantOfShape(a)", False),
        ("a = Expand(learned, repeats) h = Sub(a, a)", False),
        ("a = Expand(learned, repeats) h = Mul(a, none)", False),
        ("a = Concat<axis=0>(zero, learned) c, d = Split(a) EXPAND", False),
    ],
)
@pytest.mark.parametrize("role", ["initial_h", "initial_c"])
def test_a_state_is_pointed_out_if_it_changes_the_output(text, is_stored, role):
    text = text.replace("EXPAND", "h = Expand(c, repeats)")
    text = text.replace("SHAPE", "size = Shape<start=2>(zero) a = Concat<axis=0>(one, batch, size)")
    model = with_state(text, role)
    params, messages = warnings_of(model)
    assert [f"{role} that is not 0" in each for each in messages] == [True] * is_stored
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (expected,) = session.run(None, {"X": X, "given": normal(2, (1, 1, H))})
    output, _ = po.reference.lstm(X, None, params)
    assert np.allclose(output, expected[:, 0], atol=3e-3) != is_stored


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        ("h = Identity(given)", None),
        ("a = Add(given, learned) h = Sigmoid(a)", None),
        ("a = Sub(given, learned) h = Sign(a)", None),
        ("y, h = LSTM<hidden_size=6>(X, W, R, B)", None),
        ("h = unknown.Encoder(X, learned)", None),
        ("h = Expand(given, huge)", None),
        ("h = Concat<axis=1>(given, learned, given)", "is not 0"),
        ("a = unknown.Encoder(X) b = Shape(a) h = Expand(learned, b)", "is not 0"),
        ("a = unknown.Encoder(X) b = Shape(a) h = Expand(zero, b)", None),
        ("h = Expand(learned, huge)", "too costly"),
        ("h = Tile(learned, huge)", "too costly"),
        ("h = unknown.Decompress(learned)", "onnx cannot evaluate"),
        ("h = RandomNormalLike(zero)", "may not be 0"),
        ("a = Neg(h) h = Neg(a)", "computed from itself"),
    ],
)
def test_states_that_depend_on_inputs_or_cannot_be_evaluated(text, finding):
    model = with_state(text)
    model.graph.node[-1].name = "decoder"
    _, messages = warnings_of(model, prefix="decoder")
    assert len(messages) == bool(finding)
    assert all(finding in each for each in messages)


def test_a_long_chain_that_uses_each_value_twice():
    chain = " ".join(f"a{i + 1} = Max(a{i}, a{i})" for i in range(1100))
    with pytest.warns(UserWarning, match="initial_h that is not 0"):
        po.rnn_params(with_state(f"a0 = Neg(learned) {chain} h = Neg(a1100)"))


@pytest.mark.parametrize(("first", "count"), [("learned", 1), ("zero", 0), ("given", 0)])
def test_a_state_that_a_loop_carries(first, count):
    model = with_state(
        f"""last = Loop(three, yes, {first}) <body = body (i, go, carried) => (again, next) {{
            again = Identity(go)
            y, next = LSTM<hidden_size=6>(X, W, R, B, , carried)
        }}>"""
    )
    del model.graph.node[-1]
    assert ["is not 0" in each for each in warnings_of(model)[1]] == [True] * count


def test_weights_too_large_to_compute_are_refused():
    nodes = [make_node("Expand", ["V", "huge"], ["W"]), recurrent()]
    arrays = weights() | {"huge": np.int64([10**10, 1, 1])}
    arrays["V"] = arrays.pop("W")
    with pytest.raises(ValueError, match=r"W of .*Expand node .*too costly"):
        po.rnn_params(model_of(nodes, arrays))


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
        (weights() | {"bias": np.ones(H)}, "'bias' cannot be used"),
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
