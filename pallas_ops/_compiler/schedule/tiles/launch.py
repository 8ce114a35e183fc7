"""Launches a row program on one device's arrays, in tiles."""

import math

import jax.numpy as jnp
from jax import Array

from pallas_ops._compiler.kernel_ir import arrays
from pallas_ops._compiler.kernel_ir.code import Kernel
from pallas_ops._compiler.kernel_ir.ptx import GIVEN_UP
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.row_ir.evaluate import redone
from pallas_ops._compiler.row_ir.ir import Port, Program

from .memory import COUNTER_BYTES
from .plan import TilePlan
from .rows import Tiling, stored_arrays
from .streams import Extras
from .weights import FRAGMENT_BYTES, packed
from .writer import Writer


def run(
    target: Target, program: Program, plan: TilePlan, length: int, reverse: bool, *operands: Array
) -> list[Array]:
    tiling, arrangement = Tiling.of(program), plan.arrangement
    given = {port.node: (port, array) for port, array in zip(program.inputs, operands, strict=True)}
    weights = []
    for each in plan.step.weights:
        port, array = given[each.const]
        weights.append(packed(each, port, tuple(tiling.models), array))
    extras = Extras(weights, plan.step.tables.arrays(), [], [])
    if program.active in given:
        extras.active_ranges.append(
            _active_ranges(tiling, arrangement.rows, *given[program.active])
        )
    clusters, mailbox = tiling.tiles(arrangement.rows), plan.memory.mailbox
    if arrangement.is_spread:
        extras.mailboxes.append(jnp.zeros((clusters, mailbox.size // 4), jnp.int32))
    # Weights that only products read are passed packed, so XLA need not compute their plain form.
    unread = given.keys() - program.read_by_element
    inputs = [None if node in unread else array for node, (_, array) in given.items()]

    stored = stored_arrays(program, length)
    writer = Writer(plan, stored, length, reverse, [each is not None for each in inputs], extras)
    writer.run()
    kernel = Kernel(
        writer.code,
        clusters,
        arrangement.blocks,
        arrangement.threads,
        plan.memory.size,
        arrangement.is_spread,
        updated=len(extras.mailboxes) + len(program.global_arrays),
    )
    flat = [each for part in extras for each in part]
    results = arrays.launch(target.emit, kernel, stored, inputs, flat)
    if not arrangement.is_spread:
        return results
    high_words = results.pop()[:, 1 :: COUNTER_BYTES // 4][:, : len(mailbox.exchanges)]
    has_failed = (high_words >= GIVEN_UP >> 32).any()
    return redone(program, length, reverse, has_failed, operands, results)


def copied_bytes(program: Program, plan: TilePlan, length: int) -> int:
    """The bytes of the packed weights, the mailboxes, and the padded or transposed streams."""
    tiling, arrangement = Tiling.of(program), plan.arrangement
    fragments = sum(each.fragments * each.rows.shape[1] for each in plan.step.weights)
    mail = tiling.tiles(arrangement.rows) * plan.memory.mailbox.size * arrangement.is_spread
    streams = sum(each.size for each in stored_arrays(program, length) if each.is_copy)
    return math.prod(tiling.models.values()) * fragments * FRAGMENT_BYTES + mail + streams


def _active_ranges(tiling: Tiling, height: int, port: Port, flags: Array) -> Array:
    """For each tile, the half-open range of steps outside which none of its rows is active."""
    sizes, length = tiling.models | tiling.batch, len(flags)
    flags = flags.reshape(length, *(size for size, axis in port.factors if axis is not None))
    places = [1 + list(sizes).index(axis) for axis in port.axes if axis is not None]
    flags = flags.transpose(0, *(1 + i for i in sorted(range(len(places)), key=places.__getitem__)))
    flags = jnp.expand_dims(flags, [i + 1 for i in range(len(sizes)) if i + 1 not in places])
    flags = jnp.broadcast_to(flags, (length, *sizes.values())).reshape(length, -1, tiling.rows)
    flags = jnp.pad(flags, [(0, 0), (0, 0), (0, -tiling.rows % height)]).reshape(length, -1, height)
    times = jnp.arange(length, dtype=jnp.int32)[:, None, None]
    ends = jnp.where(flags, times + 1, 0).max((0, 2))
    return jnp.stack([jnp.minimum(jnp.where(flags, times, length).min((0, 2)), ends), ends], 1)
