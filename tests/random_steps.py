"""Seeded random programs around one scan, for comparing any `scan` with `lax.scan`.

    program = random_step(seed)
    program.assert_accurate(program.function(po.scan, *program.args))

A program is written as Python source, so `print(program)` shows exactly what ran. Two rules keep
rounding from growing. Floats come back to order 1 after each operation, and carries contract. And a
hard decision reads only exact values, which every implementation must get bit for bit, or ones that
were spread far apart.
"""

import functools
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import accuracy

WRAPPERS = "nothing", "grad", "jvp", "vmap", "vmap of grad", "grad of vmap", "checkpoint under grad"
DTYPES = {
    "f32": jnp.float32,
    "bf16": jnp.bfloat16,
    "c64": jnp.complex64,
    "i32": jnp.int32,
    "u8": jnp.uint8,
    "bool": bool,
}
REAL, INEXACT, DISCRETE = ("f32", "bf16"), ("f32", "bf16", "c64"), ("i32", "u8", "bool")


@dataclass(frozen=True)
class Program:
    function: Callable = field(repr=False)  # (scan, *args) -> a pytree of arrays
    args: tuple = field(repr=False)
    description: str = field(repr=False)
    seed: int
    wrapper: str  # one of WRAPPERS
    features: frozenset[str]  # the names of its operations and carries
    loop: Callable = field(repr=False)  # `function`, without its wrapper

    def __str__(self):
        return self.description

    @functools.cached_property
    def _answers(self):
        traced = jax.jit(functools.partial(self.function, lax.scan)).trace(*self.args)
        expected = jax.block_until_ready(traced.lower().compile()(*self.args))
        return expected, accuracy.run_in_float64(traced.jaxpr, self.args)

    def assert_accurate(self, actual):
        """Takes its results, or their leaves."""
        expected, exact = self._answers
        actual = jax.tree.unflatten(jax.tree.structure(expected), jax.tree.leaves(actual))
        accuracy.assert_accurate(actual, expected, exact, str(self))


# What programs call


@jax.custom_jvp
def squash(x):
    return jnp.tanh(x)


# Not tanh's derivative, so that ignoring the rule shows.
squash.defjvp(lambda xs, ts: (squash(*xs), ts[0] * (0.5 + 0.25 * jnp.sin(xs[0]))))


@jax.custom_jvp
def spike(x):
    return (x > 0.125).astype(x.dtype)


spike.defjvp(lambda xs, ts: (spike(*xs), ts[0] / (1 + xs[0] ** 2)))


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))


@jax.custom_vjp
def gate(x, y):
    return x * y


gate.defvjp(lambda x, y: (x * y, (x, y)), lambda xy, g: (jnp.tanh(g * xy[1]), jnp.sin(g) * xy[0]))


def turns_if_even(time):
    """For an odd time, its branch that is not taken would count down for ever."""

    def counted(start):
        return lax.while_loop(lambda it: it[0] != 0, lambda it: (it[0] - 2, it[1] + 1), (start, 0))[
            1
        ]

    return lax.cond(time % 2 == 0, counted, jnp.ones_like, time) % 3


