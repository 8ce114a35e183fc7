"""Steps that no kernel takes: a named backend says why, and "auto" leaves them to XLA."""

import functools
import re
import time

import jax
import jax.numpy as jnp
import pytest

import pallas_ops as po
from tests.rows_support import like
from tests.scan_cells import H0, XS, drawn, scanned
from tests.support import MOSAIC

STEPS = drawn(3)
REFUSED = {
    "fft at .* has no kernel": (lambda h, x: (jnp.fft.fft(h) + x, h), drawn(8) + 0j, STEPS),
    "needs float8": (lambda h, x: (-h, h), drawn(8).astype(jnp.float8_e4m3fn), STEPS),
    "Ref.*is not an array": (lambda h, ref: (h + ref[...], h), drawn(8), jax.new_ref(drawn(3, 8))),
}


@pytest.mark.parametrize("reason", REFUSED)
@pytest.mark.source_lines
def test_a_step_is_refused_with_its_reason(reason):
    with pytest.raises(po.UnsupportedError, match=reason):
        po.scan(*REFUSED[reason], backend="triton")


@pytest.mark.uninterpreted
@pytest.mark.parametrize("backend", [MOSAIC, "triton"])
def test_a_refusal_names_the_callers_shapes(backend):
    def step(w, h, x):
        return jnp.concatenate(jnp.split(jnp.tanh(h @ w), 4, -1)[::-1], -1), None

    with pytest.raises(po.UnsupportedError, match=r"dot_general at .*\[8,4096\].*\[4096,4096\]"):
        function = functools.partial(scanned(step), backend=backend)
        jax.eval_shape(function, like(4096, 4096), like(8, 4096), XS)


@pytest.mark.source_lines
def test_a_large_step_is_refused_quickly():
    def step(h, x):
        for _ in range(300):
            h = jax.nn.softplus(h) + x
        return jnp.fft.fft(h).real, None

    start = time.process_time()
    with pytest.raises(po.UnsupportedError, match="fft at"):
        po.scan(step, H0, XS, backend="mosaic")
    assert time.process_time() - start < 10


@pytest.mark.uninterpreted
@pytest.mark.parametrize(("unroll", "copies"), [(None, 8), (1, 1), (2, 2), (False, 1)])
def test_a_loop_that_is_left_to_xla_is_unrolled_unless_the_caller_chose(any_gpu, unroll, copies):
    def function(h, xs):
        return po.scan(lambda h, x: (jnp.fft.fft(h) + x, None), h, xs, unroll=unroll)

    jaxpr = jax.make_jaxpr(function)(like(8, dtype="complex64"), like(64, 8, dtype="complex64"))
    assert re.findall(r"unroll=(\d+)", str(jaxpr)) == [str(copies)]
