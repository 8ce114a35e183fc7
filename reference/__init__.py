"""The operators' definitions in pure JAX. They run on any platform and import no kernel."""

from ._dropout import feature_dropout, feature_dropout_
from ._gemm import bmm_bf16, mm_bf16
from ._kron import kron
from ._kron_matmul import kron_matmul
from ._rnn import rnn_relu

__all__ = ["bmm_bf16", "mm_bf16", "feature_dropout", "feature_dropout_", "kron", "kron_matmul", "rnn_relu"]
