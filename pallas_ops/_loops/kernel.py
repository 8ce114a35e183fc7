"""A row program's launch. It picks its plan last, when one device's share of the rows is known."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from .._core import compat, sharding, tuning
from .._core import device as devices
from .._core.backends import lazy_run
from .._core.device import Device
from .._core.sizes import needs_64_bits
from .._rows.axes import Axes
from .._rows.build import Rows, build
from .._rows.costs import Plan, plans
from .._rows.ir import Port, Program, check
from .._rows.lanes import Team
from .._rows.scalarise import fits_shared_memory
from .loop import Loop, ObstacleError
from .ops import aval_of, type_name

_MOST_SCALARS = 30_000  # in a step. Beyond it, even a named backend would compile for minutes
_run_triton = lazy_run("pallas_ops._triton", "launch")

kernel_p = Primitive("pallas_ops_rows")
kernel_p.multiple_results = True


@functools.lru_cache(maxsize=64)
def rows_of(loop: Loop, device: Device) -> Rows:
    """Raises an ObstacleError if no plan fits."""
    axes = Axes(loop)
    rows, state = build(loop, axes), ", ".join(map(type_name, loop.carries))
    check(rows.program)
    ports = (*rows.program.inputs, *rows.program.ys)
    if any(map(needs_64_bits, (math.prod(axes.rows), *(math.prod(each.shape) for each in ports)))):
        raise ObstacleError(f"a step with carries of {state} has an array of 2^31 elements")
    if not best_plan(rows.program, device, 1, None):
        mixing = [
            op.describe(f"mixes the {size} elements along an axis")
            for carry in loop.carries
            for size, ops in axes.couplings(carry)
            for op in ops[:1]
        ]
        size = sum(each.node.size for each in rows.program.carries)
        problem = f"a row of {state}, with {size} elements of state, is too large for one block"
        raise ObstacleError(problem, *dict.fromkeys(mixing))
    return rows


@functools.lru_cache(maxsize=64)
def best_plan(program: Program, device: Device, shards: int, team: Team | None) -> Plan | None:
    """The fastest that compiles soon enough, or the nearest to a tactic's team."""
    found, most = plans(program, math.prod(program.rows) // shards, device), most_scalars()
    found = [plan for plan in found if plan.scalars <= _MOST_SCALARS]
    found.sort(
        key=lambda plan: _distance(plan.team, team) if team else (max(plan.scalars, most), 0)
    )
    return next(filter(functools.partial(_fits, program), found), None)


def _fits(program: Program, plan: Plan) -> bool:
    return plan.lanes == 1 or fits_shared_memory(program, plan.team, plan.reloaded)


def plan_of(rows: Rows, device: Device) -> Plan:
    """For one device's share, as far as the types of its values tell."""
    plan = best_plan(rows.program, device, explicit_shards(rows), wanted_team())
    assert plan  # `rows_of` found one
    return plan


def _distance(team: Team, wanted: Team) -> tuple[float, float]:
    stripes = abs(team.stripe - wanted.stripe) if wanted.stripe else 0
    return abs(math.log(team.lanes / wanted.lanes)), stripes


def wanted_team() -> Team | None:
    settings = tuning.lookup(__package__, "rows")
    return Team(settings["lanes"], settings["stripe"]) if settings["lanes"] else None


def most_scalars() -> int:
    return tuning.lookup(__package__, "rows")["most_scalars"]


def explicit_shards(rows: Rows) -> int:
    names = jax.tree.leaves(list(rows.mesh_axes().values()))
    return math.prod(_mesh_of(rows).shape[each] for each in names)


def _mesh_of(rows: Rows) -> Any:
    return sharding.mesh_of(list(map(aval_of, rows.loop.inputs)))


def bind(rows: Rows, *arrays: Array) -> Sequence[Array]:
    return kernel_p.bind(*arrays, rows=rows)


def _result_types(*_: Any, rows: Rows) -> list[Any]:
    program, time = rows.program, (rows.loop.length,)
    return [
        jax.core.ShapedArray((*times, *port.shape), port.node.dtype)
        for ports, times in ((program.carries, ()), (program.ys, time))
        for port in ports
    ]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, rows: Rows) -> Any:
    program, loop, device = rows.program, rows.loop, devices.target()
    team = wanted_team()

    def labels(ports: Sequence[Port], is_stream: bool) -> list[sharding.Labels]:
        own = [[None if axis is None else f"rows{axis}" for axis in each.axes] for each in ports]
        return [[None, *each] if is_stream else each for each in own]

    def on_shard(_: Any, *arrays: Array) -> list[Array]:
        sizes = {
            label: size
            for each, array in zip(partition.operand_labels, arrays, strict=True)
            for label, size in zip(each, array.shape, strict=True)
        }
        share = program.with_rows(tuple(sizes[f"rows{i}"] for i in range(len(program.rows))))
        with compat.kernel_tracing():
            plan = best_plan(share, device, 1, team)
            return _run_triton(share, plan, loop.length, loop.reverse, *arrays)

    partition = sharding.Partition(
        [*labels(program.consts + program.carries, False), *labels(program.xs, True)],
        [*labels(program.carries, False), *labels(program.ys, True)],
        on_shard,
    )
    mesh = _mesh_of(rows)
    split: dict[str | None, Any] = {f"rows{i}": each for i, each in rows.mesh_axes().items()}

    def sharded(types: Sequence[Any], labelled: list[sharding.Labels]) -> list[Any]:
        """The passes work on types with no sharding, so the kernel's get theirs back."""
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
