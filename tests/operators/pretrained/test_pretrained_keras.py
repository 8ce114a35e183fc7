"""Keras's layers, lists and files, against Keras's own output."""

import os

import jax
import numpy as np
import pytest

import pallas_ops as po
from tests.support import ON_GPU, assert_close, assert_equal, normal

os.environ["KERAS_BACKEND"] = "jax"
keras, h5py = pytest.importorskip("keras"), pytest.importorskip("h5py")
layers = keras.layers

pytestmark = [pytest.mark.uninterpreted, pytest.mark.filterwarnings("ignore:.*destroy the mask")]
TOLERANCE = 3e-3 if ON_GPU else 1e-5
X = normal(0, (3, 5, 4))
MASK = np.array([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1], [1, 0, 0, 0, 0]], bool)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def make(kind, units=6, **options):
    if not kind.endswith("Cell"):
        options["return_sequences"] = True
    initializers = dict.fromkeys(["kernel", "recurrent", "bias"], 0.4)
    options |= {
        f"{k}_initializer": keras.initializers.RandomNormal(0, v) for k, v in initializers.items()
    }
    return getattr(layers, kind)(units, **options)


def built(layer):
    layer.build(X.shape)
    return layer


def outputs(operator, params, **flags):
    return getattr(po.reference, operator)(X, None, params, batch_first=True, **flags)[0]


@pytest.mark.parametrize(
    ("kind", "options", "operator", "flags"),
    [
        ("LSTM", {}, "lstm", {}),
        ("LSTM", {"use_bias": False}, "lstm", {"has_biases": False}),
        ("GRU", {}, "gru", {}),
        ("GRU", {"reset_after": False}, "gru", {"reset_after": False}),
        ("GRU", {"go_backwards": True}, "gru", {"reverse": True}),
        ("SimpleRNN", {}, "rnn_tanh", {}),
        ("SimpleRNN", {"activation": "relu"}, "rnn_relu", {}),
    ],
    ids=str,
)
def test_layer_its_cell_and_its_list(kind, options, operator, flags):
    layer, reset_after = make(kind, **options), flags.get("reset_after", True)
    expected = layer(X)[:, :: -1 if layer.go_backwards else 1]
    for source, framework in (layer, None), (layer.cell, None), (layer.get_weights(), "keras"):
        params = po.rnn_params(source, framework=framework, reset_after=reset_after)
        assert_close(outputs(operator, params, **flags), expected, TOLERANCE)


def test_masked_steps_repeat_the_last_output_in_keras():
    layer = make("LSTM", return_state=True)
    expected, *state = layer(X, mask=MASK)
    output, (h_n, c_n) = po.lstm(X, None, po.rnn_params(layer), batch_first=True, mask=MASK)
    assert_close([output, h_n[0], c_n[0]], [expected * MASK[..., None], *state], TOLERANCE)
    assert_equal(expected[0, 2], expected[0, 1])


def test_bidirectional_with_a_mask():
    layer = layers.Bidirectional(make("GRU", 2))  # two units, so biases look like kernels
    expected = layer(X, mask=MASK)
    for params in po.rnn_params(layer), po.rnn_params(layer.get_weights(), framework="keras"):
        assert_close(outputs("gru", params, bidirectional=True, mask=MASK), expected, TOLERANCE)


def test_backward_layer_with_no_bias_gets_zeros():
    backward = make("SimpleRNN", go_backwards=True, use_bias=False)
    layer = layers.Bidirectional(make("SimpleRNN"), backward_layer=backward)
    expected = layer(X)
    assert_close(outputs("rnn_tanh", po.rnn_params(layer), bidirectional=True), expected, TOLERANCE)


def test_stacked_cells():
    layer = layers.RNN([make("GRUCell", use_bias=False) for _ in range(3)], return_sequences=True)
    expected = layer(X)
    for params in po.rnn_params(layer), po.rnn_params(layer.get_weights(), framework="keras"):
        assert_close(outputs("gru", params, has_biases=False, num_layers=3), expected, TOLERANCE)


