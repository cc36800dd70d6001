"""The tutorial, step by step, with its own files and commands."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.pages import DOCS, blocks

PAGE = DOCS / "tutorial.md"


def without_numbers(text):
    """The worst element and the name of the saved file differ between machines."""
    return re.sub(r"worst at .*|T_\w+\.pt", "", text)


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    def run(command):
        arguments = [sys.executable, "-m", *shlex.split(command)]
        return subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)

    (kernel, first_test, final_test), (first_command, final_command) = blocks(PAGE), blocks(PAGE, "sh")
    (tmp_path / "fused.py").write_text(kernel)
    (tmp_path / "test_fused.py").write_text(first_test)
    failing = run(first_command)
    assert failing.returncode == 1
    for line in without_numbers(blocks(PAGE, "text")[0]).splitlines():
        assert line.strip() in without_numbers(failing.stdout)

    wrong, right = (line[1:] for line in blocks(PAGE, "diff")[0].splitlines())
    (tmp_path / "fused.py").write_text(kernel.replace(wrong, right))
    (tmp_path / "test_fused.py").write_text(final_test)
    passing = run(final_command)
    assert passing.returncode == 0 and "3 passed" in passing.stdout, passing.stdout
