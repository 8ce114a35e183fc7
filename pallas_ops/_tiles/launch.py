"""Launches a row program on one device's arrays, in tiles."""

import jax.numpy as jnp
from jax import Array

from .._rows.ir import Port, Program
from .._threads import arrays
from .._threads.code import Kernel
from .._threads.target import Target
from .plan import Plan
from .rows import Tiling, stored_arrays
from .streams import Extras
from .weights import packed
from .writer import Writer


def run(
    target: Target, program: Program, plan: Plan, length: int, reverse: bool, *operands: Array
) -> list[Array]:
    tiling, arrangement = Tiling.of(program), plan.arrangement
    given = {port.node: (port, array) for port, array in zip(program.inputs, operands, strict=True)}
    weights = []
    for each in plan.step.weights:
        port, array = given[each.const]
        weights.append(packed(each, port, tuple(tiling.groups), array))
    extras = Extras(weights, plan.step.tables.arrays(), [])
    if program.active in given:
        extras.spans.append(_spans(tiling, arrangement.rows, *given[program.active]))
    # Only their packed form is read, and XLA need not compute any other.
    unread = given.keys() - program.read_by_element
    inputs = [None if node in unread else array for node, (_, array) in given.items()]

    stored = stored_arrays(program, length)
    writer = Writer(plan, stored, length, reverse, [each is not None for each in inputs], extras)
    writer.run()
    clusters, size = tiling.tiles(arrangement.rows), plan.memory.size
    kernel = Kernel(writer.code, clusters, arrangement.blocks, arrangement.threads, size)
    return arrays.launch(
        target.emit, kernel, stored, inputs, [each for part in extras for each in part]
    )


def _spans(tiling: Tiling, height: int, port: Port, flags: Array) -> Array:
    """For each tile, the first step at which any of its rows is active, and the end of the last."""
    sizes, length = tiling.groups | tiling.batch, len(flags)
    flags = flags.reshape(length, *(size for size, axis in port.factors if axis is not None))
    places = [1 + list(sizes).index(axis) for axis in port.axes if axis is not None]
    flags = flags.transpose(0, *(1 + i for i in sorted(range(len(places)), key=places.__getitem__)))
    flags = jnp.expand_dims(flags, [i + 1 for i in range(len(sizes)) if i + 1 not in places])
    flags = jnp.broadcast_to(flags, (length, *sizes.values())).reshape(length, -1, tiling.rows)
    flags = jnp.pad(flags, [(0, 0), (0, 0), (0, -tiling.rows % height)]).reshape(length, -1, height)
    times = jnp.arange(length, dtype=jnp.int32)[:, None, None]
    ends = jnp.where(flags, times + 1, 0).max((0, 2))
    return jnp.stack([jnp.minimum(jnp.where(flags, times, length).min((0, 2)), ends), ends], 1)
