"""Layers for Flax NNX and Equinox. Import `pallas_ops.layers.nnx` or `pallas_ops.layers.equinox`."""
