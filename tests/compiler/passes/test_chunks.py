"""Chunks of time, and the largest array that a long loop's program holds."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import pallas_ops as po
from pallas_ops._compiler.passes import chunks
from tests.rows_support import B, check, like, trained
from tests.support import lower_for_cuda, lowered_kernels, normal


@pytest.mark.parametrize(("length", "reverse"), [(12, False), (11, False), (11, True)])
def test_chunks_of_time(monkeypatch, length, reverse):
    def function(scan, head, h, xs):
        def step(carry, x):
            h, total, count = carry
            h = jnp.tanh(0.9 * h + x * count / 9)
            loss = jax.nn.logsumexp(h @ head, -1)
            return (h, total + loss.sum(), count + 1), loss

        return scan(step, (h, 0.0, 0), xs, reverse=reverse)

    monkeypatch.setattr(chunks, "chunk_length", lambda length, *_: min(length, 4))
    args = normal(0, (16, 40)), normal(1, (B, 16)), normal(2, (length, B, 16))
    check(trained(function), *args, kernels=2 if length == 12 else 4)


MB = 2**20


def largest_array(text):
    shapes = re.findall(r"tensor<([\dx]+)xf32>", text)
    return 4 * max(math.prod(map(int, each.split("x"))) for each in shapes)


@pytest.mark.uninterpreted
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_a_wide_readout_is_not_held_for_all_steps(any_gpu, wrap):
    def losses(h, xs, head):
        def step(h, x):
            h = 0.9 * h + x
            return h, jax.nn.logsumexp(h @ head, -1)

        return wrap(lambda h: po.scan(step, h, xs)[1])(h)

    text = lower_for_cuda(losses, like(32, 64), like(2000, 32, 64), like(64, 32768))
    assert largest_array(text) <= 256 * MB  # and not 8 GB


@pytest.mark.uninterpreted
def test_a_mapped_cell_projects_its_inputs_in_chunks(any_gpu):
    def encode(w_ih, w_hh, xs):
        return po.scan(lambda h, x: (jnp.tanh(x @ w_ih + h @ w_hh), None), jnp.zeros(128), xs)[0]

    args = like(2, 128), like(128, 128), like(512, 8000, 2)
    text = lower_for_cuda(jax.vmap(encode, (None, None, 0)), *args)
    assert lowered_kernels(text, "mosaic") + lowered_kernels(text, "triton")
    assert largest_array(text) <= 256 * MB  # and not 2 GB


@pytest.mark.uninterpreted
def test_a_scalar_is_not_padded(any_gpu):
    def logistic_map(x):
        return po.scan(lambda x, _: (3.7 * x * (1 - x),) * 2, x, length=10**7)

    text = lower_for_cuda(logistic_map, like())
    assert lowered_kernels(text, "triton") == 1
    assert largest_array(text) == 4 * 10**7
