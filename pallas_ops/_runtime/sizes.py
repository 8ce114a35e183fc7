"""Arithmetic on tile and array sizes."""


def ceil_div(size: int, tile: int) -> int:
    return -(-size // tile)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def needs_64_bits(size: int) -> bool:
    """Whether indices up to `size`, plus the overhang of a last tile, can overflow int32."""
    return size > 2**31 - 2**20
