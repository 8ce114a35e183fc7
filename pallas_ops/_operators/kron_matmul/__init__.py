"""A Kronecker product applied to vectors, without building it."""
