"""Describes where the samples and channels of dropout's input lie in memory."""

import math
from dataclasses import dataclass

from pallas_ops.reference._dropout import Dropout


@dataclass(frozen=True)
class Layout:
    """A row-major array as planes: runs of elements that share a sample and a channel."""

    size: int
    plane: int
    samples: int
    sample_stride: int  # in elements
    channels: int
    channel_stride: int
    itemsize: int

    @classmethod
    def of(cls, dropout: Dropout, shape: tuple[int, ...], itemsize: int) -> "Layout":
        size = math.prod(shape)

        def extent(axis: int | None) -> tuple[int, int]:
            """Returns an axis's size and stride. An axis of size 1 counts as the outermost."""
            if axis is None or shape[axis] == 1:
                return 1, size
            return shape[axis], math.prod(shape[axis + 1 :])

        samples, channels = extent(dropout.batch_axis), extent(dropout.channel_axis)
        return cls(size, min(samples[1], channels[1]), *samples, *channels, itemsize)

    @property
    def vector(self) -> int:
        """The number of elements in a 16-byte access."""
        return 16 // self.itemsize

    @property
    def is_in_draw_order(self) -> bool:
        """Whether each (sample, channel) has one plane, stored in the order of the random draws."""
        by_channel = self.channels == 1 or self.channel_stride == self.plane
        return by_channel and self.size == self.samples * self.channels * self.plane
