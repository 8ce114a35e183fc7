"""The row program: what one row of a loop computes at one step.

Rows run apart. An array's axes are parallel, with one row for each index, or local to a row, and
a node has the local shape alone. These are all of its operations:

    input      a port's value, or the carry of an inner loop
    constant   `detail`, an array
    map        the function of `maps.MAPS` that `detail` names, on each element
    move       element i is number `detail[i]` among its arguments' elements, laid end to end
    reduce     a `Reduction`
    product    vectors (n, heads, k) by a const's weights, on tensor cores; see `Product`
    matmul     (stack, terms, m, k) by (stack, terms, n, k), summed to (stack, m, n) on a team's
               tensor cores. `detail` is whether it needs true float32
    take       element i is number `detail.base[i] + index[i]` of a table; see `Reach`
    loop       an `Inner` loop. Its first arguments start its carries, and its body reads the rest
    result     carry number `detail` of a loop

A node with a `home` is a global array: it lies in global memory, where it is updated in place. So
it may not be read once a `put` or a loop has made its next version. Only `take` reads it.

    blank      a global array whose elements are yet to be written
    put        a global array's next version, with masked updates at the indices `take` would read

If one parallel axis holds the points of a grid, its rows meet as `loop_ir/points.py` describes.

    coordinate, neighbour, total, gathered, placed
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .maps import MAPS

type Shape = tuple[int, ...]

_JOINING = ("total", "gathered", "placed")  # Their results are not those of one row.


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    args: tuple["Node", ...]
    dtype: np.dtype
    shape: Shape
    detail: Any = None
    home: int | None = None  # for a global array, the number of the carry whose memory it takes

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def updated(self) -> list["Node"]:
        """The global arrays that this node replaces with their next versions."""
        count = len(self.detail.carries) if self.op == "loop" else self.op == "put"
        return [each for each in self.args[:count] if each.home is not None]


class Reduction(NamedTuple):
    combiner: str  # the name of a map
    axes: tuple[int, ...]


class Product(NamedTuple):
    """The detail of a `product`, whose result is float32 (n, heads, m)."""

    axes: tuple[int, ...]  # of the weights, in the order that makes them (heads, m, k)
    is_exact: bool  # whether it needs true float32, and not TF32


class Reach(NamedTuple):
    base: np.ndarray
    offsets: np.ndarray  # every value that the index may have, ascending


class Inner(NamedTuple):
    carries: tuple[Node, ...]
    nodes: tuple[Node, ...]
    nexts: tuple[Node, ...]
    length: int
    is_open: bool  # whether it runs while its first carry is true. It may take extra, idle turns


class Factor(NamedTuple):
    """An axis of a port's array."""

    size: int
    parallel: int | None  # which parallel axis it is, or None if it is local


class Port(NamedTuple):
    """A node, and the array that holds it for all rows. A stream has a time axis before these."""

    node: Node
    factors: tuple[Factor, ...]

    @property
    def shape(self) -> Shape:
        return tuple(each.size for each in self.factors)

    @property
    def axes(self) -> list[int | None]:
        return [each.parallel for each in self.factors]


class Points(NamedTuple):
    axis: int  # the parallel axis that they lie along
    shape: Shape  # of their grid
    are_strips: bool = False  # see `Grid`


