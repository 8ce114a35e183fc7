"""JAX's private tracing machinery, for intercepting every primitive that a function binds."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from traceback import walk_stack
from types import CodeType
from typing import Any, NamedTuple

import jax
from jax._src import config, core, linear_util, sharding_impls, source_info_util, util
from jax._src.interpreters import partial_eval

# This is part of jit's cache key. The fast path would otherwise take a relay for eager mode, and
# skip it.
_is_relaying = config.config_ext.Config[bool]("pallas_ops_relaying", False, include_in_jit_key=True)

# This decorator keys on a jaxpr and on JAX's settings, and `jax.clear_caches` empties it.
cached_by_jaxpr = util.weakref_lru_cache


class Relay(core.Trace):
    """A trace with no tracers of its own, which forwards each primitive to its parent trace.

    It poses as the parent, since Flax and Haiku allow updates only in the trace that made a
    variable.
    """

    def __init__(self) -> None:
        super().__init__()
        self.parent_trace = core.trace_ctx.trace
        self._weakref, self.requires_low = (
            self.parent_trace._weakref,
            self.parent_trace.requires_low,
        )

    def successor(self) -> Callable[[], "Relay"]:
        """Returns a factory of relays for the body of a custom derivative or a `shard_map`."""
        raise NotImplementedError

    def is_watched(self, equation: Any) -> bool:
        """Whether this relay might do more with an equation than forward it."""
        raise NotImplementedError

    @property
    def is_staging(self) -> bool:
        """Whether the parent trace builds a jaxpr, so that unused results are never computed."""
        return isinstance(self.parent_trace, partial_eval.DynamicJaxprTrace)

    @property
    def is_untransformed(self) -> bool:
        return self.parent_trace is core.eval_trace

    def call[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        before = _is_relaying.swap_local(True)
        try:
            with core.set_current_trace(self):
                return function(*args, **kwargs)
        finally:
            _is_relaying.set_local(before)

    def stage(self, jaxpr: Any, *operands: Any) -> list[Any]:
        """Inlines a jaxpr into the one being built, as `eval_jaxpr` would.

        Equations that are not watched are copied without `bind`, which is far quicker.
        """
        trace, known = self.parent_trace, dict[Any, Any]()
        known.update(
            zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *operands], strict=True)
        )

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for eqn in jaxpr.eqns:
            args, primitive = list(map(read, eqn.invars)), eqn.primitive
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            source = eqn.source_info.replace(name_stack=names)
            if eqn.effects or jaxpr.is_high or self.is_watched(eqn):
                with (
                    source_info_util.user_context(source.traceback, name_stack=names),
                    eqn.ctx.manager,
                ):
                    results = self.call(
                        primitive.bind, *args, **primitive.get_bind_params(eqn.params)
                    )
                results = results if primitive.multiple_results else [results]
            else:
                args = [trace.to_jaxpr_tracer(each, source_info=source) for each in args]
                types = [var.aval for var in eqn.outvars]
                results = trace.emit_eqn(
                    args, types, primitive, eqn.params, eqn.effects, source, eqn.ctx
                )
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def bypassed(self) -> contextlib.AbstractContextManager:
        return core.set_current_trace(self.parent_trace)

    def stage_value(self, value: Any) -> Any:
        return self.parent_trace.stage_value(value)

    def process_primitive(self, primitive: Any, operands: Sequence[Any], params: Any, /) -> Any:
        return self.parent_trace.process_primitive(primitive, operands, params)

    def process_custom_jvp_call(self, primitive: Any, *args: Any, **params: Any) -> Any:
        functions = map(self._wrapped, args[:-1])
        return self.parent_trace.process_custom_jvp_call(primitive, *functions, args[-1], **params)

    def process_custom_vjp_call(self, primitive: Any, *args: Any, **params: Any) -> Any:
        functions = map(self._wrapped, args[:-1])
        return self.parent_trace.process_custom_vjp_call(primitive, *functions, args[-1], **params)

    def process_shard_map(self, primitive: Any, function: Any, *args: Any, **params: Any) -> Any:
        relay = self.successor()

        def relayed(*operands: Any) -> Any:
            return relay().call(function, *operands)

        return self.parent_trace.process_shard_map(primitive, relayed, *args, **params)

    def _wrapped(self, function: Any) -> Any:
        return _relayed(function, self.successor())


@linear_util.transformation2
def _relayed(function: Callable[..., Any], relay: Callable[[], Relay], *args: Any) -> Any:
    return relay().call(function, *args)


def is_building_a_jaxpr() -> bool:
    """Whether any enclosing trace builds a jaxpr, as that of `jit` does."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def retraced(jaxpr: Any, relay: Callable[[], Relay]) -> Any:
    """Traces a jaxpr again under a relay, keeping its inputs, results and consts."""

    def trace(function: Callable[..., Any], like: Any) -> tuple[Any, list[Any]]:
        wrapped = linear_util.wrap_init(function, debug_info=like.debug_info)
        found, _, captured = partial_eval.trace_to_jaxpr_dynamic(wrapped, like.in_avals)
        return found, captured

    whole = jaxpr.with_consts([])
    found, captured = trace(lambda *args: relay().stage(whole, *args), whole)
    if captured:  # The caller's equation cannot take new consts, so an inner call holds them.
        closed = found.with_consts(captured)
        found, _ = trace(lambda *args: core.eval_jaxpr_p.bind(*args, call_jaxpr=closed), whole)
    return found.with_consts(jaxpr.consts)


