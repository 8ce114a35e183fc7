"""Whether operations can leave the loop, to run once or for all steps at a time."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._recurrence.graph import UnsupportedCellError
from .body import Body, Kind, Operation, Traced, Value, bind, for_all_steps
from .tiling import has_rule

# Linear in any one operand, given the others, and linear only in all of them together.
_SCALINGS = {"mul", "dot_general", "neg", "convert_element_type", "copy", "reduce_sum", "pvary"}
_SCALINGS |= {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split"}
_SUMS = {"add", "add_any", "sub", "concatenate", "pad"}


def check_pure(body: Body) -> None:
    for operation in body.operations:
        if operation.equation.effects:
            raise UnsupportedCellError(operation.describe("has an effect"))
        if "rng_uniform" in operation.names:
            raise UnsupportedCellError(operation.describe("draws from a hidden state at each step"))


def check_mappable(operations: Iterable[Operation], length: int) -> None:
    for operation in operations:
        if operation.kind == Kind.FIXED:
            continue
        has_rbg = any("rbg" in str(each.dtype) for each in operation.inputs)
        if has_rbg or "rng_bit_generator" in operation.names:
            raise UnsupportedCellError(operation.describe("would draw other numbers under vmap"))
        if has_rule(operation) and len(operation.names) == 1:
            continue

        def trial(*args: Array, operation: Operation = operation) -> list[Array]:
            pairs = zip(args, operation.inputs, strict=True)
            steps = [
                x if v.kind == Kind.FIXED else jax.lax.broadcast(x, [length]) for x, v in pairs
            ]
            return for_all_steps(operation, length, *steps)

        try:
            jax.make_jaxpr(trial)(*(each.aval for each in operation.inputs))
        except Exception as error:
            problem = f"cannot run for all steps at once, under vmap: {error}"
            raise UnsupportedCellError(operation.describe(problem)) from error


def is_rule_on_fixed(operation: Operation) -> bool:
    return operation.has_custom_vjp and all(each.kind == Kind.FIXED for each in operation.inputs)


def why_not_hoisted(body: Body) -> str | None:
    """A `custom_vjp` that runs once sees the sum of the steps' cotangents, so it must be linear."""
    for operation in body.operations:
        if operation.kind == Kind.FIXED and operation.has_custom_vjp and not _is_linear(operation):
            return operation.describe("acts on weights at each step, and may not be linear")
    return None


@functools.lru_cache(maxsize=64)
def _is_linear(operation: Operation) -> bool:
    """Whether its pullback is."""

    def floats(*args: Array) -> list[Array]:
        return [each for each in bind(operation.equation, *args) if _is_inexact(each)]

    def pulled(args: list[Array], cotangents: list[Array]) -> tuple[list[Array], list[Array]]:
        gradients = jax.vjp(floats, *args)[1](cotangents)
        return args, [each for each in gradients if _is_inexact(each)]

    args = [each.aval for each in operation.inputs]
    try:
        jaxpr = jax.make_jaxpr(pulled)(args, [v.aval for v in operation.outputs if _is_inexact(v)])
    except Exception:  # `lax.scan` raises it again
        return False
    # As a step, the arguments are FIXED, and all that reads a cotangent is STEPPED.
    body = Body(Traced.of(jaxpr, len(args)), hoists_rules=True)
    moving = [each for each in body.needed(body.ys) if each.kind != Kind.FIXED]
    return all(map(_keeps_linear, moving)) and all(map(_has_no_offset, body.ys))


def _keeps_linear(operation: Operation) -> bool:
    moves = [each.kind != Kind.FIXED for each in operation.inputs]
    if not all(map(_is_inexact, operation.outputs)):
        return False
    if operation.name == "div":
        return not moves[1]
    if operation.name == "select_n":
        return all(map(_has_no_offset, operation.inputs[1:]))
    if operation.name in _SUMS:
        return all(map(_has_no_offset, operation.inputs))
    return operation.name in _SCALINGS and sum(moves) == 1


def _has_no_offset(value: Value) -> bool:
    """It comes from a cotangent, or is zero."""
    while value.maker and value.maker.name in ("broadcast_in_dim", "convert_element_type"):
        value = value.maker.inputs[0]
    is_zero = isinstance(value.literal, np.ndarray | np.generic | int | float) and not np.any(
        value.literal
    )
    return value.kind != Kind.FIXED or is_zero


def _is_inexact(value: Value | Array) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)