@dataclass(frozen=True, eq=False)
class Program:
    """Takes an array for each const, carry and x, and returns one for each carry and y."""

    rows: Shape  # the sizes of the parallel axes
    consts: tuple[Port, ...]
    carries: tuple[Port, ...]
    xs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    nexts: tuple[Node, ...]
    ys: tuple[Port, ...]
    # If set, every plan must give the same bits: no FMAs, and no sum whose order depends on lanes.
    is_reproducible: bool = False
    points: Points | None = None

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self.consts + self.carries + self.xs

    @property
    def results(self) -> tuple[Port, ...]:
        return self.carries + self.ys

    @functools.cached_property
    def size(self) -> int:
        """The number of nodes, at any depth."""
        return sum(1 for _ in nested(self.nodes))

    @functools.cached_property
    def products(self) -> list[Node]:
        return [node for node in nested(self.nodes) if node.op == "product"]

    @functools.cached_property
    def matmuls(self) -> list[Node]:
        return [node for node in nested(self.nodes) if node.op == "matmul"]

    @functools.cached_property
    def has_while(self) -> bool:
        return any(node.op == "loop" and node.detail.is_open for node in nested(self.nodes))

    @functools.cached_property
    def global_arrays(self) -> list[int]:
        """The numbers of the inputs that stay in global memory."""
        return [i for i, port in enumerate(self.inputs) if port.node.home is not None]

    @functools.cached_property
    def updated(self) -> list[int]:
        """The numbers of the inputs whose arrays take their results.

        Besides global arrays, these are the carries of a block that trains a model by itself. In a
        loop of XLA's, each of those many arrays would otherwise be copied back after the kernel.
        """
        carries = enumerate(self.carries if self.matmuls else (), len(self.consts))
        own = (i for i, port in carries if set(port.axes).issuperset(range(len(self.rows))))
        return sorted({*self.global_arrays, *own})

    @property
    def dtypes(self) -> set[np.dtype]:
        return {node.dtype for node in (*nested(self.nodes), *(port.node for port in self.inputs))}

    @functools.cached_property
    def active(self) -> Node | None:
        """The x that says at which steps a row is active, if there is one."""
        marks = (
            node.args[0] for node in self.nodes if node.op == "map" and node.detail == "is_active"
        )
        return next((node for node in marks if node in [port.node for port in self.xs]), None)

    @functools.cached_property
    def read_by_element(self) -> set[Node]:
        """Every input but the weights that only products read."""
        others = (node for node in nested(self.nodes) if node.op not in ("product", "loop"))
        read = {arg for node in others for arg in node.args}
        weights = {node.args[1] for node in self.products} - read - set(self.nexts)
        return {port.node for port in self.inputs} - weights

    def with_rows(self, rows: Shape) -> "Program":
        """The same program with other sizes of parallel axes, such as one device's share."""

        def resized(ports: Sequence[Port]) -> tuple[Port, ...]:
            return tuple(
                Port(node, tuple(Factor(size if i is None else rows[i], i) for size, i in factors))
                for node, factors in ports
            )

        if rows == self.rows:
            return self
        consts, carries, xs, ys = map(resized, (self.consts, self.carries, self.xs, self.ys))
        return replace(self, rows=rows, consts=consts, carries=carries, xs=xs, ys=ys)

    def __str__(self) -> str:
        return "\n".join(_lines(self))


def live(nodes: Sequence[Node], roots: Iterable[Node]) -> tuple[Node, ...]:
    wanted = set(roots)
    for node in reversed(nodes):
        if node in wanted:
            wanted.update(node.args)
    return tuple(each for each in nodes if each in wanted)


def is_in_order(table: np.ndarray) -> bool:
    """Whether a move's table keeps each element where it is."""
    return np.array_equal(table.ravel(), np.arange(table.size))


def nested(nodes: Sequence[Node]) -> Iterator[Node]:
    """Yields the nodes, and those of their inner loops."""
    for node in nodes:
        if node.op == "loop":
            yield from nested(node.detail.nodes)
        yield node


def _lines(program: Program) -> Iterator[str]:
    numbers: dict[Node, int] = {}

    def name(node: Node) -> str:
        return f"%{numbers.setdefault(node, len(numbers))}"

    def typed(node: Node) -> str:
        home = "" if node.home is None else f" in global array {node.home}"
        return f"{name(node)}: {node.dtype}{list(node.shape)}{home}"

    def port(kind: str, each: Port) -> str:
        axes = (f"{size}{'' if axis is None else f'@{axis}'}" for size, axis in each.factors)
        return f"{kind} {typed(each.node)} in ({', '.join(axes)})"

    def body(nodes: Sequence[Node], nexts: Sequence[Node], indent: str) -> Iterator[str]:
        for node in nodes:
            args, detail = " ".join(map(name, node.args)), node.detail
            if node.op == "loop":
                carries = ", ".join(map(typed, detail.carries))
                length = "while" if detail.is_open else detail.length
                yield f"{indent}{name(node)} = loop {length} of {carries} from {args}"
                yield from body(detail.nodes, detail.nexts, f"{indent}  ")
                continue
            detail = detail.offsets if node.op in ("take", "put") else detail
            if isinstance(detail, np.ndarray):
                detail = np.array2string(detail.ravel(), 10**6, threshold=8)
            yield f"{indent}{typed(node)} = {node.op} {detail} {args}".rstrip()
        yield f"{indent}next {' '.join(map(name, nexts))}"

    yield f"rows {list(program.rows)}"
    for kind, ports in ("const", program.consts), ("carry", program.carries), ("x", program.xs):
        yield from (port(kind, each) for each in ports)
    yield from body(program.nodes, program.nexts, "  ")
    yield from (port("y", each) for each in program.ys)


def check(program: Program) -> None:
    """Raises a TypeError for a program that breaks a rule of the representation."""
    for port in (*program.inputs, *program.ys):
        axes = [each for each in port.axes if each is not None]
        local = math.prod(size for size, axis in port.factors if axis is None)
        sized = all(axis is None or size == program.rows[axis] for size, axis in port.factors)
        _require(sized and local == port.node.size, port.node, "does not match its array")
        _require(len(set(axes)) == len(axes), port.node, "holds a parallel axis twice")
    varies = {each.node: frozenset(each.axes) - {None} for each in program.inputs}
    _check_body(program.nodes, [each.node for each in program.carries], program.nexts, varies)
    for port in program.ys:
        _require(varies[port.node] <= set(port.axes), port.node, "varies more than its array")


