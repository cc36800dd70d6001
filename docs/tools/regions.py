"""A generated region of a page lies between `<!-- generated: NAME ARGUMENTS -->` and `<!-- end -->`."""

import re
from pathlib import Path

from docs.tools import api, checks, commands, findings, ops

DOCS = Path(__file__).parents[1]
REGION = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
WRITERS = {
    "api": api.entries,
    "api-table": api.summaries,
    "members": api.members,
    "checks": checks.checks,
    "variants": checks.variants,
    "task-variants": checks.task_variants,
    "allowances": checks.allowances,
    "commands": commands.commands,
    "pytest-options": commands.pytest_options,
    "ops": ops.ops,
    "defects": findings.defects,
}


def filled(page: str) -> str:
    def fill(region: re.Match[str]) -> str:
        name, *arguments = region[2].split()
        return f"{region[1]}\n{WRITERS[name](*arguments)}\n\n{region[3]}"

    return REGION.sub(fill, page)
