"""Primitives that a row program lacks, written in terms of those that it has.

A decomposition is plain JAX code, traced at the real shapes of the equation that it replaces. It
may use primitives that need decomposing in turn, and it leaves batch axes as they are. It keeps
values but not derivatives, so a step is differentiated first.
"""

from .expansions import expansion, why_too_large
from .parts import join, on_parts, part_dtypes, separate

__all__ = ["expansion", "join", "on_parts", "part_dtypes", "separate", "why_too_large"]
