"""Fresh processes that need not import torch: each is forked from a template that has done nothing else.

The template is started, not forked, so it holds none of the caller's memory, kernels or device.
"""

import atexit
import importlib
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

# The path comes first, as it may be what finds this package.
_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
# The first backward imports the last of these, which takes a second.
_PRELOADED = ("harness.process.isolation", "torch.fx.experimental.symbolic_shapes")
_LONGEST_PATH = 4096
# On macOS a forked process cannot use Metal, so there it starts Python afresh.
_MUST_EXEC = sys.platform != "linux"
_AFRESH = (
    "import pathlib, pkgutil, sys; main, folder, line, *sys.path[:] = sys.argv[1:]; "
    "pkgutil.resolve_name(main)(pathlib.Path(folder), int(line))"
)


class _Template:
    def __init__(self, environment: Mapping[str, str], log: int) -> None:
        self.environment = environment
        self.requests, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )


_templates: list[_Template] = []
_lock = threading.RLock()
# A forked caller starts its own.
os.register_at_fork(after_in_child=_templates.clear)


@atexit.register
def _end_template() -> None:
    while _templates:
        template = _templates.pop()
        template.requests.close()
        template.process.kill()
        template.process.wait()


def _template(environment: Mapping[str, str], log: int) -> _Template:
    """Libraries read the environment when they are imported, so another one needs another template."""
    lasting = {name: value for name, value in environment.items() if name != "PYTEST_CURRENT_TEST"}
    if not (_templates and _templates[0].environment == lasting and _templates[0].process.poll() is None):
        _end_template()
        _templates.append(_Template(lasting, log))
    return _templates[0]


class Fork:
    """A process, in a session of its own, that calls the function named `main` with `folder` and `line`.

    `descriptors` are that line, its stdout and its stderr.
    """

    def __init__(
        self, main: str, folder: Path, descriptors: Sequence[int], environment: Mapping[str, str]
    ) -> None:
        request = folder / "request.json"
        request.write_text(json.dumps([main, _MUST_EXEC, os.getcwd(), list(map(str, sys.path))]))
        # Over this come its id and then its exit code, a line each.
        self._status, theirs = socket.socketpair()
        self._heard, self._closed = b"", False
        with _lock, theirs:
            message = os.fsencode(request).ljust(_LONGEST_PATH, b"\0")
            requests = _template(environment, descriptors[-1]).requests
            socket.send_fds(requests, [message], [theirs.fileno(), *descriptors])

    def _listen(self, flags: int = socket.MSG_DONTWAIT) -> list[int]:
        with suppress(BlockingIOError):
            while not self._closed:
                more = self._status.recv(64, flags)
                self._heard, self._closed = self._heard + more, not more
        return list(map(int, self._heard.split()))

    def poll(self) -> int | None:
        """Its exit code, once it has ended."""
        heard = self._listen()
        return (heard[1] if heard[1:] else -signal.SIGKILL) if self._closed else None

    def kill(self) -> None:
        """With all that it started. One that has not begun will find its line closed."""
        with self._status:
            if heard := self._listen():
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(heard[0], signal.SIGKILL)
                self._listen(flags=0)


def serve(descriptor: int) -> None:
    """The template's whole life."""
    for module in _PRELOADED:
        importlib.import_module(module)
    requests = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (received := socket.recv_fds(requests, _LONGEST_PATH, 4))[0]:
        message, descriptors, *_ = received
        if not os.fork():
            requests.close()
            _keep(Path(os.fsdecode(message.rstrip(b"\0"))), *descriptors)
        for each in descriptors:
            os.close(each)


def _keep(request: Path, status: int, *descriptors: int) -> NoReturn:
    """Only a parent learns an exit code, so each process has one that does nothing but wait for it."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if pid := os.fork():
            os.write(status, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        else:
            _run(request, status, *descriptors)
    finally:
        os._exit(0)


def _run(request: Path, status: int, line: int, stdout: int, stderr: int) -> NoReturn:
    try:
        os.setsid()
        os.write(status, b"%d\n" % os.getpid())
        os.close(status)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        main, must_exec, directory, sys.path[:] = json.loads(request.read_text())
        os.chdir(directory)
        if must_exec:
            arguments = main, str(request.parent), str(line), *sys.path
            os.execv(sys.executable, [sys.executable, "-u", "-P", "-c", _AFRESH, *arguments])
        importlib.invalidate_caches()
        pkgutil.resolve_name(main)(request.parent, line)
    except SystemExit as leaving:
        os._exit(leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
