"""Layers whose weights span a cluster, or are read from L2 at every step."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops as po
from pallas_ops._runtime.autotuning import relative_error
from tests.rnn_support import GATES, Call
from tests.rows_support import plans
from tests.support import (
    MOSAIC,
    ON_GPU,
    RECURRENT_KERNELS,
    assert_close,
    lower_for_cuda,
    lowered_kernels,
    run,
    tolerance,
    with_gradients,
)

WIDEST = {
    (cell, dtype): (2048 if gates == 1 else 1024) // jnp.dtype(dtype).itemsize
    for cell, gates in GATES.items()
    for dtype in ("bfloat16", "float32")
}
LENGTH = 21 if ON_GPU else 3
on_mosaic = pytest.mark.parametrize("backend", [MOSAIC])


def shapes(call):
    def like(*shape):
        return jax.ShapeDtypeStruct(shape, call.dtype)

    size = GATES[call.cell] * call.hidden
    params = [like(size, call.inputs), like(size, call.hidden), like(size), like(size)]
    flags = jax.ShapeDtypeStruct((call.length, call.batch), bool)
    lengths = jax.ShapeDtypeStruct((call.batch,), jnp.int32)
    return like(call.length, call.batch, call.inputs), None, params, lengths, flags


@pytest.mark.uninterpreted
@pytest.mark.parametrize(("cell", "dtype"), WIDEST)
def test_every_width_up_to_the_limit_has_a_plan(cell, dtype, pretend_gpu, log):
    pretend_gpu(90)
    for hidden in range(WIDEST[cell, dtype], 0, -127):
        call = Call(100, hidden=hidden, cell=cell, dtype=dtype)
        stack = shapes(call)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("pallas_ops._operators.rnn.layer.run_stack", lambda *_: None)
            jax.eval_shape(functools.partial(call.function(), backend="auto"), *stack)
    assert {message.split()[2] for message in log()} == {"mosaic:"}


@pytest.mark.uninterpreted
@pytest.mark.parametrize("backend", ["mosaic", "triton"])
@pytest.mark.parametrize(
    "call",
    [
        Call(hidden=1, dtype="float16"),
        pytest.param(Call(hidden=330, dtype="bfloat16"), marks=pytest.mark.quick),
        Call(hidden=1024, batch=500, cell="rnn_tanh", dtype="float16"),
        Call(hidden=512, cell="lstm", dtype="bfloat16"),
        Call(hidden=256, cell="gru"),
    ],
    ids=repr,
)
def test_lowers(backend, call):
    function = functools.partial(with_gradients(call.function()), backend=backend)
    assert lowered_kernels(lower_for_cuda(function, *shapes(call)), backend) == 2


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    "call",
    [
        Call(hidden=1024, batch=1, cell="lstm"),
        Call(hidden=1536, batch=33, cell="lstm", dtype="bfloat16"),
        Call(hidden=999, batch=512, cell="gru"),
        Call(hidden=2048, batch=7, cell="rnn_tanh"),
    ],
    ids=repr,
)
def test_the_sizes_of_published_models_have_kernels(call):
    function = functools.partial(with_gradients(call.function()), backend="mosaic")
    report = po.explain(function)(*shapes(call))
    assert [each.strategy.split()[-1] for each in report] == ["tiles"] * 2


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("spread", [False, True])
def test_float32_is_as_accurate_as_tf32_at_any_scale(backend, scale, spread):
    """All terms are positive, so that every element must be accurate by itself."""
    rng, hidden = np.random.default_rng(0), 320 if backend == "mosaic" else 64

    def mixed(*shape):
        return (rng.uniform(1, 2, shape) * 10.0 ** rng.integers(-4, 5, shape)).astype("float32")

    # Each unit has a scale of its own, and so has each step.
    units, steps = mixed(hidden), np.float32([1e-3, 1e3, 1.0])[:, None, None]
    w = rng.uniform(0, 1 / hidden, (hidden, hidden)) * units / units[:, None]
    w = (w / scale).astype("float32")
    xs, cotangent = (steps * rng.uniform(1, 2, (3, 9, hidden)).astype("float32") for _ in range(2))
    xs, cotangent = xs * units * np.float32(scale), cotangent / units / np.float32(scale)

    def function(w, xs, backend):
        def states(w, xs):
            return po.scan(lambda h, x: (h @ w * scale + x,) * 2, xs[0], xs, backend=backend)[1]

        result, pull = jax.vjp(states, w, xs)
        return result, *pull(jnp.asarray(cotangent, result.dtype))

    with plans(rows=8, spread=spread):
        actual = run(function, w, xs, backend=backend, kernels=2)
    with jax.enable_x64():
        expected = function(np.float64(w), np.float64(xs), "reference")
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=3e-3)


def check(function, arrays, backend, dtype):
    actual = run(function, *arrays, backend=backend, kernels=2)
    expected = run(function, *arrays, backend="reference")
    # A unit that is near 0 in a small batch is still a sum of hundreds of larger terms.
    assert_close(*(jax.tree.map(np.ravel, it[0]) for it in (actual, expected)), tolerance(dtype))
    # In the norm, since rounding flips a few of a ReLU's slopes.
    assert relative_error(actual[1], expected[1]) < 0.06


@pytest.mark.parametrize("backend", RECURRENT_KERNELS)
@pytest.mark.parametrize(
    "call",
    [
        Call(LENGTH, 11, hidden=1024, dtype="bfloat16", lengths=True, resets=True),
        Call(
            LENGTH,
            300 if ON_GPU else 9,
            hidden=601,
            cell="rnn_tanh",
            dtype="float16",
            bidirectional=True,
        ),
        Call(LENGTH, 3, hidden=512, cell="rnn_tanh", lengths=True),
        Call(
            LENGTH, 9, hidden=512, cell="lstm", dtype="bfloat16", lengths=True, bidirectional=True
        ),
        Call(LENGTH, 9, hidden=256, cell="lstm", resets=True),
        Call(LENGTH, 70 if ON_GPU else 9, hidden=333, cell="gru", dtype="float16", lengths=True),
    ],
    ids=repr,
)
def test_wide_layers(backend, call):
    with plans(spread=False):
        check(with_gradients(call.function()), call.arrays(), backend, call.dtype)


@on_mosaic
@pytest.mark.parametrize(
    ("blocks", "warps", "rows"),
    [(1, 8, 8), (1, 16, 16), (2, 4, 32), (4, 8, 16), (8, 4, 8)],
)
def test_each_arrangement_of_a_cluster(backend, blocks, warps, rows):
    call = Call(LENGTH, 41, hidden=250, cell="gru", dtype="bfloat16", lengths=True)
    with plans(blocks=blocks, warps=warps, rows=rows) as launched:
        check(with_gradients(call.function()), call.arrays(), backend, call.dtype)
    assert {plan.arrangement[:3] for plan in launched} == {(blocks, warps, rows // 8)}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "cell", "hidden"),
    [
        pytest.param("mosaic", "lstm", 256, marks=MOSAIC.marks),
        pytest.param("mosaic", "lstm", 700, marks=MOSAIC.marks),
        pytest.param("mosaic", "rnn_relu", 128, marks=MOSAIC.marks),
        ("triton", "gru", 200),
    ],
)
def test_a_crowded_gpu_gives_the_same_bits_a_thousand_times(backend, cell, hidden):
    """An ensemble with more blocks than the GPU holds, beside another thread's work."""
    call = Call(9, 403, hidden=hidden, cell=cell, dtype="bfloat16", lengths=True)
    x, hx, params, lengths, _ = call.arrays()
    arrays = jax.device_put(
        (x, hx, [np.stack([each, -each, each / 2]).astype(x.dtype) for each in params])
    )

    def ensemble(x, hx, params, backend):
        return jax.vmap(lambda params: call.function()(x, hx, params, lengths, None, backend))(
            params
        )

    function = jax.jit(functools.partial(with_gradients(ensemble), backend=backend))
    with plans(spread=False):
        function = function.lower(*arrays).compile()
    first = function(*arrays)
    assert_close(first[0], ensemble(*arrays, "reference"), tolerance(call.dtype))
    differs = jax.jit(lambda count, a, b: count + (relative_error(a, b) != 0))

    def repeat(times):
        count = jnp.int32(0)
        for _ in range(times):
            count = differs(count, function(*arrays), first)
        return int(count)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(repeat, [500, 500])) == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("cell", GATES)
