"""Layers, in `pallas_ops.layers.nnx` and `pallas_ops.layers.equinox`."""
