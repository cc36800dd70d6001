"""`harness audit`, and the report and the case file that it writes."""

import re

import pytest
import torch
from torch import nn

from tests.auditing import models
from tests.auditing.planting import Activation, entry, failing, layers, passing, train
from tests.report.browser import chromium

SCRIPT = """
import sys
import torch
from tests.auditing.planting import Activation, layers, train

if __name__ == "__main__":
    model = layers(Activation(), Activation(float(sys.argv[2])))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        print("begins step", step)
        train(model, optimizer)
"""


def audited(project, *options, error=0.0, script=SCRIPT):
    project.write("train.py", script)
    return project.harness("audit", "train.py", *options, "--", "--error", error)


def test_a_sound_script_exits_0_after_the_steps_asked_for(project):
    code, text = audited(project, "--steps", 2, "--out", "out")
    assert code == 0 and re.search(r"PASSED \d+ of \d+ calls judged", text)
    assert re.findall(r"begins step (\d)", text) == ["0", "1"]
    assert {each.name for each in project.files("out")} == {"report.html", "cases.py"}


def test_a_wrong_script_exits_1_and_saves_the_failure(project):
    code, text = audited(project, "--steps", 1, error=0.001)
    assert code == 1 and "FAILED FusedSilu in 3 (Activation), backward" in text
    (saved,) = (project.folder / "reports/audit/failures").glob("T_*.pt")
    assert str(saved) in text
    assert audited(project, "--steps", 1, "--skip", "FusedSilu", error=0.001).code == 0


def test_what_was_not_compared_exits_2_unless_it_is_waived(project):
    script = "import torch; from tests.auditing.planting import Activation; Activation()(torch.ones(3))"
    for options in ([], ["--strict"]):
        code, text = audited(project, *options, script=script)
        assert code == 2 and "--reference FusedSilu=" in text and "--skip FusedSilu" in text
    code, text = audited(project, "--no-strict", script=script)
    assert code == 0 and "warning: not compared: FusedSilu" in text
    assert audited(project, "--skip", "FusedSilu", script=script).code == 0


def test_a_reference_can_be_named(project):
    project.write("plain.py", "def twice(x, error):\n    return 2 * x\n")
    code, text = audited(project, "--steps", 1, "--reference", "FusedSilu=plain.py:twice")
    assert code == 1 and "FAILED FusedSilu in 1 (Activation), forward" in text


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("print('no torch')", "no op was called"),
        ("import torch; torch.ones(2).exp(); 1 / 0", "the script raised ZeroDivisionError"),
        ("import torch; torch.ones(2).exp(); raise SystemExit(1)", "the script exited with 1"),
        ("def (", "SyntaxError"),
    ],
)
def test_a_script_that_proves_nothing_exits_2(project, script, cause):
    code, text = audited(project, script=script)
    assert code == 2 and "INCONCLUSIVE" in text and cause in text


def test_building_a_model_alone_proves_nothing_of_the_steps_asked_for(project):
    code, text = audited(project, "--steps", 1, script="import torch; torch.nn.Linear(4, 4)")
    assert code == 2 and "took no optimizer step" in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--calls", "some"], "calls must"),
        (["--out", "train.py/out"], "cannot write"),
        (["--reference", "FusedSilu"], "OP=REFERENCE"),
        (["--reference", "FusedSilu=absent.py:f"], "absent.py"),
    ],
)
def test_bad_options_exit_2(project, options, cause):
    code, text = audited(project, *options)
    assert code == 2 and cause in text and "begins step" not in text


def test_a_missing_script_exits_2(project):
    code, text = project.harness("audit", "absent.py")
    assert code == 2 and "there is no file absent.py" in text


def _cases_pass(project, audit):
    audit.save_cases("seen.py")
    code, text = project.run("seen.py", "--check", "output", "--check", "gradient")
    assert code == 0, text
    return project.record()["results"]


@pytest.mark.slow
def test_the_saved_cases_have_the_steps_shapes_and_catch_a_fault_there(project):
    model = layers(nn.Tanh(), width=13)
    audit = passing(lambda: train(model), model)
    assert {"addmm", "tanh", "mean"} <= {each["op"] for each in _cases_pass(project, audit)}
    project.write(
        "narrow.py",
        "from harness.backends.torch import TorchBackend\n"
        "class Narrow(TorchBackend):\n"
        "    name, ops = 'narrow', {'tanh': lambda x: x.tanh() * (1.01 if x.shape == (6, 13) else 1)}\n",
    )
    assert project.run("seen.py", "--backend", "narrow.py:Narrow", "--op", "tanh").code == 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "autocast"), [("llama", True), ("resnet", False), ("mixtral", False)])
def test_the_cases_of_real_models_pass_on_stock_pytorch(project, name, autocast):
    model, loss = models.build(name)
    audit = passing(lambda: models.step(loss, torch.optim.AdamW(model.parameters()), autocast), model)
    assert len(_cases_pass(project, audit)) > 20


@pytest.mark.slow
def test_the_report_opens_the_tree_at_the_wrong_module(tmp_path):
    hostile = "<img src=x onerror=alert(1)>"
    model = layers(
        nn.Tanh(), nn.Sequential(nn.Sequential(Activation(0.01))), nn.Sequential(nn.Sequential(nn.Tanh()))
    )
    model.add_module(hostile, nn.Tanh())
    failing(lambda: train(model), model).save_report(tmp_path / "report.html")
    with chromium() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "report.html").as_uri())
        wrong, sound = (page.locator(f'[data-module="{each}.0.0"] > summary') for each in (3, 5))
        assert wrong.is_visible() and "wrong" in wrong.inner_text() and not sound.is_visible()
        for name in ("5", "5.0"):
            if page.locator(f'[data-module="{name}"]').get_attribute("open") is None:
                page.click(f'[data-module="{name}"] > summary')
        assert re.search(r"passed\s+2 of 2\s+\d+%", sound.inner_text())
        assert hostile in page.inner_text("body") and not page.locator("img").count()


@pytest.mark.slow
def test_the_report_explains_its_figures_and_fits_a_phone(tmp_path):
    model = layers(nn.Tanh(), Activation(0.01))
    model.unused = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    audit = failing(lambda: [train(model, optimizer) for _ in range(2)], model, calls=1, error_dir=tmp_path)
    audit.save_report(tmp_path / "report.html")
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 640})
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.goto((tmp_path / "report.html").as_uri())
        wrong, sound = (page.inner_text(f'[data-module="{name}"] > summary') for name in (3, 1))
        times = float(re.search(r"([\d,.e+]+)\N{MULTIPLICATION SIGN} its bound", wrong)[1].replace(",", ""))
        assert times == pytest.approx(entry(audit, "FusedSilu", "backward").margin, rel=0.01) and times > 1
        assert re.search(r"passed\s+2 of 4\s+2 repeated a signature", sound)
        assert re.match(r"\d{4}-\d\d-\d\d ", page.inner_text("#environment"))
        assert f"torch {torch.__version__}" in page.inner_text("#environment")
        assert re.search(r"no gradient: unused\s+0.0% of the updates", page.inner_text("#training"))
        edges = "all => all.map(each => each.getBoundingClientRect().right)"
        assert max(page.eval_on_selector_all(".status, .verdict, .closeness, button", edges)) <= 360
        page.locator(".copy > button").last.click()
        page.get_by_text("Copied").wait_for()
        assert page.evaluate("navigator.clipboard.readText()") == audit.result.replay
