"""Running a function in another process, which may crash or hang without taking this one down.

This guards against accidents. It is no sandbox: the other process has all the rights of this one.
"""

import faulthandler
import importlib
import importlib.util
import os
import socket
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, TypeVar

import torch

from harness.model.call import Call
from harness.model.crash_logs import LOG_NAME, cause_of_death, read_log
from harness.model.errors import UsageError, one_line
from harness.process import pickling
from harness.process.forking import Fork

Value = TypeVar("Value")
# For imports and the like. A caller's limit is for its own work.
STARTING_SECONDS = 300.0
_POLL_SECONDS = 0.05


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
        self._log = os.open(folder / LOG_NAME, os.O_WRONLY | os.O_APPEND)
        self._seconds = 0.0
        # Kept from one call to the next.
        self.state: Any = None
        faulthandler.enable(self._log)

    def allow(self, seconds: float) -> None:
        """End this process as hung, unless it calls again or finishes within `seconds`."""
        if seconds != self._seconds:
            self._seconds = seconds
            self.note("seconds", seconds)
        # This timer is a thread in C, so it also ends native code that holds the GIL.
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._log)

    def note(self, name: str, value: Any) -> None:
        pickling.write(self._folder / f"{name}.note", value)


class Process:
    """Another Python process, which lasts as long as the `with` block, as does all that it starts.

    It first imports the modules in `imports`. What it prints goes to `stdout`, a descriptor.
    """

    def __init__(self, imports: Sequence[str] = (), stdout: int | None = None) -> None:
        self._imports, self._stdout = imports, stdout

    def __enter__(self) -> "Process":
        with ExitStack() as stack:
            name = stack.enter_context(TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True))
            self._folder = Path(name)
            pickling.write(self._folder / "setting", (_module_files(), [*_device_modules(), *self._imports]))
            self._bell, theirs = map(stack.enter_context, socket.socketpair())
            self._bell.settimeout(_POLL_SECONDS)
            self._log = stack.enter_context((self._folder / LOG_NAME).open("ab"))
            descriptors = theirs.fileno(), 1 if self._stdout is None else self._stdout, self._log.fileno()
            self._process = Fork(f"{__name__}:serve", self._folder, descriptors, _environment())
            stack.callback(self._process.kill)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def call(self, work: Callable[..., Value], *args: Any, timeout: float) -> Value:
        """`work(child, *args)` over there: its value, or its exception. Raises Died if it has neither."""
        try:
            pickling.write(self._folder / "work", (work, args, timeout))
        except Exception as error:
            raise _cannot_send(error) from error
        self._bell.sendall(b"!")
        while not self._has_answered():
            # Asked, and not read off the socket, which a process that the kernel forked would hold open.
            if (code := self._process.poll()) is not None:
                raise self._death(code)
        sys.stderr.write((self._folder / LOG_NAME).read_text(errors="replace"))
        self._log.truncate(0)
        value, raised = pickling.read(self._folder / "answer")
        if raised is not None:
            raise raised
        return value  # type: ignore[no-any-return]

    def _has_answered(self) -> bool:
        with suppress(TimeoutError):
            return bool(self._bell.recv(1))
        return False

    def _death(self, code: int) -> Died:
        notes = {path.stem: pickling.read(path) for path in self._folder.glob("*.note")}
        log, seconds = read_log(self._folder), notes.pop("seconds", STARTING_SECONDS)
        cause = f"it hung: still running after {seconds:g} s" if log.timed_out else cause_of_death(code)
        return Died(cause, log.timed_out, log.lines, notes)


class Timeout:
    """How long a step may take before it counts as hung, unless `limit` says so."""

    # The example's first run may compile, and its size is not ours to choose.
    FOR_THE_EXAMPLE, FOR_A_VARIANT = 120, 60
    ELEMENTS_PER_SECOND, TIMES_THE_SLOWEST = 20_000, 10

    def __init__(self, limit: float | None) -> None:
        self._limit, self._slowest = limit, 0.0

    def took(self, seconds: float) -> None:
        self._slowest = max(self._slowest, seconds)

    def seconds(self, call: Call, variant: bool) -> float:
        least = self.FOR_A_VARIANT if variant else self.FOR_THE_EXAMPLE
        for_its_size = sum(array.size for array in call.arrays) // self.ELEMENTS_PER_SECOND
        return self._limit or max(least + for_its_size, round(self.TIMES_THE_SLOWEST * self._slowest))


def _cannot_send(error: Exception) -> UsageError:
    return UsageError(
        f"the function and its example cannot be sent to another process: {one_line(error)}. "
        "What cannot be pickled must be defined at the top level of a module that can be imported"
    )


def _environment() -> dict[str, str]:
    """JAX must share the GPU with this process, and must not narrow the float64 arrays that it is sent."""
    jax = sys.modules.get("jax")
    x64 = {"JAX_ENABLE_X64": str(bool(jax.config.jax_enable_x64))} if jax else {}
    return {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, **x64}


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


def serve(folder: Path, descriptor: int) -> NoReturn:
    """The other process's whole life."""
    bell = socket.socket(fileno=descriptor)
    child = Child(folder)
    files, imports = pickling.read(folder / "setting")
    sys.meta_path.append(_ParentsModules(files))
    while bell.recv(1):
        child.allow(STARTING_SECONDS)
        answer = _answer(child, folder, [module for module in imports if module in files])
        pickling.write(folder / "answer", answer)
        faulthandler.cancel_dump_traceback_later()
        bell.sendall(b"!")
    # A dead device, or a thread that the kernel left behind, may hang a normal exit.
    os._exit(0)


def _answer(child: Child, folder: Path, imports: list[str]) -> tuple[Any, Exception | None]:
    try:
        for module in imports:
            importlib.import_module(module)
        work, args, timeout = pickling.read(folder / "work")
    except Exception as error:
        return None, _cannot_send(error)
    child.allow(timeout)
    try:
        return work(child, *args), None
    except UsageError as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"in the other process:\n{traceback.format_exc()}")
