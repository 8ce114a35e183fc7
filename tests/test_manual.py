"""The manual says what the code does."""

import inspect
import re

import pytest

import pallas_ops as po
from docs import generate
from pallas_ops.layers import equinox, nnx
from perf import manual

from .support import ROOT

pytestmark = pytest.mark.uninterpreted
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SOLVERS = {"blackjax", "diffrax", "numpyro", "optimistix"}  # Their snippets come last on a page.
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_snippets_run(page, tmp_path, monkeypatch):
    scope = {"__name__": "snippet"}
    monkeypatch.chdir(tmp_path)
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        for library in SOLVERS.intersection(re.findall(r"^import (\w+)", snippet, re.MULTILINE)):
            pytest.importorskip(library)
        exec(compile(snippet, page.name, "exec"), scope)


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings}


def test_generated_pages_are_current():
    stale = [page.name for page, text in generate.pages().items() if page.read_text() != text]
    assert not stale, "run `python -m docs.generate`"


def test_the_summaries_agree_with_the_tables():
    pages = manual.pages(ROOT, manual.recorded(ROOT))
    stale = [page.name for page, text in pages.items() if page.read_text("utf-8") != text]
    assert not stale, "run `python -m perf --update-docs`"


def test_every_page_is_linked_from_an_index():
    linked = {
        (index.parent / name).resolve()
        for index in (ROOT / "README.md", ROOT / "docs/performance.md")
        for name in re.findall(r"^\| \[.*?\]\((.*?)\)", index.read_text("utf-8"), re.MULTILINE)
    }
    assert {page.resolve() for page in PAGES[1:]} <= linked


def test_every_public_name_and_argument_is_documented():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    layers = [getattr(module, name) for module in (nnx, equinox) for name in module.__all__]
    functions = {name: getattr(po, name) for name in po.__all__ if name != "reference"}
    assert all(f"### {name}\n" in page for name in functions)
    del functions["UnsupportedError"]
    documented = [(it, it) for it in (*functions.values(), po.kron.is_backend_supported)]
    documented += [(layer, layer.__init__) for layer in layers]
    documented += [(layer.__call__, layer.__call__) for layer in layers]
    for owner, function in documented:
        described = set(re.findall(r"^    (\w+)[:=]", inspect.getdoc(owner), re.MULTILINE))
        assert set(inspect.signature(function).parameters) - {"self"} <= described, owner


def test_the_reasons_that_the_manual_quotes_can_be_given():
    tables = (ROOT / "docs/will-it-fuse.md").read_text("utf-8").split("| The reason says")[1:]
    lines = [line for table in tables for line in table.split("\n\n")[0].splitlines()[2:]]
    cells = [line.split(" | ")[0][2:] for line in lines]
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("pallas_ops/**/*.py"))
    phrases = [phrase.strip() for cell in cells for phrase in re.split("[,…]", cell)]
    assert len(phrases) > 30
    assert [phrase for phrase in phrases if phrase not in source] == []
