"""Steps that people really put in `lax.scan`, each written the way its community writes it.

CASES[name](small) -> (run, args). `run(scan, *args)` returns a pytree of arrays (a few leaves are
integers, such as tokens or paths). `args` holds only floats. `small` gives sizes for a CPU.

Cases in DISCRETE take a hard decision (spike, argmax, sample) on the path between carries, and
those in CHAOTIC amplify rounding, so compare them loosely, or over their first steps, at full size.
"""

from . import (  # noqa: F401
    cells,
    differential,
    inference,
    linear,
    neuroscience,
    physics,
    reinforcement,
    signals,
    structured,
)
from .libraries import LIBRARIES
from .registry import CASES

__all__ = ["CASES", "CHAOTIC", "DISCRETE", "LIBRARIES"]

DISCRETE = {"dreamer_rssm", "snn_recurrent_alif", "viterbi", "greedy_decode", "sampled_decode"}
CHAOTIC = {"layernorm_lstm", "hodgkin_huxley"}
