"""The docs' code runs, their links lead somewhere, they are short, and their generated parts are current."""

import re

import pytest

import harness
from docs.tools.regions import REGION, filled
from harness import engine
from harness.backends import known_issues
from harness.model.allowances import ALLOWANCES
from harness.model.settings import CHECKS
from tests.catalogue.inventory import OPS
from tests.pages import DOCS, ROOT, blocks, commands, files, script
from tests.verdicts import raises_failure

PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
MOST_WORDS = 18_000


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]


def test_the_generated_parts_are_current():
    stale = [page.name for page in PAGES if filled(page.read_text()) != page.read_text()]
    assert not stale, "run: make reference"


def test_the_manual_is_short():
    written = (REGION.sub("", page.read_text()) for page in PAGES if not page.name.startswith("findings"))
    assert sum(bool(re.search(r"\w", word)) for text in written for word in text.split()) <= MOST_WORDS


@pytest.mark.parametrize(("page", "at"), [("check.md", 0), ("audit.md", 1)])
def test_the_first_call_passes(page, at):
    exec(blocks(DOCS / page)[at], names := {})
    assert names["result"].status == "passed"


def test_the_readme_finds_its_bug():
    with raises_failure() as raised:
        exec(script(ROOT / "README.md"), {})
    shown = [line for line in blocks(ROOT / "README.md", "text")[0].splitlines() if line.strip() != "..."]
    assert shown and all(line in f"VerificationError: {raised.value}" for line in shown)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["check.md", "functions.md"])
def test_every_example_of_check_passes_without_a_warning(page, recwarn):
    exec(script(DOCS / page), {})
    assert not [each.message for each in recwarn if each.filename == "<string>"]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["audit.md", "compare.md", "backends.md", "ci.md"])
def test_the_commands_of_a_how_to_do_what_it_shows(page, project):
    for name, text in (files(DOCS / "backends.md") | files(DOCS / page)).items():
        project.write(name, text)
    for arguments, exit_code, printed in commands(DOCS / page):
        # A worker would import torch again.
        code, text = project.run(*arguments[1:]) if arguments[0] == "run" else project.harness(*arguments)
        assert code == exit_code and all(line in text for line in printed), text


def test_the_example_of_cases_is_collected_and_passes(project):
    project.write("test_cube.py", blocks(DOCS / "cases.md")[0])
    code, text = project.pytest("test_cube.py")
    assert code == 0 and "9 passed" in text


def test_the_example_of_a_known_issue_is_read(tmp_path):
    (tmp_path / "known.toml").write_text(blocks(DOCS / "suite.md", "toml")[0])
    assert len(known_issues.read(tmp_path / "known.toml")) == 1


def test_every_public_name_variant_and_allowance_is_listed():
    def text_of(*names):
        return "".join((DOCS / f"{name}.md").read_text() for name in names)

    interface, reference = text_of("interface"), text_of("api", "cases", "helpers")
    assert not [name for name in harness.__all__ if not re.search(rf"[`.]{name}`", interface)]
    assert not [name for name in harness.__all__ if not re.search(rf"(`|### ){name}[`(\n]", reference)]
    variants = [name for check in CHECKS for name in engine.variants_of(check)]
    assert not {*CHECKS, *variants} - set(text_of("checks").split("`"))
    assert re.findall(r"^\| `([\w-]+)` ", text_of("allowances"), re.MULTILINE) == list(ALLOWANCES)


def test_every_op_is_listed():
    page = (DOCS / "ops.md").read_text()
    assert not [name for name in OPS if f"| `{name}(" not in page]
