"""The solution's process. It is given inputs and parameters, and never the task's results."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness import engine
from harness.backends import torch_flags
from harness.backends.liveness import why_dead
from harness.backends.torch import TorchBackend
from harness.model.dtypes import Array
from harness.model.errors import Fault
from harness.process.isolation import Child
from harness.task_files import loading, origins
from harness.task_files.options import Options
from harness.task_files.solution import Solution


class Declined(Exception):
    """The solution raised. Unlike a Fault, that may be a refusal."""


class DeviceUnusable(Exception):
    """Nothing more can be run."""


@dataclass
class Server:
    """It holds the model as it was first built, and the last that was rebuilt with other parameters."""

    path: Path
    options: Options
    device: str
    # From the task: its file, the names that the solution takes from it, and its default dtype.
    task: Path
    borrowed: dict[str, bytes]
    default_dtype: torch.dtype
    arguments: Sequence[Any]

    def load(self) -> None:
        # Entered once and never left, so that each flag stays as the solution sets it, whenever it does.
        self._session = ExitStack()
        self._session.enter_context(engine.session(TorchBackend(), self.device))
        torch_flags.inherit_precision()
        torch.set_default_dtype(self.default_dtype)
        # The solution's own modules come before the task's.
        sys.path += [str(path.resolve().parent) for path in (self.path, self.task)]
        self._kind = loading.load(self.path, "solution", ["ModelNew"], self.options, self.borrowed).ModelNew
        self.default_dtype, self._default_device = torch.get_default_dtype(), torch.get_default_device()
        self._solutions: dict[bool, Solution] = {}

    def _fresh_arguments(self) -> Sequence[Any]:
        """It also resets the seeds and the defaults, which an earlier constructor may have changed."""
        torch.set_default_dtype(self.default_dtype)
        if torch.get_default_device() != self._default_device:
            torch.set_default_device(self._default_device)
        loading.seed_everything(self.options.seed)
        return copy.deepcopy(self.arguments)

    def build(self, changes: Sequence[tuple[origins.Origin, Array]] = ()) -> list[str]:
        """Returns the flags for a lower precision that the solution has turned on."""
        self._solutions.pop(bool(changes), None)
        arguments = self._fresh_arguments()
        model = origins.construct_with(self._kind, arguments, changes) if changes else self._kind(*arguments)
        self._solutions[bool(changes)] = Solution(loading.prepared(model, self.options).to(self.device))
        autocast = torch.is_autocast_enabled(torch.device(self.device).type)
        return [*torch_flags.lowered_precision(), *(["autocast"] if autocast else [])]

    def find_origins(self, initial: Mapping[int, Array]) -> dict[int, list[origins.Origin]]:
        return origins.find_origins(self._kind, self._fresh_arguments(), initial)

    def ask(self, rebuilt: bool, released: list[int], poisoned: bool, method: Any, *args: Any) -> Any:
        solution = self._solutions[rebuilt]
        solution.release(released)
        with solution.poisoned_memory() if poisoned else nullcontext():
            return method(solution, *args)


def start(child: Child, server: Server) -> None:
    child.state = server
    server.load()


def serve(child: Child, method: Callable[..., Any], *args: Any) -> Any:
    """What a method of the server returns, or else the exception for the other process to raise."""
    server: Server = child.state
    try:
        return method(server, *args)
    except Exception as error:
        if dead := why_dead(TorchBackend(), server.device, str(error)):
            return DeviceUnusable(dead)
        return (
            Fault(str(error)) if isinstance(error, Fault) else Declined(loading.located(error, server.path))
        )
