import functools
import json
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_ops as po
from pallas_ops._operators.gemm import cudnn
from pallas_ops._runtime import device, triton_calls, tuning
from tests.support import (
    CUDNN,
    FLOATS,
    GPU,
    MOSAIC,
    ON_GPU,
    ROOT,
    assert_close,
    assert_equal,
    assert_same_types,
    forced,
    lower_for_cuda,
    lowered_kernels,
    normal,
    run,
    with_gradients,
)

each_kernel = pytest.mark.parametrize("backend", [MOSAIC, "triton", CUDNN])
every_backend = pytest.mark.parametrize("backend", [MOSAIC, "triton", CUDNN, "reference"])
ACTIVATIONS = [None, "relu", "gelu", "silu"]
ROUNDING = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5}
ones = functools.partial(jnp.ones, dtype=jnp.bfloat16)


def operands(m, n, k, batch=(), bias=None):
    arrays = [normal(0, (*batch, m, k), "bfloat16"), normal(1, (*batch, k, n), "bfloat16", k**-0.5)]
    return [*arrays, normal(2, (n,), bias)] if bias else arrays


def gemm(a, b, bias=None, **options):
    return (po.bmm_bf16 if a.ndim == 3 else po.mm_bf16)(a, b, bias, **options)


@st.composite
def products(draw):
    side = st.integers(1, 700 if ON_GPU else 140) | st.sampled_from([8, 64, 128])
    shape = draw(side), draw(side), draw(side), draw(st.sampled_from([(), (), (1,), (2,)]))
    options = {
        "activation": draw(st.sampled_from(ACTIVATIONS)),
        "out_dtype": draw(st.sampled_from(FLOATS)),
    }
    return shape, draw(st.sampled_from([None, *FLOATS])), options


def check(backend, arrays, gradients=True, **options):
    function = functools.partial(with_gradients(gemm) if gradients else gemm, **options)
    actual = run(function, *arrays, backend=backend, kernels=3 if gradients else 1)
    expected = run(function, *arrays, backend="reference")
    assert_same_types(actual, expected)
    values = [jax.tree.leaves(each)[0] for each in (actual, expected)]
    assert_close(*values, ROUNDING[values[0].dtype.name])
    assert_close(actual, expected, 2e-2)


@given(products())
def test_reference_matches_numpy(product):
    shape, bias, options = product
    a, b, *rest = arrays = operands(*shape, bias)
    x = sum(map(np.float64, rest), np.float64(a) @ np.float64(b))
    expected = {
        None: x,
        "relu": np.maximum(x, 0),
        "gelu": x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        "silu": x / (1 + np.exp(-x)),
    }[options["activation"]]
    function = po.reference.bmm_bf16 if a.ndim == 3 else po.reference.mm_bf16
    assert_close(function(*arrays, **options), expected, ROUNDING[options["out_dtype"]])


