import re
import socket
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import pallas_ops as po
from pallas_ops.layers import equinox as eqx_layers
from pallas_ops.layers import nnx as nnx_layers
from tests import data_parallel
from tests.runtime.test_sharding import COLLECTIVES, make_mesh
from tests.support import (
    ON_GPU,
    RECURRENT_KERNELS,
    ROOT,
    assert_close,
    assert_equal,
    launches,
    normal,
)

X = normal(0, (5, 3, 4))
each_framework = pytest.mark.parametrize("framework", ["nnx", "equinox"])


def make(framework, name, *args, seed=0, **options):
    if framework == "nnx":
        return getattr(nnx_layers, name)(*args, rngs=nnx.Rngs(seed), **options)
    return getattr(eqx_layers, name)(*args, key=jax.random.key(seed), **options)


def params_of(layer):
    return [each[...] for each in layer.params]


@each_framework
@pytest.mark.parametrize(
    ("name", "first", "operator"),
    [
        ("RNN", ["tanh"], po.rnn_tanh),
        ("RNN", ["relu"], po.rnn_relu),
        ("GRU", [], po.gru),
        ("LSTM", [], po.lstm),
    ],
)
def test_layer_is_its_operator(framework, name, first, operator):
    layer, lengths = make(framework, name, 4, 6, 2, *first, False, True, 0.0, True), jnp.arange(5)
    expected = operator(X, None, params_of(layer), False, 2, 0, True, True, True, lengths=lengths)
    jax.tree.map(assert_equal, layer(X, lengths=lengths), expected)


@each_framework
def test_options_reach_the_operator(framework):
    options = {"mask": X[..., 0] > 0, "reverse": True}
    gru = make(framework, "GRU", 4, 6, reset_after=False)
    expected = po.gru(X, None, params_of(gru), reset_after=False, **options)
    jax.tree.map(assert_equal, gru(X, **options), expected)

    lstm = make(framework, "LSTM", 4, 6, 2, bias=False, bidirectional=True, proj_size=2)
    assert [each.shape for each in params_of(lstm)] == [(24, 4), (24, 2), (2, 6)] * 4
    assert jax.tree.map(jnp.shape, lstm(X)) == ((5, 3, 4), ((4, 3, 2), (4, 3, 6)))
    with pytest.raises(ValueError, match=r"proj_size must be .* less than hidden_size=6, got 6"):
        make(framework, "LSTM", 4, 6, proj_size=6)
    with pytest.raises(TypeError, match="proj_size"):
        make(framework, "GRU", 4, 6, proj_size=2)


@each_framework
def test_weights_start_as_in_pytorch(framework):
    params = params_of(make(framework, "LSTM", 50, 100))
    assert [each.shape for each in params] == [(400, 50), (400, 100), (400,), (400,)]
    for each in params:
        assert 0.098 < abs(each).max() <= 0.1
        assert each.std() == pytest.approx(0.1 / 3**0.5, rel=0.1)
    assert not (params[2] == params[3]).any()


@each_framework
@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((4, 0), {}, "hidden_size must be at least 1, got 0"),
        ((4, 6), {"dropout": 2}, "dropout must be between 0 and 1"),
        ((4, 6), {"nonlinearity": "gelu"}, "nonlinearity must be 'tanh' or 'relu', got 'gelu'"),
    ],
)
def test_bad_setting(framework, args, options, message):
    with pytest.raises(ValueError, match=message):
        make(framework, "RNN", *args, **options)


def test_nnx_modes_and_keys():
    layers = nnx.List([make("nnx", "GRU", 4, 6, 2, dropout=0.5), make("nnx", "FeatureDropout")])
    call = nnx.jit(lambda layers: [layers[0](X)[0], layers[1](X)])
    assert all((a != b).any() for a, b in zip(call(layers), call(layers), strict=True))
    expected = [po.gru(X, None, params_of(layers[0]), num_layers=2)[0], X]
    assert_close(call(nnx.view(layers, deterministic=True)), expected, 3e-3)
    layers.eval()
    assert_close(call(layers), expected, 3e-3)
    with pytest.raises(ValueError, match="rngs is required"):
        nnx_layers.FeatureDropout()(X)
    assert (nnx_layers.FeatureDropout()(X, rngs=nnx.Rngs(0)) == 0).any()


