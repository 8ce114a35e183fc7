"""Runs a launch on each device's share of the batch."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from pallas_ops._compat import compat

from .launch import Launch

# A label for each axis of an array: which vmap it belongs to, BATCH, or None if it stays whole.
type Labels = list[str | None]
BATCH = "batch"
UNEXPORTED_SPLIT = "JAX refuses to export a kernel's partitioning rule"
HIDDEN_SPLIT = "a kernel cannot be split over the Auto axes of a mixed mesh"


def mesh_of(arrays: Sequence[Any]) -> AbstractMesh:
    meshes = [jax.sharding.get_abstract_mesh(), *(each.sharding.mesh for each in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def has_hidden_split(mesh: AbstractMesh) -> bool:
    """Whether the mesh mixes Auto axes with others, hiding them from `custom_partitioning`."""
    mixed = mesh.explicit_axes or mesh.manual_axes
    return bool(mixed) and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def without_explicit_axes() -> AbstractContextManager[Any]:
    """Returns a context with no explicit mesh axes, for tracing on types that have no sharding."""
    mesh = jax.sharding.get_abstract_mesh()
    is_dropped = mesh.explicit_axes and not mesh.manual_axes
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()) if is_dropped else mesh)


def ignoring_types(function: Callable[..., Array], result: Any) -> Callable[..., Array]:
    """Wraps a function so that XLA shards its work, and its result gets `result`'s sharding."""
    mesh = result.sharding.mesh
    if not mesh.explicit_axes or jax.sharding.get_abstract_mesh().empty:
        return function
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=result.sharding)


def run(
    launch: Launch, operands: Sequence[Array], result_types: Sequence[Any], device_count: int
) -> Sequence[Array]:
    operand_labels = [
        _labels(operand.ndim, launch.operand_vmaps(i), launch.operand_batch[i])
        for i, operand in enumerate(operands)
    ]
    result_labels = [
        _labels(result.ndim, launch.result_vmaps(i), launch.result_batch[i])
        for i, result in enumerate(result_types)
    ]

    def on_shard(split: dict[str, Any], *operands: Array) -> list[Array]:
        first_row = None
        if BATCH in split and launch.positioned:
            rows = operands[0].shape[operand_labels[0].index(BATCH)]
            first_row = lax.axis_index(split[BATCH]).astype("uint32") * rows
        results = launch.run(operands, first_row)
        for i, labels in enumerate(result_labels):
            if summed := jax.tree.leaves([split[label] for label in split if label not in labels]):
                results[i] = lax.psum(results[i], tuple(summed))
        # Kernels may return sums in a wider dtype, so that these are rounded once.
        return [each.astype(like.dtype) for each, like in zip(results, result_types, strict=True)]

    partition = Partition(operand_labels, result_labels, on_shard)
    return partition.run(operands, result_types, device_count)


@dataclass(frozen=True)
class Partition:
    """A computation that can be split among devices along each labelled axis."""

    operand_labels: list[Labels]
    result_labels: list[Labels]
    on_shard: Callable[..., list[Array]]  # takes each label's mesh axes, then a device's operands

    def run(
        self, operands: Sequence[Array], result_types: Sequence[Any], device_count: int
    ) -> Sequence[Array]:
        mesh = mesh_of([jax.typeof(operand) for operand in operands])
        if mesh.explicit_axes or (mesh.manual_axes and mesh.auto_axes):
            return self.by_types(mesh, operands, result_types)
        if device_count > 1 and not mesh.manual_axes:
            return self.by_compiler(operands)
        return self.on_shard({}, *operands)

    def by_types(
        self, mesh: AbstractMesh, operands: Sequence[Array], result_types: Sequence[Any]
    ) -> list[Array]:
        """Runs under `shard_map`, for explicit axes, where each array's type gives its sharding."""
        split = self._split([jax.typeof(operand).sharding.spec for operand in operands])
        operand_specs = _specs(self.operand_labels, split)
        with jax.sharding.use_abstract_mesh(mesh):
            results = jax.shard_map(
                functools.partial(self.on_shard, split),
                in_specs=tuple(operand_specs),
                out_specs=_specs(self.result_labels, split),
                axis_names={*mesh.explicit_axes, *mesh.auto_axes},
                check_vma=False,
            )(*jax.reshard(list(operands), operand_specs))
            return jax.reshard(results, [each.sharding.spec for each in result_types])

    def by_compiler(self, operands: Sequence[Array]) -> list[Array]:
        """Runs under `custom_partitioning`, for Auto axes, which XLA splits as it compiles."""

        def partition(mesh: Any, operand_types: Sequence[Any], result_types: Any) -> tuple:
            split = self._split([getattr(each.sharding, "spec", ()) for each in operand_types])

            def shardings(labels: list[Labels]) -> list[NamedSharding]:
                return [NamedSharding(mesh, spec) for spec in _specs(labels, split)]

            on_shard = functools.partial(self.on_shard, split)
            return (
                mesh,
                on_shard,
                shardings(self.result_labels),
                tuple(shardings(self.operand_labels)),
            )

        def factors(side: str, arrays: list[Labels]) -> str:
            return ", ".join(
                " ".join(label or f"{side}{i}_{axis}" for axis, label in enumerate(labels))
                for i, labels in enumerate(arrays)
            )

        rule = (
            f"{factors('operand', self.operand_labels)} -> {factors('result', self.result_labels)}"
        )

        def whole(*arrays: Array) -> list[Array]:
            return self.on_shard({}, *arrays)

        partitioned = custom_partitioning(whole)
        partitioned.def_partition(partition, sharding_rule=rule)
        with compat.in_cache_key(whole, operands):
            return partitioned(*operands)

    def _split(self, specs: Sequence[Sequence[Any]]) -> dict[str, Any]:
        """Maps each label to the mesh axes of the first operand that is sharded along it."""
        split: dict[str, Any] = {}
        taken: set[str] = set()
        for labels, spec in zip(self.operand_labels, specs, strict=True):
            for label, entry in zip(labels, spec, strict=False):
                axes = set(jax.tree.leaves(entry))
                if label and axes and label not in split and not axes & taken:
                    split[label] = entry
                    taken |= axes
        return split


def _labels(rank: int, vmaps: Sequence[int], batch_axis: int | None) -> Labels:
    own = [BATCH if axis == batch_axis else None for axis in range(rank - len(vmaps))]
    return [*(f"vmap{level}" for level in vmaps), *own]


def _specs(arrays: list[Labels], split: dict[str, Any]) -> list[PartitionSpec]:
    return [PartitionSpec(*(label and split.get(label) for label in labels)) for labels in arrays]
