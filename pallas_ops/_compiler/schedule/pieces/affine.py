"""Finds where each piece starts, for a step that is affine in its state, by a blocked prefix scan.

A piece takes a state s to `M s + v`. One kernel finds each piece's M and v, by running it from
every unit vector without its inputs, and from zero with them. Another applies those maps in turn.
Both work in float64, so that the starts are closer to the truth than the loop's own rounding.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_ops._compiler.row_ir.builder import Builder
from pallas_ops._compiler.row_ir.ir import Factor, Node, Port, Program, live
from pallas_ops._compiler.row_ir.maps import BOOL, FLOAT32, INT32

from .state import in_every_row, state_of

WIDE = np.dtype("float64")
_OTHER = 2  # the mark of an element that has been neither 0 nor 1
_ULPS = 4  # the rounding error that is allowed for each step
_LOOKAHEAD = 4  # later pieces that also set the scale, as the first may happen to end near zero
_WIDE_MARGIN = 1024  # For a float32 state, errors in float64 may grow this many times more.


class _NotAffineError(Exception):
    pass


def maps_program(program: Program, keeps_sums: bool) -> Program | None:
    """Builds the program that finds each piece's M and v.

    Its last parallel axis has a row for each unit vector, and then one for the inputs. Returns None
    unless the step is affine in a state that is all float32 or all float64. With `keeps_sums`, a
    second carry marks the highest class that each element has reached: 0, 1 or other.
    """
    carries = [program.carries[number].node for number in state_of(program)]
    nexts = [program.nexts[number] for number in state_of(program)]
    if {carry.dtype for carry in carries} not in ({FLOAT32}, {WIDE}):
        return None
    b, size = Builder(), sum(carry.size for carry in carries)
    state, has_inputs = Node("input", (), WIDE, (size,)), Node("input", (), BOOL, ())
    linear = dict(zip(carries, _unpacked(b, state, carries), strict=True))

    def term(node: Node) -> Node:
        return linear.get(node) or b.map("select", has_inputs, b.convert(node, WIDE), 0)

    def widened(node: Node) -> Node:
        first, *others = node.args
        match node.detail if node.op == "map" else node.op, [arg in linear for arg in node.args]:
            case "add" | "sub" | "neg", _:
                return b.map(node.detail, *map(term, node.args))
            case "mul", [True, False] | [False, True]:
                return b.map("mul", *(linear.get(it) or b.convert(it, WIDE) for it in node.args))
            case "div", [True, False]:  # A reciprocal is off the path between the carries.
                inverse = b.map("div", b.constant(1, WIDE), b.convert(others[0], WIDE))
                return b.map("mul", linear[first], inverse)
            case "select", [False, *_]:
                return b.map("select", first, *map(term, others))
            case "move", _:
                return b.move(lambda *all: _joined(*all)[node.detail], *map(term, node.args))
            case "reduce", _ if node.detail.combiner == "add":
                return b.reduce("add", linear[first], node.detail.axes)
            case "take", [True, False]:
                return b.take(linear[first], others[0], node.detail)
        raise _NotAffineError

    try:
        for node in live(program.nodes, nexts):
            if any(arg in linear for arg in node.args):
                linear[node] = widened(node)
            else:
                b.nodes.append(node)
    except _NotAffineError:
        return None
    after, rows = b.move(_joined, *map(term, nexts)), (*program.rows, size + 1)
    consts = (*program.consts, Port(has_inputs, (Factor(size + 1, len(program.rows)),)))
    moving = {state: after}
    if keeps_sums:
        marks, other = Node("input", (), INT32, (size,)), b.constant(_OTHER, INT32)
        mark = b.map("select", b.map("eq", after, 1), b.constant(1, INT32), other)
        moving[marks] = b.map("max", marks, b.map("select", b.map("ne", after, 0), mark, 0))
    ports, results = tuple(in_every_row(it, rows) for it in moving), tuple(moving.values())
    return Program(rows, consts, ports, program.xs, live(b.nodes, results), results, ())


def _joined(*arrays: np.ndarray) -> np.ndarray:
    return np.concatenate([each.ravel() for each in arrays])


def _unpacked(b: Builder, state: Node, carries: Sequence[Node]) -> list[Node]:
    ends = np.cumsum([carry.size for carry in carries])
    return [
        b.move(lambda x, end=end, it=it: x[end - it.size : end].reshape(it.shape), state)
        for end, it in zip(ends, carries, strict=True)
    ]


def maps_operands(maps: Program) -> list[Array]:
    """The last const of a `maps_program`, and its carries' initial values."""
    state, *marks = maps.carries
    units = jnp.eye(state.node.size + 1, state.node.size, dtype=WIDE)
    has_inputs = jnp.arange(len(units)) == state.node.size
    blank = (jnp.zeros(each.shape, INT32) for each in marks)
    return [has_inputs, jnp.broadcast_to(units, state.shape), *blank]


