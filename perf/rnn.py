"""Recurrent layers at T x B x H, with input size H and the input GEMM included."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

import pallas_ops as po

from .case import Case, gradient_tolerance, in_float32, normal, with_gradients

SAVING = "Saving the gates against recomputing them"
GATES = {"rnn_relu": 1, "gru": 3, "lstm": 4}
LONG, WIDTHS, PUBLISHED = "Long sequences", "widths", "Layers at published sizes"


def _ours(cell: str, x: jax.Array, params: list[jax.Array], backend: str) -> jax.Array:
    return getattr(po, cell)(x, None, params, num_layers=len(params) // 4, backend=backend)[0]


def _plain(cell: str, x: jax.Array, params: list[jax.Array]) -> jax.Array:
    if len(params) > 4:
        x = _plain(cell, x, params[:-4])
    w_ih, w_hh, b_ih, b_hh = params[-4:]

    def relu(h: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = jax.nn.relu(projected + h @ w_hh.T)
        return h, h

    def gru(h: jax.Array, projected: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, z = jnp.split(projected, 3, -1), jnp.split(h @ w_hh.T + b_hh, 3, -1)
        update = sigmoid(x[1] + z[1])
        h = (1 - update) * jnp.tanh(x[2] + sigmoid(x[0] + z[0]) * z[2]) + update * h
        return h, h

    def lstm(state: tuple, projected: jax.Array) -> tuple[tuple, jax.Array]:
        i, f, g, o = jnp.split(projected + state[0] @ w_hh.T, 4, -1)
        c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros_like(x[0])
    step, init = {"rnn_relu": (relu, zeros), "gru": (gru, zeros), "lstm": (lstm, (zeros,) * 2)}[
        cell
    ]
    return jax.lax.scan(
        step, init, x @ w_ih.T + (b_ih if cell == "gru" else b_ih + b_hh), unroll=8
    )[1]


def _cudnn(
    cell: str, x: Any, params: list[Any], cotangent: Any = None, **options: Any
) -> Callable[[], Any]:
    import torch

    # cuDNN's persistent kernel takes float16 but not bfloat16. Float32 uses TF32 by default.
    dtype = torch.float16 if x.dtype == torch.bfloat16 else x.dtype
    relu = functools.partial(torch.nn.RNN, nonlinearity="relu")
    kind = {"rnn_relu": relu, "gru": torch.nn.GRU, "lstm": torch.nn.LSTM}[cell]
    layer = kind(x.shape[2], x.shape[2], len(params) // 4, device="cuda", dtype=dtype, **options)
    layer.load_state_dict(dict(zip(layer.state_dict(), params, strict=True)))
    x = x.to(dtype)
    if cotangent is None:
        return torch.inference_mode()(lambda: layer(x))
    leaves, cotangent = [x.requires_grad_(), *layer.parameters()], cotangent.to(dtype)
    return lambda: torch.autograd.grad(layer(x)[0], leaves, cotangent)


def case(
    cell: str,
    shape: tuple[int, int, int],
    target: float | None = None,
    dtype: str = "bfloat16",
    grad: bool = False,
    layers: int = 1,
) -> Case:
    hidden, size = shape[2], GATES[cell] * shape[2]

    def inputs() -> tuple:
        weights = [normal(seed, (size, hidden), dtype, 0.7 * hidden**-0.5) for seed in (1, 2)]
        biases = [normal(seed, (size,), dtype, 0.1) for seed in (3, 4)]
        cotangent = [normal(5, shape, dtype)] if grad else []
        return normal(0, shape, dtype), layers * (weights + biases), *cotangent

    name = f"{'x'.join(map(str, shape))} {dtype}{f' L{layers}' * (layers > 1)}{' +grad' * grad}"
    ours, plain, cudnn = (functools.partial(each, cell) for each in (_ours, _plain, _cudnn))
    if not grad:
        return Case(cell, name, inputs, ours, plain, cudnn, target)
    ours, plain, tolerance = with_gradients(ours), with_gradients(plain), gradient_tolerance(dtype)
    oracle = None if dtype == "float32" else in_float32(ours)
    return Case(cell, name, inputs, ours, plain, cudnn, target, tolerance, oracle=oracle)


def _variants(grad: bool) -> list[Case]:
    """Their plain peers are the references. PyTorch has only the projection."""
    shape, projection = (1024, 64, 256), 128

    def row(cell: str, name: str, call: Callable[..., jax.Array], **changes: Any) -> Case:
        base = case(cell, shape, grad=grad)
        ours = with_gradients(call) if grad else call
        plain = functools.partial(ours, backend="reference")
        changes = {"torch": None, "name": f"{base.name}, {name}"} | changes
        oracle = in_float32(ours) if grad else None
        return replace(base, ours=ours, plain=plain, oracle=oracle, **changes)

    def masked(x: jax.Array, params: list[jax.Array], backend: str) -> jax.Array:
        return po.lstm(x, None, params, mask=x[..., 0] > -1, backend=backend)[0]

    def reset_before(x: jax.Array, params: list[jax.Array], backend: str) -> jax.Array:
        return po.gru(x, None, params, reset_after=False, backend=backend)[0]

    def projected_inputs() -> tuple:
        x, (w_ih, w_hh, *biases), *cotangent = case("lstm", shape, grad=grad).inputs()
        w_hr = normal(6, (projection, shape[2]), "bfloat16", shape[2] ** -0.5)
        params = [w_ih, w_hh[:, :projection], *biases, w_hr]
        return x, params, *(each[..., :projection] for each in cotangent)

    return [
        row("lstm", "masked", masked),
        row(
            "lstm",
            f"projected to {projection}",
            functools.partial(_ours, "lstm"),
            inputs=projected_inputs,
            torch=functools.partial(_cudnn, "lstm", proj_size=projection),
        ),
        row("gru", "reset before", reset_before),
    ]


def _many_rows() -> Case:
    """Here the choice by cost is easily wrong, so the kernel is timed by name too."""
    base = case("lstm", (100, 16384, 128), dtype="float32")

    def inputs() -> tuple:
        x, (w_ih, *others) = base.inputs()
        return x[..., :16], [w_ih[:, :16], *others]

    name, plain = f"{base.name}, 16 inputs", functools.partial(base.ours, backend="reference")
    return replace(base, name=name, inputs=inputs, plain=plain, torch=None, also=("mosaic",))


def _true_float32(hidden: int, grad: bool) -> Case:
    base = case("lstm", (256, 64, hidden), 1.0, "float32", grad)

    def exactly(function: Any, *args: Any, **options: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args, **options)

    ours, plain = (functools.partial(exactly, each) for each in (base.ours, base.plain))
    return replace(base, name=f"{base.name}, highest", ours=ours, plain=plain, torch=None)


def _saving_against_recomputing() -> list[Case]:
    """Beside the forward pass alone, these show what each way of getting the gates back costs."""
    lstm = case("lstm", (1024, 64, 256))

    def saving(x: jax.Array, params: list[jax.Array], backend: str) -> jax.Array:
        return jax.vjp(functools.partial(lstm.ours, backend=backend), x, params)[0]

    def recomputing(x: jax.Array, params: list[jax.Array], backend: str) -> jax.Array:
        """The same forward pass, and the GEMM that a backward pass would then begin with."""
        return lstm.ours(x, params, backend=backend) @ params[1].T

    ways = {
        "saving the gates and c": saving,
        "then the GEMM that recomputes the gates": recomputing,
    }
    return [
        Case(SAVING, f"lstm {lstm.name}, {way}", lstm.inputs, ours, None)
        for way, ours in ways.items()
    ]


def _published() -> list[Case]:
    models = [  # with the target forward, and then with gradients
        ("hydrology", "lstm", (365, 256, 256), "float32", 1, (2.4, 3.2)),
        ("speaker", "lstm", (160, 64, 256), "float32", 3, (6, 5)),
        ("codec", "lstm", (750, 4, 512), "float32", 2, (3, 3)),
        ("agent", "gru", (128, 256, 512), "float32", 1, (1.5, 1.8)),
        ("transducer", "lstm", (400, 32, 1024), "bfloat16", 1, (1.15, 1.1)),
        ("predictor", "lstm", (100, 16, 640), "bfloat16", 2, (2.5,)),
    ]
    return [
        replace(row, table=PUBLISHED, name=f"{model} {cell} {row.name}")
        for model, cell, shape, dtype, layers, targets in models
        for grad, target in enumerate(targets)
        for row in [case(cell, shape, target, dtype, bool(grad), layers)]
    ]


CASES = [
    case("rnn_relu", (64, 16, 128), 1.0),
    case("rnn_relu", (1024, 16, 64), 2.0),
    case("rnn_relu", (1024, 64, 128), 1.8),
    case("rnn_relu", (1024, 64, 128), 1.8, grad=True),
    case("rnn_relu", (1024, 64, 256), 2.3),
    case("rnn_relu", (1024, 64, 256), 1.5, grad=True),
    case("rnn_relu", (256, 1024, 256), 1.1),
    case("rnn_relu", (1024, 64, 128), 1.0, "float32"),
    case("rnn_relu", (1024, 64, 128), 1.5, "float32", grad=True),
    case("rnn_relu", (1024, 64, 512), 4),
    case("rnn_relu", (1024, 64, 512), 4, grad=True),
    case("rnn_relu", (512, 64, 1024), 1.5),
    case("rnn_relu", (999, 37, 201), grad=True),
    case("lstm", (1024, 64, 128), 2),
    case("lstm", (1024, 64, 128), 2, grad=True),
    case("lstm", (1024, 64, 256), 4),
    case("lstm", (1024, 64, 256), 4, grad=True),
    case("lstm", (512, 64, 512), 1.8),
    case("lstm", (1024, 64, 128), 1.5, "float32"),
    case("lstm", (1024, 64, 128), 1.5, "float32", grad=True),
    case("gru", (1024, 64, 256), 3),
    case("gru", (1024, 64, 256), 3, grad=True),
    _many_rows(),
    *(_true_float32(hidden, grad) for hidden in (128, 256) for grad in (False, True)),
    *_variants(grad=False),
    *_variants(grad=True),
    *_published(),
    *_saving_against_recomputing(),
    *(
        replace(each, table=LONG, name=f"lstm {each.name}", plain=None, torch=None)
        for each in (
            case("lstm", (length, 8, 64), None, "float32", True) for length in (10**3, 10**5)
        )
    ),
    *(
        replace(case("rnn_relu", (256, batch, hidden)), table=WIDTHS)
        for batch in (1, 64, 512)
        for hidden in (32, 77, 128, 201, 333, 512, 701, 1024)
    ),
]
