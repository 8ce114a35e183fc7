"""`rnn_params`, which converts other libraries' weights to the flat list that the layers take."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array

from pallas_ops._operators.pretrained import (
    equinox_cells,
    flax_params,
    haiku_params,
    keras_weights,
    onnx_weights,
    tensorflow1_cells,
    torch_names,
)
from pallas_ops._operators.pretrained.arrays import as_weight, is_instance
from pallas_ops._operators.pretrained.directions import Direction, flat_params
from pallas_ops._operators.pretrained.entries import Entries, matching
from pallas_ops.reference import _checks as checks

# Each reader has `find` and `read` for a mapping. Some have `read_list`.
_READERS: dict[str, Any] = {
    "torch": torch_names,
    "keras": keras_weights,
    "flax": flax_params,
    "haiku": haiku_params,
    "onnx": onnx_weights,
}
_TYPICAL_NAMES = {
    "torch": "'weight_ih_l0' or 'weight_ih'",
    "keras": "'recurrent_kernel'",
    "flax": "'hi.kernel'",
    "haiku": "'lstm/linear' or 'w_h'",
    "onnx": "'W' and 'R'",
}


def rnn_params(
    source: Any, *, prefix: str = "", framework: str | None = None, reset_after: bool = True
) -> list[Array]:
    """The `params` of `rnn_relu`, `rnn_tanh`, `gru` or `lstm`. It opens no file itself.

        params = po.rnn_params(np.load("model.npz"), prefix="encoder.rnn.")

    Args:
        source: A mapping, nested or not, with the names of PyTorch, Keras, Flax or Haiku, or ONNX's
            `W`, `R` and `B`; a Keras layer or model; an `onnx.ModelProto`; a Flax NNX or Equinox
            cell; or a list of arrays, as from Keras's `get_weights()`.
        prefix: How the name of the layer, or of ONNX's node, begins. It chooses among several.
        framework: "torch", "keras", "flax", "haiku" or "onnx". None goes by the names and types,
            which a list does not have.
        reset_after: What `gru` will be given. A GRU of the other kind is refused.
    """
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {prefix!r}")
    if framework not in (None, *_READERS):
        raise ValueError(f"framework must be None or one of {list(_READERS)}, got {framework!r}")
    reset_after = checks.as_flag("reset_after", reset_after)
    if isinstance(source, Mapping):
        directions = _read_mapping(Entries(source), prefix, framework)
    elif isinstance(source, list | tuple):
        directions = _read_list(source, prefix, framework)
    else:
        directions = _read_object(source, prefix, framework)
    return flat_params(directions, reset_after)


def _read_mapping(entries: Entries, prefix: str, framework: str | None) -> list[Direction]:
    modules = sorted(haiku_params.unnamed(entries))
    if (
        framework == "haiku"
        and len(modules) == 1
        and len(entries.under(modules[0])) == len(entries)
    ):
        prefix = prefix or modules[0]  # a lone module is taken for a cell, whatever its name
    found = {name: reader.find(entries, prefix) for name, reader in _READERS.items()}
    present = [name for name, scopes in found.items() if scopes]
    considered = [name for name in present if framework in (None, name)]
    chosen = [name for name in considered if matching(found[name], prefix, _READERS[name].ROOTS)]
    if not chosen:
        tensorflow1_cells.refuse_named(entries, prefix)
    if not considered:
        typical = _TYPICAL_NAMES[framework] if framework else "; ".join(_TYPICAL_NAMES.values())
        advice = (
            f". It has the names of {present[0]!r}" if present else tensorflow1_cells.hint(entries)
        )
        if modules and framework in (None, "haiku"):
            advice = f". If one of {modules} is Haiku's LSTM or VanillaRNN, pass that as prefix"
        raise ValueError(f"source must have arrays with names such as {typical}, got none{advice}")
    # A state dict may hold any other names, and those of PyTorch's layers are unmistakable.
    if len(chosen) > 1 and "torch" not in chosen:
        raise ValueError(f"source has the names of {chosen}: choose with prefix or framework")
    return _READERS[(chosen or considered)[0]].read(entries, prefix)


def _read_list(source: Sequence[Any], prefix: str, framework: str | None) -> list[Direction]:
    options = [name for name, reader in _READERS.items() if hasattr(reader, "read_list")]
    if framework is None or framework not in options:
        raise ValueError(
            f"framework must be one of {options} for a list, which does not show its gate order, "
            f"got {framework!r}"
        )
    _refuse_prefix(prefix, "a list")
    if not source:
        raise ValueError("source is empty. A Keras layer has no weights until it is built")
    arrays = [as_weight(f"source[{i}]", each) for i, each in enumerate(source)]
    tensorflow1_cells.refuse_list(arrays)
    return _READERS[framework].read_list(arrays)


def _read_object(source: Any, prefix: str, framework: str | None) -> list[Direction]:
    def check_framework(own: str | None) -> None:
        if framework not in (None, own):
            raise ValueError(
                f"framework must be {own!r} for a {type(source).__name__}, got {framework!r}"
            )

    if is_instance(source, "keras", "Layer"):
        from pallas_ops._operators.pretrained import keras_layers

        check_framework("keras")
        return keras_layers.read(source, prefix)
    if is_instance(source, "onnx", "ModelProto"):
        from pallas_ops._operators.pretrained import onnx_models

        check_framework("onnx")
        return onnx_models.read(source, prefix)
    if is_instance(source, "flax.nnx", "RNNCellBase", "RNN", "Bidirectional"):
        from pallas_ops._operators.pretrained import nnx_modules

        check_framework("flax")
        _refuse_prefix(prefix, "a cell")
        return nnx_modules.read(source)
    if is_instance(source, "equinox.nn", "LSTMCell", "GRUCell"):
        check_framework(None)
        _refuse_prefix(prefix, "a cell")
        return equinox_cells.read(source)
    raise TypeError(
        "source must be a mapping, such as module.state_dict(), np.load(path) or the parameters of "
        "linen or Haiku; a Keras layer; an onnx.ModelProto; a Flax NNX or Equinox cell; or a list "
        f"of arrays, got {type(source).__name__}"
    )


def _refuse_prefix(prefix: str, kind: str) -> None:
    if prefix:
        raise ValueError(f"prefix must be empty for {kind}, got {prefix!r}")
