"""Turns what a library holds for one weight into a JAX array."""

import sys
from collections.abc import Sized
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_ops.reference import _checks as checks


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Checks a type without importing its library, which must be loaded if an instance exists."""
    library = sys.modules.get(module)
    return any(isinstance(value, getattr(library, name, ())) for name in classes)


def rank_of(value: Any) -> int | None:
    """Returns the rank, or None for what is not an array of numbers, such as a hyperparameter."""
    if is_instance(value, "flax.core.meta", "AxisMetadata"):
        return rank_of(value.value)
    if is_instance(value, "onnx", "TensorProto"):
        return len(value.dims)
    if isinstance(value, list | tuple):
        return _rank_of_list(value)
    shape, kind = getattr(value, "shape", None), getattr(getattr(value, "dtype", None), "kind", "f")
    is_array = isinstance(shape, Sized) and not isinstance(value, np.generic) and kind not in "OSU"
    return len(value.shape) if is_array else None


def _rank_of_list(values: list | tuple) -> int | None:
    """Returns the rank of nested lists, or None for integers, which are sizes or indices."""
    if any(isinstance(each, float | np.floating) for each in values):
        return 1
    return next((rank + 1 for rank in map(rank_of, values) if rank is not None), None)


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
        return _from_hdf5(label, value)
    if hasattr(value, "detach"):
        return _from_torch(label, value)
    return value.numpy() if hasattr(value, "numpy") else value  # a variable of Keras or TensorFlow


def _from_hdf5(label: str, dataset: Any) -> np.ndarray:
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{label} is stored in another file, which rnn_params does not open")
    array = dataset[...]
    # HDF5 has no bfloat16, so Keras stores opaque bytes and names their dtype in an attribute.
    is_bfloat16 = dataset.dtype == "V2" and dataset.attrs.get("dtype") in ("bfloat16", b"bfloat16")
    return array.view(jnp.bfloat16) if is_bfloat16 else array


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
