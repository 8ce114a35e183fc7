"""The choice of backend, its log and its errors, as users meet them."""

import functools
import re
import subprocess
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops._operators.rnn import layer
from pallas_ops._runtime import device, triton_calls, tuning
from tests.rnn_support import Call
from tests.subjects import KERNELS, KRON, LEAKY_RNN, RNN_RELU, SUBJECTS
from tests.support import (
    GPU,
    ON_GPU,
    TARGETS,
    assert_close,
    assert_equal,
    lower_for_cuda,
    lowered_kernels,
    with_gradients,
)

pytestmark = pytest.mark.uninterpreted
each_subject = pytest.mark.parametrize("subject", SUBJECTS, ids=lambda each: each.name)


def trace_rnn(backend="auto", precision=None, **call):
    call = Call(**call)
    function = functools.partial(call.function(precision=precision), backend=backend)
    jax.eval_shape(function, *call.arrays())


@pytest.mark.parametrize(
    ("backend", "cc", "supported"),
    [
        ("mosaic", 80, False),
        ("mosaic", 90, True),
        ("mosaic", 100, False),
        ("triton", 75, False),
        ("triton", 80, True),
        ("triton", 100, True),
        ("cudnn", 90, False),
        ("reference", 50, True),
        ("auto", None, True),
        ("triton", None, ON_GPU),
        ("mosaic", None, ON_GPU and GPU.cc == 90),
    ],
)
def test_is_backend_supported(backend, cc, supported):
    assert po.rnn_relu.is_backend_supported(backend, cc) is supported
    assert po.kron.is_backend_supported(backend, cc=cc) is (supported and backend != "mosaic")


def test_bad_backend_arguments():
    with pytest.raises(ValueError, match=r"backend must be one of .* got 'cuda'"):
        po.kron(1, 1, backend="cuda")
    with pytest.raises(ValueError, match="backend must be one of"):
        po.kron.is_backend_supported("cuda")
    with pytest.raises(TypeError, match=r"cc must be .* got 9\.0"):
        po.kron.is_backend_supported("triton", 9.0)


@pytest.mark.parametrize(
    ("cc", "call", "expected"),
    [
        (None, {}, "reference: there is no CUDA GPU"),
        (90, {}, "mosaic"),
        (90, {"hidden": 256, "length": 50}, "mosaic"),
        (90, {"hidden": 256, "length": 2}, "reference: not mosaic: XLA's loop is faster"),
        (90, {"precision": "highest"}, "mosaic"),
        (90, {"precision": "highest", "dtype": "bfloat16"}, "mosaic"),
        (
            90,
            {"hidden": 3500, "dtype": "bfloat16"},
            "reference: not mosaic: dot_general on bfloat16[3,3500], bfloat16[3500,3500] "
            "has weights that do not fit on chip",
        ),
        (80, {}, "triton"),
        (100, {}, "triton"),
        (75, {}, "reference: not mosaic"),
    ],
)
def test_auto_logs_its_choice(pretend_gpu, log, cc, call, expected):
    pretend_gpu(cc)
    trace_rnn(**call)
    (message,) = log()
    assert message.startswith(f"rnn_relu: using {expected}")


def test_default_matmul_precision_is_followed(pretend_gpu):
    pretend_gpu(90)
    with (
        jax.default_matmul_precision("highest"),
        mock.patch.object(layer, "run_stack", wraps=layer.run_stack) as run_stack,
    ):
        trace_rnn()
        trace_rnn(precision=jax.lax.Precision.DEFAULT)
    assert [each.args[0].true_float32 for each in run_stack.call_args_list] == [True, False]


def test_missing_triton(pretend_gpu, monkeypatch, log):
    pretend_gpu(90)
    monkeypatch.setattr(device, "_is_installed", lambda module: False)
    assert_equal(po.kron([1, 2], [3]), [3, 6])
    assert "jax-triton is not installed" in log()[0]
    assert not po.kron.is_backend_supported("triton")
    assert po.kron.is_backend_supported("triton", 90)
    with pytest.raises(po.UnsupportedError, match="pip install jax-triton"):
        po.kron([1, 2], [3], backend="triton")


def test_refusal_gives_the_reason_and_the_alternatives(pretend_gpu):
    pretend_gpu(90)
    assert issubclass(po.UnsupportedError, NotImplementedError)
    with pytest.raises(po.UnsupportedError, match=r"no such kernel.*'mosaic', 'triton'"):
        trace_rnn("cudnn")
    with jax.enable_x64(), pytest.raises(po.UnsupportedError, match=r"float64.*can: 'reference'"):
        trace_rnn("triton", dtype="float64")
    pretend_gpu(80)
    reason = r"rnn_relu.*'mosaic'.*Hopper.*'triton', 'reference'"
    with pytest.raises(po.UnsupportedError, match=reason):
        trace_rnn("mosaic")


@pytest.mark.parametrize(("subject", "backend"), KERNELS)
def test_named_backend_never_runs_the_reference_on_a_cpu(subject, backend):
    args = jax.device_put(subject.arrays(), jax.devices("cpu")[0])
    with pytest.raises(po.UnsupportedError, match=f"'{backend}'.*need a CUDA GPU.*'reference'"):
        subject.function(*args, backend)


