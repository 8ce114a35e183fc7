"""Lowers the benchmark's cases at two commits, with no GPU, and says which kernels differ.

A case that lowers to the same program needs no new test or timing on a GPU.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
SAME = "the same"

type Digests = dict[str, dict[str, Any]]  # by case, as `digests.py` prints them


def digests_at(commit: str | None, pattern: str) -> Digests:
    """Without a commit, those of the working tree."""
    with tempfile.TemporaryDirectory() as folder:
        if commit:
            archive = _output("git", "archive", "--end-of-options", commit, cwd=ROOT)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
        checkout, script = Path(folder) if commit else ROOT, Path(__file__).with_name("digests.py")
        # Source lines would differ between any two checkouts.
        settings = {"JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0", "TRITON_DISABLE_LINE_INFO": "1"}
        settings |= {"PYTHONPATH": str(checkout), "JAX_PLATFORMS": "cpu"}
        settings |= {"PALLAS_OPS_CACHE_DIR": folder}
        command = sys.executable, "-P", str(script), pattern
        return json.loads(_output(*command, cwd=checkout, env=os.environ | settings))


def _output(*command: str, **options: Any) -> bytes:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def difference(old: dict[str, Any] | None, new: dict[str, Any] | None) -> str:
    if old is None or new is None:
        return "added" if new else "removed"
    if "error" in old or "error" in new:
        return f"fails: {new['error']}" if "error" in new else "no longer fails"
    if old == new:
        return SAME
    if old["kernels"] == new["kernels"]:
        return "the same kernels, in another program"
    changed = [i for i, each in enumerate(new["kernels"], 1) if each not in old["kernels"]]
    counts = f"{len(old['kernels'])} kernels became {len(new['kernels'])}"
    return f"{counts}, of which these differ: {', '.join(map(str, changed)) or 'none'}"


def main() -> int:
    parser = argparse.ArgumentParser("python -m perf.changed", description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another (default: the working tree)")
    parser.add_argument("--cases", default="", help='a regular expression for "table case"')
    options = parser.parse_args()
    try:
        with ThreadPoolExecutor() as pool:
            old, new = pool.map(digests_at, [options.old, options.new], [options.cases] * 2)
    except subprocess.CalledProcessError as error:
        parser.error(str(error))
    if not (found := {title: difference(old.get(title), new.get(title)) for title in old | new}):
        parser.error(f"no case matches {options.cases!r}")
    changed = {title: text for title, text in found.items() if text != SAME}
    for title, text in changed.items():
        print(f"{title}: {text}")
    print(f"{len(found) - len(changed)} of {len(found)} cases lower to the same program")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