def test_packed_bidirectional_stack_matches_pytorch(cell):
    torch = pytest.importorskip("torch")
    call = Call(12, 5, hidden=200, layers=2, bidirectional=True, cell=cell)
    (x, hx, params, *_), lengths = call.arrays(), np.int32([12, 1, 7, 12, 3])
    kind = {"gru": torch.nn.GRU, "lstm": torch.nn.LSTM}.get(cell)
    kind = kind or functools.partial(torch.nn.RNN, nonlinearity=cell.removeprefix("rnn_"))
    module = kind(
        call.inputs, call.hidden, 2, bidirectional=True, device="cuda", dtype=torch.float64
    )
    module.load_state_dict(dict(zip(module.state_dict(), map(torch.tensor, params), strict=True)))
    leaves = jax.tree.map(lambda each: torch.tensor(each).cuda().double().requires_grad_(), (x, hx))
    packed = torch.nn.utils.rnn.pack_padded_sequence(leaves[0], lengths, enforce_sorted=False)
    output, state = module(packed, leaves[1])
    results = torch.nn.utils.rnn.pad_packed_sequence(output)[0], state
    total = sum((each**2).sum() for each in jax.tree.leaves(results))
    gradients = torch.autograd.grad(total, [*jax.tree.leaves(leaves), *module.parameters()])
    expected = jax.tree.map(
        lambda each: np.float32(each.detach().cpu().numpy()), (results, gradients)
    )

    def ours(x, hx, params, backend):
        def loss(*args):
            results = call.function()(*args, lengths, None, backend)
            return sum((each**2).sum() for each in jax.tree.leaves(results)), results

        return jax.grad(loss, (0, 1, 2), has_aux=True)(x, hx, params)[::-1]

    backend = "mosaic" if po.lstm.is_backend_supported("mosaic") else "triton"
    with jax.default_matmul_precision("highest"):
        actual = run(ours, x, hx, po.rnn_params(module.state_dict()), backend=backend, kernels=4)
    assert_close(actual[0], expected[0], 1e-4)
    assert relative_error(actual[1], expected[1]) < 1e-4
