"""A process that imports torch once and forks the ranks, so that a lost rank is cheap to replace.

multiprocessing's own fork server would run the user's script again in every rank.
"""

import faulthandler
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from harness.ranks.errors import Raised
from harness.ranks.worker import Job, Worker

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # Any other way of counting the GPUs would leave CUDA unusable after a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
_MAIN = f"""import sys
descriptor, folder, *sys.path[:] = sys.argv[1:]
from {__name__} import serve
serve(int(descriptor), folder)"""


@dataclass(frozen=True)
class Start:
    rank: int
    size: int
    device_type: str
    threads: int
    # The ranks meet in a file, which opens no port. They also leave their stacks there.
    folder: Path

    @property
    def stack_file(self) -> Path:
        return self.folder / f"stack-{self.rank}"


@dataclass(frozen=True)
class Load:
    """A pickled Program, and the surroundings in which the caller has it."""

    program: bytes
    path: list[str]
    directory: str
    environment: dict[str, str]


class Launcher:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="harness-ranks-"))
        self._connection, theirs = _pair()
        with theirs:
            # In a session of its own, so that Ctrl-C reaches the caller alone. It ends when the caller does.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), self.folder, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return not self._connection.closed and self._process.poll() is None

    def start(self, start: Start) -> tuple[int, Connection]:
        """The new rank's process id, and the line to it."""
        ours, theirs = _pair()
        with theirs:
            return self._ask(start, theirs), ours

    def end(self, pid: int) -> int:
        """Kill a rank, and return its exit code."""
        return self._ask(pid) if self.alive else -signal.SIGKILL

    def _ask(self, request: Start | int, line: socket.socket | None = None) -> int:
        try:
            self._connection.send(request)
            if line is not None:
                send_handle(self._connection, line.fileno(), self._process.pid)
            return int(self._connection.recv())
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | OSError):
                raise RuntimeError("the process that starts the ranks has died; see its stderr") from error
            raise

    def close(self) -> None:
        with suppress(OSError):
            self._connection.send(None)
        self._connection.close()
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def _pair() -> tuple[Connection, socket.socket]:
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    theirs.setblocking(True)
    return Connection(ours.detach()), theirs


def serve(descriptor: int, folder: str) -> None:
    connection, ranks = Connection(descriptor), set()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with suppress(EOFError, OSError):
            while (request := connection.recv()) is not None:
                if isinstance(request, Start):
                    ranks.add(pid := _fork(request, connection))
                    connection.send(pid)
                else:
                    ranks.remove(request)
                    connection.send(_kill(request))
    finally:
        for pid in ranks:
            _kill(pid)
        shutil.rmtree(folder, ignore_errors=True)
    # Tearing torch down takes half a second, for which the caller would wait.
    os._exit(0)


def _fork(start: Start, launcher: Connection) -> int:
    with Connection(recv_handle(launcher)) as line:
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            os.set_inheritable(line.fileno(), False)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            launcher.close()
            _be_rank(start, line)
        except SystemExit as stop:
            os._exit(stop.code if isinstance(stop.code, int) else 1)
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _kill(pid: int) -> int:
    """With any processes that the rank started."""
    for kill in (os.killpg, os.kill):
        with suppress(OSError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _be_rank(start: Start, line: Connection) -> None:
    stacks = os.open(start.stack_file, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=True)
    torch.set_num_threads(start.threads)
    worker = Worker()
    while True:
        request = line.recv_bytes()
        try:
            message: Job | Load = pickle.loads(request)
            reply: Any = worker.answer(message) if isinstance(message, Job) else _load(message, start, worker)
            answer = cloudpickle.dumps(reply)
        except Exception as error:
            answer = pickle.dumps(Raised.of(error, traceback.extract_tb(error.__traceback__)))
        sys.stdout.flush()
        line.send_bytes(answer)


def _load(load: Load, start: Start, worker: Worker) -> bool:
    sys.path[:] = load.path
    os.chdir(load.directory)
    os.environ.clear()
    os.environ.update(load.environment | _ENVIRONMENT)
    os.environ.update(RANK=str(start.rank), LOCAL_RANK=str(start.rank), WORLD_SIZE=str(start.size))
    if not dist.is_initialized():
        if start.device_type == "cuda":
            torch.cuda.set_device(start.rank)
        dist.init_process_group(
            "gloo" if start.device_type == "cpu" else "cpu:gloo,cuda:nccl",
            store=dist.FileStore(str(start.folder / "store"), start.size),
            rank=start.rank,
            world_size=start.size,
        )
    worker.program = pickle.loads(load.program)
    return True
