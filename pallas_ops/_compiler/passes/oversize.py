"""Says why a step is too large for a kernel, in terms of the program that a user wrote.

A planner knows only that nothing fits, and by then dozens of operations are large. This looks for
the few things that made them so.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from jax.extend.core import Var

from pallas_ops._compiler.loop_ir import global_arrays, windows
from pallas_ops._compiler.loop_ir.loop import Kind, Loop
from pallas_ops._compiler.loop_ir.ops import Op, bytes_of, dtype_of, free_axes, shape_of, type_name
from pallas_ops._compiler.row_ir.axes import Axes
from pallas_ops._compiler.row_ir.rules import RULES
from pallas_ops._compiler.schedule.tiles.arrangement import BAND_ROWS
from pallas_ops._runtime import tuning
from pallas_ops._runtime.failures import Reason

# A state or a single value is blamed if it has more than this many elements in a row.
_LARGE = 128 * 128
_SHORT_AXIS = 15  # An axis this short holds components or slopes, not cells, features or a batch.
_FEW_PRODUCTS = 4
_REDUCTIONS = {f"reduce_{it}" for it in ("sum", "prod", "max", "min", "and", "or")}
_SHIFTS = ("slice", "pad", "concatenate", "rev", "conv_", "reduce_window")


def why_too_large(
    loop: Loop, axes: Axes, elements: Callable[[Loop, Op, Axes], int]
) -> list[Reason]:
    """The reasons why the loop fits no kernel. `elements` gives an operation's size in a row."""
    return list(_Sizes(loop, axes, elements).reasons())


