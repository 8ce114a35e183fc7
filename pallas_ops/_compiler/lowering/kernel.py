"""The primitive that launches a row program as a kernel.

It picks its plan only when it is lowered, once one device's share of the rows is known.
"""

import functools
import math
from collections.abc import Container, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, Var
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from pallas_ops._compat import compat
from pallas_ops._compiler.kernel_ir.target import Target
from pallas_ops._compiler.kernel_ir.wishes import Wishes
from pallas_ops._compiler.loop_ir.ops import Op, aval_of
from pallas_ops._compiler.row_ir.build import Rows
from pallas_ops._compiler.row_ir.canonical import canonical
from pallas_ops._compiler.row_ir.evaluate import evaluate
from pallas_ops._compiler.row_ir.ir import Port, Program
from pallas_ops._compiler.schedule.grids.plan import GridPlan
from pallas_ops._compiler.schedule.pieces import launch as pieces
from pallas_ops._compiler.schedule.pieces.plan import PiecesPlan
from pallas_ops._compiler.schedule.teams import launch as teams
from pallas_ops._compiler.schedule.tiles import launch as tiles
from pallas_ops._compiler.schedule.tiles.plan import TilePlan
from pallas_ops._runtime import device as devices
from pallas_ops._runtime import sharding, tuning
from pallas_ops._runtime.device import Device

from . import choice, strategy

kernel_p = Primitive("pallas_ops_rows")
kernel_p.multiple_results = True


def target_for(
    backend: str,
    device: Device,
    tactic: tuning.Tactic = tuning.NO_TACTIC,
    may_decline: bool = False,
) -> Target:
    with tuning.using(tactic):
        return Target(backend, device, Wishes(**tuning.lookup(__package__, "wishes")), may_decline)


def bind(target: Target, sliced: Container[Var], rows: Rows, *arrays: Array) -> Sequence[Array]:
    """Binds the primitive. `sliced` are the xs that are aligned, as equal chunks of an array."""
    xs = enumerate(rows.loop.xs, len(arrays) - len(rows.loop.xs))
    in_place = frozenset(number for number, each in xs if each in sliced)
    return kernel_p.bind(*arrays, rows=rows, target=target, in_place=in_place)


@functools.partial(jax.jit, static_argnums=range(6), inline=True)
def launch(
    target: Target,
    program: Program,
    plan: strategy.Plan,
    length: int,
    reverse: bool,
    in_place: frozenset[int],
    *arrays: Array,
) -> list[Array]:
    """Launches the plan's kernel. It is jitted so that equal launches are lowered only once."""
    if isinstance(plan, TilePlan):  # A tile's steps take far longer than a copy of their xs.
        return tiles.run(target, program, plan, length, reverse, *arrays)
    if isinstance(plan, GridPlan):
        return plan.run(target, length, reverse, *arrays)
    if isinstance(plan, PiecesPlan):
        return pieces.run(target, program, plan, length, reverse, *arrays)
    return teams.run(target, program, plan, length, reverse, in_place, *arrays)


def copied_bytes(op: Op) -> int | None:
    """The bytes that a kernel's launch copies to another layout, or None if `op` is no kernel."""
    if op.primitive is not kernel_p:
        return None
    rows = op.params["rows"]
    plan = strategy.plan_of(rows, op.params["target"])
    if isinstance(plan, TilePlan):
        return tiles.copied_bytes(rows.program, plan, rows.loop.length)
    if isinstance(plan, GridPlan):
        return plan.copied_bytes(rows.loop.length)
    return teams.copied_bytes(rows.program, plan, rows.loop.length)


def _result_types(*_: Any, rows: Rows, **__: Any) -> list[Any]:
    program, time = rows.program, (rows.loop.length,)
    return [
        jax.core.ShapedArray((*times, *port.shape), port.node.dtype)
        for ports, times in ((program.carries, ()), (program.ys, time))
        for port in ports
    ]


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    rows: Rows,
    target: Target,
    in_place: frozenset[int],
) -> Any:
    program, loop = rows.program, rows.loop

    def labels(ports: Sequence[Port], is_stream: bool) -> list[sharding.Labels]:
        # A grid's kernel runs whole on each device.
        own = [
            [None if axis is None or program.points else f"rows{axis}" for axis in each.axes]
            for each in ports
        ]
        return [[None, *each] if is_stream else each for each in own]

    def on_shard(_: Any, *arrays: Array) -> list[Array]:
        sizes = {
            label: size
            for each, array in zip(partition.operand_labels, arrays, strict=True)
            for label, size in zip(each, array.shape, strict=True)
        }
        share = canonical(
            program.with_rows(tuple(sizes.get(f"rows{i}", n) for i, n in enumerate(program.rows)))
        )
        with (
            compat.kernel_tracing(),
            compat.with_dtypes_of(program.dtypes),
            devices.building_for(target.device),
        ):
            plan = strategy.best_plan(share, target, 1, loop.length)
            assert plan
            shards = math.prod(program.rows) // math.prod(share.rows)
            # Tiles were chosen in the hope that the rows are split over every device.
            is_hope_vain = (
                target.may_decline and program.products and shards < compat.device_count(ctx)
            )
            kernels = choice.Candidate([plan], target.device.card)
            if (
                is_hope_vain
                and not mesh.explicit_axes
                and choice.xla_is_faster(loop, kernels, shards)
            ):
                # A function that XLA partitions may capture no array, but its jitted callee may.
                return jax.jit(evaluate, static_argnums=(0, 1, 2))(
                    share, loop.length, loop.reverse, *arrays
                )
            plan = strategy.over_time(share, plan, loop, target)
            return launch(target, share, plan, loop.length, loop.reverse, in_place, *arrays)

    partition = sharding.Partition(
        [*labels(program.consts + program.carries, False), *labels(program.xs, True)],
        [*labels(program.carries, False), *labels(program.ys, True)],
        on_shard,
    )
    mesh = sharding.mesh_of(list(map(aval_of, loop.inputs)))
    split: dict[str | None, Any] = {f"rows{i}": each for i, each in rows.mesh_axes().items()}

    def sharded(types: Sequence[Any], labelled: list[sharding.Labels]) -> list[Any]:
        """Restores the shardings of the kernel's types, which the passes dropped."""
        specs = (PartitionSpec(*(split.get(label) for label in each)) for each in labelled)
        pairs = zip(types, specs, strict=True)
        return [each.update(sharding=NamedSharding(mesh, spec)) for each, spec in pairs]

    if mesh.explicit_axes:
        ctx = ctx.replace(
            avals_in=sharded(ctx.avals_in, partition.operand_labels),
            avals_out=sharded(ctx.avals_out, partition.result_labels),
        )

    def run(*arrays: Array) -> Sequence[Array]:
        return partition.run(arrays, ctx.avals_out, compat.device_count(ctx))

    return mlir.lower_fun(run)(ctx, *operands)


kernel_p.def_abstract_eval(_result_types)
mlir.register_lowering(kernel_p, _lower, cacheable=False)
