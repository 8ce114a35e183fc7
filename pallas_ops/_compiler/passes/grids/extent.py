"""Code motion for a loop over a grid: decides which of its operations the points run.

They run the recurrence, and whatever else is as large as the state, which would cost more to store.
Reductions and other small outputs are computed afterwards, from the fields that they read.
"""

from collections.abc import Set

from jax.extend.core import Var

from pallas_ops._compiler.loop_ir.global_arrays import READS
from pallas_ops._compiler.loop_ir.loop import Kind, Loop
from pallas_ops._compiler.loop_ir.ops import Op, aval_of, needed, shape_of
from pallas_ops._compiler.passes.cut import compared_selections
from pallas_ops._compiler.passes.partition import cut_down
from pallas_ops._compiler.row_ir.elementwise import is_aligned
from pallas_ops._compiler.row_ir.rules import RULES, obstacles

from .lattice import Lattice

_SMALL_CONSTANT = 256  # elements


def inside_of(loop: Loop, lattice: Lattice, is_lean: bool) -> Loop:
    """The loop that the points run. With `is_lean`, it keeps only moves beside its recurrence."""
    core = set(loop.core)
    least = min((aval_of(it).size for it in loop.state if lattice.primary(it)), default=0) // 2

    def stays(op: Op) -> bool:
        if op.name == "inner_loop" or obstacles(op):
            return False
        (var, *_), kind = op.outvars, loop.kind_of(op)
        if op.name == "broadcast_in_dim" or is_sample(loop, op, lattice):
            return True
        if kind == Kind.FIXED:
            is_made = (is_aligned(op) or op.name == "iota") and lattice.is_pairs(var)
            return is_made or (op.name == "constant" and aval_of(var).size <= _SMALL_CONSTANT)
        if kind == Kind.STEPPED and op.name in ("concatenate", "reshape"):
            return True
        if is_lean:
            return aval_of(var).size >= least and kind == Kind.STEPPED and _only_places(op)
        return aval_of(var).size >= least and not op.name.startswith(("reduce", "scatter"))

    allowed, repeated = core | set(filter(stays, loop.ops)), _held_in_part(loop, lattice)
    for op in [each for each in loop.ops if each.name in ("eq", "ne")]:
        repeated |= _between(loop, op, repeated)
    inner = cut_down(loop, allowed, repeated)
    # A sample is written at each step, and added up afterwards.
    samples = [var for var in inner.sums if sampler_of(inner, var, lattice)]
    sums = [var for var in inner.sums if var not in samples]
    return inner.but(ys=[*inner.ys, *samples], sums=sums)


def _between(loop: Loop, comparison: Op, repeated: Set[Var]) -> set[Var]:
    """The values that lead from one side of a test for equality to the other, if that is repeated.

    The derivative of a maximum tests `x == max(x)`. An `x` that is computed again after the loop
    may round differently, so its maximum must be taken again too.
    """
    found = set[Var]()
    for var in repeated & set(comparison.invars):
        while (
            (op := loop.makers[var]).name in RULES
            and RULES[op.name].is_move
            and op.invars[0] in repeated
        ):
            var = op.invars[0]
        found.add(var)
    for op in needed(loop.ops, comparison.invars) if found else ():
        found.update(() if found.isdisjoint(op.invars) else op.outvars)
    return found


def _only_places(op: Op) -> bool:
    is_move = RULES[op.name].is_move and op.name not in ("rev", "slice")
    return is_move or op.name in ("gather", "select_n")


def is_sample(loop: Loop, op: Op, lattice: Lattice) -> bool:
    """Whether `op` reads a field at places that never change, as receivers do."""
    if op.name not in ("slice", *READS) or loop.kinds[op.invars[0]] != Kind.LOOPED:
        return False
    primary, (field, *indices) = lattice.primary(op.invars[0]), op.invars
    if not primary or lattice.is_pairs(field) or not all(map(loop.is_fixed, indices)):
        return False
    sizes = shape_of(field), shape_of(op.outvars[0])
    return op.name != "slice" or any(sizes[0][axis] != sizes[1][axis] for axis in primary.along)


def sampler_of(loop: Loop, var: Var, lattice: Lattice) -> Op | None:
    op = loop.makers.get(var)
    return op if op and is_sample(loop, op, lattice) else None


def _held_in_part(loop: Loop, lattice: Lattice) -> set[Var]:
    """The values that cannot be outputs: pairs, padded arrays, and what follows from samples."""
    found, samples = set[Var](), set[Var]()
    for op in (each for each in loop.ops if loop.kind_of(each) == Kind.LOOPED):
        if is_sample(loop, op, lattice):
            samples.update(op.outvars)
            continue
        for var in op.outvars:
            is_field = lattice.primary(var) and not lattice.is_pairs(var)
            is_long = any(map(lattice.is_long, lattice.local_shape(var)))
            if not is_field and op.name != "inner_loop":
                if not samples.isdisjoint(op.invars):
                    samples.add(var)
                if is_long or var in samples:
                    found.add(var)
    return found


def must_round_alike(loop: Loop, lattice: Lattice) -> bool:
    """Whether the step compares a maximum with values that several points each compute."""
    for op in loop.ops:
        if op.name == "inner_loop" and must_round_alike(op.params["loop"], lattice):
            return True
        if any(compared_selections(op, loop.makers)) and lattice.is_pairs(op.outvars[0]):
            return True
    return False