@each_kernel
@settings(max_examples=settings().max_examples // 2)
@given(products())
def test_values_and_gradients(backend, product):
    (*sides, batch), bias, options = product
    if backend == "cudnn":  # it has no plan for most sizes that are not aligned
        sides = [-(-side // 8) * 8 for side in sides]
    check(backend, operands(*sides, batch, bias), **options)


@pytest.mark.parametrize(
    ("backend", "tactic"),
    [
        pytest.param(*each.values, tactic, marks=each.marks)
        for each in (MOSAIC, pytest.param("triton"), CUDNN)
        for tactic in tuning.tactics("pallas_ops._operators.gemm", *each.values)
    ],
)
def test_each_tactic(backend, tactic, monkeypatch):
    """With more tiles than blocks, and more steps than stages."""
    sides = (3000, 4104, 712) if ON_GPU else (264, 264, 136)
    if not ON_GPU:
        monkeypatch.setattr(device, "target", lambda: device.Device(90, True, cores=2))
    with forced(json.loads(tactic)):
        check(backend, operands(*sides, bias="bfloat16"), gradients=ON_GPU, activation="silu")


@pytest.mark.skipif(ON_GPU and GPU.cc != 90, reason="the tiles are Hopper's")
@pytest.mark.parametrize(
    ("sides", "columns"), [((1, 30001, 72), 256), ((5, 9000, 136), 64), ((16, 70, 2600), 32)]
)
def test_a_few_rows_take_tiles_as_wide_as_fill_the_gpu(sides, columns):
    with mock.patch.object(triton_calls, "triton_call", wraps=triton_calls.triton_call) as call:
        check("triton", operands(*sides, bias="float32"), gradients=ON_GPU, activation="silu")
    assert call.call_args_list[0].kwargs["BLOCKS"][1] == columns


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [MOSAIC, "triton"])
@pytest.mark.parametrize("out_dtype", ["bfloat16", "float32"])
def test_unaligned_sizes(backend, out_dtype):
    check(backend, operands(1001, 2051, 333, (3,), "float32"), out_dtype=out_dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [MOSAIC, "triton"])
@pytest.mark.parametrize("columns", [2**15, 2**15 + 1])
def test_offsets_past_2_to_the_31(backend, columns):
    @jax.jit
    def is_right(a, b):
        return (po.mm_bf16(a, b, backend=backend) == 8 * a[:, :1]).all()

    rows = (jnp.arange(2**16 + 9) % 7).astype(jnp.bfloat16)
    assert is_right(jnp.tile(rows[:, None], 8), ones((8, columns)))


@pytest.mark.parametrize("backend", [MOSAIC, "triton", "reference"])
def test_sum_and_bias_are_float32_and_rounded_once(backend):
    def results(a, b, backend):
        wide = po.mm_bf16(a, b, out_dtype=jnp.float32, backend=backend)
        biased = po.mm_bf16(a[:1], b[:, :1], -256 * ones(1), backend=backend)
        return wide, po.mm_bf16(a, b, backend=backend), biased

    wide, narrow, biased = run(results, ones((3, 257)), ones((257, 5)), backend=backend)
    assert_equal([wide, narrow], [np.full((3, 5), 257), np.full((3, 5), 256)])
    assert_equal(biased, [[1]])


@pytest.mark.parametrize("backend", [MOSAIC, "triton"])
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_extreme_values_pass_the_activation_as_in_jax(backend, activation):
    a = jnp.array([[np.nan], [np.inf], [1e30], [-1e30], [200], [-200]], jnp.bfloat16)
    function = functools.partial(gemm, activation=activation)
    expected = run(function, a, ones((1, 1)), backend="reference")
    assert_equal(run(function, a, ones((1, 1)), backend=backend), expected)


@every_backend
@pytest.mark.parametrize("sides", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_axis(backend, sides):
    m, n, k = sides
    result, _ = with_gradients(gemm)(ones((m, k)), ones((k, n)), -ones(n), backend=backend)
    assert_equal(result, -np.ones((m, n)))


@every_backend
def test_out_is_written_and_returned(backend):
    out = jax.new_ref(jnp.zeros((2, 8, 16)))
    function = functools.partial(po.mm_bf16, out_dtype=jnp.float32, backend=backend)
    result = jax.jit(lambda a, b, out: function(a, b, out=out.at[1]))(
        ones((8, 24)), ones((24, 16)), out
    )
    assert_equal(out[...], [np.zeros((8, 16)), np.full((8, 16), 24)])
    assert_equal(result, out[1])


@each_kernel
@pytest.mark.parametrize("axes", [(0, 0, None), (0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap_is_one_launch(backend, axes):
    a, b, bias = operands(8, 16, 24, (2,), "float32")
    whole = a, b, np.stack([bias, -bias])
    arrays = [each[0] if axis is None else each for each, axis in zip(whole, axes, strict=True)]

    def mapped(*arrays, backend):
        return jax.vmap(functools.partial(gemm, backend=backend), axes)(*arrays)

    actual = run(with_gradients(mapped), *arrays, backend=backend, kernels=3)
    assert_close(actual, run(with_gradients(mapped), *arrays, backend="reference"), 2e-2)


@pytest.mark.uninterpreted
@pytest.mark.parametrize("backend", ["mosaic", "triton"])
def test_gradient_of_a_shared_operand_is_never_held_for_each_group(backend):
    def mapped(a, b):
        return jax.vmap(lambda a: po.mm_bf16(a, b, backend=backend))(a)

    text = lower_for_cuda(with_gradients(mapped), ones((7, 8, 64)), ones((64, 128)))
    assert lowered_kernels(text, backend) == 3
    assert "7x64x128" not in text
    assert "stablehlo.transpose" not in text


@pytest.mark.uninterpreted
@pytest.mark.parametrize("backend", [pytest.param("mosaic", marks=pytest.mark.quick), "triton"])
@pytest.mark.parametrize(
    ("sides", "activation", "out_dtype"),
    [
        ((300, 520, 130), "gelu", "bfloat16"),
        ((3, 5, 257), None, "float16"),
        ((4096, 4001, 64), None, "float32"),
    ],
)
def test_lowers(backend, sides, activation, out_dtype):
    options = {"activation": activation, "out_dtype": out_dtype, "pdl": backend == "mosaic"}
    function = functools.partial(with_gradients(gemm), backend=backend, **options)
    assert (
        lowered_kernels(lower_for_cuda(function, *operands(*sides, bias="float32")), backend) == 3
    )


@pytest.mark.parametrize("backend", [MOSAIC])
def test_dependent_launches_see_each_other(backend):
    size = 2048 if ON_GPU else 16

    def chain(x, turn, backend):
        for _ in range(20 if ON_GPU else 2):
            x = po.mm_bf16(x, turn, pdl=backend == "mosaic", backend=backend)
        return x

    arrays = normal(0, (size, size), "bfloat16"), jnp.roll(jnp.eye(size, dtype=jnp.bfloat16), 5, 0)
    assert_equal(run(chain, *arrays, backend=backend), run(chain, *arrays, backend="reference"))


@pytest.mark.parametrize("backend", [CUDNN])
def test_cudnn_runs_a_kernel_of_its_own(backend):
    from jax.experimental.mosaic.gpu import profiler

    function = jax.jit(functools.partial(gemm, backend=backend))
    _, kernels = profiler.measure(function, aggregate=False)(*operands(512, 512, 512))
    print(kernels)
    assert any(re.search("cudnn|xmma|cutlass|nvjet", name) for name, _ in kernels), kernels


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("cc", "sides", "options", "expected"),
    [
        (90, (2048, 2048, 2048), {"pdl": True}, "reference"),
        (90, (8192, 8192, 8192), {}, "mosaic"),
        (90, (4096, 4096, 4096), {"activation": "silu"}, "mosaic"),
        (90, (4096, 50257, 700), {}, "mosaic"),
        (90, (33, 35, 37), {}, "reference"),
        (100, (4096, 50257, 700), {"pdl": True}, "reference"),
    ],
)
def test_auto_takes_xla_where_that_is_fastest(pretend_gpu, log, cc, sides, options, expected):
    pretend_gpu(cc)
    m, n, k = sides
    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(m, k), (k, n)]]
    jax.eval_shape(functools.partial(gemm, **options), *shapes)
    assert log()[0].startswith(f"mm_bf16: using {expected}")


@pytest.mark.uninterpreted
def test_missing_cudnn(pretend_gpu, monkeypatch):
    pretend_gpu(90)
    monkeypatch.setattr(device, "_is_installed", lambda module: module != "cudnn")
    assert_equal(gemm(ones((1, 3)), ones((3, 1))), [[3]])
    assert not po.mm_bf16.is_backend_supported("cudnn")
    with pytest.raises(po.UnsupportedError, match=r"pip install 'pallas-ops\[cudnn\]'"):
        gemm(ones((8, 8)), ones((8, 8)), backend="cudnn")


@pytest.mark.uninterpreted
def test_cudnns_frontend_without_its_library(pretend_gpu, monkeypatch):
    pretend_gpu(90)
    create_handle = mock.Mock(side_effect=RuntimeError("Unable to dlopen libcudnn.so"))
    monkeypatch.setitem(sys.modules, "cudnn", mock.Mock(create_handle=create_handle))
    monkeypatch.setattr(device, "_is_installed", lambda module: True)
    for name in "_handle", "why_not_loaded":  # without their caches
        monkeypatch.setattr(cudnn, name, getattr(cudnn, name).__wrapped__)
    assert_equal(gemm(ones((1, 3)), ones((3, 1))), [[3]])
    create_handle.assert_not_called()
    assert not po.mm_bf16.is_backend_supported("cudnn")
    assert po.mm_bf16.is_backend_supported("cudnn", cc=90)
    with pytest.raises(po.UnsupportedError, match=r"cuDNN does not load .*libcudnn"):
        gemm(ones((8, 8)), ones((8, 8)), backend="cudnn")


@pytest.mark.uninterpreted
@pytest.mark.parametrize("backend", ["mosaic", "triton", "cudnn", "reference"])
def test_support_table_in_the_docs_is_true(backend, monkeypatch):
    page = (ROOT / "docs/gemm.md").read_text("utf-8")
    (line,) = re.findall(rf"^\| `{backend}` \|(.*)\|$", page, re.MULTILINE)
    capabilities, library, *features = (cell.strip() for cell in line.split("|"))
    listed = {"9.0": [90], "8.0 or later": [80, 90, 100], "any": [75, 80, 90, 100]}[capabilities]
    assert [
        cc for cc in (75, 80, 90, 100) if po.mm_bf16.is_backend_supported(backend, cc)
    ] == listed

    def works(*bias, export=False, **options):
        function = jax.jit(functools.partial(gemm, backend=backend, **options))
        try:
            if export:
                jax.export.export(function, platforms=["cuda"])(*operands(64, 64, 64))
            else:
                lower_for_cuda(function, *operands(64, 64, 64), *bias)
        except (NotImplementedError, ValueError):
            return False
        return True

    monkeypatch.setattr(device, "_is_installed", lambda module: False)
    assert works() == (library == "")
    monkeypatch.setattr(device, "_is_installed", lambda module: True)
    if backend == "cudnn" and ON_GPU:
        pytest.importorskip("cudnn")
    found = [
        works(ones(64)),
        all(works(activation=each) for each in ACTIVATIONS[1:]),
        all(works(out_dtype=each) for each in FLOATS),
        works(pdl=True),
        works(export=True),
    ]
    assert found == [each == "yes" for each in features]


@pytest.mark.parametrize("backend", ["auto", "mosaic", "cudnn", "reference"])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": ones((1, 2, 3))}, ValueError, r"a must have shape \(M, K\), got \(1, 2, 3\)"),
        ({"b": ones(3)}, ValueError, r"b must have shape \(K, N\), got \(3,\)"),
        ({"b": ones((5, 4))}, ValueError, r"a of shape \(2, 3\), b must .*\(3, 4\), got \(5, 4\)"),
        ({"b": np.ones((3, 4))}, TypeError, "b must have dtype bfloat16, got float32"),
        ({"bias": ones((1, 4))}, ValueError, r"bias must have shape .*\(4,\), got \(1, 4\)"),
        ({"bias": np.ones(4, int)}, TypeError, "bias must have one of the dtypes"),
        ({"activation": "tanh"}, ValueError, "activation must be one of .* got 'tanh'"),
        ({"out_dtype": "int8"}, TypeError, "out_dtype must be one of .* got 'int8'"),
        ({"out_dtype": "half a float"}, TypeError, "out_dtype must be one of"),
        ({"out_dtype": "float32"}, TypeError, "out must have the dtype .*float32, got bfloat16"),
        ({"a": ones((5, 3))}, ValueError, r"out must have shape .*\(5, 4\), got \(2, 4\)"),
        ({"out": ones((2, 4))}, TypeError, r"out must be a jax\.Ref"),
        ({"pdl": "yes"}, TypeError, "pdl must be True or False"),
        ({"backend": "cublas"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_argument_writes_nothing(backend, changes, error, message):
    out = jax.new_ref(ones((2, 4)))
    with pytest.raises(error, match=message):
        po.mm_bf16(
            **{"a": ones((2, 3)), "b": ones((3, 4)), "out": out, "backend": backend, **changes}
        )
    assert_equal(out[...], np.ones((2, 4)))


def test_batches_must_agree():
    with pytest.raises(
        ValueError, match=r"b must have shape \(B, K, N\) = \(2, 4, 5\), got \(1, 4"
    ):
        po.bmm_bf16(ones((2, 3, 4)), ones((1, 4, 5)))
