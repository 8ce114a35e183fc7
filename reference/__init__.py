"""The operators' definitions in pure JAX. They run on any platform and import no kernel."""

from ._dropout import feature_dropout, feature_dropout_
from ._gemm import bmm_bf16, mm_bf16
from ._kron import kron
from ._kron_matmul import kron_matmul
from ._leaky import leaky_rnn
from ._rnn import gru, lstm, rnn_relu, rnn_tanh
from ._scan import scan

__all__ = [
    "bmm_bf16",
    "feature_dropout",
    "feature_dropout_",
    "gru",
    "kron",
    "kron_matmul",
    "leaky_rnn",
    "lstm",
    "mm_bf16",
    "rnn_relu",
    "rnn_tanh",
    "scan",
]
