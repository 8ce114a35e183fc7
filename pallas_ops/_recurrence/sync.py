"""All of the recurrence's hand-written synchronisation.

Blocks meet only inside a cluster, which the GPU schedules whole, so no launch can wait on a block
that is not running.

Each product's operands have two slots in every block, used on alternate steps, and each slot has a
barrier. A warpgroup writes its tiles to its own block's slot, then copies them to the other blocks.
Two slots are enough: a block sends step n + 2 only after it has received step n + 1 from everyone,
and everyone sends that only after reading, and so receiving, all of step n.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from .._core.device import WARPGROUP
from .._core.mosaic import Operand, per_thread, run_ptx

_BARRIER_BYTES = 8
_CLUSTER_BARRIER = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"


def sync_block(warpgroups: int) -> None:
    """Waits for the whole block, and orders its ordinary accesses to shared memory.

    `plgpu.Barrier` would serve too, but it takes a round trip through shared memory.
    """
    run_ptx([f"bar.sync 0, {WARPGROUP * warpgroups};"])


def barriers_type(count: int) -> Any:
    return plgpu.SMEM((count * _BARRIER_BYTES // 4,), jnp.int32)


def open_cluster(barriers: Any, warpgroups: int) -> None:
    """Every thread calls it, before anything is sent."""
    lines = [".reg .pred first; .reg .b32 thread;", "mov.u32 thread, %tid.x;"]
    lines.append("setp.eq.u32 first, thread, 0;")
    for offset in range(0, 4 * barriers.shape[0], _BARRIER_BYTES):
        lines.append(f"@first mbarrier.init.shared::cta.b64 [$0+{offset}], {warpgroups};")
    lines += ["fence.mbarrier_init.release.cluster;", _CLUSTER_BARRIER]
    run_ptx(lines, (barriers, plgpu.RefType()))


def close_cluster() -> None:
    """Every thread calls it: a block's memory must outlive the copies that read it."""
    run_ptx([_CLUSTER_BARRIER])


class Sender:
    """Gives each block of the cluster a thread of this warpgroup that sends to it."""

    def __init__(self, barriers: Any, blocks: int) -> None:
        self.barriers, self.blocks = barriers, blocks
        # Copies from one warp go out one after another, so each warp takes every fourth block.
        self.peer_times_32 = per_thread({96: 1, 31: WARPGROUP})

    def send(self, buffer: Operand, offsets: Sequence[Array], size: int, index: Array) -> None:
        """Copies `size` bytes at each offset of this block's buffer to the others' buffers."""
        plgpu.commit_smem()
        expected = size * len(offsets) * (self.blocks - 1)
        lines = [
            ".reg .pred own, other; .reg .b32 peer, rank, barrier, remote, from, to;",
            "shr.u32 peer, $3, 5; mov.u32 rank, %cluster_ctarank; setp.eq.u32 own, peer, rank;",
            f"setp.lt.and.u32 other, peer, {self.blocks}, !own;",
            f"mad.lo.u32 barrier, $2, {_BARRIER_BYTES}, $1;",
            "@other mapa.shared::cluster.u32 remote, barrier, peer;",
        ]
        for i in range(len(offsets)):
            lines += [
                f"add.u32 from, $0, ${4 + i};",
                "@other mapa.shared::cluster.u32 to, from, peer;",
                "@other cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
                f"[to], [from], {size}, [remote];",
            ]
        lines.append(f"@own mbarrier.arrive.expect_tx.shared::cta.b64 _, [barrier], {expected};")
        barriers = self.barriers, plgpu.RefType()
        run_ptx(lines, buffer, barriers, index, self.peer_times_32, *offsets)


def receive(barriers: Any, index: Array, phase: Array) -> None:
    """Waits until every warpgroup of the cluster has filled the slot, for the `phase`-th time."""
    lines = [
        ".reg .pred done; .reg .b32 barrier, parity;",
        f"mad.lo.u32 barrier, $1, {_BARRIER_BYTES}, $0; and.b32 parity, $2, 1;",
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [barrier], parity;",
        "@!done bra retry;",
    ]
    run_ptx(lines, (barriers, plgpu.RefType()), index, phase)
