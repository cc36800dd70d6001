"""An audit's report.html: the module tree, as one file with no script."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import jinja2

from harness.auditing.call_sites import PHASES, Owner
from harness.auditing.scheduler import Scheduler
from harness.auditing.tally import Entry, total
from harness.model.result import Result
from harness.report.text import printable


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

    @cached_property
    def total(self) -> Entry:
        return total(self.entries)

    @property
    def status(self) -> str:
        some_did_not = any(entry.status != "passed" for entry in self.entries)
        return "partly" if self.total.status == "passed" and some_did_not else self.total.status


def render(result: Result, scheduler: Scheduler) -> str:
    entries = sorted(scheduler.entries.values(), key=lambda entry: PHASES.index(entry.phase))
    ops = {op: Group(op) for op in sorted({entry.op for entry in entries})}
    for entry in entries:
        ops[entry.op].own.append(entry)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("assets")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    roots = _tree(scheduler.sites.owners.values(), entries)
    template = environment.get_template("audit.html.j2")
    return template.render(result=result, failures=scheduler.failures, roots=roots, ops=ops.values())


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
    return (root for root in top.children.values() if root.entries)
