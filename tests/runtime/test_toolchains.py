"""Where a kernel cannot be built with what is installed, or could be built wrongly."""

import functools
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax._src import lib
from triton.backends import nvidia

import pallas_ops as po
from pallas_ops._compiler.emit.mosaic import launch as mosaic_emitter
from pallas_ops._runtime import backends, triton_calls
from tests.rows_support import plans
from tests.support import lower_for_cuda, lowered_kernels, normal, ptx_of

pytestmark = pytest.mark.uninterpreted


@pytest.fixture(autouse=True)
def fresh_process(pretend_gpu, monkeypatch):
    pretend_gpu(90)
    monkeypatch.setattr(backends, "_unbuildable", set())
    triton_calls._check_assembler.cache_clear()
    yield
    triton_calls._check_assembler.cache_clear()


@pytest.fixture
def old_ptxas(monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ptxas").write_text("#!/bin/sh\necho Unsupported .version >&2; exit 1\n")
    (tmp_path / "bin/ptxas").chmod(0o755)
    monkeypatch.setattr(lib, "cuda_path", str(tmp_path))


@pytest.fixture
def broken_mosaic(monkeypatch):
    def write(*_):
        raise NotImplementedError("an operation that this release lacks")

    monkeypatch.setattr(mosaic_emitter, "write", write)


def kernels_and_warnings(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        text = lower_for_cuda(function, *args)
    messages = [str(each.message) for each in caught if "pallas_ops:" in str(each.message)]
    return {name: lowered_kernels(text, name) for name in ("mosaic", "triton")}, messages


# No other test has these sizes, so that Triton has not compiled them.
def products(x, backend="auto"):
    return po.kron(x, x[:, :3], backend=backend), po.kron(x[:5], x, backend=backend)


def filtered(x, backend="auto"):
    return po.scan(lambda h, x: (jnp.sin(h) + x, h), x[0], x, backend=backend)


def layer(x, backend="auto"):
    w = jnp.eye(x.shape[-1]) / 2
    return po.rnn_tanh(x[:, None], None, [w, w], False, backend=backend)


@pytest.mark.parametrize(("function", "mosaic"), [(products, 0), (filtered, 1)])
def test_an_old_ptxas_costs_triton_alone(old_ptxas, function, mosaic):
    x = normal(0, (151, 173))
    kernels, (message,) = kernels_and_warnings(function, x)
    assert kernels == {"mosaic": mosaic, "triton": 0}
    assert "Unsupported .version" in message
    with pytest.raises(po.UnsupportedError, match=r"ptxas cannot assemble.*Unsupported"):
        lower_for_cuda(functools.partial(function, backend="triton"), x)


def test_triton_stands_in_for_mosaic(broken_mosaic):
    gradient = jax.grad(lambda x: layer(x)[0].sum())
    kernels, (message,) = kernels_and_warnings(gradient, normal(0, (153, 136)))
    assert kernels == {"mosaic": 0, "triton": 2}
    assert "this release lacks" in message


def test_a_long_error_keeps_its_start_and_its_end(monkeypatch):
    def write(*_):
        raise RuntimeError("at line 7:\n" + "v = u + 1\n" * 5000 + "no such type")

    monkeypatch.setattr(mosaic_emitter, "write", write)
    with pytest.raises(po.UnsupportedError, match=r"at line 7.*no such type") as caught:
        lower_for_cuda(functools.partial(layer, backend="mosaic"), normal(0, (161, 136)))
    assert len(str(caught.value)) < 1000


def test_xla_stands_in_for_both(old_ptxas, broken_mosaic):
    kernels, messages = kernels_and_warnings(layer, normal(0, (155, 136)))
    assert (kernels, len(messages)) == ({"mosaic": 0, "triton": 0}, 2)


def test_a_real_ptxas_is_accepted(monkeypatch):
    monkeypatch.setattr(lib, "cuda_path", nvidia.__path__[0])
    assert Path(lib.cuda_path, "bin/ptxas").exists()
    assert kernels_and_warnings(filtered, normal(0, (157, 173))) == ({"mosaic": 0, "triton": 1}, [])
    with pytest.raises(RuntimeError, match="version"):
        triton_calls._check_assembler(".version 99.0", ".target sm_90a")


def test_a_function_that_is_left_half_written_is_removed(broken_mosaic, monkeypatch):
    run = mosaic_emitter.run

    def in_a_function(kernel, operands, results):
        return jax.jit(lambda *operands: run(kernel, operands, results))(*operands)

    monkeypatch.setattr(mosaic_emitter, "run", in_a_function)
    kernels, (_,) = kernels_and_warnings(layer, normal(0, (159, 136)))
    assert kernels == {"mosaic": 0, "triton": 1}


SHIFTS = {
    "pad": lambda h, x: jnp.pad(h[1:], (0, 1)) + x,
    "set": lambda h, x: (jnp.roll(h, 1) + x).at[0].set(1.0),
}


@pytest.mark.parametrize("shift", SHIFTS.values(), ids=SHIFTS)
def test_no_barrier_is_copied_into_a_branch(shift):
    """The LLVM of Triton 3.6 would give the lanes at the edge a loop of their own."""

    def function(h, xs):
        return po.scan(lambda h, x: (shift(h, x), None), h, xs, backend="triton")[0]

    with plans(lanes=128):
        ptx = ptx_of(function, normal(0, 71), normal(1, (2, 71)))
    assert "bar.sync" in ptx
    assert len(re.findall(r"\bbra\b", ptx)) <= 1  # the loop over time, unless it is unrolled


@pytest.mark.parametrize(("width", "is_vectorised"), [(16, True), (128, False)])
def test_only_a_short_kernel_is_vectorised(width, is_vectorised, monkeypatch):
    """Over a long kernel's reductions, LLVM's SLP vectoriser could take minutes."""
    optimised, make = [], triton_calls._PlainBackend.make_llir

    def recorded(*args):
        optimised.append(make(*args))
        return optimised[-1]

    def function(w, h):
        step = lambda h, _: ((jax.nn.softmax(h[:, None] + w, 0) * h[:, None]).sum(0), None)
        return po.scan(step, h, length=3, backend="triton")[0]

    monkeypatch.setattr(triton_calls._PlainBackend, "make_llir", recorded)
    with plans(lanes=width):
        lower_for_cuda(function, normal(0, (width, width)), normal(1, width))
    (text,) = optimised
    assert (" x float>" in text) == is_vectorised


@pytest.mark.parametrize(("rows", "limits"), [(163, ["255"]), (163_000, [])])
def test_threads_take_all_registers_only_where_no_block_then_waits(rows, limits):
    ptx = ptx_of(functools.partial(filtered, backend="triton"), normal(0, (9, rows)))
    assert re.findall(r"\.maxnreg (\d+)", ptx) == limits