def is_plain_jit(params: dict[str, Any]) -> bool:
    """Whether a `jit` sets no shardings, layouts or compiler options, and so can be inlined."""
    shardings = *params["in_shardings"], *params["out_shardings"]
    is_placed = not all(isinstance(each, sharding_impls.UnspecifiedValue) for each in shardings)
    has_layouts = any((*params["in_layouts"], *params["out_layouts"]))
    return not (is_placed or has_layouts or params["compiler_options_kvs"])


def scopes_and_transforms() -> tuple[set[str], set[str]]:
    """Returns the names of the enclosing scopes and transforms, within the jaxpr being built."""
    stack = source_info_util.current_name_stack().stack
    kinds = source_info_util.Scope, source_info_util.Transform
    scopes, transforms = ({it.name for it in stack if isinstance(it, kind)} for kind in kinds)
    return scopes, transforms


class Frame(NamedTuple):
    code: CodeType
    instruction: int

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def function(self) -> str:
        return self.code.co_name

    @property
    def is_outside_jax(self) -> bool:
        """Whether the code is outside JAX, this package and the standard library."""
        return source_info_util.is_user_filename(self.file)

    @property
    def line(self) -> str:
        frame = source_info_util.raw_frame_to_frame(self.code, self.instruction)
        return f"{self.file}:{frame.start_line}:{frame.start_column}"


def recorded_frames(source_info: Any) -> Iterator[Frame]:
    """Returns the stack that bound an equation, innermost first, up to the nearest `jit`."""
    traceback = source_info and source_info.traceback
    return map(Frame, *traceback.raw_frames()) if traceback else iter(())


def running_frames() -> Iterator[Frame]:
    return (Frame(frame.f_code, frame.f_lasti) for frame, _ in walk_stack(None))


def frames_raising(error: BaseException) -> Iterator[Frame]:
    """Returns an error's traceback, innermost first, followed by the current stack."""
    entries, entry = list[Frame](), error.__traceback__
    while entry:
        entries.append(Frame(entry.tb_frame.f_code, entry.tb_lasti))
        entry = entry.tb_next
    return itertools.chain(reversed(entries), running_frames())


def is_tangent(source_info: Any) -> bool:
    """Whether an equation was bound by `jax.jvp`, or for the function that `linearize` returns."""
    return any(
        frame.function in ("_jvp", "tangent_fun") and frame.file.startswith(jax.__path__[0])
        for frame in recorded_frames(source_info)
    )


def lines_calling(source_info: Any) -> Sequence[tuple[str, int]]:
    """Returns the files and lines outside JAX that bound an equation, innermost first."""
    return _lines_of(source_info.traceback) if source_info else ()


@functools.lru_cache(maxsize=4096)
def _lines_of(traceback: Any) -> Sequence[tuple[str, int]]:
    return tuple((it.file_name, it.start_line) for it in source_info_util.user_frames(traceback))


def with_weak_type_of(aval: Any, array: jax.Array) -> jax.Array:
    if jax.typeof(array).weak_type == aval.weak_type:
        return array
    params = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
    return jax.lax.convert_element_type_p.bind(array, **params)


def making_of(value: Any) -> tuple[Any, Any, Sequence[Any]] | None:
    """For a tracer of a jaxpr being built: its variable, its equation, and that one's operands."""
    is_staged = isinstance(value, partial_eval.DynamicJaxprTracer) and value.parent
    return (value.val, value.parent, value.parent.in_tracers) if is_staged else None


def constant_in(value: Any) -> Any:
    """An array's value, even if a jaxpr being built holds it as a constant, or else None."""
    if isinstance(value, partial_eval.DynamicJaxprTracer):
        value = value.get_const()
    return None if isinstance(value, core.Tracer) else value
