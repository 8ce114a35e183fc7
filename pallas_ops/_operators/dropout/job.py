"""The arguments of a dropout kernel."""

from dataclasses import dataclass

from jax import Array

from pallas_ops.reference._dropout import Dropout

from .layout import Layout


@dataclass(frozen=True)
class Job:
    """One device's share of a call. `x` and `words` have a leading group axis, for `vmap`."""

    dropout: Dropout
    x: Array
    words: Array  # the PRNG key's data
    first_sample: Array | None  # where this share starts in the batch; None if it is the whole
    whole_size: int  # the elements of one group on all devices, which bounds any draw's index
    in_place: bool

    @property
    def layout(self) -> Layout:
        return Layout.of(self.dropout, self.x.shape[1:], self.x.dtype.itemsize)

    @property
    def groups(self) -> int:
        return max(self.x.shape[0], self.words.shape[0])
