"""The memory layout of a kernel's arrays, and the order in which a launch passes them."""

import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_ops._compiler.row_ir.ir import Port, Program
from pallas_ops._compiler.row_ir.maps import INT32

from . import ptx
from .checks import check
from .code import Code, Emitter, Kernel

TIME = -1  # stands for a stream's time axis in `Storage.order`


@dataclass(frozen=True)
class Storage:
    port: Port
    length: int
    order: Sequence[int]  # the port's factors, outermost first, with TIME if it is a stream
    padding: int = 0  # elements after each run of local axes that ends the order
    is_updated: bool = False  # for a carry, whether its input's array takes its result

    @property
    def shape(self) -> list[int]:
        """The shape in the stored order, without the padding."""
        return [self.length if factor == TIME else self.port.shape[factor] for factor in self.order]

    @property
    def leading(self) -> int:
        """How many axes come before the last run of local ones."""
        moving = (
            i + 1 for i, it in enumerate(self.order) if it == TIME or self.port.axes[it] is not None
        )
        return max(moving, default=0)

    @property
    def row_alignment(self) -> int:
        """A number of elements that divides the offset of every row's start."""
        return math.prod(self.shape[self.leading :]) + self.padding

    @property
    def is_stream(self) -> bool:
        return TIME in self.order

    @property
    def itemsize(self) -> int:
        return self.port.node.dtype.itemsize

    def stride(self, factor: int) -> int:
        """A factor's stride, in elements."""
        after = self.order.index(factor) + 1
        if after > self.leading:
            return math.prod(self.shape[after:])
        return math.prod(self.shape[after : self.leading]) * self.row_alignment

    @property
    def strides(self) -> list[int]:
        return [self.stride(factor) for factor in range(len(self.port.factors))]

    @property
    def axes(self) -> list[int]:
        """The axes of the port's own array, in the stored order."""
        return [factor + self.is_stream for factor in self.order]

    @property
    def size(self) -> int:
        """The array's size in bytes, with the padding."""
        return math.prod(self.shape[: self.leading]) * self.row_alignment * self.itemsize

    @property
    def is_copy(self) -> bool:
        """Whether this layout differs from that of the port's own array, and so needs a copy."""
        axes = [axis for axis, size in zip(self.axes, self.shape, strict=True) if size > 1]
        return bool(self.padding) or axes != sorted(axes)

    def arranged(self, array: Array) -> Array:
        array = array.transpose(self.axes)
        if not self.padding:
            return array
        runs = array.reshape(*self.shape[: self.leading], -1)
        return jnp.pad(runs, [*[(0, 0)] * self.leading, (0, self.padding)])

    def restored(self, array: Array) -> Array:
        """Undoes `arranged`, for a result."""
        return array.transpose(np.argsort(self.axes))

    def row_address(self, code: Code, pointer: int, indices: Mapping[int, int]) -> int:
        """The address of the row that has these indices along the parallel axes."""
        for axis, stride in zip(self.port.axes, self.strides, strict=True):
            if axis is not None:
                pointer = ptx.advanced(code, pointer, indices[axis], stride * self.itemsize)
        return pointer

    def at_time(self, code: Code, address: int, time: int) -> int:
        stride = self.stride(TIME) * self.itemsize if self.is_stream else 0
        return ptx.advanced(code, address, time, stride)

    def is_written_by(self, code: Code, exists: int, indices: Mapping[int, int]) -> int:
        """Whether this row stores the array. Of rows that share a value, only the first does."""
        for axis in indices.keys() - set(self.port.axes):
            exists = code.both(exists, code.op("eq", indices[axis], by=0))
        return exists


