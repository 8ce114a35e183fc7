import pickle
import types
from collections.abc import Mapping

import equinox as eqx
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict

import pallas_ops as po
from tests.rnn_support import Call
from tests.support import assert_close, assert_equal, normal

pytestmark = pytest.mark.uninterpreted
NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
PARAMS = Call(cell="lstm", layers=2, bidirectional=True).arrays()[2]
KEYS = [f"{name}_l{i}{side}" for i in range(2) for side in ("", "_reverse") for name in NAMES]
STATE = dict(zip(KEYS, PARAMS, strict=True))


def named(prefix):
    return {prefix + key: value for key, value in STATE.items()}


def assert_params(actual, expected):
    assert [each.dtype for each in actual] == [each.dtype for each in expected]
    jax.tree.map(assert_equal, actual, expected)


@pytest.mark.parametrize(
    ("source", "prefix"),
    [
        (STATE, ""),
        (dict(sorted(STATE.items(), reverse=True)), ""),
        (named("module.rnn.") | {"module.fc.weight": None, "steps": 3, 7: 7}, ""),
        (named("module.rnn.") | named("module.rnn2."), "module.rnn"),
        (named("rnn.") | {"rnn.0.weight_ih": None}, "rnn."),
        (named("encoder.lstm.") | named("decoder.lstm."), "encoder."),
        (named("encoder.rnn.") | named("decoder.rnn."), "enc"),
        (named("rnn1_a.") | named("rnn10."), "rnn1"),
        (named("rnn.") | {"rnn.norm.weight": None, "W": None, "R": None}, ""),
        ({"epoch": 3, "state_dict": named("rnn.")}, ""),
        (FrozenDict({"model": {"rnn": STATE}}), "model/rnn"),
        (types.MappingProxyType({"rnn": STATE}), ""),
        ({("model", "rnn", key): value for key, value in STATE.items()}, "model.rnn"),
        ({key: value.astype(">f4") for key, value in STATE.items()}, ""),
        ({key: value.tolist() for key, value in STATE.items()}, ""),
    ],
)
def test_mappings_as_people_have_them(source, prefix):
    assert_params(po.rnn_params(source, prefix=prefix), PARAMS)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cell_with_no_biases_keeps_its_dtype(dtype):
    params = [each.astype(jnp.dtype(dtype)) for each in PARAMS[:2]]
    assert_params(po.rnn_params({"cell.weight_hh": params[1], "cell.weight_ih": params[0]}), params)


def test_layers_are_ordered_by_number():
    source = {f"{name}_l{i}": np.full((1, 1), float(i)) for i in range(12) for name in NAMES[:2]}
    assert [each.item() for each in po.rnn_params(dict(sorted(source.items())))[::2]] == list(
        range(12)
    )


