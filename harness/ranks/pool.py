"""Ranks that the harness starts on this machine, and keeps between checks."""

import os
import select
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from harness.model.errors import Fault, UsageError, one_line
from harness.process import pickling
from harness.process.forking import Template, after_fork, require_fork
from harness.process.isolation import STARTING_SECONDS, Child, Died, Process, Raised
from harness.process.surroundings import Surroundings, loaded_modules
from harness.ranks.errors import RankError, Waiting, error_for
from harness.ranks.worker import Job, Program, Reply, Worker

# Seconds that the others get once one rank has raised or died. They are most likely waiting for it.
_GRACE = 0.5
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # Any other way of counting the GPUs would leave CUDA unusable after a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
_TEMPLATE = Template(__name__, **_ENVIRONMENT)
_STDERR = 2

_pools: dict[tuple[int, str], "Pool"] = {}
_lock = threading.RLock()
after_fork(_pools.clear)


def pool_of(size: int, device_type: str) -> "Pool":
    return _pools.setdefault((size, device_type), Pool(size, device_type))


class Pool:
    def __init__(self, size: int, device_type: str) -> None:
        self.size, self.device_type = size, device_type
        # How often the ranks were stopped, and their graphs lost.
        self.generation = 0
        self.released: list[int] = []
        self._ranks: list[Process] = []
        self._program: Program | None = None
        self._specs: dict[str, Any] = {}

    def run(self, program: Program, jobs: Sequence[Job], stage: str, timeout: float) -> list[Reply]:
        with _lock:
            # An idle rank has nothing to say, unless it was killed.
            if _ready(self._ranks, 0):
                self._stop()
            if program is not self._program:
                self._load(program)
            return self._ask(_answer, jobs, stage, timeout)

    def _load(self, program: Program) -> None:
        # A module that was reloaded here would stay as it was on the ranks.
        specs = {name: found.get("__spec__") for name, found in loaded_modules().items()}
        if any(self._specs.get(name, spec) is not spec for name, spec in specs.items()):
            self._stop()
        self._specs |= specs
        if not self._ranks:
            self._start()
        stage = "import of the function"
        try:
            self._ask(self._joining(), range(self.size), stage, STARTING_SECONDS)
            with pickling.module_sent_along(program.fn):
                self._ask(_take, [program] * self.size, stage, STARTING_SECONDS)
        except (RankError, Fault) as error:
            self._stop()
            raise UsageError(f"the ranks could not be set up: {error}") from None
        self._program = program

    def _start(self) -> None:
        require_fork("starting the ranks of harness.sharded")
        if self.device_type == "cuda" and torch.cuda.device_count() < self.size:
            raise UsageError(
                f"{self.size} ranks need a GPU each, and torch finds {torch.cuda.device_count()}; "
                "with the example on the CPU they use gloo"
            )
        self._ranks = [Process(stderr=_STDERR, template=_TEMPLATE) for _ in range(self.size)]

    def _joining(self) -> Callable[[Child, int], None]:
        """What makes a rank take on the caller's present surroundings, and join the group unless it has."""
        size, on_gpu, threads = self.size, self.device_type == "cuda", torch.get_num_threads()
        surroundings, environment = Surroundings(), os.environ | _ENVIRONMENT
        # The ranks meet in a file, which opens no port.
        meeting = str(self._ranks[0].folder / "store")

        def join(child: Child, rank: int) -> None:
            surroundings.adopt()
            os.environ.clear()
            os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
            child.state = child.state or Worker()
            if not dist.is_initialized():
                torch.set_num_threads(max(1, threads // size))
                # On shared cores gloo's threads, once woken, would push aside the one that they wait for.
                with suppress(AttributeError, OSError):
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                if on_gpu:
                    torch.cuda.set_device(rank)
                backend, store = "cpu:gloo,cuda:nccl" if on_gpu else "gloo", dist.FileStore(meeting, size)
                dist.init_process_group(backend, store=store, rank=rank, world_size=size)

        return join

    def _ask(self, work: Callable[..., Any], arguments: Sequence[Any], stage: str, timeout: float) -> Any:
        """The replies of the ranks, each to `work` with its own argument."""
        try:
            self._send(work, arguments)
            replies = self._receive(timeout)
        except BaseException:
            self._stop()
            raise
        error = error_for(replies, stage, timeout, recoverable=True)
        if error is None:
            return replies
        # Only ranks that all raised at the same line are sure to have no collective half done.
        if not all(isinstance(reply, Raised) and reply.stack == replies[0].stack for reply in replies):
            self._stop()
        raise error

    def _send(self, work: Callable[..., Any], arguments: Sequence[Any]) -> None:
        try:
            for rank, own in zip(self._ranks, arguments):
                rank.send(work, own)
        except Exception as error:
            raise UsageError(
                f"the function or an argument cannot be sent to the ranks: {one_line(error)}. "
                "Make process groups and meshes inside the function"
            ) from error

    def _receive(self, timeout: float) -> list[Any]:
        replies: dict[Process, Any] = {}
        pending, deadline = list(self._ranks), time.monotonic() + timeout
        while pending and (ready := _ready(pending, deadline - time.monotonic())):
            for rank in ready:
                pending.remove(rank)
                replies[rank] = rank.receive()
                if isinstance(replies[rank], Raised | Died):
                    deadline = min(deadline, time.monotonic() + _GRACE)
        return [replies[rank] if rank in replies else Waiting(rank.stack_now()) for rank in self._ranks]

    def _stop(self) -> None:
        ranks, self._ranks, self._program = self._ranks, [], None
        self.generation += bool(ranks)
        for rank in ranks:
            rank.close()

    def leave_nothing(self, only_if_lost: bool) -> None:
        """Stop the ranks, and their template too unless another pool needs it."""
        with _lock:
            if not only_if_lost:
                self._stop()
            if not any(pool._ranks for pool in _pools.values()):
                _TEMPLATE.end()


def _ready(ranks: Sequence[Process], seconds: float) -> list[Process]:
    """Those that have answered or died, once any has."""
    lines, poll = {rank.line.fileno(): rank for rank in ranks}, select.poll()
    for line in lines:
        poll.register(line, select.POLLIN)
    return [lines[line] for line, _ in poll.poll(max(0.0, seconds) * 1000)]


def _take(child: Child, program: Program) -> None:
    child.state.take(program)


def _answer(child: Child, job: Job) -> Any:
    return child.state.answer(job)
