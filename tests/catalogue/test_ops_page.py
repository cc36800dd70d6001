"""docs/ops.md says what the catalogue holds."""

import runpy
from pathlib import Path

from tests.catalogue.inventory import OPS

DOCS = Path(__file__).parents[2] / "docs"


def test_ops_page_is_current():
    generated = runpy.run_path(str(DOCS / "generate_ops.py"))["page"]()
    assert not [name for name in OPS if f"| `{name}(" not in generated]
    assert (DOCS / "ops.md").read_text() == generated, "run: python docs/generate_ops.py"
