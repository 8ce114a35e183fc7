"""Finds a step's parallel axes, by union-find over the axes of all its values.

A class of axes is parallel if a carry has it, no value has it twice, and no elements meet along
it. They may meet in a sum whose result is only moved or summed again: each row then holds a partial
value, and the rows are added up after the loop. In a backward loop, anything linear may follow.

Elements may meet in a vote too, provided that no result shows which rows voted together.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import Op, shape_of

from .elementwise import is_aligned
from .ir import Factor, Shape
from .rules import RULES, is_lossless, linear_in

_SMALL_STATE = 160  # An optional local axis may grow a row's state to this many elements,
_LONE_AXIS = 1024  # or to this many, if it is the state's only local axis.
_FEW_ROWS = 8
MOST_REPEATED_ROWS = 1024  # where no carry has every parallel axis, so that rows repeat each other


@dataclass(eq=False, slots=True)
class _AxisSet:
    size: int
    parent: "_AxisSet | None" = None
    parts: Sequence["_AxisSet"] = ()  # the factors that a reshape split it into
    couplers: list[Op | None] = field(default_factory=list)  # operations that make it local

    def leaves(self) -> list["_AxisSet"]:
        return _leaves([self])

    def split(self, first: int) -> None:
        sizes = first, self.size // first
        self.parts = [_AxisSet(size, couplers=list(self.couplers)) for size in sizes]


def _leaves(axes: Iterable[_AxisSet]) -> list[_AxisSet]:
    leaves = []
    for root in axes:
        while root.parent:
            root.parent = root.parent.parent or root.parent  # Long chains would be slow to follow.
            root = root.parent
        if root.parts:
            leaves += _leaves(root.parts)
        elif root.size != 1:
            leaves.append(root)
    return leaves


def _uncoupled(leaves: Iterable[_AxisSet]) -> frozenset[_AxisSet]:
    return frozenset([each for each in leaves if not each.couplers])


def _couple(axes: Iterable[_AxisSet], op: Op | None) -> None:
    for leaf in _leaves(axes):
        leaf.couplers.append(op)


def _unify(left: Sequence[_AxisSet], right: Sequence[_AxisSet], op: Op | None = None) -> None:
    """Unifies two runs of axes that hold the same elements in the same order."""
    while (left := _leaves(left)) and (right := _leaves(right)):
        small, large = (left[0], right[0])[:: 1 if left[0].size <= right[0].size else -1]
        if small.size == large.size:
            if small is not large:
                if len(small.couplers) > len(large.couplers):
                    small, large = large, small
                small.parent = large
                large.couplers += small.couplers
            left, right = left[1:], right[1:]
        elif small.size and large.size % small.size == 0:
            large.split(small.size)
        else:
            ends = [np.cumprod([each.size for each in side]).tolist() for side in (left, right)]
            common = min(set(ends[0]) & set(ends[1]))
            i, j = (each.index(common) + 1 for each in ends)
            _couple([*left[:i], *right[:j]], op)
            left, right = left[i:], right[j:]


def state_fits(before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether a row's carries may grow to these sizes, to take in work that could stay outside."""
    is_lone = max(before, default=1) == 1 and max(after, default=1) <= _LONE_AXIS
    return is_lone or sum(after) <= max(sum(before), _SMALL_STATE)