def test_npz_is_never_unpickled(tmp_path, monkeypatch):
    np.savez(tmp_path / "good", config=np.array({"lr": 1}), **STATE)
    np.savez(tmp_path / "bad", **STATE | {"bias_hh_l1": np.array([None])})
    np.savez(tmp_path / "void", **STATE | {"bias_hh_l1": np.ones(32, jnp.bfloat16)})
    monkeypatch.delattr(pickle, "load")
    assert_params(po.rnn_params(np.load(tmp_path / "good.npz")), PARAMS)
    assert_params(po.rnn_params(np.load(tmp_path / "good.npz", allow_pickle=True)), PARAMS)
    for allow_pickle in False, True:
        with pytest.raises(ValueError, match="'bias_hh_l1' cannot be read"):
            po.rnn_params(np.load(tmp_path / "bad.npz", allow_pickle=allow_pickle))
    with pytest.raises(TypeError, match="'bias_hh_l1' lost its dtype"):
        po.rnn_params(np.load(tmp_path / "void.npz"))
    with pytest.raises(TypeError, match=r"source must be a mapping.*np\.load\(path\).*got str"):
        po.rnn_params(str(tmp_path / "good.npz"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_torch_tensors_are_copied(dtype):
    torch = pytest.importorskip("torch")
    module = torch.nn.GRU(3, 5, 2, dtype=getattr(torch, dtype))
    expected = [
        each.detach().float().numpy().astype(jnp.dtype(dtype)) for each in module.parameters()
    ]
    params = po.rnn_params(dict(module.named_parameters()))
    module.reset_parameters()
    assert_params(params, expected)


def test_what_pytorch_puts_in_place_of_a_weight_is_named():
    torch = pytest.importorskip("torch")
    from torch.nn.utils import parametrizations, prune

    normed = parametrizations.weight_norm(torch.nn.LSTM(3, 5), "weight_hh_l0")
    with pytest.raises(ValueError, match=r"'parametrizations\.weight_hh_l0\.original0'"):
        po.rnn_params(normed.state_dict())
    pruned = prune.l1_unstructured(torch.nn.GRU(3, 5), "bias_ih_l0", 0.5)
    with pytest.raises(ValueError, match=r"'bias_ih_l0_orig'.*pruning"):
        po.rnn_params(pruned.state_dict())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rnn.bias_hh_l1": None}, ValueError, r"no entry 'rnn\.bias_hh_l1'"),
        ({"rnn.weight_ih_l3": PARAMS[0]}, ValueError, r"no entry 'rnn\.weight_ih_l2'"),
        ({"rnn.weight_hr_l0": PARAMS[0]}, ValueError, r"'rnn\.weight_hr_l0'.*\(8, 8\), got"),
        ({"rnn.weight_hh_l0_v": PARAMS[1]}, ValueError, r"'rnn\.weight_hh_l0_v'.*weight_norm"),
        ({"rnn.weight_ch_l0": PARAMS[2]}, ValueError, r"'rnn\.weight_ch_l0' cannot be used"),
        ({"rnn._all_weight_values.0.param": ()}, ValueError, r"values\.0\.param'.*quantized"),
        ({"rnn": {"bias_ih_l0": PARAMS[2]}}, ValueError, r"2 entries whose name is 'rnn\.bias_ih"),
        ({"rnn.weight_hh_l0_orig": PARAMS[1]}, ValueError, r"'rnn\.weight_hh_l0_orig'.*pruning"),
        ({"rnn.weight_ih": PARAMS[0]}, ValueError, r"'rnn\.weight_ih' is a cell's entry"),
        ({"rnn.weight_hh_l0": PARAMS[1].T}, ValueError, r"'rnn\.weight_hh_l0'.*got \(8, 32\)"),
        ({"rnn.weight_ih_l0": PARAMS[2]}, ValueError, r"'rnn\.weight_ih_l0' must be a matrix"),
        ({"rnn.weight_ih_l1": PARAMS[1]}, ValueError, r"'rnn\.weight_ih_l1'.*\(32, 16\), got"),
        ({"rnn.bias_ih_l0": np.ones(32, "int8")}, TypeError, r"'rnn\.bias_ih_l0'.*got int8"),
        (named("other."), ValueError, r"prefix must be one of \['other\.', 'rnn\.'\], got ''"),
        (dict.fromkeys(named("rnn.")), ValueError, "names such as 'weight_ih_l0'"),
    ],
)
def test_bad_entry_is_named(changes, error, message):
    source = {key: value for key, value in (named("rnn.") | changes).items() if value is not None}
    with pytest.raises(error, match=message):
        po.rnn_params(source)


HH = STATE["weight_hh_l0"]
DROPPED = STATE | {"weight_hh_l0": HH * (HH > 0) * 2}
WITHOUT_HH = {key: value for key, value in STATE.items() if key != "weight_hh_l0"}


@pytest.mark.parametrize("prefix", ["", "rnn", "rnn.module."])
@pytest.mark.parametrize(
    "wrapper",
    [
        {"weight_hh_l0_raw": HH, "module": DROPPED},
        {"weight_hh_l0_raw": HH, "module": WITHOUT_HH},
        {"weight_hh_l0_raw": HH, "weight_hh_l0": 0 * HH, "module": DROPPED},
        {"weight_hh_l0_raw": HH, "module.lstm": DROPPED},
        {"module_weight_hh_l0_raw": HH, "module": DROPPED},
        {"raw_weight_hh_l0": HH, "module": DROPPED},
        {"raw_weights.weight_hh_l0": HH, "module": DROPPED},
        {"module": DROPPED | {"weight_hh_l0_raw": HH}},
        {"module": WITHOUT_HH | {"weight_hh_l0_raw": HH}},
        {f"{k}_raw": v for k, v in STATE.items()} | {f"module.{k}": -v for k, v in STATE.items()},
    ],
)
def test_weight_dropout_gives_the_raw_weight(wrapper, prefix):
    assert_params(po.rnn_params({"rnn": wrapper}, prefix=prefix), PARAMS)


