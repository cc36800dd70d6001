"""The docs' code runs, their links lead somewhere, and their lists are whole."""

import re
from pathlib import Path

import pytest

import harness
from harness import engine
from harness.backends import known_issues
from harness.model.settings import CHECKS
from tests.verdicts import raises_failure

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]


@pytest.mark.parametrize("page", [DOCS / "check.md", DOCS / "audit.md"], ids=lambda page: page.name)
def test_the_first_example_passes(page):
    names = {}
    exec(blocks(page)[0], names)
    assert names["result"].status == "passed"


def test_the_readme_finds_its_bug_and_passes_a_sound_kernel():
    bug, kernel, *_ = blocks(ROOT / "README.md")
    names = {"my_softmax": lambda x, dim: x.softmax(dim)}
    with raises_failure() as raised:
        exec(bug, names)
    headline, _, _, *causes, _ = blocks(ROOT / "README.md", "text")[0].splitlines()
    assert all(line in f"VerificationError: {raised.value}" for line in (headline, *causes))
    exec(kernel, names)
    assert names["result"].status == "passed"


@pytest.mark.slow
def test_every_example_of_check_passes_without_a_warning(recwarn):
    exec("\n".join(blocks(DOCS / "check.md")), {})
    assert not [each.message for each in recwarn if each.filename == "<string>"]


def test_the_example_of_cases_is_collected_and_passes(project):
    project.write("test_cube.py", blocks(DOCS / "cases.md")[0])
    code, text = project.pytest("test_cube.py")
    assert code == 0 and "9 passed" in text


def test_the_example_of_a_known_issue_is_read(tmp_path):
    (tmp_path / "known.toml").write_text(blocks(DOCS / "suite.md", "toml")[0])
    assert len(known_issues.read(tmp_path / "known.toml")) == 1


def test_every_public_name_and_every_variant_is_listed():
    interface, checks = ((DOCS / name).read_text() for name in ("interface.md", "variants.md"))
    assert not [name for name in harness.__all__ if not re.search(rf"[`.]{name}`", interface)]
    variants = [name for check in CHECKS for name in getattr(engine.check_named(check), "VARIANTS", ())]
    assert not [name for name in (*CHECKS, *variants) if f"`{name}`" not in checks]
