"""Launches the trips of `kron_matmul` and of its gradients.

`x` is held as a grid, (groups, one axis for each factor..., columns). A kernel sees it as
(before, its own axes, after), and takes every (before, after) pair as a column. So it contracts
an axis where it lies, and nothing is transposed in memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import triton.language as tl
from jax import Array

from pallas_ops._runtime import triton_calls, tuning
from pallas_ops._runtime.sizes import ceil_div, needs_64_bits, next_power_of_2
from pallas_ops._runtime.transforms import Pullback
from pallas_ops.reference._kron_matmul import growth

from . import plan, triton_kernels


@dataclass(frozen=True)
class FactorMultiplier:
    true_float32: bool

    def forward(self, x: Array, *factors: Array) -> list[Array]:
        grid = self._apply(factors, range(len(factors)), _as_grid(x, factors, side=2))
        return [grid.reshape(len(grid), -1, *x.shape[2:])]

    def backward(self, pullback: Pullback) -> list[Array]:
        """Pulls the cotangent back one factor at a time, recomputing each factor's input."""
        operands, cotangents = pullback.operands, pullback.cotangents
        x, *factors = operands
        grid, cotangent = _as_grid(x, factors, side=2), _as_grid(cotangents[0], factors, side=1)
        order = sorted(range(len(factors)), key=lambda axis: growth(*factors[axis].shape[1:]))
        transposed, gradients = [factor.mT for factor in factors], {}
        while order:
            axis = order.pop()
            gradients[axis] = self._factor_gradient(
                axis, cotangent, self._apply(factors, order, grid)
            )
            # Keeps XLA from recomputing every intermediate at once, and holding them all.
            cotangent, grid, gradients = jax.lax.optimization_barrier((cotangent, grid, gradients))
            cotangent = self._apply(transposed, [axis], cotangent)
        groups = max(len(each) for each in (*operands, *cotangents))
        results = [
            cotangent.reshape(-1, *x.shape[1:]),
            *(gradients[i] for i in range(len(factors))),
        ]
        return [jnp.broadcast_to(each, (groups, *each.shape[1:])) for each in results]

    def _apply(self, factors: Sequence[Array], axes: Sequence[int], grid: Array) -> Array:
        limits = plan.settings(grid.dtype.itemsize, self.true_float32)
        for trip in plan.trips([factor.shape[1:] for factor in factors], axes, limits):
            run = self._fused if trip.on_chip else self._tiled
            grid = run([factors[axis] for axis in trip.axes], trip.axes[0], grid)
        return grid

    def _fused(self, factors: list[Array], axis: int, grid: Array) -> Array:
        limits = plan.settings(grid.dtype.itemsize, self.true_float32)
        rows = plan.tile_rows([factor.shape[1:] for factor in factors])
        result, common = self._describe(factors, axis, grid)
        padded = tuple(map(_padded, factors))
        common["GROUP_STRIDES"] = _group_strides([grid, *padded])
        block = max(limits["tile"] // rows, limits["least_columns"])
        block = min(
            block,
            max(next_power_of_2(common["COLUMNS"]), 1 if len(factors) > 1 else plan.LEAST_SIDE),
        )
        return triton_calls.triton_call(
            grid,
            padded,
            kernel=triton_kernels.kron_matmul_fused,
            out_type=result,
            grid=result.shape[0] * ceil_div(common["COLUMNS"], block),
            num_warps=min(max(rows * block // limits["warp_tile"], 2), 16),
            SIDES=tuple(side for factor in factors for side in factor.shape[1:]),
            PADDED=tuple(plan.padded(side) for factor in factors for side in factor.shape[1:]),
            BLOCK=block,
            **common,
        )

    def _tiled(self, factors: list[Array], axis: int, grid: Array) -> Array:
        (factor,), settings = factors, self._settings("tiled", grid)
        result, common = self._describe(factors, axis, grid)
        _, rows, depth = factor.shape
        blocks = _blocks(settings, rows, depth, common["COLUMNS"])
        return triton_calls.triton_call(
            grid,
            factor,
            kernel=triton_kernels.kron_matmul_tiled,
            out_type=result,
            grid=result.shape[0]
            * ceil_div(rows, blocks[0])
            * ceil_div(common["COLUMNS"], blocks[2]),
            num_warps=settings["warps"],
            num_stages=settings["stages"],
            ROWS=rows,
            DEPTH=depth,
            BLOCKS=blocks,
            **common,
        )

    def _factor_gradient(self, axis: int, cotangent: Array, grid: Array) -> Array:
        settings = self._settings("gradient", grid)
        groups = max(len(cotangent), len(grid))
        rows, depth = cotangent.shape[1 + axis], grid.shape[1 + axis]
        common = self._columns(grid, range(axis, axis + 1), [cotangent, grid])
        blocks = _blocks(settings, rows, depth, common["COLUMNS"])
        tiles = groups * ceil_div(rows, blocks[0]) * ceil_div(depth, blocks[1])
        # Each run of columns costs a copy of the gradient, so take only enough to fill the GPU.
        turns = max(
            ceil_div(common["COLUMNS"], blocks[2] * ceil_div(settings["programs"], tiles)), 4
        )
        runs = ceil_div(common["COLUMNS"], blocks[2] * turns)
        partial_sums = triton_calls.triton_call(
            cotangent,
            grid,
            kernel=triton_kernels.kron_matmul_gradient,
            out_type=jax.ShapeDtypeStruct((groups, runs, rows, depth), jnp.float32),
            grid=tiles * runs,
            num_warps=settings["warps"],
            num_stages=settings["stages"],
            ROWS=rows,
            DEPTH=depth,
            BLOCKS=blocks,
            TURNS=turns,
            **common,
        )
        return partial_sums.sum(1)

    def _describe(self, factors: list[Array], axis: int, grid: Array) -> tuple[Any, dict[str, Any]]:
        """Returns the type of a trip's result, and the settings that its kernels share."""
        axes = range(axis, axis + len(factors))
        groups = max(len(each) for each in (grid, *factors))
        rows = [factor.shape[1] for factor in factors]
        shape = groups, *grid.shape[1 : 1 + axes.start], *rows, *grid.shape[1 + axes.stop :]
        common = self._columns(grid, axes, [grid, *factors], math.prod(shape))
        return jax.ShapeDtypeStruct(shape, grid.dtype), common

    def _columns(
        self, grid: Array, axes: range, operands: list[Array], result_size: int = 0
    ) -> dict[str, Any]:
        after = math.prod(grid.shape[1 + axes.stop :])
        large = needs_64_bits(max(result_size, *(each.size for each in operands)))
        return {
            "COLUMNS": math.prod(grid.shape[1 : 1 + axes.start]) * after,
            "AFTER": after,
            "GROUP_STRIDES": _group_strides(operands),
            "PRECISION": "ieee" if self.true_float32 else "tf32",
            "INDEX": tl.int64 if large else tl.int32,
        }

    def _settings(self, section: str, grid: Array) -> dict[str, Any]:
        return tuning.lookup(
            __package__, section, itemsize=grid.dtype.itemsize, true_float32=self.true_float32
        )


def _blocks(settings: dict[str, Any], *sides: int) -> tuple[int, ...]:
    return tuple(map(min, map(plan.padded, sides), settings["blocks"]))


def _group_strides(arrays: Sequence[Array]) -> tuple[int, ...]:
    return tuple(each.size // len(each) * (len(each) > 1) for each in arrays)


def _padded(factor: Array) -> Array:
    """Pads a factor with zeros, so that every program's load of it is aligned and unmasked."""
    return jnp.pad(factor, [(0, 0), *((0, plan.padded(side) - side) for side in factor.shape[1:])])


def _as_grid(array: Array, factors: Sequence[Array], side: int) -> Array:
    return array.reshape(len(array), *(factor.shape[side] for factor in factors), -1)
