"""Translates a loop to a row program, and converts their arrays to run the loop through it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import global_arrays, matmuls
from pallas_ops._compiler.loop_ir.loop import Loop, Results, results_of, wide_dtype
from pallas_ops._compiler.loop_ir.ops import Op, Values, aval_of, dtype_of, shape_of

from .axes import Axes
from .builder import Builder
from .canonical import canonical
from .indexing import put, write
from .ir import Factor, Node, Points, Port, Program, Reach, live
from .maps import BOOL, INT32
from .rule import Site
from .rules import RULES, matmul, tensor_product

_MOST_UNROLLED, _MOST_UNROLLED_ELEMENTS = 512, 2**17  # of an inner loop's operations, in all turns
_MOST_UNROLLED_IN_A_NEST = 4096  # The same limit, with the operations of the loops that it holds.
_MOST_UNROLLED_PRODUCTS = 16  # Each has exchanges of its own, which take shared memory.

# A launcher takes a `Rows` and the arrays of its program's input ports.
type Launcher = Callable[..., Sequence[Array]]


class Rows:
    """A loop's row program, and what it takes to move between its arrays and the loop's."""

    def __init__(
        self,
        loop: Loop,
        axes: Axes,
        program: Program,
        given: Sequence[Op],
        firsts: Sequence[int],
    ) -> None:
        self.loop, self.axes, self.program = loop, axes, program
        self.given = given  # operations that differ by row, whose results are passed as more consts
        self.firsts = firsts  # the last consts tell whether a row is the first along these axes

    def run(self, launch: Launcher, values: Values) -> Results:
        loop, program = self.loop, self.program
        fixed = [*(values[var] for var in loop.consts), *(op()[0] for op in self.given)]
        consts = zip(fixed, program.consts, strict=False)
        starts = [*loop.carries, *[None] * (len(program.carries) - len(loop.carries))]
        xs = zip(loop.xs, program.xs, strict=True)
        results = launch(
            self,
            *(jnp.reshape(value, port.shape) for value, port in consts),
            *(jnp.arange(program.rows[each]) == 0 for each in self.firsts),
            *(
                self._start(var, port, values)
                for var, port in zip(starts, program.carries, strict=True)
            ),
            *(jnp.reshape(values[var], (loop.length, *port.shape)) for var, port in xs),
        )

        def whole(var: Var, array: Array, times: tuple[int, ...], dtype: np.dtype) -> Array:
            copies = array.ndim - len(times) - len(self.axes.factors(var))
            array = array.max(range(copies)) if var in loop.maxima else array[(0,) * copies]
            if partial := self.axes.partial(var):
                array = array.sum(range(len(times), len(times) + len(partial)), array.dtype)
            return array.reshape((*times, *shape_of(var))).astype(dtype)

        remaining = iter(results)
        last = [whole(each, next(remaining), (), dtype_of(each)) for each in loop.carries]
        sums = [whole(each, next(remaining), (), wide_dtype(dtype_of(each))) for each in loop.sums]
        remaining = iter(results[len(program.carries) :])
        ys = [whole(each, next(remaining), (loop.length,), dtype_of(each)) for each in loop.ys]
        return results_of(loop, [*last, *ys, *sums])

    def _start(self, var: Var | None, port: Port, values: Values) -> Array:
        if var is None:
            return jnp.zeros(port.shape, port.node.dtype)
        if self.axes.partial(var):
            return self._in_first_rows(var, port, values[var])
        own = [factor.size for factor in self.axes.factors(var)]
        return jnp.broadcast_to(jnp.asarray(values[var], port.node.dtype).reshape(own), port.shape)

    def _in_first_rows(self, var: Var, port: Port, value: Any) -> Array:
        count = len(self.axes.partial(var))
        array = jnp.asarray(value, port.node.dtype).reshape((1,) * count + port.shape[count:])
        padding = [(0, size - has, 0) for size, has in zip(port.shape, array.shape, strict=True)]
        return lax.pad(array, jnp.zeros((), array.dtype), padding)

    def mesh_axes(self) -> dict[int, Any]:
        """For each parallel axis that the values' types say is sharded, the mesh axes."""
        found: dict[int, Any] = {}
        for var in (each for each in self.loop.inputs if 0 not in shape_of(each)):
            factors = list(self.axes.factors(var)[len(self.axes.partial(var)) :])
            for size, entry in zip(shape_of(var), aval_of(var).sharding.spec, strict=False):
                if entry and size > 1 and (axis := factors[0].parallel) is not None:
                    found.setdefault(axis, entry)
                while size > 1:
                    size //= factors.pop(0).size
        return found


