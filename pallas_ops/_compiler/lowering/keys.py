"""Cache keys for a loop's stored answers and code.

A false hit would give a wrong result. So a key is a digest of everything that the compiler can
read, and a loop has no key if it holds a value that cannot be serialised ("spelled") in full.
"""

import dataclasses
import enum
import functools
import hashlib
import os
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_ops._compat import compat_cache, compat_trace
from pallas_ops._compat.compat_cache import Gaps
from pallas_ops._compiler.loop_ir.loop import Loop
from pallas_ops._compiler.loop_ir.ops import Pseudo
from pallas_ops._compiler.passes import foreign
from pallas_ops._runtime import autotuning, purity, versions
from pallas_ops._runtime import device as devices
from pallas_ops._runtime.backends import Backend, logger
from pallas_ops._runtime.purity import nested

from .content import Equation, Itself, content_of, structure

# Only transforms read these parameters, and a loop is compiled after them.
_FOR_TRANSFORMS = {
    "remat2": ("policy",),
    "checkpoint": ("policy",),
    "custom_vmap_call": ("rule", "in_tree", "out_tree"),
    "linear_call": ("transpose_thunk",),
    "reduce": ("computation",),
}


class LoopKey(NamedTuple):
    anywhere: str  # This key stays the same when the caller's code moves in its files.
    on_its_lines: str  # This one also covers the source lines.
    # The callbacks and other primitives whose meaning is Python code. No decision looks into one,
    # and stored code leaves a gap for each.
    gaps: Gaps


class _UnspelledError(Exception):
    """Some value has no spelling that means the same in every process."""


def key_of(loop: Loop, question: Sequence[Any]) -> LoopKey | None:
    """Returns None if JAX's compilation cache is off, or if no key would be sound."""
    if not compat_cache.folder() or devices.explained.value or not (software := versions.digest()):
        return None
    if not (own := _key_of_loop(loop)):
        return None
    try:
        asked = _Speller().spell((structure(question), structure(compat_cache.settings())))
    except _UnspelledError as error:
        logger.debug("a loop is not stored, since it is compiled under %s", error)
        return None
    return LoopKey(
        _digest(own.anywhere, asked, software), _digest(own.on_its_lines, asked, software), own.gaps
    )


@compat_trace.cached_by_jaxpr
def _key_of_loop(loop: Loop) -> LoopKey | None:
    content, opaque = content_of(loop), dict[Hashable, tuple[int, Any]]()

    def meanings(equations: Sequence[Any]) -> Iterator[Any]:
        """Yields each foreign primitive's expansion, or else the number of its gap."""
        for eqn in (each for each in nested(equations) if _is_foreign(each.primitive)):
            if jaxpr := compat_cache.expanded(eqn) or foreign.traced(eqn):
                yield from (jaxpr, *meanings(jaxpr.eqns))
            else:
                use = _use(eqn.primitive, eqn.params, [each.aval for each in eqn.invars])
                yield opaque.setdefault(use, (len(opaque), eqn))[0]

    try:
        text = _Speller().spell((content.structure, structure(list(meanings(loop.ops)))))
    except _UnspelledError as error:
        logger.debug("a loop is not stored, since it holds %s", error)
        return None
    sites = [
        (it.names, it.calls_jax, [_in_a_package(file) for file, _ in it.lines])
        for it in content.sites
    ]
    anywhere, lines = _digest(text, repr(sites)), [it.lines for it in content.sites]
    gaps = Gaps([eqn for _, eqn in opaque.values()], lambda *use: opaque.get(_use(*use), [None])[0])
    return LoopKey(anywhere, _digest(anywhere, repr(lines)), gaps)


def _use(primitive: Any, params: dict[str, Any], types: Sequence[Any]) -> Hashable:
    return primitive, structure(sorted(params.items())), tuple(types)


@functools.cache
def _in_a_package(file: str) -> str:
    """The path of a package's file, or "" for a script. Passes recognise libraries by path."""
    return file if os.path.exists(os.path.join(os.path.dirname(file), "__init__.py")) else ""


