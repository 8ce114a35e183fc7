"""The `Loop` that every pass takes and gives, and its reference semantics as a `lax.scan`."""

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from pallas_ops._compat import compat

from .ops import (
    Graph,
    Op,
    Values,
    aval_of,
    dtype_of,
    evaluate,
    flattened,
    free_variables,
    needed,
    shape_of,
)
from .points import Grid

# These are never loop-invariant. A hoisted `custom_vjp` would apply its rule only once, to the sum
# of all steps' cotangents.
_ACT_AT_EVERY_STEP = frozenset({"custom_vjp_call", "rng_uniform"})
TYPICAL_TURNS = 8  # the trip count that estimates assume for a `while_loop`


class Kind(enum.IntEnum):
    FIXED = 0  # the same at every step
    STEPPED = 1  # known for every step before the loop
    LOOPED = 2  # depends on a carry


@dataclass(frozen=True, eq=False)
class Loop:
    ops: Sequence[Op]
    carries: dict[Var, Var]  # maps each carry to its value after the step
    xs: Sequence[Var]
    ys: Sequence[Var]
    length: int
    reverse: bool = False
    sums: Sequence[Var] = ()  # wanted only as their totals over all steps
    is_backward: bool = False  # its carries are cotangents, so it is linear in them
    # An open loop is an inner `while_loop`. It ends once its first carry is all false, after which
    # a step would change nothing. Its length is a guess.
    is_open: bool = False
    is_in_strips: bool = False  # an inner loop from `passes/strips/`, which must stay rolled
    is_side_by_side: bool = False  # whether such a loop's strips are each to have a block
    # Maps each product that is to run on tensor cores to the operand index of its weights.
    products: Mapping[Op, int] = field(default_factory=dict)
    # Counters and flags that JAX shares among all rows, but of which a kernel keeps a copy in each.
    # The copies stop at different turns, and JAX's value is the largest of them.
    maxima: frozenset[Var] = frozenset()
    has_large_tables: bool = False  # see `global_arrays.py`
    is_reproducible: bool = False  # see `Program` in `row_ir/ir.py`
    grid: Grid | None = None  # set once each point of a grid is a row

    @functools.cached_property
    def consts(self) -> list[Var]:
        moving = {*self.carries, *self.xs}
        return [each for each in free_variables(self.ops, self.outputs) if each not in moving]

    @property
    def inputs(self) -> list[Var]:
        return [*self.consts, *self.carries, *self.xs]

    def is_fixed(self, var: Var) -> bool:
        return self.kinds[var] == Kind.FIXED

    def share_of(self, term: Var) -> float:
        """What each step's term is multiplied by, before it is added up.

        A sum can move from the least float to the largest, and only half of that distance is a
        float. Gradients are not halved, since that would cost their GEMMs a pass over memory.
        """
        return 0.5 if jnp.issubdtype(dtype_of(term), jnp.floating) and not self.is_backward else 1

    @property
    def parts(self) -> tuple[Sequence[Var], ...]:
        return self.consts, list(self.carries), self.xs

    @property
    def state(self) -> list[Var]:
        """The carries, with those of the `while_loop` that a loop of one step stands for."""
        inner = [op.params["loop"] for op in self.open_loops if self.length == 1]
        return [*self.carries, *(var for each in inner for var in each.carries)]

    @property
    def outputs(self) -> list[Var]:
        return [*self.carries.values(), *self.ys, *self.sums]

    @functools.cached_property
    def makers(self) -> dict[Var, Op]:
        return {each: op for op in self.ops for each in op.outvars}

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.ops)

    @functools.cached_property
    def readers(self) -> dict[Var, list[Op | None]]:
        """The operations that read each value, once for each use. None is a use as an output."""
        readers: dict[Var, list[Op | None]] = {each: [] for each in (*self.inputs, *self.makers)}
        for op in self.ops:
            for each in op.invars:
                readers[each].append(op)
        for each in self.outputs:
            readers[each].append(None)
        return readers

    @functools.cached_property
    def kinds(self) -> dict[Var, Kind]:
        kinds = dict.fromkeys(self.consts, Kind.FIXED) | dict.fromkeys(self.xs, Kind.STEPPED)
        kinds |= dict.fromkeys(self.carries, Kind.LOOPED)
        for op in self.ops:
            least = Kind.STEPPED if op.name in _ACT_AT_EVERY_STEP else Kind.FIXED
            kind = max([least, *map(kinds.__getitem__, op.invars)])
            for each in op.outvars:
                kinds[each] = kind
        return kinds

    def kind_of(self, op: Op) -> Kind:
        return self.kinds[op.outvars[0]]

    @functools.cached_property
    def core(self) -> list[Op]:
        """The operations on a path from a carry to a carry, which no pass can move out."""
        feeding = needed(self.ops, self.carries.values())
        return [op for op in feeding if self.kind_of(op) == Kind.LOOPED]

    @functools.cached_property
    def owners(self) -> dict[Op, Op]:
        """Maps each operation, at any depth, to the top-level operation that is or contains it."""
        inner = (op for op in self.ops if op.name == "inner_loop")
        nested = {each: op for op in inner for each in op.params["loop"].owners}
        return dict(zip(self.ops, self.ops, strict=True)) | nested

    @functools.cached_property
    def open_loops(self) -> list[Op]:
        """The operations that are or hold a `while_loop`."""
        inner = ((op, op.params["loop"]) for op in self.ops if op.name == "inner_loop")
        return [op for op, loop in inner if loop.is_open or loop.open_loops]

    def but(self, **changes: Any) -> "Loop":
        """Returns a copy with these changes, and with dead code removed."""
        loop = replace(self, **changes)
        ops = needed(loop.ops, loop.outputs, {*loop.carries, *loop.xs})
        read = set(free_variables(ops, loop.outputs))
        xs = [each for each in loop.xs if each in read]
        return replace(loop, ops=ops, xs=_unique(xs), ys=_unique(loop.ys), sums=_unique(loop.sums))

    def step(self, *inputs: Any) -> list[Any]:
        """Runs one step, from values for `inputs` to values for `outputs`."""
        return evaluate(self.ops, self.outputs, dict(zip(self.inputs, inputs, strict=True)))