def test_a_raw_weight_goes_to_its_own_layer_only():
    other = {key: -value for key, value in STATE.items()}
    wrapper = {"weight_hh_l0_raw": HH, "module": DROPPED}
    source = {"rnn1": wrapper, "rnn10": other, "same_module": DROPPED}
    assert_params(po.rnn_params(source, prefix="rnn10"), list(other.values()))
    assert_params(po.rnn_params(source, prefix="same_module"), PARAMS)


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ({"weight_hh_l0_raw": HH, "other": DROPPED}, r"'rnn\.weight_hh_l0_raw' .* of one of"),
        ({"weight_hh_l0_orig": HH}, r"'rnn\.weight_hh_l0_orig' cannot be used"),
        ({"weight_hh_l0_raw": HH.T}, r"'rnn\.weight_hh_l0_raw' must have shape"),
    ],
)
def test_a_wrappers_weight_that_cannot_be_used_is_named(wrapper, message):
    with pytest.raises(ValueError, match=message):
        po.rnn_params({"rnn": wrapper | {"module": DROPPED}}, prefix="rnn.module.")


@pytest.mark.parametrize(
    "value", [0.5, True, None, "orthogonal", [0.1, 0.2], (32, 8), np.float32(1), np.ndarray]
)
def test_hyperparameters_are_not_layers(value, tmp_path):
    names = "weight_hh_dropout", "bias_ih", "weight_hh_l0_dropout"
    settings = dict.fromkeys(names, value)
    assert_params(po.rnn_params({"state_dict": STATE, "hyper_parameters": settings}), PARAMS)
    flat = STATE | {f"hparams.{name}": value for name in names} | {"weight_hh_dropout": value}
    assert_params(po.rnn_params(flat), PARAMS)
    np.savez(tmp_path / "flat", **{k: v if v is not np.ndarray else None for k, v in flat.items()})
    assert_params(po.rnn_params(np.load(tmp_path / "flat.npz")), PARAMS)
    with pytest.raises(ValueError, match="must have arrays with names such as"):
        po.rnn_params({"hyper_parameters": settings})


def test_hyperparameters_are_not_another_frameworks_layer():
    cell = {"kernel": PARAMS[0].T, "recurrent_kernel": PARAMS[1].T, "units": 8}
    settings = {"W": 3, "R": 2, "w_h": [640, 480], "recurrent_kernel": "eye", "weight_hh": 0.5}
    assert_params(po.rnn_params({"cell": cell, "config": settings}), PARAMS[:2])


def test_a_cells_biases_may_be_none():
    source = dict(zip(NAMES, [*PARAMS[:2], None, None], strict=True))
    assert_params(po.rnn_params(source), PARAMS[:2])


@pytest.mark.parametrize(
    "name",
    [
        "rnn/basic_lstm_cell/kernel:0",
        "rnn/multi_rnn_cell/cell_0/lstm_cell/kernel",
        "bidirectional_rnn/fw/basic_rnn_cell/weights",
        "rnn/gru_cell/gates/kernel",
        "encoder/gates/kernel",
        "RNN/BasicLSTMCell/Linear/Matrix",
        "RNN/LSTMCell/W_0",
        "cudnn_lstm/opaque_kernel",
    ],
)
def test_tensorflow_1_names_are_recognised(name):
    source = {name: np.ones((12, 32))}
    for each, prefix in (source, ""), (source | named("torch."), name.split("/")[0]):
        with pytest.raises(ValueError, match=f"'{name}' looks like .*TensorFlow 1"):
            po.rnn_params(each, prefix=prefix)
    assert_params(po.rnn_params(source | STATE), PARAMS)


def test_tensorflow_1_is_suggested_for_a_kernel_with_no_telling_name():
    with pytest.raises(ValueError, match=r"If 'kernel' is a fused kernel.*TensorFlow 1"):
        po.rnn_params({"kernel": np.ones((12, 32)), "bias": np.ones(32)})


@pytest.mark.parametrize("framework", ["keras", "torch", "onnx"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(12, 32), 32],
        [32, (12, 32)],
        [(12, 8), 8],
        [(12, 16), 16, (12, 8), 8],
        [(12, 32), 32, (16, 32), 32, (16, 32), 32],
        [(7, 32), 32, 8, 8, 8, (8, 3)],
        [(100, 4), (12, 32), 32],
        [448],
    ],
    ids=str,
)
def test_tensorflow_1_lists_are_recognised(shapes, framework):
    with pytest.raises(ValueError, match="fused kernel of one of TensorFlow 1"):
        po.rnn_params([np.ones(each) for each in shapes], framework=framework)


