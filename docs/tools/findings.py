"""How many defects each page of findings shows."""

import re
from collections import Counter
from pathlib import Path

from docs.tools.markdown import table

DOCS = Path(__file__).parents[1]
# By the start of a heading, the column that counts the findings under it. Other headings hold no defects.
KINDS = {
    "Wrong gradients": "wrong derivatives",
    "Wrong higher": "wrong derivatives",
    "Wrong second": "wrong derivatives",
    "Collectives": "wrong derivatives",
    "Wrong outputs": "wrong outputs",
    "Lost precision": "lost precision",
    "Half precision": "lost precision",
    "Exceptions": "errors and crashes",
    "Invalid input": "errors and crashes",
    "Crashes": "errors and crashes",
}


def counted(page: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for section in page.split("\n## ")[1:]:
        heading, found = section.partition("\n")[0], section.count("\n### ")
        if found and heading != "Conventions":
            kinds = [kind for start, kind in KINDS.items() if heading.startswith(start)]
            if not kinds:
                raise ValueError(f"no column counts the findings under {heading!r}: add it to KINDS")
            counts[kinds[0]] += found
    return counts


def defects() -> str:
    columns, rows = list(dict.fromkeys(KINDS.values())), []
    for page in DOCS.glob("findings*.md"):
        counts = counted(text := page.read_text())
        (subject,) = re.findall(r"\A# Findings in (.*)", text)
        rows.append([f"[{subject}]({page.name})", counts.total(), *(counts[kind] for kind in columns)])
    return table(["in", "defects", *columns], sorted(rows, key=lambda row: (-row[1], row[0])))