def build(loop: Loop, axes: Axes) -> Rows:
    translator = _Translator(axes, loop)
    b, known = translator.builder, translator.known
    for var in loop.inputs:
        is_wide = bool(axes.partial(var)) or (loop.is_backward and var in loop.carries)
        known[var] = Node("input", (), translator.dtype(var, is_wide), axes.local_shape(var))
    for number, var in enumerate(loop.carries):
        if translator.is_global(var):
            known[var] = Node("input", (), dtype_of(var), axes.local_shape(var), home=number)
    translator.cotangents.update(loop.carries if loop.is_backward else ())

    def port_of(var: Var) -> Port:
        is_private = var in loop.maxima or known[var].home is not None
        return Port(known[var], (axes.factors_in_every_row if is_private else axes.factors)(var))

    consts, carries, xs = (list(map(port_of, part)) for part in loop.parts)
    translator.translate(loop.ops)
    nexts = [translator.passed(after, each, known[each]) for each, after in loop.carries.items()]
    for var in loop.sums:
        total = Node("input", (), wide_dtype(dtype_of(var)), axes.local_shape(var))
        carries.append(Port(total, axes.factors(var)))
        term, share = b.widened(b.in_registers(known[var])), loop.share_of(var)
        nexts.append(b.map("add", total, term if share == 1 else b.map("mul", term, share)))
    carries += translator.scratch
    nexts += [port.node for port in translator.scratch]
    ys = [
        Port(
            b.convert(
                b.in_registers(known[each]), translator.dtype(each, bool(axes.partial(each)))
            ),
            axes.factors(each),
        )
        for each in loop.ys
    ]
    consts += [Port(node, axes.factors(op.outvars[0])) for op, node in translator.given.items()]
    consts += [
        Port(node, (Factor(axes.rows[axis], axis),)) for axis, node in translator.firsts.items()
    ]
    nodes = live(b.nodes, [*nexts, *(each.node for each in ys)])
    program = Program(
        axes.rows,
        tuple(consts),
        tuple(carries),
        tuple(xs),
        nodes,
        tuple(nexts),
        tuple(ys),
        loop.is_reproducible,
        None
        if axes.points is None or not loop.grid
        else Points(axes.points, loop.grid.shape, loop.grid.has_strips),
    )
    return Rows(loop, axes, canonical(program), list(translator.given), list(translator.firsts))