class Results(NamedTuple):
    last: Values  # by carry
    stacked: Values  # by y
    summed: Values  # Floats are in float32 or wider, and multiplied by `Loop.share_of`.


# A `Run` executes a loop, given its consts, initial carries and stacked xs, keyed by variable.
type Run = Callable[[Loop, Values], Results]
# A `Pass` executes a loop by rewriting it as simpler loops, which it hands to the `Run`.
type Pass = Callable[[Loop, Values, Run], Results]


class Ends(NamedTuple):
    """A step's inputs and outputs, in the order of its jaxpr."""

    inputs: list[Var]
    carries: list[Var]
    ys: list[Var]

    def values(self, operands: Iterable[Any]) -> Values:
        return dict(zip(self.inputs, operands, strict=True))

    def leaves(self, results: Results) -> list[Any]:
        return [*map(results.last.get, self.carries), *map(results.stacked.get, self.ys)]


def loop_of(jaxpr: Any, consts: int, carries: int, **fields: Any) -> tuple[Loop, Ends]:
    """Builds a loop from a jaxpr that takes consts, carries and xs, and returns carries and ys."""
    ops, inputs, outputs = flattened(jaxpr)
    ends = Ends(inputs, inputs[consts : consts + carries], outputs[carries:])
    nexts = dict(zip(ends.carries, outputs, strict=False))
    return Loop(ops, nexts, inputs[consts + carries :], ends.ys, **fields).but(), ends


def nested_products(
    loop: Loop, ops: Sequence[Op], is_fixed: Callable[[Var], bool], enters_while: bool = True
) -> Iterator[tuple[Loop, Op, list[bool]]]:
    """Yields each product with the loop that holds it, and which of its operands never change."""
    for op in ops:
        if op.name == "dot_general":
            yield loop, op, list(map(is_fixed, op.invars))
        elif op.name == "inner_loop" and (enters_while or not op.params["loop"].is_open):
            inner = op.params["loop"]
            named = zip(inner.consts, op.invars, strict=False)
            fixed = {name for name, var in named if is_fixed(var)}
            yield from nested_products(inner, inner.ops, fixed.__contains__, enters_while)


def chain(passes: Sequence[Pass], run: Run) -> Run:
    for each in reversed(passes):
        run = functools.partial(_through, each, run)
    return run


def _through(rewrite: Pass, run: Run, loop: Loop, values: Values) -> Results:
    return rewrite(loop, values, run)


def scan(loop: Loop, values: Values, unroll: int = 1) -> Results:
    """Runs the loop with JAX's own control flow. This defines what a loop means."""
    consts, count = [values[each] for each in loop.consts], len(loop.carries)
    if loop.is_open:
        init = [values[each] for each in loop.carries]
        last = lax.while_loop(lambda it: jnp.any(it[0]), lambda it: loop.step(*consts, *it), init)
        return results_of(loop, last)

    def step(state: tuple[list, list], xs: list) -> tuple[tuple[list, list], list]:
        outputs = loop.step(*consts, *state[0], *xs)
        terms = zip(state[1], outputs[count + len(loop.ys) :], shares, strict=True)
        totals = [total + jnp.asarray(term, total.dtype) * share for total, term, share in terms]
        return (outputs[:count], totals), outputs[count : count + len(loop.ys)]

    shares = list(map(loop.share_of, loop.sums))
    zeros = [jnp.zeros(shape_of(each), wide_dtype(dtype_of(each))) for each in loop.sums]
    init, xs = ([values[each] for each in part] for part in (loop.carries, loop.xs))
    (last, totals), ys = lax.scan(step, (init, zeros), xs, loop.length, loop.reverse, unroll)
    return results_of(loop, [*last, *ys, *totals])


def results_of(loop: Loop, arrays: Iterable[Any]) -> Results:
    """Groups a flat list of arrays, one for each of the loop's outputs, as `Results`."""
    remaining = iter(arrays)
    parts = loop.carries, loop.ys, loop.sums
    return Results(*({each: next(remaining) for each in part} for part in parts))


def arrays_of(loop: Loop, results: Results) -> list[Any]:
    parts = zip((loop.carries, loop.ys, loop.sums), results, strict=True)
    return [arrays[each] for part, arrays in parts for each in part]


def operand_types(loop: Loop) -> list[Any]:
    types = list(map(aval_of, (*loop.consts, *loop.carries)))
    types += [compat.stacked_type(loop.length, each.aval) for each in loop.xs]
    return [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]


def wide_dtype(dtype: np.dtype) -> np.dtype:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype("float32") if is_narrow else dtype


def _unique(variables: Iterable[Var]) -> list[Var]:
    return list(dict.fromkeys(variables))