def sums_among(marks: Array) -> Array:
    """A mask of the state's running sums: elements that each step only adds to or resets."""
    units = jnp.eye(marks.shape[-2], marks.shape[-1], dtype=bool)
    return jnp.where(units, marks, 0).max((0, -2)) == 1


def chain_program(program: Program) -> Program:
    """Builds the loop over the pieces' maps. Its ys are each carry's starts, then a `Chain`'s."""
    carries = [program.carries[number].node for number in state_of(program)]
    b, size, dtype = Builder(), sum(carry.size for carry in carries), carries[0].dtype
    state, error, largest = (Node("input", (), each, (size,)) for each in (WIDE, WIDE, dtype))
    columns = Node("input", (), WIDE, (size + 1, size))
    matrix, offset = b.move(lambda x: x[:-1], columns), b.move(lambda x: x[-1], columns)

    def mapped(vector: Node, added: Node) -> Node:
        terms = b.map("mul", matrix, b.reshape(vector, (size, 1)))
        return b.map("add", b.reduce("add", terms, [0]), added)

    after, start = mapped(state, offset), b.convert(state, dtype)
    rounded = b.map("add", b.map("abs", offset), b.map("abs", after))
    nexts = after, mapped(error, rounded), b.map("max", largest, b.map("abs", start))
    ys = [*_unpacked(b, start, carries), nexts[2], error]

    def ports(nodes: Sequence[Node]) -> tuple[Port, ...]:
        return tuple(in_every_row(node, program.rows) for node in nodes)

    held, nodes = ports([state, error, largest]), live(b.nodes, [*nexts, *ys])
    return Program(program.rows, (), held, ports([columns]), nodes, nexts, ports(ys))


def chain_starts(init: Sequence[Array]) -> list[Array]:
    state = jnp.concatenate(init, -1)
    return [state.astype(WIDE), jnp.zeros_like(state, WIDE), jnp.zeros_like(state)]


class Chain(NamedTuple):
    """The maps and error bounds. Each array has the pieces first, and the state's elements last."""

    columns: Array  # the columns of M, and then v
    largest: Array  # the largest magnitude of any start so far
    error: Array  # how far a unit of relative error in each earlier map has moved this start

    def pieces_that_stand(self, starts: Array, ends: Array, steps: int, is_sum: Array) -> Array:
        """How many pieces come before the first whose start is not its predecessor's end.

        A counter or a sum must round at every step, so it has to meet exactly.
        """
        count, limits = len(starts), jnp.finfo(starts.dtype)
        ahead = jnp.minimum(jnp.arange(1, count) + _LOOKAHEAD, count - 1)
        size, matrix = self.largest[ahead], self.columns[: count - 1, ..., :-1, :]
        # One element's rounding reaches another, amplified by at most as much as a sum's would be.
        coupled = (jnp.minimum(abs(matrix), steps).astype(size.dtype) * size[..., None]).sum(-2)
        slack = steps * (limits.eps * (_ULPS * size + coupled) + _ULPS * limits.tiny)
        end, start = ends[:-1], starts[1:]
        is_close = (abs(end - start) <= slack) & jnp.isfinite(slack) & ~is_sum
        is_met = is_close | (end == start) | (jnp.isnan(end) & jnp.isnan(start))

        # If errors grow and the state does not, only the loop's own steps reproduce its values.
        numbers = jnp.arange(1, count, dtype=jnp.int32).reshape(-1, *[1] * (size.ndim - 1))
        margin = _ULPS * math.sqrt(steps) * (1 if size.dtype == WIDE else _WIDE_MARGIN)
        is_unstable = abs(self.error[1:count]) > margin * numbers * size.astype(WIDE)
        return jnp.where(is_unstable, 1, jnp.where(is_met, count, numbers)).min()