@pytest.mark.parametrize(("kind", "size"), [("CuDNNLSTM", 32), ("CuDNNGRU", 24)])
def test_cudnn_layers_are_recognised(kind, size):
    shapes = {"kernel:0": (4, size), "recurrent_kernel:0": (8, size), "bias:0": 2 * size}
    arrays = {name: np.ones(shape) for name, shape in shapes.items()}
    for source in {"layer": arrays}, [*arrays.values()], [*arrays.values()] * 2:
        with pytest.raises(ValueError, match=kind):
            po.rnn_params(source, framework="keras")


def test_a_bias_under_another_name_is_not_dropped():
    with pytest.raises(ValueError, match="'bias' cannot be used"):
        po.rnn_params({"weight_ih": PARAMS[0], "weight_hh": PARAMS[1], "bias": PARAMS[2]})


def test_prefix_does_not_end_inside_a_number():
    with pytest.raises(ValueError, match=r"one of \['rnn10\.', 'rnn2\.'\], got 'rnn1'"):
        po.rnn_params(named("rnn10.") | named("rnn2."), prefix="rnn1")


@pytest.mark.parametrize("prefix", ["", "rnn."])
def test_parametrized_biases_are_not_dropped(prefix):
    source = {prefix + key: STATE[key] for key in KEYS[:2]}
    source |= {f"{prefix}parametrizations.{key}.original": STATE[key] for key in KEYS[2:4]}
    with pytest.raises(ValueError, match=r"parametrizations\.bias_ih_l0\.original' cannot be used"):
        po.rnn_params(source, prefix=prefix)


def test_a_cell_has_its_own_prefix_to_itself():
    def cell(prefix):
        weights = {prefix + name: each for name, each in zip(NAMES, PARAMS, strict=False)}
        return weights | {f"{prefix}layernorm_h.weight": PARAMS[2], "fc.weight": None}

    with pytest.raises(ValueError, match=r"^'cell\.layernorm_h\.weight' cannot.*po\.fuse"):
        po.rnn_params(cell("cell."))
    assert_params(po.rnn_params(cell("")), PARAMS[:4])
    assert_params(po.rnn_params(cell("encoder_")), PARAMS[:4])


@pytest.mark.parametrize("biases", [True, False])
def test_projections_come_last_in_each_direction(biases):
    source = {}
    for layer, inputs in enumerate([5, 3]):
        shapes = dict(zip(NAMES[: 2 + 2 * biases], [(32, inputs), (32, 3), 32, 32], strict=False))
        for name, shape in (shapes | {"weight_hr": (3, 8)}).items():
            source[f"{name}_l{layer}"] = normal(len(source), shape)
    params = list(source.values())
    assert_params(po.rnn_params(dict(sorted(source.items()))), params)
    assert_params(po.rnn_params(params, framework="torch"), params)
    del source["weight_hr_l1"]
    with pytest.raises(ValueError, match="no entry 'weight_hr_l1'"):
        po.rnn_params(source)


def test_a_lazy_state_dict_loads_only_the_layer():
    class Lazy(Mapping):
        __iter__, __len__ = lambda _: iter([*KEYS, "fc.weight"]), lambda _: len(KEYS) + 1

        def __getitem__(self, key):
            loaded.append(key)
            return STATE[key]

    loaded = []
    assert_params(po.rnn_params(Lazy()), PARAMS)
    assert loaded == KEYS


