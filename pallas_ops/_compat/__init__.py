"""Every private import from JAX, and every difference among its versions."""
