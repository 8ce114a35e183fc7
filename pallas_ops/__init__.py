"""Fast GPU operators for JAX, each a kernel with a pure-JAX definition in `reference`."""

from . import reference
from ._core.backends import UnsupportedError
from ._kron.api import kron
from ._rnn.api import rnn_relu

__all__ = ["UnsupportedError", "kron", "reference", "rnn_relu"]
