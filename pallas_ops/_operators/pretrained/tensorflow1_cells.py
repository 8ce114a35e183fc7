"""Recognises the weights of TensorFlow 1's cells, so that the error can name their format."""

from collections.abc import Sequence

from jax import Array

from .directions import KINDS
from .entries import SCOPE, Entries, matching

# Releases before 1.2 said `weights`, and those before 1.0 said `Linear/Matrix` or `W_0`.
_KERNEL = r"(?:kernel|weights|linear[./]matrix|w_0)(?:[./]part_\d+)?(?::0)?"
_CELL_NAME = r"(?:lstm|gru|rnn)\w*|cell(?:_?\d+)?"
_PATTERNS = (
    rf"(?i)(.*(?:{_CELL_NAME})[./]){_KERNEL}",
    rf"(?i){SCOPE}gates[./]{_KERNEL}",
    rf"{SCOPE}(?:opaque_kernel|w_ru)(?::0)?",  # These are of `cudnn_rnn` and `GRUBlockCell`.
)
_FORMAT = (
    "TensorFlow 1's cells (BasicLSTMCell, LSTMCell, GRUCell, BasicRNNCell, cudnn_rnn), which "
    "rnn_params does not read: their gate order and forget_bias differ from Keras's. Convert the "
    "model to ONNX, or run the cell with po.scan or po.fuse"
)


def refuse_named(entries: Entries, prefix: str) -> None:
    kernels = {match[1]: match[0] for pattern in _PATTERNS for match in entries.matches(pattern)}
    for scope in matching(kernels, prefix):
        if not any("recurrent_kernel" in name for name in entries.under(scope)):
            raise ValueError(f"{kernels[scope]!r} looks like the fused kernel of one of {_FORMAT}")


def hint(entries: Entries) -> str:
    """Returns a guess for an error message, since a renamed cell looks like a dense layer."""
    kernels = entries.matches(rf"(?i){SCOPE}{_KERNEL}")
    return f". If {kernels[0][0]!r} is a fused kernel, it is of one of {_FORMAT}" if kernels else ""


def refuse_list(arrays: Sequence[Array]) -> None:
    """Raises if a list has one matrix for each bias, as these cells do. Other formats have two."""
    shapes = [each.shape for each in arrays]
    first_bias = next((i for i, shape in enumerate(shapes) if len(shape) == 1), None)
    if first_bias is None:
        return
    # The bias comes before its kernel where the variables were sorted by name.
    position = first_bias - 1 if first_bias else min(1, len(shapes) - 1)
    kernel = shapes[position]
    is_opaque = len(shapes) == 1
    if not is_opaque and kernel[1:] != shapes[first_bias]:
        return
    is_recurrent_kernel = position == first_bias - 1 > 0 and (
        kernel[1] in [gates * kernel[0] for gates in KINDS]
        or shapes[position - 1][1:] == kernel[1:]
    )
    if not is_recurrent_kernel:
        raise ValueError(
            f"source[{position}], of shape {kernel}, has no recurrent kernel beside it. Unless it "
            f"is of a layer that is not recurrent, it is the fused kernel of one of {_FORMAT}"
        )
