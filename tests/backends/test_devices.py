"""Any torch device string works with no new code."""

from pathlib import Path

import pytest


@pytest.mark.parametrize("device", ["cuda:99", "mps:99", "xpu:99", "meta", "no-such-device"])
def test_a_device_that_cannot_be_used_is_a_usage_error_with_the_reason(project, device):
    code, text = project.run("--op", "exp", "--device", device)
    assert code not in (0, 1)
    assert f"device {device} cannot be used with torch: " in text


def test_a_device_index_reaches_the_kernel_and_the_results(project):
    code, _ = project.run("--op", "softmax", "--device", "cpu:0", "--level", "quick")
    assert code == 0
    assert {(each["device"], each["status"]) for each in project.record()["results"]} == {("cpu:0", "passed")}


STAND_IN = Path(__file__).parents[1] / "devices" / "backends.py"


@pytest.mark.slow
def test_a_kernel_that_kills_its_device_is_blamed_and_the_others_are_still_judged(project):
    project.write(
        "my_cases.py",
        "from harness import Case, cases, normal, reference\n"
        "sin, tanh = (cases(op, one=Case(normal(3))) for op in (reference.sin, reference.tanh))",
    )
    options = "--backend", f"{STAND_IN}:Wild", "--device", "toy", "--dtype", "float32", "--level", "quick"
    code, text = project.spawn("run", "my_cases.py", *options)
    assert code == 1 and "illegal memory access" in text
    verdicts = {each["op"]: each["status"] for each in project.record()["results"]}
    assert verdicts == {"sin": "crashed", "tanh": "passed"}


@pytest.mark.slow
def test_an_out_of_tree_device_is_judged_on_its_own_kernels(project):
    options = "--device", "toy", "--dtype", "float32", "--level", "quick"
    assert project.spawn("run", "--backend", f"{STAND_IN}:Mixed", *options).code == 1
    verdicts = {(each["op"], each["device"], each["status"]) for each in project.record()["results"]}
    assert verdicts == {
        ("tanh", "toy", "passed"),
        ("sigmoid", "toy", "failed"),
        ("exp", "toy", "unsupported"),
    }
