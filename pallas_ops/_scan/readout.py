"""Separates a cell from the carries that read it and are not read back, such as a leaky readout."""

import copy
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .body import Body, Kind, Operation, Traced, Value, bind


@dataclass(frozen=True)
class Readout:
    """A step of its own, over values that the cell's loop puts out."""

    operations: list[Operation]
    fixed: list[Value]
    carries: list[Value]
    inputs: list[Value]
    next_carries: list[Value]
    ys: list[Value]

    def trace(self) -> Traced:
        """`fixed` come first among its carries, and it captures nothing."""
        given = [*self.fixed, *self.carries, *self.inputs]

        def step(*args: Array) -> list[Array]:
            known = dict(zip(given, args, strict=True))

            def read(value: Value) -> Any:
                return known.get(value, value.literal)

            for each in self.operations:
                results = bind(each.equation, *map(read, each.inputs))
                known.update(zip(each.outputs, results, strict=True))
            wanted = [*self.fixed, *self.next_carries, *self.ys]
            return [
                known[each] if each in known else jnp.asarray(each.literal, each.dtype)
                for each in wanted
            ]

        jaxpr = jax.make_jaxpr(step)(*(each.aval for each in given))
        return Traced.of(jaxpr, len(self.fixed) + len(self.carries))


def split_readout(body: Body) -> tuple[Body, Readout] | None:
    """The cell is the largest carries, and all those that they read."""
    following = dict(zip(body.carries, body.next_carries, strict=True))
    moving = [each for each in body.carries if each.kind == Kind.LOOPED]
    largest = max((each.aval.size for each in moving), default=0)
    cell = {each for each in moving if each.aval.size == largest}
    while True:
        ends = [following[each] for each in cell]
        read = {*ends, *(value for each in body.needed(ends) for value in each.inputs)}
        if not (more := read.intersection(moving) - cell):
            break
        cell |= more
    if not (carries := [each for each in moving if each not in cell]):
        return None

    late, operations = set(carries), []
    next_carries = [following[each] for each in carries]
    for each in body.needed([*next_carries, *body.ys]):
        if late.intersection(each.inputs):
            late.update(each.outputs)
            operations.append(each)
    wanted = dict.fromkeys(
        [*(value for each in operations for value in each.inputs), *next_carries]
    )
    early = [each for each in wanted if each not in late and (each.literal is None or each.shape)]
    fixed = [each for each in early if each.kind == Kind.FIXED]
    inputs = [each for each in early if each.kind != Kind.FIXED]

    rest = copy.copy(body)
    rest.carries = [each for each in body.carries if each not in late]
    rest.next_carries = [following[each] for each in rest.carries]
    rest.ys = [*(each for each in body.ys if each not in late), *inputs]
    ys = [each for each in body.ys if each in late]
    return rest, Readout(operations, fixed, carries, inputs, next_carries, ys)
