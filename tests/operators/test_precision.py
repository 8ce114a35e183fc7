"""The reference's products have the precision that was asked for."""

import re

import jax
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops._runtime import cache
from tests.support import ON_GPU, assert_close, normal

pytestmark = pytest.mark.uninterpreted
X, W = normal(0, (3, 2, 4)), normal(1, (4, 4), scale=0.5)
FUNCTIONS = {
    "rnn_tanh": lambda w: po.rnn_tanh(X, None, [w, w], False, backend="reference")[0],
    "kron_matmul": lambda w: po.kron_matmul([w, w], w.ravel(), backend="reference"),
    "leaky_rnn": lambda w: po.leaky_rnn(X, w, w, 0.5, backend="reference")[0],
}
LOWERED = {
    "default": "precision = [DEFAULT, DEFAULT]",
    "high": "precision = [HIGH, HIGH]",
    "highest": "precision = [HIGHEST, HIGHEST]",
    "BF16_BF16_BF16": "rhs_precision_type = bf16, accumulation_type = bf16",
    "BF16_BF16_F32_X3": "num_primitive_operations = 3",
}


def assert_products_have(precision, function):
    traced = jax.jit(jax.value_and_grad(lambda w: function(w).sum())).trace(W)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert len(products) >= 4
    assert all(LOWERED[precision] in each for each in products)


@pytest.mark.parametrize("precision", LOWERED)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_default_precision_reaches_every_product(name, precision):
    with jax.default_matmul_precision(precision):
        assert_products_have(precision, FUNCTIONS[name])


@pytest.mark.parametrize("precision", ["high", "BF16_BF16_BF16"])
def test_the_argument_reaches_every_product(precision):
    def function(w):
        return po.reference.rnn_tanh(X, None, [w, w], False, precision=precision)[0]

    assert_products_have(precision, function)


@pytest.mark.skipif(ON_GPU, reason="XLA decides which presets a GPU has")
@pytest.mark.parametrize(
    "precision",
    [
        *(name for name in jax.lax.DotAlgorithmPreset.__members__ if "F8" not in name),
        ("high", "highest"),
    ],
)
def test_every_precision_runs_on_a_cpu(precision):
    def loss(w, precision):
        return po.rnn_tanh(X, None, [w, w], False, precision=precision)[0].sum()

    function = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_close(function(W, precision), function(W, None), 3e-2)


@pytest.mark.parametrize(
    ("precision", "true_float32"),
    [("high", False), ("TF32_TF32_F32", False), ("BF16_BF16_BF16", True), ("highest", True)],
)
def test_tuning_keys_say_only_whether_tf32_serves(precision, true_float32, any_gpu, monkeypatch):
    keys = []
    monkeypatch.setattr(cache, "load", keys.append)
    with jax.default_matmul_precision(precision):
        jax.eval_shape(lambda: po.rnn_tanh(X, None, [W, W], False))
        jax.eval_shape(lambda: po.kron_matmul([W], np.ones(4, "float32")))
    assert [key["options"]["true_float32"] for key in keys] == [true_float32] * 2
