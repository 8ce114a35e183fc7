"""Describes where an operation comes from: the user's source line, and the library it called."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from pallas_ops._compat.compat_trace import Frame

_INSTALLED = re.compile(r"(?:site|dist)-packages[/\\](\w+)")
_JAX_FUNCTIONS = re.compile(r"jax[/\\](_src[/\\](numpy|random|scipy)|experimental[/\\]ode)\b")
# Other libraries wrap their functions in these, so they are seldom what a user called.
_WRAPPERS = frozenset({"beartype", "chex", "equinox", "jaxtyping", "typeguard"})
_EQUINOX_OWN = re.compile(r"equinox[/\\](internal|_errors)")


class Origin(NamedTuple):
    line: str = ""  # in the user's code, as file:line:column
    libraries: tuple[str, ...] = ()  # between that line and the operation, innermost first
    jax_function: str = ""  # the JAX function that was called, such as `poisson`

    @classmethod
    def of(cls, frames: Iterable[Frame]) -> "Origin":
        """Reads a stack, innermost frame first. JAX cuts a recorded stack short at each `jit`."""
        line, libraries, function = "", list[str](), ""
        for frame in frames:
            installed = _INSTALLED.search(frame.file)
            if frame.is_outside_jax and not installed:
                line = frame.line
                break
            if frame.is_outside_jax and installed:
                is_wrapper = installed[1] in _WRAPPERS and not _EQUINOX_OWN.search(frame.file)
                libraries += [] if is_wrapper else [installed[1]]
            elif _JAX_FUNCTIONS.search(frame.file):
                function = frame.function.lstrip("_")
        return cls(line, tuple(dict.fromkeys(libraries)), function)

    def within(self, caller: "Origin") -> "Origin":
        """Completes this origin from `caller`, if its stack ended before the user's code."""
        if self.line:
            return self
        libraries = tuple(dict.fromkeys([*self.libraries, *caller.libraries]))
        return Origin(caller.line, libraries, caller.jax_function or self.jax_function)

    @property
    def library(self) -> str:
        names = [name for name in self.libraries if name not in _WRAPPERS] or self.libraries
        return ", through ".join(names)

    def __str__(self) -> str:
        holder = self.library or (self.jax_function and f"JAX's {self.jax_function}")
        return f"{self.line} (in {holder})".lstrip() if holder else self.line
