"""Sees each array of a step as a small grid of (B, H) tiles.

An axis has a role. It is one of the batch's axes, by number; or the features, with one tile for
each H of them; or a short axis, with one tile for each index. An axis along which the array does
not vary has no role.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

FEATURES, SHORT = -1, -2
MOST_TILES = 16  # of one array
_MOST_STACKED, _LEAST_SLICE = 3, 8

type Role = int | None
type Shape = tuple[int, ...]


class MisfitError(Exception):
    """An operation does not keep to tiles. It may under `finer`, if that is given."""

    def __init__(self, problem: str, finer: "Layout | None" = None) -> None:
        super().__init__(problem)
        self.finer = finer


class Tiles(NamedTuple):
    roles: tuple[Role, ...]
    terms: np.ndarray  # of objects, with an axis for each role

    def placed(self, axes: Sequence[int], rank: int) -> "Tiles":
        """With its axes at these places among new ones."""
        roles = dict(zip(axes, self.roles, strict=True))
        terms = self.terms.transpose(np.argsort(axes).tolist())
        terms = np.expand_dims(terms, tuple(axis for axis in range(rank) if axis not in roles))
        return Tiles(tuple(map(roles.get, range(rank))), terms)

    def raised(self, rank: int) -> "Tiles":
        new = (None,) * (rank - len(self.roles))
        return Tiles(new + self.roles, self.terms[*new, ...]) if new else self


def tiles_of(roles: Sequence[Role], terms: np.ndarray) -> Tiles:
    if terms.size > MOST_TILES:
        raise MisfitError(f"needs the features in more than {MOST_TILES} slices")
    pairs = zip(roles, terms.shape, strict=True)
    return Tiles(
        tuple(None if role == SHORT and size == 1 else role for role, size in pairs), terms
    )


def grid(shape: Sequence[int], terms: Sequence[Any]) -> np.ndarray:
    return np.fromiter(terms, object, len(terms)).reshape(shape)


def common_roles(operands: Sequence[Sequence[Role]], rank: int) -> list[Role]:
    found = [{roles[axis] for roles in operands} - {None} for axis in range(rank)]
    roles = [next(iter(each), None) for each in found]
    unique = [role for role in roles if role not in (None, SHORT)]
    if any(len(each) > 1 for each in found) or len(set(unique)) < len(unique):
        raise MisfitError("mixes rows of the batch, or features")
    return roles


class Layout(NamedTuple):
    """A guess at which axes are the batch and how wide a tile is. Any that fits is right."""

    batch: Shape
    hidden: int
    feature_axis: int  # 0 or -1: where to look for the features first
    favours_features: bool  # for an axis that could be either
    leading: int = 0  # the batch's axis that varies slowest among the rows: only it can be sharded

    @property
    def row_order(self) -> list[int]:
        return sorted(range(len(self.batch)), key=lambda role: role != self.leading)

    def counts(self, roles: Sequence[Role], shape: Shape) -> list[int]:
        """The tiles along each axis."""
        units = {FEATURES: self.hidden, SHORT: 1}
        pairs = zip(roles, shape, strict=True)
        return [size // units[role] if role in units else 1 for role, size in pairs]

    def assign(self, shape: Shape, hints: Sequence[Role]) -> list[Role]:
        """Roles for an array from outside the loop."""
        roles = [role if size > 1 else None for role, size in zip(hints, shape, strict=True)]
        end = self.feature_axis % max(len(shape), 1)
        for axis in sorted(range(len(shape)), key=lambda axis: axis != end):
            size, taken = shape[axis], {*hints, *roles}
            if size == 1 or roles[axis] is not None:
                continue
            rows = [i for i, each in enumerate(self.batch) if each == size and i not in taken]
            is_likely = axis == end and (self.favours_features or len(shape) > len(self.batch))
            is_possible = self.hidden > 1 and FEATURES not in taken and size % self.hidden == 0
            if is_possible and (is_likely or not rows):
                roles[axis] = FEATURES
            elif rows:
                roles[axis] = rows[0]
            elif size <= MOST_TILES:
                roles[axis] = SHORT
            else:
                raise self.narrower(size)
        return roles

    def narrower(self, *sizes: int) -> MisfitError:
        hidden = math.gcd(self.hidden, *sizes)
        # A first axis that falls apart is more likely the batch than a few stacked states.
        is_batch = self.feature_axis == 0 and hidden < _LEAST_SLICE and self.hidden > _MOST_STACKED
        finer = self._replace(hidden=hidden) if hidden < self.hidden and not is_batch else None
        widths = " and ".join(str(size) for size in dict.fromkeys(sizes) if size % self.hidden)
        problem = f"does not keep to equal slices of {self.hidden} features"
        return MisfitError(f"{problem}, at {widths}" if widths else problem, finer)

    def across_rows(self, role: int) -> MisfitError:
        is_stack = role == 0 and len(self.batch) > 1 and self.batch[0] <= _MOST_STACKED
        finer = self._replace(batch=self.batch[1:]) if is_stack else None
        return MisfitError("mixes rows of the batch", finer)

    def slice(self, tiles: Tiles, shape: Shape, slices: Sequence[slice]) -> Tiles:
        picks: list[Any] = []
        for role, size, each in zip(tiles.roles, shape, slices, strict=True):
            start, stop, step = each.indices(size)
            if role is None or (start, stop, step) == (0, size, 1):
                picks.append(slice(None))
            elif role == SHORT:
                picks.append(each)
            elif role != FEATURES:
                raise self.across_rows(role)
            elif start % self.hidden or stop % self.hidden or step > 1:
                raise self.narrower(start, stop, int(step > 1))
            else:
                picks.append(slice(start // self.hidden, stop // self.hidden))
        return tiles_of(tiles.roles, tiles.terms[tuple(picks)])

    def concatenate(self, parts: Sequence[Tiles], shapes: Sequence[Shape], axis: int) -> Tiles:
        roles = common_roles([each.roles for each in parts], len(shapes[0]))
        role = roles[axis] = SHORT if roles[axis] is None else roles[axis]
        if role is not None and role >= 0:
            raise self.across_rows(role)
        if role == FEATURES and any(shape[axis] % self.hidden for shape in shapes):
            raise self.narrower(*(shape[axis] for shape in shapes))
        pairs = zip(parts, shapes, strict=True)
        terms = [np.broadcast_to(each.terms, self.counts(roles, shape)) for each, shape in pairs]
        return tiles_of(roles, np.concatenate(terms, axis))

    def reshape(self, tiles: Tiles, old: Shape, new: Shape) -> Tiles:
        roles: list[Role] = [None] * len(new)
        for before, after in _matching_runs(old, new):
            had = [tiles.roles[axis] for axis in before]
            if len(before) == len(after) == 1:
                roles[after[0]] = had[0]
            elif rows := [role for role in had if role is not None and role >= 0]:
                raise self.across_rows(rows[0])
            elif set(had) != {None}:
                if None in had or FEATURES in had[:-1]:
                    raise MisfitError("interleaves slices of the features")
                if had[-1] == FEATURES and new[after[-1]] % self.hidden:
                    raise self.narrower(new[after[-1]])
                for axis in after:
                    roles[axis] = had[-1] if axis == after[-1] else SHORT
        return tiles_of(roles, tiles.terms.reshape(self.counts(roles, new)))


def first_guesses(shape: Shape) -> list[Layout]:
    """From the shape of the largest carry."""
    guesses = []
    for axis, favours_features in itertools.product((-1, 0), (True, False)):
        sizes = list(shape or (1,))
        hidden = sizes.pop(axis)
        guesses.append(Layout(tuple(n for n in sizes if n > 1), hidden, axis, favours_features))
    return guesses


def _matching_runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that hold the same elements in both shapes, leaving out those of size 1."""
    ends = [list(itertools.accumulate(shape, int.__mul__)) for shape in (old, new)]
    cuts = sorted({1, *set(ends[0]) & set(ends[1])})

    def run(side: int, low: int, high: int) -> list[int]:
        sizes = (old, new)[side]
        return [
            axis for axis, end in enumerate(ends[side]) if low < end <= high and sizes[axis] > 1
        ]

    return [(run(0, *each), run(1, *each)) for each in itertools.pairwise(cuts)]