class _Sizes:
    def __init__(self, loop: Loop, axes: Axes, elements: Callable[[Loop, Op, Axes], int]) -> None:
        self.loop, self.axes = loop, axes
        inner = [op.params["loop"] for op in loop.owners if op.name == "inner_loop"]
        self.loops = [loop, *inner]
        self.sizes = {op: elements(loop, op, axes) for op in loop.owners if op.name != "inner_loop"}
        in_memory = global_arrays.of(loop).versions
        self.largest = max(self.sizes.values(), default=0)
        # A tile holds several rows.
        self.most = _LARGE // BAND_ROWS if loop.products else _LARGE
        states = [[it for it in each.carries if it not in in_memory] for each in self.loops]
        # The outermost large state is the likeliest to be the user's own.
        self.state = max(states, key=lambda each: min(self._total(each), self.most + 1))

    def reasons(self) -> Iterator[Reason]:
        has_many_products = len(self.loop.products) > _FEW_PRODUCTS
        cause = (
            self._large_weights()
            or self.tables()
            or self._changing_weights()
            or self._joined_batch()
            or self._large_state()
            or self._large_value()
        )
        if cause:
            yield cause
        if has_many_products or (self.loop.products and not cause):
            yield self._products()
        elif not cause:
            yield self._long_step()

    def _total(self, variables: Iterable[Var]) -> int:
        return sum(map(self.axes.local_size, variables))

    def _numbers(self, count: int) -> str:
        is_batched = math.prod(self.axes.rows) > 1
        return f"{count:,} numbers{' for each row of the batch' * is_batched}"

    def _weights(self, product: Op) -> Var:
        return product.invars[self.loop.products[product]]

    def _large_weights(self) -> Reason | None:
        most = tuning.lookup("pallas_ops._compiler.schedule.tiles", "limits")["most_weight_bytes"]
        for op in self.loop.products:
            weights = self._weights(op)
            size = self.axes.local_size(weights) * dtype_of(weights).itemsize
            if size > most:
                problem = (
                    f"has weights that do not fit on chip: they take {size / 2**20:.0f} MB, "
                    f"and a matrix may take {most / 2**20:.0f}"
                )
                halves_fit = 2 * self.axes.local_size(weights) <= most
                remedy = "Multiply in bfloat16, which halves them" * halves_fit
                return Reason(op.describe(problem, remedy), "weights", size)
        return None

    def tables(self) -> Reason | None:
        """Blames carried arrays that are far larger than what a step writes to or reads of them."""
        uses = {op.invars[0]: op for op in reversed(self.sizes) if self._indexes_a_table(op)}
        shapes = set(map(shape_of, uses))
        tables = [var for var in self.state if shape_of(var) in shapes]
        if (total := self._total(tables)) <= max(self.most, self._total(self.state) // 2):
            return None
        largest = max(tables, key=self.axes.local_size)
        use = next(op for var, op in uses.items() if shape_of(var) == shape_of(largest))
        count = f"{len(tables)} tables or caches, such as" if tables[1:] else "a table or cache,"
        text = (
            f"it carries {count} {type_name(largest)}, which it indexes{use.where}. "
            f"That makes {self._numbers(total)}, too many to keep on chip. "
            "A shorter table, cache or history may fit"
        )
        return Reason(text, "tables", total)

    def _indexes_a_table(self, op: Op) -> bool:
        """Whether `op` touches a small part of an array at a varying index.

        A stencil that adds a source to one fixed cell does not count.
        """
        if op.name in windows.WRITES:
            part = op.invars[windows.updates_position(op)]
        elif op.name in global_arrays.READS:
            part = op.outvars[0]
        else:
            return False
        kinds = next(loop.kinds for loop in self.loops if op.outvars[0] in loop.makers)
        is_computed = any(kinds[var] != Kind.FIXED for var in op.invars[1:] if var is not part)
        size = self.axes.local_size
        return is_computed and size(op.invars[0]) > _SHORT_AXIS * size(part)

    def _changing_weights(self) -> Reason | None:
        found = [
            (op, weights)
            for loop in self.loops
            for op in loop.ops
            if not loop.is_backward and (weights := self._moving_matrix(loop, op))
        ]
        if not found or self.loop.products:
            return None
        op, weights = max(
            found, key=lambda each: (each[1] not in self.loop.xs, self.sizes[each[0]])
        )
        if max(self.sizes[each] for each, _ in found) < self.largest // 4:
            return None
        kind = "a scan over layers" if weights in self.loop.xs else "training"
        text = (
            f"its weights change at every step, as in {kind}: the product{op.where} multiplies "
            f"by another {type_name(weights)} each time. Such weights must fit on chip with their "
            "optimiser's state: about 15,000 of them under Adam. A smaller minibatch may help too"
        )
        return Reason(text, "changing weights", self.sizes[op])

    def _moving_matrix(self, loop: Loop, op: Op) -> Var | None:
        """The carry or x by which a large product multiplies another value of the step."""
        if op.name != "dot_general" or Kind.FIXED in map(loop.kinds.get, op.invars):
            return None
        summed = op.params["dimension_numbers"][0][0]
        if math.prod(shape_of(op.invars[0])[axis] for axis in summed) <= _SHORT_AXIS:
            return None
        found = []
        for side, var in enumerate(op.invars):
            is_matrix = any(self.axes.local_shape(var)[it] > 1 for it in free_axes(op, side))
            while (maker := loop.makers.get(var)) and _only_relabels(maker):
                var = maker.invars[0]
            found += [var] if is_matrix and (var in loop.carries or var in loop.xs) else []
        # A minibatch meets a second product, for the gradient, and a layer's weights do not.
        if found[1:] and any(it in loop.xs and _products_with(loop, it) > 1 for it in found):
            return max(found, key=loop.kinds.__getitem__)
        return min(found[::-1], key=loop.kinds.__getitem__, default=None)

    def _joined_batch(self) -> Reason | None:
        """Blames a reduction along the axis that would otherwise be parallel."""
        if self.loop.products:
            candidates = [
                (op.invars[1 - side], free_axes(op, 1 - side))
                for op, side in self.loop.products.items()
                if BAND_ROWS * self.axes.local_size(op.invars[1 - side])
                >= self.axes.local_size(self._weights(op))
            ]
        else:
            candidates = [
                (var, [axis for axis, size in enumerate(shape_of(var)) if size > _SHORT_AXIS][:1])
                for var in sorted(self.state, key=self.axes.local_size)[-1:]
                if self._total(self.state) > self.most
            ]
        for var, among in candidates:
            for axis in self.axes.couplings(var, among):
                if not _shifts(axis[1]) and (op := self._reduction_along(axis)):
                    return self._mixing(op, axis[0], var)
        return None

    def _reduction_along(self, axis: tuple[int, list[Op]]) -> Op | None:
        reductions = (op for op in self.sizes if op.name in _REDUCTIONS)
        along = ((op, self.axes.couplings(op.invars[0], op.params["axes"])) for op in reductions)
        return next((op for op, reduced in along if axis in reduced), None)

    def _mixing(self, op: Op, size: int, var: Var) -> Reason:
        is_test = op.name in ("reduce_or", "reduce_and") and bool(self.loop.open_loops)
        what = "an any() or all()" if is_test else "the reduction"
        remedy = (
            "If they are independent, call it for one element, with a key of its own if it draws, "
            "and map that with jax.vmap"
            if is_test
            else "If they are a batch, map the loop over it with jax.vmap, and reduce afterwards"
        )
        text = (
            f"{what}{op.where} mixes the {size:,} elements along an axis of {type_name(var)}. So "
            f"they cannot run apart, and together they are too large to keep on chip. {remedy}"
        )
        return Reason(text, "batch", self.axes.local_size(var))

    def _large_state(self) -> Reason | None:
        largest = max(self.state, key=self.axes.local_size, default=None)
        if not largest or (total := self._total(self.state)) <= self.most:
            return None
        long = (ops for size, ops in self.axes.couplings(largest) if size > _SHORT_AXIS)
        shifts = [found[0] for ops in long if (found := _shifts(ops))]
        size = f"{self._numbers(total)}, too many to keep on chip"
        if shifts and not (self.loop.products and len(shifts) < 2):
            text = (
                f"its state is a grid, {type_name(largest)}, whose cells read their neighbours"
                f"{shifts[0].where}. It has {size}. It could be split among blocks only if each "
                "cell did little work, and read others at fixed offsets or through sums"
            )
            return Reason(text, "grid", total)
        if total <= _LARGE or self.largest > 4 * total:
            return None
        mixers = [op for _, ops in self.axes.couplings(largest) for op in ops]
        text = f"its state has {size}. The largest array is {type_name(largest)}"
        text += f", whose elements depend on each other{mixers[0].where}" if mixers else ""
        text += ". A smaller state may fit"
        return Reason(text, "state", total)

    def _large_value(self) -> Reason | None:
        others = [op for op in self.sizes if op not in self.loop.products and not _only_moves(op)]
        op = max(others or self.sizes, key=self.sizes.__getitem__, default=None)
        if not op or op in self.loop.products or self.sizes[op] <= _LARGE:
            return None
        problem = f"works on {self._numbers(self.sizes[op])} at once, too many to keep on chip"
        return Reason(op.describe(problem, "Smaller operands may fit"), "value", self.sizes[op])

    def _products(self) -> Reason:
        op = max(self.loop.products, key=lambda each: bytes_of(self._weights(each)))
        count = len(self.loop.products)
        total = sum(map(bytes_of, set(map(self._weights, self.loop.products))))
        if count == 1:
            problem = "has weights that do not fit on chip, beside the values around them"
            return Reason(op.describe(problem, "A narrower layer may fit"), "weights", 1)
        text = (
            f"its {count} products, by {total / 2**20:.1f} MB of weights, "
            "do not fit on chip together with the values that pass between them. The largest is by "
            f"{type_name(self._weights(op))}{op.where}. Fewer or narrower layers may fit"
        )
        return Reason(text, "products", 1)

    def _long_step(self) -> Reason:
        op = max(self.sizes, key=self.sizes.__getitem__)
        text = (
            f"its step is too much work for one kernel: {len(self.sizes):,} operations, on up to "
            f"{self._numbers(self.largest)}{op.where}. Smaller arrays may fit"
        )
        return Reason(text, "work", 1)


def _shifts(ops: Iterable[Op]) -> list[Op]:
    """The shifts in `ops` that the user wrote, and not those inside a `cumsum` or a `sort`."""
    found = ((op, (op.origin or op).name) for op in ops if op.name.startswith(_SHIFTS))
    return [op for op, whole in found if whole.startswith((*_SHIFTS, "cond", "custom_"))]


def _products_with(loop: Loop, var: Var) -> int:
    return sum(op.name == "dot_general" for op in filter(None, loop.readers[var]))


def _only_moves(op: Op) -> bool:
    return op.name in RULES and RULES[op.name].is_move


def _only_relabels(op: Op) -> bool:
    return op.name in ("transpose", "convert_element_type", "reshape", "copy")
