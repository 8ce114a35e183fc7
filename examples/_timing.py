"""What the examples that wrap another library's function in `po.fuse` print about it."""

import jax

import pallas_ops as po

HAS_GPU = jax.default_backend() == "gpu"


def describe(function, *args):
    """Prints the device, and how each loop of `po.fuse(function)` runs on it."""
    print(f"device: {jax.devices()[0].device_kind}")
    if HAS_GPU:
        print(po.explain(function)(*args), flush=True)
    else:
        print("With no GPU nothing is fused, so this run is small and has no speed-up to show.")


def print_times(what, ours, time_unfused):
    """Prints `ours`, in milliseconds. Only on a GPU does it call `time_unfused` to compare."""
    if HAS_GPU:
        theirs = time_unfused()
        print(f"{what}: with po.fuse {ours:.3f} ms, without {theirs:.3f} ms ({theirs / ours:.1f}x)")
    else:
        print(f"{what}: {ours:.3f} ms")
