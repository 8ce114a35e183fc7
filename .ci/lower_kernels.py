"""Imports an installed package with its extras, and lowers a layer's kernels for a GPU."""

import functools

import jax

import pallas_ops as po
import pallas_ops.layers.equinox
import pallas_ops.layers.nnx

x, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((9, 8, 32), (32, 32)))
for backend in "mosaic", "triton":
    layer = jax.jit(functools.partial(po.rnn_tanh, has_biases=False, backend=backend))
    text = layer.trace(x, None, [w, w]).lower(lowering_platforms=("cuda",)).as_text()
    assert f"custom_call @{backend}" in text
print(f"JAX {jax.__version__} lowers both kinds of kernel")
