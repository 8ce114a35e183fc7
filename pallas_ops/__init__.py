"""Fast GPU operators for JAX, each a kernel with a pure-JAX definition in `reference`."""

from . import reference
from ._core.backends import UnsupportedError
from ._dropout.api import feature_dropout, feature_dropout_
from ._kron.api import kron
from ._kron_matmul.api import kron_matmul
from ._rnn.api import rnn_relu

__all__ = [
    "UnsupportedError",
    "feature_dropout",
    "feature_dropout_",
    "kron",
    "kron_matmul",
    "reference",
    "rnn_relu",
]
