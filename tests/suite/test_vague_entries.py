"""An entry that does not say how an item fails turns nothing green, and is printed in a form that does."""

import html
import re
from pathlib import Path

import pytest

from tests.suite.project import CUBES

ENTRY = '[[issue]]\nop = "cube"\ncase = "{}"\ndtype = "*"\ncheck = "{}"\nreason = "16 for \\"8\\""\n'
WRONG = ENTRY.format("wrong*", "*")
KNOWN = (*CUBES, "--known", "known.toml")
PYTEST = ("my_cases.py", "--harness-backend=kernels.py:Cubes", "--harness-known=known.toml")


def printed_entry(text):
    return re.findall(r"^\[\[issue]]\n.*?^reason = .*?\n", text, re.DOTALL | re.MULTILINE)[-1]


@pytest.mark.parametrize(
    ("header", "rest"),
    [
        ("\ufeffformat = 1\r\n", "intermittent = true"),
        pytest.param("", "symptoms = [{ tensor = '*' }, { message = '*' }]", marks=pytest.mark.slow),
    ],
)
def test_the_run_exits_2_and_prints_an_entry_that_excuses_this_failure_alone(project, header, rest):
    project.fate("fine", "wrong")
    project.write("known.toml", header + WRONG + rest)
    code, text = project.run(*KNOWN)
    assert (code, project.statuses()["wrong"]) == (2, "failed"), text
    entry = printed_entry(text)
    for name in ("summary.md", "junit.xml"):
        assert entry.strip() in html.unescape(Path("reports", name).read_text())
    assert project.run(*KNOWN, "--resume").code == 2
    project.write("known.toml", header + entry)
    assert (project.run(*KNOWN).code, project.statuses()["wrong"]) == (0, "known")
    project.write("known.toml", header + entry.replace("size = 1.5", "size = 0.5"))
    assert project.run(*KNOWN).code == 1


def test_another_failure_beside_it_exits_1(project):
    project.fate("wrong", "wrong2")
    project.write("known.toml", ENTRY.format("wrong", "*"))
    code, text = project.run(*KNOWN)
    assert (code, "symptoms" in printed_entry(text)) == (1, True), text


def test_merged_shards_exit_2_and_print_one_entry(project):
    project.fate("wrong", "wrong2")
    project.write("known.toml", WRONG)
    assert [project.run(*KNOWN, "--shard", f"{i}/2", "--out", f"shards/{i}").code for i in (1, 2)] == [2, 2]
    code, text = project.harness("report", "shards")
    assert (code, text.count("[[issue]]")) == (2, 1), text


def test_plain_pytest_fails_also_when_resumed(project):
    project.fate("fine", "wrong")
    project.write("known.toml", WRONG)
    for more in ([], ["--harness-resume"]):
        code, text = project.pytest(*PYTEST, "--harness-level=quick", *more)
        assert (code, "symptoms" in printed_entry(text)) == (1, True), text


@pytest.mark.parametrize(("device", "status"), [("CPU", "known"), ("gpu", "failed")])
def test_a_device_matches_in_any_case_or_the_failure_says_why_not(project, device, status):
    project.fate("wrong")
    symptoms = "[{ tensor = 'Output', size = 2 }, { tensor = 'gradient of x', size = 2 }]"
    project.write("known.toml", f"{WRONG}device = '{device}'\nsymptoms = {symptoms}")
    text = project.run(*KNOWN).text
    assert project.statuses() == {"wrong": status}
    assert ("is only for the device 'gpu', not 'cpu'" in text) == (status == "failed")


@pytest.mark.slow
def test_an_entry_for_a_crash_excuses_only_a_crash_in_its_check(project):
    project.fate("fine", "abort", "abort2", "poison", "wrong")
    checks = {"fine": "*", "abort": "gradient", "abort2": "layout", "poison": "*", "wrong": "*"}
    project.write("known.toml", "".join(ENTRY.format(*each) + "crashes = true\n" for each in checks.items()))
    text = project.run(*KNOWN[:3], *KNOWN[-2:]).text
    assert project.statuses() == {
        **{"fine": "passed", "abort": "known", "abort2": "crashed"},
        **{"poison": "known", "wrong": "failed"},
    }, text
    assert "entry 1" in project.results()["fine"]["stale"]
    assert 'case = "wrong"' in printed_entry(text) and "crashes = true\nsymptoms" in printed_entry(text)
