"""The pass that bounds memory, by running a long loop a chunk of time at a time."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.backends import REFERENCE_SCOPE
from .loop import Loop, Results, Run, arrays_of, results_of, wide_dtype
from .ops import Values, bytes_of, dtype_of, shape_of

_ALWAYS_SPARE = 160 * 2**20
_MOST_SPARE = 2 * 2**30


def streamed_bytes(loop: Loop) -> int:
    return loop.length * sum(map(bytes_of, [*loop.xs, *loop.ys]))


def spare_bytes(streamed: int) -> int:
    return _ALWAYS_SPARE + min(4 * streamed, _MOST_SPARE)


def chunk_length(length: int, held: int, streamed: int) -> int:
    """For a loop that would hold `held` bytes beside xs and ys of `streamed` bytes."""
    spare = spare_bytes(streamed)
    if held <= spare:
        return length
    return equal_chunks(length, max(length * spare // held, 1))


def equal_chunks(length: int, most: int) -> int:
    """They need one kernel, and no copy to join them. But they may not be much shorter."""
    return next((n for n in range(most, most // 2, -1) if length % n == 0), most)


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
    advance: Callable[[int, list[Array], list[Array]], list[Array]],
    init: list[Array],
    xs: list[Array],
) -> list[Array]:
    """`advance(steps, carries, xs)` returns the carries and then the ys, as this does."""
    if steps >= length:
        return advance(length, init, xs)
    count, rest = divmod(length, steps)

    def chunk(state: list[Array], xs: list[Array], size: int = steps) -> tuple[list, list]:
        arrays = advance(size, state, xs)
        return arrays[: len(init)], arrays[len(init) :]

    def part(array: Array, is_rest: bool) -> Array:
        border = rest if reverse else length - rest
        return array[:border] if is_rest == reverse else array[border:]

    whole = [part(each, False).reshape(count, steps, *each.shape[1:]) for each in xs]
    with jax.named_scope(REFERENCE_SCOPE):
        state, ys = lax.scan(chunk, init, whole, count, reverse)
    ys = [each.reshape(count * steps, *each.shape[2:]) for each in ys]
    if rest:
        state, more = chunk(state, [part(each, True) for each in xs], rest)
        ys = jax.tree.map(lambda *parts: jnp.concatenate(parts[:: -1 if reverse else 1]), ys, more)
    return [*state, *ys]
