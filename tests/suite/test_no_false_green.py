"""Runs that must not exit 0, each beside the nearest one that must."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

from harness.report import writing
from harness.suite.options import Options
from harness.suite.targets import Targets
from tests.suite.project import CUBES

BACKEND = """
import torch
from harness.backends.torch import TorchBackend

def no_backward(x, *, dim):
    def refuse(gradient):
        raise NotImplementedError("no backward yet")
    y = torch.softmax(x, dim)
    if y.requires_grad:
        y.register_hook(refuse)
    return y

def only_empty(x):
    if x.numel():
        raise NotImplementedError("no kernel yet")
    return x.exp()

class Mine(TorchBackend):
    ops = {%s}
"""
MINE = ("--backend", "mine.py:Mine", "--dtype", "float32", "--check", "output", "--check", "gradient")


@pytest.mark.parametrize("ops", ["'softmax': no_backward", "'exp': only_empty"])
def test_to_refuse_invalid_input_or_pass_with_no_elements_verifies_nothing(project, ops):
    project.write("mine.py", BACKEND % ops)
    code, text = project.run(*MINE, "--check", "errors")
    assert code == 2 and re.search(r"NOTHING VERIFIED: \d+ unsupported, 1 with no number compared", text), (
        text
    )


def test_every_op_that_the_user_lists_needs_compared_numbers(project):
    project.write("mine.py", BACKEND % "'neg': torch.neg, 'softmax': no_backward, 'own_op': torch.neg")
    quick = (*MINE, "--level", "quick")
    for more, expected in [([], 2), (["--no-strict"], 0)]:
        code, text = project.run(*quick, *more)
        assert (code, "No numbers were compared for softmax, own_op" in text) == (expected, True), text
    assert project.run(*quick, "--op", "neg").code == 0
    assert [project.run(*quick, "--shard", f"{i}/2", "--out", f"shards/{i}").code for i in (1, 2)] == [0, 0]
    assert project.harness("report", "shards").code == 2


def test_under_pytest_an_op_with_no_compared_numbers_is_an_error_that_names_its_waiver(project):
    cases = """
