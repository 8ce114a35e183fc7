"""The backends of `feature_dropout`: three specialised kernels, then a generic one."""

from collections.abc import Callable

from pallas_ops._runtime import device as devices
from pallas_ops._runtime import tuning
from pallas_ops._runtime.backends import Backend, lazy_run

from .layout import Layout


def _why_not_plane(layout: Layout) -> str | None:
    least = tuning.lookup(__package__, "plane")["least_bytes"] // layout.itemsize
    if layout.plane < least or layout.plane % layout.vector:
        return f"a channel's {layout.plane} adjacent elements do not fill aligned tiles"
    return None


def _why_not_elementwise(layout: Layout) -> str | None:
    return "a channel has several elements" if layout.plane > 1 else _why_not_straddling(layout)


def _why_not_straddling(layout: Layout) -> str | None:
    return (
        None if layout.is_in_draw_order else "channels are not stored in the order of their draws"
    )


def _triton(variant: str, why_not: Callable[[Layout], str | None]) -> Backend[Layout]:
    def unsupported(layout: Layout | None, device: devices.Device) -> str | None:
        return devices.why_no_triton(device) or (why_not(layout) if layout else None)

    return Backend(
        "triton", lazy_run(__package__, f"triton_{variant}"), unsupported, variant=variant
    )


BACKENDS = (
    _triton("plane", _why_not_plane),
    _triton("elementwise", _why_not_elementwise),
    _triton("straddling", _why_not_straddling),
    _triton("generic", lambda layout: None),
)
