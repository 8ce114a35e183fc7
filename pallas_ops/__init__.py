"""Fast GPU operators for JAX, each a kernel with a pure-JAX definition in `reference`."""

from . import reference
from ._core.autotuning import autotune
from ._core.failures import UnsupportedError
from ._dropout.api import feature_dropout, feature_dropout_
from ._fuse.api import fuse
from ._fuse.compare import compare
from ._fuse.explain import explain
from ._gemm.api import bmm_bf16, mm_bf16
from ._kron.api import kron
from ._kron_matmul.api import kron_matmul
from ._loops.api import scan
from ._rnn.api import gru, lstm, rnn_relu, rnn_tanh
from ._rnn.leaky import leaky_rnn
from ._rnn.params import rnn_params

__all__ = [
    "UnsupportedError",
    "autotune",
    "bmm_bf16",
    "compare",
    "explain",
    "feature_dropout",
    "feature_dropout_",
    "fuse",
    "gru",
    "kron",
    "kron_matmul",
    "leaky_rnn",
    "lstm",
    "mm_bf16",
    "reference",
    "rnn_params",
    "rnn_relu",
    "rnn_tanh",
    "scan",
]
