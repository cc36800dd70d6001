"""Fresh processes that need not import torch: each is forked from a template that has done nothing else.

The template is started, not forked, so it holds none of the caller's memory, kernels or device.
multiprocessing's own fork server would run the user's script again in every process.

The template forks a keeper, and the keeper forks the process. Only a parent learns an exit code, so the
keeper reports it. It also ends the process and deletes its folder, even if the caller is killed.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from harness.model.errors import UsageError

# The path comes first, as it may be what finds this package.
_BOOT = (
    "import json, pkgutil, sys; main, arguments, *sys.path[:] = sys.argv[1:]; "
    "pkgutil.resolve_name(main)(*json.loads(arguments))"
)
_REQUEST_BYTES = 4096
# On macOS a forked process cannot use Metal, so there it starts Python afresh.
_MUST_EXEC = sys.platform != "linux"
_CAN_FORK = hasattr(os, "fork") and hasattr(os, "register_at_fork") and hasattr(socket, "send_fds")


def require_fork(feature: str) -> None:
    if not _CAN_FORK:
        raise UsageError(f"{feature} needs a system that can fork, such as Linux, macOS or WSL")


def after_fork(forget: Callable[[], Any]) -> None:
    """A forked copy of the caller must start processes of its own."""
    if _CAN_FORK:
        os.register_at_fork(after_in_child=forget)


class Template:
    """It imports `modules`, with `variables` added to the environment. It starts when it is first needed."""

    def __init__(self, *modules: str, **variables: str) -> None:
        self._modules, self._variables = modules, variables
        self._server: subprocess.Popen[bytes] | None = None
        self._environment: dict[str, str] = {}
        self._lock = threading.RLock()
        atexit.register(self.end)

    def fork(self, main: str, folder: str, descriptors: Sequence[int]) -> Connection:
        """Start a process that calls `main(folder, line)`. `descriptors` are that line, stdout and stderr.

        Returns the line to its keeper, which takes signals to pass on, and sends back the exit code.
        """
        keeper, far_end = Pipe()
        request = json.dumps([main, folder, _MUST_EXEC]).encode().ljust(_REQUEST_BYTES)
        with self._lock, far_end:
            # Libraries read the environment when they are imported, so another one needs another template.
            # In a forked caller it is no child, and so counts as ended.
            environment = _environment() | self._variables
            if not self._server or self._server.poll() is not None or environment != self._environment:
                self._start(environment, stderr=descriptors[-1])
            socket.send_fds(self._requests, [request], [far_end.fileno(), *descriptors])
        return keeper

    def _start(self, environment: dict[str, str], stderr: int) -> None:
        self.end()
        self._environment = environment
        self._requests, far_end = socket.socketpair()
        with far_end:
            self._server = subprocess.Popen(
                _command(f"{__name__}:serve", far_end.fileno(), self._modules),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                pass_fds=[far_end.fileno()],
                # So that Ctrl-C reaches the caller alone.
                start_new_session=True,
            )

    def end(self) -> None:
        """The processes that it has forked live on."""
        server, self._server = self._server, None
        if server:
            with server, self._requests:
                server.kill()


def _environment() -> dict[str, str]:
    """JAX must share the GPU with this process, and must not narrow the float64 arrays that it is sent."""
    lasting = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    jax = sys.modules.get("jax")
    x64 = {"JAX_ENABLE_X64": str(bool(jax.config.jax_enable_x64))} if jax else {}
    return {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **lasting, **x64}


def _command(main: str, *arguments: Any) -> list[str]:
    return [sys.executable, "-u", "-P", "-c", _BOOT, main, json.dumps(arguments), *map(str, sys.path)]


def serve(descriptor: int, modules: Sequence[str]) -> None:
    """The template's whole life."""
    # What is imported stays. To look for garbage in it takes time, and in a fork it copies every page.
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    requests = socket.socket(fileno=descriptor)
    requests.setblocking(True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (received := socket.recv_fds(requests, _REQUEST_BYTES, 4))[0]:
        request, descriptors, *_ = received
        if not os.fork():
            requests.close()
            _keep(Connection(descriptors[0]), descriptors[1:], *json.loads(request))
        for descriptor in descriptors:
            os.close(descriptor)


def _keep(caller: Connection, descriptors: Sequence[int], main: str, folder: str, must_exec: bool) -> None:
    """The keeper's whole life. It ends by killing its own group, and so all that the process started."""

    def report_exit() -> None:
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with suppress(OSError), socket.socket(fileno=descriptors[0]) as line:
            caller.send(code)
            # Closing would not do, as a process that the kernel forked holds it open.
            line.shutdown(socket.SHUT_RDWR)

    def pass_on(number: int) -> None:
        # Once it has been waited for, its id may be another's.
        if waiting.is_alive():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    os.setsid()
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not (pid := os.fork()):
            caller.close()
            _run(main, folder, must_exec, *descriptors)
        waiting = threading.Thread(target=report_exit)
        waiting.start()
        with suppress(EOFError, OSError):
            while (number := caller.recv()) != signal.SIGKILL:
                pass_on(number)
        pass_on(signal.SIGKILL)
        waiting.join()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


def _run(main: str, folder: str, must_exec: bool, line: int, stdout: int, stderr: int) -> NoReturn:
    try:
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        if must_exec:
            os.execv(sys.executable, _command(main, folder, line))
        pkgutil.resolve_name(main)(folder, line)
    except SystemExit as leaving:
        os._exit(leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
