"""Running a function in another process, which may crash or hang without taking this one down.

This guards against accidents. It is no sandbox: the other process has all the rights of this one.
"""

import faulthandler
import importlib
import io
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch

from harness.model.call import Call
from harness.model.errors import UsageError, one_line
from harness.process import pickling
from harness.process.crash_logs import LOG_NAME, cause_of_death, read_log, read_stack, stack_text
from harness.process.forking import Template, require_fork
from harness.process.surroundings import Surroundings

Value = TypeVar("Value")
# For imports and the like. A caller's limit is for its own work.
STARTING_SECONDS = 300.0
_MESSAGE_LINES = 12
# The first backward imports the second of these, which takes a second.
_TEMPLATE = Template(__name__, "torch.fx.experimental.symbolic_shapes")


class Died(Exception):
    """The other process ended without an answer."""

    def __init__(self, code: int, folder: Path) -> None:
        self.code, self.stack = code, stack_text(read_stack(folder))
        # The last that it left under each name.
        self.notes = {path.stem: pickling.read(path) for path in folder.glob("*.note")}
        # The lines are the end of its stderr, and its stack.
        seconds, _, self.lines = read_log(folder)
        self.timed_out = bool(seconds)
        self.cause = f"it hung: still running after {seconds:g} s" if seconds else cause_of_death(code)
        super().__init__(self.cause)


@dataclass(frozen=True)
class Raised:
    """An exception in the other process, where it may be of a class that cannot be pickled."""

    summary: str
    # The user's frames, and then what the summary leaves out of the message.
    stack: str
    not_implemented: bool
    # What to raise in its place.
    error: Exception

    @classmethod
    def of(cls, error: Exception) -> "Raised":
        rest = "".join(f"{line}\n" for line in str(error).strip().splitlines()[1:_MESSAGE_LINES])
        stack = stack_text(traceback.extract_tb(error.__traceback__)) + rest
        copy = RuntimeError("".join(["in the other process:\n", *traceback.format_exception(error)]))
        portable = error if isinstance(error, UsageError) else copy
        return cls(one_line(error), stack, isinstance(error, NotImplementedError), portable)


class Child:
    """The other process's hold on its clock, and on what is known of it if it dies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._log = os.open(folder / LOG_NAME, os.O_WRONLY | os.O_APPEND)
        # Kept from one call to the next.
        self.state: Any = None
        faulthandler.enable(self._log)
        faulthandler.register(signal.SIGUSR1, self._log)

    def allow(self, seconds: float | None) -> None:
        """End this process as hung, unless it calls again or finishes within `seconds`."""
        faulthandler.cancel_dump_traceback_later()
        if seconds:
            # This timer is a thread in C, so it also ends native code that holds the GIL.
            faulthandler.dump_traceback_later(seconds, exit=True, file=self._log)

    def note(self, name: str, value: Any) -> None:
        pickling.write(self._folder / f"{name}.note", value)


class Process:
    """Another Python process, which lasts until it is closed, as does all that it starts.

    It first imports the modules in `imports`. `stdout` and `stderr` are descriptors. Without a `stderr`,
    what it prints there is held back until it answers, and is quoted if it dies.
    """

    def __init__(
        self,
        imports: Sequence[str] = (),
        stdout: int = 1,
        stderr: int | None = None,
        template: Template = _TEMPLATE,
    ) -> None:
        require_fork("running in another process")
        # Another template's processes get only what they ask for.
        imports = [*_device_modules(), *imports] if template is _TEMPLATE else imports
        self.folder = Path(tempfile.mkdtemp(prefix="harness-"))
        pickling.write(self.folder / "start", (Surroundings(), imports))
        # It is ready when the process has answered or died.
        self.line, far_end = Pipe()
        self._log = self.folder / LOG_NAME
        with far_end, self._log.open("ab") as log:
            descriptors = far_end.fileno(), stdout, stderr or log.fileno()
            self._keeper = template.fork(f"{__name__}:serve", str(self.folder), descriptors)
        self._used = False

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with self.line, self._keeper, suppress(EOFError, OSError):
            self._keeper.send(signal.SIGKILL)
            # The keeper hangs up when all is gone. For an unused process, the template may be importing yet.
            while self._used:
                self._keeper.recv()
        shutil.rmtree(self.folder, ignore_errors=True)

    def call(self, work: Callable[..., Value], *args: Any, timeout: float | None) -> Value:
        """`work(child, *args)` over there: its value, or its exception. Raises Died if it has neither."""
        try:
            self.send(work, *args, timeout=timeout)
        except Exception as error:
            raise _cannot_send(error) from error
        answer = self.receive()
        if isinstance(answer, Died):
            raise answer
        if isinstance(answer, Raised):
            raise answer.error
        return answer  # type: ignore[no-any-return]

    def send(self, work: Callable[..., Any], *args: Any, timeout: float | None = None) -> None:
        """The first half of `call`. It raises whatever pickling does."""
        message, self._used = pickling.dumps(timeout, (work, args)), True
        with suppress(OSError):
            self.line.send_bytes(message)

    def receive(self) -> Any:
        """The second half: the value, a Raised or a Died."""
        try:
            answer = self.line.recv_bytes()
        except (EOFError, OSError):
            return self._death
        if self._log.stat().st_size:
            sys.stderr.write(self._log.read_text(errors="replace"))
            os.truncate(self._log, 0)
        return pickle.loads(answer)

    def stack_now(self) -> str:
        """Where it is busy."""
        with suppress(ConnectionError):
            self._keeper.send(signal.SIGUSR1)
        # The outermost frames are written last.
        deadline = time.monotonic() + 2.0
        while time.monotonic() < deadline and all(at.name != "serve" for at in read_stack(self.folder)):
            time.sleep(0.01)
        return stack_text(read_stack(self.folder))

    @cached_property
    def _death(self) -> Died:
        code = -signal.SIGKILL
        with suppress(EOFError, ConnectionError):
            code = self._keeper.recv()
        return Died(code, self.folder)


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


def _device_modules() -> list[str]:
    """A device from another package exists only once that package is imported."""
    accelerator = torch.accelerator.current_accelerator()
    module = accelerator and getattr(torch, accelerator.type, None)
    return [getattr(module, "__name__", type(module).__module__)] if module else []


def serve(folder_name: str, descriptor: int) -> NoReturn:
    """The other process's whole life."""
    os.set_inheritable(descriptor, False)
    folder, line = Path(folder_name), Connection(descriptor)
    child = Child(folder)
    surroundings, imports = pickling.read(folder / "start")
    surroundings.adopt()
    imports = [name for name in imports if name in surroundings.files]
    with suppress(EOFError, ConnectionError):
        while True:
            line.send_bytes(_answer(child, imports, line))
    # A dead device, or a thread that the kernel left behind, may hang a normal exit.
    os._exit(0)


def _answer(child: Child, imports: list[str], line: Connection) -> bytes:
    message, loaded = io.BytesIO(line.recv_bytes()), False
    timeout = pickle.load(message)
    try:
        child.allow(timeout and STARTING_SECONDS)
        for module in imports:
            importlib.import_module(module)
        work, args = pickle.load(message)
        # It may be large.
        del message
        loaded = True
        child.allow(timeout)
        return pickling.dumps(work(child, *args))
    except Exception as error:
        raised = Raised.of(error)
        return pickling.dumps(raised if loaded else replace(raised, error=_cannot_send(error)))
    finally:
        child.allow(None)
