"""Turns what a library holds for one weight into a JAX array."""

import sys
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..reference import _checks as checks


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """It imports nothing: an object can exist only if its library is already imported."""
    library = sys.modules.get(module)
    return any(isinstance(value, getattr(library, name, ())) for name in classes)


def as_weight(label: str, value: Any) -> Array:
    value = unwrapped(label, value)
    if isinstance(value, np.ndarray):
        if value.dtype == np.dtype("V2"):
            raise TypeError(
                f"{label} lost its dtype when saved: if it is bfloat16, .view() it as that"
            )
        value = value.astype(value.dtype.newbyteorder("="))  # a copy, safe from later training
    return checks.as_float_array(label, value)


def unwrapped(label: str, value: Any) -> Any:
    if is_instance(value, "flax.core.meta", "AxisMetadata"):
        return value.value
    if is_instance(value, "flax.nnx", "Variable"):
        return value[...]
    if is_instance(value, "onnx", "TensorProto"):
        return _from_onnx(label, value)
    if is_instance(value, "h5py", "Dataset"):
        if value.external or value.is_virtual:
            raise ValueError(f"{label} is stored in another file, which rnn_params does not open")
        return value[()]
    if hasattr(value, "detach"):
        return _from_torch(label, value)
    return value.numpy() if hasattr(value, "numpy") else value  # a variable of Keras or TensorFlow


def _from_onnx(label: str, tensor: Any) -> np.ndarray:
    from onnx import external_data_helper, numpy_helper

    if external_data_helper.uses_external_data(tensor):
        raise ValueError(
            f"{label} is external data, and rnn_params opens no file: load the model with "
            "onnx.load(path, load_external_data=True)"
        )
    return numpy_helper.to_array(tensor)


def _from_torch(label: str, tensor: Any) -> np.ndarray:
    try:
        tensor = tensor.detach().cpu()
        is_bfloat16 = str(tensor.dtype) == "torch.bfloat16"  # which `numpy()` refuses
        return tensor.float().numpy().astype(jnp.bfloat16) if is_bfloat16 else tensor.numpy()
    except (TypeError, RuntimeError) as error:  # quantized, sparse, or with no data
        raise TypeError(f"{label} must be a dense tensor of floats: {error}") from None
