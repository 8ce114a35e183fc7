"""Saves a run as JSON and Markdown, and reads it back."""

import dataclasses
import json
from pathlib import Path

from . import tables
from .results import Row, Run, Settings


def write(folder: Path, run: Run) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    texts = {
        "results.json": json.dumps(dataclasses.asdict(run), indent=1),
        "results.md": tables.render(tables.of_run(run)),
    }
    for name, text in texts.items():
        # By renaming, so that a run which is killed leaves whole files.
        draft = folder / f"{name}.part"
        draft.write_text(text, "utf-8")
        draft.replace(folder / name)


def read(folder: Path) -> Run:
    run = json.loads((folder / "results.json").read_text())
    rows = [Row(**row) for row in run["rows"]]
    return Run(Settings(**run["settings"]), run["machine"], rows, run["cpu"])
