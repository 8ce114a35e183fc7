"""One row of a row program, unrolled into the scalars that each of its lanes computes."""
