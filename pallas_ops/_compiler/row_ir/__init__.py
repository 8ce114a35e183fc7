"""The row program: a step with its parallel axes taken out."""
