"""The record that describes a decomposition, and helpers that read an equation's types."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.extend.core import JaxprEqn


@dataclasses.dataclass(frozen=True)
class Decomposition:
    """How to compute one primitive from others."""

    # Takes the operands and then, by name, the parameters. Returns what the primitive does.
    expand: Callable[..., Array | Sequence[Array]]
    applies: Callable[[JaxprEqn], bool] = lambda eqn: True
    why_too_large: Callable[[JaxprEqn], str | None] = lambda eqn: None
    # Whether cuDNN or cuSOLVER beats the expansion, wherever it need not be in a kernel.
    is_better_in_xla: Callable[[JaxprEqn], bool] = lambda eqn: False


def operand_type(eqn: JaxprEqn, position: int = 0) -> Any:
    return eqn.invars[position].aval


def result_type(eqn: JaxprEqn) -> Any:
    return eqn.outvars[0].aval
