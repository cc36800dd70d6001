"""A user's folder, and the harness run in it: in this process to be quick, or in real ones."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from harness.cli import main

KERNELS = Path(__file__).with_name("kernels.py")
CUBES = ("my_cases.py", "--backend", "kernels.py:Cubes", "--check", "output", "--check", "gradient")
PATIENCE = 180


class Finished(NamedTuple):
    code: int
    text: str


class Project:
    def __init__(self, folder, capsys=None):
        self.folder, self._capsys, self._processes = folder, capsys, []
        folder.mkdir(exist_ok=True)
        shutil.copy(KERNELS, folder)

    def __enter__(self):
        self._path = list(sys.path)
        # transformers imports a package of this name, which would be found before the folder's file.
        self._hidden = {name: sys.modules.pop(name) for name in {KERNELS.stem} & set(sys.modules)}
        return self

    def __exit__(self, *exception):
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        sys.path[:] = self._path
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(self.folder)):
                del sys.modules[name]
        sys.modules.update(self._hidden)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def fate(self, *fates):
        self.write("my_cases.py", f"from kernels import fated\n\ncube_cases = fated(*{fates})\n")

    def harness(self, *arguments):
        with pytest.raises(SystemExit) as raised:
            main(list(map(str, arguments)))
        return Finished(raised.value.code, "".join(self._capsys.readouterr()))

    def run(self, *arguments):
        return self.harness("run", "-n", "0", *arguments)

    def pytest(self, *arguments):
        code = pytest.main(
            ["--disable-plugin-autoload", "-pharness.plugin", "-pno:cacheprovider", *arguments]
        )
        return Finished(code, "".join(self._capsys.readouterr()))

    def start(self, *arguments, module="harness", env=None, **options):
        """A process group of its own, as a shell would give it."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=self.folder,
            env=inherited | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            **options,
        )
        self._processes.append(process)
        return process

    def spawn(self, *arguments, **options):
        return finish(self.start(*arguments, **options))

    def record(self, out="reports"):
        return json.loads((self.folder / out / "results.json").read_text())

    def results(self, out="reports"):
        return {each["case"]: each for each in self.record(out)["results"]}

    def statuses(self, out="reports"):
        return {case: each["status"] for case, each in self.results(out).items()}

    def calls(self):
        """For each call of the kernel: its fate, process, threads and visible GPUs."""
        return [tuple(line.split()) for line in (self.folder / "calls").read_text().splitlines()]

    def files(self, out="reports"):
        return {path: path.read_bytes() for path in (self.folder / out).rglob("*") if path.is_file()}


def finish(process):
    text = process.communicate(timeout=PATIENCE)[0]
    assert "Traceback" not in text and "INTERNALERROR" not in text, text
    return Finished(process.returncode, text)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
