"""An audit's report.html: the module tree, as one file."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import jinja2
import torch

from harness.auditing.call_sites import PHASES, Owner
from harness.auditing.scheduler import Scheduler
from harness.auditing.tally import Entry, total
from harness.model.result import Result
from harness.report.results_file import platform_versions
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

    @cached_property
    def total(self) -> Entry:
        return total(self.entries)

    @property
    def status(self) -> str:
        some_did_not = any(entry.status != "passed" for entry in self.entries)
        return "partly" if self.total.status == "passed" and some_did_not else self.total.status


def render(result: Result, remarks: list[str], scheduler: Scheduler) -> str:
    entries = sorted(scheduler.entries.values(), key=lambda entry: PHASES.index(entry.phase))
    ops = {op: Group(op) for op in sorted({entry.op for entry in entries})}
    for entry in entries:
        ops[entry.op].own.append(entry)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    script = (_ASSETS / "audit.js").read_text(encoding="utf-8")
    return environment.get_template("audit.html.j2").render(
        result=result,
        remarks=remarks,
        failures=scheduler.failures,
        roots=_tree(scheduler.sites.owners.values(), entries),
        ops=ops.values(),
        date=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        versions=_versions(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _versions() -> dict[str, str]:
    versions = {"torch": torch.__version__, **platform_versions()}
    return versions | ({"GPU": torch.cuda.get_device_name()} if torch.cuda.is_initialized() else {})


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