def _check_body(
    nodes: Sequence[Node], carries: Sequence[Node], nexts: Sequence[Node], varies: dict[Node, Any]
) -> None:
    spent: set[Node] = set()
    for node in nodes:
        _require(all(each in varies for each in node.args), node, "reads an undefined value")
        _require(spent.isdisjoint(node.args), node, "reads a global array that has been updated")
        spent.update(node.updated)
        if node.op == "loop":
            varies[node] = _check_loop(node, varies)
            continue
        _require(_is_well_typed(node), node, "has the wrong type")
        given = [varies[each] for each in node.args if node.op not in _JOINING]
        varies[node] = given[0][node.detail] if node.op == "result" else frozenset().union(*given)
    for carry, after in zip(carries, nexts, strict=True):
        _require(after in varies and _types([carry]) == _types([after]), carry, "changes its type")


def _check_loop(node: Node, varies: dict[Node, Any]) -> list[frozenset[int]]:
    """Returns the parallel axes along which each carry varies, iterated to a fixed point."""
    inner, init = node.detail, node.args[: len(node.detail.carries)]
    _require(_types(inner.carries) == _types(init), node, "starts")
    before, found = None, [varies[each] for each in init]
    while found != before:
        scope = {each: varies[each] for each in node.args}
        scope.update(zip(inner.carries, found, strict=True))
        _check_body(inner.nodes, inner.carries, inner.nexts, scope)
        before, found = found, [own | scope[it] for own, it in zip(found, inner.nexts, strict=True)]
    return found


def _is_well_typed(node: Node) -> bool:
    args, detail = node.args, node.detail
    if any(each.home is not None for each in args[node.op in ("take", "put") :]):
        return False
    match node.op:
        case "constant":
            return (detail.dtype, detail.shape) == (node.dtype, node.shape)
        case "map":
            shaped = all(each.shape == node.shape for each in args)
            return shaped and MAPS[detail].accepts([each.dtype for each in args], node.dtype)
        case "move":
            inside = ((detail >= 0) & (detail < sum(each.size for each in args))).all()
            return (
                inside
                and detail.shape == node.shape
                and {each.dtype for each in args} == {node.dtype}
            )
        case "reduce":
            kept = tuple(size for i, size in enumerate(args[0].shape) if i not in detail.axes)
            return kept == node.shape and MAPS[detail.combiner].accepts(
                [args[0].dtype] * 2, node.dtype
            )
        case "product":
            (count, heads, depth), width = args[0].shape, node.shape[-1]
            shaped = node.shape == (count, heads, width) and args[1].size == heads * width * depth
            return shaped and args[1].op == "input" and node.dtype == np.float32
        case "matmul":
            (stack, terms, rows, depth), columns = args[0].shape, node.shape[-1]
            shaped = args[1].shape == (stack, terms, columns, depth)
            is_float32 = all(each.dtype == np.float32 for each in (node, *args))
            return shaped and is_float32 and node.shape == (stack, rows, columns)
        case "take":
            inside = detail.base.max() + detail.offsets[-1] < args[0].size
            shaped = detail.base.shape == args[1].shape == node.shape
            return inside and shaped and (args[0].dtype, args[1].dtype) == (node.dtype, np.int32)
        case "put":
            array, updates, index, mask = args
            inside = detail.base.max() + detail.offsets[-1] < array.size
            shaped = detail.base.shape == updates.shape == index.shape == mask.shape
            typed = (updates.dtype, index.dtype, mask.dtype) == (node.dtype, np.int32, np.bool)
            return inside and shaped and typed and _types([array]) == _types([node])
        case "coordinate":
            return node.dtype == np.int32 and node.size == 1
        case "neighbour" | "total":
            return _types(args) == _types([node])
        case "gathered":
            return args[0].dtype == node.dtype and args[0].shape[1:] == node.shape[1:]
        case "placed":
            return (args[0].dtype, args[1].dtype, args[0].shape) == (
                node.dtype,
                np.int32,
                args[1].shape,
            )
        case "blank":
            return node.home is not None
        case "result":
            return _types([args[0].detail.carries[detail]]) == _types([node])
    return False


def _types(nodes: Sequence[Node]) -> list[tuple[np.dtype, Shape, int | None]]:
    return [(each.dtype, each.shape, each.home) for each in nodes]


def _require(holds: bool, node: Node, problem: str) -> None:
    if not holds:
        raise TypeError(f"{node.op} of {node.dtype}{list(node.shape)} {problem}")
