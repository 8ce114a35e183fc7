"""Loops under JAX's rarer settings, transforms and high-level primitives, and on other machines."""

import functools
import os
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops as po
from pallas_ops._compat import compat
from pallas_ops._runtime import cache, device
from tests.rows_support import assert_matches, by_lax, check, check_fused, like, on_rows, trained
from tests.support import lower_for_cuda, lowered_kernels, normal, output_of, ptx_of

H0, XS = normal(0, (3, 4)), normal(1, (6, 3, 4))
GRID = np.linspace(-3, 3, 7, dtype="float32")


def root(x):
    def newton(f, y):
        return lax.fori_loop(0, 6, lambda _, y: y - f(y) / (3 * y * y + 1), y)

    return lax.custom_root(lambda y: y**3 + y - x, x, newton, lambda g, y: y / g(jnp.ones_like(y)))


HIGH_LEVEL = {
    "interp": lambda h: jnp.interp(h, GRID, np.sin(GRID)),
    "searchsorted": lambda h: h / 2 + jnp.searchsorted(GRID, h) / 8,
    "frexp": lambda h: jnp.frexp(h)[0],
    "custom_root": root,
}


@pytest.mark.quick
@pytest.mark.parametrize("inner", HIGH_LEVEL.values(), ids=HIGH_LEVEL)
@pytest.mark.parametrize("wrap", [lambda f: f, trained], ids=["forward", "trained"])
def test_a_high_level_primitive_in_a_step(inner, wrap):
    check(wrap(lambda scan, h, xs: scan(lambda h, x: (inner(h + x), h), h, xs)), H0, XS)


@pytest.mark.quick
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("wrap", [lambda f: f, trained], ids=["forward", "trained"])
def test_a_buffer_on_explicit_axes(wrap):
    def function(scan, h, xs):
        def step(carry, x):
            h, t, buffer = carry
            return (jnp.tanh(h + x), t + 1, buffer.at[t].set(h)), None

        return scan(step, (h, 0, jnp.zeros_like(xs)), xs)[0]

    h, xs = normal(0, (8, 3)), normal(1, (20, 8, 3))
    expected = by_lax(wrap(function), h, xs)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        h, xs = jax.device_put((h, xs), (jax.P("rows"), jax.P(None, "rows")))
        assert_matches(on_rows(wrap(function), h, xs), expected)


@pytest.mark.quick
@pytest.mark.parametrize("wrap", [lambda f: f, jax.vmap, jax.grad])
def test_float64_inside_a_jit_that_has_none(wrap):
    def total(xs):
        with jax.enable_x64(True):

            def step(carry, x):
                h, t = carry
                return (jnp.maximum(h, h.mean()) + x.astype("float64") * t, t + 1), None

            h, _ = lax.scan(step, (jnp.full(4, 1e9, "float64"), 0), xs)[0]
            return (h - 1e9).sum().astype("float32")

    xs = XS if wrap is jax.vmap else XS[:, 0]
    check_fused(lambda fuse, xs: wrap(fuse(total))(xs), xs, kernels=1 + (wrap is jax.grad))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_sparsify(any_gpu, is_sparse):
    from jax.experimental import sparse

    def function(w, h):
        return lax.fori_loop(0, 100, lambda t, h: jnp.tanh(w @ h) + t / 99, h)

    w = np.float32(np.eye(4, k=1))
    actual = sparse.sparsify(po.fuse(function))(sparse.BCOO.fromdense(w) if is_sparse else w, H0[0])
    assert_matches(actual, function(w, H0[0]))


def smooth(h, xs, backend="auto"):
    return po.scan(lambda h, x: (jnp.tanh(h + x), h), h, xs, backend=backend)


def gpu(cc, name):
    return types.SimpleNamespace(compute_capability=cc, core_count=82, device_kind=name)


