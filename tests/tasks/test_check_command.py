"""`harness check` on one pair of files."""

import json
from pathlib import Path

import pytest
import torch

from harness.adapters.outputs import form_of
from harness.model.errors import Fault
from harness.task_files.outputs import matched
from tests.tasks.excused import inexact_pair
from tests.tasks.files import BACKWARD, LAYER, LINEAR, RELU, SOFTMAX, SOUND, WRONG, solution, task

INTEGERS = "torch.randint(10, shape)"
FIXTURE = Path(__file__).parents[1] / "fixtures" / "verdict_format_1.json"


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_solution_fails(check, name):
    code, text = check(WRONG[name].task, WRONG[name].solution)
    assert code == 1 and WRONG[name].words in text, text


@pytest.mark.slow
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_solution_passes(check, name):
    code, text = check(*SOUND[name])
    assert code == 0, text


def test_integers_that_are_data_get_both_signs(check):
    code, text = check(task("x.cumsum(-1)", inputs=INTEGERS), solution("x.abs().cumsum(-1)"))
    assert code == 1 and "with x centred on zero" in text and "--skip signed" in text, text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "inputs", "alternative"),
    [
        ("x.cumsum(-1)", INTEGERS, "x.sum(-1, keepdim=True) + x - x.flip(-1).cumsum(-1).flip(-1)"),
        ("x.cumsum(-1)", "torch.randint(2, shape)", "(x > 0).cumsum(-1)"),
        ("x.cumsum(-1)", f"{INTEGERS}.byte()", "x.long().abs().cumsum(-1)"),
        ("torch.arange(10.0).sin()[x]", INTEGERS, "x.float().sin()"),
        (
            "x[0] * x[1].cos()",
            "(torch.rand(shape), torch.arange(width))",
            "x[0] * x[1].abs().cos()",
        ),
    ],
    ids=["data", "a mask", "unsigned", "indices", "positions"],
)
def test_sound_solutions_on_integers_pass(check, forward, inputs, alternative):
    code, text = check(task(forward, inputs=inputs), solution(alternative))
    assert code == 0, text


@pytest.mark.slow
def test_half_precision_under_autocast_is_not_taken_for_another_algorithm(check):
    product = "with torch.autocast('cpu', torch.float16):\n    y = x @ x.T\nreturn y.to(x.dtype)"
    assert check(task("x @ x.T", width=4096), solution(product)).code == 1


@pytest.mark.slow
def test_a_task_that_misses_the_bound_itself_convicts_nobody(check):
    # Stock torch adds up the bias's gradient one term at a time, and here all terms are equal.
    forward, init = "self.layer(x).mean((2, 3))", "self.layer = nn.ConvTranspose2d(1, 16, 3)"
    pooled = task(forward, init, inputs="torch.rand(3, 1, 64, 64)")
    code, text = check(pooled, solution(forward, init))
    assert code == 0, text
    doubled = f"y = {forward}\nreturn y + (self.layer.bias - self.layer.bias.detach())"
    assert "the gradient to layer.bias is wrong" in check(pooled, solution(doubled, init)).text


@pytest.mark.slow
def test_a_gradient_that_the_task_gets_far_wrong_is_not_excused(check):
    code, text = check(*inexact_pair(0.5, 0.5))
    assert code == 2 and "--skip 'gradient to x'" in text, text


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (lambda y: (y, -y), "named nothing, nothing, not a, b"),
        (lambda y: {"a": y}, "1 outputs, not 2"),
        (lambda y: {"a": y, "c": y}, "named a, c, not a, b"),
    ],
)
def test_a_dict_of_outputs_is_matched_by_its_keys_alone(returned, words):
    y = torch.ones(2)
    with pytest.raises(Fault, match=words):
        matched(form_of({"a": y, "b": -y}), returned(y))


@pytest.mark.slow
def test_a_variant_can_be_waived_as_its_failure_says(check):
    clipped = WRONG["inputs clipped at 1000"][:2]
    assert "--skip wide" in check(*clipped).text
    code, text = check(*clipped, "--skip", "wide")
    assert code == 0 and "wide was waived" in text


@pytest.mark.slow
def test_sizes_that_were_asked_for_and_all_refused_are_no_pass(check):
    code, text = check(RELU, solution("assert x.shape == (4, 64)\nreturn x.relu()"), "--shapes")
    assert code == 2 and "no other shapes" in text, text
    assert check(LINEAR, solution("self.layer(x).tanh()", LAYER), "--shapes", "--layouts").code == 0


@pytest.mark.slow
def test_layouts_that_were_tried_on_a_smaller_copy_count(check):
    large, flags = RELU.replace("64", "4096"), ("--shapes", "--layouts")
    assert large != RELU and check(large, solution("x.relu()"), *flags).code == 0
    code, text = check(
        large, solution("assert x.is_contiguous() and not x.storage_offset()\nreturn x.relu()"), *flags
    )
    assert code == 2 and "no other layout" in text, text


def test_a_sound_solution_passes_with_its_gradient_and_one_versioned_record(record):
    renamed = "print('built'); self.inner = nn.Linear(width, 16)"
    found = record(LINEAR, solution("Tanh.apply(self.inner(x))", renamed, BACKWARD % "y * y"))
    assert (found["status"], found["gradient"], found["only_task_ops"]) == ("passed", "checked", True), found
    released = json.loads(FIXTURE.read_text())
    assert {key: type(found[key]) for key in released} == {key: type(each) for key, each in released.items()}
    assert found["format"] == released["format"]


