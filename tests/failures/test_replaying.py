import os
import shutil
from pathlib import Path

import pytest
import torch

from harness.failures import store
from harness.report.results_file import dumps, loads
from tests.failures.conftest import FAULTY

FIXTURE = Path(__file__).parents[1] / "fixtures" / "failure_format_1.pt"


def test_the_message_ends_with_a_command_that_fails_until_the_bug_is_fixed(project, fail):
    result = fail("exp")
    assert result.message.splitlines()[-1].strip() == f"harness replay {result.saved} --backend {FAULTY}"
    assert project.harness("replay", result.saved, "--backend", FAULTY).code == 1
    assert project.harness("replay", result.saved, "--backend", "torch").code == 0


def test_a_remote_workers_file_is_adopted_or_its_command_is_withdrawn(fail, monkeypatch):
    remote = fail("exp")
    data = Path(remote.saved).read_bytes()
    adopted = loads(store.adopt(data, dumps(remote), Path("my failures")))
    assert Path(adopted.saved).is_file() and adopted.saved.startswith("my failures")
    assert adopted.message.endswith(f"\n  harness replay '{adopted.saved}' --backend {FAULTY}")
    monkeypatch.setattr(store, "FILES_PER_FOLDER", 0)
    for sent, why in [(data, "at its cap"), (data[:100], "truncated")]:
        unsaved = loads(store.adopt(sent, dumps(remote), Path("full")))
        assert (unsaved.saved, unsaved.replay) == (None, None)
        assert why in unsaved.message.splitlines()[-1] and "harness replay" not in unsaved.message


def test_format_1_still_opens_whole(project):
    saved = store.load(FIXTURE)
    assert (saved.id, saved.sample.check) == ("softmax-middle_axis-bfloat16-Faulty-cpu", "gradient")
    assert (saved.call.arrays[0].shape, saved.shrunk.call.arrays[0].shape) == ((2, 5, 3), (5,))
    assert project.harness("replay", FIXTURE, "--backend", FAULTY).code == 1
    assert project.harness("replay", FIXTURE, "--backend", "torch").code == 0


def test_format_2_is_what_is_written(fail):
    assert store.read(FIXTURE.with_stem("failure_format_2")).keys() == store.read(fail("tanh").saved).keys()


def test_a_failure_from_a_gpu_opens_and_replays_without_one(project):
    torch.save(store.read(FIXTURE) | {"device": "cuda:99"}, "T_gpu.pt")
    code, text = project.harness("replay", "T_gpu.pt", "--backend", FAULTY)
    assert code == 2 and "--device" in text
    assert project.harness("replay", "T_gpu.pt", "--backend", FAULTY, "--device", "cpu").code == 1


def test_a_folder_runs_under_pytest_on_any_backend(project, fail):
    fail("softmax"), fail("tanh")
    code, text = project.pytest("failures", "--harness-backend", FAULTY, "--harness-backend", "torch")
    assert code == 1 and "2 failed, 2 passed" in text


def test_only_what_is_fixed_where_it_failed_is_pruned(project, fail):
    fixed, broken = Path(fail("tanh").saved), Path(fail("softmax").saved)
    assert project.harness("replay", "failures", "--backend", "torch", "--prune").code == 0
    assert fixed.exists()
    source = Path(FAULTY.partition(":")[0]).read_text()
    project.write("mended.py", source.replace("x.tanh() + 0.5", "x.tanh()"))
    assert project.harness("replay", "failures", "--backend", "mended.py:Faulty", "--prune").code == 1
    assert (fixed.exists(), broken.exists()) == (False, True)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("touched",)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "truncated"),
        (lambda path: torch.save({"weights": torch.ones(2)}, path), "not a failure that the harness saved"),
        (lambda path: torch.save({"format": 1, "op": Payload(), "inputs": []}, path), "not a saved failure"),
        (lambda path: torch.save(store.read(path) | {"format": 99}, path), "has format 99"),
        (lambda path: torch.save(store.read(path) | {"wrt": [7]}, path), "not a whole saved failure"),
    ],
)
def test_a_bad_file_gets_one_line_and_runs_nothing(project, spoil, words):
    path = Path(shutil.copy(FIXTURE, "T_bad.pt"))
    spoil(path)
    before = path.read_bytes()
    code, text = project.harness("replay", path, "--backend", "torch")
    assert (code, len(text.splitlines())) == (2, 1) and words in text
    assert path.read_bytes() == before and not Path("touched").exists()
