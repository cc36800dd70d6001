"""Reading the manual's pages, and following one as a user does."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def files(page):
    """A block whose first line is a comment with a file's name is that file."""
    named = (re.match(r"# (\w+\.\w+)\n", text) for text in blocks(page, "(?:python|toml)"))
    return {found[1]: found.string for found in named if found}


def script(page):
    """The page's other Python, in order."""
    return "\n".join(text for text in blocks(page) if text not in files(page).values())


def commands(page):
    """Each `$ harness ...  # exits N`: its arguments, its exit code, and text that it prints."""
    for command in "".join(blocks(page, "console")).split("$ harness ")[1:]:
        line, *shown = command.splitlines()
        printed = [text for line in shown if (text := line.strip().removesuffix("..."))]
        yield shlex.split(line, comments=True), int(line.rpartition("# exits ")[2]), printed
