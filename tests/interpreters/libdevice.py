"""NVIDIA's math library, in NumPy."""

import numpy as np
from scipy import special


def _bits(x):
    return x.view(f"u{x.itemsize}")


_FUNCTIONS = {
    "add_rn": np.add,
    "clz": lambda x: [8 * x.itemsize - int(each).bit_length() for each in _bits(x)],
    "erf": special.erf,
    "erfc": special.erfc,
    "lgamma": special.gammaln,
    "popc": lambda x: np.bitwise_count(_bits(x)),
    "round": lambda x: np.where(abs(x - np.trunc(x)) == 0.5, x + np.sign(x) / 2, np.rint(x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def function(name):
    return _FUNCTIONS.get(name) or getattr(np, name)
