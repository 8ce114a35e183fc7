"""What a user can do about an operation that keeps a loop out of a kernel."""

MOVED = "Only what the next carry depends on must fuse, so do it on the outputs if you can"
_GUARDED = (
    "A kernel runs every branch, and so cannot hold it. If it is a print or a progress meter, turn "
    "that off. Otherwise call it after the loop, on the outputs"
)
_REPORT = (
    "Only a scan or fori_loop with no other obstacle, and outside jax.checkpoint, can report from "
    "a kernel. Turn off the print or progress bar, or report after the loop"
)
_FACTORISATION = "Split it into smaller problems, or use an iterative method"
_KEYS = "Draw with jax.random, from its default keys"
_QR = "If the matrix has full rank, solve by QR: in optimistix or lineax, pass lineax.QR()"

# Each entry has prefixes of the primitive's name, a prefix of the problem, and the remedy.
_REMEDIES = [
    (("fft",), "has no kernel", "Write a short transform as a product by a fixed matrix"),
    (("svd",), "has no kernel", _QR),
    (("cholesky", "lu", "tri", "geq", "householder", "ormqr", "qr"), "is larger", _FACTORISATION),
    (("sort",), "orders more", "If you need only the largest, use max or argmax"),
    (("debug_", "io_callback"), "", _REPORT),
    (("pure_callback",), "", "Write it in JAX"),
    (("cond",), "guards", _GUARDED),
    (("rng_",), "", _KEYS),
]


def remedy_for(primitive: str, types: str, problem: str) -> str | None:
    """The specific remedy for a problem, or None if only the generic `MOVED` applies.

    Operations with the same remedy count as having the same cause.
    """
    if "rbg" in types or "rbg" in problem:
        return _KEYS
    for names, start, remedy in _REMEDIES:
        if primitive.startswith(names) and problem.startswith(start):
            return remedy
    return None
