"""A comparison's report.html: each layer's error against its bound, step by step. It has no script."""

import math
from pathlib import Path
from typing import NamedTuple

import jinja2

from harness.comparing.findings import CHECKS, Findings
from harness.model.result import Result
from harness.report.text import printable

# The axis runs over these powers of ten of the bound.
_LOWEST, _HIGHEST = -3, 3


class Bar(NamedTuple):
    step: int
    margin: float
    status: str

    @property
    def length(self) -> float:
        """In percent of the axis."""
        power = min(max(math.log10(max(self.margin, 1e-30)), _LOWEST), _HIGHEST)
        return round(100 * (power - _LOWEST) / (_HIGHEST - _LOWEST), 1)


def render(result: Result, findings: Findings) -> str:
    plots: dict[str, dict[tuple[int, str], dict[int, Bar]]] = {}
    for step, kind, pair, margin, stats in findings.measures:
        status = "failed" if stats.wrong is not None else "passed" if stats.could_have_failed else "skipped"
        layer = pair.theirs.model, pair.owner[1] or pair.name
        bars, bar = plots.setdefault(CHECKS[kind], {}).setdefault(layer, {}), Bar(step, margin, status)
        # A layer shows its worst tensor, of those that prove something.
        bars[step] = max(bars.get(step, bar), bar, key=lambda x: (x.status != "skipped", x.margin))
    here = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([here / "assets", here.parent / "report/assets"]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    # Errors between runs that cannot be compared mean nothing.
    shown = {} if findings.incomparable else plots
    return environment.get_template("compare.html.j2").render(result=result, plots=shown)