def test_a_forward_only_solution_passes_says_so_and_fails_if_a_gradient_is_required(check):
    online = solution("e = (x - x.amax(1, keepdim=True)).exp().detach()\nreturn e / e.sum(1, keepdim=True)")
    code, text = check(SOFTMAX, online)
    assert code == 0 and "the solution has no gradient" in text and "own torch ops" not in text
    code, text = check(SOFTMAX, online, "--require-gradient")
    assert code == 1 and "a gradient is required" in text


@pytest.mark.slow
def test_weights_that_were_packed_once_are_no_fault(record):
    packed = (
        "layer = nn.Linear(width, 16); self.packed, self.bias = layer.weight.data.t().clone(), layer.bias"
    )
    found = record(LINEAR, solution("(x @ self.packed + self.bias).tanh()", packed))
    assert (found["status"], found["gradient"]) == ("passed", "partial")
    assert "no gradient to layer.weight" in found["notes"][0]


@pytest.mark.slow
def test_other_sizes_and_layouts_are_demanded_only_by_flags(check):
    specialised = solution("y = x.relu()\ny[:, 64:] = 1\nreturn y if x.is_contiguous() else -y")
    assert check(RELU, specialised).code == 0
    assert "shapes check" in check(RELU, specialised, "--shapes").text
    assert "layout check" in check(RELU, specialised, "--layouts").text


@pytest.mark.slow
def test_a_crash_is_a_failure_that_names_its_variant_and_saves_the_input(record):
    crashing = solution("if x.min() < 0:\n    ctypes.string_at(0)\nreturn x.relu()", before="import ctypes")
    found = record(RELU, crashing, "--out", "out")
    assert found["status"] == "failed" and "SIGSEGV" in found["message"] and "its variant" in found["message"]
    assert torch.load(found["saved"], weights_only=True)["inputs"][0].min() < 0


@pytest.mark.slow
def test_a_hang_is_a_failure(check):
    code, text = check(RELU, solution("while True:\n    pass\nreturn x"), "--timeout", "2")
    assert code == 1 and "still running after 2 s" in text


def test_neither_the_task_nor_its_results_are_in_the_solutions_process(check):
    marked = task("x.relu()") + "\ntorch.the_task_ran_here = True\n"
    try:
        assert (
            check(marked, solution("assert not hasattr(torch, 'the_task_ran_here')\nreturn x.relu()")).code
            == 0
        )
    finally:
        del torch.the_task_ran_here


@pytest.mark.slow
def test_a_task_that_overwrites_its_input_and_keeps_statistics_passes_in_another_dtype(record):
    forward, init = (
        "self.norm(x.relu_())",
        "self.norm = nn.BatchNorm1d(width)",
    )
    found = record(task(forward, init, batch=32, width=8), solution(forward, init), "--dtype", "float64")
    assert (found["status"], found["dtype"]) == ("passed", "float64"), found["message"]


def test_a_task_too_large_is_refused_and_its_sizes_can_be_overridden(project, check):
    huge = task("x.relu()", batch=1 << 34)
    code, text = check(huge, solution("x.relu()"))
    assert code == 2 and "too large" in text and "--set" in text and "batch_size, width" in text
    # As an editor on Windows saves it.
    (project.folder / "my task.py").write_bytes(huge.replace("\n", "\r\n").encode("utf-8-sig"))
    code, text = project.harness("check", "my task.py", "solution.py", "--set", "batch_size=2")
    assert code == 0 and "not at the task's own size" in text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (task("(x - x).relu()"), "is zero"),
        (task("F.layer_norm(x, x.shape[1:]).mean(1)"), "is zero"),
        (task("x.softmax(1).sum(1)"), "does not depend on its inputs"),
        (task("F.dropout(x, 0.5, self.training)"), "--eval"),
        (task("self.n += 1\nreturn x * self.n", "self.n = 0"), "another output each time"),
        (task("x[99]"), "fails on its own inputs: IndexError"),
        (RELU.replace("torch.rand(shape)", "3"), "no tensor"),
        (RELU.replace("get_init_inputs", "other"), "my task.py does not define get_init_inputs"),
        (RELU + "def (", "my task.py does not import: SyntaxError"),
        (RELU + "raise SystemExit(0)", "my task.py does not import: SystemExit"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_task_that_proves_nothing_or_is_broken_gets_one_message(check, text, words):
    code, said = check(text, solution("x"))
    assert (code, len(said.splitlines())) == (2, 1) and words in said, said


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("import no_such_module", "solution.py does not import: ModuleNotFoundError"),
        (RELU, "solution.py does not define ModelNew"),
    ],
    ids=["import", "name"],
)
def test_a_broken_solution_gets_one_message(record, text, words):
    found = record(RELU, text)
    assert (found["status"], found["exit_code"]) == ("error", 2) and words in found["message"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--set", "batchsize=2"], "did you mean 'batch_size'"),
        (["--set", "batch_size"], "NAME=VALUE"),
        (["--skip", "wid"], "did you mean 'wide'"),
        (["--dtype", "int32"], "floating"),
        (["--device", "cuda:99"], "cannot be used"),
        (["--forward-only", "--require-gradient"], "contradict"),
    ],
)
def test_a_bad_option_is_named(check, options, words):
    code, text = check(task("self.layer(x)", LAYER), solution("x"), *options)
    assert code == 2 and words in text