class Axes:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._axes: dict[Var, list[_AxisSet]] = {}
        self._ops: list[Op] = []  # with those of inner loops
        self._flows: list[tuple[Var, Var, bool]] = []  # from, to, and whether a back edge
        self._summed: dict[Op, list[_AxisSet]] = {}
        self._makers: dict[Var, Op] = {}
        self._local_shapes: dict[int, Shape] = {}  # Most values share their list of axes.
        self._partial: dict[Var, frozenset[_AxisSet]] = {}
        self._controls: list[tuple[Var, Var]] = []  # an open loop's predicate, and a result
        self.shows_votes = False  # whether voting rows were merged, as a result would show them
        self._link_loop(loop)
        for each in loop.outputs:
            self._of(each)
        fields = (
            [self._axes[it][0] for it in loop.grid.fields if it in self._axes] if loop.grid else []
        )
        for field_axis in fields:
            _unify(fields[:1], [field_axis])
        self._strips = _leaves(fields[:1]) if loop.grid and loop.grid.has_strips else []
        self._settle()
        widest_first = sorted(loop.state, key=lambda each: -len(self._parallel(each)))
        order = dict.fromkeys(leaf for each in widest_first for leaf in self._parallel(each))
        order |= dict.fromkeys(self._strips)
        self._numbers = {leaf: i for i, leaf in enumerate(order)}
        self.rows: Shape = tuple(each.size for each in order)
        self.points = self._numbers[fields[0].leaves()[0]] if fields else None  # a parallel axis

    def knows(self, var: Var) -> bool:
        return var in self._axes

    def factors(self, var: Var) -> tuple[Factor, ...]:
        """The factors of a value's array, with its partial axes first."""
        return self._with_leading(self.partial(var), var)

    def factors_in_every_row(self, var: Var) -> tuple[Factor, ...]:
        """The factors of an array with a copy for each row. Axes the value lacks come first."""
        own = {self._numbers.get(each) for each in _leaves(self._axes[var])}
        return self._with_leading(set(range(len(self.rows))).difference(own), var)

    def _with_leading(self, parallel: Iterable[int], var: Var) -> tuple[Factor, ...]:
        own = [Factor(each.size, self._numbers.get(each)) for each in _leaves(self._axes[var])]
        return (*(Factor(self.rows[each], each) for each in sorted(parallel)), *own)

    def partial(self, var: Var) -> frozenset[int]:
        """The parallel axes over which the rows' values must be added up."""
        return frozenset(map(self._numbers.__getitem__, self._partial.get(var, ())))

    def local_shape(self, var: Var) -> Shape:
        axes = self._axes[var]
        if (shape := self._local_shapes.get(id(axes))) is None:
            local = ([it.size for it in _leaves([axis]) if it.couplers] for axis in axes)
            shape = self._local_shapes[id(axes)] = tuple(map(math.prod, local))
        return shape

    def local_size(self, var: Var) -> int:
        return math.prod(self.local_shape(var))

    def differs_by_row(self, op: Op) -> bool:
        """Whether `op` has no operands yet varies along a parallel axis, so no row can make it."""
        if op.invars or op.name == "coordinate":
            return False
        whole, local = shape_of(op.outvars[0]), self.local_shape(op.outvars[0])
        varying = [op.params["dimension"]] if op.name == "iota" else range(len(whole))
        return any(local[axis] < whole[axis] for axis in varying)

    def couplings(self, var: Var, among: Iterable[int] | None = None) -> list[tuple[int, list[Op]]]:
        """The size of each local axis, and the operations that make it local."""
        axes = self._axes[var] if among is None else [self._axes[var][i] for i in among]
        leaves = [each for each in _leaves(axes) if each.couplers]
        return [(each.size, [op for op in dict.fromkeys(each.couplers) if op]) for each in leaves]

    def _of(self, var: Var) -> list[_AxisSet]:
        if var not in self._axes:
            self._axes[var] = [_AxisSet(size) for size in shape_of(var)]
        return self._axes[var]

    def _parallel(self, var: Var) -> list[_AxisSet]:
        return [each for each in _leaves(self._axes[var]) if not each.couplers]

    def _link_loop(self, loop: Loop) -> None:
        for op in loop.ops:
            for each in op.outvars:
                self._makers[each] = op
            if op.name == "inner_loop":
                self._link_inner(op, op.params["loop"])
            elif is_aligned(op) and op.outvars[0] not in self._axes:
                self._link_aligned(op)
            else:
                self._link(op)
        for carry, after in loop.carries.items():
            self._flow(after, carry, is_round=True)

    def _link_inner(self, op: Op, inner: Loop) -> None:
        for operand, name in zip(op.invars, inner.inputs, strict=True):
            self._flow(operand, name, op)
        self._link_loop(inner)
        for output, result in zip([*inner.carries, *inner.ys], op.outvars, strict=True):
            self._flow(output, result, op)
        if inner.is_open:
            self._controls += [(next(iter(inner.carries)), result) for result in op.outvars]

    def _flow(self, source: Var, to: Var, op: Op | None = None, is_round: bool = False) -> None:
        """Unifies two values' axes. The one of higher rank starts with an inner loop's time."""
        short, long = sorted([self._of(source), self._of(to)], key=len)
        _couple(long[: len(long) - len(short)], op)
        for pair in zip(short[::-1], long[::-1], strict=False):
            _unify(pair[:1], pair[1:])
        self._flows.append((source, to, is_round))

    def _link_aligned(self, op: Op) -> None:
        """A fast path of `_link` for elementwise operations, which are the most common."""
        self._ops.append(op)
        first: list[_AxisSet] = []
        for axes in map(self._of, op.invars):
            first = first or axes
            for left, right in zip(first, axes, strict=False):
                if left is not right:
                    _unify([left], [right])
        self._axes[op.outvars[0]] = first

    def _link(self, op: Op) -> None:
        self._ops.append(op)
        describe = RULES[op.name].signature
        if describe is None:
            old = self._of(op.invars[0])
            order = op.params.get("dimensions") if op.name == "reshape" else None
            _unify([old[i] for i in order or range(len(old))], self._of(op.outvars[0]), op)
            return
        signature, named = describe(op), dict[object, _AxisSet]()
        labelled = [*signature.operands, *signature.results]
        for var, labels in zip([*op.invars, *op.outvars], labelled, strict=True):
            if var not in self._axes:  # Taking over an operand's axes saves unifying them.
                self._axes[var] = [
                    axis if (axis := named.get(label)) and axis.size == size else _AxisSet(size)
                    for size, label in zip(shape_of(var), labels, strict=True)
                ]
            for axis, label in zip(self._axes[var], labels, strict=True):
                if label is None or not axis.size:
                    _couple([axis], op)
                is_named = label is not None and axis.size != 1
                if is_named and named.setdefault(label, axis) is not axis:
                    _unify([named[label]], [axis])
        if signature.summed:
            self._summed[op] = [named[each] for each in signature.summed if each in named]

    def _settle(self) -> None:
        held = {leaf for each in self._loop.state for leaf in _leaves(self._axes[each])}
        held.update(self._strips)
        firsts: dict[int, Var] = {}  # for each list of axes
        for var, axes in self._axes.items():
            firsts.setdefault(id(axes), var)
        for var in firsts.values():
            leaves = self._parallel(var)
            _couple([each for each in leaves if each not in held], None)
            _couple([each for each in leaves if leaves.count(each) > 1], self._makers.get(var))
        for op in (each for each in self._loop.ops if each.name == "inner_loop"):
            self._keep_the_widest_axes(op.params["loop"].carries)
        while (
            self._follow_partial_values() or self._follow_votes() or self._take_in_a_summed_axis()
        ):
            pass

    def _keep_the_widest_axes(self, carries: Iterable[Var]) -> None:
        """Merges an inner loop's unrelated axes with its widest carry's, or makes them local.

        An inner loop cannot be split, so such axes would multiply the rows.
        """

        def count(leaves: Iterable[_AxisSet]) -> int:
            return math.prod(leaf.size for leaf in leaves)

        def unrelated() -> list[_AxisSet]:
            leaves = dict.fromkeys(leaf for each in carries for leaf in self._parallel(each))
            return [leaf for leaf in leaves if leaf not in _leaves(widest)]

        widest = max(map(self._parallel, carries), key=count, default=[])
        # Equal axes that never meet are mostly one `vmap`'s, and can share their rows in any case.
        for leaf, twin in itertools.product(unrelated(), widest):
            pair = {*leaf.leaves(), *twin.leaves()}
            is_new = leaf.size == twin.size and leaf in unrelated()
            if is_new and not any(pair.issubset(self._parallel(var)) for var in self._axes):
                _unify([twin], [leaf])
        others = unrelated()
        if others and count([*widest, *others]) > MOST_REPEATED_ROWS:
            _couple(others, None)

    def _follow_partial_values(self) -> bool:
        """Propagates partial values to a fixed point. Returns whether an axis became local."""
        partial = self._partial = dict.fromkeys(self._axes, frozenset[_AxisSet]())
        summed = {
            op: frozenset(leaf for leaf in _leaves(axes) if not leaf.couplers)
            for op, axes in self._summed.items()
            if axes
        }
        is_growing, has_coupled = any(summed.values()), False
        while is_growing:
            before = dict(partial)
            for op in self._ops:
                if op in summed or any(map(partial.__getitem__, op.invars)):
                    while clashing := self._pass_partial_values(op, summed.get(op, frozenset())):
                        _couple(clashing, op)
                        has_coupled = True
            for source, to, is_round in self._flows:
                flowing = _uncoupled(partial[source])
                # Outside a backward loop, this would reorder a sum that the recurrence reads.
                if is_round and flowing and not self._loop.is_backward:
                    _couple(flowing, self._makers.get(source))
                    has_coupled = True
                partial[to] |= _uncoupled(flowing)
            is_growing = partial != before
        return has_coupled

    def _pass_partial_values(self, op: Op, summed: frozenset[_AxisSet]) -> frozenset[_AxisSet]:
        """Marks `op`'s results as partial, or returns the axes that must first become local."""
        operands, summed = [_uncoupled(self._partial[it]) for it in op.invars], _uncoupled(summed)
        given = frozenset[_AxisSet]().union(*operands)
        if given and not self._is_linear(op, [i for i, each in enumerate(operands) if each]):
            return given
        made = given | summed
        held = {leaf for each in op.outvars for leaf in self._parallel(each)}
        if not (twice := (made & held) | (given & summed)):
            self._partial |= dict.fromkeys(op.outvars, made)
        return twice

    def _follow_votes(self) -> bool:
        """Makes an axis local if a result that lacks it depends on a vote along it."""
        votes = [op for op in self._ops if op.name == "vote" and op.params["matters"]]
        if not votes:
            return False
        readers: dict[Var, list[Var]] = {var: [] for var in self._axes}
        for op in self._ops:
            for source in op.invars:
                readers[source] += op.outvars
        for source, to in [*(flow[:2] for flow in self._flows), *self._controls]:
            readers[source].append(to)
        results = {*self._loop.carries, *self._loop.ys, *self._loop.sums} - self._loop.maxima
        for leaf in {leaf: None for op in votes for leaf in self._parallel(op.invars[0])}:
            pending = [op.outvars[0] for op in votes if leaf in self._parallel(op.invars[0])]
            reached = set(pending)
            while pending:
                found = set(readers[pending.pop()]) - reached
                reached |= found
                pending += found
            if any(leaf not in self._parallel(var) for var in reached & results):
                _couple([leaf], votes[0])
                self.shows_votes = True
                return True
        return False

    def _is_linear(self, op: Op, partial: Sequence[int]) -> bool:
        # Arithmetic on the parts of a sum can overflow or cancel where on the whole it does not.
        may_split = self._loop.is_backward or op.name == "reduce_sum" or is_lossless(op)
        return may_split and bool(linear_in(op, partial))

    def _take_in_a_summed_axis(self) -> bool:
        """Makes one small axis local if a y sums over it, and returns whether it did.

        A small sum that is an output at every step is better taken within a row.
        """
        carries = [_leaves(self._axes[each]) for each in self._loop.carries]
        streamed = {leaf for each in self._loop.ys for leaf in self._partial[each]}

        def sizes(also: _AxisSet | None) -> list[int]:
            return [
                math.prod(each.size for each in leaves if each.couplers or each is also)
                for leaves in carries
            ]

        for leaves in carries:
            for leaf in reversed(leaves):
                is_batch = leaf is leaves[0] and leaf.size > _FEW_ROWS
                if leaf in streamed and not is_batch and state_fits(sizes(None), sizes(leaf)):
                    _couple([leaf], None)
                    return True
        return False