def test_models_and_their_files(tmp_path):
    both = layers.Bidirectional(make("LSTM"), name="bidirectional")
    hard = make("GRU", recurrent_activation="hard_sigmoid", name="hard")
    first = make("GRU", reset_after=False, use_bias=False, name="first")
    model = keras.Sequential([keras.Input(X.shape[1:]), both, hard, first, layers.Dense(2)])
    model.save(tmp_path / "model.h5")
    model.save_weights(tmp_path / "model.weights.h5")
    expected = both(X)
    with (
        h5py.File(tmp_path / "model.h5") as whole,
        h5py.File(tmp_path / "model.weights.h5") as bare,
    ):
        for source in model, whole, bare, whole["model_weights"]:
            params = po.rnn_params(source, prefix="bidirectional")
            assert_close(outputs("lstm", params, bidirectional=True), expected, TOLERANCE)
            with pytest.raises(ValueError, match=r"prefix must be one of .*bidirectional"):
                po.rnn_params(source)
        by_path = po.rnn_params({each.path: each for each in both.weights})
        jax.tree.map(assert_equal, by_path, params)
        for source in model, whole:
            with pytest.raises(ValueError, match=r"'hard' has recurrent_activation=.*hard_sigmoid"):
                po.rnn_params(source, prefix="hard")
            with pytest.raises(ValueError, match="pass reset_after=False"):
                po.rnn_params(source, prefix="first")


@pytest.mark.parametrize(("kind", "operator"), [("LSTM", "lstm"), ("GRU", "gru")])
def test_bfloat16_file(kind, operator, tmp_path):
    layer = layers.Bidirectional(make(kind, dtype="bfloat16"), dtype="bfloat16")
    model = keras.Sequential([keras.Input(X.shape[1:]), layer])
    model.save_weights(tmp_path / "model.weights.h5")
    with h5py.File(tmp_path / "model.weights.h5", "r+") as file:
        params = po.rnn_params(file)
        del file["layers/bidirectional/forward_layer/cell/vars/0"].attrs["dtype"]
        with pytest.raises(TypeError, match="vars/0' lost its dtype"):
            po.rnn_params(file)
    assert {each.dtype.name for each in params} == {"bfloat16"}
    jax.tree.map(assert_equal, params, po.rnn_params(layer))
    actual = outputs(operator, [each.astype("float32") for each in params], bidirectional=True)
    assert_close(actual, layer(X).astype("float32"), 3e-2)


class Clipped(layers.LSTMCell):
    def call(self, inputs, states, training=False):
        return super().call(inputs, [keras.ops.clip(each, -1, 1) for each in states])


def test_a_subclass_that_only_sets_options_is_read():
    class Small(layers.GRU):
        def __init__(self):
            super().__init__(2, return_sequences=True)

    layer = Small()
    expected = layer(X)
    assert_close(outputs("gru", po.rnn_params(layer)), expected, TOLERANCE)


def bidirectional(forward, backward):
    return built(layers.Bidirectional(forward, backward_layer=backward))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: make("LSTM"), "no weights yet"),
        (lambda: make("LSTM").get_weights(), "source is empty"),
        (lambda: make("LSTM", activation="relu"), r"activation='relu'.*po\.scan or po\.fuse"),
        (lambda: make("SimpleRNN", activation=None), r"activation=.*linear"),
        (lambda: built(make("GRU", reset_after=False)), r"reset_after=False here and to po\.gru"),
        (lambda: built(make("GRU", reset_after=False)).get_weights(), "pass reset_after=False"),
        (lambda: built(make("GRU", reset_after=False, use_bias=False)), "pass reset_after=False"),
        (lambda: layers.RNN(Clipped(6)), r"Clipped\.call"),
        (lambda: layers.ConvLSTM1D(2, 3), "ConvLSTM"),
        (lambda: layers.Bidirectional(make("GRU"), "sum"), "merge_mode='sum'"),
        (lambda: built(layers.RNN([make("GRUCell"), make("GRUCell", 2)])), r"H=6.*H=2"),
        (lambda: bidirectional(make("GRU"), make("LSTM", go_backwards=True)), r"GRU, H.*LSTM, H"),
        (lambda: bidirectional(make("GRU", go_backwards=True), make("GRU")), "go_backwards=True"),
        (
            lambda: bidirectional(
                make("SimpleRNN"), make("SimpleRNN", activation="relu", go_backwards=True)
            ),
            "mix of the activations",
        ),
        (lambda: built(make("LSTM")).get_weights() + [np.ones(6)] * 3, "peepholes"),
        (lambda: [*built(make("LSTM")).get_weights(), np.ones((6, 2))], r"got shapes .*\(6, 2\)"),
    ],
)
def test_refusal_names_its_cause(source, message):
    with pytest.raises(ValueError, match=message):
        po.rnn_params(source(), framework="keras")


def test_wrong_object_or_framework():
    with pytest.raises(TypeError, match="got Dense 'head'"):
        po.rnn_params(layers.Dense(2, name="head"))
    with pytest.raises(ValueError, match="framework must be 'keras' for a GRU, got 'torch'"):
        po.rnn_params(make("GRU"), framework="torch")
