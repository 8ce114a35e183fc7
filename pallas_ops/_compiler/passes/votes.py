"""Lets the rows of a mapped solver go on without waiting for the whole batch.

Under `vmap`, Equinox's `unvmap_any` asks whether any row of the batch needs some work. In general
its answer shows in every row's result, so all rows must meet. But the solver libraries promise that
each row's result is the one that it would have alone: they mask the rows that do not need the work.
There a vote among any rows will do, and a kernel takes one in each warp.

`Axes` checks that no shared result, such as a count of steps, shows which rows voted together.
"""

import functools
import re
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive, Var
from jax.interpreters import batching, mlir

from pallas_ops._compat import compat_trace
from pallas_ops._compiler.loop_ir.global_arrays import carried
from pallas_ops._compiler.loop_ir.loop import Loop, Results, Run
from pallas_ops._compiler.loop_ir.ops import Op, Values, apply, dtype_of, evaluate, like, shape_of
from pallas_ops._compiler.row_ir.axes import Axes
from pallas_ops._compiler.row_ir.rules import obstacles

from .carries import terms_added
from .inner import pruned, with_body

# The files whose votes keep that promise. Those of errors and progress meters do not.
_PROMISING = re.compile(
    r"/(equinox/internal/_loop/|(diffrax|lineax)/_solver/|diffrax/_(integrate|global_interpolation)\.py)"
)
vote_p = Primitive("vote")
vote_p.def_abstract_eval(lambda flags, matters: ShapedArray((), np.bool))
vote_p.def_impl(lambda flags, matters: jnp.any(flags))
mlir.register_lowering(vote_p, mlir.lower_fun(vote_p.impl, multiple_results=False))
batching.primitive_batchers[vote_p] = lambda flags, axes, matters: (
    jnp.any(flags[0], tuple(np.delete(range(flags[0].ndim), axes))),
    0,
)


def vote(flags: Array, matters: bool = True) -> Array:
    """A flag that is true if this row's is, false if no row's is, and otherwise may be either.

    Pass `matters=False` if all results are discarded once it is true, so that any rows may take
    part.
    """
    return vote_p.bind(flags, matters=matters)


def _largest(values: Array) -> Array:
    """The maximum, found by a vote on each bit from the highest down."""
    width, sign = 8 * values.dtype.itemsize, jnp.iinfo(values.dtype).min
    found = jnp.asarray(sign, values.dtype)
    for bit in reversed(range(width)):
        trial = found ^ lax.shift_left(*np.array([1, bit], values.dtype))
        found = lax.select(vote(values >= trial), trial, found)
    return found


_VOTES: dict[str, Callable[[Array], Array]] = {
    "unvmap_any": vote,
    "unvmap_all": lambda flags: ~vote(~flags),
    "unvmap_max": _largest,
}


def as_votes(op: Op) -> Callable[[Array], Array] | None:
    """Returns an `unvmap_*` reduction as a function of votes, if its caller keeps the promise."""
    if op.name not in _VOTES or not shape_of(op.invars[0]):
        return None
    files = [file for file, _ in compat_trace.lines_calling(op.source_info)]
    callers = [each for each in files if not each.endswith("/equinox/_unvmap.py")]
    is_own_trace = callers[:1] != files[:1]  # A custom rule's equations get its caller's stack.
    return _VOTES[op.name] if is_own_trace and _PROMISING.search("".join(callers[:1])) else None


def with_shared_turns(loop: Loop, values: Values, run: Run) -> Results:
    """Keeps exact the results of a lone `while_loop` that all its rows share."""
    is_lone = loop.length == 1 and not (loop.xs or loop.ys or loop.sums)
    if not is_lone or list(loop.open_loops) != list(loop.ops[-1:]) or any(map(obstacles, loop.ops)):
        return run(loop, values)
    op = next(iter(loop.open_loops), None)
    if not (
        op and op.params["loop"].is_open and not shape_of(op.outvars[0]) and Axes(loop).shows_votes
    ):
        return run(loop, values)
    counts = {after for carry, _, after in carried(op) if _counts_turns(op.params["loop"], carry)}
    counters = {carry for carry, after in loop.carries.items() if after in counts}
    restored = loop.but(maxima=loop.maxima | counters)
    return (
        _in_lockstep(op, loop, values, run) if Axes(restored).shows_votes else run(restored, values)
    )


def _counts_turns(loop: Loop, carry: Var) -> bool:
    """Whether each turn adds 1 to the carry, so that the slowest row has the batch's value."""
    amounts = [
        (loop.makers.get(it.var), it.is_negated)
        for it in terms_added(loop, carry, may_be_read=True)
    ]
    if shape_of(carry) or len(amounts) != 1 or not jnp.issubdtype(dtype_of(carry), jnp.integer):
        return False
    ((op, is_negated),) = amounts
    return bool(op and op.name == "constant" and op.params["value"] == 1 and not is_negated)


def _in_lockstep(op: Op, loop: Loop, values: Values, run: Run) -> Results:
    """Gives every row as many turns as the slowest takes, which a first launch finds.

    An adjoint needs this, since all rows share one schedule of checkpoints. Both launches
    run again if the second leaves a row unfinished, so nothing rests on their rounding alike.
    """
    first, count, last, turns, bound = (Var(ShapedArray((), np.int32)) for _ in range(5))
    inner, ops = op.params["loop"], list(op.params["loop"].ops)
    (counted,) = apply(ops, functools.partial(lax.add, np.int32(1)), count)
    inner = inner.but(ops=ops, carries=inner.carries | {count: counted})
    # The carries of the new loops start the inner one's. The first is its predicate.
    starts = {carry: like(carry) for carry, *_ in carried(op)}
    ends = {starts[carry]: after for carry, _, after in carried(op)}
    goes, flags = next(iter(ends)), {loop.carries[each] for each in loop.maxima}

    counting = with_body(op, inner, starts | {count: first}, {count: last})
    survey = pruned(
        Loop(
            [counting],
            {first: last},
            (),
            (),
            1,
            maxima=frozenset({first}),
            is_reproducible=loop.is_reproducible,
        )
    )

    runs, before = like(goes), list[Op]()
    (runs_at_first,) = apply(before, lax.lt, first, turns)
    (runs_on,) = apply(ops, lax.lt, counted, bound)
    inner = inner.but(ops=ops, carries={runs: runs_on} | inner.carries)
    fixed = with_body(op, inner, starts | {runs: runs_at_first, count: first, bound: turns})
    maxima = frozenset({goes, *(start for start, end in ends.items() if end in flags)})
    main = pruned(
        Loop([*before, fixed], ends, (), (), 1, maxima=maxima, is_reproducible=loop.is_reproducible)
    )

    known = dict(values)
    given = evaluate(loop.ops, op.invars, known)

    def attempt(arrays: list[Array]) -> list[Array]:
        state = known | dict(zip(ends, arrays, strict=True)) | {first: jnp.int32(0)}
        state[turns] = run(survey, state).last[first]
        return list(map(run(main, state).last.__getitem__, ends))

    init = [
        jnp.asarray(array, dtype_of(var))
        for var, array in zip(ends, given[-len(ends) :], strict=True)
    ]
    known.update(zip(ends.values(), lax.while_loop(lambda it: it[0], attempt, init), strict=True))
    return Results(
        dict(
            zip(loop.carries, evaluate(loop.ops, list(loop.carries.values()), known), strict=True)
        ),
        {},
        {},
    )
