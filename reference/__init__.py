"""The operators' definitions in pure JAX. They run on any platform and import no kernel."""

from ._kron import kron
from ._rnn import rnn_relu

__all__ = ["kron", "rnn_relu"]
