"""What `harness check` says of one solution. docs/reports.md lists the keys of its record."""

from dataclasses import dataclass, field, replace
from typing import Any

from harness.model.result import Result
from harness.model.tree import map_leaves
from harness.report.text import printable

FORMAT = 1


def escaped(record: dict[str, Any]) -> dict[str, Any]:
    """A solution's words may hold half a surrogate pair, which no worker can send and few parsers read."""
    return dict(map_leaves(lambda leaf, _: printable(leaf) if isinstance(leaf, str) else leaf, record))


@dataclass
class Verdict:
    task: str
    solution: str
    # "passed", "failed", "inconclusive", or "error" if the files or the options are at fault.
    status: str = "error"
    message: str = ""
    dtype: str | None = None
    device: str | None = None
    # "checked", "partial", "absent" or "not checked".
    gradient: str = "not checked"
    only_task_ops: bool | None = None
    overrides: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # A sentence for each thing that was not compared, with the flag that supplies or waives it.
    unproved: list[str] = field(default_factory=list)
    result: Result | None = None

    @property
    def exit_code(self) -> int:
        return {"passed": 0, "failed": 1}.get(self.status, 2)

    def to_json(self) -> dict[str, Any]:
        own = {key: value for key, value in vars(self).items() if key != "result"}
        result = self.result
        record = {
            "format": FORMAT,
            **own,
            "exit_code": self.exit_code,
            "margin": result and result.margin,
            "hint": result and result.hint,
            "saved": result and result.saved,
            "checks": {name: outcome.to_json() for name, outcome in result.checks.items()} if result else {},
        }
        return escaped(record)

    def __str__(self) -> str:
        lines = [
            f"{self.status.upper()} {self.message or f'{self.solution}, in {self.dtype} on {self.device}'}"
        ]
        if self.result and self.status == "passed":
            lines += str(replace(self.result, notes=[], warnings=self.unproved)).splitlines()[1:]
        return printable("\n".join([*lines, *(f"  note: {note}" for note in self.notes)]))
