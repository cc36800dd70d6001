"""Liger's kernels under Triton's interpreter, which must be chosen before Triton is imported."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.extras import missing

SCRIPT = Path(__file__).with_name("liger_step.py")
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _installed():
    for name in ("triton", "liger_kernel"):
        if importlib.util.find_spec(name) is None:
            missing(f"{name} is not installed")


def test_sound_kernels_pass_and_the_step_is_undisturbed(project):
    reference = f"LigerRMSNormFunction={SCRIPT}:plain_rms_norm"
    halved = f"halve={SCRIPT}:plain_halve"
    code, text = project.spawn("audit", SCRIPT, "--reference", reference, "--reference", halved, "--", 0)
    assert code == 0 and ", backward" not in text, text
    assert subprocess.check_output([sys.executable, SCRIPT, "0"], text=True).splitlines()[-1] in text
    assert set(re.findall(r"Liger(\w+)Function, forward.*no reference", text)) == {
        *("Rope", "SiLUMul", "LayerNorm", "CrossEntropy", "FusedLinearCrossEntropy")
    }
    assert "halve" not in text


def test_a_backward_that_is_slightly_off_is_named_without_a_reference(project):
    code, text = project.spawn("audit", SCRIPT, "--", 0.001)
    assert code == 1 and "also wrong" not in text
    assert "not compared: halve (forward)" in text
    assert "FAILED LigerRMSNormFunction in norm (LigerRMSNorm), backward: the gradient to W" in text
