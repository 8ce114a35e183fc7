"""Equinox layers. `eqx.nn.inference_mode` switches their dropout."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_ops._operators.dropout.api import feature_dropout
from pallas_ops.reference import _checks as checks

from ._recurrent import Settings, documented, plain_cell

__all__ = ["GRU", "LSTM", "RNN", "FeatureDropout"]

_documented = documented(
    {
        "dtype": "Of the weights. None is JAX's default float.",
        "inference": "If true, nothing is dropped.",
        "key": "Draws the first weights.",
    }
)


class _Recurrent(eqx.Module):
    """The base of the recurrent layers. `params` is the flat list that the operator takes."""

    params: list[Array]
    inference: bool
    _settings: Settings = eqx.field(static=True)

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
        inference: bool = False,
        backend: str = "auto",
        key: Array,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, backend
        self._settings = Settings(cell, input_size, hidden_size, *options, **variant)
        self.inference = inference
        self.params = self._settings.initial_params(key, dtype or jnp.result_type(float))

    def __call__(
        self,
        x: ArrayLike,
        hx: Any = None,
        *,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reverse: bool = False,
        key: Array | None = None,
        inference: bool | None = None,
    ) -> tuple[Array, Any]:
        """Returns what the layer's function does.

        Args:
            x: (T, B, I); (B, T, I) with `batch_first`; or (T, I), unbatched.
            hx: The initial state. None is 0.
            lengths: (B,) integers. Past its length a row's output is 0 and its state stays.
            resets: Booleans shaped like `x` less its last axis. Zeroes the state before that step.
            mask: Booleans shaped like `resets`. Where false, the output is 0 and the state stays.
            reverse: Runs from the last step to the first. Outputs keep x's order.
            key: For dropout.
            inference: If true, nothing is dropped. None follows the layer's own flag.
        """
        # Where nothing drops, the flag is not read, so that plain `jax.jit` may trace it.
        train = self._settings.drops and not (self.inference if inference is None else inference)
        options = {"lengths": lengths, "resets": resets, "mask": mask, "reverse": reverse}
        return self._settings.run(x, hx, self.params, train, key=key, **options)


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
        super().__init__(
            plain_cell(nonlinearity), {}, input_size, hidden_size, num_layers, *args, **kwargs
        )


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


class FeatureDropout(eqx.Module):
    """`po.feature_dropout`. Under `vmap`, where an input has no batch, pass `batch_axis=None`.

    Args:
        p: The rate.
        channel_axis: Where an input has its channels.
        batch_axis: Where it has its samples, or None.
        inference: If true, nothing is dropped.
    """

    inference: bool
    p: float = eqx.field(static=True)
    channel_axis: int = eqx.field(static=True)
    batch_axis: int | None = eqx.field(static=True)

    def __init__(
        self,
        p: float = 0.5,
        *,
        channel_axis: int = 1,
        batch_axis: int | None = 0,
        inference: bool = False,
    ) -> None:
        self.p, self.inference = checks.as_rate("p", p), inference
        self.channel_axis, self.batch_axis = channel_axis, batch_axis

    def __call__(
        self, x: ArrayLike, *, key: Array | None = None, inference: bool | None = None
    ) -> Array:
        """Returns `x` with some channels dropped.

        Args:
            x: Floats.
            key: Needed if anything is drawn.
            inference: If true, nothing is dropped. None follows the layer's own flag.
        """
        train = not (self.inference if inference is None else inference)
        return feature_dropout(
            x, self.p, train, key=key, channel_axis=self.channel_axis, batch_axis=self.batch_axis
        )
