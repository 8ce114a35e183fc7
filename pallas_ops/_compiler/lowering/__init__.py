"""Lowers a loop's primitive: runs the passes, and chooses between kernels and XLA."""
