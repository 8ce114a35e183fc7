"""The Kronecker product."""
