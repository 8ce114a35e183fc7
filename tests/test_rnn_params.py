import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_ops as po

from .rnn_support import Call
from .support import assert_close, assert_equal, normal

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
        ({"epoch": 3, "state_dict": named("rnn.")}, ""),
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
    with pytest.raises(ValueError, match="'bias_hh_l1' cannot be read"):
        po.rnn_params(np.load(tmp_path / "bad.npz"))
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
    with pytest.raises(ValueError, match=r"'weight_hr_l0'.*projections"):
        po.rnn_params(torch.nn.LSTM(3, 5, proj_size=2).state_dict())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rnn.bias_hh_l1": None}, ValueError, r"no entry 'rnn\.bias_hh_l1'"),
        ({"rnn.weight_ih_l3": PARAMS[0]}, ValueError, r"no entry 'rnn\.weight_ih_l2'"),
        ({"rnn.weight_hr_l0": PARAMS[0]}, ValueError, r"'rnn\.weight_hr_l0'.*projections"),
        ({"rnn.weight_hh_l0_orig": PARAMS[1]}, ValueError, r"'rnn\.weight_hh_l0_orig'.*pruning"),
        ({"rnn.weight_ih": PARAMS[0]}, ValueError, r"'rnn\.weight_ih' is a cell's entry"),
        ({"rnn.weight_hh_l0": PARAMS[1].T}, ValueError, r"'rnn\.weight_hh_l0'.*got \(8, 32\)"),
        ({"rnn.weight_ih_l0": PARAMS[2]}, ValueError, r"'rnn\.weight_ih_l0' must be a matrix"),
        ({"rnn.weight_ih_l1": PARAMS[1]}, ValueError, r"'rnn\.weight_ih_l1'.*\(32, 16\), got"),
        ({"rnn.bias_ih_l0": np.ones(32, "int8")}, TypeError, r"'rnn\.bias_ih_l0'.*got int8"),
        (named("other."), ValueError, r"prefix must be one of \['other\.', 'rnn\.'\], got ''"),
        (dict.fromkeys(named("rnn.")), ValueError, "entries such as 'weight_ih_l0'"),
    ],
)
def test_bad_entry_is_named(changes, error, message):
    source = {key: value for key, value in (named("rnn.") | changes).items() if value is not None}
    with pytest.raises(error, match=message):
        po.rnn_params(source)


def test_a_bias_under_another_name_is_not_dropped():
    with pytest.raises(ValueError, match="'bias' cannot be used"):
        po.rnn_params({"weight_ih": PARAMS[0], "weight_hh": PARAMS[1], "bias": PARAMS[2]})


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
    cell.activation_fn = jnp.sin
    with pytest.raises(ValueError, match=r"activation_fn=.*po\.scan"):
        po.rnn_params(cell)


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
