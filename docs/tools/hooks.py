"""MkDocs hooks. The pages are written to be read in the repository, and these fit them to the site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
OUTSIDE = re.compile(r"\[([^\]]*)\]\(\.\./([^)#]*)(#[^)]*)?\)")
DOCSTRING = re.compile(r"<!-- (::: \S+) -->.*?<!-- /::: -->", re.DOTALL)


def on_files(files: Files, config: Any) -> Files:
    """Add the README, the changelog, and each other file outside docs/ that a page links to."""
    linked = {
        link[2] for page in files.documentation_pages() for link in OUTSIDE.finditer(page.content_string)
    }
    for name in sorted({"README.md", "CHANGELOG.md", *linked}):
        if (ROOT / name).is_file():
            files.append(File.generated(config, name, content=(ROOT / name).read_text()))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def inside(link: re.Match[str]) -> str:
        # The site has no page for a folder.
        return link[1] if (ROOT / link[2]).is_dir() else f"[{link[1]}]({link[2]}{link[3] or ''})"

    if page.file.generated_by:
        return markdown.replace("](docs/", "](")
    # In a table's code, GitHub needs a pipe escaped, and MkDocs would show the backslash.
    markdown = re.sub(r"`[^`\n]*`", lambda code: code[0].replace(r"\|", "|"), markdown)
    return DOCSTRING.sub(r"\1", OUTSIDE.sub(inside, markdown))
