"""Flax NNX layers. `train()`, `eval()` and `nnx.view` switch their dropout."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_ops._operators.dropout.api import feature_dropout
from pallas_ops.reference import _checks as checks

from ._recurrent import Settings, documented, plain_cell

__all__ = ["GRU", "LSTM", "RNN", "FeatureDropout"]

_documented = documented(
    {
        "dtype": "What `x`, `h` and the weights are cast to in a call. None lets them promote.",
        "param_dtype": "What the weights are stored in.",
        "rngs": "Draws the first weights, and dropout's keys.",
    }
)


class _Dropping(nnx.Module):
    def __init__(self, rngs: nnx.Rngs | None) -> None:
        self.deterministic = False
        self.rngs = nnx.data(None if rngs is None else rngs["dropout"].fork())

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            deterministic: If true, nothing is dropped.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def _next_key(self) -> Array | None:
        return None if self.deterministic or self.rngs is None else self.rngs()


class _Recurrent(_Dropping):
    """The base of the recurrent layers. `params` is the flat list that the operator takes."""

    def __init__(
        self,
        cell: str,
        variant: dict[str, Any],
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        backend: str = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, backend
        self._settings = Settings(cell, input_size, hidden_size, *options, **variant)
        self.dtype = dtype
        self.params = nnx.List(
            map(nnx.Param, self._settings.initial_params(rngs.params(), param_dtype))
        )
        super().__init__(rngs if self._settings.drops else None)

    def __call__(
        self,
        x: ArrayLike,
        hx: Any = None,
        *,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reverse: bool = False,
    ) -> tuple[Array, Any]:
        """Returns what the layer's function does.

        Args:
            x: (T, B, I); (B, T, I) with `batch_first`; or (T, I), unbatched.
            hx: The initial state. None is 0.
            lengths: (B,) integers. Past its length a row's output is 0 and its state stays.
            resets: Booleans shaped like `x` less its last axis. Zeroes the state before that step.
            mask: Booleans shaped like `resets`. Where false, the output is 0 and the state stays.
            reverse: Runs from the last step to the first. Outputs keep x's order.
        """
        params = [each[...] for each in self.params]
        if self.dtype is not None:
            x, params = jax.tree.map(self._cast, (jnp.asarray(x), params))
            is_pair = isinstance(hx, tuple | list) and len(hx) == 2
            hx = (self._cast(hx[0]), hx[1]) if is_pair else jax.tree.map(self._cast, hx)
        options = {"lengths": lengths, "resets": resets, "mask": mask, "reverse": reverse}
        train = not self.deterministic
        return self._settings.run(x, hx, params, train, key=self._next_key(), **options)

    def _cast(self, array: ArrayLike) -> Array:
        return jnp.asarray(array, self.dtype)


@_documented
class RNN(_Recurrent):
    """`po.rnn_tanh` or `po.rnn_relu` with its weights. Takes the arguments of `torch.nn.RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        cell = plain_cell(nonlinearity)
        super().__init__(cell, {}, input_size, hidden_size, num_layers, *args, **kwargs)


@_documented
class GRU(_Recurrent):
    """`po.gru` with its weights. Takes the arguments of `torch.nn.GRU`."""

    def __init__(
        self, input_size: int, hidden_size: int, *args: Any, reset_after: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(
            "gru", {"reset_after": reset_after}, input_size, hidden_size, *args, **kwargs
        )


@_documented
class LSTM(_Recurrent):
    """`po.lstm` with its weights. Takes the arguments of `torch.nn.LSTM`."""

    def __init__(
        self, input_size: int, hidden_size: int, *args: Any, proj_size: int = 0, **kwargs: Any
    ) -> None:
        super().__init__("lstm", {"proj_size": proj_size}, input_size, hidden_size, *args, **kwargs)


class FeatureDropout(_Dropping):
    """`po.feature_dropout`. It needs `rngs`, here or in the call, unless it is deterministic.

    Args:
        p: The rate.
        channel_axis: Where an input has its channels.
        batch_axis: Where it has its samples, or None.
        rngs: Its `dropout` stream is forked, and gives each call a key.
    """

    def __init__(
        self,
        p: float = 0.5,
        *,
        channel_axis: int = 1,
        batch_axis: int | None = 0,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(rngs)
        self.p = checks.as_rate("p", p)
        self.channel_axis, self.batch_axis = channel_axis, batch_axis

    def __call__(
        self, x: ArrayLike, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> Array:
        """Returns `x` with some channels dropped.

        Args:
            x: Floats.
            deterministic: If true, nothing is dropped. None follows the layer's own flag.
            rngs: Gives the key, in place of the layer's own.
        """
        train, key = not (self.deterministic if deterministic is None else deterministic), None
        if train and 0 < self.p < 1:
            stream = self.rngs if rngs is None else rngs["dropout"]
            if stream is None:
                raise ValueError("rngs is required in training, got None: pass rngs=nnx.Rngs(seed)")
            key = stream()
        return feature_dropout(
            x, self.p, train, key=key, channel_axis=self.channel_axis, batch_axis=self.batch_axis
        )
