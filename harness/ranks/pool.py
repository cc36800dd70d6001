"""Ranks that the harness starts on this machine, and keeps between checks."""

import atexit
import os
import pickle
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import torch

from harness.model.errors import UsageError
from harness.ranks.errors import Died, Raised, Silence, Waiting, error_for
from harness.ranks.launcher import Launcher, Load, Start
from harness.ranks.pickling import pickled
from harness.ranks.worker import Job, Program, Reply

# Seconds that the others get once one rank has raised or died. They are most likely waiting for it.
_GRACE = 0.5
# Seconds to join the group and import the user's modules.
_LOADING = 300.0
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')

_pools: dict[tuple[int, str], "Pool"] = {}
_launchers: list[Launcher] = []
_lock = threading.RLock()


class Pool:
    def __init__(self, size: int, device_type: str) -> None:
        self.size, self.device_type = size, device_type
        # How often the ranks were stopped, and their graphs lost.
        self.generation = 0
        self.released: list[int] = []
        self._ranks: list[tuple[Start, int, Connection]] = []
        self._program: Program | None = None
        self._modules: dict[str, Any] = {}

    @property
    def running(self) -> bool:
        return bool(self._ranks)

    def run(self, program: Program, jobs: Sequence[Job], stage: str, timeout: float) -> list[Reply]:
        with _lock:
            # An idle rank has nothing to say, unless it was killed.
            if any(line.poll() for *_, line in self._ranks):
                self.stop()
            if program is not self._program:
                self._load(program)
            return self._ask(jobs, stage, timeout)

    def _load(self, program: Program) -> None:
        load = Load(pickled(program, program.fn), list(map(str, sys.path)), os.getcwd(), dict(os.environ))
        # A module that was reloaded here would stay as it was on the ranks.
        modules = {name: _spec(each) for name, each in list(sys.modules.items())}
        if any(self._modules.get(name, spec) is not spec for name, spec in modules.items()):
            self.stop()
        self._modules |= modules
        if not self._ranks:
            self._start()
        try:
            self._ask([load] * self.size, "import of the function", _LOADING)
        except RuntimeError as error:
            self.stop()
            raise UsageError(f"the ranks could not be set up: {error}") from None
        self._program = program

    def _start(self) -> None:
        if self.device_type == "cuda" and torch.cuda.device_count() < self.size:
            raise UsageError(
                f"{self.size} ranks need a GPU each, and torch finds {torch.cuda.device_count()}; "
                "with the example on the CPU they use gloo"
            )
        if not (_launchers and _launchers[0].alive):
            stop_all()
            _launchers.append(Launcher())
        folder = Path(tempfile.mkdtemp(dir=_launchers[0].folder))
        for rank in range(self.size):
            start = Start(
                rank, self.size, self.device_type, max(1, torch.get_num_threads() // self.size), folder
            )
            self._ranks.append((start, *_launchers[0].start(start)))

    def _ask(self, messages: Sequence[Any], stage: str, timeout: float) -> list[Any]:
        payloads = [pickled(each) for each in messages]
        try:
            replies = self._exchange(payloads, timeout)
        except BaseException:
            self.stop()
            raise
        error = error_for(replies, stage, timeout, recoverable=True)
        if error is None:
            return replies
        # Only ranks that all raised at the same line are sure to have no collective half done.
        if not all(isinstance(each, Raised) and each.stack == replies[0].stack for each in replies):
            self.stop()
        raise error

    def _exchange(self, payloads: Sequence[bytes], timeout: float) -> list[Any]:
        pending = {line: start.rank for start, _, line in self._ranks}
        for line, payload in zip(pending, payloads):
            with suppress(OSError):
                line.send_bytes(payload)
        replies: dict[int, Any] = {}
        deadline = time.monotonic() + timeout
        while pending and (ready := wait(list(pending), max(0.0, deadline - time.monotonic()))):
            for line in [each for each in pending if each in ready]:
                rank = pending.pop(line)
                try:
                    replies[rank] = pickle.loads(line.recv_bytes())
                except (EOFError, ConnectionError):
                    replies[rank] = self._death(rank)
                if isinstance(replies[rank], Silence):
                    deadline = min(deadline, time.monotonic() + _GRACE)
        replies |= {rank: Waiting.at(self._stack_now(rank)) for rank in pending.values()}
        return [replies[rank] for rank in range(self.size)]

    def _death(self, rank: int) -> Died:
        start, pid, line = self._ranks[rank]
        line.close()
        return Died.of(_launchers[0].end(pid), _frames(start.stack_file))

    def _stack_now(self, rank: int) -> list[FrameSummary]:
        start, pid, _ = self._ranks[rank]
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)
        deadline = time.monotonic() + 2.0
        while time.monotonic() < deadline and not any(
            each.name == "serve" for each in _frames(start.stack_file)
        ):
            time.sleep(0.01)
        return _frames(start.stack_file)

    def stop(self) -> None:
        ranks, self._ranks, self._program = self._ranks, [], None
        self.generation += bool(ranks)
        for _, pid, line in ranks:
            if not line.closed:
                line.close()
                _launchers[0].end(pid)

    def leave_nothing(self) -> None:
        """Stop the ranks, and the launcher too unless another pool needs it."""
        with _lock:
            self.stop()
            if not any(each.running for each in _pools.values()):
                stop_all()


def pool_of(size: int, device_type: str) -> Pool:
    return _pools.setdefault((size, device_type), Pool(size, device_type))


@atexit.register
def stop_all() -> None:
    for pool in _pools.values():
        pool.stop()
    while _launchers:
        _launchers.pop().close()


def _forget() -> None:
    """A forked child starts ranks of its own."""
    _pools.clear()
    _launchers.clear()


os.register_at_fork(after_in_child=_forget)


def _spec(module: Any) -> Any:
    # Not getattr, which would wake a lazily imported module.
    return (
        object.__getattribute__(module, "__dict__").get("__spec__") if isinstance(module, type(sys)) else None
    )


def _frames(file: Path) -> list[FrameSummary]:
    """Of the main thread, which faulthandler writes last, outermost first."""
    text = file.read_text(errors="replace") if file.exists() else ""
    found = _FRAME.findall(text.rpartition("most recent call first")[2])
    return [FrameSummary(path, int(line), name) for path, line, name in reversed(found)]
