"""The ranks of a process group that is already there. Rank 0 hands out the jobs."""

import atexit
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from harness.process import pickling
from harness.process.crash_logs import stack_text
from harness.process.isolation import Raised
from harness.ranks.errors import RanksStuck, Waiting, error_for
from harness.ranks.worker import Job, Program, Reply, Worker

# The other ranks wait here for as long as rank 0 judges.
_IDLE_TIMEOUT = timedelta(days=1)
_SECONDS_AT_EXIT = 10


def current_group() -> "Group | None":
    if dist.is_torchelastic_launched() and not dist.is_initialized():
        if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("cpu:gloo,cuda:nccl")
        else:
            dist.init_process_group("gloo")
    return _group_of(dist.group.WORLD) if dist.is_initialized() and dist.get_world_size() > 1 else None


@cache
def _group_of(world: Any) -> "Group":
    return Group()


class Group:
    generation = 0

    def __init__(self) -> None:
        self.size, self.rank = dist.get_world_size(), dist.get_rank()
        self.released: list[int] = []
        # A group of our own still works when the function has left the default one stuck.
        self._control = dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT)
        self._worker = Worker()
        self._stuck: RanksStuck | None = None

    def run(self, program: Program, jobs: Sequence[Job], stage: str, timeout: float) -> list[Reply]:
        if self._stuck:
            raise RanksStuck(f"the process group is stuck since an earlier call: {self._stuck}")
        replies = self._exchange(program, self._scattered(jobs), timeout)
        error = error_for(replies, stage, timeout, recoverable=False)
        if isinstance(error, RanksStuck):
            self._stuck = error
        if error:
            raise error
        return replies

    def follow(self, program: Program, timeout: float) -> Any:
        """Do rank 0's jobs until it dismisses this rank, and return what it then says."""
        while isinstance(message := self._scattered(()), Job):
            self._exchange(program, message, timeout)
        return message

    def dismiss(self, verdict: Any) -> None:
        self._scattered([verdict] * self.size)

    def leave_nothing(self, only_if_lost: bool) -> None:
        """These processes are not ours to stop."""

    def _scattered(self, messages: Sequence[Any]) -> Any:
        received: list[Any] = [None]
        sent = [pickling.dumps(message) for message in messages] if self.rank == 0 else None
        _unwatched(lambda: dist.scatter_object_list(received, sent, src=0, group=self._control))
        return pickle.loads(received[0])

    def _exchange(self, program: Program, job: Job, timeout: float) -> list[Any]:
        device = torch.cuda.current_device() if job.modes.device_type == "cuda" else -1
        answers: list[Any] = []

        def work() -> None:
            try:
                with torch.cuda.device(device):
                    answers.append(self._worker.answer(job))
            except Exception as error:
                answers.append(Raised.of(error))

        # A collective cannot be interrupted, but a thread can be left behind in one.
        thread = threading.Thread(target=work, daemon=True)
        with self._worker.take(program):
            thread.start()
            thread.join(timeout)
        if thread.is_alive():
            # It wakes when another rank exits, and aborts this process if Python is shutting down by then.
            atexit.register(thread.join, _SECONDS_AT_EXIT)
        frame = sys._current_frames().get(thread.ident or 0)
        own = answers[0] if answers else Waiting(stack_text(traceback.extract_stack(frame)) if frame else "")
        replies: list[Any] = [None] * self.size
        _unwatched(lambda: dist.all_gather_object(replies, pickling.dumps(own), group=self._control))
        return list(map(pickle.loads, replies))


def _unwatched(collective: Any) -> None:
    """In a thread, which has none of the dispatch modes that watch the function on rank 0."""
    with ThreadPoolExecutor(1) as executor:
        executor.submit(collective).result()
