"""A persistent, warp-specialised GEMM for Hopper.

A producer warpgroup keeps a ring of operand tiles filled by TMA, and runs ahead into the next
output tile while the consumers finish this one. The consumers either share each output tile, or
take tiles in turn (ping-pong), so that one's epilogue overlaps the other's products.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_ops._runtime import buffers
from pallas_ops._runtime import mosaic as instructions
from pallas_ops._runtime.device import SWIZZLE_BYTES
from pallas_ops._runtime.mosaic import divide
from pallas_ops._runtime.sizes import ceil_div, round_up

from . import ptx
from .plan import DEPTH, STAGED_ROWS, GemmPlan, plan_mosaic
from .product import GELU_CUBIC, GELU_LINEAR, Gemm, GemmOperand

_LAYOUT = plgpu.Layout.WGMMA


def run(product: Gemm) -> Array:
    plan, result = plan_mosaic(product), product.result
    # TMA moves whole (8, 64) tiles of an operand, from aligned rows.
    operands = [each.padded(8, DEPTH).stored for each in (product.a, product.b)]
    if product.bias is not None:
        bias = product.bias if product.bias.itemsize <= 4 else product.bias.astype(jnp.float32)
        columns = result.shape[2]
        operands.append(jnp.pad(bias, [(0, 0), (0, round_up(columns, plan.columns) - columns)]))

    def ring(operand: GemmOperand, *sides: int) -> Any:
        shape = plan.stages, *(sides[::-1] if operand.transposed else sides)
        return plgpu.SMEM(shape, jnp.bfloat16, transforms=instructions.swizzled(DEPTH))

    readers = plan.consumers // plan.turns
    staged = plan.consumers, 2, STAGED_ROWS, SWIZZLE_BYTES // result.dtype.itemsize
    scratch = {
        "a_ring": ring(product.a, plan.block_rows, DEPTH),
        "b_ring": ring(product.b, DEPTH, plan.columns),
        "staged": plgpu.SMEM(staged, result.dtype, transforms=instructions.swizzled()),
        "filled": plgpu.Barrier(num_arrivals=2, num_barriers=plan.turns * plan.stages),
        "freed": plgpu.ClusterBarrier(
            collective_axes=("peer",), num_arrivals=readers, num_barriers=plan.stages
        )
        if plan.cluster > 1
        else plgpu.Barrier(num_arrivals=readers, num_barriers=plan.stages),
    }

    def gemm(*refs: Any, **scratch: Any) -> None:
        a, b, *bias, out = refs
        _Block(product, plan, a, b, bias, out, **scratch).run()

    clustered: dict[str, Any] = {"cluster": (plan.cluster,), "cluster_names": ("peer",)}
    launch = plgpu.kernel(
        gemm,
        out_type=[result],
        scratch_types=scratch,
        grid=(plan.clusters,),
        grid_names=("cluster",),
        num_threads=plan.consumers + 1,
        thread_name="warpgroup",
        compiler_params=instructions.COMPILER_PARAMS,
        **(clustered if plan.cluster > 1 else {}),
    )
    return buffers.aligned(launch, *operands)[0]


@dataclass
class _Block:
    product: Gemm
    plan: GemmPlan
    a: Any
    b: Any
    bias: list[Any]
    out: Any
    a_ring: Any
    b_ring: Any
    staged: Any
    filled: Any  # a set of barriers for each turn, since a waiter must see every phase
    freed: Any

    def run(self) -> None:
        if self.product.pdl:
            instructions.await_previous_kernel()
        self.steps = ceil_div(self.product.a.sides[1], DEPTH)
        self.warpgroup, self.first = lax.axis_index("warpgroup"), lax.axis_index("cluster")
        self.peer = lax.axis_index("peer") if self.plan.cluster > 1 else 0
        self.count = divide(self.plan.tiles - 1 - self.first, self.plan.clusters)[0] + 1
        lax.cond(self.warpgroup == self.plan.consumers, self._produce, self._consume)

    def _produce(self) -> None:
        plan, collective = self.plan, "peer" if self.plan.cluster > 1 else None
        if plan.consumers > 1:
            plgpu.set_max_registers(40, action="decrease")

        @pl.loop(jnp.int32(0), self.count)
        def _(index: Array) -> None:
            group, row, column = self._origin(index)
            rows, columns = pl.ds(row, plan.block_rows), pl.ds(column, plan.columns)

            @pl.loop(jnp.int32(0), jnp.int32(self.steps))
            def _(step: Array) -> None:
                position, depth = index * self.steps + step, pl.ds(step * DEPTH, DEPTH)
                stage = divide(position, plan.stages)[1]
                pl.when(position >= plan.stages)(lambda: plgpu.barrier_wait(self.freed.at[stage]))
                filled = self.filled.at[divide(index, plan.turns)[1] * plan.stages + stage]
                a = _window(self.a, self.product.a, group, rows, depth)
                b = _window(self.b, self.product.b, group, depth, columns)
                plgpu.copy_gmem_to_smem(a, self.a_ring.at[stage], filled)
                plgpu.copy_gmem_to_smem(
                    b, self.b_ring.at[stage], filled, collective_axes=collective
                )

        # The other block signals these barriers, so they must outlive its last signal.
        @pl.loop(jnp.int32(0), jnp.minimum(self.count * self.steps, plan.stages))
        def _(stage: Array) -> None:
            plgpu.barrier_wait(self.freed.at[stage])

    def _consume(self) -> None:
        plan = self.plan
        if plan.consumers > 1:
            plgpu.set_max_registers(232, action="increase")
        turn = self.warpgroup if plan.turns > 1 else jnp.int32(0)
        top = 0 if plan.turns > 1 else self.warpgroup * plan.rows

        @pl.loop(jnp.int32(0), divide(self.count - turn + plan.turns - 1, plan.turns)[0])
        def _(own: Array) -> None:
            index = own * plan.turns + turn
            group, row, column = self._origin(index)
            # The bias is loaded first, so that the products hide its latency.
            bias = [self._load_bias(ref, group, column) for ref in self.bias]

            def accumulate(total: Any) -> Array:
                def multiply(position: Array) -> None:
                    stage = divide(position, plan.stages)[1]
                    plgpu.barrier_wait(self.filled.at[turn * plan.stages + stage])
                    a, b, rows = self.a_ring.at[stage], self.b_ring.at[stage], pl.ds(top, plan.rows)
                    a = a.at[:, rows].T if self.product.a.transposed else a.at[rows]
                    plgpu.wgmma(total, a, b.T if self.product.b.transposed else b)

                start = index * self.steps
                multiply(start)

                @pl.loop(start + 1, start + self.steps)
                def _(position: Array) -> None:
                    multiply(position)
                    plgpu.wgmma_wait(1)
                    self._free(position - 1)

                return total[...]

            total = pl.run_scoped(accumulate, plgpu.ACC((plan.rows, plan.columns), jnp.float32))
            self._free((index + 1) * self.steps - 1)
            self._store(total, bias, group, row + top, column)

        plgpu.wait_smem_to_gmem(0)

    def _free(self, position: Array) -> None:
        plgpu.barrier_arrive(self.freed.at[divide(position, self.plan.stages)[1]])

    def _load_bias(self, ref: Any, group: Array, column: Array) -> list[Array]:
        width, row = self.staged.shape[-1], ref.at[group if ref.shape[0] > 1 else 0]
        return [
            plgpu.load(
                row.at[pl.ds(column + left, width)], layout=_LAYOUT.reduce(0), optimized=False
            )
            for left in range(0, self.plan.columns, width)
        ]

    def _store(
        self, total: Array, bias: list[list[Array]], group: Array, row: Array, column: Array
    ) -> None:
        width = self.staged.shape[-1]
        corners = [
            (top, left)
            for top in range(0, self.plan.rows, STAGED_ROWS)
            for left in range(0, self.plan.columns, width)
        ]
        for i, (top, left) in enumerate(corners):
            piece = total[top : top + STAGED_ROWS, left : left + width]
            for pieces in bias:
                wide = lax.broadcast_in_dim(
                    pieces[left // width].astype(jnp.float32), piece.shape, [1]
                )
                piece += plgpu.layout_cast(wide, _LAYOUT)
            piece = _activate(self.product.epilogue.activation, piece).astype(self.out.dtype)
            staged = self.staged.at[self.warpgroup, i % 2]
            if self.out.shape[2] * self.out.dtype.itemsize % 16:
                ptx.store_unaligned(piece, staged, self.out, group, row + top, column + left)
                continue
            follows_own_slot = i == 0 and len(corners) % 2
            plgpu.wait_smem_to_gmem(0 if follows_own_slot else 1, wait_read_only=True)
            staged[...] = piece
            plgpu.commit_smem()
            window = group, pl.ds(row + top, STAGED_ROWS), pl.ds(column + left, width)
            plgpu.copy_smem_to_gmem(staged, self.out.at[window])

    def _origin(self, index: Array) -> tuple[Array, Array, Array]:
        """Returns the group, row and column where this block's tile `index` starts.

        Tiles go down a band of rows before they go across, so that operands stay in L2.
        """
        plan = self.plan
        tile, per_group = self.first + index * plan.clusters, plan.down * plan.across
        group, tile = divide(tile, per_group)
        band, tile = divide(tile, plan.band * plan.across)
        top = band * plan.band
        height = jnp.minimum(plan.down - top, plan.band)
        row = (top + lax.rem(tile, height)) * plan.cluster + self.peer
        return group, row * plan.block_rows, lax.div(tile, height) * plan.columns


def _window(ref: Any, operand: GemmOperand, group: Array, *sides: pl.Slice) -> Any:
    return ref.at[group if ref.shape[0] > 1 else 0, *(sides[::-1] if operand.transposed else sides)]


def _activate(name: str | None, x: Array) -> Array:
    if name is None:
        return x
    if name == "relu":
        return jnp.maximum(x, 0)
    linear, cubic = (-instructions.LOG2_E * each for each in (GELU_LINEAR, GELU_CUBIC))
    exponent = x * -instructions.LOG2_E if name == "silu" else x * (linear + cubic * x * x)
    return x * instructions.reciprocal(1 + instructions.exp2(exponent))