class _Translator:
    """Translates operations to nodes. Partial values and cotangents are "wide": kept in float32."""

    def __init__(self, axes: Axes, loop: Loop) -> None:
        self.axes, self.loop, self.products, self.builder = (
            axes,
            loop,
            loop.products,
            Builder(loop.is_reproducible),
        )
        self.scratch: list[Port] = []  # the memory of global arrays that a step makes for itself
        self.known: dict[Var, Node] = {}
        self.given: dict[Op, Node] = {}
        self.firsts: dict[int, Node] = {}
        self.cotangents: set[Var] = set()
        self._sizes: dict[Loop, int] = {}

    def dtype(self, var: Var, is_wide: bool) -> np.dtype:
        return wide_dtype(dtype_of(var)) if is_wide else dtype_of(var)

    def is_global(self, var: Var) -> bool:
        return var in global_arrays.of(self.loop).versions and not self.axes.partial(var)

    def _updatable(self, op: Op, operand: Var, result: Var) -> Node:
        """The node that `op` updates to get `result`. A global array still in use is copied."""
        node = self.known[operand]
        if not self.is_global(result):
            return self.builder.in_registers(node)
        if node.home is not None and (op, operand) in global_arrays.of(self.loop).last_uses:
            return node
        home = len(self.loop.carries) + len(self.loop.sums) + len(self.scratch)
        array = Node("input", (), dtype_of(operand), node.shape, home=home)
        self.scratch.append(Port(array, self.axes.factors_in_every_row(result)))
        return self.builder.in_global_memory(self.builder.convert(node, array.dtype), home)

    def translate(self, ops: Sequence[Op]) -> None:
        for op in ops:
            results = self._inner_loop(op) if op.name == "inner_loop" else self._apply(op)
            self.known.update(zip(op.outvars, results, strict=True))

    def passed(self, source: Var, to: Var, like: Node) -> Node:
        if like.home is not None:
            return self.known[source]
        return self.builder.convert(self._as_partial(source, self.axes.partial(to)), like.dtype)

    def _as_partial(self, var: Var, partial: frozenset[int]) -> Node:
        """Makes a value partial along more axes, by zeroing it in all rows but the first."""
        node = self.builder.in_registers(self.known[var])
        for axis in sorted(partial - self.axes.partial(var)):
            is_first = self.firsts.setdefault(axis, Node("input", (), BOOL, ()))
            node = self.builder.map("select", is_first, node, 0)
        return node

    def _apply(self, op: Op) -> Sequence[Node]:
        if self.axes.differs_by_row(op):
            dtype, shape = dtype_of(op.outvars[0]), self.axes.local_shape(op.outvars[0])
            return [self.given.setdefault(op, Node("input", (), dtype, shape))]
        rule, args = RULES[op.name], [self.known[each] for each in op.invars]
        is_update = self.is_global(op.outvars[0])
        stays = is_update or op.name in global_arrays.READS
        args[stays:] = map(self.builder.in_registers, args[stays:])
        if is_update:
            args[0] = self._updatable(op, op.invars[0], op.outvars[0])
            args[1:] = map(self.builder.convert, args[1:], map(dtype_of, op.invars[1:]))
            return [write(self.builder, Site(op, args, [args[0].shape], args[0].dtype))]
        partial = frozenset().union(*map(self.axes.partial, op.invars))
        for i in range(len(args))[rule.adds] if partial else ():
            args[i] = self._as_partial(op.invars[i], partial)
        is_wide = any(
            node.dtype != dtype_of(var) for node, var in zip(args, op.invars, strict=True)
        )
        if not self.cotangents.isdisjoint(op.invars):
            self.cotangents.update(op.outvars)
        is_wide |= op.outvars[0] in self.cotangents or bool(self.axes.partial(op.outvars[0]))
        shapes = list(map(self.axes.local_shape, op.outvars))
        site = Site(op, args, shapes, self.dtype(op.outvars[0], is_wide))
        if op in self.products:
            return [tensor_product(self.builder, site, self.products[op])]
        if matmuls.is_matmul(self.loop, op, self.axes.local_shape):
            return [matmul(self.builder, site)]
        if is_wide:
            site = site._replace(args=list(map(self._widened, args)))
        results = rule.build(self.builder, site)
        return [results] if isinstance(results, Node) else results

    def _widened(self, node: Node) -> Node:
        return node if node.home is not None else self.builder.widened(node)

    def _inner_loop(self, op: Op) -> Sequence[Node]:
        inner: Loop = op.params["loop"]
        b, known, given = self.builder, self.known, dict(zip(inner.inputs, op.invars, strict=True))
        known.update((each, known[given[each]]) for each in inner.consts)
        init = []
        for each in inner.carries:
            if self.is_global(each):
                init.append(self._updatable(op, given[each], each))
                continue
            start = self._as_partial(given[each], self.axes.partial(each))
            init.append(b.widened(start) if self.axes.partial(each) else start)

        def at(var: Var, time: Node) -> tuple[Node, Reach]:
            shape = self.axes.local_shape(var)
            size = math.prod(shape)
            reach = Reach(np.arange(size).reshape(shape), np.arange(inner.length) * size)
            return b.broadcast(b.map("mul", time, size), shape), reach

        def step(time: Node, carries: Sequence[Node]) -> tuple[list[Node], list[Node]]:
            known.update(zip(inner.carries, carries, strict=True))
            known.update((each, b.take(known[given[each]], *at(each, time))) for each in inner.xs)
            self.translate(inner.ops)
            nexts = [self.passed(after, each, known[each]) for each, after in inner.carries.items()]
            return nexts, [b.convert(b.in_registers(known[it]), dtypes[it]) for it in dtypes]

        dtypes = {each: self.dtype(each, bool(self.axes.partial(each))) for each in inner.ys}
        if inner.is_open:

            def flagged(carries: list[Node]) -> list[Node]:
                return [b.reduce("or", carries[0], range(len(carries[0].shape))), *carries]

            def turn(state: list[Node]) -> list[Node]:
                return flagged(step(b.constant(0, INT32), state[1:])[0])

            return b.loop(inner.length, flagged(init), turn, is_open=True)[1:]

        times = range(inner.length)[:: -1 if inner.reverse else 1]
        if self._is_unrolled(inner):
            outputs = {}
            for time in times:
                init, outputs[time] = step(b.constant(time, INT32), init)
            by_output = zip(*(outputs[time] for time in sorted(times)), strict=True)
            stacks = [b.move(lambda *parts: np.stack(parts), *each) for each in by_output]
            return [*init, *(stacks or self._empty_stacks(inner, dtypes))]

        def counted_step(state: list[Node]) -> list[Node]:
            time, *rest = state
            nexts, ys = step(time, rest[: len(init)])
            stacks = zip(inner.ys, rest[len(init) :], ys, strict=True)
            filled = [put(b, stack, y, *at(var, time)) for var, stack, y in stacks]
            return [b.map("add", time, times.step), *nexts, *filled]

        state = [b.constant(times[0], INT32), *init, *self._empty_stacks(inner, dtypes)]
        return b.loop(inner.length, state, counted_step)[1:]

    def _is_unrolled(self, loop: Loop) -> bool:
        return (
            not (loop.is_open or loop.is_in_strips)
            and loop.length * len(loop.ops) <= _MOST_UNROLLED
            and loop.length * self._operations(loop) <= _MOST_UNROLLED_IN_A_NEST
            and loop.length * self._elements(loop) <= _MOST_UNROLLED_ELEMENTS
            and loop.length * len(self.products.keys() & loop.ops) <= _MOST_UNROLLED_PRODUCTS
        )

    def _operations(self, loop: Loop) -> int:
        """How many operations a step translates, counting each turn of its unrolled loops."""
        if loop not in self._sizes:
            inner = (op.params["loop"] for op in loop.ops if op.name == "inner_loop")
            turns = ((each, each.length if self._is_unrolled(each) else 1) for each in inner)
            self._sizes[loop] = len(loop.ops) + sum(n * self._operations(it) for it, n in turns)
        return self._sizes[loop]

    def _elements(self, loop: Loop) -> int:
        ops = (
            op for op in loop.ops if op not in self.products and op.name not in global_arrays.READS
        )
        return sum(max(map(self.axes.local_size, [*op.invars, *op.outvars])) for op in ops)

    def _empty_stacks(self, inner: Loop, dtypes: dict[Var, np.dtype]) -> list[Node]:
        return [
            self.builder.constant(np.zeros((inner.length, *self.axes.local_shape(each))), dtype)
            for each, dtype in dtypes.items()
        ]
