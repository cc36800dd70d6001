"""Running a function in another process, which may crash or hang without taking this one down.

This guards against accidents. It is no sandbox: the other process has all the rights of this one.
"""

import importlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from harness.engine import pickling
from harness.model.crash_logs import LOG_NAME, Watchdog, cause_of_death, read_log
from harness.model.errors import UsageError, one_line

Value = TypeVar("Value")
# For imports and the like. A caller's limit is for its own work.
_STARTING_SECONDS = 300.0
# The path comes first, as it may be what finds this package.
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from harness.engine.isolation import serve; serve(sys.argv[1])"
)


class Died(Exception):
    """The other process ended without an answer."""

    def __init__(self, cause: str, timed_out: bool, lines: list[str], notes: dict[str, Any]) -> None:
        super().__init__(cause)
        self.cause, self.timed_out = cause, timed_out
        # The end of its stderr, and its stack.
        self.lines = lines
        # The last that it left under each name.
        self.notes = notes


class Child:
    """The other process's hold on its clock, and on what is known of it if it dies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._watchdog = Watchdog(folder, _STARTING_SECONDS, take_stderr=False)
        self._watchdog.__enter__()
        self._seconds = 0.0

    def allow(self, seconds: float) -> None:
        """End this process as hung, unless it calls again or finishes within `seconds`."""
        if seconds != self._seconds:
            self._seconds = seconds
            self.note("seconds", seconds)
        self._watchdog.allow(seconds - _STARTING_SECONDS)

    def note(self, name: str, value: Any) -> None:
        pickling.write(self._folder / f"{name}.note", value)


def run_apart(
    work: Callable[..., Value],
    *args: Any,
    timeout: float,
    imports: Sequence[str] = (),
    quiet: bool = False,
) -> Value:
    """`work(child, *args)` in a fresh process: its value, or its exception. Raises Died if it has neither.

    Lambdas and closures travel by cloudpickle. The modules in `imports` are imported first.
    With `quiet`, what the process prints is shown only if it dies.
    """
    with tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        pickling.write(folder / "setting", (_module_files(), [*_device_modules(), *imports], timeout))
        try:
            pickling.write(folder / "work", (work, args))
        except Exception as error:
            raise UsageError(f"{_CANNOT_SEND}: {one_line(error)}. {_ADVICE}") from error
        with _started(folder, quiet) as process:
            code = process.wait()
        if not (folder / "answer").exists():
            raise _death(folder, code)
        if not quiet:
            sys.stderr.write((folder / LOG_NAME).read_text(errors="replace"))
        value, error = pickling.read(folder / "answer")
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]


_CANNOT_SEND = "the function and its example cannot be sent to another process"
_ADVICE = "What cannot be pickled must be defined at the top level of a module that can be imported"


@contextmanager
def _started(folder: Path, quiet: bool) -> Iterator["subprocess.Popen[bytes]"]:
    # Files, not pipes: a process that the kernel forked would hold a pipe open.
    with (folder / LOG_NAME).open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-c", _BOOT, str(folder), json.dumps(list(map(str, sys.path)))],
            stdin=subprocess.DEVNULL,
            stdout=log if quiet else None,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _death(folder: Path, code: int) -> Died:
    notes = {path.stem: pickling.read(path) for path in folder.glob("*.note")}
    log, seconds = read_log(folder), notes.pop("seconds", _STARTING_SECONDS)
    cause = f"it hung: still running after {seconds:g} s" if log.timed_out else cause_of_death(code)
    return Died(cause, log.timed_out, log.lines, notes)


def _module_files() -> dict[str, str]:
    files = {
        name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())
    }
    return {name: file for name, file in files.items() if isinstance(file, str) and name != "__main__"}


def _device_modules() -> list[str]:
    """A device from another package exists only once that package is imported."""
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and getattr(torch, accelerator.type, None)
    return [getattr(module, "__name__", type(module).__module__)] if module else []


class _ParentsModules:
    """Finds what the parent loaded from a file that is not on the path, as pytest may load a test."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name in self._files:
            return importlib.util.spec_from_file_location(name, self._files[name])
        is_package = any(each.startswith(f"{name}.") for each in self._files)
        return ModuleSpec(name, None, is_package=True) if is_package else None


def serve(name: str) -> NoReturn:
    """The other process's whole life."""
    folder = Path(name)
    child = Child(folder)
    try:
        work, args, timeout = _receive(folder)
        child.allow(timeout)
        answer = work(child, *args), None
    except Exception as error:
        if not isinstance(error, UsageError):
            error = RuntimeError(f"in the other process:\n{traceback.format_exc()}")
        answer = None, error
    child.allow(_STARTING_SECONDS)
    pickling.write(folder / "answer", answer)
    # A dead device, or a thread that the kernel left behind, may hang a normal exit.
    os._exit(0)


def _receive(folder: Path) -> tuple[Callable[..., Any], tuple[Any, ...], float]:
    files, imports, timeout = pickling.read(folder / "setting")
    sys.meta_path.append(_ParentsModules(files))
    try:
        for module in imports:
            if module in files:
                importlib.import_module(module)
        return *pickling.read(folder / "work"), timeout
    except Exception as error:
        raise UsageError(f"{_CANNOT_SEND}: {one_line(error)}. {_ADVICE}") from None