from harness import reference
from harness import Case, cases, normal
negations = cases(reference.neg, vector=Case(normal(3)))
rows = cases(reference.softmax, vector=Case(normal(3), dim=0))
"""
    project.write("mine.py", BACKEND % "'neg': torch.neg, 'softmax': no_backward, 'exp': torch.exp" + cases)
    options = ("mine.py", "--harness-dtype=float32", "--harness-level=quick")
    code, text = project.pytest(*options)
    assert code == pytest.ExitCode.USAGE_ERROR and re.search("for softmax: .*--harness-no-strict", text), text
    assert project.pytest(*options, "--harness-no-strict").code == 0


@pytest.mark.parametrize(
    ("base", "body", "own"),
    [
        ("torch.StockTorch", "pass", set()),
        ("aten.AtenBackend", "overrides = {'silu': torch.neg}; ops = {'neg': torch.neg}", {"neg"}),
        ("torch.TorchBackend", "def __init__(self): self.ops = {'neg': torch.neg}", {"neg"}),
    ],
)
def test_inherited_stock_ops_are_not_the_users_own(project, base, body, own):
    imports = "import torch, harness.backends.aten, harness.backends.torch"
    project.write("mine.py", f"{imports}\nclass Mine(harness.backends.{base}):\n    {body}")
    [target] = Targets(Options(backend=["mine.py:Mine"], device=["cpu"]), lambda *_: {}).requested()
    assert target.own_ops == own


KNOWN = '[[issue]]\nop = "{}"\ncase = "{}"\ndtype = "*"\ncheck = "*"\nreason = "nan for 6"\n'


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("mine.py", BACKEND % "'neg': torch.neg, 'sofmax': torch.softmax", "'sofmax'.*'softmax'"),
        ("mine.py", BACKEND % "'neg': torch.neg" + "    slack = {'Neg': 2}", "`slack`.*'Neg'.*'neg'"),
        ("pyproject.toml", "[Tool.harness]\nstrict = true", r"\[Tool.harness\]"),
        ("known.toml", KNOWN.format("prod", "*") + "device = 'cdua'", "the device 'cdua'.*'cuda'"),
        ("known.toml", KNOWN.format("Prod", "*"), "entry 1 names the op 'Prod'.*'prod'"),
        ("known.toml", KNOWN.format("prod", "one_zeor"), "the case 'one_zeor'.*'one_zero'"),
        ("known.toml", KNOWN.format("prod", "*") + "versions = { Torch = '<3' }", "'Torch'.*'torch'"),
    ],
    ids=["op", "slack", "table", "known-device", "known-op", "known-case", "known-version"],
)
def test_a_mistyped_name_is_an_error_that_names_it(project, file, text, complaint):
    project.write("mine.py", BACKEND % "'neg': torch.neg")
    project.write("known.toml", "")
    project.write(file, text)
    code, printed = project.run(*MINE, "--known", "known.toml")
    assert code == 2 and re.search(complaint, printed), printed


def test_a_name_like_no_other_is_noted_since_its_cases_may_be_elsewhere(project):
    project.write("mine.py", BACKEND % "'neg': torch.neg, 'quux_kernel': None")
    project.write("known.toml", KNOWN.format("my_fused_op", "*"))
    code, text = project.run(*MINE, "--level", "quick", "--known", "known.toml", "--no-strict")
    assert (code, "op quux_kernel: not run" in text, "'my_fused_op'" in text) == (0, True, True), text


def test_the_package_beside_a_backend_is_tested_and_not_an_installed_copy(project):
    project.write("installed/fused/__init__.py", "from torch import neg")
    project.write("source/fused/__init__.py", "from torch import abs as neg")
    # A file that is named after the framework hides nothing.
    project.write("source/torch.py", "import fused\n" + BACKEND % "'neg': fused.neg")
    sys.path.insert(0, str(project.folder / "installed"))
    assert project.run("--backend", "source/torch.py:Mine", *MINE[2:], "--level", "quick").code == 1


def test_shards_from_other_code_or_versions_do_not_merge(project):
    project.fate("fine", "fine2")

    def merged_with_second_shard():
        code, text = project.harness("report", "shards")
        return code, text.partition("did not test the same code: ")[2].partition("\n")[0]

    for index in (1, 2):
        project.run(*CUBES, "--shard", f"{index}/2", "--out", f"shards/{index}")
    assert merged_with_second_shard() == (0, "")
    record = project.record("shards/2")
    record["environment"]["backends"]["Cubes"]["torch"] = "1.0"
    project.write("shards/2/results.json", json.dumps(record))
    assert merged_with_second_shard() == (2, f"torch is {torch.__version__} and 1.0")
    project.write("kernels.py", Path("kernels.py").read_text() + "# edited")
    project.run(*CUBES, "--shard", "2/2", "--out", "shards/2")
    assert merged_with_second_shard() == (2, "kernels.py differs")


def test_resume_is_refused_once_the_source_of_a_library_has_changed(project):
    project.fate("fine")
    project.write("csrc/cube.cu", "x * x * x")
    assert [project.run(*CUBES, "--resume").code for _ in range(2)] == [0, 0]
    project.write("csrc/cube.cu", "x * x")
    code, text = project.run(*CUBES, "--resume")
    assert (code, "csrc/cube.cu changed" in text) == (2, True), text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="loaded libraries are read from /proc")
def test_resume_does_not_pass_if_a_library_is_rebuilt_on_first_use(project):
    build = "subprocess.run(['g++', '-shared', '-xc', '-', '-ocube.so'], input=os.environb[b'SOURCE'])"
    fate = f"lambda: Path('cube.so').exists() or ({build}, ctypes.CDLL('./cube.so'))"
    project.write(
        "kernels.py", f"{Path('kernels.py').read_text()}\nimport subprocess\nFATES['built'] = {fate}"
    )
    project.fate("built", "built2")
    assert project.spawn("run", *CUBES, env={"SOURCE": "int a;"}).code == 0
    [path] = Path("reports/checkpoints").glob("checkpoint_*.pt")
    stored = torch.load(path)
    stored["results"].popitem()
    torch.save(stored, path)
    Path("cube.so").unlink()
    code, text = project.spawn("run", *CUBES, "--resume", env={"SOURCE": "int b = 1;"})
    assert (code, "cube.so changed" in text) == (2, True), text


def test_a_rerun_of_the_last_failures_is_partial_and_no_baseline(project):
    project.fate("fine", "wrong")
    assert project.run(*CUBES, "--", "--lf").code == 1
    assert not project.record()["partial"]
    sys.modules["my_cases"].cube_cases.cases["wrong"].kwargs["fate"] = "mended"
    code, text = project.run(*CUBES, "--", "--lf")
    assert (code, project.statuses(), "--lf ran only" in text) == (2, {"wrong": "passed"}, True), text
    assert not list(Path("reports/checkpoints").glob("best_*"))


def test_reports_that_cannot_be_written_leave_no_earlier_pass_in_their_place(project):
    project.fate("fine")
    assert project.run(*CUBES).code == 0
    project.write("broken", "")
    Path("reports/junit.xml").unlink()
    Path("reports/junit.xml").mkdir()
    code, text = project.run(*CUBES)
    assert (code, "cannot write the reports" in text) == (2, True), text
    assert not [name for name in writing.NAMES if Path("reports", name).is_file()]
    assert project.harness("report", "reports").code == 2
    Path("reports/junit.xml").rmdir()
    assert project.run(*CUBES).code == 1 and not list(Path("reports").glob(".previous*"))


def test_checks_of_empty_tensors_are_marked_and_pytest_shows_no_pass(project):
    cases = """
from harness import reference
from harness import Case, cases, normal
products = cases(reference.prod, whole=Case(normal(3)), of_nothing=Case(normal(0)))
rows = cases(reference.prod, empty=Case(normal(0, 2), dim=1))
slices = cases(reference.narrow, no_length=Case(normal(3), dim=0, start=1, length=0))
"""
    project.write("my_cases.py", cases)
    checks = ("--harness-check=output", "--harness-check=gradient")
    code, text = project.pytest("my_cases.py", "--harness-dtype=float32", *checks)
    assert (code, "2 passed, 2 skipped" in text) == (0, True), text
    marked = {case: each.get("shapes_only") for case, each in project.results().items()}
    both = ["output", "gradient"]
    assert marked == {"whole": None, "of_nothing": ["gradient"], "empty": both, "no_length": both}
    assert project.run("my_cases.py", "--check", "layout", "--", "-k", "empty").code == 2
