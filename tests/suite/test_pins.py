"""A known issue excuses the failure that it was written for, and no other."""

import tomllib
from pathlib import Path

import pytest

from harness.backends import known_issues

BACKEND = """
from pathlib import Path
import numpy as np, torch
from harness.backends.torch import StockTorch, TorchBackend

def now():
    return eval(Path("state").read_text())

def scaled_backward(x, factor):
    y = x.clone()
    if y.requires_grad:
        y.register_hook(lambda g: None if g is None else g * factor)
    return y

def exp(x):
    factor, shift, wrong_layouts = now()
    strided = {"offset": x.storage_offset() > 0, "stepped": x.ndim and x.stride(-1) == 2}
    return scaled_backward(x, factor).exp() + shift + any(strided[each] for each in wrong_layouts)

class Mine(TorchBackend):
    ops = {"exp": exp, "neg": torch.neg, "argmax": lambda x, **options: now()(x, **options).int()}

class Worse(TorchBackend):
    known_issues = StockTorch.known_issues
    ops = {"hardsigmoid": lambda x: torch.nn.functional.hardsigmoid(scaled_backward(x, now()))}
"""
RUN = ("--backend", "mine.py:Mine", "--dtype", "float32", "--level", "quick", "--op", "neg")


def drafted(project, state, *options):
    """A function that runs the backend in another state, under the entries drafted for this one."""
    project.write("mine.py", BACKEND)
    project.write("state", state)
    assert project.run(*RUN, *options, "--draft-known", "known.toml").code == 1
    project.write("known.toml", Path("known.toml").read_text().replace('reason = ""', 'reason = "it is off"'))

    def run(state):
        project.write("state", state)
        return project.run(*RUN, *options, "--known", "known.toml")

    assert run(state).code == 0
    return run


@pytest.mark.slow
def test_one_entry_pins_the_tensor_the_kind_and_the_size(project):
    run = drafted(project, "1.01, 0, []", "--op", "exp")
    [entry] = tomllib.loads(Path("known.toml").read_text())["issue"]
    assert len(entry["case"]) == 3
    assert entry["symptoms"][0] == {
        "tensor": "gradient of x",
        "kind": "value",
        "size": pytest.approx(0.015, 0.1),
    }
    assert run("1.005, 0, []").code == 0
    for state, symptom in [
        ("1.03, 0, []", "value and size 0.03"),
        ("0, 0, []", "zero"),
        ("np.nan, 0, []", "nan"),
    ]:
        code, text = run(state)
        assert (code, f"entry 1: gradient of x, of kind {symptom}" in text) == (1, True), text
    assert run("1.01, 0.1, []").code == 1


def test_a_known_wrong_dtype_does_not_hide_wrong_values(project):
    run = drafted(project, "torch.argmax", "--op", "argmax")
    code, text = run("torch.argmin")
    assert (code, "behind that, the output is wrong" in text) == (1, True), text


def test_a_known_variant_does_not_hide_the_next(project):
    run = drafted(project, "1, 0, ['stepped']", "--op", "exp", "--check", "layout")
    code, text = run("1, 0, ['stepped', 'offset']")
    assert (code, "in the variant offset" in text) == (1, True), text


def test_a_draft_joins_a_file_of_format_1(project):
    old = '\ufeffformat = 1\r\n[[issue]]\r\nop="sin"\r\ncase="*"\r\ndtype="*"\r\ncheck="*"\r\nreason="off"'
    project.write("known.toml", old)
    drafted(project, "2, 0, []", "--op", "exp")
    assert [bool(each.pins) for each in known_issues.read(Path("known.toml"))] == [False, True]


@pytest.mark.parametrize(("factor", "statuses"), [(1, {"known"}), (-600, {"failed"})])
def test_torchs_own_entry_does_not_excuse_a_worse_gradient(project, factor, statuses):
    project.write("mine.py", BACKEND)
    project.write("state", str(factor))
    project.run("--backend", "mine.py:Worse", "--dtype", "float64", "--level", "quick")
    assert set(project.statuses().values()) - {"passed"} == statuses
