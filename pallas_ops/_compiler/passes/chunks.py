"""The pass that bounds memory by strip mining: it runs a long loop one chunk of time at a time."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_ops._compiler.loop_ir.loop import Loop, Results, Run, arrays_of, results_of, wide_dtype
from pallas_ops._compiler.loop_ir.ops import Values, dtype_of, shape_of
from pallas_ops._runtime.backends import REFERENCE_SCOPE
from pallas_ops._runtime.sizes import ceil_div

_LONGEST = 2**30  # steps, since a kernel counts them in 32 bits
_MOST_TRIED = 2**16  # counts of chunks

type Advance = Callable[[int, list[Array], list[Array]], list[Array]]


def chunk_length(length: int, held: int, spare: int) -> int:
    """The steps of a chunk, for a loop that would hold `held` bytes and may hold `spare`."""
    most = min(length if held <= spare else max(length * spare // held, 1), _LONGEST)
    return equal_chunks(length, most)


def equal_chunks(length: int, most: int) -> int:
    """The largest divisor of `length` above `most / 2`, or else a length with a small remainder.

    Equal chunks share one kernel.
    """
    fewest = ceil_div(length, max(most, 1))
    counts = range(fewest, min(2 * fewest, fewest + _MOST_TRIED))
    return length // next((count for count in counts if length % count == 0), fewest)


def in_chunks(steps: int, loop: Loop, values: Values, inner: Run) -> Results:
    last, ys = len(loop.carries), len(loop.carries) + len(loop.ys)

    def advance(length: int, state: list[Array], xs: list[Array]) -> list[Array]:
        given = values | dict(zip([*loop.carries, *loop.xs], [*state[:last], *xs], strict=True))
        arrays = arrays_of(loop, inner(replace(loop, length=length), given))
        return [*arrays[:last], *map(jnp.add, state[last:], arrays[ys:]), *arrays[last:ys]]

    if steps >= loop.length:
        return inner(loop, values)
    zeros = [jnp.zeros(shape_of(each), wide_dtype(dtype_of(each))) for each in loop.sums]
    init, xs = ([values[each] for each in part] for part in (loop.carries, loop.xs))
    arrays = run(steps, loop.length, loop.reverse, advance, [*init, *zeros], xs)
    sums = last + len(zeros)
    return results_of(loop, [*arrays[:last], *arrays[sums:], *arrays[last:sums]])


def run(
    steps: int,
    length: int,
    reverse: bool,
    advance: Advance,
    init: list[Array],
    xs: list[Array],
) -> list[Array]:
    """Runs `length` steps in chunks of `steps`, and returns the carries and then the ys.

    `advance(steps, carries, xs)` runs one chunk, and returns the same.
    """
    if steps >= length:
        return advance(length, init, xs)
    # XLA would extend the layout that a kernel wants for a chunk to the whole stream, and so copy
    # it. A stream that has one flat vector for each step has no other layout to be given.
    shapes: list[tuple[int, ...]] = []

    def on_flat(size: int, state: list[Array], flat: list[Array]) -> list[Array]:
        given = [it.reshape(size, *x.shape[1:]) for it, x in zip(flat, xs, strict=True)]
        made = advance(size, state, given)
        shapes[:] = (each.shape[1:] for each in made[len(init) :])
        return [*made[: len(init)], *map(_flattened, made[len(init) :])]

    arrays = _run(steps, length, reverse, on_flat, init, list(map(_flattened, xs)))
    ys = zip(arrays[len(init) :], shapes, strict=True)
    return [*arrays[: len(init)], *(y.reshape(length, *shape) for y, shape in ys)]


def _flattened(stream: Array) -> Array:
    is_sharded = any(jax.typeof(stream).sharding.spec)
    return stream if is_sharded or stream.ndim < 3 else lax.collapse(stream, 1)


def _run(
    steps: int, length: int, reverse: bool, advance: Advance, init: list[Array], xs: list[Array]
) -> list[Array]:
    count, rest = divmod(length, steps)

    def chunk(state: list[Array], xs: list[Array]) -> tuple[list, list]:
        arrays = advance(steps, state, xs)
        return arrays[: len(init)], arrays[len(init) :]

    if not rest:
        whole = [each.reshape(count, steps, *each.shape[1:]) for each in xs]
        with jax.named_scope(REFERENCE_SCOPE):
            state, ys = lax.scan(chunk, init, whole, count, reverse)
        return [*state, *(each.reshape(length, *each.shape[2:]) for each in ys)]

    # Slicing off the remainder, and joining its ys to the others, would copy every stream.
    def in_place(size: int, arrays: list[Array], start: Any) -> tuple[list[Array], None]:
        given = [lax.dynamic_slice_in_dim(each, start, size) for each in xs]
        made = advance(size, arrays[: len(init)], given)
        state, parts = made[: len(init)], made[len(init) :]
        ys = arrays[len(init) :] or [
            jnp.zeros_like(it, shape=(length, *it.shape[1:])) for it in parts
        ]
        pairs = zip(ys, parts, strict=True)
        return [*state, *(lax.dynamic_update_slice_in_dim(*it, start, 0) for it in pairs)], None

    arrays, _ = in_place(rest, init, length - rest if reverse else 0)
    starts = jnp.arange(count) * steps + (0 if reverse else rest)
    with jax.named_scope(REFERENCE_SCOPE):
        return lax.scan(functools.partial(in_place, steps), arrays, starts, reverse=reverse)[0]