def test_hdf5_is_read_without_opening_another_file(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as other:
        other.update(named("rnn/"))
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.update(named("model/rnn/"))
        file["elsewhere"] = h5py.ExternalLink("other.h5", "rnn")
        file["model/cycle"], file["dangling"] = file["model"], h5py.SoftLink("/nowhere")
        assert_params(po.rnn_params(file), PARAMS)
        del file["model/rnn/bias_hh_l0"]
        file["model/rnn/bias_hh_l0"] = h5py.ExternalLink("other.h5", "rnn/bias_hh_l0")
        with pytest.raises(ValueError, match="'model/rnn/bias_hh_l0' links to another file"):
            po.rnn_params(file)


GRU = dict(zip(NAMES, Call(cell="gru").arrays()[2], strict=True))


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (GRU, {"reset_after": False}, ValueError, r"pass reset_after=True here and to po\.gru"),
        (GRU, {"reset_after": "no"}, TypeError, "reset_after must be True or False"),
        (GRU, {"prefix": None}, TypeError, "prefix must be a string"),
        (GRU, {"framework": "tf"}, ValueError, "framework must be None or one of .*got 'tf'"),
        (GRU, {"framework": "keras"}, ValueError, "'recurrent_kernel'.*names of 'torch'"),
        (PARAMS, {}, ValueError, "framework must be one of .* for a list"),
        (PARAMS, {"framework": "torch", "prefix": "a"}, ValueError, "prefix must be empty"),
        (PARAMS[:7], {"framework": "torch"}, ValueError, "for each direction, got 7 arrays"),
        (PARAMS[:12], {"framework": "torch"}, ValueError, r"inputs .* got \[4, 4, 16\]"),
        (PARAMS[:2], {"framework": "keras"}, ValueError, r"recurrent kernel .* got \(32, 8\)"),
        (dict.fromkeys(["W", "R", "a.w_h"], PARAMS[0]), {}, ValueError, r"\['haiku', 'onnx'\]"),
    ],
)
def test_bad_argument(source, options, error, message):
    with pytest.raises(error, match=message):
        po.rnn_params(source, **options)


@pytest.mark.parametrize(
    ("kind", "operator"),
    [
        (nnx.LSTMCell, po.lstm),
        (nnx.OptimizedLSTMCell, po.lstm),
        (nnx.GRUCell, po.gru),
        (nnx.SimpleCell, po.rnn_tanh),
    ],
)
def test_flax_cells(kind, operator):
    cell = kind(4, 6, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    x, zeros = normal(0, (5, 3, 4)), jnp.zeros((3, 6))
    _, expected = jax.lax.scan(cell, (zeros, zeros) if operator is po.lstm else zeros, x)
    assert_close(operator(x, None, po.rnn_params(cell))[0], expected, 3e-3)
    assert_params(po.rnn_params(nnx.state(cell)), po.rnn_params(cell))
    cell.activation_fn = jnp.sin
    with pytest.raises(ValueError, match=r"activation_fn=.*po\.scan"):
        po.rnn_params(cell)


def test_flax_bidirectional():
    halves = (nnx.RNN(nnx.GRUCell(4, 6, rngs=nnx.Rngs(seed))) for seed in range(2))
    module, x = nnx.Bidirectional(*halves), normal(0, (3, 5, 4))
    output, _ = po.gru(x, None, po.rnn_params(module), bidirectional=True, batch_first=True)
    assert_close(output, module(x), 3e-3)
    assert_params(po.rnn_params(nnx.state(module)), po.rnn_params(module))
    module.merge_fn = jnp.add
    with pytest.raises(ValueError, match="merge_fn="):
        po.rnn_params(module)


@pytest.mark.parametrize(
    ("base", "options"),
    [(nnx.GRUCell, {"rngs": nnx.Rngs(0)}), (eqx.nn.GRUCell, {"key": jax.random.key(0)})],
)
def test_a_subclass_may_not_change_the_step(base, options):
    class Renamed(base):
        pass

    class Clipped(base):
        def __call__(self, *args):
            return jax.tree.map(lambda each: each.clip(-0.5, 0.5), super().__call__(*args))

    assert [each.shape for each in po.rnn_params(Renamed(4, 6, **options))[:2]] == [
        (18, 4),
        (18, 6),
    ]
    with pytest.raises(ValueError, match=r"Clipped\.__call__.*po\.fuse"):
        po.rnn_params(Clipped(4, 6, **options))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("kind", "operator"), [(eqx.nn.LSTMCell, po.lstm), (eqx.nn.GRUCell, po.gru)]
)
def test_equinox_cells(kind, operator, bias):
    cell, x, zeros = kind(4, 6, bias, key=jax.random.key(0)), normal(0, (5, 4)), jnp.zeros(6)
    init = (zeros, zeros) if operator is po.lstm else zeros
    expected, _ = jax.lax.scan(lambda state, x: (cell(x, state), None), init, x)
    _, state = operator(x, None, po.rnn_params(cell), bias)
    assert_close(jax.tree.map(jnp.squeeze, state), expected, 3e-3)