@pytest.mark.uninterpreted
@pytest.mark.parametrize("first", [89, 90])
@pytest.mark.parametrize("call", [smooth, lambda h, xs: po.kron(h, xs[0])], ids=["scan", "kron"])
def test_a_kernel_is_built_for_the_gpu_that_runs_it(pretend_gpu, monkeypatch, first, call):
    pretend_gpu(first)
    monkeypatch.setattr(compat, "assigned_devices", lambda ctx: [gpu("8.6", "RTX 3090")])
    assert ".target sm_86" in ptx_of(call, like(first, 5), like(500, first, 5))


@pytest.mark.uninterpreted
def test_a_cell_on_an_older_gpu_beside_a_hopper_takes_triton(pretend_gpu, monkeypatch):
    pretend_gpu(90)
    monkeypatch.setattr(compat, "assigned_devices", lambda ctx: [gpu("8.6", "RTX 3090")])
    layer = functools.partial(po.rnn_tanh, has_biases=False)
    text = lower_for_cuda(layer, like(500, 8, 64), None, [like(64, 64)] * 2)
    assert (lowered_kernels(text, "mosaic"), lowered_kernels(text, "triton")) == (0, 1)


@pytest.mark.uninterpreted
@pytest.mark.parametrize("gpus", [[("7.5", "T4")], [("8.6", "RTX 3090"), ("8.9", "RTX 4090")]])
def test_gpus_that_no_one_kernel_serves(pretend_gpu, monkeypatch, gpus):
    pretend_gpu(89)
    monkeypatch.setattr(compat, "assigned_devices", lambda ctx: [gpu(*each) for each in gpus])
    args = like(8, 5), like(500, 8, 5)
    assert "custom_call @triton" not in lower_for_cuda(smooth, *args)
    assert "custom_call @triton" not in lower_for_cuda(po.kron, *args[:1] * 2)
    with pytest.raises(po.UnsupportedError, match=r"got 75|RTX 3090 and RTX 4090"):
        lower_for_cuda(functools.partial(smooth, backend="triton"), *args)


def test_lowering_sees_the_programs_devices():
    last = jax.devices()[-1]
    with mock.patch.object(device, "of_program", wraps=device.of_program) as of_program:
        jax.jit(functools.partial(smooth, backend="triton")).lower(*jax.device_put((H0, XS), last))
    assert [list(each.args[0]) for each in of_program.call_args_list] == [[last]]


NO_HOME = """
import os, pwd, warnings
for name in "HOME", "XDG_CACHE_HOME", "PALLAS_OPS_CACHE_DIR":
    os.environ.pop(name, None)
pwd.getpwuid = lambda uid: {}[uid]
warnings.simplefilter("error")

import jax, jax.numpy as jnp, pallas_ops as po
from pallas_ops._runtime import device
device.local_gpu = lambda: device.Device(80)
smooth = jax.jit(lambda xs: po.scan(lambda h, x: (jnp.tanh(h + x), h), xs[0], xs))
print(smooth.trace(jnp.ones((500, 8))).lower(lowering_platforms=("cuda",)).as_text())
"""


@pytest.mark.uninterpreted
def test_a_user_with_no_home():
    assert lowered_kernels(output_of(sys.executable, "-c", NO_HOME), "triton") == 1


def test_what_is_tuned_with_no_home_lasts_for_the_process(monkeypatch):
    monkeypatch.setattr(cache, "_folder", lambda: None)
    with pytest.warns(UserWarning, match="no home folder.*PALLAS_OPS_CACHE_DIR"):
        cache.store({"operator": "homeless"}, {"backend": "triton"})
    assert cache.load({"operator": "homeless"}) == {"backend": "triton"}


def test_a_cache_folder_that_cannot_be_read_warns_once(any_gpu, monkeypatch, tmp_path):
    def stat(path, **options):  # Root may read any folder.
        if path.parent == tmp_path:
            raise PermissionError(13, "Permission denied")
        return os.stat(path, **options)

    monkeypatch.setenv("PALLAS_OPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "stat", stat)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in 2, 3, 4:
            jax.eval_shape(po.kron, like(size, 2), like(2, 2))
    (message,) = [str(each.message) for each in caught]
    assert f"{tmp_path} (Permission denied)" in message and ".json" not in message
