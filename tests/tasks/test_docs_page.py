"""What docs/tasks.md shows is true."""

from pathlib import Path

import torch

from tests.pages import commands, files
from tests.tasks.files import WRONG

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


def test_most_wrong_solutions_pass_allclose():
    by_chance = "uninitialised memory"
    caught = [name for name in WRONG if name != by_chance and by_allclose(WRONG[name], 1e-4) == "fails"]
    assert caught == ["an answer cached by shape", "a refusal of every other input"]


def test_the_first_example_fails_as_shown(project):
    for name, text in files(PAGE).items():
        project.write(name, text)
    ((arguments, exit_code, printed),) = commands(PAGE)
    code, text = project.harness(*arguments)
    assert (code, text.splitlines()[0]) == (exit_code, printed[0])
