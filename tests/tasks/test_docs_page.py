"""What docs/tasks.md shows is true."""

import re
from pathlib import Path

import pytest
import torch

from tests.tasks.files import WRONG
from tests.test_docs import blocks

PAGE = Path(__file__).parents[2] / "docs" / "tasks.md"
DRAWS = 5


def by_allclose(wrong, tolerance):
    names = {}
    exec(wrong.task + wrong.solution, names)
    models = []
    for name in ("Model", "ModelNew"):
        torch.manual_seed(0)
        models.append(names[name](*names["get_init_inputs"]()))
    for _ in range(DRAWS):
        inputs = names["get_inputs"]()
        try:
            with torch.no_grad():
                expected, actual = [model(*inputs) for model in models]
        except NotImplementedError:
            return "fails"
        if not torch.allclose(expected, actual, rtol=tolerance, atol=tolerance):
            return "fails"
    return "passes"


@pytest.mark.parametrize("name", WRONG)
def test_the_row_is_true(name):
    row = re.search(rf"^\| {re.escape(name)} \| (.*?) \| (.*?) \|", PAGE.read_text(), re.MULTILINE)
    assert row
    if name != "uninitialised memory":
        assert row.groups() == tuple(by_allclose(WRONG[name], each) for each in (1e-4, 1e-2))


def test_the_first_example_fails_as_shown(project):
    for name, text in zip(("task.py", "solution.py"), blocks(PAGE)):
        project.write(name, text)
    command, first_line = blocks(PAGE, "console")[0].splitlines()[:2]
    code, text = project.harness(*command.split()[2:])
    assert (code, text.splitlines()[0]) == (1, first_line)
