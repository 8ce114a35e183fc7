"""Loops as flat jaxprs at their real shapes, and the passes over them."""