def test_equinox_modes_and_keys():
    layer, key = make("equinox", "GRU", 4, 6, 2, dropout=0.5), jax.random.key(1)
    assert_equal(layer(X, key=key)[0], po.gru(X, None, layer.params, True, 2, 0.5, key=key)[0])
    assert_equal(eqx.nn.inference_mode(layer)(X)[0], layer(X, inference=True)[0])
    with pytest.raises(ValueError, match="key is required"):
        layer(X)
    dropout = eqx_layers.FeatureDropout(0.25, channel_axis=-1)
    assert_equal(dropout(X, key=key), po.feature_dropout(X, 0.25, key=key, channel_axis=-1))
    assert_equal(eqx.nn.inference_mode(dropout)(X), X)


def test_dtypes():
    layer = make("nnx", "LSTM", 4, 6, dtype=jnp.bfloat16)
    output, (h, c) = layer(X, (jnp.zeros((1, 3, 6)),) * 2)
    dtypes = [each.dtype.name for each in (params_of(layer)[0], output, h, c)]
    assert dtypes == ["float32", "bfloat16", "bfloat16", "float32"]
    for layer in (
        make("nnx", "GRU", 4, 6, param_dtype="float16"),
        make("equinox", "GRU", 4, 6, dtype="float16"),
    ):
        assert [params_of(layer)[0].dtype, layer(X)[0].dtype] == [jnp.float16, jnp.float32]


def test_nnx_checkpoint_layout_is_the_same_in_every_release():
    params = [normal(i, shape) for i, shape in enumerate([(18, 4), (18, 6), (18,), (18,)])]
    layer = make("nnx", "GRU", 4, 6)
    state = nnx.state(layer)
    nnx.replace_by_pure_dict(state, {"params": dict(enumerate(map(jnp.asarray, params)))})
    nnx.update(layer, state)
    assert_equal(layer(X)[0], po.gru(X, None, params)[0])
    saved = nnx.to_flat_state(nnx.state(make("nnx", "GRU", 4, 6, 2, False, dropout=0.5)))
    assert list(saved.paths) == [
        *(("params", i) for i in range(4)),
        ("rngs", "count"),
        ("rngs", "key"),
    ]


def test_equinox_checkpoint_layout_is_the_same_in_every_release(tmp_path):
    params = [normal(i, shape) for i, shape in enumerate([(18, 4), (18, 6), (18,), (18,)])]
    with (tmp_path / "old.eqx").open("wb") as file:
        for each in [*params, True]:
            np.save(file, each)
    layer = eqx.tree_deserialise_leaves(tmp_path / "old.eqx", make("equinox", "GRU", 4, 6))
    assert_equal(layer(X)[0], po.gru(X, None, params)[0])
    eqx.tree_serialise_leaves(tmp_path / "new.eqx", layer)
    assert (tmp_path / "new.eqx").read_bytes() == (tmp_path / "old.eqx").read_bytes()


@pytest.mark.parametrize(
    ("framework", "axis_type"), [("nnx", AxisType.Auto), ("equinox", AxisType.Explicit)]
)
@pytest.mark.parametrize("backend", RECURRENT_KERNELS if ON_GPU else ["triton"])
def test_data_parallel_training_matches_one_device(framework, axis_type, backend):
    losses, compiled = data_parallel.train(framework, make_mesh(axis_type), backend)
    assert launches(compiled, backend) == 2
    assert set(re.findall(COLLECTIVES, compiled.as_text())) <= {"all-reduce"}
    assert losses[-1] < losses[0]
    np.testing.assert_allclose(
        losses, data_parallel.train(framework, None, "reference")[0], rtol=3e-3
    )


@pytest.mark.uninterpreted
def test_two_processes_train_as_one():
    with socket.create_server(("localhost", 0)) as free:
        address = f"localhost:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.data_parallel", address]
    processes = [
        subprocess.Popen([*command, rank], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [each.communicate(timeout=200)[0] for each in processes]
    finally:
        for each in processes:
            each.kill()
    expected = [
        loss
        for each in ("nnx", "equinox")
        for loss in data_parallel.train(each, None, "reference")[0]
    ]
    for output in outputs:
        assert "all-gather: False" in output
        assert "all-gather: True" not in output
        np.testing.assert_allclose(
            np.float32(re.findall(r"loss (\S+)", output)), expected, rtol=3e-3
        )
