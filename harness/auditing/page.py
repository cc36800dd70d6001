"""An audit's report.html: the module tree, as one file with no script."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import jinja2

from harness.auditing.judge import Judge
from harness.auditing.places import PHASES, Owner
from harness.auditing.tally import Entry, largest
from harness.model.result import Result
from harness.report.text import printable

_ASSETS = Path(__file__).with_name("assets")


@dataclass(eq=False)
class Group:
    """A module with those inside it, or one op in all modules."""

    name: str
    kind: str = ""
    own: list[Entry] = field(default_factory=list)
    children: dict[str, "Group"] = field(default_factory=dict)

    @cached_property
    def entries(self) -> list[Entry]:
        return [*self.own, *(entry for child in self.children.values() for entry in child.entries)]

    def total(self, count: str) -> int:
        return sum(getattr(each, count) for each in self.entries)

    @property
    def margin(self) -> float | None:
        return largest(*(each.margin for each in self.entries))

    @property
    def status(self) -> str:
        statuses = {each.status for each in self.entries}
        if "failed" in statuses or statuses == {"passed"}:
            return min(statuses)
        return (
            "partly" if "passed" in statuses else "inconclusive" if "inconclusive" in statuses else "skipped"
        )

    @property
    def references(self) -> list[str]:
        return sorted({name for each in self.entries for name in each.references})


def render(result: Result, judge: Judge) -> str:
    entries = sorted(judge.tally.values(), key=lambda each: PHASES.index(each.phase))
    by_op: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_op[entry.op].append(entry)
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.from_string(_asset("audit.html.j2")).render(
        result=result,
        failures=judge.failures,
        roots=list(_tree(judge.places.modules, entries)),
        ops=[Group(op, own=own) for op, own in sorted(by_op.items())],
        style=_asset("audit.css"),
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _tree(modules: Iterable[Owner], entries: Iterable[Entry]) -> Iterator[Group]:
    top = Group("")

    def group_of(owner: Owner) -> Group:
        group = top.children.setdefault(owner.root, Group(owner.root or "outside any module"))
        parts = owner.name.split(".") if owner.name else []
        for count, part in enumerate(parts, 1):
            group = group.children.setdefault(part, Group(".".join(parts[:count])))
        group.kind = owner.kind if parts else ""
        return group

    for owner in modules:
        group_of(owner)
    for entry in entries:
        group_of(entry.owner).own.append(entry)
    return (each for each in top.children.values() if each.entries)
