"""The parameters of Flax linen and Haiku, against those libraries' own output."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from tests.support import ON_GPU, assert_close, assert_equal, normal

flax, hk = pytest.importorskip("flax"), pytest.importorskip("haiku")
nn = flax.linen

pytestmark = pytest.mark.uninterpreted
TOLERANCE = 3e-3 if ON_GPU else 1e-5
X, KEY = normal(0, (5, 3, 4)), jax.random.key(0)


def trained(init, *args):
    """The library's own tree, with values that are not the zeros that biases start as."""
    leaves, tree = jax.tree.flatten(jax.eval_shape(init, KEY, *args))
    return tree.unflatten(normal(i, each.shape, scale=0.4) for i, each in enumerate(leaves))


@pytest.mark.parametrize(
    ("kind", "operator"),
    [
        ("LSTMCell", "lstm"),
        ("OptimizedLSTMCell", "lstm"),
        ("GRUCell", "gru"),
        ("SimpleCell", "rnn_tanh"),
    ],
)
def test_linen_cells(kind, operator):
    boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    module = nn.RNN(getattr(nn, kind)(6, kernel_init=boxed), time_major=True)
    variables = trained(module.init, X)
    plain = nn.unbox(variables)
    expected = module.apply(plain, X)
    flat = flax.traverse_util.flatten_dict(plain, sep="/")
    for source in variables, flax.core.freeze(plain), plain["params"]["cell"], flat:
        output, _ = getattr(po.reference, operator)(X, None, po.rnn_params(source))
        assert_close(output, expected, TOLERANCE)


def test_linen_bidirectional_with_lengths_and_gradients():
    module = nn.Bidirectional(nn.RNN(nn.GRUCell(6)), nn.RNN(nn.GRUCell(6)), time_major=True)
    variables, lengths = trained(module.init, X), jnp.array([5, 2, 3])
    valid = jnp.arange(5)[:, None, None] < lengths[:, None]

    def theirs(variables):
        return (jnp.where(valid, module.apply(variables, X, seq_lengths=lengths), 0) ** 2).sum()

    def ours(variables):
        params = po.rnn_params(variables)
        return (
            po.reference.gru(X, None, params, bidirectional=True, lengths=lengths)[0] ** 2
        ).sum()

    actual, expected = (jax.jit(jax.value_and_grad(each))(variables) for each in (ours, theirs))
    assert_close(actual, expected, 3 * TOLERANCE)
    backward = po.rnn_params(variables, prefix="backward_rnn")
    jax.tree.map(assert_equal, backward, po.rnn_params(variables)[4:])


def test_linen_stack_is_read_a_cell_at_a_time():
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(2):
                x = nn.RNN(nn.GRUCell(6), time_major=True)(x)
            return x

    variables = trained(Stack().init, X)
    with pytest.raises(
        ValueError, match=r"one of \['params\.GRUCell_0\.', 'params\.GRUCell_1\.'\]"
    ):
        po.rnn_params(variables)
    params = [each for i in "01" for each in po.rnn_params(variables, prefix=f"GRUCell_{i}")]
    output, _ = po.reference.gru(X, None, params, num_layers=2)
    assert_close(output, Stack().apply(variables, X), TOLERANCE)


def test_linen_refusals():
    def cell(module, x=X):
        return trained(nn.RNN(module).init, x)["params"]["cell"]

    gru = cell(nn.GRUCell(6))
    for source, message in [
        (cell(nn.MGUCell(6)), r"MGUCell.*po\.scan or po\.fuse"),
        (cell(nn.ConvLSTMCell(2, (3,)), X[None]), "ConvLSTMCell"),
        (gru | {"LayerNorm_0": {"scale": np.ones(6)}}, r"'LayerNorm_0\.scale' cannot be used"),
        (gru | {"hn": {"kernel": gru["hn"]["kernel"]}}, r"no entry 'hn\.bias'"),
        (gru | {"hz": {"kernel": np.ones((6, 5))}}, r"hz\.kernel .*got \(6, 5\)"),
        (jax.tree.map(lambda each: each[None], gru), r"ir\.kernel of source must be a matrix"),
    ]:
        with pytest.raises(ValueError, match=message):
            po.rnn_params(source)
    with pytest.raises(ValueError, match="pass reset_after=True"):
        po.rnn_params(gru, reset_after=False)
    with pytest.raises(TypeError, match=r"parameters of linen.*got GRUCell"):
        po.rnn_params(nn.GRUCell(6))


