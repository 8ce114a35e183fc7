"""Equinox layers. `eqx.nn.inference_mode` switches their dropout."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._dropout.api import feature_dropout
from ..reference import _checks as checks
from ._recurrent import Settings, plain_cell

__all__ = ["GRU", "LSTM", "RNN", "FeatureDropout"]


class _Recurrent(eqx.Module):
    """`params` is the flat list that the operator takes."""

    params: list[Array]
    inference: bool
    _settings: Settings = eqx.field(static=True)

    def __init__(
        self,
        cell: str,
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
        self._settings = Settings(cell, input_size, hidden_size, *options)
        self.inference = inference
        self.params = self._settings.initial_params(key, dtype or jnp.result_type(float))

    def __call__(
        self,
        x: ArrayLike,
        hx: Any = None,
        *,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        key: Array | None = None,
        inference: bool | None = None,
    ) -> tuple[Array, Any]:
        # Where nothing drops, the flag is not read, so that plain `jax.jit` may trace it.
        train = self._settings.drops and not (self.inference if inference is None else inference)
        return self._settings.run(
            x, hx, self.params, train, lengths=lengths, resets=resets, key=key
        )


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
            plain_cell(nonlinearity), input_size, hidden_size, num_layers, *args, **kwargs
        )


class GRU(_Recurrent):
    """`po.gru` with its weights. Takes the arguments of `torch.nn.GRU`."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__("gru", input_size, hidden_size, *args, **kwargs)


class LSTM(_Recurrent):
    """`po.lstm` with its weights. Takes the arguments of `torch.nn.LSTM`, less `proj_size`."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__("lstm", input_size, hidden_size, *args, **kwargs)


class FeatureDropout(eqx.Module):
    """`po.feature_dropout`. Under `vmap`, where an input has no batch, pass `batch_axis=None`."""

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
        train = not (self.inference if inference is None else inference)
        return feature_dropout(
            x, self.p, train, key=key, channel_axis=self.channel_axis, batch_axis=self.batch_axis
        )
