"""Rewrites the parts of the manual that come from the code: `uv run python -m docs.generate`."""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pallas_ops as po
from pallas_ops._compiler.loop_ir.ops import CUSTOM_CALLS
from pallas_ops._compiler.row_ir import elementwise, indexing, points, rules
from pallas_ops._compiler.row_ir.decompositions import (
    bits,
    complex_math,
    control,
    expansions,
    linalg,
    matrices,
    ordering,
    qr,
    random,
    reductions,
    special,
    windows,
)
from pallas_ops.layers import equinox, nnx

from . import walkthrough

FOLDER = Path(__file__).parent
_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end of generated -->)", re.DOTALL)
_CONTROL = ("cond", "scan", "while")
_SECTIONS = {
    "Loops": "fuse explain compare scan leaky_rnn",
    "Recurrent layers": "lstm gru rnn_tanh rnn_relu rnn_params",
    "Other operators": "mm_bf16 bmm_bf16 kron kron_matmul feature_dropout feature_dropout_",
    "Backends": "autotune UnsupportedError",
}


class _Source(str):
    def __repr__(self) -> str:
        return self


def _signature(name: str, function: Callable[..., Any]) -> str:
    """Without annotations, which the descriptions say more plainly."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        default = each.default
        if default is not each.empty and callable(default):
            default = _Source(f"jnp.{default.__name__}")
        if each.name != "self":
            parameters.append(each.replace(annotation=each.empty, default=default))
    line = f"{name}{inspect.Signature(parameters)}".replace("'", '"')
    return "\n".join(textwrap.wrap(line, 100, subsequent_indent="    "))


def _markdown(docstring: str) -> Iterator[str]:
    for paragraph in docstring.split("\n\n"):
        heading, _, rest = paragraph.partition("\n")
        if heading == "Args:":
            entries = re.split(r"\n(?! )", textwrap.dedent(rest))
            pairs = (" ".join(entry.split()).split(": ", 1) for entry in entries)
            yield _table(("Argument", "Meaning"), ((f"`{name}`", text) for name, text in pairs))
        elif heading == "Returns:":
            yield f"Returns: {' '.join(rest.split())}"
        else:
            yield paragraph


def _table(columns: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    heading, *lines = (f"| {' | '.join(row)} |" for row in (columns, *rows))
    return "\n".join([heading, "|---" * len(columns) + "|", *lines])


def _entry(title: str, name: str, function: Any, docstring: str | None = None) -> Iterator[str]:
    yield f"### {title}"
    if function is not po.UnsupportedError:
        called = function.__init__ if inspect.isclass(function) else function
        yield f"```\n{_signature(name, called)}\n```"
    yield from _markdown(docstring or inspect.getdoc(function))


def _api() -> Iterator[str]:
    lstm_arguments = "Args:" + inspect.getdoc(po.lstm).split("Args:")[1].split("\n\n")[0]
    for section, names in _SECTIONS.items():
        yield f"## {section}"
        for name in names.split():
            docstring = inspect.getdoc(getattr(po, name))
            if name != "lstm" and lstm_arguments in docstring:
                summary = docstring.split("Arguments, layouts")[0]
                docstring = f"{summary}The other arguments are those of [`lstm`](#lstm)."
            yield from _entry(name, f"po.{name}", getattr(po, name), docstring)
    method = "is_backend_supported"
    yield from _entry(method, f"po.<operator>.{method}", po.scan.is_backend_supported)
    for module in nnx, equinox:
        short = module.__name__.split(".")[-1]
        yield from (f"## {module.__name__}", inspect.getdoc(module))
        for name in "RNN", "GRU", "LSTM":
            yield from _entry(f"{short}.{name}", name, getattr(module, name))
        yield from _entry(f"Calling a recurrent {short} layer", "layer", module.LSTM.__call__)
        yield from _entry(f"{short}.FeatureDropout", "FeatureDropout", module.FeatureDropout)
        yield from _entry(
            f"Calling {short}.FeatureDropout", "layer", module.FeatureDropout.__call__
        )


def _operations() -> Iterator[str]:
    """A primitive that two tables share is listed under the first kind."""
    direct = rules.RULES
    remaining = {*direct, *expansions.RULES, *random.RULES, *CUSTOM_CALLS, *_CONTROL}
    remaining -= {"constant", "pallas_ops_active", "raw_bits", "vote"}  # the compiler's own
    remaining -= points.RULES.keys()
    side, taps = matrices.MAX_SIZE, windows.MAX_TAPS
    kinds = {
        "Special functions": (special.RULES, ""),
        "Moves": ([*(name for name in direct if direct[name].is_move), "tile"], ""),
        "Indexing": (indexing.RULES, "No `.at[].apply`"),
        "Linear algebra": ([*linalg.RULES, "custom_linear_solve"], f"Matrices to {side}x{side}"),
        "QR": (qr.RULES, f"{side} on the shorter side, and {qr.MAX_ELEMENTS:,} elements"),
        "Windows": (windows.RULES, f"{taps} taps"),
        "Ordering": (
            ordering.RULES,
            f"Sorts of {ordering.MAX_SORTED:,} elements, or 256 with gradients",
        ),
        "Random numbers": (
            [*random.RULES, *(name for name in bits.RULES if "x32" in name)],
            "Threefry keys",
        ),
        "Products": (
            ["dot_general"],
            "65,536 terms for each row, unless on tensor cores or in strips",
        ),
        "Reductions": (
            [*reductions.RULES, *(direct.keys() - elementwise.RULES.keys())],
            "",
        ),
        "Control and calls": (
            [*control.RULES, *CUSTOM_CALLS, *_CONTROL],
            "[Branches](scan.md#branches) are real only if they are costly",
        ),
        "Elementwise": (remaining, ""),
    }
    rows = []
    for kind, (names, limit) in kinds.items():
        taken = sorted(remaining.intersection(names))
        rows.append((kind, _listed(taken), limit))
        remaining.difference_update(taken)
    yield _table(("Kind", "Primitives", "Limit"), [rows[-1], *rows[:-1]])
    yield (
        "Complex numbers take the moves, sums, products and comparisons for equality, and these "
        f"functions: {_listed(sorted([*complex_math.FUNCTIONS, 'abs', 'conj', 'imag', 'real']))}."
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    parts = {FOLDER / "api.md": _api(), FOLDER / "will-it-fuse.md": _operations()}
    parts[FOLDER / "architecture.md"] = walkthrough.blocks()
    return {page: _filled(page.read_text("utf-8"), blocks) for page, blocks in parts.items()}


def _filled(text: str, blocks: Iterable[str]) -> str:
    return _GENERATED.sub(lambda _: "\n\n".join(blocks) + "\n", text)


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
