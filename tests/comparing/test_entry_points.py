"""What `harness.compare` and `harness compare` take, refuse, write and leave behind."""

import io
import random
import re
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules

import harness
from tests.comparing.loops import SGD, Renamed, agree, batches, loop, loss_of, mlp, unproved
from tests.pages import DOCS, blocks
from tests.report.browser import chromium
from tests.verdicts import raises_failure

SCRIPT = """
import sys
import torch
from tests.comparing.loops import loop

if "--patch" in sys.argv:
    torch.nn.ReLU.forward = lambda self, x: 1.01 * x.relu()
if "--crash" in sys.argv:
    {}["no such key"]
loop(autocast=torch.bfloat16 if "--half" in sys.argv else None)()
"""


@pytest.mark.parametrize(
    ("words", "train"),
    [
        ("other weights: 0.weight", lambda: (torch.rand(1), loop()())),
        ("only the run has 1.weight", loop(lambda: nn.Sequential(mlp(), nn.Linear(4, 4)))),
        ("the run took no step", lambda: mlp()(torch.ones(12)).sum().backward()),
        ("the run took only 2 of 3 steps", loop(count=2)),
    ],
)
def test_runs_that_cannot_be_compared(words, train):
    unproved(words, train, loop())


def test_a_reference_that_ends_early_or_has_no_value():
    unproved("the reference took only 1 of 3", loop(), loop(count=1))
    unproved("not finite", *[loop(partial(Renamed, float("inf")))] * 2)


def test_a_patch_that_reaches_the_reference_is_no_pass(monkeypatch):
    def patching():
        monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: 1.01 * x.relu())
        loop()()

    unproved("the reference does not repeat itself", patching, loop())


@pytest.mark.parametrize("arguments", [(mlp(), print), (print, None), (print, print, 0), (print, print, 1.5)])
def test_bad_arguments(arguments):
    with pytest.raises(harness.UsageError, match="must be a"):
        harness.compare(*arguments)


def test_a_crash_is_the_functions_own():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        harness.compare(loop(shape=(16, 5)), loop())


def test_an_endless_loop_is_stopped_and_the_process_is_left_as_it_was():
    steps = []

    def train():
        random.random()
        torch.set_float32_matmul_precision("high")
        optimizer = SGD((model := mlp()).parameters())
        while True:
            try:
                loss_of(model, *next(batches())).backward()
                steps.append(optimizer.step())
            except Exception:
                continue

    def state():
        hooks = len(modules._global_forward_pre_hooks), len(modules._global_forward_hooks)
        return random.getstate(), torch.get_rng_state().tolist(), torch.get_float32_matmul_precision(), hooks

    before = state()
    result = agree(train, train, steps=2)
    # The reference runs twice, the first time for one step.
    assert len(steps) == 5 and state() == before
    assert result.message == "6 parameters agree for 2 steps, to the rounding of float32"


def test_a_terminal_shows_progress():
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    with mock.patch.object(sys, "stderr", terminal):
        agree(loop(), loop(), steps=2)
    assert "[##########----------] 1/2 steps, comparing" in terminal.getvalue()


@pytest.mark.slow
def test_a_data_loaders_workers_are_left_alone():
    class Squashed(list):
        def __getitem__(self, index):
            return nn.Tanh()(torch.arange(12.0) / (1 + index))

    def train(workers):
        optimizer = SGD((model := mlp()).parameters())
        while True:
            for x in torch.utils.data.DataLoader(Squashed(range(4)), 4, num_workers=workers):
                model(x).square().mean().backward()
                optimizer.step()

    agree(partial(train, 1), partial(train, 0))


def test_the_example_in_the_docs_passes():
    exec(blocks(DOCS / "compare.md")[1], names := {})
    assert names["result"].status == "passed"


@pytest.mark.slow
def test_the_report_plots_each_layer_and_step_and_fits_a_phone(tmp_path):
    def drifting(model, _):
        return lambda: setattr(model.get_submodule("<b>x</b>"), "gain", 1.01)

    def named():
        (model := nn.Sequential()).add_module("<b>x</b>", Renamed())
        return model

    with raises_failure("step 2"):
        harness.compare(loop(named, after=drifting), loop(), out=tmp_path)
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 700})
        page.goto((tmp_path / "report.html").as_uri())
        head = page.locator("#gradients .layer", has_text="<b>x</b>.head")
        assert [bar.get_attribute("class") for bar in head.locator(".track > span").all()] == [
            "passed",
            "failed",
        ]
        assert page.evaluate("document.documentElement.scrollWidth") <= 360 and not page.locator("b").count()


@pytest.mark.slow
def test_the_command_passes_fails_and_shows_a_crash(project):
    project.write("train.py", SCRIPT)
    code, text = project.harness(
        "compare", "train.py --half", "python train.py", "--steps", 2, "--out", "out"
    )
    assert code == 0 and "PASSED 6 parameters agree for 2 steps, to the rounding of bfloat16" in text
    assert "PASSED" in (project.folder / "out/report.html").read_text()
    code, text = project.harness("compare", "train.py --patch", "train.py")
    assert code == 1 and re.search(r"FAILED step 1: .*\n +the runs first part in 1 \(ReLU\)", text)
    code, text = project.harness("compare", "train.py", "train.py --crash", "--out", "out")
    assert (
        code == 2 and '{}["no such key"]' in text and "train.py --crash: the script raised KeyError" in text
    )
    assert not project.files("out")


@pytest.mark.parametrize(
    ("command", "words"), [("missing.py -x", "no file missing.py"), ("a 'b", "cannot read")]
)
def test_the_command_refuses_what_is_no_script(project, command, words):
    code, text = project.harness("compare", command, command)
    assert code == 2 and words in text