def _is_foreign(primitive: Any) -> bool:
    """Whether the primitive is defined by Python code whose version is not in the key."""
    return not purity.is_known(primitive.name) or primitive.name == "call_hi_primitive"


def _digest(*texts: str) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()


class _Speller:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}  # Values are kept so that no id is reused.
        self._operations: dict[Hashable, str] = {}

    def spell(self, value: Any) -> str:
        """Serialises a `structure` as a text that no different structure has."""
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if id(value) not in self._known:
            text = self._text(value)
            self._known[id(value)] = value, text if len(text) < 100 else f"#{_digest(text)}"
        return self._known[id(value)][1]

    def _text(self, value: Any) -> str:
        if isinstance(value, Equation):
            atoms = (
                ",".join([f"{self.spell(kind)} {self.spell(atom)}" for kind, atom in each])
                for each in (value.inputs, value.outputs)
            )
            return ";".join([self._operation(value), *atoms, self.spell(value.ctx)])
        if isinstance(value, tuple):
            return f"({','.join(map(self.spell, value))})"
        if isinstance(value, frozenset | set):
            return f"{{{','.join(sorted(self.spell(structure(each)) for each in value))}}}"
        if isinstance(value, bytes):
            return f"b{hashlib.sha256(value).hexdigest()}"
        if isinstance(value, type) or _is_a_global_of_jax(value):
            return _name_of(value)
        if isinstance(value, Itself):
            return self.spell(value.value)
        return f"{_name_of(type(value))}{self.spell(structure(_fields(value)))}"

    def _operation(self, eqn: Equation) -> str:
        if (place := (eqn.primitive, eqn.params)) not in self._operations:
            self._operations[place] = self.spell(self._without_python(*place))
        return self._operations[place]

    def _without_python(self, primitive: Any, params: Sequence[Any]) -> tuple[str, ...]:
        """Spells a primitive's name and parameters, skipping those that the compiler never reads.

        It reads only a foreign primitive's expansion, and the jaxprs that the primitive holds.
        """
        name, texts = primitive.name, []
        is_own = isinstance(primitive, Pseudo) or compat_cache.is_built_in(primitive)
        if not (is_own or _is_foreign(primitive)):
            raise _UnspelledError(f"another library's primitive named {name}")
        for each in (it for it in params if it[0] not in _FOR_TRANSFORMS.get(name, ())):
            try:
                texts.append(self.spell(each))
            except _UnspelledError:
                if not _is_foreign(primitive):
                    raise
        return name, *texts


def _fields(value: Any) -> Any:
    """The data that, with its type, identify a value completely."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, int):  # JAX's own kind of literal
        return int(value)
    if isinstance(value, np.dtype) and not value.hasobject:
        return str(value)
    if value is autotuning.MEASUREMENTS:
        if (found := autotuning.measurements()) is None:
            raise _UnspelledError("tuning")
        return found
    if isinstance(value, Backend):
        return value.label
    if isinstance(value, jax.Array):
        return _elements(value)
    if (fields := compat_cache.fields_of(value)) is not None:
        return fields
    is_built_in = type(value).__module__.startswith(("jax.", "pallas_ops."))
    if is_built_in and dataclasses.is_dataclass(value):
        return {it.name: getattr(value, it.name) for it in dataclasses.fields(value)}
    raise _UnspelledError(f"a {_name_of(type(value))}")


def _elements(array: jax.Array) -> Any:
    if isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
        raise _UnspelledError("an array whose elements are not at hand")
    return jax.typeof(array), jax.device_get(compat_cache.physical(array))


def _is_a_global_of_jax(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    found = getattr(sys.modules.get(module), getattr(function, "__qualname__", ""), None)
    return callable(function) and module.startswith("jax.") and found is function


def _name_of(named: Any) -> str:
    return f"{named.__module__}.{named.__qualname__}"
