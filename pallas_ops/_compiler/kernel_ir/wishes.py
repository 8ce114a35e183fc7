"""What a plan is asked for, beside being the fastest."""

from typing import NamedTuple

MOST_SCALARS = 30_000  # in a step. Beyond it, even a named backend would compile for minutes


class Wishes(NamedTuple):
    """A tactic may set any of them, and 0 leaves one to the costs."""

    quick_scalars: int  # in a step, up to which it compiles soon enough for "auto"
    lanes: int = 0  # for each row of a team
    stripe: int = 0
    pieces: int = 0  # of time, for teams. 1 takes the steps in sequence
    blocks: int = 0  # for each tile
    warps: int = 0  # in each of them
    rows: int = 0  # in a tile
    spread: bool | None = None  # whether its blocks meet in global memory

    @property
    def is_for_tiles(self) -> bool:
        return any((self.blocks, self.warps, self.rows, self.spread))