def storages(
    program: Program, length: int, stream_order: Callable[[Port], Sequence[int]]
) -> list[Storage]:
    """The layouts of the program's inputs, followed by those of its results."""

    def plain(ports: Sequence[Port]) -> list[Storage]:
        return [Storage(port, length, range(len(port.factors))) for port in ports]

    def streams(ports: Sequence[Port]) -> list[Storage]:
        return [Storage(port, length, stream_order(port)) for port in ports]

    carries = [
        replace(each, is_updated=number in program.updated)
        for number, each in enumerate(plain(program.carries), len(program.consts))
    ]
    return [*plain(program.consts), *carries, *streams(program.xs), *carries, *streams(program.ys)]


def unravelled(code: Code, number: int, sizes: Mapping[int, int]) -> dict[int, int]:
    """Splits a flat index into one for each of these parallel axes. The last varies fastest."""
    indices = {}
    for position, (axis, size) in reversed(list(enumerate(sizes.items()))):
        indices[axis] = code.op("rem", number, by=size) if position else number
        number = code.op("div", number, by=size)
    return indices


class Tables:
    """Constant tables of integers, which a kernel reads from one concatenated array."""

    def __init__(self, tables: Iterable[tuple[int, ...]]) -> None:
        distinct = list(dict.fromkeys(tables))
        self._starts = dict(
            zip(distinct, itertools.accumulate(map(len, distinct), initial=0), strict=False)
        )

    def entry(self, code: Code, pointer: int, table: tuple[int, ...], index: int) -> int:
        return ptx.load_value(
            code, ptx.advanced(code, pointer, index, 4), 4 * self._starts[table], INT32
        )

    def __len__(self) -> int:
        return len(self._starts)

    def arrays(self) -> list[Array]:
        """A list that holds the concatenated tables, or is empty if there are none.

        A jitted function makes the array, since a computation that XLA partitions may capture none.
        """
        return (
            [jax.jit(lambda: np.concatenate(list(self._starts), dtype=np.int32))()] if self else []
        )


def pointer_numbers(
    program: Program,
    extras: Sequence[Hashable],
    unread: Container[int] = (),
    updates_ys: bool = False,
) -> dict[Hashable, int]:
    """Which of a kernel's pointers each port has, by its number, and each of the `extras`."""
    count, ahead = len(program.inputs), len(program.inputs) - len(program.consts)
    results = range(count, count + len(program.results))
    updated = results[len(program.carries) :] if updates_ys else program.updated
    read = [i for i in range(count) if i not in updated and i not in unread]
    made = [i for i in results if i not in updated and i - ahead not in program.updated]
    numbers = {each: i for i, each in enumerate([*read, *extras, *updated, *made])}
    return numbers | {i + ahead: numbers[i] for i in program.updated}


def launch(
    emit: Emitter,
    kernel: Kernel,
    stored: Sequence[Storage],
    arrays: Sequence[Array | None],
    extras: Sequence[Array],
    ys: Sequence[Array] = (),
) -> list[Array]:
    """Verifies and launches a kernel. Returns its results, and then any extras that it updates.

    Its operands are the inputs that are not None, the `extras`, and then the carries and the `ys`
    that it updates in place.
    """
    inputs, results = stored[: len(arrays)], stored[len(arrays) :]
    operands: dict[bool, list[Array]] = {False: [], True: []}
    for array, each in zip(arrays, inputs, strict=True):
        if array is not None:
            operands[each.is_updated].append(each.arranged(array))
    fresh = len(results) - len(ys)
    operands[True] += map(Storage.arranged, results[fresh:], ys)
    is_made = [i < fresh and not each.is_updated for i, each in enumerate(results)]
    types = [
        jax.ShapeDtypeStruct(each.shape, each.port.node.dtype)
        for each in itertools.compress(results, is_made)
    ]
    check(kernel)
    found = emit(kernel, [*operands[False], *extras, *operands[True]], types)
    made, updated = iter(found[: len(types)]), iter(found[len(types) :])
    ordered = [
        each.restored(next(made if is_new else updated))
        for each, is_new in zip(results, is_made, strict=True)
    ]
    return [*ordered, *updated]