def odd_gcd(time):
    """If it ran on after it was done, its inner loop would halve 0 for ever."""

    def reduced(pair):
        odd = lax.while_loop(lambda b: b % 2 == 0, lambda b: b // 2, pair[1])
        return jnp.minimum(pair[0], odd), abs(pair[0] - odd)

    return lax.while_loop(lambda pair: pair[1] != 0, reduced, (jnp.int32(15), 3 * time))[0] % 4


def asked_if_even(time):
    """Its callback fails where JAX would not call it."""

    def on_host(time):
        assert np.ndim(time) == 0 and time % 2 == 0
        return np.asarray(time % 3, np.int32)

    def ask(time):
        return jax.pure_callback(on_host, jax.typeof(time), time, vmap_method="expand_dims")

    return lax.cond(time % 2 == 0, ask, jnp.ones_like, time)


def scaled_in_rule(count, x, time):
    """The identity, whose derivative is scaled by what `count(time)` gives."""
    identity = jax.custom_vjp(lambda x, time: x)
    identity.defvjp(
        lambda x, time: (x, time), lambda time, g: (g * (1 + count(time)).astype(g.dtype) / 4, None)
    )
    return identity(x, time)


REPORTS = []  # what the programs with effects have told the host, in order


def reported(x, time, where):
    """The identity, which reports the time from the step or from one of its custom rules."""

    def report(value, time, here):
        if here == where:
            jax.debug.callback(lambda time: REPORTS.append((here, int(time))), time, ordered=True)
        return value

    if where == "vmap":
        identity = jax.custom_batching.custom_vmap(lambda x, time: x)
        identity.def_vmap(lambda _, flags, x, time: (report(x, time, "vmap"), flags[0]))
        return x + 0 * identity(lax.stop_gradient(x), time)
    if where == "backward":
        identity = jax.custom_vjp(lambda x, time: x)
        identity.defvjp(lambda *both: both, lambda time, g: (report(g, time, "backward"), None))
    else:
        identity = jax.custom_jvp(lambda x, time: x)
        identity.defjvp(lambda both, changes: (report(*both, "tangent"), changes[0]))
    return identity(report(x, time, "step"), time)


def spread(x, turn):
    """Each element of a row is at least 1 from any other, in an order that `turn` rotates."""
    rank = (jnp.arange(x.shape[-1]) + turn) % x.shape[-1]
    return jnp.tanh(x) + 3 * rank.astype(x.dtype)


def log_add(a, b):
    empty = jnp.isneginf(a) & jnp.isneginf(b)
    return jnp.where(empty, -jnp.inf, jnp.logaddexp(jnp.where(empty, 0, a), b))


def convolve(x, taps, padding):
    rows = x.reshape(-1, 1, x.shape[-1])
    return lax.conv_general_dilated(rows, taps[None, None], (1,), [padding]).reshape(x.shape)


def _pattern(like, phase):
    return np.cos(phase + np.arange(like.size)).reshape(like.shape).astype(like.dtype)


def _of_some(function, scan, args, positions):
    """`function` of those arguments alone, and their values."""

    def partial(*chosen):
        given = dict(zip(positions, chosen, strict=True))
        return function(scan, *(given.get(i, each) for i, each in enumerate(args)))

    return partial, [jnp.asarray(args[i]) for i in positions]


def grad(function, positions, keep_results):
    def wrapped(scan, *args):
        partial, chosen = _of_some(function, scan, args, positions)

        def loss(chosen):
            results, total = partial(*chosen), 0.0
            for phase, each in enumerate(results):
                if jnp.issubdtype(each.dtype, jnp.inexact):
                    finite = jnp.where(jnp.isfinite(each), each, 0)
                    total += (finite * _pattern(each, phase)).real.sum(dtype="float32")
            return total, results if keep_results else ()

        return jax.grad(loss, has_aux=True)(chosen)

    return wrapped


def jvp(function, positions):
    def wrapped(scan, *args):
        partial, chosen = _of_some(function, scan, args, positions)
        results, tangents = jax.jvp(partial, chosen, list(map(_pattern, chosen, positions)))
        return results, [each for each in tangents if each.dtype != jax.dtypes.float0]

    return wrapped


def vmap(function, in_axes):
    return lambda scan, *args: jax.vmap(lambda *row: function(scan, *row), in_axes)(*args)


def checkpoint(function):
    return lambda scan, *args: jax.checkpoint(lambda *same: function(scan, *same))(*args)


_CALLED = (
    *(squash, spike, clip_gradient, gate, spread, log_add, convolve),
    *(turns_if_even, odd_gcd, asked_if_even, scaled_in_rule, reported),
    *(grad, jvp, vmap, checkpoint),
)
SCOPE = {"jax": jax, "jnp": jnp, "lax": lax, "np": np, **DTYPES} | {f.__name__: f for f in _CALLED}


# Writing a step


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple[int, ...]
    dtype: str  # a name in DTYPES, "key" or "raw key"
    exact: bool

    def __str__(self):
        return self.name


@dataclass(frozen=True)
class Argument:
    name: str
    dtype: str
    draw: Callable


def _type_of(shape, dtype):
    if dtype == "raw key":
        return jax.ShapeDtypeStruct((*shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(shape, DTYPES.get(dtype) or jax.random.key_dtype())


class Step:
    """A step being written. `current` is the float on the path from a carry to its next value."""

    def __init__(self, seed, wide, length, kinds):
        self.random, self.numbers = random.Random(f"{seed} {wide}"), np.random.default_rng(seed)
        self.wide, self.wrapper = wide, WRAPPERS[seed % len(WRAPPERS)]
        self.length, self.batch = self.between(1, 5), self.between(1, 5)
        self.width = self.size()
        if not wide and self.chance(0.3):
            self.length = self.batch = self.width = self.between(2, 5)
        self.length, self.is_long, self.kinds = length or self.length, bool(length), kinds
        self.floats = self.pick(*[("f32",)] * 4, ("f32", "bf16"), ("f32", "c64"))
        self.arguments, self.lines, self.features = [], [], set()
        self.carries, self.inputs = {}, {}  # by name in the step: the source of `init` or of `xs`
        self.updates, self.pool, self.types = {}, [], {}
        self.current = self.counter = self.steps = None
        self.outputs = []  # values that only the ys may read

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high):
        return self.random.randint(low, high)

    def pick(self, *options):
        return self.random.choice(options)

    def size(self):
        if self.wide:
            return self.pick(16, 32, 64) if self.chance(0.25) else self.between(9, 70)
        return self.between(1, 5)

    def shape(self):
        rows, width = self.batch, self.width
        if self.wide:
            return self.pick((rows, width), (rows, width), (rows, width), (width,))
        return self.pick(*[(rows, width)] * 4, (width,), (rows,), (), (rows, width, self.size()))

    def axis(self, x):
        """Mostly the last, which leaves the rows independent."""
        return len(x.shape) - 1 if self.chance(0.8) else self.random.randrange(len(x.shape))

    def broadcastable(self, shape):
        ones = tuple(self.pick(1, size) for size in shape)
        return self.pick(shape, shape, shape, shape[1:], ones, ())

    # Values from outside the step

    def _declare(self, prefix, shape, dtype, exact):
        value = Value(f"{prefix}{len(self.types)}", shape, dtype, exact or dtype not in INEXACT)
        self.types[value.name] = _type_of(shape, dtype)
        return value

    def _sample(self, shape, dtype, has_ties):
        if "key" in dtype:
            bits = self.numbers.integers(0, 2**32, (*shape, 2), np.uint32)
            return jax.random.wrap_key_data(bits) if dtype == "key" else bits
        if dtype in DISCRETE:
            low, high = {"i32": (-3, 8), "u8": (0, 256), "bool": (0, 2)}[dtype]
            return np.asarray(self.numbers.integers(low, high, shape), DTYPES[dtype])
        real, imaginary = self.numbers.uniform(-1, 1, (2, *shape))
        if dtype == "c64":
            return np.asarray(0.7 * (real + 1j * imaginary), np.complex64)
        return np.asarray(np.round(4 * real) / 4 if has_ties else real, DTYPES[dtype])

    def _argument(self, name, shape, dtype, scale=1, offset=0):
        has_ties = self.chance(0.3)

        def draw():
            if self.is_long:
                return _type_of(shape, dtype)
            sample = self._sample(shape, dtype, has_ties)
            return sample if (scale, offset) == (1, 0) else np.float32(sample * scale + offset)

        self.arguments.append(Argument(name, dtype, draw))
        return name

    def constant(self, shape, dtype="f32"):
        value = self._declare("w", shape, dtype, exact=True)
        self._argument(value.name, shape, dtype)
        return value

    def input(self, shape, dtype, source=None, **size):
        value = self._declare("x", shape, dtype, exact=True)
        self.inputs[value.name] = source or self._argument(
            f"all_{value}", (self.length, *shape), dtype, **size
        )
        return value

    def carry(self, shape, dtype, source=None):
        value = self._declare("c", shape, dtype, exact=False)
        self.carries[value.name] = source or self._argument(f"first_{value}", shape, dtype)
        return value

    def outside(self, shape, dtype):
        return self.pick(self.input, self.input, self.constant)(shape, dtype)

    # Values inside it

    def let(self, expression, exact=False, reusable=True):
        names = set(re.findall(r"\b[cvwx]\d+\b", expression)) & set(self.types)
        result = jax.eval_shape(
            lambda values: eval(expression, SCOPE | values), {n: self.types[n] for n in names}
        )
        dtype = next((name for name, each in DTYPES.items() if result.dtype == each), "key")
        value = Value(f"v{len(self.types)}", result.shape, dtype, exact or dtype not in INEXACT)
        self.types[value.name] = result
        self.lines.append(f"{value} = {expression}")
        if reusable and dtype != "key":
            self.pool.append(value)
        return value

    def cast(self, x, dtype):
        """Never from an inexact float to an integer."""
        if x.dtype == dtype:
            return x
        if x.dtype == "c64":
            return self.cast(self.let(f"{x}.{self.pick('real', 'imag')}", x.exact), dtype)
        if dtype in DISCRETE:
            assert x.exact
            if x.dtype in REAL:
                return self.cast(self.let(f"(4 * {x}).astype(i32)"), dtype)
            return self.let(f"{x} % 2 == 0" if dtype == "bool" else f"{x}.astype({dtype})")
        if x.dtype in ("i32", "u8"):
            return self.let(f"({x} % 5).astype({dtype}) / 4")
        return self.let(f"{x}.astype({dtype})" + " * (0.6 + 0.8j)" * (dtype == "c64"))

    def resize(self, x, shape, exact=False):
        """Keeps the leading axis where it can, so that rows stay rows."""
        while len(x.shape) > len(shape):
            if x.dtype in INEXACT and not exact and self.chance(0.6):
                x = self.let(f"{x}.mean(-1)")
            else:
                x = self.let(f"{x}[..., {self.pick(0, -1)}]", x.exact)
        if missing := len(shape) - len(x.shape):
            is_leading = x.shape and x.shape[0] == shape[0] and x.shape != shape[missing:]
            index = "..." + ", None" * missing if is_leading else "None, " * missing + "..."
            x = self.let(f"{x}[{index}]", x.exact)
        sizes = list(zip(x.shape, shape, strict=True))
        repeats = tuple(1 if have == 1 else -(-want // have) for have, want in sizes)
        if math.prod(repeats) > 1:
            x = self.let(f"jnp.tile({x}, {repeats})", x.exact, reusable=False)
        if any(have > want for have, want in zip(x.shape, shape, strict=True)):
            x = self.let(f"{x}[{', '.join(f':{size}' for size in shape)}]", x.exact)
        return x if x.shape == shape else self.let(f"jnp.broadcast_to({x}, {shape})", x.exact)

    def fit(self, x, like):
        return self.cast(self.resize(x, like.shape), like.dtype)

    def other(self, shape, dtype, exact=False):
        """An earlier value, or else a new one from outside."""
        exact = exact or dtype in DISCRETE
        earlier = [each for each in self.pool if each != self.current and each.exact >= exact]
        if exact and dtype in INEXACT:
            earlier = [each for each in earlier if each.dtype == dtype]
        if earlier and self.chance(0.6):
            return self.cast(self.resize(self.pick(*earlier), shape, exact), dtype)
        self.pool.append(self.outside(shape, dtype))
        return self.pool[-1]

    def index(self, shape=()):
        """Integers that may be negative, or out of range."""
        if not shape and self.chance(0.4):
            return self.time()
        return self.let(f"{self.other(shape, 'i32')} % 11 - 3")

    def time(self):
        if self.counter is None:
            self.features.add("counter")
            if self.chance(0.3):
                self.counter = self.input((), "i32", f"jnp.arange({self.length}, dtype=i32)")
            else:
                start, stride = self.pick(*[(0, 1)] * 4, (self.length - 1, -1), (1, 2), (None, 1))
                self.counter = self.carry((), "i32", None if start is None else f"i32({start})")
                self.updates[self.counter.name] = f"{self.counter} + {stride}"
        return self.counter

    def unmapped_time(self):
        """Under `vmap`, JAX itself would run both branches of a `cond` on a mapped value."""
        self.steps = self.steps or self.input((), "i32", f"jnp.arange({self.length}, dtype=i32)")
        return self.steps

    def operand(self, dtypes=INEXACT, ranks=(0, 3)):
        """`current`, made to fit. Where any dtype will do, sometimes an integer instead."""
        x = self.current
        integers = [each for each in self.pool if each.dtype in DISCRETE and each.dtype in dtypes]
        if integers and self.chance(0.25):
            x = integers[-1]
        shape = (x.shape + (self.width,) * (ranks[0] - len(x.shape)))[: ranks[1]]
        shape = tuple(min(size, 70 if self.wide else 6) for size in shape)
        return self.cast(self.resize(x, shape), x.dtype if x.dtype in dtypes else dtypes[0])


# Operations: each returns a new value, most often from `step.current`

OPERATIONS, WIDE_OPERATIONS, OPERATIONS_WITH_NO_KERNEL = [], [], []
ANY = (*INEXACT, *DISCRETE)


def operation(function):
    OPERATIONS.append(function)
    return function


def wide_operation(function):
    WIDE_OPERATIONS.append(function)
    return function


def operation_with_no_kernel(function):
    OPERATIONS_WITH_NO_KERNEL.append(function)
    return function


def _at(axis, index):
    return f"[{':, ' * axis}{index}]"


@operation
def unary(s):
    x = s.operand()
    forms = ["-{x}", "{x} * {x} / 2", "1 / (4 + {x})", "jnp.exp({x} / 2) / 2"]
    if x.dtype == "c64":
        forms += ["jnp.conj({x})", "{x} * (0.6 - 0.8j)", "jnp.abs({x} + 4) - 4"]
    else:
        forms += [f"jnp.{name}({{x}})" for name in ("tanh", "sin", "cos", "arctan", "arcsinh")]
        forms += [f"jax.nn.{name}({{x}})" for name in ("sigmoid", "softplus", "gelu", "silu")]
        forms += ["jnp.log1p({x}**2)", "lax.rsqrt(1 + {x}**2)", "lax.erf({x})"]
        forms += ["jnp.expm1({x} / 2)", "({x} + lax.stop_gradient({x})) / 2"]
    return s.let(s.pick(*forms).format(x=x))


@operation
def binary(s):
    x = s.operand()
    y = s.other(s.broadcastable(x.shape), s.pick(x.dtype, *s.floats))
    forms = [f"({x} + {y}) / 2", f"({y} - {x}) / 2", f"{x} * {y}", f"{x} / (4 + {y})"]
    if x.dtype == y.dtype != "c64":
        forms += [f"jnp.logaddexp({x}, {y}) - 0.7", f"jnp.arctan2({x}, 4 + {y})"]
    return s.let(s.pick(*forms))


@operation
def change_dtype(s):
    x = s.operand()
    if others := [each for each in s.floats if each != x.dtype]:
        return s.cast(x, *others)
    return s.let(f"({x} + {s.cast(s.other(x.shape, s.pick(*DISCRETE)), x.dtype)}) / 2")


@operation
def integer_arithmetic(s):
    x, dtype = s.operand(), s.pick("i32", "u8")
    i, j = s.other(x.shape, dtype), s.other(s.broadcastable(x.shape), dtype)
    forms = f"{i} * {j} + 3", f"{i} - {j}", f"{i} ^ ({j} << 1)", f"({i} >> 1) | {j}", f"~{i} & {j}"
    k = s.let(s.pick(*forms, f"{i} // ({j} % 3 + 1)", f"jnp.maximum({i}, {j})", f"{i} % 3"))
    return s.let(f"({x} + {s.cast(k, x.dtype)}) / 2")


@operation
def select(s):
    x = s.operand()
    y, shape = s.other(s.broadcastable(x.shape), x.dtype), s.broadcastable(x.shape)
    if s.chance(0.5):
        mask = s.other(shape, "bool")
    else:
        level = s.other(shape, s.pick("f32", "i32"), exact=True)
        mask = s.let(f"{level} {s.pick('>', '>=', '<', '!=')} 0")
    if s.chance(0.25):
        second = s.other(shape, "bool")
        return s.let(f"jnp.select([{mask}, {second}], [{y}, -{x}], {x})")
    return s.let(s.pick(f"jnp.where({mask}, {x}, {y})", f"{x} * ~{mask}"))


@operation
def kink(s):
    x = s.operand()
    a, b = (s.other(x.shape, "f32", exact=True) for _ in range(2))
    forms = f"jnp.maximum({a}, {b})", f"jax.nn.relu({a})", f"jnp.clip({a}, -0.5, 0.5)"
    bent = s.let(s.pick(*forms, f"abs({a})", f"jnp.floor(2 * {a}) / 2", f"spike({a})"), exact=True)
    return s.let(f"({x} + {bent}) / 2")


@operation
def custom_rule(s):
    x = s.operand(REAL)
    if s.wrapper == "jvp" or s.chance(0.3):
        return s.let(f"squash({x})")
    s.features.add("custom_vjp")
    if s.chance(0.5):
        return s.let(f"gate({x}, {s.other(x.shape, x.dtype)})")
    return s.let(f"(clip_gradient({x}) + clip_gradient({s.constant(x.shape[1:], x.dtype)})) / 2")


@operation
def slice_(s):
    x = s.operand(ANY, (1, 3))
    axis = s.axis(x)
    start = s.random.randrange(x.shape[axis])
    index = s.pick(f"{start}:", f":{start + 1}", f"{start % 2}::2", "::-1", start)
    return s.let(f"{x}{_at(axis, index)}", x.exact)


@operation
def pad(s):
    x = s.operand(ANY, (1, 3))
    axis, widths = s.axis(x), [(0, 0)] * len(x.shape)
    widths[axis] = s.between(0, 2), s.between(0, 2)
    if s.chance(0.3):
        config = [(0, 0, 0)] * len(x.shape)
        config[axis] = s.between(1, 2), s.between(-1, 1), s.between(0, 1)
        return s.let(f"lax.pad({x}, jnp.ones((), {x.dtype}), {config})", x.exact)
    mode = s.pick("", ", constant_values=1", ", mode='edge'", ", mode='wrap'")
    return s.let(f"jnp.pad({x}, {widths}{mode})", x.exact)


@operation
def roll(s):
    x = s.operand(ANY, (1, 3))
    shift = s.index() if s.chance(0.25) else s.pick(-2, -1, 1, 2)
    return s.let(f"jnp.roll({x}, {shift}, {s.axis(x)})", x.exact)


@operation
def concatenate(s):
    x = s.operand(ANY, (1, 3))
    y, axis = s.other(x.shape, x.dtype), s.axis(x)
    forms = [f"jnp.concatenate([{x}{_at(axis, '1:')}, {y}{_at(axis, ':1')}], {axis})"]
    forms += [f"jnp.concatenate([{y}, {x}], {axis})", f"jnp.stack([{x}, {y}], {s.pick(axis, -1)})"]
    return s.let(s.pick(*forms), x.exact and y.exact)


@operation
def tile(s):
    x = s.operand(ANY, (1, 3))
    return s.let(s.pick(f"jnp.tile({x}, 2)", f"jnp.repeat({x}, 2, {s.axis(x)})"), x.exact)


@operation
def reshape(s):
    x = s.operand(ANY, (1, 3))
    *rest, last = x.shape
    shapes = [(*rest, n, last // n) for n in range(2, last) if last % n == 0] or [(*rest, 1, last)]
    if rest:
        shapes += [(*rest[:-1], rest[-1] * last), (*rest[:-1], last, rest[-1])]
        shapes += [(math.prod(rest), last)] * (len(rest) > 1)
    moved = s.let(f"{x}.reshape{s.pick(*shapes)}", x.exact)
    # Moving elements in between keeps the two reshapes from cancelling.
    if s.chance(0.6):
        return s.let(f"jnp.roll({moved}, 1, {s.pick(-1, 0, -1)}).reshape({x.shape})", x.exact)
    return moved


@operation
def transpose(s):
    x = s.operand(ANY, (2, 3))
    return s.let(f"jnp.swapaxes({x}, -1, -2)", x.exact)


@operation
def gather(s):
    x = s.operand(ANY, (1, 3))
    axis = s.axis(x)
    size, mode = x.shape[axis], s.pick("mode='clip'", "mode='fill', fill_value=1")
    match s.pick("fixed", "one", "window", "several", "each row", "table"):
        case "fixed":
            index = [s.between(-size, size + 1) for _ in range(s.between(1, 5))]
            source = f"jnp.take({x}, np.array({index}), {axis}, {mode})"
        case "one":
            source = f"{x}{_at(axis, s.index())}"
        case "window":
            source = f"lax.dynamic_slice_in_dim({x}, {s.index()}, {s.between(1, size)}, {axis})"
        case "several":
            source = f"jnp.take({x}, {s.index((s.size(),))}, {axis}, {mode})"
        case "each row":
            index = s.index((*x.shape[:-1], s.pick(1, x.shape[-1])))
            source = f"jnp.take_along_axis({x}, {index}, -1, {mode})"
        case "table":
            x = s.operand(ranks=(1, 2))
            table = s.constant((s.size(), x.shape[-1]), x.dtype)
            return s.let(f"({x} + {table}.at[{s.index(x.shape[:-1])}].get({mode})) / 2")
    return s.let(source, x.exact)


@operation
def scatter(s):
    x = s.operand((*INEXACT, "i32", "u8"), (1, 3))
    *rest, size = x.shape
    method, mode = s.pick("set", "add"), s.pick("", ", mode='drop'", ", mode='clip'")
    match s.pick("fixed", "one", "window", "several", "each row"):
        case "fixed":
            index, shape = f"..., {s.between(-size, size - 1)}", tuple(rest)
        case "one":
            index, shape = f"..., {s.index()}", tuple(rest)
        case "window":
            update = s.other((*rest, s.between(1, size)), x.dtype)
            return s.let(f"lax.dynamic_update_slice_in_dim({x}, {update}, {s.index()}, -1)")
        case "several":  # indices may repeat, and then which one `set` keeps is not defined
            count = s.between(1, 3)
            index, shape, method = f"..., {s.index((count,))}", (*rest, count), "add"
        case "each row":
            shape = x.shape[:1] + x.shape[2:]
            index = f"jnp.arange({shape[0]}), {s.index(shape[:1])}" if rest else f"{s.index()}"
            shape = shape if rest else ()
    update = s.other(shape, x.dtype)
    return s.let(f"{x}.at[{index}].{method}({update}{mode})" + " / 2" * (x.dtype in INEXACT))


@operation
def reduce(s):
    x = s.operand(ANY, (1, 3))
    axis = s.axis(x)
    if x.dtype in DISCRETE:
        forms = ("any({})", "all({})") if x.dtype == "bool" else ("max({})", "sum({}, i32)")
        return s.let(f"{x}.{s.pick(*forms).format(axis)}")
    along = f"axis={s.pick(axis, axis, axis, axis, None)}, keepdims=True"
    forms = [f"{x}.mean({along})", f"jnp.sum({x} * {x}, {axis}, keepdims=True) / {x.shape[axis]}"]
    if x.dtype in REAL:
        forms += [f"{x}.var({along})", f"jax.nn.softmax({x}, {axis})"]
        forms += [f"jnp.prod(jnp.cos({x} / 2), {axis}, keepdims=True)"]
    reduced = s.let(s.pick(*forms))
    return s.let(f"({x} - {reduced}) / 2") if s.chance(0.7) else reduced


@operation
def cumulative(s):
    x = s.operand((*INEXACT, "i32"), (1, 3))
    axis = s.axis(x)
    source = f"lax.cumsum({x}, {axis}, reverse={s.chance(0.3)})"
    return s.let(source if x.dtype == "i32" else f"{source} / {x.shape[axis]}")


def _ordered(s, x):
    """Values shaped like `x` that can be compared safely, and how large they get."""
    if s.chance(0.5):
        return s.other(x.shape, "f32", exact=True), 1
    return s.let(f"spread({x}, {s.index()})", reusable=False), 3 * x.shape[-1]


@operation
def argmax(s):
    x = s.operand(("f32",), (1, 3))
    (scores, scale), which = _ordered(s, x), s.pick("max", "min")
    best = s.let(f"{scores}.arg{which}(-1, keepdims=True).astype(i32)")
    extreme = f"{scores}.{which}(-1, keepdims=True) / {scale}"
    return s.let(f"({x} + {s.pick(f'jnp.take_along_axis({x}, {best}, -1)', extreme)}) / 2")


@operation
def sort(s):
    x = s.operand(("f32",), (1, 3))
    if s.wide:
        x = s.resize(x, (*x.shape[:-1], s.between(2, 8)))
    scores, scale = _ordered(s, x)
    if s.chance(0.5):
        return s.let(f"({x} + jnp.sort({scores}, descending={s.chance(0.3)}) / {scale}) / 2")
    order = s.let(f"jnp.argsort({scores}).astype(i32)")
    return s.let(f"jnp.take_along_axis({x}, {order}, -1)")


@operation
def product(s):
    x = s.operand(ranks=(1, 3))
    *rest, size = x.shape
    out = s.pick(size, s.width, s.size())
    match s.pick("weights", "transposed", "dot", "each row"):
        case "weights":
            source = f"{x} @ {s.constant((size, out), x.dtype)}"
        case "transposed":
            source = f"jnp.einsum('oi,...i->...o', {s.constant((out, size), x.dtype)}, {x})"
        case "dot":
            y = s.other(x.shape, x.dtype)
            return s.let(f"jnp.einsum('...i,...i->...', {x}, {y}) / {size}")
        case "each row":
            out = min(out, 5) if len(rest) > 1 else out
            source = f"jnp.einsum('...i,...io->...o', {x}, {s.outside((*x.shape, out), x.dtype)})"
    return s.let(f"{source} / {size**0.5:.1f}")


@operation
def solve(s):
    x = s.operand(("f32",), (1, 2))
    size = min(x.shape[-1], 4)
    x = s.resize(x, (*x.shape[:-1], size))
    noise = s.other(s.pick((size, size), (*x.shape, size)), "f32")
    # One element dominates each column, so that the choice of pivots is never close.
    coupling = f"jnp.tanh({noise} + {x}[..., None]) / {2 * size}"
    a = s.let(f"1.5 * jnp.eye({size}, dtype=f32) + {coupling}", reusable=False)
    pivoted, b = f"jnp.roll({a}, {s.between(0, 2)}, -2)", f"{x}[..., None]"
    factor = f"jnp.linalg.cholesky(({a} + {a}.mT) / 2)"
    return s.let(
        s.pick(
            f"jnp.linalg.solve({pivoted}, {b})[..., 0]",
            f"(jnp.linalg.inv({pivoted}) @ {b})[..., 0]",
            f"{x} * jnp.linalg.det({pivoted})[..., None] / {1.5**size}",
            f"({x} + jnp.linalg.slogdet({pivoted})[1][..., None] / {size}) / 2",
            f"jax.scipy.linalg.cho_solve(({factor}, True), {b})[..., 0]",
            f"jax.scipy.linalg.solve_triangular({a}, {b}, lower={s.chance(0.5)})[..., 0]",
        )
    )


@operation
def branch(s):
    x = s.operand()
    y = s.other(x.shape, x.dtype)
    branches = "lambda a, b: a * b", "lambda a, b: (a - b) / 2", "lambda a, b: b"
    rows = x.shape[:1] if s.chance(0.5) else ()
    if s.chance(0.5):
        chooser, call = s.other(rows, "bool"), f"lax.cond(i, {', '.join(branches[:2])}, a, b)"
    else:
        chooser, call = s.index(rows), f"lax.switch(i, [{', '.join(branches)}], a, b)"
    return s.let(f"{'jax.vmap' * bool(rows)}(lambda i, a, b: {call})({chooser}, {x}, {y})")


@operation
def inner_loop(s):
    x = s.operand(REAL, (1, 3))
    if s.chance(0.5):
        body = f"lambda i, a: jnp.sin(a / 2 + {s.other(x.shape, x.dtype)} * (i % 2 == 0))"
        return s.let(f"lax.fori_loop(0, {s.between(1, 4)}, {body}, {x})")
    body, along = "lambda a, b: ((a + b) / 2, a * b)", f"jnp.moveaxis({x}, -1, 0)"
    inner = f"lax.scan({body}, {x}[..., 0], {along}, reverse={s.chance(0.3)})"
    return s.let(f"jnp.moveaxis({inner}[1], 0, -1)")


@operation
def open_loop(s):
    """Its count of turns is exact, and its floats pass no derivative, since JAX has none."""
    x = s.operand(REAL)
    rows = x.shape[:1] if s.chance(0.7) else ()
    test, body = "lambda it: it[0] > 0", "lambda it: (it[0] - 2, jnp.cos(it[1]))"
    call = f"lambda n, a: lax.while_loop({test}, {body}, (n.astype(i32) % 7, a))[1]"
    counted = f"{'jax.vmap' * bool(rows)}({call})({s.index(rows)}, lax.stop_gradient({x}))"
    return s.let(f"({x} + {counted}) / 2")


def _counted(s, count):
    """Mixes in an integer function of the time, in the step or in a backward rule."""
    x, time = s.operand(REAL), s.unmapped_time()
    if "grad" in s.wrapper and s.chance(0.6):
        return s.let(f"scaled_in_rule({count}, {x}, {time})")
    return s.let(f"({x} + {count}({time}).astype({x.dtype}) / 4) / 2")


@operation
def guarded_while(s):
    return _counted(s, s.pick("turns_if_even", "odd_gcd"))


@operation_with_no_kernel
def guarded_callback(s):
    return _counted(s, "asked_if_even")


@operation_with_no_kernel
def spectrum(s):
    """An FFT or a long sort, of an input or for an output."""
    x = s.operand(("f32",), (1, 2))
    size, is_input = x.shape[-1], s.chance(0.5)
    source = s.input(x.shape, "f32") if is_input else x
    forms = [f"jnp.fft.fft({source}).real / {size}"]
    forms += [f"jnp.sort(jnp.tile(spread({source}, 1), 33))[..., ::33] / {3 * size}"] * (size < 6)
    result = s.let(s.pick(*forms), reusable=False)
    if not is_input:
        s.outputs.append(result)
    return s.let(f"({x} + {result}) / 2") if is_input else x


@operation
def large_numbers(s):
    """An offset that cancels, or a scale that is undone."""
    x = s.operand(("f32",))
    if s.chance(0.5):
        high, low = (s.input(x.shape, "f32", offset=2.0**12) for _ in range(2))
        return s.let(s.pick(f"({x} + ({high} - {low})) / 3", f"({x} + {high} - {low}) / 3"))
    large = s.input(s.broadcastable(x.shape), "f32", scale=1e17, offset=3e17)
    return s.let(s.pick(f"{x} * {large} / 4e17", f"{x} / {large} * 2e17"))


@operation
def rematerialised(s):
    x = s.operand(REAL)
    return s.let(f"jax.checkpoint(lambda a, b: jnp.sin(a * b))({x}, {s.other(x.shape, x.dtype)})")


def effect(s):
    where = s.pick("step", "tangent", "vmap" if s.wrapper == "jvp" else "backward", "vmap")
    return s.let(f"reported({s.operand(REAL)}, {s.unmapped_time()}, {where!r})")


@operation
def random_draw(s):
    x, kind = s.operand(), s.pick("key", "raw key")
    match s.pick("chain", "chain", "input", "folded"):
        case "chain":
            chain = s.carry((), kind)
            pair = s.let(f"jax.random.split({chain})")
            key, s.updates[chain.name] = f"{pair}[1]", f"{pair}[0]"
        case "input":
            key = s.input((), kind)
        case "folded":
            key = f"jax.random.fold_in({s.constant((), kind)}, {s.time()})"
    shape = s.broadcastable(x.shape)
    draws = [
        f"normal({key}, {shape}, 'float32') / 3",
        f"uniform({key}, {shape}, 'float32')",
        f"bernoulli({key}, np.float32(0.5), {shape})",
        f"randint({key}, {shape}, -2, 7, i32)",
        f"bits({key}, {shape}, u8)",
    ]
    return s.let(f"({x} + {s.cast(s.let(f'jax.random.{s.pick(*draws)}'), x.dtype)}) / 2")


@operation
def read_at_counter(s):
    x = s.operand(ranks=(0, 2))
    if s.chance(0.7):
        now = f"{s.constant((s.length, *x.shape), x.dtype)}[{s.time()}{s.pick('', '', ' - 1')}]"
    else:
        now = f"{s.constant((*x.shape, s.length), x.dtype)}[..., {s.time()}]"
    return s.let(f"({x} + {now}) / 2")


def _few_rows(s):
    """An operand that may get one more wide axis, and still fit a block."""
    x = s.operand(("f32",), (1, 2))
    return s.resize(x, (*(min(size, 5) for size in x.shape[:-1]), x.shape[-1]))


@wide_operation
def temporary_matrix(s):
    x = _few_rows(s)
    size = x.shape[-1]
    weights = s.constant((size, s.pick(size, s.size())))
    scores = s.let(f"{x}[..., :, None] + 2 * {weights}", reusable=False)
    if s.chance(0.5):
        return s.let(f"jax.nn.logsumexp({scores}, -2) - {math.log(size) + 0.6:.1f}")
    return s.let(f"(jax.nn.softmax({scores}, -2) * {x}[..., :, None]).sum(-2)")


@wide_operation
def max_plus(s):
    x = _few_rows(s)
    size = x.shape[-1]
    if s.chance(0.5):  # one addition rounds alike everywhere, so these ties are real
        left, right = (
            s.other(x.shape, "f32", exact=True),
            s.constant((size, s.pick(size, s.size()))),
        )
    else:
        left = f"jnp.tanh({x})"
        right = (
            f"-3 * ((7 * jnp.arange({size}) + jnp.arange({size})[:, None] + {s.index()}) % {size})"
        )
    options = s.let(f"{left}[..., :, None] + {right}", reusable=False)
    s.let(f"{options}.argmax(-2).astype(i32)")
    best = s.let(f"{options}.max(-2)")
    return s.let(f"({best} + {s.resize(x, best.shape)}) / 3")


@wide_operation
def convolution(s):
    x = s.operand(("f32",), (1, 2))
    count = s.between(2, 5)
    before = s.between(0, count - 1)
    return s.let(f"convolve({x}, {s.constant((count,))}, {before, count - 1 - before}) / {count}")


@wide_operation
def matrix_state(s):
    x = _few_rows(s)
    *rest, size = x.shape
    out = s.pick(size, s.size())
    state, query = s.carry((*x.shape, out), "f32"), s.other(x.shape, "f32")
    key, value = s.pick(x, s.other(x.shape, "f32")), s.other((*rest, out), "f32")
    read = "jnp.einsum('...k,...kv->...v', {}, {}) / " + str(round(size**0.75))
    if s.chance(0.5):  # the delta rule
        value = s.let(f"({value} - {read.format(key, state)}) / 2")
    after = s.let(
        f"0.5 * {state} + {key}[..., :, None] * {value}[..., None, :] / 2", reusable=False
    )
    s.updates[state.name] = after.name
    result = s.let(read.format(query, s.pick(state, after)))
    return s.let(f"({result} + {s.resize(x, result.shape)}) / 2")


@wide_operation
def masked_log_space(s):
    x = s.operand(("f32",), (1, 2))
    size = x.shape[-1]
    # One element always stays, so that no sum is empty.
    mask = s.let(f"{s.other(x.shape, 'bool')} | (jnp.arange({size}) == {s.index()} % {size})")
    masked = s.let(
        f"jnp.where({mask}, {x}, {s.pick('-jnp.inf', '-jnp.inf', -1e30)})", reusable=False
    )
    total = f"jax.nn.logsumexp({masked}, -1, keepdims=True)"
    forms = f"jnp.logaddexp({x}, jnp.roll({masked}, 1, -1)) / 2", f"({x} + {total} / 4) / 2"
    return s.let(s.pick(*forms, f"({x} + jax.nn.softmax({masked})) / 2"))


@wide_operation
def lattice(s):
    """As in CTC: states that no path has reached yet hold -inf."""
    x = s.operand(("f32",), (1, 2))
    alpha = s.carry(x.shape, "f32", f"jnp.full({x.shape}, -jnp.inf, f32).at[..., :2].set(0)")
    widths = [(0, 0)] * (len(x.shape) - 1) + [(1, 0)]
    shifted = f"jnp.pad({alpha}[..., :-1], {widths}, constant_values=-jnp.inf)"
    # The derivative of jnp.logaddexp is NaN where both sides are -inf.
    add = "jnp.logaddexp" if s.wrapper in ("nothing", "vmap") else "log_add"
    after = s.let(f"{add}({alpha}, {shifted}) + {x} - 0.5", reusable=False)
    s.updates[alpha.name] = after.name
    return s.let(f"({x} + jax.nn.softmax({after})) / 2")


# Carries beside the main one: each declares its own, and returns what writes their updates


def forwarded(s):
    kept = s.carry(s.shape(), s.pick(*s.floats, "i32"))
    s.pool.append(kept)
    return lambda: {kept: kept}


def swapped(s):
    shape, dtype = s.shape(), s.pick(*s.floats)
    first, second = s.carry(shape, dtype), s.carry(shape, dtype)
    s.pool += [first, second]
    return lambda: {first: second, second: s.pick(first, s.fit(s.current, second))}


def delayed(s):
    last = s.carry(s.shape(), s.pick(*s.floats))
    s.pool.append(last)
    return lambda: {last: s.input(last.shape, last.dtype)}


def running_sum(s):
    shape, dtype = s.pick((), s.shape()), s.pick(*s.floats)
    total = s.carry(shape, dtype, s.pick(None, f"jnp.zeros({shape}, {dtype})"))
    if s.chance(0.25):  # then it cannot leave the loop
        s.let(f"{total} / 6")
    return lambda: {total: f"{total} + {s.fit(s.current, total)}"}


def buffer(s):
    shape, dtype, is_last = s.shape()[:2], s.pick(*s.floats), s.chance(0.25)
    whole = (*shape, s.length) if is_last else (s.length, *shape)
    written = s.carry(whole, dtype, s.pick(None, f"jnp.zeros({whole}, {dtype})"))
    now = f"{'..., ' * is_last}{s.time()}"
    if s.chance(0.25) and not s.is_long:  # then it is more than an output
        s.let(f"{written}[{now} - 1] / 2")

    def updates():
        value = s.cast(s.resize(s.current, shape), dtype)
        by_lax = f"lax.dynamic_update_index_in_dim({written}, {value}, {s.time()}, {-is_last})"
        forms = [f"{written}.at[{now}].{method}({value})" for method in ("set", "set", "add")]
        return {written: s.pick(*forms, by_lax)}

    return updates


def discrete_state(s):
    state = s.carry(s.shape(), s.pick(*DISCRETE))
    s.pool.append(state)

    def updates():
        latest = [each for each in s.pool if each.dtype in DISCRETE and each != state][-1:]
        drive = s.fit(*latest, state) if latest else s.input(state.shape, state.dtype)
        forms = {"i32": "(3 * {} + {}) % 7", "u8": "5 * {} + {}", "bool": "{} ^ {}"}
        return {state: forms[state.dtype].format(state, drive)}

    return updates


def large_sum(s):
    """Its terms would cancel or overflow, if they were totalled before their arithmetic."""
    shape = s.pick((), s.shape())
    total = s.carry(shape, "f32")
    if s.chance(0.3):
        huge = s.input(shape, "f32", scale=5e37, offset=2.5e38)
        return lambda: {total: f"{total} + {huge} / {2 * s.length}"}
    high, low = (s.input(shape, "f32", offset=1e6) for _ in range(2))
    forms = f"({high} - {low})", f"({high} - {low}) * {s.constant(())}", f"({high} - 1e6) / 3"
    return lambda: {total: f"{total} + {s.pick(*forms)}"}


def ring(s):
    shape, size = s.shape()[:2], s.pick(2, 3, 17)
    written = s.carry((size, *shape), "f32")
    place = f"{s.time()} * {s.pick(1, 17)} % {size}"
    if size < 17 and s.chance(0.5):
        s.let(f"{written}[{place}] / 2")
    return lambda: {
        written: f"{written}.at[{place}].set({s.cast(s.resize(s.current, shape), 'f32')})"
    }


def histogram(s):
    bins, count = s.carry((s.pick(4, 18),), "f32"), s.between(1, 3)
    method = s.pick("add", "add", "max")

    def updates():
        exact = s.input((count,), "f32")  # A maximum is a hard decision.
        weights = s.cast(s.resize(s.current, (count,)), "f32") if method == "add" else exact
        return {bins: f"{bins}.at[{s.index((count,))}].{method}({weights}, mode='drop')"}

    return updates


SIDE_CARRIES = (
    *(forwarded, swapped, delayed, running_sum, buffer, discrete_state),
    *(large_sum, ring, histogram),
)


# Whole programs


def _write_state(s, count):
    """A carry, that many operations from it, and its update. It reads the state before, if any."""
    state = s.carry(s.shape(), s.pick(*s.floats))
    below = s.current or s.input(s.broadcastable(state.shape), state.dtype)
    s.pool += [below, state]
    s.current = s.let(f"({state} + {s.fit(below, state) if s.current else below}) / 2")
    for _ in range(count):
        write = s.pick(*(WIDE_OPERATIONS if s.wide and s.chance(0.4) else OPERATIONS))
        if "no kernel" in s.kinds and s.chance(0.06):
            write = s.pick(*OPERATIONS_WITH_NO_KERNEL)
        if "effect" in s.kinds and "effect" not in s.features:
            write = effect
        s.features.add(write.__name__.rstrip("_"))
        value = write(s)
        if value.dtype in INEXACT:
            s.current = value
    new = s.fit(s.current, state)
    forms = [f"0.5 * {state} + 0.5 * {new}", f"{state} + 0.25 * ({new} - {state})", f"0.9 * {new}"]
    forms += [f"jnp.tanh(0.5 * {state} + {new})"] * (state.dtype in REAL)
    s.current = s.let(s.pick(*forms))
    s.updates[state.name] = s.current.name
    return state


def _tuple(items):
    items = [str(each) for each in items]
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _write_loop(s):
    sides = s.random.sample(SIDE_CARRIES, s.pick(0, 1, 1, 2, 2))
    s.features |= {each.__name__ for each in sides}
    pending, count = [each(s) for each in sides], s.between(3, 8)
    if s.chance(0.25):
        s.features.add("stacked")
        _write_state(s, count // 2)
        count -= count // 2
    state = _write_state(s, count)
    for updates in pending:
        s.updates |= {carry.name: update for carry, update in updates().items()}

    outputs = s.outputs + s.random.sample(s.pool, s.between(0, 2)) + [s.current] * s.chance(0.6)
    names = s.random.sample(list(s.carries), len(s.carries))
    results = {f"ys[{i}]": False for i in range(len(outputs))}
    for i, name in enumerate(names):
        is_key = jnp.issubdtype(s.types[name].dtype, jax.dtypes.prng_key)
        results[f"jax.random.key_data(last[{i}])" if is_key else f"last[{i}]"] = name == state.name
    # Some results go unused, but the main state is always seen, in `ys` or at its end.
    if outputs[-1:] == [s.current] and s.chance(0.5):
        results = {each: each == f"ys[{len(outputs) - 1}]" for each in results}
    used = [each for each, is_needed in results.items() if is_needed or s.chance(0.75)]

    init, xs = _tuple(s.carries[name] for name in names), _tuple(s.inputs.values())
    body = [f"{_tuple(names)}, {_tuple(s.inputs)} = carry, x", *s.lines]
    body.append(f"return {_tuple(s.updates[name] for name in names)}, {_tuple(outputs)}")
    is_checkpointed = s.chance(0.12)
    s.features.update(["checkpointed step"] * is_checkpointed)
    return [
        f"def loop(scan, {', '.join(each.name for each in s.arguments)}):",
        *["    @jax.checkpoint"] * is_checkpointed,
        "    def step(carry, x):",
        *(f"        {line}" for line in body),
        f"    last, ys = scan(step, {init}, {xs}, length={s.length}, reverse={s.chance(0.3)})",
        f"    return {_tuple(used)}",
    ]


def _some(s, positions):
    return tuple(i for i in positions if s.chance(0.7)) or tuple(positions)


def _wrap(s):
    """The source of the wrapped loop, and its arguments."""
    if s.is_long:
        return "loop", tuple(each.draw() for each in s.arguments)
    floats = _some(s, [i for i, each in enumerate(s.arguments) if each.dtype in INEXACT])
    mapped = _some(s, range(len(s.arguments))) if "vmap" in s.wrapper else ()
    size = s.pick(s.batch, s.between(1, 4))
    args, axes = [], []
    for i, each in enumerate(s.arguments):
        arg = each.draw()
        axes.append(s.pick(0, 0, min(1, arg.ndim)) if i in mapped else None)
        if i in mapped:
            stack = jnp.stack if each.dtype == "key" else np.stack
            arg = stack([each.draw() for _ in range(size)], axes[-1])
        args.append(arg)
    by, over = f"{floats}, keep_results={s.chance(0.6)}", tuple(axes)
    sources = {
        "nothing": "loop",
        "grad": f"grad(loop, {by})",
        "jvp": f"jvp(loop, {floats})",
        "vmap": f"vmap(loop, {over})",
        "vmap of grad": f"vmap(grad(loop, {by}), {over})",
        "grad of vmap": f"grad(vmap(loop, {over}), {by})",
        "checkpoint under grad": f"grad(checkpoint(loop), {by})",
    }
    return sources[s.wrapper], tuple(args)


def random_step(seed, wide=False, length=None, kinds=("no kernel",)):
    """Consecutive seeds take the WRAPPERS in turn. `wide` has 9 to 70 features, not 1 to 5.

    With a `length`, the program has no wrapper and its arguments are only types. `kinds` may allow
    operations with "no kernel" off the carries' path, and ask for an "effect".
    """
    s = Step(seed, wide, length, kinds)
    loop = _write_loop(s)
    wrapped, args = _wrap(s)
    types = [
        f"# {each.name}: {each.dtype}{list(arg.shape)}"
        for each, arg in zip(s.arguments, args, strict=True)
    ]
    call = f"random_step({seed}, {wide}, {length}, {kinds})"
    source = "\n".join([f"# {call}", *types, *loop, f"function = {wrapped}"])
    scope = dict(SCOPE)
    exec(compile(source, f"<{call}>", "exec"), scope)
    features = frozenset(s.features)
    return Program(scope["function"], args, source, seed, s.wrapper, features, scope["loop"])
