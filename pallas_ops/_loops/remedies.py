"""What a user can do about an operation that keeps a loop out of a kernel."""

_OFF_THE_PATH = "Only what the next carry depends on must fuse, so do it on the outputs if you can"
_AFTERWARDS = "Return its operands as outputs, and call it after the loop"
_REPORT = (
    "Only a scan or fori_loop with no other obstacle, and outside jax.checkpoint, can report from "
    "a kernel. Turn off the print or progress bar, or report after the loop"
)
_FACTORISATION = "Split it into smaller problems, or use an iterative method"
_KEYS = "Use JAX's default keys, from jax.random.key"

# By how the primitive's name starts.
_REMEDIES = {
    ("fft",): "Write a short transform as a product by a fixed matrix",
    ("svd",): "Solve by QR instead: in optimistix or lineax, pass lineax.QR() as the linear solver",
    ("cholesky", "lu", "triangular_solve", "geq", "householder", "ormqr", "qr"): _FACTORISATION,
    ("sort",): "If you need only the largest few, use lax.top_k or argmax",
    ("debug_", "io_callback"): _REPORT,
    ("pure_callback",): "Write it in JAX",
    ("cond",): f"A kernel would run it at every step. {_AFTERWARDS}",
    ("get", "swap", "addupdate"): "Carry the array through the loop, in place of a jax.Ref",
    ("random_", "rng_"): _KEYS,
}


def remedy_for(primitive: str) -> str:
    found = (remedy for starts, remedy in _REMEDIES.items() if primitive.startswith(starts))
    return next(found, _OFF_THE_PATH)
