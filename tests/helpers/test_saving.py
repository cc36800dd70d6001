import os
import re
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harness import save_checkpoint, save_permutation_error
from harness.helpers.saving import write_atomically


class WhileSaving:
    """Runs `action` in the middle of torch.save, and is saved as 0."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


def raising(error):
    def action():
        raise error

    return WhileSaving(action)


def files(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def in_child(script, *arguments):
    command = [sys.executable, "-c", f"import os, sys, harness, torch\n{script}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_case_is_saved_under_its_time_in_a_new_folder(tmp_path):
    folder = tmp_path / "new [folder]" / "op"
    path = save_permutation_error({"x": torch.arange(3)}, str(folder))
    assert files(folder) == [path.name]
    assert re.fullmatch(r"T_\d{8}_\d{6}_\w+\.pt", path.name)
    assert torch.load(path, weights_only=True)["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("error_dir", [None, ""])
def test_nothing_is_saved_without_a_folder(tmp_path, monkeypatch, error_dir):
    monkeypatch.chdir(tmp_path)
    assert save_permutation_error(1, error_dir) is None
    assert not list(tmp_path.iterdir())


def test_two_saves_in_one_second_both_survive(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "20270105_101500")
    paths = [save_permutation_error(7, tmp_path) for _ in range(2)]
    assert len(set(paths)) == 2
    assert [torch.load(path) for path in paths] == [7, 7]


def test_cap_counts_only_saved_cases(tmp_path):
    for name in ("notes.txt", "model.pt", "T_notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "T_folder.pt").mkdir()
    paths = [save_permutation_error(n, tmp_path, max_cases=2) for n in range(3)]
    assert [torch.load(path) for path in paths[:2]] == [0, 1]
    assert paths[2] is None
    paths[0].unlink()
    assert save_permutation_error(3, tmp_path, max_cases=2)


def test_same_digest_is_stored_once_even_at_the_cap(tmp_path):
    first = save_permutation_error("first", tmp_path, 1, digest="3fa2")
    assert save_permutation_error("again", tmp_path, 1, digest="3fa2") == first
    assert torch.load(first) == "first"
    with pytest.raises(ValueError, match="letters and digits"):
        save_permutation_error(1, tmp_path, digest="a/b")


def test_cap_is_exact_across_threads(tmp_path):
    slow = WhileSaving(lambda: time.sleep(0.01))
    with ThreadPoolExecutor(6) as pool:
        paths = pool.map(lambda _: save_permutation_error(slow, tmp_path, 4), range(12))
    assert sorted(path.name for path in paths if path) == files(tmp_path)
    assert len(files(tmp_path)) == 4


def test_cap_is_exact_across_processes(tmp_path):
    # Each save is slow, so that without a lock all six processes would count the same files.
    script = """
import multiprocessing, time
class Slow:
    def __reduce__(self):
        time.sleep(0.02)
        return int, ()
def work():
    start.wait()
    for _ in range(4):
        if path := harness.save_permutation_error(Slow(), sys.argv[1], 7):
            os.write(1, f"{path.name}\\n".encode())
context = multiprocessing.get_context("fork")
start = context.Barrier(6)
for _ in range(6):
    context.Process(target=work).start()
"""
    child = in_child(script, tmp_path)
    assert sorted(child.stdout.split()) == files(tmp_path), child.stderr
    assert [torch.load(path, weights_only=False) for path in tmp_path.glob("T_*.pt")] == [0] * 7


def test_case_is_not_visible_until_it_is_whole(tmp_path):
    seen = []
    save_permutation_error(
        WhileSaving(lambda: seen.append([*tmp_path.glob("T_*"), *tmp_path.glob("*.pt")])), tmp_path
    )
    assert seen == [[]]
    assert len(files(tmp_path)) == 1


def test_failed_save_warns_and_leaves_nothing(tmp_path):
    with pytest.warns(RuntimeWarning, match="cannot be pickled"):
        assert save_permutation_error(raising(TypeError("cannot be pickled")), tmp_path, 1) is None
    assert not files(tmp_path)
    assert save_permutation_error(1, tmp_path, 1)


def test_failed_save_does_not_raise_when_warnings_are_errors(tmp_path, capsys):
    (tmp_path / "a file").touch()
    with warnings.catch_warnings(action="error"):
        assert save_permutation_error(1, tmp_path / "a file") is None
    assert "could not save" in capsys.readouterr().err


def test_best_checkpoint_outlives_later_ones(tmp_path):
    path = tmp_path / "run" / "state.pt"
    save_checkpoint({"step": 1}, False, path)
    assert files(path.parent) == ["state.pt"]
    save_checkpoint({"step": 2}, True, str(path))
    save_checkpoint({"step": 3}, False, path)
    saved = {name: torch.load(path.parent / name)["step"] for name in files(path.parent)}
    assert saved == {"best_state.pt": 2, "state.pt": 3}


def test_interrupt_leaves_the_old_checkpoints_whole(tmp_path):
    save_checkpoint("old", True, tmp_path / "state.pt")
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(raising(KeyboardInterrupt()), True, tmp_path / "state.pt")
    assert [torch.load(tmp_path / name) for name in files(tmp_path)] == ["old", "old"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "save",
    [
        "save_checkpoint(Kill(), True, sys.argv[1] + '/state.pt')",
        "save_permutation_error(Kill(), sys.argv[1])",
    ],
)
def test_killed_writer_tears_nothing_and_blocks_nobody(tmp_path, save):
    save_checkpoint("old", True, tmp_path / "state.pt")
    script = f"class Kill:\n    def __reduce__(self): os.kill(os.getpid(), 9)\nharness.{save}"
    assert in_child(script, tmp_path).returncode == -signal.SIGKILL
    assert [torch.load(path) for path in tmp_path.glob("*.pt")] == ["old", "old"]
    assert save_permutation_error(1, tmp_path, max_cases=1)
    assert not list(tmp_path.glob(".T_*"))


@pytest.mark.slow
def test_failed_write_names_its_cause_and_the_checkpoint(tmp_path):
    save_checkpoint("old", False, tmp_path / "state.pt")
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
harness.save_checkpoint(torch.zeros(100_000), False, sys.argv[1])
"""
    last_line = in_child(script, tmp_path / "state.pt").stderr.splitlines()[-1]
    assert last_line.endswith(f"File too large: '{tmp_path / 'state.pt'}'")
    assert [torch.load(tmp_path / name) for name in files(tmp_path)] == ["old"]


def test_atomic_write_gives_the_usual_permissions(tmp_path):
    (tmp_path / "plain").touch()
    write_atomically(tmp_path / "atomic", lambda file: file.write(b"text"))
    assert os.stat(tmp_path / "atomic").st_mode == os.stat(tmp_path / "plain").st_mode
