"""`po.fuse` around the loops of real libraries."""

import functools
import os
from unittest import mock

os.environ["KERAS_BACKEND"] = "jax"

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax

import pallas_ops as po
from perf.corpus import LIBRARIES
from tests.rows_support import assert_matches, check_fused, plans, trained, untouched
from tests.support import ON_GPU, normal

KEY, X = jax.random.key(0), normal(0, (3, 5, 4))  # batch, time, features
on_triton = functools.partial(po.fuse, backend="triton")


def check_both_orders(f, *args, kernels=2, tolerance=1e-4):
    check_fused(
        trained(lambda fuse, *it: fuse(f)(*it)), *args, kernels=kernels, tolerance=tolerance
    )
    gradient = functools.partial(trained(lambda _, *args: f(*args)), None)
    check_fused(lambda fuse, *it: fuse(gradient)(*it), *args, kernels=kernels, tolerance=tolerance)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [("linen_bidirectional", 4), ("optax_ctc", 2), ("odeint_ensemble", 2), ("fori_newton", 1)],
)
def test_the_corpus(name, kernels):
    run, args = LIBRARIES[name](True)
    function = run if name == "fori_newton" else trained(run)
    check_fused(function, *args, kernels=kernels, tolerance=1e-3)


@pytest.mark.parametrize(
    ("name", "strategies"),
    [
        ("linen_bidirectional", ["tiles"] * 4),
        ("optax_ctc", ["block"] * 2),
        ("odeint_ensemble", ["thread"] * 2),
        ("fori_newton", ["thread"]),
    ],
)
@pytest.mark.source_lines
def test_the_corpus_at_full_size(name, strategies):
    run, args = LIBRARIES[name](False)
    function = run if name == "fori_newton" else trained(run)
    report = po.explain(functools.partial(function, untouched), cc=90)(*args)
    assert [each.strategy for each in report] == strategies
    assert "libraries.py" in report[0].source


class Tagger(nn.Module):
    fuse: object = untouched

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(x)
        return self.fuse(nn.RNN(nn.GRUCell(6)))(nn.Dropout(0.2, deterministic=False)(x))


def test_linen_around_a_model_and_inside_one():
    variables = Tagger().init(KEY, X)

    def apply(model, variables, x):
        return model.apply(variables, x, rngs={"dropout": KEY}, mutable="batch_stats")

    check_both_orders(functools.partial(apply, Tagger()), variables, X)
    check_fused(lambda fuse, *args: apply(Tagger(fuse), *args), variables, X, kernels=1)
    assert_matches(Tagger(on_triton).init(KEY, X), variables)


class Encoder(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        self.rnn = nnx.RNN(nnx.LSTMCell(4, 6, rngs=rngs))

    def __call__(self, x, *, scale=1):
        return self.rnn(self.dropout(self.norm(x))) * scale


def train_step(model, optimizer, x, *, fuse=untouched):
    loss, gradients = nnx.value_and_grad(fuse(lambda model: model(x, scale=2).var()))(model)
    optimizer.update(model, gradients)
    return loss


@pytest.mark.parametrize(
    "wrap",
    [
        lambda fuse: fuse(train_step),
        lambda fuse: fuse(nnx.jit(train_step)),
        lambda fuse: nnx.jit(fuse(train_step)),
        lambda fuse: nnx.jit(functools.partial(train_step, fuse=fuse)),
    ],
)
def test_nnx_keeps_every_update(wrap):
    def trained_twice(step):
        model = Encoder()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        with jax.default_matmul_precision("highest"):
            losses = [step(model, optimizer, X) for _ in range(2)]
        return losses, nnx.to_pure_dict(nnx.state((model, optimizer)))

    with plans() as launched:
        actual = trained_twice(wrap(on_triton))
    assert len(launched) == 2
    assert_matches(actual, trained_twice(nnx.jit(train_step)), 1e-4)


def test_an_nnx_module_as_the_function():
    fused, plain = Encoder(), Encoder()
    assert [each.length for each in po.explain(fused)(X)] == [5]
    with plans() as launched, jax.default_matmul_precision("highest"):
        assert_matches(on_triton(fused)(X, scale=3), plain(X, scale=3))
    assert len(launched) == 1
    assert_matches(nnx.state(fused), nnx.state(plain))


class Classifier(eqx.Module):
    cell: eqx.nn.GRUCell
    activation: object

    def __call__(self, xs, *, reverse):
        def step(h, x):
            return self.activation(self.cell(x, h)), None

        return lax.scan(step, jnp.zeros(6), xs, reverse=reverse)[0]


@pytest.mark.quick
def test_equinox():
    arrays, rest = eqx.partition(Classifier(eqx.nn.GRUCell(4, 6, key=KEY), jnp.sin), eqx.is_array)

    def function(fuse, arrays, x):
        @fuse
        @eqx.filter_jit
        @eqx.filter_value_and_grad
        def loss(model, x, *, reverse):
            return jax.vmap(functools.partial(model, reverse=reverse))(x).var()

        return loss(eqx.combine(arrays, rest), x, reverse=True)

    check_fused(function, arrays, X, kernels=2, tolerance=1e-4)


@pytest.mark.parametrize("core", [hk.LSTM, hk.GRU])
def test_haiku(core):
    def forward(x, fuse=untouched):
        cell = core(6)
        return fuse(hk.dynamic_unroll)(cell, x, cell.initial_state(3), time_major=False)

    model = hk.without_apply_rng(hk.transform(forward))
    params = model.init(KEY, X)
    check_both_orders(model.apply, params, X)
    check_fused(lambda fuse, *args: model.apply(*args, fuse), params, X, kernels=1)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_keras(kind):
    keras = pytest.importorskip("keras")
    layer = getattr(keras.layers, kind)(6, return_sequences=True, use_cudnn=False, seed=0)
    layer.build(X.shape)

    def f(weights, x):
        fixed = [each.value for each in layer.non_trainable_variables]
        return layer.stateless_call(weights, fixed, x)[0]

    check_both_orders(f, [each.value for each in layer.trainable_variables], X)
    with plans() as launched, jax.default_matmul_precision("highest"):
        assert_matches(on_triton(layer)(X), layer(X))
    assert len(launched) == 1


@pytest.mark.source_lines
def test_explain_says_how_to_keep_keras_from_cudnn(monkeypatch):
    keras = pytest.importorskip("keras")
    if not ON_GPU:  # with no cuDNN to ask for the size of its workspace
        sizes = mock.Mock(compute_rnn_workspace_reserve_space_sizes=lambda *_: (1, 1))
        monkeypatch.setattr("jax.experimental.rnn.gpu_rnn", sizes)
        monkeypatch.setattr("keras.src.backend.jax.rnn._is_gpu_available", lambda: True)
    layer = keras.layers.LSTM(6)
    layer.build(X.shape)
    (record,) = po.explain(layer)(X)
    assert (record.backend, record.length) == ("cudnn", 5)
    assert "use_cudnn=False" in record.reasons[0] and "test_libraries.py" in record.source
