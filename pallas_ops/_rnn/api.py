"""`rnn_relu`, `rnn_tanh`, `gru` and `lstm`."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from .._core import device as devices
from .._core.backends import Choice
from .._core.operator import Operator, Public
from .._loops import notes
from .._recurrence import engine
from .._recurrence.loop import Loop
from ..reference._cells import GRU, LSTM, RELU, TANH, Cell
from ..reference._rnn import UNROLL
from ..reference._rnn_arguments import Stack, check
from . import layer


def _run_explained(
    backend: str, loop: Loop, source: str, choice: Choice | None, stack: Stack
) -> Any:
    def describe(copies: int) -> notes.Record:
        if choice:
            row_bytes = stack.cell.gates * loop.hidden * stack.dtype.itemsize
            projected = len(stack.layers[0]) * loop.length * loop.batch * row_bytes
            return notes.of_tiles(source, choice, loop, projected, UNROLL, copies)
        gpu = devices.target()
        reasons = [
            each.unsupported(loop, gpu) or each.too_slow(loop, gpu) for each in engine.BACKENDS
        ]
        reasons = ["named by the caller"] if backend == "reference" else reasons
        return notes.of_xla(source, loop.length, UNROLL, list(filter(None, reasons)))

    results = layer.run_stack(loop, None, stack)
    for _ in stack.layers:
        results = notes.noted(results, describe)
    return results


def _define(name: str, cell: Cell, summary: str) -> Public[..., tuple[Array, Any]]:
    operator = Operator[Loop](name, engine.BACKENDS, engine.__package__)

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
        backend: str = "auto",
    ) -> tuple[Array, Any]:
        """Arguments, layouts and gate order are those of PyTorch's function of this name.

        Args:
            x: (T, B, I); (B, T, I) with `batch_first`; or (T, I), unbatched.
            hx: The initial state, (layers * directions, B, H), with no B if unbatched. None is 0.
            params: `w_ih, w_hh[, b_ih, b_hh]` for each layer, forward then reverse, in one list.
            dropout: The rate between layers when `train`. It then needs `key`.
            lengths: (B,) integers. Past its length a row's output is 0 and its state stays.
            resets: Booleans shaped like `x` less its last axis. Zeroes the state before that step.
            precision: Of float32 products. None follows `jax.default_matmul_precision`.
            backend: "auto", "mosaic", "triton" or "reference".

        Returns:
            The last layer's output at every step, with directions * H features, and the last state.
        """
        flags = has_biases, num_layers, dropout, train, bidirectional, batch_first
        stack = check(cell, x, hx, params, *flags, lengths, resets, key, precision)
        loop = layer.describe(stack)
        options = {
            "directions": len(stack.layers[0]),
            "batch_first": stack.batch_first,
            "true_float32": loop.true_float32,
        }
        run = functools.partial(layer.run_stack, loop)
        if devices.explained.value:
            run = functools.partial(_run_explained, backend, loop, notes.caller())
        return operator.run(backend, loop, run, stack, **options)

    layers.__name__ = layers.__qualname__ = name
    layers.__doc__ = f"{inspect.cleandoc(summary)}\n\n{inspect.getdoc(layers)}"
    return operator.publish(layers)


rnn_relu = _define(
    "rnn_relu",
    RELU,
    """A stack of layers `h[t] = relu(x[t] @ w_ih.T + b_ih + h[t-1] @ w_hh.T + b_hh)`.

        output, h_n = po.rnn_relu(x, None, [w_ih, w_hh, b_ih, b_hh])
    """,
)
rnn_tanh = _define("rnn_tanh", TANH, "`rnn_relu` with tanh in place of ReLU.")
gru = _define("gru", GRU, "A stack of GRU layers, with gates in the order reset, update, new.")
lstm = _define(
    "lstm",
    LSTM,
    """A stack of LSTM layers, with gates in the order input, forget, cell, output.

    The state is a pair. Its `c` is float32 or wider inside, and `c_n` has the dtype of `c_0`.

        output, (h_n, c_n) = po.lstm(x, (h_0, c_0), [w_ih, w_hh, b_ih, b_hh])
    """,
)