def unrolled(make_core):
    def unroll(x):
        core = make_core()
        return hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))[0]

    return hk.without_apply_rng(hk.transform(unroll))


@pytest.mark.parametrize(
    ("core", "operator", "flags"),
    [
        (lambda: hk.LSTM(6), "lstm", {}),
        (lambda: hk.GRU(6, name="encoder"), "gru", {"reset_after": False}),
        (lambda: hk.VanillaRNN(6), "rnn_relu", {}),
        (lambda: hk.VanillaRNN(6, double_bias=False), "rnn_relu", {}),
    ],
)
def test_haiku_cores(core, operator, flags):
    model = unrolled(core)
    theirs = trained(model.init, X)
    output, _ = getattr(po.reference, operator)(X, None, po.rnn_params(theirs, **flags), **flags)
    assert_close(output, model.apply(theirs, X), TOLERANCE)


def test_haiku_stack_with_a_renamed_lstm():
    model = unrolled(lambda: hk.DeepRNN([hk.LSTM(6), hk.LSTM(6), hk.LSTM(6, name="top")]))
    theirs = trained(model.init, X)
    params = [it for name in ("lstm", "lstm_1", "top") for it in po.rnn_params(theirs, prefix=name)]
    output, _ = po.reference.lstm(X, None, params, num_layers=3)
    assert_close(output, model.apply(theirs, X), TOLERANCE)

    alone = {"top/linear": theirs["top/linear"]}
    jax.tree.map(assert_equal, po.rnn_params(alone, framework="haiku"), params[8:])
    with pytest.raises(ValueError, match=r"one of \['top/'\] is Haiku's LSTM.*pass that as prefix"):
        po.rnn_params(alone)
    with pytest.raises(ValueError, match=r"prefix must be one of \['lstm/', 'lstm_1/'\]"):
        po.rnn_params(theirs)


def test_haiku_forget_bias_is_not_rounded_in_bfloat16():
    theirs = trained(unrolled(lambda: hk.LSTM(6)).init, X)
    theirs = jax.tree.map(lambda each: each.astype(jnp.bfloat16), theirs)
    *_, b_ih, b_hh = po.rnn_params(theirs)
    assert b_ih.dtype == b_hh.dtype == jnp.bfloat16
    forget = np.float32(theirs["lstm/linear"]["b"][12:18]) + 1
    assert_equal((np.float32(b_ih) + np.float32(b_hh))[6:12], forget)


def test_haiku_refusals():
    lstm, gru = (trained(unrolled(lambda k=k: k(6)).init, X) for k in (hk.LSTM, hk.GRU))
    convolution = trained(unrolled(lambda: hk.Conv1DLSTM((3,), 2, 3)).init, X[:, None])
    for source, message in [
        (gru, r"resets before its product: pass reset_after=False here and to po\.gru"),
        (lstm | {"lstm/layer_norm": {"scale": np.ones(6)}}, r"'lstm/layer_norm\.scale' cannot"),
        (gru | {"gru/layer_norm": {"scale": np.ones(6)}}, r"'gru/layer_norm\.scale' cannot"),
        ({"lstm/linear": {"w": np.ones((6, 24)), "b": np.ones(24)}}, "an LSTM's shape"),
        (convolution, r"convolutional LSTM.*po\.fuse"),
    ]:
        with pytest.raises(ValueError, match=message):
            po.rnn_params(source)