@pytest.mark.parametrize("subject", [KRON, RNN_RELU, LEAKY_RNN], ids=lambda each: each.name)
def test_auto_runs_cpu_arrays_beside_a_gpu(pretend_gpu, log, subject):
    pretend_gpu(90)
    args = jax.device_put(subject.arrays(), jax.devices("cpu")[0])
    function = jax.jit(with_gradients(subject.function), static_argnames="backend")
    assert_close(function(*args, backend="auto"), function(*args, backend="reference"), 1e-5)
    assert any("using reference: kernels need a CUDA GPU" in message for message in log())


@each_subject
def test_auto_exports_mosaic_or_the_reference(pretend_gpu, subject):
    if not ON_GPU:
        pretend_gpu(90)
    args = subject.arrays()
    function = jax.jit(functools.partial(with_gradients(subject.function), backend="auto"))
    exported = jax.export.export(function, platforms=["cpu", "cuda"])(*args)
    assert lowered_kernels(exported.mlir_module(), "triton") == 0
    if subject is RNN_RELU and po.rnn_relu.is_backend_supported("mosaic"):
        assert lowered_kernels(exported.mlir_module(), "mosaic") == 2
    expected = with_gradients(subject.function)(*args, backend="reference")
    assert_close(exported.call(*args), expected, subject.tolerance)


@pytest.mark.parametrize(("subject", "backend"), KERNELS)
def test_named_backend_exports_and_reloads_with_its_gradient(subject, backend):
    args, function = subject.arrays(), jax.jit(functools.partial(subject.function, backend=backend))
    export = functools.partial(jax.export.export, function, platforms=["cuda"])
    waived = [jax.export.DisabledSafetyCheck.custom_call(TARGETS["triton"])] * (backend == "triton")
    if waived:
        with pytest.raises(ValueError, match=TARGETS["triton"]):
            export()(*args)
    reloaded = jax.export.deserialize(export(disabled_checks=waived)(*args).serialize(vjp_order=1))
    assert lowered_kernels(reloaded.vjp().mlir_module(), backend) >= 1
    if ON_GPU:
        expected = with_gradients(subject.function)(*args, backend="reference")
        assert_close(with_gradients(reloaded.call)(*args), expected, subject.tolerance)


def test_exported_kron_reloads():
    a, b = jnp.array([1, 2]), jnp.array([1, 10])
    stored = jax.export.export(jax.jit(po.kron))(a, b).serialize()
    assert_equal(jax.export.deserialize(stored).call(a, b), [1, 10, 2, 20])


@each_subject
def test_symbolic_shapes_take_the_reference(pretend_gpu, subject):
    pretend_gpu(90)
    rows, weights = subject.arrays()
    shape = (*jax.export.symbolic_shape("batch"), *rows.shape[1:])
    function = jax.jit(functools.partial(subject.function, backend="auto"))
    exported = jax.export.export(function)(jax.ShapeDtypeStruct(shape, rows.dtype), weights)
    assert_close(
        exported.call(rows, weights),
        subject.function(rows, weights, "reference"),
        subject.tolerance,
    )


@pytest.mark.parametrize("cc", [80, 100])
@each_subject
def test_triton_compiles_for_other_gpus(pretend_gpu, subject, cc):
    pretend_gpu(cc)
    function = functools.partial(with_gradients(subject.function), backend="triton")
    assert lowered_kernels(lower_for_cuda(function, *subject.arrays()), "triton") >= 2


def test_later_rows_of_a_tuning_table_override_earlier_ones(pretend_gpu, monkeypatch):
    pretend_gpu(90)
    rows = [
        {"a": 1, "b": 1, "c": 1},
        {"when": {"cc": 90, "min_size": 4}, "a": 2},
        {"when": {"max_size": 4}, "b": 3},
        {"when": {"cc": 80}, "c": 4},
    ]
    monkeypatch.setattr(tuning, "_table", lambda package: {"kernel": rows})
    found = [list(tuning.lookup("", "kernel", size=size).values()) for size in (3, 4, 5)]
    assert found == [[1, 3, 1], [2, 3, 1], [2, 1, 1]]


def test_numpy_arrays_and_lists_are_accepted():
    assert_equal(KRON.function(np.array([1.0, 2.0]), [1, 10], "auto"), [1, 10, 2, 20])


@pytest.mark.parametrize(
    ("cc", "version"), [(80, 8.5), (90, 8.5), (100, 8.7), (103, 8.8), (120, 8.7), (121, 8.8)]
)
def test_triton_writes_ptx_that_an_older_ptxas_assembles(cc, version, monkeypatch, tmp_path):
    import triton

    programs = []
    monkeypatch.setattr(device, "target", lambda: device.Device(cc))
    monkeypatch.setattr(
        triton_calls, "without_paired_adds", lambda ptx: programs.append(ptx) or ptx
    )
    lower_for_cuda(lambda a: po.kron(a, a, backend="triton"), np.ones((13, cc), "float32"))
    if triton.__version__.startswith("3.6."):
        version = 8.7 if cc < 100 else 8.8
    (ptx,) = programs
    assert f".version {version}\n" in ptx
    # Triton's older ptxas is that of CUDA 12.9, as `jax[cuda12]` has, or 12.8 in Triton 3.6.
    tools = triton.knobs.nvidia
    ptxas = tools.ptxas_blackwell if cc >= 100 and tools.ptxas.version == "12.8" else tools.ptxas
    (tmp_path / "kernel.ptx").write_text(ptx)
    target = re.search(r"\.target (\w+)", ptx)[1]
    subprocess.run([ptxas.path, f"-arch={target}", "kernel.ptx"], cwd=tmp_path, check=True)
