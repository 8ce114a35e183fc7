"""The recurrent operators: `rnn_relu`, `rnn_tanh`, `gru` and `lstm`."""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from jax import Array, lax
from jax.typing import ArrayLike

from pallas_ops._compiler.frontend.scan import backends, notes
from pallas_ops._compiler.frontend.scan.call import Analysis
from pallas_ops._runtime import device as devices
from pallas_ops._runtime.backends import Backend, Choice
from pallas_ops._runtime.device import Device
from pallas_ops._runtime.operator import Operator, Public
from pallas_ops.reference._cells import GRU, GRU_RESET_BEFORE, LSTM, RELU, TANH, Cell
from pallas_ops.reference._rnn import UNROLL, either_gru
from pallas_ops.reference._rnn_arguments import Stack, check

from . import layer
from .layer import Recurrence


def _for_layers(backend: Backend[Analysis]) -> Backend[Recurrence]:
    """Adapts a backend of `scan` to layers. The step is traced only if a GPU might run it."""

    def unsupported(loop: Recurrence | None, device: Device) -> str | None:
        if (reason := backend.unsupported(None, device)) or loop is None:
            return reason
        if loop.dtype.itemsize > 4:
            return f"a layer's kernels compute in bfloat16, float16 and float32, got {loop.dtype}"
        return backend.unsupported(layer.analysis_of(loop), device)

    def too_slow(loop: Recurrence, device: Device) -> str | None:
        return backend.too_slow(layer.analysis_of(loop), device)

    return replace(backend, unsupported=unsupported, too_slow=too_slow)  # type: ignore[arg-type,return-value]


_LOOPS = backends.operator("scan")
_BACKENDS = list(map(_for_layers, _LOOPS.backends))


def _run(backend: str, loop: Recurrence, choice: Choice | None, stack: Stack) -> Any:
    results = layer.run_stack(loop, choice, stack)
    if choice is None and (gpu := devices.explained.value):
        reasons = ["named by the caller"]
        if backend != "reference":
            found = (each.unsupported(loop, gpu) or each.too_slow(loop, gpu) for each in _BACKENDS)
            reasons = list(dict.fromkeys(filter(None, found)))
        for _ in stack.layers:
            results = notes.noted(results, notes.of_xla(loop.source, loop.length, UNROLL, reasons))
    return results


def _define(name: str, cell: Cell, summary: str) -> Public[..., tuple[Array, Any]]:
    operator = Operator(name, _BACKENDS, _LOOPS.package)

    def layers(
        x: ArrayLike,
        hx: Any,
        params: Sequence[ArrayLike],
        has_biases: bool = True,
        num_layers: int = 1,
        dropout: float = 0.0,
        train: bool = True,
        bidirectional: bool = False,
        batch_first: bool = False,
        *,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        key: Array | None = None,
        precision: lax.PrecisionLike = None,
        mask: ArrayLike | None = None,
        reverse: bool = False,
        backend: str = "auto",
    ) -> tuple[Array, Any]:
        """Arguments, layouts and gate order are those of PyTorch's function of this name.

        Args:
            x: (T, B, I); (B, T, I) with `batch_first`; or (T, I), unbatched.
            hx: The initial state, (layers * directions, B, H), with no B if unbatched. None is 0.
            params: `w_ih, w_hh[, b_ih, b_hh]` for each layer, forward then reverse, in one list.
            has_biases: Whether `params` has `b_ih` and `b_hh`.
            num_layers: How many layers `params` has.
            dropout: The rate between layers when `train`. It then needs `key`.
            train: If false, nothing is dropped.
            bidirectional: Whether each layer also runs backward, with weights of its own.
            batch_first: Whether B comes before T in `x`, the output, `resets` and `mask`.
            lengths: (B,) integers. Past its length a row's output is 0 and its state stays.
            resets: Booleans shaped like `x` less its last axis. Zeroes the state before that step.
            key: For dropout.
            precision: Of float32 products. None follows `jax.default_matmul_precision`.
            mask: Booleans shaped like `resets`. Where false, the output is 0 and the state stays.
            reverse: Runs every layer from the last step to the first. Outputs keep x's order.
            backend: "auto", "mosaic", "triton" or "reference".

        Returns:
            The last layer's output at every step, with directions * H features, and the last state.
        """
        flags = has_biases, num_layers, dropout, train, bidirectional, batch_first
        stack = check(cell, x, hx, params, *flags, lengths, resets, key, precision, mask, reverse)
        loop = Recurrence.of(name, stack, notes.source())
        options = {
            "directions": len(stack.layers[0]),
            "batch_first": stack.batch_first,
            "true_float32": loop.true_float32,
        }
        # Stored tuning keys lack these, so they appear only where they are set.
        rare = {"mask": mask is not None, "reverse": stack.reverse, "reset_before": cell.late_gate}
        options |= {option: True for option, is_set in rare.items() if is_set}
        return operator.run(backend, loop, functools.partial(_run, backend, loop), stack, **options)

    layers.__name__ = layers.__qualname__ = name
    layers.__doc__ = f"{inspect.cleandoc(summary)}\n\n{inspect.getdoc(layers)}"
    return operator.publish(layers)


rnn_relu = _define(
    "rnn_relu",
    RELU,
    """A stack of layers `h[t] = relu(x[t] @ w_ih.T + b_ih + h[t-1] @ w_hh.T + b_hh)`.

    Its state is one array.

        output, h_n = po.rnn_relu(x, None, [w_ih, w_hh, b_ih, b_hh])
    """,
)
rnn_tanh = _define("rnn_tanh", TANH, "`rnn_relu` with tanh in place of ReLU.")
_GRU_SUMMARY = """A stack of GRU layers, with gates in the order reset, update, new.

    It also takes the keyword `reset_after`, which says where the reset gate `r` acts:

        reset_after=True:   n = tanh(x @ w_in.T + b_in + r * (h @ w_hn.T + b_hn))
        reset_after=False:  n = tanh(x @ w_in.T + b_in + (r * h) @ w_hn.T + b_hn)
    """
gru = cast(
    Public[..., tuple[Array, Any]],
    either_gru(_define("gru", GRU, _GRU_SUMMARY), _define("gru", GRU_RESET_BEFORE, _GRU_SUMMARY)),
)
lstm = _define(
    "lstm",
    LSTM,
    """A stack of LSTM layers, with gates in the order input, forget, cell, output.

    The state is a pair. Its `c` is float32 or wider inside, and `c_n` has the dtype of `c_0`.

        output, (h_n, c_n) = po.lstm(x, (h_0, c_0), [w_ih, w_hh, b_ih, b_hh])

    If each direction's weights end in `w_hr`, of shape (P, H), it projects `h` at every step. Then
    `h` and each direction's output have P features, and `w_hh` is (4 * H, P).
    """,
)
