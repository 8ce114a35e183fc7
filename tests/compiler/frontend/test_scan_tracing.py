"""How `scan` traces its step: how often, with what types, and to what digest."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compiler.frontend.scan.call import ScanCall, analyse
from tests import scan_cells as cells
from tests.rows_support import XS, assert_matches, on_triton
from tests.scan_cells import CELLS, through_weights
from tests.support import each_kernel, lower_for_cuda, lowered_kernels, with_gradients


@pytest.mark.parametrize(
    "init", [0.0, 0, np.zeros((), "float32")], ids=["weak", "promoted", "array"]
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad, jax.checkpoint])
@pytest.mark.parametrize("last", [jnp.sin, lambda x: jnp.fft.fft(x[None]).real[0]])
def test_f_is_traced_as_often_as_by_lax_scan(any_gpu, init, wrap, last):
    def numbers(scan):
        draws = itertools.count(1)
        step = lambda h, x: (last(h + x * next(draws)), None)
        function = wrap(lambda x: scan(step, init, x * jnp.ones(200))[0])
        return [function(0.01), function(0.01), next(draws)]

    np.testing.assert_allclose(numbers(po.scan), numbers(lax.scan), 1e-4)


def test_a_weak_type_stays_weak():
    last, _ = on_triton(lambda h, _: (h / 2 + 1, None), 1.0, length=5)
    assert (last * jnp.ones((), "bfloat16")).dtype == "bfloat16"


def test_python_control_flow_with_jit_disabled(any_gpu):
    def step(h, x):
        return (h + x if h > 0 else h - x), h

    with jax.disable_jit():
        assert_matches(po.scan(step, 1.0, XS[:, 0, 0]), lax.scan(step, 1.0, XS[:, 0, 0]))


@pytest.mark.uninterpreted
@each_kernel
def test_a_gradient_leaks_no_tracer(backend):
    function = functools.partial(with_gradients(through_weights(lambda w: w)), backend=backend)
    with jax.checking_leaks():
        assert lowered_kernels(lower_for_cuda(function, cells.W, cells.H0, cells.XS), backend) == 2


def trace(step, init, x):
    return analyse(ScanCall.of("scan", step, init, x[None], 1)[0])


def test_digests_are_a_stored_format():
    step, params, init, xs = CELLS["lstm_on_a_concatenation"]()
    traced = trace(functools.partial(step, params), init, xs[0])
    assert traced.digest == "80e94b03d7d20a4d"
    assert (
        len(trace(lambda h, x: (jax.debug.print("") or h + x, h), cells.H0, cells.XS[0]).digest)
        == 16
    )
