"""Builds the nodes of a row program, with constant folding."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .ir import Inner, Node, Product, Reach, Reduction, Shape, is_in_order, live
from .lookups import tabulated
from .maps import BOOL, FLOAT32, FLOATS, HALVES, INT32, MAPS, identity

_MOST_TERMS = 128  # in a reproducible sum, beyond which it is split


class Builder:
    def __init__(self, is_reproducible: bool = False) -> None:
        self.is_reproducible = is_reproducible  # see `Program`
        self.nodes: list[Node] = []

    def _add(
        self,
        op: str,
        args: Sequence[Node],
        dtype: Any,
        shape: Shape,
        detail: Any,
        home: int | None = None,
    ) -> Node:
        self.nodes.append(Node(op, tuple(args), np.dtype(dtype), tuple(shape), detail, home))
        return self.nodes[-1]

    def constant(self, value: Any, dtype: Any) -> Node:
        array = np.asarray(value).astype(dtype)
        return self._add("constant", (), dtype, array.shape, array)

    def map(self, name: str, *args: Any, dtype: Any = None) -> Node:
        """Applies a map, with broadcasting. A number takes the dtype of the node before it."""
        function, nodes = MAPS[name], list[Node]()
        for each in args:
            nodes.append(each if isinstance(each, Node) else self.constant(each, nodes[-1].dtype))
        shapes = {each.shape for each in nodes} - {()}
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else max(shapes, default=())
        dtype = np.dtype(dtype or (BOOL if function.kind == "comparison" else nodes[-1].dtype))
        nodes = [self.broadcast(each, shape) for each in nodes]
        if name == "select" and nodes[0].op == "constant":
            return self.move(lambda *cases: np.where(nodes[0].detail, *cases), *nodes[1:])
        if function.fold and all(each.op == "constant" for each in nodes):
            with np.errstate(all="ignore"):
                more = [dtype] * (function.kind == "cast")
                return self.constant(function.fold(*(each.detail for each in nodes), *more), dtype)
        return self._add("map", nodes, dtype, shape, name)

    def convert(self, node: Node, dtype: Any) -> Node:
        """Converts as `astype` does, but a float must be within the integer's range."""
        if node.dtype == dtype:
            return node
        if FLOAT32 not in (node.dtype, dtype) and (node.dtype in HALVES or dtype in HALVES):
            return self.convert(self.convert(node, FLOAT32), dtype)
        if dtype == BOOL:
            return self.map("ne", node, 0)
        if node.dtype == BOOL:
            return self.map("select", node, self.constant(1, dtype), 0)
        return self.map("convert", node, dtype=dtype)

    def widened(self, node: Node) -> Node:
        return self.convert(node, FLOAT32) if node.dtype in HALVES else node

    def move(self, arrange: Callable[..., Any], *args: Node) -> Node:
        """Rearranges elements. `arrange` does the same to NumPy arrays of the arguments' shapes."""
        ends = np.array([0, *itertools.accumulate(each.size for each in args)])
        numbers = [
            np.arange(start, start + each.size).reshape(each.shape)
            for start, each in zip(ends, args, strict=False)
        ]
        table = np.asarray(arrange(*numbers))
        dtype = args[0].dtype
        if len(args) > 1 or not table.size:
            owners = np.searchsorted(ends, table, "right") - 1
            is_used = np.bincount(owners.ravel(), minlength=len(args)) > 0
            kept = np.cumsum([0, *np.diff(ends) * is_used])
            table = np.asarray(table - ends[owners] + kept[owners])
            args = tuple(itertools.compress(args, is_used))
        if all(each.op == "constant" for each in args):
            elements = np.concatenate([np.zeros(0, dtype), *(each.detail.ravel() for each in args)])
            return self.constant(elements[table], dtype)
        if len(args) == 1 and table.shape == args[0].shape and is_in_order(table):
            return args[0]
        return self._add("move", args, dtype, table.shape, table)

    def broadcast(self, node: Node, shape: Shape) -> Node:
        if node.shape == shape:
            return node
        if node.op == "constant":
            return self.constant(np.full(shape, node.detail), node.dtype)
        return self.move(lambda x: np.broadcast_to(x, shape), node)

    def reshape(self, node: Node, shape: Shape) -> Node:
        return node if node.shape == shape else self.move(lambda x: x.reshape(shape), node)

    def reduce(self, combiner: str, node: Node, axes: Sequence[int]) -> Node:
        shape = tuple(size for axis, size in enumerate(node.shape) if axis not in axes)
        if not node.size:
            return self.constant(np.full(shape, identity(combiner, node.dtype)), node.dtype)
        if all(node.shape[axis] == 1 for axis in axes):
            return self.reshape(node, shape)
        if node.op == "constant" and node.dtype not in FLOATS:
            fold: Any = MAPS[combiner].fold
            return self.constant(fold.reduce(node.detail, tuple(axes)), node.dtype)
        terms = node.size // math.prod(shape)
        if self.is_reproducible and node.dtype in FLOATS and terms > _MOST_TERMS:
            return self._reduce_in_groups(combiner, node, axes, shape)
        return self._add("reduce", [node], node.dtype, shape, Reduction(combiner, tuple(axes)))

    def _reduce_in_groups(
        self, combiner: str, node: Node, axes: Sequence[int], shape: Shape
    ) -> Node:
        """Splits a long reproducible sum into short ones, since one lane must add each up."""

        def grouped(x: np.ndarray, padding: np.ndarray) -> np.ndarray:
            x = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(*shape, -1)
            widths = [(0, 0)] * len(shape) + [(0, -x.shape[-1] % groups)]
            return np.pad(x, widths, constant_values=padding).reshape(*shape, -1, groups)

        groups = max(-(-node.size // math.prod(shape) // _MOST_TERMS), _MOST_TERMS // 4)
        padded = self.move(grouped, node, self.constant(identity(combiner, node.dtype), node.dtype))
        return self.reduce(combiner, self.reduce(combiner, padded, [len(shape)]), [len(shape)])

    def product(self, vectors: Node, weights: Node, detail: Product) -> Node:
        count, heads, depth = vectors.shape
        shape = count, heads, weights.size // (heads * depth)
        return self._add("product", [vectors, weights], FLOAT32, shape, detail)

    def matmul(self, left: Node, right: Node, is_exact: bool) -> Node:
        shape = left.shape[0], left.shape[2], right.shape[2]
        return self._add("matmul", [left, right], FLOAT32, shape, is_exact)

    def take(self, table: Node, index: Node, reach: Reach) -> Node:
        if table.home is None and (index.op == "constant" or len(reach.offsets) == 1):
            offsets = index.detail if index.op == "constant" else reach.offsets[0]
            return self.move(lambda x: x.ravel()[reach.base + offsets], table)
        index = self.broadcast(self.convert(index, INT32), reach.base.shape)
        return self._add("take", [table, index], table.dtype, index.shape, reach)

    def put(self, array: Node, updates: Node, index: Node, mask: Node, reach: Reach) -> Node:
        index, mask = (self.broadcast(each, updates.shape) for each in (index, mask))
        args = array, updates, index, mask
        return self._add("put", args, array.dtype, array.shape, reach, array.home)

    def across(
        self, op: str, args: Sequence[Node], dtype: Any, shape: Shape, detail: Any = None
    ) -> Node:
        """Adds an operation by which the points of a grid read each other."""
        return self._add(op, args, dtype, shape, detail)

    def in_registers(self, node: Node) -> Node:
        """Loads all of a global array. Any other node is returned as it is."""
        if node.home is None:
            return node
        everything = Reach(np.arange(node.size).reshape(node.shape), np.zeros(1, int))
        return self.take(node, self.constant(0, INT32), everything)

    def in_global_memory(self, node: Node, home: int) -> Node:
        """Copies a node to a new global array.

        The copy is a loop over the longest axis, unless the node is held in registers.
        """
        array = self._add("blank", (), node.dtype, node.shape, None, home)
        places, always = np.arange(node.size).reshape(node.shape), self.constant(True, BOOL)
        axis = int(np.argmax(node.shape))
        length, stride = node.shape[axis], math.prod(node.shape[axis + 1 :])
        reach = Reach(places.take([0], axis), np.arange(length) * stride)
        is_repeated = node.op in ("constant", "move") and _repeats_along(node.detail, axis)
        if not (is_repeated or node.op == "input" or node.home is not None):
            return self.put(
                array, node, self.constant(0, INT32), always, Reach(places, reach.offsets[:1])
            )

        def copy(state: list[Node]) -> list[Node]:
            index, array = state
            part = self.take(node, self.constant(0, INT32) if is_repeated else index, reach)
            return [self.map("add", index, stride), self.put(array, part, index, always, reach)]

        return self.loop(length, [self.constant(0, INT32), array], copy)[1]

    def loop(
        self,
        length: int,
        init: Sequence[Node],
        step: Callable[[list[Node]], Sequence[Node]],
        is_open: bool = False,
    ) -> list[Node]:
        carries = [Node("input", (), each.dtype, each.shape, home=each.home) for each in init]
        outer, self.nodes = self.nodes, []
        nexts = tuple(step(carries))
        nodes, self.nodes = live(self.nodes, nexts), outer
        nodes, nexts = tabulated(nodes, nexts, {*carries, *nodes}, length * (not is_open))
        own = {*carries, *nodes}
        read = dict.fromkeys([*(each for node in nodes for each in node.args), *nexts])
        args = [*init, *(each for each in read if each not in own)]
        loop = self._add(
            "loop", args, BOOL, (), Inner(tuple(carries), nodes, nexts, length, is_open)
        )
        return [
            self._add("result", [loop], each.dtype, each.shape, i, each.home)
            for i, each in enumerate(init)
        ]


def _repeats_along(array: np.ndarray, axis: int) -> bool:
    return array.tobytes() == np.broadcast_to(array.take([0], axis), array.shape).tobytes()
