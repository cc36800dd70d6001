import ast
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.failures.conftest import FAULTY


def script_of(project, path):
    code, script = project.harness("replay", path, "--backend", FAULTY, "--script")
    assert code == 0, script
    return script


def shown(script):
    """What the script prints, by label."""
    printed = {}
    exec(script, {"print": lambda label, value, *_: printed.update({label.strip(": "): value})})
    return printed


@pytest.mark.parametrize("op", ["softmax", "exp", "tanh", "cos", "sequence_pool"])
def test_it_shows_the_very_values_that_were_saved(project, fail, op):
    path = fail(op).saved
    script, saved = script_of(project, path), torch.load(path, weights_only=True)
    printed, part = shown(script), saved["shrunk"] or saved
    assert "harness" not in script
    np.testing.assert_allclose(printed["got"], part["actual"][0])
    np.testing.assert_allclose(printed["expected"], part["expected"][0], atol=1e-12)
    assert not np.allclose(printed["got"], printed["expected"])


def test_it_is_short_and_runs_where_the_harness_cannot_be_imported(project, fail):
    script = script_of(project, fail("sin").saved)
    project.write("harness.py", "raise ImportError")
    project.write("repro.py", script)
    lines = subprocess.run([sys.executable, "repro.py"], capture_output=True, text=True, check=True).stdout
    got, expected = (ast.literal_eval(line.split(":")[1].strip()) for line in lines.splitlines())
    assert math.isclose(np.sum(got), -np.sum(expected), rel_tol=1e-6) and len(script.splitlines()) < 40


def test_an_exception_is_raised_again(project, fail):
    with pytest.raises(RuntimeError, match="out of registers"):
        shown(script_of(project, fail("log").saved))


def test_large_inputs_are_loaded_from_the_file(project, fail):
    path = fail("softmax", "partial_block").saved
    torch.save(torch.load(path, weights_only=True) | {"shrunk": None}, path)
    script = script_of(project, path)
    printed = shown(script)
    assert "torch.load(" in script and len(script) < 2000
    assert not math.isclose(printed["got"], printed["expected"], rel_tol=0.01)


def test_text_in_the_file_stays_text(project, fail):
    path, attack = fail("tanh").saved, "\nopen('touched', 'w')\n"
    saved = torch.load(path, weights_only=True)
    saved["shrunk"] |= {"headline": attack, "detail": attack, "names": [attack]}
    torch.save(saved, path)
    assert set(shown(script_of(project, path))) == {"got", "expected"}
    assert not Path("touched").exists()
