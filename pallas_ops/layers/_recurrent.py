"""What the recurrent layers of both frameworks share: settings, initial weights and the call."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_ops._operators.rnn import api
from pallas_ops._runtime.operator import check_name
from pallas_ops.reference import _checks as checks

_OPERATORS = {"tanh": api.rnn_tanh, "relu": api.rnn_relu, "gru": api.gru, "lstm": api.lstm}
_GATES = {"gru": 3, "lstm": 4}
_ARGUMENTS = {
    "input_size": "The features of `x`.",
    "hidden_size": "The units of each layer in each direction.",
    "num_layers": "How many layers are stacked.",
    "nonlinearity": '"tanh" or "relu".',
    "bias": "Whether the layers have biases.",
    "batch_first": "Whether B comes before T in `x` and the output.",
    "dropout": "The rate between layers, in training.",
    "bidirectional": "Whether each layer also runs backward, with weights of its own.",
    "reset_after": "False resets the state before its product, as Haiku does.",
    "proj_size": "If above 0, `h`, and so the output, is projected to that many features.",
    "backend": '"auto", "mosaic", "triton" or "reference".',
}


def documented[Layer: type](own_arguments: dict[str, str]) -> Callable[[Layer], Layer]:
    """Returns a class decorator that spells out `*args` and `**kwargs` for `help` and the docs."""

    def decorate(layer: Layer) -> Layer:
        own, shared = (inspect.signature(vars(each)["__init__"]) for each in layer.__mro__[:2])
        _, _, _, *inherited = shared.parameters.values()  # less self, the cell and its variant
        named = [it for it in own.parameters.values() if it.name not in ("args", "kwargs")]
        parameters = [*named, *(it for it in inherited if it.name not in own.parameters)]
        parameters.sort(key=lambda each: each.kind)
        vars(layer)["__init__"].__signature__ = own.replace(parameters=parameters)
        texts = _ARGUMENTS | own_arguments
        lines = "".join(f"\n    {each.name}: {texts[each.name]}" for each in parameters[1:])
        layer.__doc__ = f"{layer.__doc__}\n\nArgs:{lines}"
        return layer

    return decorate


def plain_cell(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
    return nonlinearity


@dataclass(frozen=True)
class Settings:
    cell: str
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    backend: str
    proj_size: int = 0
    reset_after: bool = True

    def __post_init__(self) -> None:
        for name in "input_size", "hidden_size", "num_layers":
            if (size := checks.as_integer(name, getattr(self, name))) < 1:
                raise ValueError(f"{name} must be at least 1, got {size}")
        for name in "bias", "batch_first", "bidirectional", "reset_after":
            checks.as_flag(name, getattr(self, name))
        if not 0 <= checks.as_integer("proj_size", self.proj_size) < self.hidden_size:
            raise ValueError(
                f"proj_size must be at least 0 and less than hidden_size={self.hidden_size}, "
                f"got {self.proj_size}"
            )
        checks.as_rate("dropout", self.dropout)
        check_name(self.backend)

    @property
    def drops(self) -> bool:
        return self.dropout > 0 and self.num_layers > 1

    def initial_params(self, key: Array, dtype: DTypeLike) -> list[Array]:
        """Draws every weight and bias uniformly within 1 / sqrt(H) of 0, as PyTorch does."""
        hidden, directions = self.hidden_size, 1 + self.bidirectional
        size, shapes = _GATES.get(self.cell, 1) * hidden, list[tuple[int, ...]]()
        outputs, biases = self.proj_size or hidden, [(size,)] * 2 * self.bias
        projection = [(outputs, hidden)] if self.proj_size else []
        for layer in range(self.num_layers):
            inputs = directions * outputs if layer else self.input_size
            shapes += directions * [(size, inputs), (size, outputs), *biases, *projection]
        keys, bound = jax.random.split(key, len(shapes)), hidden**-0.5
        return [
            jax.random.uniform(each, shape, jnp.float32, -bound, bound).astype(dtype)
            for each, shape in zip(keys, shapes, strict=True)
        ]

    def run(self, x: Any, hx: Any, params: Sequence[Array], train: bool, **options: Any) -> tuple:
        flags = (
            self.bias,
            self.num_layers,
            self.dropout,
            train,
            self.bidirectional,
            self.batch_first,
        )
        if self.cell == "gru":
            options["reset_after"] = self.reset_after
        return _OPERATORS[self.cell](x, hx, params, *flags, backend=self.backend, **options)
