"""`harness check` on two folders."""

import json
from xml.etree import ElementTree

import pytest

from harness.suite.task_folders import pairs
from tests.tasks.files import RELU, solution, task

SOUND = solution("x.clamp(min=0)")


def verdicts(project):
    return {each["op"]: each["status"] for each in project.record()["results"]}


@pytest.mark.slow
def test_each_pair_is_an_item_of_the_usual_reports(project):
    files = {
        "level 1/1_sound": (RELU + "depth = 1", "import helper\n" + SOUND),
        "2_<wrong>": (RELU, solution("x.clone()")),
        "3_zero": (task("x * 0"), SOUND),
        "4_unsolved": (RELU, None),
        "5_surrogate": (RELU, solution("raise ValueError('caf\\udce9')\nreturn x")),
        "6_scaled": (task("x.sin()"), solution("x.sin() * 1.01")),
    }
    for name, texts in files.items():
        for folder, text in zip(("tasks", "solutions"), texts):
            if text:
                project.write(f"{folder}/{name}.py", text)
    project.write("solutions/level 1/helper.py", "")
    code, text = project.spawn("check", "tasks", "solutions", "--set", "depth=2")
    assert code == 1 and "proves nothing" in text and "caf\\udce9" in text, text
    statuses = ["passed", "failed", "skipped", "skipped", "failed", "failed"]
    assert [verdicts(project)[name] for name in files] == statuses
    results = {each["op"]: each for each in project.record()["results"]}
    assert results["6_scaled"]["checks"]["output"]["margin"] > 100
    assert "caf\\udce9" in results["5_surrogate"]["message"]
    reports = project.folder / "reports"
    assert "caf\\udce9" in (reports / "summary.md").read_text()
    assert json.dumps("caf\\udce9")[1:-1] in (reports / "report.html").read_text()
    failures = ElementTree.parse(reports / "junit.xml").iter("failure")
    assert sum("caf\\udce9" in failure.text for failure in failures) == 1
    written = {path.name for path in project.files()}
    assert {"results.json", "report.html", "junit.xml", "summary.md"} <= written
    assert any(name.endswith(".pt") for name in written)


def test_a_file_name_that_is_not_utf8_is_spelled_out(project):
    for folder in ("tasks", "solutions"):
        project.write(f"{folder}/caf\udce9.py", RELU)
    assert list(pairs(project.folder / "tasks", project.folder / "solutions")) == ["caf\\udce9"]


@pytest.mark.slow
def test_a_solution_that_was_not_judged_keeps_the_run_from_passing(project):
    for name in ("tasks/a.py", "solutions/a.py", "solutions/b.py"):
        project.write(name, RELU if name.startswith("tasks") else SOUND)
    code, text = project.spawn("check", "tasks", "solutions", "--forward-only")
    assert (code, verdicts(project)) == (2, {"a": "passed", "b": "skipped"}) and "has no task" in text, text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["tasks", "solutions/a.py"], "two files, or two folders"),
        (["tasks", "others"], "no file in tasks has a solution"),
        (["tasks", "solutions", "--set", "batchsize=2"], "did you mean 'batch_size'"),
        (["tasks", "solutions", "--json"], "results.json"),
    ],
)
def test_folders_that_cannot_be_run_get_one_message(project, arguments, words):
    for name in ("tasks/a.py", "solutions/a.py", "others/b.py"):
        project.write(name, RELU if name.startswith("tasks") else SOUND)
    code, text = project.harness("check", *arguments)
    assert (code, len(text.splitlines())) == (2, 1) and words in text, text
