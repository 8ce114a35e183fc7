"""Fast GPU operators for JAX, each a kernel with a pure-JAX definition in `reference`."""

from . import reference
from ._compiler.frontend.fuse.api import fuse
from ._compiler.frontend.fuse.compare import compare
from ._compiler.frontend.fuse.explain import explain
from ._compiler.frontend.scan.api import scan
from ._operators.dropout.api import feature_dropout, feature_dropout_
from ._operators.gemm.api import bmm_bf16, mm_bf16
from ._operators.kron.api import kron
from ._operators.kron_matmul.api import kron_matmul
from ._operators.rnn.api import gru, lstm, rnn_relu, rnn_tanh
from ._operators.rnn.leaky import leaky_rnn
from ._operators.rnn.params import rnn_params
from ._runtime.autotuning import autotune
from ._runtime.failures import UnsupportedError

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
