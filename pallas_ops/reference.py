"""Loads the checkout's `reference/` folder as `pallas_ops.reference`.

The link of the same name is how type checkers find that folder. A checkout on Windows or from a zip
has no links, and then Python imports this file. A wheel holds the folder itself, and neither.
"""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location(
    __name__, Path(__file__).parent.parent / "reference" / "__init__.py"
)
assert _spec is not None and _spec.loader is not None
sys.modules[__name__] = _package = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_package)
