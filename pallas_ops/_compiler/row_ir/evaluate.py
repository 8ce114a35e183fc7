"""Interprets a row program in `jnp`, as a test oracle and to redo a launch that gave up."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_ops._compiler.loop_ir import points

from .ir import Node, Port, Program, is_in_order
from .maps import MAPS, identity


def evaluate(program: Program, length: int, reverse: bool, *arrays: Array) -> list[Array]:
    """Takes and returns the arrays of the program's ports."""

    def one_row(*arrays: Array) -> list[Array]:
        given = dict(zip((each.node for each in program.inputs), arrays, strict=True))
        consts = {node: given[node].reshape(node.shape) for node, _ in program.consts}
        moving = [each.node for each in (*program.carries, *program.xs)]

        def step(carries: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
            known = consts | dict(zip(moving, [*carries, *xs], strict=True))
            known = _run(program, program.nodes, known)
            return [known[each] for each in program.nexts], [known[node] for node, _ in program.ys]

        init = [given[node].reshape(node.shape) for node, _ in program.carries]
        xs = [given[node].reshape(length, *node.shape) for node, _ in program.xs]
        last, ys = lax.scan(step, init, xs, length, reverse)
        return [
            *(each.reshape(_local(port)) for each, port in zip(last, program.carries, strict=True)),
            *(
                each.reshape(length, *_local(port))
                for each, port in zip(ys, program.ys, strict=True)
            ),
        ]

    function = one_row
    for axis in reversed(range(len(program.rows))):
        function = functools.partial(_over, program, axis, function)
    return function(*arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def redone(
    program: Program,
    length: int,
    reverse: bool,
    has_failed: Array,
    operands: Sequence[Array],
    results: list[Array],
) -> list[Array]:
    """Reruns the loop in XLA if a wait gave up, and otherwise takes no steps.

    A `cond` would copy the results either way.
    """
    start, count = len(program.consts), len(program.carries)
    consts, init, xs = operands[:start], operands[start : start + count], operands[start + count :]

    def step(number: Array, results: list[Array]) -> list[Array]:
        time = length - 1 - number if reverse else number
        now = (lax.dynamic_slice_in_dim(each, time, 1) for each in xs)
        made = evaluate(program, 1, False, *consts, *results[:count], *now)
        pairs = zip(results[count:], made[count:], strict=True)
        return [*made[:count], *(lax.dynamic_update_slice_in_dim(*it, time, 0) for it in pairs)]

    carries = [jnp.where(has_failed, *pair) for pair in zip(init, results, strict=False)]
    steps = jnp.where(has_failed, jnp.int32(length), jnp.int32(0))
    return lax.fori_loop(jnp.int32(0), steps, step, [*carries, *results[count:]])


def _over(program: Program, axis: int, function: Any, *arrays: Array) -> list[Array]:
    """Maps `function` over one parallel axis, from arrays that lack the earlier ones."""

    def position(port: Port, is_stream: bool) -> int | None:
        left = [each for each in port.axes if each is None or each >= axis]
        return is_stream + left.index(axis) if axis in left else None

    held = [position(each, False) for each in (*program.consts, *program.carries)]
    given = *held, *(position(each, True) for each in program.xs)
    results = jax.vmap(function, given, axis_name=_name(axis), axis_size=program.rows[axis])(
        *arrays
    )
    places = [*held[len(program.consts) :], *(position(each, True) for each in program.ys)]
    return [
        each[0] if place is None else jnp.moveaxis(each, 0, place)
        for each, place in zip(results, places, strict=True)
    ]


def _local(port: Port) -> list[int]:
    return [size for size, axis in port.factors if axis is None]


def _name(axis: int) -> str:
    return f"pallas_ops_rows{axis}"


def _run(program: Program, nodes: Sequence[Node], known: dict[Node, Any]) -> dict[Node, Any]:
    for node in nodes:
        known[node] = _value(program, node, [known[each] for each in node.args], known)
    return known


def _across(program: Program, node: Node, args: list[Any]) -> Any:
    """Computes an operation by which the points of a grid read each other."""
    assert program.points
    name, shape = _name(program.points.axis), program.points.shape
    if node.op == "placed":
        for axis in range(len(program.rows)):
            args = lax.all_gather(args, _name(axis))
        return points.placed(args[0], args[1], node.size)
    if node.op == "coordinate":
        (field,) = points.COORDINATE.bind(shape=shape, axis=node.detail)
        return field[lax.axis_index(name)].reshape(node.shape)
    field = lax.all_gather(args[0], name)
    if node.op == "neighbour":
        return points.NEIGHBOUR.bind(field, shape=shape, shifts=node.detail)[0][
            lax.axis_index(name)
        ]
    if node.op == "total":
        return lax.reduce(field, identity(node.detail, node.dtype), MAPS[node.detail].meaning, [0])
    return field.reshape(node.shape)


def _moved(elements: Array, table: np.ndarray) -> Array:
    """Gathers elements by a table, or slices them if they are contiguous, which is quicker."""
    if table.size and is_in_order(table - table.flat[0]):
        return elements[table.flat[0] :][: table.size].reshape(table.shape)
    return elements.at[table].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _value(program: Program, node: Node, args: list[Any], known: dict[Node, Any]) -> Any:
    detail = node.detail
    match node.op:
        case "constant":
            return jnp.asarray(detail)
        case "map":
            return MAPS[detail].meaning(*args, *[node.dtype] * (MAPS[detail].kind == "cast"))
        case "move":
            return _moved(lax.concatenate([each.ravel() for each in args], 0), detail)
        case "product":
            (_, heads, depth), precision = (
                args[0].shape,
                "highest" if detail.is_exact else "default",
            )
            weights = args[1].transpose(detail.axes).reshape(heads, -1, depth)
            return jnp.einsum(
                "nhk,hmk->nhm",
                args[0],
                weights.astype(args[0].dtype),
                precision=precision,
                preferred_element_type=node.dtype,
            )
        case "matmul":
            return jnp.einsum("stmk,stnk->smn", *args, precision="highest" if detail else "default")
        case "reduce":
            start, combine = identity(detail.combiner, node.dtype), MAPS[detail.combiner].meaning
            return lax.reduce(args[0], start, combine, detail.axes)
        case "take":
            return args[0].ravel()[detail.base + args[1]]
        case "blank":
            return jnp.zeros(node.shape, node.dtype)
        case "put":
            places = jnp.where(args[3], detail.base + args[2], node.size)
            return args[0].ravel().at[places].set(args[1], mode="drop").reshape(node.shape)
        case "loop":

            def step(carries: list[Array]) -> list[Array]:
                inner = known | dict(zip(detail.carries, carries, strict=True))
                inner = _run(program, detail.nodes, inner)
                return [inner[each] for each in detail.nexts]

            init = args[: len(detail.carries)]
            if detail.is_open:
                return lax.while_loop(lambda carries: carries[0], step, init)
            return lax.fori_loop(0, detail.length, lambda _, carries: step(carries), init)
        case "result":
            return args[0][detail]
    return _across(program, node, args)
