"""[tool.harness] is read, or the table that was meant for it is named."""

import re

import pytest

from harness import UsageError
from harness.suite.options import resolve


def options_from(folder, text):
    (folder / "pyproject.toml").write_bytes(f"\ufeff{text}\n".replace("\n", "\r\n").encode())
    return resolve({}, folder)


@pytest.mark.parametrize(
    "name",
    [
        *("Tool.harness", "tool.Harness", "TOOL.HARNESS", "tools.harness", "tol.harness", "harness"),
        *("tool.gradient-harness", "tool.gradient_harness", "tool.GradientHarness", "tool.gradient.harness"),
        *("tool.harnes", "tool.hanress", '"tool.harness"', "tool-harness", "toolharness"),
        *("tool.harness-run", "tool.pytest.harness", "project.tool.harness"),
    ],
)
def test_a_near_miss_of_the_tables_name_is_an_error_that_names_it(tmp_path, name):
    with pytest.raises(UsageError, match=re.escape(f"[{name}] in")):
        options_from(tmp_path, f"[tool.ruff]\n[{name}]\nbackend = 'mine.py:Mine'")


def test_tables_of_other_tools_are_left_alone(tmp_path):
    text = """
        [project]
        optional-dependencies = { harness = ["gradient-harness"] }
        [dependency-groups]
        harness = [{ include-group = "test" }]
        [tool.uv.sources]
        gradient-harness = { path = "../harness" }
        [tool.hatch.envs.harness]
        dependencies = ["torch"]
        [tool.fairness]
        seed = 1
        [tool.lm-eval-harness]
        tasks = []
        [tool.harness]
        seed = 3
    """
    assert options_from(tmp_path, text).seed == 3
