"""What a tactic may ask of a plan, besides speed."""

from typing import NamedTuple

MOST_SCALARS = 30_000  # in a step. Beyond it, even a named backend would compile for minutes


class Wishes(NamedTuple):
    """A tactic may set any of these fields. A 0 leaves the choice to the cost model."""

    quick_scalars: int  # the most scalars in a step that compiles soon enough for "auto"
    lanes: int = 0  # for each row of a team
    stripe: int = 0
    strip: int = 0  # the most elements of a row in any one value of a strip
    pieces: int = 0  # of time, for teams. 1 takes the steps in sequence
    blocks: int = 0  # for each tile
    warps: int = 0  # in each block
    rows: int = 0  # in a tile
    spread: bool | None = None  # whether a tile's blocks exchange through global memory
    points: int = 0  # of a grid, for each team. Any number asks for a grid's plan.
    steps: int = 0  # in each launch of ghost zones

    def most_quick(self, operations: int) -> int:
        """The limit on scalars for a step this long. XLA too takes longer as a step grows."""
        return self.quick_scalars + 2 * operations

    @property
    def is_for_tiles(self) -> bool:
        return any((self.blocks, self.warps, self.rows, self.spread))
