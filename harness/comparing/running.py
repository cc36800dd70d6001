"""One run of a training function or script: from the same seed, and leaving the process as it was."""

import os
import pickle
import random
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from harness import torch_private
from harness.backends.torch_flags import flags_kept
from harness.comparing.recording import Recorder, Recording
from harness.comparing.watcher import Watcher
from harness.model.errors import UsageError
from harness.process.scripts import Enough, run_as_main

_SEED, _BAR = 0, 20


@dataclass(frozen=True)
class Script:
    path: Path
    arguments: tuple[str, ...]

    def __call__(self) -> None:
        if trouble := run_as_main(self.path, self.arguments):
            raise UsageError(f"{self}: {trouble}")

    def __str__(self) -> str:
        return " ".join([str(self.path), *self.arguments])


def run(train: Callable[[], Any], watcher: Watcher, eager: bool) -> None:
    with _as_found(), torch.compiler.set_stance("force_eager") if eager else nullcontext():  # type: ignore[attr-defined]
        random.seed(_SEED), np.random.seed(_SEED), torch.manual_seed(_SEED)
        try:
            with suppress(Enough), torch.enable_grad(), watcher.watching():
                train()
            watcher.finish()
        except Exception:
            # A loop may stumble over being stopped, as it cleans up.
            if not watcher.done:
                raise
    if watcher.error:
        raise watcher.error


def record(train: Callable[[], Any], path: Path, steps: int, doing: str, **options: Any) -> Recording:
    """A script gets a process of its own, so that what it patches or caches does not reach the other."""
    if not isinstance(train, Script):
        return _record_here(train, path, steps, doing, **options)
    letter = path.with_suffix(".pickle")
    letter.write_bytes(pickle.dumps(partial(_record_here, train, path, steps, doing, **options)))
    source = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.append({source!r}); from {__name__} import answer; answer(sys.argv[1])"
    quiet = subprocess.DEVNULL if options else None
    if code := subprocess.run([sys.executable, "-c", start, letter], stdout=quiet, stderr=quiet).returncode:
        raise UsageError(f"{train}: its process ended with code {code}")
    reply = pickle.loads(letter.read_bytes())
    if not isinstance(reply, Recording):
        raise reply if isinstance(reply, UsageError) else UsageError(f"{train}: it ended its own process")
    return reply


def answer(letter: str) -> None:
    """In the script's own process."""
    try:
        reply = pickle.loads(Path(letter).read_bytes())()
    except UsageError as error:
        reply = error
    Path(letter).write_bytes(pickle.dumps(reply))


def _record_here(train: Callable[[], Any], path: Path, steps: int, doing: str, **options: Any) -> Recording:
    with progress(doing, steps) as on_step:
        recorder = Recorder(path, steps, on_step, **options)
        # Compiled code calls no hook, so a run that is for its modules is eager.
        run(train, recorder, eager="last" in options)
    return recorder.recording


@contextmanager
def progress(doing: str, steps: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal. It is drawn only between steps, so the run's own output stays readable."""
    terminal = sys.stderr if sys.stderr and sys.stderr.isatty() else None

    def show(step: int) -> None:
        done = _BAR * step // steps
        line = f"[{'#' * done}{'-' * (_BAR - done)}] {step}/{steps} steps, {doing}"
        if terminal:
            print(
                f"\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="\r", file=terminal, flush=True
            )

    show(0)
    try:
        yield show
    finally:
        if terminal:
            print("\x1b[K", end="", file=terminal, flush=True)


@contextmanager
def _as_found() -> Iterator[None]:
    """A run that is stopped has no chance to undo what it set, and a script never does."""
    with ExitStack() as stack:
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        for context in (
            torch.random.fork_rng(devices),
            flags_kept(),
            chdir(os.getcwd()),
            patch.dict(os.environ),
        ):
            stack.enter_context(context)  # type: ignore[arg-type]
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        deterministic = torch.are_deterministic_algorithms_enabled()
        stack.callback(torch_private.set_deterministic_algorithms, deterministic, warn_only=warns)
        if torch.distributed.is_available() and not torch.distributed.is_initialized():
            stack.callback(
                lambda: torch.distributed.is_initialized() and torch.distributed.destroy_process_group()
            )
        yield
