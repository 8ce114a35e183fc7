"""What a dropout kernel is given."""

from dataclasses import dataclass

from jax import Array

from pallas_ops.reference._dropout import Dropout

from .layout import Layout


@dataclass(frozen=True)
class Job:
    """One device's share of a call. Both arrays have a leading group axis."""

    dropout: Dropout
    x: Array
    words: Array  # the key's
    first_sample: Array | None  # this share's place in the whole batch; None if it is the whole
    whole_size: int  # of one group on all devices together, which bounds the number of any draw
    in_place: bool

    @property
    def layout(self) -> Layout:
        return Layout.of(self.dropout, self.x.shape[1:], self.x.dtype.itemsize)

    @property
    def groups(self) -> int:
        return max(self.x.shape[0], self.words.shape[0])
