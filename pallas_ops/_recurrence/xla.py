"""Runs a compiled step as XLA's own loop, with the same results and residuals as a kernel."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .graph import Node, constant_value
from .loop import Arrays, Loop, Multiply, Results, Values, scan
from .step import Step


def run(loop: Loop, step: Step, arrays: Arrays, groups: int) -> Results[Array]:
    """As a backend's: every array has a leading axis of `groups`, or of 1 if they share it."""
    leaves, tree = jax.tree.flatten(arrays)
    # Shared weights then make one large product.
    axes = [0 if len(each) > 1 else None for each in leaves]
    leaves = [each if len(each) > 1 else each[0] for each in leaves]

    def one_group(*leaves: Array) -> Results[Array]:
        return evaluate(loop, step, jax.tree.unflatten(tree, leaves))

    return jax.vmap(one_group, axes, axis_size=groups)(*leaves)


def evaluate(loop: Loop, step: Step, arrays: Arrays) -> Results[Array]:
    """For arrays with no group axis, and only the step's own weights."""
    carries, slices = scan(replace(loop, cell=functools.partial(_cell, step)), arrays)
    remaining = iter(slices)
    streams = [list(itertools.islice(remaining, len(each))) for each in step.outputs]
    return Results(carries, [jnp.concatenate(each, -1) for each in streams])


def _cell(step: Step, values: Values[Array], multiply: Multiply) -> list[list[Array]]:
    arguments, known = jax.tree.leaves(values), list[Any]()
    for node in step.nodes:
        known.append(_compute(node, [known[i] for i in node.args], arguments, multiply))
    return [[known[i] for i in part] for part in (step.carries, itertools.chain(*step.outputs))]


def _compute(node: Node, args: list[Any], arguments: Sequence[Array], multiply: Multiply) -> Any:
    match node.op:
        case "argument":
            return arguments[node.value]
        case "constant":
            return jnp.full_like(arguments[0], constant_value(node).item(), node.dtype)
        case "convert":
            return args[0].astype(node.dtype)
        case "product":
            return multiply(node.value, args)
        case "result":
            return args[0][node.value]
        case "select_n":
            return jnp.where(args[0], args[2], args[1])
        case "fast_exp2":
            return _exp2(*args)
        case "fast_reciprocal":
            return 1 / args[0]
        case "and" | "or" | "xor" | "not":
            return getattr(lax, f"bitwise_{node.op}")(*args)
    return getattr(lax, node.op)(*args)


def _exp2(x: Array) -> Array:
    """Exact at whole numbers, as the hardware's is and `jnp.exp2` is not."""
    x = jnp.clip(x, -127, 128)
    whole = jnp.floor(x)
    scale = lax.bitcast_convert_type((whole.astype(jnp.int32) + 127) << 23, jnp.float32)
    return jnp.exp2(x - whole) * scale
